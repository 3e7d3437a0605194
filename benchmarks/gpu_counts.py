"""What can be counted of the GPU path without a GPU, from the simulation and from NVIDIA's compiler.

python -m benchmarks.gpu_counts [--rows N]
"""

import argparse
import importlib.util
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import gpu_shuffle as gs
from benchmarks.common import workload
from tests import simulation

PACKAGE = str(Path(gs.__file__).parent)
CASES = ("tabular", 1024), ("tabular", 25_000), ("tabular", 250_000), ("skip-gram", 25_000), ("tokens", 1024)


def python_calls(batches: Iterable[object]) -> int:
    """Calls of the package's own functions, and resumptions of its generators, in one pass."""
    calls: Counter[bool] = Counter()

    def count(frame: FrameType, event: str, _: object) -> None:
        calls[event == "call" and frame.f_code.co_filename.startswith(PACKAGE)] += 1

    sys.setprofile(count)
    try:
        for _ in batches:
            pass
    finally:
        sys.setprofile(None)
    return calls[True]


def epoch(name: str, batch_size: int, rows: int) -> list[str]:
    columns = {"tokens": gs.Ragged("tokens")} if name == "tokens" else None
    with gs.Loader(workload(name, rows), batch_size, columns=columns, device="cuda", engine=gs.Resident()) as loader:
        written = sum(
            part.nbytes
            for batch in loader
            for value in batch.values()
            for part in (value if isinstance(value, tuple) else [value])
        )
        counts = simulation.machine.counts
        counts.clear()
        calls, steps = python_calls(loader), len(loader)
        on_device = (loader.stats()["bytes_held"] + written) / rows
        per_batch = [counts["launches"], counts["allocations"], counts["host_waits"], calls]
        over_the_bus = (counts["bytes_to_device"] + counts["bytes_to_host"]) / rows
    figures = [f"{total / steps:.3g}" for total in per_batch]
    return [name, f"{batch_size:,}", *figures, "not counted" if columns else f"{on_device:.0f}", f"{over_the_bus:.2g}"]


def registers() -> None:
    from tests.simulation import nvrtc  # noqa: PLC0415 - It needs cuda-bindings.

    usages = [nvrtc.compile_kernels(architecture).usage for architecture in nvrtc.ARCHITECTURES]
    rows = [
        [name, *(str(usage[name].registers) for usage in usages), str(max(usage[name].local_bytes for usage in usages))]
        for name in sorted(usages[0])
    ]
    print_table(["Registers", *nvrtc.ARCHITECTURES, "Stack and spills"], rows)


def machine_code(rows: int) -> None:
    from tests.simulation import nvrtc  # noqa: PLC0415 - It needs cuda-bindings.

    lines = []
    for name, count in (("tabular", rows), ("skip-gram", rows), ("embeddings", 1000)):
        compiled = nvrtc.generated_for(workload(name, count))
        code, usage = compiled.instructions("gather_rows"), compiled.usage["gather_rows"]
        moves = [sum(one.startswith(kind) for one in code) for kind in ("LDG", "STG")]
        lines.append([name, *map(str, [len(code), *moves, *usage])])
    print_table(["Generated for", "Instructions", "Global loads", "Global stores", "Registers", "Spills"], lines)


def print_table(head: list[str], rows: list[list[str]]) -> None:
    print(*(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows]), "", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    warnings.filterwarnings("ignore", "This loader repeats the shuffle")
    os.environ["GPU_SHUFFLE_DECODER"] = "pyarrow"  # Later epochs decode nothing, and the simulated decoder is slow.
    print(f"A later resident epoch of {rows:,} rows, simulated. Counts are for each batch, and bytes for each row.\n")
    head = ["Workload", "Batch", "Launches", "Allocations", "Host waits", "Python calls", "GPU bytes", "Bus bytes"]
    with simulation.installed():
        print_table(head, [epoch(name, batch_size, rows) for name, batch_size in CASES])
    if importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"):
        machine_code(rows)
        registers()
    else:
        print("Registers were not counted: cuda-bindings is not installed.")


if __name__ == "__main__":
    main()
