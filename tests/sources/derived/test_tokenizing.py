"""Who does the tokenizing."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpu_shuffle as gs
from gpu_shuffle.common import host
from gpu_shuffle.sources.opening import open_source
from tests.sources.text.reading import save, values
from tests.support import processes
from tests.support.jobs.tokenizing import LINES, Meeting


@pytest.fixture
def text(tmp_path):
    return save(tmp_path, "".join(f"{line}\n" for line in LINES), "corpus.txt")


def tokens(source, **options):
    return [bytes(row).rstrip(b"\0").decode() for row in values(source, ["input"], **options)["input"]]


def test_every_core_tokenizes(text, monkeypatch):
    monkeypatch.setattr(host, "cores", lambda _: 3)
    together, seen = threading.Barrier(3, timeout=60), set()

    def tokenize(line):
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            together.wait()
        return line.encode()

    assert tokens(gs.Packs(text, "text", len(LINES[0]), tokenizer=tokenize)) == LINES
    assert len(seen) == 3


@pytest.mark.parametrize("cached", [False, True])
def test_loaders_that_open_together_tokenize_each_row_once(text, tmp_path, cached):
    tokenizers = [Meeting(tmp_path, rank) for rank in range(2)]
    sources = [gs.Packs(text, "text", len(LINES[0]), tokenizer=one) for one in tokenizers]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda one: tokens(one, cache_dir=tmp_path if cached else None), sources)) == [LINES] * 2
    assert sorted(tokenizers[0].lines + tokenizers[1].lines) == LINES
    assert all(one.lines for one in tokenizers)


def test_one_that_comes_late_finds_the_work_done_and_one_that_fails_leaves_it_to_the_next(text, tmp_path):
    class Letters:
        fingerprint = "letters"

        def __init__(self, refused=()):
            self.refused = refused

        def __call__(self, line):
            assert line not in self.refused
            return line.encode()

    with pytest.raises(AssertionError):
        open_source(gs.Windows(text, "text", 8, tokenizer=Letters(LINES[-1:])))
    early = open_source(gs.Windows(text, "text", 8, tokenizer=Letters()))
    assert open_source(gs.Windows(text, "text", 8, tokenizer=Letters(LINES))).num_rows == early.num_rows


@pytest.mark.slow
def test_the_ranks_of_a_machine_share_the_work(text, tmp_path):
    (one, first), (other, second) = processes.run_ranks("tokenizing", tmp_path)
    assert sorted(one + other) == sorted(first + second) == LINES
    assert min(len(one), len(other)) > 0


def test_a_failure_does_not_wait_for_the_other_threads_rows(text, monkeypatch):
    monkeypatch.setattr(host, "cores", lambda _: 2)
    begun, calls = threading.Event(), []

    def tokenize(line):
        if line == LINES[0]:
            begun.wait(60)
            raise KeyboardInterrupt
        calls.append(begun.set())
        time.sleep(0.2)
        return [1]

    with pytest.raises(KeyboardInterrupt):
        open_source(gs.Windows(text, "text", 8, tokenizer=tokenize))
    assert 0 < len(calls) < 100  # A task has over 200.


def test_tokens_that_come_out_differently_after_damage_are_an_error(text, tmp_path):
    class Changing:
        fingerprint, size = "the same", 3

        def __call__(self, line):
            return [7] * self.size

    open_source(gs.Packs(text, "text", 8, tokenizer=Changing()), tmp_path)
    (path,) = tmp_path.glob("tokens-v2-" + "?" * 32)
    path.write_bytes(path.read_bytes()[:-4] + b"torn")
    Changing.size = 4
    with pytest.raises(OSError, match=r"gave other tokens.*Make the source and the loader again"):
        tokens(gs.Packs(text, "text", 8, tokenizer=Changing()), cache_dir=tmp_path)
    assert tokens(gs.Packs(text, "text", 8, tokenizer=Changing()), cache_dir=tmp_path) == ["\7" * 8] * 1500
