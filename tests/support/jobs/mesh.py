"""Four processes, of which each two are tensor-parallel peers and share a data-parallel rank."""

import warnings

import torch.distributed as dist

import gpu_shuffle as gs
from tests.support import data, processes
from tests.support.ranks import key_table

dist.init_process_group("gloo")
rank, outcomes = dist.get_rank(), {}
for name, seed in {"one seed": 0, "own seed": rank}.items():
    for turn in range(4):
        if turn == rank:
            with warnings.catch_warnings(record=True, action="always") as caught:
                loader = gs.Loader(key_table(24), 4, seed=seed, rank=rank // 2, world_size=2)
                loader.set_epoch(0)
                outcomes[name] = data.batches(loader), [str(warning.message) for warning in caught]
        dist.barrier()
processes.report(rank, outcomes)
dist.destroy_process_group()
