"""What a recommender needs of its data, each beside its peer in one run.

    python -m benchmarks.recommenders [jagged] [vocabularies] [join] [group] [encoder] [--repeats 5]

Times are medians of interleaved runs on the CPU. Each contender's values are checked once before it is timed.
"""

import multiprocessing
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import gpu_shuffle as gs
from benchmarks.common import check, medians, report, run_named

ROWS = 2_000_000
IDS = {f"id_{i}": int(high) for i, high in enumerate(np.geomspace(4, 10_000_000, 26))}
DENSE = [f"dense_{i}" for i in range(13)]
MULTI_HOT = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
"""The list lengths of MLPerf's DLRMv2."""


def skewed(rng: np.random.Generator, high: int, count: int) -> np.ndarray:
    return (high ** rng.random(count)).astype(np.int64) - 1


def as_hex(ids: np.ndarray) -> pa.Array:
    """Eight digits, as in Criteo's logs."""
    digits = (ids * 2654435761 % 2**32).astype(">u4").tobytes().hex().encode()
    return pa.StringArray.from_buffers(
        len(ids), pa.py_buffer(np.arange(len(ids) + 1, dtype=np.int32) * 8), pa.py_buffer(digits)
    )


def jagged(folder: Path, repeats: int) -> None:
    import torch  # noqa: PLC0415 - The processes that measure memory import this file.
    from torchrec import KeyedJaggedTensor  # noqa: PLC0415

    rng, keys = np.random.default_rng(0), list(IDS)

    def lists(lengths: np.ndarray, high: int) -> pa.Array:
        return pa.LargeListArray.from_arrays(np.cumsum([0, *lengths]), skewed(rng, high, lengths.sum()))

    def of_ragged(batch: Any) -> Any:
        values, lengths = [batch[key].values for key in keys], [batch[key].offsets.diff() for key in keys]
        return KeyedJaggedTensor(keys, torch.cat(values), None, torch.cat(lengths), length_per_key=[*map(len, values)])

    def of_scalars(batch: Any) -> Any:
        present = [batch[key] >= 0 for key in keys]
        values = [batch[key][own] for key, own in zip(keys, present, strict=True)]
        return KeyedJaggedTensor(
            keys, torch.cat(values), None, torch.cat(present).long(), length_per_key=[*map(len, values)]
        )

    rows, ragged = ROWS // 2, ({key: gs.Ragged(key) for key in keys}, of_ragged)
    shapes = {
        "one id or none, as scalars": (
            lambda i, high: pa.array(skewed(rng, high, rows), mask=rng.random(rows) < 0.1),
            ({key: gs.Column(key, fill=-1) for key in keys}, of_scalars),
        ),
        "one id or none, as lists": (lambda i, high: lists((rng.random(rows) >= 0.1).astype(int), high), ragged),
        "0 to 4 ids": (lambda i, high: lists(rng.integers(0, 5, rows), high), ragged),
        "MLPerf's 214 ids a row": (lambda i, high: lists(np.full(rows // 4, MULTI_HOT[i]), high), ragged),
    }
    for shape, (column, (specs, recipe)) in shapes.items():
        table = pa.table({key: column(i, high) for i, (key, high) in enumerate(IDS.items())})
        options = {"batch_size": 4096, "device": "cpu", "engine": gs.Resident()}
        with (
            gs.Loader(table, columns={"sparse": gs.Jagged(keys)}, **options) as ours,
            gs.Loader(table, columns=specs, **options) as theirs,
        ):

            def epochs(loader: Any = ours) -> Iterator[Any]:
                return (KeyedJaggedTensor(**batch["sparse"]._asdict()) for batch in loader)

            for one, other in zip(epochs(), map(recipe, theirs), strict=True):
                check(
                    "Jagged",
                    all(torch.equal(getattr(one, part)(), getattr(other, part)()) for part in ("values", "offsets")),
                )
            # An embedding look-up needs the offsets, which TorchRec works out if it is not given them.
            contenders = {
                "Jagged": lambda: sum(len(one.offsets()) for one in epochs()),
                "torch.cat": lambda recipe=recipe, theirs=theirs: sum(len(recipe(one).offsets()) for one in theirs),
            }
            seconds = medians(contenders, repeats)
        rates = ", ".join(f"{name} {len(table) / taken / 1e6:.2f}" for name, taken in seconds.items())
        report(f"26 keys, {shape}: {rates} M rows/s; times as fast", seconds["torch.cat"] / seconds["Jagged"], least=3)


def vocabularies(folder: Path, repeats: int) -> None:
    rng, keys = np.random.default_rng(0), list(IDS)
    ids = {key: skewed(rng, high, ROWS) for key, high in IDS.items()}
    texts = pa.table({key: as_hex(values) for key, values in ids.items()})
    pq.write_table(pa.table(ids), folder / "integers.parquet", row_group_size=250_000)
    pq.write_table(texts, folder / "strings.parquet", row_group_size=250_000)
    pyarrow.csv.write_csv(texts, folder / "strings.csv", pyarrow.csv.WriteOptions(quoting_style="none"))
    for name in ("integers.parquet", "strings.parquet", "strings.csv"):
        path, is_text = folder / name, name.endswith(".csv")

        def ours(path: Path = path, is_text: bool = is_text) -> Any:
            return gs.vocabulary(gs.Csv(path, types=dict.fromkeys(keys, "string")) if is_text else path, keys)

        def polars(path: Path = path, is_text: bool = is_text) -> Any:
            frame = (pl.read_csv(path, infer_schema=False) if is_text else pl.read_parquet(path)).lazy()
            counted = [frame.group_by(key).len().sort(["len", key], descending=[True, False]) for key in keys]
            return {key: one[key].to_list() for key, one in zip(keys, pl.collect_all(counted), strict=True)}

        before = psutil.Process().io_counters().read_chars
        found = ours()
        reads = (psutil.Process().io_counters().read_chars - before) / path.stat().st_size
        check("vocabulary", found == polars())
        seconds = medians({"vocabulary": ours, "Polars": polars}, repeats)
        times = ", ".join(f"{own} {taken:.2f} s" for own, taken in seconds.items())
        title = f"26 vocabularies of {name}, {sum(map(len, found.values())):,} values in all"
        report(
            f"{title}: {times}; reads of the file {reads:.2f}; of Polars' time",
            seconds["vocabulary"] / seconds["Polars"],
            most=1,
        )


def _held(source: Any, columns: Any) -> tuple[float, int, float]:
    """The packed bytes, what the process grew by, and the seconds of an epoch."""
    warm = gs.join({"k": [1]}, {"k": [1], "v": [[1.0, 2.0]]}, on="k")
    list(gs.Loader(warm, 1, device="cpu"))
    before = psutil.Process().memory_info().rss
    with gs.Loader(source, 4096, columns=columns, device="cpu", engine=gs.Resident()) as loader:
        for _ in range(2):
            began = time.perf_counter()
            sum(1 for _ in loader)
        return loader.stats()["bytes_held"], psutil.Process().memory_info().rss - before, time.perf_counter() - began


def in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def write_events(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    events = {
        "user": rng.integers(0, 1_000_000, rows),
        "item": skewed(rng, 100_001, rows),
        "time": rng.integers(0, 2**25, rows),
        "label": rng.random(rows) < 0.1,
    }
    pq.write_table(pa.table(events), path, row_group_size=500_000)


def join(folder: Path, repeats: int) -> None:
    events, items = folder / "events.parquet", folder / "items.parquet"
    write_events(events, 10_000_000)
    vectors = pa.FixedSizeListArray.from_arrays(np.random.default_rng(0).random(6_400_000, np.float32), 64)
    pq.write_table(pa.table({"item": np.arange(100_000), "vector": vectors}), items)
    pl.scan_parquet(events).join(pl.scan_parquet(items), on="item", how="left", maintain_order="left").sink_parquet(
        folder / "wide.parquet", compression="lz4"
    )
    sources = {
        "join": gs.join(events, items, on="item"),
        "events": events,
        "items": items,
        "joined by Polars": folder / "wide.parquet",
    }
    found = {name: in_a_new_process(_held, source, None) for name, source in sources.items()}
    for name, (held, grown, seconds) in found.items():
        print(
            f"  {name}: {held / 1e6:.1f} MB packed, {grown / 1e6:.0f} MB more in the process, {seconds:.2f} s an epoch"
        )
    report(
        "10M events and 100,000 items: of the two packed apart",
        found["join"][0] / (found["events"][0] + found["items"][0]),
        most=1.1,
    )


def _peak(run: Callable[[Path], int], path: Path, small: Path) -> tuple[int, float, float]:
    """The items in its lists, its seconds, and the megabytes by which the process's peak grew."""
    run(small)
    Path("/proc/self/clear_refs").write_text("5")
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    items, seconds = run(path), time.perf_counter() - began
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return items, seconds, (int(peak.split()[1]) * 1024 - before) / 1e6


def _our_groups(path: Path) -> int:
    found = gs.statistics(gs.group(path, "user", sort="time"), ["item", "time", "label"])
    return int(found["item"]["count"])


def _polars_groups(path: Path) -> int:
    groups = (
        pl.read_parquet(path).group_by("user", maintain_order=True).agg(pl.all().sort_by("time", maintain_order=True))
    )
    return int(groups["item"].list.len().sum())


def group(folder: Path, repeats: int) -> None:
    write_events(folder / "log.parquet", 20_000_000)
    write_events(folder / "small.parquet", 1000)
    for name, run in {"group": _our_groups, "Polars": _polars_groups}.items():
        items, seconds, peak = in_a_new_process(_peak, run, folder / "log.parquet", folder / "small.parquet")
        check(name, items == 20_000_000)
        print(f"  20M events of 1M users, {name}: {seconds:.2f} s, and a peak of {peak:.0f} MB")


def encoder(folder: Path, repeats: int) -> None:
    rng = np.random.default_rng(0)
    for size in (100, 5_000_000):
        values = {key: as_hex(np.arange(size if i == 0 else min(size, 100_000))) for i, key in enumerate(IDS)}
        codes = {key: gs.Category(key, vocabulary=own) for key, own in values.items()}
        dense = gs.Stack(DENSE, dtype="float32", fill=0)
        layouts = {
            "a Stack and a Jagged": {"dense": dense, "sparse": gs.Jagged(codes)},
            "two Stacks": {"dense": dense, "sparse": gs.Stack(list(codes.values()))},
            "39 tensors": {name: gs.Column(name, dtype="float32", fill=0) for name in DENSE} | codes,
        }
        rows = [
            {name: rng.random() for name in DENSE}
            | {key: own[rng.integers(len(own))].as_py() for key, own in values.items()}
            for _ in range(400 * repeats)
        ]
        rows = [{name: None if rng.random() < 0.1 else value for name, value in row.items()} for row in rows]
        for layout, columns in layouts.items():
            encode, seconds = gs.Encoder(columns, device="cpu"), []
            for row in rows:
                began = time.perf_counter()
                encode([row])
                seconds.append(time.perf_counter() - began)
            median, slow = np.percentile(seconds, [50, 99]) * 1000
            report(
                f"One row, vocabularies of up to {size:,}, as {layout}: 99% in {slow:.2f} ms; median", median, most=1
            )
    encode, row = gs.Encoder(layouts["a Stack and a Jagged"], device="cpu"), rows[0]
    forms = {
        "a list of ids for each key": [row | {key: own[:3].to_pylist() for key, own in values.items()}],
        "a pandas frame": pa.Table.from_pylist([row]).to_pandas(),
    }
    for form, request in forms.items():
        seconds = timeit.repeat(partial(encode, request), number=1, repeat=40 * repeats)
        print(f"  One row as {form}: {statistics.median(seconds) * 1000:.2f} ms")
    for kind, own in {"strings": values["id_0"], "integers": rng.permutation(5_000_000)}.items():
        gs.Encoder({"id": gs.Category("id", vocabulary=own)}, device="cpu").save(folder / kind)

        def first_request(kind: str = kind, value: Any = pa.array(own[-1:]).to_pylist()) -> None:  # noqa: B008
            check("Encoder", gs.Encoder.load(folder / kind, device="cpu")({"id": value})["id"].item() == 5_000_000)

        report(f"Loading 5M {kind}, and one request: seconds", medians({"": first_request}, repeats)[""], most=2)


if __name__ == "__main__":
    run_named(__doc__, jagged, vocabularies, join, group, encoder)
