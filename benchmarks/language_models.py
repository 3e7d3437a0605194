"""What a language model needs of its data, each beside its peer in one run.

    python -m benchmarks.language_models [planning] [windows] [packs] [mix] [tokenizing] [transforms] [--repeats 5]

Times are medians of interleaved runs on the CPU. Each contender's values are checked once before it is timed.
`packs` needs `pip install grain`.
"""

import hashlib
import itertools
import math
import statistics
import time
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import gpu_shuffle as gs
from benchmarks.common import check, medians, report, run_named
from gpu_shuffle.rows import offsets_of
from gpu_shuffle.sources.tokens.best_fit import best_fit

LENGTH, BATCH, WORDS = 2048, 32, 50_000
DOCUMENTS = 400_000  # About 100M tokens.


def log_normal(count: int, length: int = LENGTH, sigma: float = 1.0) -> np.ndarray:
    """Their mean is an eighth of `length`, to which the longest are cut."""
    sizes = np.random.default_rng(0).lognormal(math.log(length / 8) - sigma**2 / 2, sigma, count)
    return np.clip(sizes.round(), 1, length).astype(np.int64)


def corpus(sizes: np.ndarray, words: int = WORDS) -> pa.Table:
    tokens = np.random.default_rng(1).integers(0, words, sizes.sum(), np.min_scalar_type(words))
    return pa.table({"ids": pa.LargeListArray.from_arrays(offsets_of(sizes), tokens)})


def use_up(batches: Iterable[Any]) -> None:
    deque(batches, maxlen=0)


def loaded(source: Any, batch_size: int = BATCH, **options: Any) -> gs.Loader:
    loader = gs.Loader(source, batch_size, device="cpu", **options)
    loader.set_epoch(0)
    use_up(loader)
    return loader


def speeds(seconds: dict[str, float], counts: Iterable[int], unit: str = "tokens") -> list[float]:
    found = [count / time / 1e6 for time, count in zip(seconds.values(), counts, strict=False)]
    for name, speed in zip(seconds, found, strict=True):
        print(f"  {name}: {speed:,.1f}M {unit} a second")
    return found


def planning(folder: Path, repeats: int) -> None:
    for sigma in (0.5, 1.0, 1.5):
        sizes = log_normal(100_000, sigma=sigma)
        with gs.Loader(gs.Packs(corpus(sizes, 2), "ids", LENGTH), 256, columns=["segment"], device="cpu") as loader:
            loader.set_epoch(0)
            check("Packs", sum(int(batch["segment"].count_nonzero()) for batch in loader) == sizes.sum())
            padding = 100 - 100 * sizes.sum() / (loader.num_rows * LENGTH)
        report(f"Padding, with sigma {sigma}: percent", padding, most=1)
    sizes = log_normal(10_000_000).astype(np.uint32)
    report("Planning 10M documents: seconds", medians({"": partial(best_fit, sizes, LENGTH)}, repeats)[""], most=5)
    short = gs.Packs(corpus(log_normal(10_000_000, 128)), "ids", 128)
    seconds = medians({"": partial(gs.Loader, short, BATCH, device="cpu")}, repeats)[""]
    print(f"  A loader of 10M documents of 16 ids, with storing those and planning: {seconds:.2f} s")


