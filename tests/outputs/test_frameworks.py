"""torchrun, torch.distributed.checkpoint, StatefulDataLoader, Accelerate and the Hugging Face Trainer."""

from itertools import islice

import pytest

import gpu_shuffle as gs
from tests.support import data, processes
from tests.support.ranks import joined, key_table, steps_of

pytestmark = pytest.mark.timeout(processes.PATIENCE)


def torchrun(folder, name, world_size, *arguments):
    # The launcher and the ranks meet through files, since their own stores would listen on every interface.
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder / name}.meeting"]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={world_size}", "--local-addr=127.0.0.1", *meeting]
    command = [*launcher, *processes.job("torchrun_ddp"), name, *arguments]
    return processes.python(command, folder, TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1, TMPDIR=folder)


@pytest.mark.slow
def test_a_killed_torchrun_job_resumes_exactly_and_on_more_ranks(tmp_path):
    def run(name, world_size):
        with torchrun(tmp_path, name, world_size) as process:
            processes.finish(process)
        return processes.reports(tmp_path, world_size)

    def rows(reports):
        return joined([list(step) for step in zip(*(report["seen"] for report in reports), strict=True)])

    unbroken = run("unbroken", 2)
    assert rows(unbroken) == joined([steps_of(key_table(101), 101, 1, epoch=epoch) for epoch in range(3)])
    # An epoch has 7 steps. The checkpoint is from step 10, and two more are lost.
    with torchrun(tmp_path, "killed", 2, 12) as process:
        processes.wait_for(process, "waiting", times=2)
        processes.kill(process)
        assert process.wait() == -9
    assert run("resumed", 2) == [report | {"seen": report["seen"][10:]} for report in unbroken]
    assert rows(run("wider", 3)) == rows(unbroken)[101 + 3 * 16 :]


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("taken", [0, 2, 4, 5], ids=["start", "mid-epoch", "last batch", "after the loop"])
def test_a_stateful_data_loader_holds_the_state(taken):
    from torchdata.stateful_dataloader import StatefulDataLoader

    epochs = [[batch for (batch,) in steps_of(key_table(20), 6, 1, epoch=epoch)] for epoch in range(3)]
    first, second = (StatefulDataLoader(gs.Loader(key_table(20), 6), batch_size=None) for _ in range(2))
    list(islice(first, taken))
    second.load_state_dict(first.state_dict())
    assert [data.batches(second) for _ in range(2)] == (epochs[1:] if taken >= 4 else [epochs[0][taken:], epochs[1]])
    with pytest.raises(ValueError, match="pass batch_size=None"):
        list(StatefulDataLoader(first.dataset))


@pytest.mark.slow
def test_the_hugging_face_recipes_shard_once_and_resume(tmp_path):
    for rank, report in enumerate(processes.run_ranks("hugging_face", tmp_path)):
        whole = [step[rank] for epoch in range(3) for step in steps_of(key_table(22), 3, 2, epoch=epoch)]
        assert report["accelerate"] == [whole, whole[6:]]
        assert report["trainer"] == [whole, whole[6:], whole[8:]]
        assert "Keep the loader out of prepare()" in report["prepared"]
