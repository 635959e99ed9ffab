"""Each contender's way to run a collective, as a function of no arguments that returns the result.

There are two *forms*. "Out of place" returns a new tensor, so allocating it is timed. "In place"
writes to memory that exists: the input for all_reduce and broadcast, else a given output.
"""

import contextlib
import os
import secrets
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import collectives
from ..routes.base import Call, result_shape

FORMS = ("out of place", "in place")

# torch 2.13 renamed these two.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

Run = Callable[[], Tensor]
Contender = Callable[[str, Tensor], tuple[Run | None, Run | None]]  # A run for each form.


def ours(collective: str, x: Tensor) -> tuple[Run | None, Run | None]:
    function = getattr(collectives, collective)
    if collective == "broadcast":
        return lambda: function(x, 0), None
    return lambda: function(x), (lambda: function(x, out=x)) if collective == "all_reduce" else None


def through(group: dist.ProcessGroup | None, out_of_place: bool = True) -> Contender:
    """torch.distributed's own functions on `group`."""

    def contender(collective: str, x: Tensor) -> tuple[Run | None, Run | None]:
        shape = _result_shape(collective, x)
        functions: dict[str, Callable[[Tensor], Any]] = {
            "all_reduce": lambda out: dist.all_reduce(out, group=group) or out,
            "broadcast": lambda out: dist.broadcast(out, 0, group) or out,
            "all_gather": lambda out: all_gather_single(out, x, group) or out,
            "reduce_scatter": lambda out: reduce_scatter_single(out, x, group=group) or out,
            "all_to_all": lambda out: dist.all_to_all_single(out, x, group=group) or out,
        }
        function, given = functions[collective], _given_output(collective, x)
        copies = collective == "all_reduce" or (collective == "broadcast" and dist.get_rank() == 0)
        new = x.clone if copies else lambda: x.new_empty(*shape)
        return (lambda: function(new())) if out_of_place else None, lambda: function(given)

    return contender


def local_copy(collective: str, x: Tensor) -> tuple[Run | None, Run | None]:
    """Not a collective: the time that this machine takes to copy the payload."""
    source = x.repeat(dist.get_world_size(), 1) if collective == "all_gather" else x
    out = torch.empty_like(source)
    return None, lambda: out.copy_(source)


def open_mpi() -> Contender:
    """MPI has no 16-bit floats, so `bench` gives it fp32 of as many bytes."""
    import numpy
    from mpi4py import MPI

    world: Any = MPI.COMM_WORLD

    def contender(collective: str, x: Tensor) -> tuple[Run | None, Run | None]:
        array, shape = x.numpy(), _result_shape(collective, x)
        given = _given_output(collective, x)
        given_array, wrap, empty, dtype = given.numpy(), torch.from_numpy, numpy.empty, array.dtype
        if collective == "broadcast":
            new = array.copy if world.Get_rank() == 0 else lambda: empty(shape, dtype)
            return lambda: world.Bcast(out := new()) or wrap(out), lambda: world.Bcast(array) or x
        function: Any = {
            "all_reduce": world.Allreduce,
            "all_gather": world.Allgather,
            "reduce_scatter": world.Reduce_scatter_block,
            "all_to_all": world.Alltoall,
        }[collective]
        source = MPI.IN_PLACE if collective == "all_reduce" else array
        return (
            lambda: function(array, out := empty(shape, dtype)) or wrap(out),
            lambda: function(source, given_array) or given,
        )

    return contender


def deepspeed(referee: dist.ProcessGroup) -> Contender:
    """DeepSpeed's shared-memory all-reduce, which is compiled on first use."""
    rank, size = dist.get_rank(), dist.get_world_size()
    name = [secrets.token_hex(8)]
    dist.broadcast_object_list(name, 0, referee)
    # It names its files in /dev/shm after MASTER_ADDR, and never removes them.
    os.environ.update(LOCAL_SIZE=str(size), MASTER_ADDR=name[0], DS_ACCELERATOR="cpu")
    with contextlib.redirect_stdout(sys.stderr):
        from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder

        module = ShareMemCommBuilder().load(verbose=False)
    try:
        module.initialize(size, rank)
        dist.barrier(referee)
    finally:
        for path in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{name[0]}_*"):
            path.unlink(missing_ok=True)
    new = torch.ops.deepspeed.inference_all_reduce.default
    in_place = torch.ops.deepspeed.inference_all_reduce_.default

    def contender(collective: str, x: Tensor) -> tuple[Run | None, Run | None]:
        return (lambda: new(x), lambda: in_place(x)) if collective == "all_reduce" else (None, None)

    return contender


def _result_shape(collective: str, x: Tensor) -> tuple[int, ...]:
    return result_shape(Call(collective), x.shape, dist.get_world_size())


def _given_output(collective: str, x: Tensor) -> Tensor:
    in_place = collective in ("all_reduce", "broadcast")
    return x if in_place else x.new_empty(_result_shape(collective, x))
