"""Two ranks pack corpus.txt. Each reports the lines that it tokenized, and those that it was given."""

import os
import time
from pathlib import Path

import gpu_shuffle as gs
from tests.support import processes

LINES = [f"{number:05} {'.' * 58}" for number in range(3000)]


class Meeting:
    """It goes on only once the other rank has begun too."""

    fingerprint = "letters"

    def __init__(self, folder, rank):
        self.own, self.other, self.lines = folder / f"began-{rank}", folder / f"began-{1 - rank}", []

    def __call__(self, line):
        self.own.touch()
        deadline = time.monotonic() + 100
        while not self.other.exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        self.lines.append(line)
        return line.encode()


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    tokenizer = Meeting(Path.cwd(), rank)
    with gs.Loader(gs.Packs("corpus.txt", "text", len(LINES[0]), tokenizer=tokenizer), 100, device="cpu") as loader:
        given = [bytes(row).decode() for batch in loader for row in batch["input"].tolist()]
    processes.report(rank, [tokenizer.lines, given])
