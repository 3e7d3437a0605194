"""Text that is 10 times larger than `memory_limit`, streamed through `Buckets`: does it stay within the limit?

Each case runs in a fresh process, which first takes a small file through the same steps so that libraries
and kernels are loaded. What counts is how far its peak resident memory then rises above that idle level,
from making the loader to the end of an epoch. Linux only.
"""

import argparse
import gzip
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

import gpu_shuffle as gs
from benchmarks.common import BUILD, machine
from benchmarks.contest.memory import reset_peak, status_bytes
from gpu_shuffle.common import checks

CASES = ("lines", "csv.gz", "tokens", "windows", "long-windows")
WORDS = [f"w{index:x}" * (1 + index % 3) for index in range(5000)]
WINDOWS = {"windows": (256, 32), "long-windows": (2**18, 2)}
"""Their length and batch size."""


def write(folder: Path, size: int) -> dict[str, int]:
    """Sentences of log-normal length, as plain lines and as a compressed CSV, and what they add up to."""
    facts = folder / "facts.json"
    if not facts.exists():
        folder.mkdir(parents=True, exist_ok=True)
        rng, words = np.random.default_rng(0), np.array(WORDS, object)
        total = {"rows": 0, "letters": 0, "words": 0, "ids": 0}
        with open(folder / "lines.txt", "w") as lines, gzip.open(folder / "rows.csv.gz", "wb", 1) as csv:
            csv.write(b"id,text\n")
            while total["letters"] < size:
                lengths = 1 + rng.lognormal(3, 0.6, 2000).astype(int)
                ids = rng.integers(0, len(words), lengths.sum())
                sentences = [" ".join(row) for row in np.split(words[ids], np.cumsum(lengths)[:-1])]
                lines.write("\n".join(sentences) + "\n")
                csv.write("".join(f'{i},"{text}"\n' for i, text in enumerate(sentences, total["rows"])).encode())
                added = len(sentences), sum(map(len, sentences)), len(ids), int(ids.sum())
                total = {name: count + more for (name, count), more in zip(total.items(), added, strict=True)}
        facts.write_text(json.dumps(total))
    return json.loads(facts.read_text())


def epoch(case: str, folder: Path, limit: int) -> None:
    """One pass, checked against what was written."""
    facts, ids = json.loads((folder / "facts.json").read_text()), {word: i for i, word in enumerate(WORDS)}

    def tokenizer(text: str) -> list[int]:
        return [ids[word] for word in text.split()]

    source, columns, batch_size = folder / ("rows.csv.gz" if case == "csv.gz" else "lines.txt"), None, 512
    if case == "tokens":
        columns = {"ids": gs.Padded("text", tokenizer=tokenizer)}
    length, rows = WINDOWS.get(case, (1, 1))
    length = min(length, facts["words"] // 2)  # The small file has few words.
    if case in WINDOWS:
        source, batch_size = gs.Windows(source, "text", length, tokenizer=tokenizer), rows
    measure, right = {
        "tokens": (lambda batch: int(batch["ids"].values.sum()), facts["ids"]),
        **dict.fromkeys(WINDOWS, (lambda batch: batch["input"].numel(), (facts["words"] - 1) // length * length)),
    }.get(case, (lambda batch: sum(map(len, batch["text"])), facts["letters"]))
    with gs.Loader(source, batch_size, columns=columns, device="cpu", engine=gs.Buckets(memory_limit=limit)) as loader:
        found = sum(map(measure, loader))
    if found != right:
        raise SystemExit(f"{case}: the batches add up to {found:,}, not {right:,}.")


def measure_case(case: str, small: Path, large: Path, limit: int) -> None:
    epoch(case, small, limit)
    pa.default_memory_pool().release_unused()
    idle, began = status_bytes("VmRSS"), time.perf_counter()
    reset_peak()
    epoch(case, large, limit)
    print(json.dumps({"peak": status_bytes("VmHWM") - idle, "seconds": time.perf_counter() - began}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory-limit", default="64MB")
    parser.add_argument("--times", type=float, default=10, help="the text's size, as a multiple of the limit")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--measure", choices=CASES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    limit = checks.byte_count("--memory-limit", args.memory_limit)
    size = int(limit * args.times)
    small, large = BUILD / "data" / "text-small", BUILD / "data" / f"text-{size}"
    if args.measure:
        measure_case(args.measure, small, large, limit)
        return
    write(small, 1)
    facts, over = write(large, size), []
    print(f"{checks.readable_bytes(facts['letters'])} of text, limit {checks.readable_bytes(limit)}, on {machine()}")
    for case in args.cases:
        command = [sys.executable, "-m", "benchmarks.text_memory", *sys.argv[1:], "--measure", case]
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        peak, rate = result["peak"], checks.readable_bytes(facts["letters"] / result["seconds"])
        print(
            f"{case:<12} peak {checks.readable_bytes(peak):>8} above idle, {peak / limit:4.0%} of the limit, {rate}/s"
        )
        over += [case] * (peak > limit)
    if over:
        raise SystemExit(f"Over the limit: {', '.join(over)}.")


if __name__ == "__main__":
    main()