def windows(folder: Path, repeats: int) -> None:
    table = corpus(log_normal(DOCUMENTS))
    pq.write_table(table, folder / "ids.parquet", row_group_size=20_000)
    table["ids"].chunk(0).values.to_numpy().tofile(folder / "tokens.bin")
    tokens, rng = np.memmap(folder / "tokens.bin", np.uint16, "r"), np.random.default_rng(0)
    source = gs.Windows(folder / "ids.parquet", "ids", LENGTH)
    ours, cached = loaded(source), loaded(source, cache_dir=folder / "cache")
    by_document = loaded(source, columns=["input", "target", "_position", "_segment", "_row"])
    batch = next(iter(by_document))
    check("Windows", np.array_equal(batch["target"][0], tokens[int(batch["_row"][0]) * LENGTH + 1 :][:LENGTH]))
    report("Held: bytes a token", ours.stats()["bytes_held"] / len(tokens), most=2.1)
    for kind in ("tokens", "rows"):
        paths = [*folder.glob(f"cache/{kind}-*"), *folder.glob(f"cache/{kind}-*/*")]
        report(f"The cache's {kind}: bytes a token", sum(path.stat().st_size for path in paths) / len(tokens), most=2.1)

    def stacked(starts: np.ndarray) -> tuple[torch.Tensor, ...]:
        """As in nanoGPT."""
        return tuple(
            torch.stack([torch.from_numpy(tokens[i : i + LENGTH].astype(np.int64)) for i in starts + shift])
            for shift in range(2)
        )

    def copied(starts: np.ndarray, plain: np.ndarray = np.asarray(tokens)) -> tuple[torch.Tensor, ...]:  # noqa: B008
        """Each slice is read once, and widened straight into both matrices."""
        rows = np.lib.stride_tricks.sliding_window_view(plain, LENGTH + 1)[starts]
        return torch.from_numpy(rows[:, :-1].astype(np.int64)), torch.from_numpy(rows[:, 1:].astype(np.int64))

    def epoch(cut: Any) -> None:
        use_up(map(cut, rng.integers(0, len(tokens) - LENGTH, (len(ours), BATCH))))

    check("Slicing", all(map(torch.equal, stacked(np.arange(3)), copied(np.arange(3)))))
    contenders = {
        "Windows": partial(use_up, ours),
        "A memmap, sliced row by row": partial(epoch, stacked),
        "A memmap, with one fancy index a batch": partial(epoch, copied),
        "Windows, from the cache": partial(use_up, cached),
        "Windows, with positions and segments": partial(use_up, by_document),
        "Windows of 17-bit tokens": partial(
            use_up, loaded(gs.Windows(corpus(log_normal(DOCUMENTS), 128_256), "ids", LENGTH))
        ),
    }
    speed, sliced, indexed, *_ = speeds(medians(contenders, repeats), itertools.repeat(len(tokens)))
    report("Windows, to slicing", speed / sliced, least=2)
    report("Windows, to a fancy index, whose batch stays in the cache", speed / indexed, least=2)


def packs(folder: Path, repeats: int) -> None:
    import grain  # noqa: PLC0415 - Only this needs it.

    sizes, few = log_normal(DOCUMENTS), DOCUMENTS // 10
    table = corpus(sizes)
    documents = [{"ids": ids} for ids in table["ids"][:few].to_numpy()]

    def first_fit(bins: int) -> Iterator[dict[str, np.ndarray]]:
        """With no threads to read ahead, as its manual advises for data in memory."""
        rows = grain.MapDataset.source(documents).shuffle(0).to_iter_dataset(grain.ReadOptions(0, 0))
        packed = grain.experimental.FirstFitPackIterDataset(rows, length_struct={"ids": LENGTH}, num_packing_bins=bins)
        return iter(packed.batch(BATCH))

    ours = loaded(gs.Packs(table, "ids", LENGTH))
    contenders = {"Packs": partial(use_up, ours)}
    report("Held: bytes a token", ours.stats()["bytes_held"] / sizes.sum(), most=2.1)
    for bins in (BATCH, 1024):
        filled = np.concatenate([batch["ids_segment_ids"] > 0 for batch in first_fit(bins)])
        check("Grain", filled.sum() == sizes[:few].sum())
        contenders[f"Grain, {bins} bins, {1 - filled.mean():.1%} padding"] = lambda bins=bins: use_up(first_fit(bins))
    contenders["Packs, from making the loader to its first epoch's end"] = lambda: loaded(
        gs.Packs(table, "ids", LENGTH)
    )
    speed, *theirs, _ = speeds(medians(contenders, repeats), [sizes.sum(), *[sizes[:few].sum()] * 2, sizes.sum()])
    report("Packs, to Grain's faster setting", speed / max(theirs), least=10)


