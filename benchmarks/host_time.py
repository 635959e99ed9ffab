"""What an eager Trainium all_reduce costs on the host, with a kernel that returns at once.

This times the package's own Python, on the tests' stand-in. It says nothing about Trainium.
Run `make hub` first.
"""

import functools
import os
import statistics
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.device_mesh import init_device_mesh

ROOT = Path(__file__).resolve().parent.parent
REPO = "local/all-reduce-hbm-neuron-kernels"


class Bare(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, x: torch.Tensor) -> torch.Tensor:
        return x.detach()


def microseconds(call: Callable[[], object]) -> float:
    return timeit.timeit(call, number=1000) * 1e3


def measure(rank: int, folder: str) -> None:
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_KERNELS=f"{REPO}={ROOT / 'dist' / 'hub'}")
    sys.path.insert(0, str(ROOT / "tests" / "standin"))
    import torch_neuronx
    from kernels import get_kernel

    import all_reduce_hbm

    def kernel(x: torch.Tensor, groups: object) -> torch.Tensor:
        return x

    torch_neuronx.wrap_nki = lambda _: {1: kernel, 2: kernel}
    store = dist.FileStore(f"{folder}/store", 2)
    dist.init_process_group("neuron", store=store, rank=rank, world_size=2)
    mesh = init_device_mesh("neuron", (1, 2), mesh_dim_names=("dp", "tp"))["tp"]
    x = torch.ones(128, 4096, dtype=torch.bfloat16).to("neuron")
    copies = {"pip": all_reduce_hbm, "Hub": get_kernel(REPO, version=1, trust_remote_code=True)}
    calls: dict[str, Callable[[], object]] = {}
    for source, ar in copies.items():
        for form, ranks in {"the world": None, "a rank list": [0, 1], "a mesh": mesh}.items():
            assert ar.explain(x, ranks).route == "nki"
            calls[f"{source}, {form}"] = functools.partial(ar.all_reduce, x, ranks)
    calls["pip, the world, NkiAllReduce.apply"] = lambda: all_reduce_hbm.NkiAllReduce.apply(x)
    # The stand-in's own tensors would run each of torch's operators in Python.
    learning = torch._C._acc.create_empty_tensor(x.shape, x.dtype).requires_grad_()
    calls["pip, the world, with requires_grad"] = lambda: all_reduce_hbm.all_reduce(learning)
    calls["of which a bare autograd.Function"] = lambda: Bare.apply(learning)
    if rank == 0:
        y = torch.ones(1, 128, 4096)
        calls["what a 3-D input adds, on the CPU"] = lambda: y.view(128, 4096).view_as(y).detach()
        turns = [{name: microseconds(call) for name, call in calls.items()} for _ in range(201)]
        for name in calls:
            print(f"{name:<35} {statistics.median(turn[name] for turn in turns):5.2f} us")
    dist.barrier()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        torch.multiprocessing.spawn(measure, (temporary,), nprocs=2)
