"""Each contender's way to run a collective, as a function of no arguments that returns the result.

There are two *forms*. "Out of place" returns a new tensor, so allocating it is timed. "In place"
writes to memory that exists: the input for all_reduce and broadcast, else a given output. On
Trainium there is a third: the first one in a compiled graph, where a copy of the input is free.
"""

import contextlib
import importlib.util
import os
import secrets
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from .. import buffers, collectives
from . import cases
from .report import COMPILED
from .timing import Turn, turn_of

_VLLM_LIBRARY = "_C"  # The name under which it registers its operators.

# torch 2.13 renamed these two.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Runs(NamedTuple):
    """None is for a form that the contender lacks."""

    out_of_place: Callable[[], Tensor] | None = None
    in_place: Callable[[], Tensor] | None = None


class Entered(Protocol):
    """An `Entrant`, here or in another process."""

    def enter(self, collective: str, rows: int, size: int, traffic: bool) -> dict[str, int]: ...
    def turn_of(self, form: str) -> Turn: ...


Contender = Callable[[str, Tensor, Tensor], Runs]  # (collective, input, where "in place" writes)


class Entrant:
    """One rank of a contender."""

    def __init__(
        self,
        contender: Contender,
        rank: int,
        count: int,
        dtype: str,
        device: torch.device,
        compiles: bool = False,
        allocate: Callable[[Tensor], Tensor] = torch.empty_like,
    ) -> None:
        """`allocate` gives the input and the output their memory, as `torch.empty_like` does."""
        self._contender, self._rank, self._count = contender, rank, count
        self._dtype, self._device = getattr(torch, dtype), device
        self._compiles, self._allocate = compiles, allocate
        self._runs: dict[str, Callable[[], Tensor]] = {}

    def enter(self, collective: str, rows: int, size: int, traffic: bool) -> dict[str, int]:
        """Get ready to time a case. Returns the number of wrong elements for each form."""
        width, count = size // rows // self._dtype.itemsize, self._count
        shape = rows // (count if collective == "all_gather" else 1), width
        expected = cases.answer(collective, self._rank, count, shape, self._dtype)
        sample = cases.sample(self._rank, shape, self._dtype).to(self._device)
        self.x = given = x = self._allocate(sample).copy_(sample)
        if collective not in ("all_reduce", "broadcast"):
            given = self._allocate(x.new_empty(expected.shape))
        new, in_place = self._contender(collective, x, given)
        runs = {"out of place": new, "in place": in_place}
        if new and self._compiles and collective != "broadcast":  # That has no kernel.
            compiled = torch.compile(new, backend="neuron", dynamic=False, fullgraph=True)
            runs = {COMPILED: compiled, **runs}  # "In place" is checked last, as it spoils `x`.
        self._runs = {
            form: _in_traffic(run, x, given) if traffic else run
            for form, run in runs.items()
            if run
        }
        if self._contender in (local_copy, no_call):
            return dict.fromkeys(self._runs, 0)
        return {form: int((run().cpu() != expected).sum()) for form, run in self._runs.items()}

    def turn_of(self, form: str) -> Turn:
        return turn_of(self._runs[form], self._device)


def _in_traffic(run: Callable[[], Tensor], x: Tensor, like: Tensor) -> Callable[[], Tensor]:
    """A producer writes the input before each call, and a consumer reads the result after it."""
    source, sink = x.clone(), torch.empty_like(like)

    def in_traffic() -> Tensor:
        x.copy_(source)
        return sink.copy_(run())

    return in_traffic


def ours(collective: str, x: Tensor, given: Tensor) -> Runs:
    function = getattr(collectives, collective)
    if collective == "broadcast":
        return Runs(lambda: function(x, 0), lambda: function(x, 0, out=given))
    return Runs(lambda: function(x), lambda: function(x, out=given))


def through(group: dist.ProcessGroup | None, out_of_place: bool = True) -> Contender:
    """torch.distributed's own functions on `group`."""

    def contender(collective: str, x: Tensor, given: Tensor) -> Runs:
        functions: dict[str, Callable[[Tensor], object]] = {
            "all_reduce": lambda out: dist.all_reduce(out, group=group),
            "broadcast": lambda out: dist.broadcast(out, 0, group),
            "all_gather": lambda out: all_gather_single(out, x, group),
            "reduce_scatter": lambda out: reduce_scatter_single(out, x, group=group),
            "all_to_all": lambda out: dist.all_to_all_single(out, x, group=group),
        }
        call = functions[collective]

        def function(out: Tensor) -> Tensor:
            call(out)
            return out

        copies = collective == "all_reduce" or (collective == "broadcast" and dist.get_rank() == 0)
        new = x.clone if copies else lambda: torch.empty_like(given)
        return Runs((lambda: function(new())) if out_of_place else None, lambda: function(given))

    return contender


def local_copy(collective: str, x: Tensor, given: Tensor) -> Runs:
    """Not a collective: the time that this machine takes to copy the result."""
    source = torch.ones_like(given)
    return Runs(in_place=lambda: given.copy_(source))


def no_call(collective: str, x: Tensor, given: Tensor) -> Runs:
    """Not a collective: with traffic, the time of the write and the read alone."""
    return Runs(in_place=lambda: given)


def shared_like(x: Tensor) -> Tensor:
    return buffers.empty(x.shape, dtype=x.dtype)


def vllm_problem(size: int) -> str | None:
    """Why vLLM's shared-memory kernel cannot run here. It loads vLLM's operators to find out."""
    if not importlib.util.find_spec("vllm"):
        return "vllm is not installed; run bench in the environment of a CPU build of it"
    if size not in (2, 3, 4, 8):
        return f"vLLM's kernel takes 2, 3, 4 or 8 ranks, not {size}"
    with contextlib.redirect_stdout(sys.stderr):
        importlib.import_module("vllm.platforms").current_platform.import_kernels()
    if not hasattr(getattr(torch.ops, _VLLM_LIBRARY), "init_shm_manager"):
        return "this vLLM has no shared-memory kernel: on x86 it needs a CPU build and AVX-512"
    return None


def vllm(referee: dist.ProcessGroup) -> Contender:
    """Set up as vLLM does it, and called without its communicator's Python."""
    operators, name = getattr(torch.ops, _VLLM_LIBRARY), [f"all_reduce_hbm-{secrets.token_hex(8)}"]
    dist.broadcast_object_list(name, 0, referee)
    dist.all_reduce(threads := torch.tensor(torch.get_num_threads()), dist.ReduceOp.MIN, referee)
    try:
        handle = operators.init_shm_manager(
            name[0], dist.get_world_size(), dist.get_rank(), int(threads)
        )
        dist.barrier(referee)
        operators.join_shm_manager(handle, name[0])
        dist.barrier(referee)
    finally:
        Path(f"/dev/shm/{name[0]}_{dist.get_rank()}").unlink(missing_ok=True)
    reduce, gather = operators.shm_allreduce.default, operators.shm_all_gather.default

    def contender(collective: str, x: Tensor, given: Tensor) -> Runs:
        if collective == "all_reduce":
            return Runs(lambda: reduce(handle, y := x.clone()) or y, lambda: reduce(handle, x) or x)
        if collective == "all_gather":
            return Runs(
                lambda: gather(handle, x, y := torch.empty_like(given)) or y,
                lambda: gather(handle, x, given) or given,
            )
        return Runs()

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

    def contender(collective: str, x: Tensor, given: Tensor) -> Runs:
        return Runs(lambda: new(x), lambda: in_place(x)) if collective == "all_reduce" else Runs()

    return contender
