"""A 4 MiB all_reduce on 2 hosts x 2 ranks: staged against flat gloo. Needs root, for namespaces."""

import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

import all_reduce_hbm as ar
from harness import medians, say, world_on

sys.path.append(str(Path(__file__).resolve().parent.parent / "scripts"))
import hosts


def measure(rank: int, names: list[str], folder: str) -> None:
    torch.set_num_threads(1)
    hosts.enter(names[rank // 2])
    ar.init_process_group(store=dist.FileStore(f"{folder}/store", 4), rank=rank, world_size=4)
    gloo = world_on("gloo")
    for dtype in (torch.bfloat16, torch.float32):
        x = torch.zeros((4 << 20) // dtype.itemsize, dtype=dtype)
        assert ar.explain(x).route == "staged"
        runs: dict[str, Callable[[], object]] = {
            "staged": functools.partial(ar.all_reduce, x, out=x),
            "flat": functools.partial(dist.all_reduce, x, group=gloo),
        }
        times, sent = medians(runs, 41, gloo), {}
        for name, run in runs.items():
            before = hosts.bytes_sent()
            dist.barrier(gloo)
            run()
            dist.barrier(gloo)
            sent[name] = hosts.bytes_sent() - before
            link = f"{sent[name] / 2**20:.2f} MiB sent by a host"
            say(f"{dtype} {name:<6} {times[name] * 1e3:5.1f} ms, {link}")
        say(f"{times['flat'] / times['staged']:.2f}x flat gloo")
    dist.destroy_process_group()


if __name__ == "__main__":
    with hosts.hosts(2) as made, tempfile.TemporaryDirectory() as temporary:
        torch.multiprocessing.spawn(measure, (made, temporary), nprocs=4)
