"""`wrap_nki`, with every rule of the Neuron contract enforced."""

import json

import torch
import torch.distributed as dist
from nki.collectives import ReplicaGroup

from .device import runtime
from .utils import get_logical_neuron_cores

launches = []  # (kernel, groups, shape, dtype)
_wrapped, _links = set(), {}


def register_nki_constant_args():
    """Its presence says that Dynamo can trace a ReplicaGroup argument."""


def wrap_nki(kernel, /):
    assert kernel.name not in _wrapped, "wrap each kernel once"
    _wrapped.add(kernel.name)
    runtime.started = True
    return Caller(kernel, 1)


class Caller:
    def __init__(self, kernel, lnc):
        self.kernel, self.lnc = kernel, lnc

    def __getitem__(self, lnc):
        return Caller(self.kernel, lnc)

    def __call__(self, x, replica_group, *sizes):
        assert isinstance(replica_group, ReplicaGroup)
        assert len(sizes) == self.kernel.takes_size
        assert not isinstance(x, torch.nn.Parameter), "detach a Parameter"
        assert not (x.requires_grad and torch.is_grad_enabled()), "a kernel has no backward"
        assert x.device.type == "neuron"
        assert x.is_contiguous()
        size = len(replica_group.groups[0])
        assert all(given == size for given in sizes)
        return launch(x, self.kernel.name, self.lnc, str(replica_group.groups), size)


@torch.library.custom_op("stand_in::launch", mutates_args=())
def launch(x: torch.Tensor, kernel: str, lnc: int, table: str, size: int) -> torch.Tensor:
    groups = json.loads(table)
    ours = next(group for group in groups if dist.get_rank() in group)
    assert lnc == int(get_logical_neuron_cores()), "NCC_ILLC059: compiled for another LNC"
    listed = sorted(rank for group in groups for rank in group)
    assert listed == list(range(dist.get_world_size())), "pass a partition of the whole world"
    assert all(len(group) == size > 1 for group in groups), "Invalid NEFF"
    assert x.dtype in (torch.bfloat16, torch.float16, torch.float32)
    assert x.ndim == 2
    assert 0 < x.numel() < 2**31
    assert len(x) % (128 * size if kernel in ("reduce_scatter", "all_to_all") else 128) == 0
    if kernel == "all_to_all":
        assert size * lnc % 8 == 0, "all_to_all would hang: not whole chips"
        assert ours == list(range(ours[0] // size * size, ours[0] // size * size + size))
    launches.append((kernel, groups, tuple(x.shape), x.dtype))

    place, xs = ours.index(dist.get_rank()), [torch.empty_like(x) for _ in ours]
    _link(tuple(ours), place).allgather([xs], [x]).wait()
    if kernel == "all_gather":
        return torch.cat(xs)
    if kernel == "all_to_all":
        return torch.cat([theirs.chunk(size)[place] for theirs in xs])
    total = torch.stack(xs).float().sum(0).to(x.dtype)
    return total if kernel == "all_reduce" else total.chunk(size)[place].clone()


@launch.register_fake
def _(x, kernel, lnc, table, size):
    rows = {"all_gather": len(x) * size, "reduce_scatter": len(x) // size}.get(kernel, len(x))
    return x.new_empty(rows, x.shape[1])


def _link(ranks, place):
    if ranks not in _links:
        store = dist.PrefixStore(f"nki{ranks}", dist.distributed_c10d._get_default_store())
        _links[ranks] = dist.ProcessGroupGloo(store, place, len(ranks))
    return _links[ranks]
