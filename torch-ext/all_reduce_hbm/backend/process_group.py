"""The process group behind `init_process_group("shm")`: the engine, with gloo inside for the rest.

Every collective takes its turn in the communicator's one order, including those that gloo
serves. Sends and receives are not overridden, and go straight to gloo.
"""

# torch's stubs describe the pybind overloads, which a Python subclass cannot mirror.
# mypy: disable-error-code="override, assignment, call-arg"

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from .._torch import tree_leaves
from ..core.communicator import Communicator
from ..core.group import Members
from ..core.registry import refuse_forked_child, release_destroyed
from ..core.replay import replay
from ..routes.base import Call
from . import transfers
from .arguments import (
    check_dense,
    check_fit,
    check_list,
    counts_of,
    listed,
    op_of,
    options_of,
    reducible,
)
from .work import Finished, Queued, watch_at_exit

_CPU = torch.device("cpu")
_DONE = Finished([])  # For a replayed call with async_op=False, whose caller only waits.
_COLLECTIVE_OF = {
    "allreduce": "all_reduce",
    "allreduce_coalesced": "all_reduce",
    "allgather": "all_gather",
    "broadcast": "broadcast",
    "reduce_scatter": "reduce_scatter",
    "reduce_scatter_tensor_coalesced": "reduce_scatter",
}