def mix(folder: Path, repeats: int) -> None:
    rng, rows = np.random.default_rng(0), 1_000_000
    for number in range(8):
        columns = {f"c{i}": rng.integers(0, 10_000, rows) for i in range(8)}
        pq.write_table(pa.table(columns), folder / f"{number}.parquet")
    source, shares = gs.concat(sorted(folder.glob("*.parquet"))), list(range(1, 9))
    settings = {
        "Shuffle": {},
        "Mix of 8": {"order": gs.Mix(shares)},
        "Mix of 8, Shared": {"order": gs.Mix(shares), "engine": gs.Shared()},
        "Mix of 8, Shared, from 8 caches": {"order": gs.Mix(shares), "engine": gs.Shared(), "cache_dir": folder},
    }
    contenders = {name: partial(use_up, loaded(source, 8192, **own)) for name, own in settings.items()}
    speeds(medians(contenders, repeats), itertools.repeat(8 * rows), "rows")
    for engine in (gs.Resident(), gs.Shared(), gs.Buckets()):
        with gs.Loader(source, 8192, order=gs.Mix(shares, num_samples=10**12), engine=engine, device="cpu") as loader:
            epochs = itertools.count(0, 10)  # Far apart, so that none has been prepared.

            def seek(step: int, loader: gs.Loader = loader, epochs: Iterator[int] = epochs) -> None:
                loader.seek(next(epochs), step)
                next(iter(loader))

            seek(0)
            steps = {"first": 0, "middle": len(loader) // 2, "last": len(loader) - 1}
            seconds = medians({name: partial(seek, step) for name, step in steps.items()}, 3 * repeats)
        shown = ", ".join(f"{name} {1000 * time:.1f} ms" for name, time in seconds.items())
        print(f"  {type(engine).__name__}, from a seek to its batch: {shown}")
        report("  The last step, to the first", seconds["last"] / seconds["first"], most=1)


def tokenizing(folder: Path, repeats: int) -> None:
    from tokenizers import ByteLevelBPETokenizer  # noqa: PLC0415 - Only this needs it.

    rng = np.random.default_rng(0)
    words = np.array(["".join(rng.choice(list("etaoinshrdlu"), size)) for size in rng.integers(2, 9, 20_000)])
    texts = [" ".join(words[(20_000 ** rng.random(size)).astype(int) - 1]) for size in log_normal(10_000)]
    tokenizer, table = ByteLevelBPETokenizer(), pa.table({"text": texts})
    tokenizer.train_from_iterator(texts[:2000], vocab_size=8000, show_progress=False)

    def in_batches() -> int:
        batches = (tokenizer._tokenizer.encode_batch_fast(texts[i : i + 1000]) for i in range(0, len(texts), 1000))
        return sum(len(encoding.ids) for batch in batches for encoding in batch)

    def ours() -> gs.Loader:
        return gs.Loader(gs.Windows(table, "text", 1, tokenizer=tokenizer), BATCH, device="cpu")

    check("Windows", ours().num_rows + 1 == (count := in_batches()))
    began, cpu = time.perf_counter(), time.process_time()
    ours()
    print(f"  Cores in use: {(time.process_time() - cpu) / (time.perf_counter() - began):.2f}")
    speeds(medians({"Making a loader": ours, "encode_batch_fast alone": in_batches}, repeats), [count] * 2)


def transforms(folder: Path, repeats: int) -> None:
    data, steps = bytes(16 << 20), 200

    def work(*_: Any) -> None:
        """It releases the GIL."""
        hashlib.sha256(data).digest()

    cost = statistics.median(medians({"": work}, 1)[""] for _ in range(5))
    for name, step in {"waits for a GPU": partial(time.sleep, cost), "computes on one core": work}.items():
        options = {"none": {}, **{threads: {"transform": work, "transform_threads": threads} for threads in (0, 2)}}
        loaders = {key: gs.Loader({"x": np.arange(steps)}, 1, device="cpu", **own) for key, own in options.items()}
        for loader in loaders.values():
            loader.set_epoch(0)
        seconds = medians(
            {key: lambda one=one, step=step: [step() for _ in one] for key, one in loaders.items()}, repeats
        )
        lost = {threads: 100 * (1 - seconds["none"] / seconds[threads]) for threads in (0, 2)}
        print(f"A step of {1000 * cost:.0f} ms that {name}. With no threads, {lost[0]:.0f}% is lost.")
        report("  With transform_threads=2: percent lost", lost[2], most=10)


if __name__ == "__main__":
    run_named(__doc__, planning, windows, packs, mix, tokenizing, transforms)
