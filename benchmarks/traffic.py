"""Counts the steps and the bytes of an all_reduce at 4, 8 and 16 ranks. It times nothing."""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing

import all_reduce_hbm as ar
from all_reduce_hbm.core.group import members_of
from all_reduce_hbm.core.registry import communicator_of
from harness import say


def count(rank: int, size: int, folder: str) -> None:
    os.sched_getaffinity = lambda _: {rank}  # Plan as on a machine with a core for each rank.
    ar.init_process_group(store=dist.FileStore(f"{folder}/store", size), rank=rank, world_size=size)
    route = communicator_of(members_of(None)).agreement().shm
    assert route is not None
    for kib in (1, 8, 1024, 16384):
        x, before = (
            torch.zeros(kib << 9, dtype=torch.bfloat16),
            torch.tensor(route.engine.traffic()),
        )
        ar.all_reduce(x)
        used = torch.tensor(route.engine.traffic()) - before
        steps, written, read = ar.all_reduce(used, op="max").tolist()
        say(
            f"{size:>2} ranks {kib:>5} KiB: {steps:>3} steps; writes {written / x.nbytes:.2f} "
            f"and reads {read / x.nbytes:5.2f} payloads (the least: {2 * (size - 1) / size:.2f})"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    for ranks in (4, 8, 16):
        with tempfile.TemporaryDirectory() as temporary:
            torch.multiprocessing.start_processes(
                count, (ranks, temporary), ranks, start_method="fork"
            )