class ShmProcessGroup(ProcessGroup):
    def __init__(self, options: Any) -> None:
        rank, size = options.group_rank, options.group_size
        super().__init__(rank, size)
        ranks = tuple(options.global_ranks_in_group or range(size))
        self._store, self._size = options.store, size
        self.communicator = Communicator(
            Members(ranks, rank, options.group_id),
            self,
            self._store,
            options.timeout.total_seconds(),
        )
        gloo = self.communicator.gloo(self._store)._get_backend(_CPU)
        watch_at_exit(self.communicator)
        self._set_default_backend(ProcessGroup.BackendType.GLOO)
        self._register_backend(_CPU, ProcessGroup.BackendType.GLOO, gloo)

    def getBackendName(self) -> str:
        return "shm"

    def get_group_store(self) -> dist.Store:
        return self._store

    def abort(self) -> None:
        self.communicator.abandon()

    def shutdown(self) -> None:
        communicator = self.__dict__.pop("communicator", None)
        if communicator is not None:
            communicator.in_turn(communicator.turns.close)
            release_destroyed(also=communicator)

    def allreduce(self, tensors: Any, opts: Any = None, *, op: Any = None) -> Any:
        if type(opts) is not dist.AllreduceOptions or type(tensors) is not list:
            opts = options_of(dist.AllreduceOptions, reduceOp=op if opts is None else opts)
            return self.allreduce(listed(tensors), opts)
        if len(tensors) != 1:
            return self._by_gloo("allreduce", opts, tensors, tensors)
        x, op = tensors[0], op_of(opts)
        options = self, "all_reduce", op
        if not opts.asyncOp and replay(options, x, x) is not None:
            return _DONE
        if op is None or not reducible(op, tensors):
            return self._by_gloo("allreduce", opts, tensors, tensors)
        return self._transfer(Call("all_reduce", op), tensors, tensors, opts, options)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Any:
        opts = opts or dist.AllreduceCoalescedOptions()
        op = op_of(opts)
        if op is None or not reducible(op, tensors):
            return self._by_gloo("allreduce_coalesced", opts, tensors, tensors)
        return self._transfer(Call("all_reduce", op), tensors, tensors, opts)

    def broadcast(self, tensors: Any, opts: Any = None, *, root: Any = None) -> Any:
        if type(opts) is not dist.BroadcastOptions or type(tensors) is not list:
            opts = options_of(dist.BroadcastOptions, rootRank=root if opts is None else opts)
            return self.broadcast(listed(tensors), opts)
        if len(tensors) != 1:
            return self._by_gloo("broadcast", opts, tensors, tensors)
        root = opts.rootRank
        options = self, "broadcast", root
        if not opts.asyncOp and replay(options, tensors[0], tensors[0]) is not None:
            return _DONE
        if not 0 <= root < self._size:
            raise ValueError(f"broadcast: root {root} is outside a group of {self._size} ranks")
        return self._transfer(Call("broadcast", root=root), tensors, tensors, opts, options)

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Any:
        options = self, "all_gather"
        if opts and not opts.asyncOp and replay(options, x, out) is not None:
            return _DONE
        return self.all_gather_single_coalesced([out], [x], opts, options)

    def all_gather_single_coalesced(
        self, outs: list[Tensor], xs: list[Tensor], opts: Any = None, options: Any = None
    ) -> Any:
        for x, out in zip(xs, outs, strict=True):
            check_fit("all_gather", x, [out], self._size * x.numel())
        return self._transfer(Call("all_gather"), xs, outs, opts, options)

    def allgather(self, outs: Any, xs: Any, opts: Any = None) -> Any:
        if isinstance(xs, Tensor):
            outs, xs = [outs], [xs]
        if len(xs) != 1:
            return self._by_gloo("allgather", opts, outs, outs, xs)
        return self._gather_to_lists(outs, xs, opts)

    def allgather_coalesced(self, by_rank: list[Any], xs: list[Tensor], opts: Any = None) -> Any:
        return self._gather_to_lists([list(outs) for outs in zip(*by_rank, strict=True)], xs, opts)

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Any:
        opts = opts or dist.ReduceScatterOptions()
        options = self, "reduce_scatter", op_of(opts)
        if not opts.asyncOp and replay(options, x, out) is not None:
            return _DONE
        return self.reduce_scatter_single_coalesced([out], [x], opts, options)

    def reduce_scatter_single_coalesced(
        self, outs: list[Tensor], xs: list[Tensor], opts: Any = None, options: Any = None
    ) -> Any:
        opts = opts or dist.ReduceScatterOptions()
        for x, out in zip(xs, outs, strict=True):
            check_fit("reduce_scatter", out, [x], self._size * out.numel())
        op = op_of(opts)
        if op is None or not reducible(op, xs):
            return self._by_gloo("reduce_scatter_tensor_coalesced", opts, outs, outs, xs)
        return self._transfer(Call("reduce_scatter", op), xs, outs, opts, options)

    def reduce_scatter(self, outs: Any, xs: Any, opts: Any = None) -> Any:
        if isinstance(outs, Tensor):
            outs, xs = [outs], [xs]
        opts = options_of(dist.ReduceScatterOptions, reduceOp=opts)
        op = op_of(opts)
        if len(outs) != 1 or op is None or not reducible(op, outs):
            return self._by_gloo("reduce_scatter", opts, outs, outs, xs)
        check_list(self._size, "reduce_scatter", outs[0], xs[0], outs[0].numel())
        return self._start(opts, outs, transfers.scatter_from_list, op, xs[0], outs[0])

    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_splits: list[int], splits: list[int], opts: Any = None
    ) -> Any:
        check_fit("all_to_all", x, [out], None)
        counts = counts_of(self._size, x, splits), counts_of(self._size, out, out_splits)
        return self._start(opts, [out], transfers.exchange, x, out, *counts)

    def alltoall(self, outs: list[Tensor], xs: list[Tensor], opts: Any = None) -> Any:
        for tensors in (xs, outs):
            check_list(self._size, "all_to_all", xs[0], tensors, None)
        return self._start(opts, outs, transfers.exchange_lists, xs, outs)

    def barrier(self, opts: Any = None) -> Any:
        timeout = opts if isinstance(opts, timedelta) else getattr(opts, "timeout", None)
        if timeout is None or timeout <= timedelta(0) or getattr(opts, "asyncOp", True):
            return self._start(opts, [], transfers.barrier)
        work = self._start(None, [], transfers.barrier)
        work.wait(timeout)
        return work

    def reduce(self, tensors: Any, *rest: Any) -> Any:
        return self._rooted("reduce", tensors, *rest)

    def gather(self, outs: Any, *rest: Any) -> Any:
        return self._rooted("gather", outs, *rest)

    def scatter(self, outs: Any, *rest: Any) -> Any:
        return self._rooted("scatter", outs, *rest)

    # The names that torch used before 2.13, and still answers to.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _start(self, opts: Any, result: Any, action: Callable[..., Any], *arguments: Any) -> Any:
        """Run action(communicator, *arguments) in its turn: now, unless the call is async."""
        refuse_forked_child(self)
        communicator = self.__dict__.get("communicator")
        if communicator is None:
            raise RuntimeError("this process group has been destroyed")

        if not getattr(opts, "asyncOp", True):
            return Finished(
                communicator.in_turn(lambda: action(communicator, *arguments)) or result
            )
        # By the time the job runs, the caller may have left inference mode or refilled its lists.
        inference = torch.is_inference_mode_enabled()
        result, arguments = _copied(result), _copied(arguments)

        def job() -> Any:
            with torch.inference_mode(inference):
                return action(communicator, *arguments) or result

        return Queued(communicator.turns.submit(job), communicator)

    def _transfer(
        self, call: Call, xs: list[Tensor], outs: list[Tensor], opts: Any, options: Any = None
    ) -> Any:
        check_dense(call.collective, [*xs, *outs])
        return self._start(opts, outs, transfers.transfer, call, xs, outs, options)

    def _gather_to_lists(self, lists: list[list[Tensor]], xs: list[Tensor], opts: Any) -> Any:
        for x, outs in zip(xs, lists, strict=True):
            check_list(self._size, "all_gather", x, outs, x.numel())
        result = [out for outs in lists for out in outs]
        return self._start(opts, result, transfers.gather_to_lists, xs, lists)

    def _by_gloo(self, method: str, opts: Any, outs: Any, *arguments: Any) -> Any:
        """A form that the engine lacks. It is announced, since a peer may be using the engine."""
        x = tree_leaves(outs)[0]
        op = opts.reduceOp.op.name.lower() if hasattr(opts, "reduceOp") else "sum"
        call = Call(_COLLECTIVE_OF[method], op, root=getattr(opts, "rootRank", 0))

        def action(communicator: Communicator, *given: Any) -> Any:
            def run(*_: Any) -> Any:
                return transfers.by_gloo(communicator, method, *given)

            route = communicator.fallback("cpu")
            return communicator.as_call(run, route, call, x.shape, x.dtype, "cpu")(x)

        return self._start(opts, outs, action, outs, *arguments, *([opts] if opts else []))

    def _rooted(self, method: str, outs: Any, *rest: Any) -> Any:
        """Not announced: on gloo, some ranks of these may finish before others have called."""
        return self._start(rest[-1], outs, transfers.by_gloo, method, outs, outs, *rest)


def _copied(value: Any) -> Any:
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value
