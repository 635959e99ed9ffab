"""The backend beside its peers: `messages`, `overhead`, `waits`, `parallel` or `steps`."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import all_reduce_hbm as ar
from all_reduce_hbm.cli import mpi, ranks
from harness import join, medians, say, world_on

ROUNDS = 31


def messages() -> None:
    """Half a round trip. gloo is called on its backend object, which spares it PyTorch's layer.

    The ranks are not pinned, since gloo's own thread would have to share its rank's core.
    """
    if "OMPI_COMM_WORLD_SIZE" not in os.environ:
        launcher = mpi.launch_words("openmpi") or sys.exit("this needs Open MPI and mpi4py")
        sys.exit(subprocess.call([*launcher, "-n", "2", sys.executable, *sys.argv]))
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    store = dist.FileStore(world.bcast(f"{tempfile.gettempdir()}/{uuid.uuid4()}"), 2)
    dist.init_process_group("shm", store=store, rank=world.rank, world_size=2)
    referee = world_on("gloo")
    gloo: Any = referee._get_backend(torch.device("cpu"))
    peer = 1 - dist.get_rank()

    def trip(send: Callable[[], object], receive: Callable[[], object]) -> Callable[[], object]:
        first, second = (send, receive) if peer else (receive, send)
        return lambda: (first(), second())

    def contenders(x: torch.Tensor) -> dict[str, Callable[[], object]]:
        array = x.numpy()
        return {
            "ours": trip(lambda: dist.send(x, peer), lambda: dist.recv(x, peer)),
            "gloo": trip(
                lambda: gloo.send([x], peer, 0).wait(), lambda: gloo.recv([x], peer, 0).wait()
            ),
            "Open MPI": trip(lambda: world.Send(array, peer), lambda: world.Recv(array, peer)),
        }

    for kib in (0.0625, 4, 16, 64, 256, 1024, 4096, 16384, 65536):
        times = medians(contenders(torch.ones(int(kib * 256))), ROUNDS, referee)
        say(f"{kib:7g} KiB: " + ", ".join(f"{n} {t * 5e5:.1f} us" for n, t in times.items()))


def overhead() -> None:
    """A 4 KiB call directly, through the backend, and on torch's own backend that does nothing."""
    x, y, half, double = (torch.zeros(count) for count in (1024, 1024, 512, 2048))
    cases: dict[str, tuple[Callable[[], object], Callable[[Any], object]]] = {
        "all_reduce": (lambda: ar.all_reduce(x, out=x), lambda g: dist.all_reduce(x, group=g)),
        "broadcast": (lambda: ar.broadcast(x, 0), lambda g: dist.broadcast(x, None, g, False, 0)),
        "all_gather": (lambda: ar.all_gather(x), lambda g: dist.all_gather_single(double, x, g)),
        "reduce_scatter": (
            lambda: ar.reduce_scatter(x),
            lambda g: dist.reduce_scatter_single(half, x, group=g),
        ),
        "all_to_all": (lambda: ar.all_to_all(x), lambda g: dist.all_to_all_single(y, x, group=g)),
    }
    idle = {}
    if "RANK" in os.environ:
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=2)
        for name, (_, through) in cases.items():
            turns = timeit.repeat(partial(through, dist.group.WORLD), number=1000, repeat=ROUNDS)
            idle[name] = statistics.median(turns) / 1000
        dist.destroy_process_group()
    referee = join()
    for name, (direct, through) in cases.items():
        runs: dict[str, Any] = {"direct": direct, "backend": partial(through, dist.group.WORLD)}
        times = {**medians(runs, ROUNDS, referee), "PyTorch alone": idle[name]}
        say(f"{name}: " + ", ".join(f"{n} {t * 1e6:.1f} us" for n, t in times.items()))


def waits() -> None:
    """A 4 KiB all_reduce in each way that it can be waited for."""
    x, ops, options = torch.zeros(1024), torch.ops._c10d_functional, dist.AllreduceOptions()
    reduce, wait = ops.all_reduce_.default, ops.wait_tensor.default

    def forms(group: Any) -> dict[str, Callable[[], object]]:
        name, virtual = group.group_name, dist.ProcessGroup.allreduce  # What C++ calls, as in DDP.
        return {
            "plain": lambda: dist.all_reduce(x, group=group),
            "async_op": lambda: dist.all_reduce(x, group=group, async_op=True).wait(),
            "from C++": lambda: virtual(group, [x], options).wait(),
            "functional": lambda: wait(reduce(x, "sum", name)),
            "future": lambda: dist.all_reduce(x, group=group, async_op=True).get_future().wait(),
        }

    def alone(group: Any) -> dict[str, float]:
        turns = {n: timeit.repeat(f, number=500, repeat=ROUNDS) for n, f in forms(group).items()}
        return {name: statistics.median(times) / 500 for name, times in turns.items()}

    rows = {}
    if "RANK" in os.environ:
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=2)
        rows["PyTorch alone"] = alone(dist.group.WORLD)
        dist.destroy_process_group()
    referee = join()
    rows["backend"] = medians(forms(dist.group.WORLD), ROUNDS, referee)
    for row, times in rows.items():
        say(f"{row}: " + ", ".join(f"{n} {t * 1e6:.1f} us" for n, t in times.items()))


def parallel() -> None:
    """The forward and backward of eight linear layers on 16 rows, under DDP and under FSDP2."""
    referee = join()

    def step(kind: str, width: int, group: Any) -> Callable[[], object]:
        model: Any = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(8)))
        if kind == "DDP":
            model = DistributedDataParallel(model, process_group=group)
        else:
            for module in (*model, model):
                fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"))
        x = torch.randn(16, width)
        return lambda: (model.zero_grad(), model(x).sum().backward())

    groups = {"gloo": world_on("gloo"), "ours": dist.group.WORLD}
    for kind in ("DDP", "FSDP2"):
        for width in (64, 512):
            runs = {name: step(kind, width, group) for name, group in groups.items()}
            times = medians(runs, ROUNDS, referee)
            say(f"{kind} {width}: " + ", ".join(f"{n} {t * 1e3:.2f} ms" for n, t in times.items()))


def steps() -> None:
    """The scripts of tests/unchanged, with and without the variable."""
    folder = Path(__file__).resolve().parent.parent / "tests" / "unchanged"
    for library in sys.argv[2:] or ("trainer", "accelerate", "lightning"):
        times: dict[str, list[float]] = {"0": [], "1": []}
        for value in "01" * int(os.environ.get("RUNS", 3)):
            sizes = {"STEPS": "60", "WIDTH": "256", "OMP_NUM_THREADS": "1"}
            text = subprocess.check_output(
                [*ranks.torchrun(2), folder / f"with_{library}.py"],
                env={**os.environ, **sizes, "ALL_REDUCE_HBM_REPLACE_GLOO": value},
                stderr=subprocess.DEVNULL,
            )
            times[value].append(json.loads(text.splitlines()[-1])["step"])
        gloo, ours = map(statistics.median, times.values())
        say(f"{library}: gloo {gloo * 1e3:.1f} ms, ours {ours * 1e3:.1f} ms, {gloo / ours:.2f}x")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (messages, overhead, waits, parallel, steps)}
    parts.get("".join(sys.argv[1:2]), lambda: sys.exit(__doc__))()
