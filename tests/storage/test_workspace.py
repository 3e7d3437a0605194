"""Workspaces and their boards, on their own."""

import os
import subprocess
import sys
import uuid
from contextlib import ExitStack, closing

import numpy as np
import pytest

from gpu_shuffle.common.threads import NEVER
from gpu_shuffle.rows import offsets_of
from gpu_shuffle.sharing import rendezvous, workspace
from gpu_shuffle.sharing.raw_files import PAGE, Folder, RawFile
from gpu_shuffle.sharing.workspace import Room, Terms, Workspace


@pytest.fixture
def key():
    return uuid.uuid4().hex


@pytest.fixture
def room(tmp_path):
    return Room(3 * PAGE, Folder(tmp_path, "spill_dir"))


@pytest.fixture
def join(key, room):
    with ExitStack() as stack:
        yield lambda terms=None: stack.enter_context(closing(Workspace.join(key, room, lambda: Terms(4, terms), NEVER)))


def test_the_first_sets_the_terms_and_all_see_the_same_bytes(join):
    one, other = join("first"), join("second")
    assert other.terms == "first"
    pieces = [np.full(size, size % 251, np.uint8) for size in (100, 2 * PAGE, PAGE + 1, 0, 7)]
    addresses = [space.allocate(len(piece)) for space, piece in zip([one, other] * 3, pieces, strict=False)]
    assert [address[0] for address in addresses] == [0, 0, 1, 0, 0]  # Only the third is on the disk.
    for address, piece in zip(addresses, pieces, strict=True):
        one.extent(address).write(piece)
    assert [other.files[file].map()[start:][:size].tolist() for file, start, size in addresses] == [
        piece.tolist() for piece in pieces
    ]


def test_spans_of_many_columns_are_read_apart_and_a_short_file_is_named(room):
    file, rng = RawFile.unnamed(room.folder), np.random.default_rng(0)
    sizes = rng.integers(0, 4, (3, 2500))
    bounds, places = offsets_of(sizes.ravel()), np.cumsum(sizes, axis=0) - sizes
    file.write(whole := rng.integers(0, 256, bounds[-1], np.uint8), 0)
    targets = [np.empty(total, np.uint8) for total in sizes.sum(axis=0)]
    spans = np.stack([bounds[2500 * span :][:2501] for span in range(3)])
    file.read_columns(spans, targets, places)
    parts = np.split(whole, bounds[1:-1])
    assert [target.tolist() for target in targets] == [np.concatenate(parts[i::2500]).tolist() for i in range(2500)]
    os.ftruncate(file.descriptor, len(whole) - 1)
    with pytest.raises(OSError, match="cut short while in use"):
        file.read_columns(spans, targets, places)


def test_a_task_whose_worker_failed_is_taken_over_and_a_finished_one_is_not(join):
    one, other, taken = join(), join(), []

    def fail_at_the_third(tasks):
        for task in tasks:
            assert other.board.claimed_elsewhere(task)
            one.board.finish(task, 10 // (2 - task))

    def finish(tasks):
        for task in tasks:
            taken.append(task)
            other.board.finish(task, "other")

    with pytest.raises(ZeroDivisionError):
        one.board.complete(range(4), fail_at_the_third, NEVER)
    other.board.complete(range(4), finish, NEVER)
    assert taken == [2, 3]
    assert [one.board.result(task) for task in range(4)] == [5, 10, "other", "other"]


def test_a_name_that_leads_to_other_files_is_passed_over(join, key, room, tmp_path):
    with open(tmp_path / "named", "wb") as named, closing(Workspace.private(room, Terms(1, "private"))) as private:
        numbers = [file.descriptor for file in (private.board.file, *private.files)]
        wrong = [[], [named.fileno()], numbers, [0, 1, 2], [999_999]]
        names = [rendezvous.announce(workspace._versioned(key, room), os.getpid(), *one) for one in wrong]
        assert all(names)
        assert join("own").terms == join().terms == "own"


def test_a_turn_that_is_never_given_up_only_delays(join, key, room, monkeypatch):
    monkeypatch.setattr(rendezvous, "_TURN_SECONDS", 0.01)
    with rendezvous.turn(workspace._versioned(key, room), NEVER):
        assert join("own").terms == "own"


def test_a_forked_worker_keeps_none_of_its_dead_parents_claims(join, key, tmp_path):
    script = (
        "import os, pathlib, sys\n"
        "from gpu_shuffle.sharing.workspace import *\n"
        "space = Workspace.find(sys.argv[1], Room(0, Folder(pathlib.Path(sys.argv[2]), '')))\n"
        "assert space.board.claim(0)\n"
        "if not os.fork(): print('forked', flush=True)\n"
        "sys.stdin.read()"
    )
    board = join().board
    with subprocess.Popen([sys.executable, "-c", script, key, tmp_path], stdin=-1, stdout=-1) as parent:
        assert parent.stdout.readline() == b"forked\n"
        assert not board.claim(0)
        parent.kill()
        parent.wait()
        assert board.claim(0)
