"""The subclass of torch's `Backend`: a method for each of torch.distributed's calls.

Every group also has a real gloo, which gets the calls that the engine does not have. A synchronous
call returns None, as torch allows.
"""

import itertools
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Literal, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from .._torch import backend as private
from .._torch.calls import is_profiling
from .._torch.compiler import never_compiled
from ..core.communicator import BACKEND, counts
from ..core.registry import refuse_forked_child
from ..core.replay import key, knows, replay
from ..core.tensors import plain
from ..routes.base import OPS, Call, can_reduce
from ..routes.waits import Wait
from . import operators
from .operators import TOKEN, Action, Request, Tensors
from .queue import Step
from .served import RECEIVING, Served, catch_up
from .work import Arrange, Finished, GlooMessage, Message, Queued

Handle = dist.Work | None

_OPS = {op: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_SUM, _NO_TIMEOUT = dist.ReduceOp.SUM, timedelta(milliseconds=-1)


class Options(Protocol):
    """What torch's classes of options have. Only reductions have an op, and some calls a root."""

    asyncOp: bool
    timeout: timedelta
    reduceOp: dist.ReduceOp
    rootRank: int


@never_compiled
class ShmBackend(private.Backend):
    # Before 2.16, torch recurses without end if a Python backend leaves one of these out.
    supports_splitting = True
    supports_coalescing = supports_shrinking = supports_reconfigure = supports_window = False
    supports_time_estimate = _supports_time_estimate = False

    def __init__(self, gloo: private.Gloo, store: dist.Store, label: str) -> None:
        """`label` starts the names of the profiler's events: it is "shm", or "gloo" if replaced."""
        super().__init__(gloo.rank(), gloo.size())
        self._gloo, self._label, self._calls = gloo, label, 0
        self._served = Served(gloo, store, private.forwards_polls())
        self._number = next(_numbers)
        # Under TORCH_DISTRIBUTED_DEBUG=DETAIL torch holds only the C++ half of this object.
        self._served.backend = self

    def allreduce(self, xs: Tensors, opts: Options) -> Handle:
        request = self._request("all_reduce", opts)
        if len(xs) == 1 and (work := self._repeat(request, opts, xs[0], xs[0])) is not False:
            return work
        return self._start("allreduce", request, opts, operators.only, xs)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, xs: Tensors, opts: Options) -> Handle:
        request = self._request("all_reduce", opts)
        return self._start("allreduce_coalesced", request, opts, operators.each, xs)

    def reduce(self, xs: Tensors, opts: Options) -> Handle:
        request = self._request("all_reduce", opts, opts.rootRank)
        return self._start("reduce", request, opts, operators.reduce, xs, title="reduce")

    def broadcast(self, xs: Tensors, opts: Options) -> Handle:
        request = self._request("broadcast", None, opts.rootRank)
        if len(xs) == 1 and (work := self._repeat(request, opts, xs[0], xs[0])) is not False:
            return work
        return self._start("broadcast", request, opts, operators.only, xs)

    def allgather(self, lists: list[Tensors], xs: Tensors, opts: Options) -> Handle:
        request = self._request("all_gather")
        work = self._start("allgather", request, opts, operators.all_gather, lists, xs)
        return _arranged(work, lambda _: lists) if len(lists) > 1 else work

    def allgather_coalesced(self, lists: list[Tensors], xs: Tensors, opts: Options) -> Handle:
        request, prepare = self._request("all_gather"), operators.all_gather_coalesced
        work = self._start("allgather_coalesced", request, opts, prepare, lists, xs)
        return _arranged(work, lambda _: lists) if len(lists) > 1 else work

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Options) -> Handle:
        request = self._request("all_gather")
        if (work := self._repeat(request, opts, x, out)) is False:
            work = self._start("all_gather_single", request, opts, operators.each, out, x)
        return work and _arranged(work, partial(_by_rank, self._served.size, False))

    def all_gather_single_coalesced(self, outs: Tensors, xs: Tensors, opts: Options) -> Handle:
        request = self._request("all_gather")
        if len(xs) != 1 or (work := self._repeat(request, opts, *xs, *outs)) is False:
            work = self._start(
                "all_gather_single_coalesced", request, opts, operators.each, outs, xs
            )
        return work and _arranged(work, partial(_by_rank, self._served.size, True))

    def reduce_scatter(self, outs: Tensors, lists: list[Tensors], opts: Options) -> Handle:
        request, lists = self._request("reduce_scatter", opts), [_read(xs, opts) for xs in lists]
        return self._start("reduce_scatter", request, opts, operators.reduce_scatter, outs, lists)

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Options) -> Handle:
        request, (x,) = self._request("reduce_scatter", opts), _read([x], opts)
        if (work := self._repeat(request, opts, x, out)) is not False:
            return work
        return self._start("reduce_scatter_single", request, opts, operators.each, out, x)

    def reduce_scatter_single_coalesced(self, outs: Tensors, xs: Tensors, opts: Options) -> Handle:
        request, xs = self._request("reduce_scatter", opts), _read(xs, opts)
        if len(xs) == 1 and (work := self._repeat(request, opts, *xs, *outs)) is not False:
            return work
        return self._start(
            "reduce_scatter_single_coalesced", request, opts, operators.each, outs, xs
        )

    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_splits: list[int], splits: list[int], opts: Options
    ) -> Handle:
        request = self._request("all_to_all")
        even = splits == out_splits and operators.are_even(splits, self._served.size, x, out)
        if even and (work := self._repeat(request, opts, x, out)) is not False:
            return work
        prepare, extras = operators.all_to_all_single, (out_splits, splits)
        return self._start("all_to_all_single", request, opts, prepare, out, x, extras=extras)

    def alltoall(self, outs: Tensors, xs: Tensors, opts: Options) -> Handle:
        request = self._request("all_to_all")
        return self._start("alltoall", request, opts, operators.all_to_all, outs, xs)

    def gather(self, lists: list[Tensors], xs: Tensors, opts: Options) -> Handle:
        request = self._request("gather", None, opts.rootRank)
        return self._start("gather", request, opts, operators.gather, lists, xs)

    def gather_single(self, out: Tensor, x: Tensor, opts: Options) -> Handle:
        is_root = opts.rootRank == self._served.rank
        lists = [list(out.view(self._served.size, *x.shape).unbind())] if is_root else []
        return self.gather(lists, [x], opts)

    def scatter(self, outs: Tensors, lists: list[Tensors], opts: Options) -> Handle:
        request = self._request("scatter", None, opts.rootRank)
        return self._start("scatter", request, opts, operators.rooted, outs, lists)

    def barrier(self, opts: Options) -> Handle:
        request = self._request("barrier")
        if (work := self._repeat(request, opts, TOKEN, TOKEN)) is not False:
            return work
        return self._start("barrier", request, opts, operators.barrier)

    def monitored_barrier(self, opts: Options, wait_all_ranks: bool) -> None:
        waiter = self._served.waiter("monitored_barrier")
        self._await_earlier_calls(opts)
        with Wait(waiter._replace(timeout=_seconds(opts) or waiter.timeout)):
            self._gloo.monitored_barrier(opts.timeout, wait_all_ranks)
        catch_up()

    def send(self, xs: Tensors, peer: int, tag: int) -> dist.Work:
        return self._message("send", xs, peer, tag)

    def recv(self, xs: Tensors, peer: int, tag: int) -> dist.Work:
        return self._message("recv", xs, peer, tag)

    def recv_anysource(self, xs: Tensors, tag: int) -> dist.Work:
        private.ensure_source_rank()
        return self._message("recvAnySource", xs, None, tag)

    def getBackendName(self) -> str:
        return BACKEND

    @property
    def options(self) -> private.Backend.Options:
        return self._gloo.options

    def split(self, store: dist.Store, ranks: list[int], opts: object) -> "ShmBackend":
        return ShmBackend(self._gloo.split(store, ranks, opts), store, self._label)

    def merge(self, store: dist.Store, opts: object, rank: int, size: int) -> object:
        return self._gloo.merge(store, opts, rank, size)

    def set_timeout(self, timeout: timedelta) -> None:
        self._served.set_timeout(timeout.total_seconds())

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    def _set_sequence_number_for_group(self) -> None:
        """As on gloo, every rank counts from zero, so there is nothing to agree on."""

    def shutdown(self) -> None:
        self._served.close()

    def abort(self) -> None:
        self._served.communicator.abandon()
        self._gloo.abort()

    def _request(self, collective: str, opts: Options | None = None, root: int = 0) -> Request:
        """Count a call, and return its request. Only reductions pass `opts`."""
        self._calls += 1
        op = "sum" if opts is None or (given := opts.reduceOp) == _SUM else _OPS[given.op]  # type: ignore[attr-defined]
        return self._number, collective, op, root

    def _repeat(
        self, request: Request, opts: Options, x: Tensor, out: Tensor
    ) -> Handle | Literal[False]:
        """Make a call like an earlier one through the replay, or return False."""
        served, later = self._served, opts.asyncOp
        if opts.timeout != _NO_TIMEOUT or served.closed:
            return False
        if later or served.queue.pending:
            if not knows(request, x, out):
                return False
            action = partial(operators.again, served, request, x, out)
            work = served.run(action, [] if x is TOKEN else [out], later)
            return work if later else _waited(work)
        if replay(request, x, out) is None:
            return False
        if RECEIVING:
            catch_up()
        return None

    def _start(
        self,
        method: str,
        request: Request,
        opts: Options,
        prepare: Callable[..., Action],
        *tensors: Tensor | Tensors | list[Tensors],
        extras: tuple[list[int], ...] = (),
        title: str = "",
    ) -> Handle:
        """Check a call and make it. `tensors` are the method's outputs and then its inputs."""
        served, call = self._served, operators.call_of(request)
        if served.forked:
            refuse_forked_child()
        title = title or call.collective
        if not 0 <= call.root < served.size:
            raise ValueError(f"{title}: root {call.root} is outside a group of {served.size} ranks")
        outputs, inputs = (operators.flat(list(some)) for some in (tensors[:1], tensors[-1:]))

        def on_gloo(*given: object) -> dist.Work:
            return getattr(self._gloo, method)(*given, *extras, opts)

        if served.closed or not all(x.is_cpu for x in (*inputs, *outputs)):
            self._await_earlier_calls(opts)
            return on_gloo(*tensors)
        ours = all(_is_for_the_engine(x, call) for x in (*inputs, *outputs))
        action = prepare(served, request, *tensors, *extras) if ours else None
        # gloo makes its own events for the profiler.
        end_profile = self._profile(title, inputs) if action else None
        by_gloo = action is None
        action = action or partial(operators.by_gloo, served, call, on_gloo, tensors, outputs)
        seconds, behind = _seconds(opts), bool(served.queue.pending)
        job = partial(_job, served, action, seconds, end_profile)
        work = served.run(job, outputs, opts.asyncOp, may_refuse=by_gloo)
        if behind and isinstance(work, Queued):
            work.limit = seconds
        return work if opts.asyncOp else _waited(work)

    def _await_earlier_calls(self, opts: Options) -> None:
        """Before a call that goes straight to gloo, which must see all calls in one order."""
        work = None if self._served.closed else self._served.run(int, [], later=False)
        if isinstance(work, Queued):
            work.limit = _seconds(opts)
            work.wait()

    def _message(self, title: str, xs: Tensors, peer: int | None, tag: int) -> dist.Work:
        """A `peer` of None is any rank."""
        served = self._served
        if peer is not None and (not 0 <= peer < served.size or peer == served.rank):
            raise ValueError(f"{title}: {peer} is not another rank of this group of {served.size}")
        self._calls += 1
        source = -1 if peer is None else peer
        usual = served.courier and tag >= 0 and len(xs) == 1
        if usual and key(None, x := xs[0]) and not x.is_conj():
            return served.post(title, x, source, tag)
        if served.forked:
            refuse_forked_child()
        if not (usual and x.is_cpu and x.is_contiguous()):  # On one host, gloo only raises.
            counts["dist"] += 1
            start = self._gloo.send if title == "send" else self._gloo.recv
            work = self._gloo.recv_anysource(xs, tag) if peer is None else start(xs, peer, tag)
            return GlooMessage(work, served.waiter(title, source), xs, source)
        if title != "send" and (x.is_conj() or x.is_neg()):
            raise ValueError(f"{title}: resolve this conjugate or negative view first")
        end_profile = self._profile(title, xs)
        posted = served.post(title, plain(x), source, tag)
        if isinstance(posted, Message):
            posted.outputs, posted.end_profile = xs, end_profile
        elif end_profile:
            end_profile()
        return posted

    def _profile(self, title: str, inputs: Tensors) -> Step | None:
        return private.start_event(f"{self._label}:{title}", inputs) if is_profiling() else None


_numbers = itertools.count()


def _job(served: Served, action: Step, seconds: float | None, end_profile: Step | None) -> None:
    try:
        if seconds:
            served.limit(seconds)
        action()
        catch_up()
    finally:
        if seconds:
            served.limit(None)
        if end_profile:
            end_profile()


def _waited(work: Handle) -> Handle:
    """Finish a synchronous call, which has a handle only if it is behind other calls."""
    if work:
        work.wait()
    return None


def _is_for_the_engine(x: Tensor, call: Call) -> bool:
    if x.layout != torch.strided or x.is_nested or x.is_quantized:
        return False
    return "reduce" not in call.collective or (call.op in OPS and can_reduce(x.dtype, call.op))


def _seconds(opts: Options) -> float | None:
    return max(0, opts.timeout.total_seconds()) or None


def _read(xs: Tensors, opts: Options) -> Tensors:
    """gloo reads a reduce_scatter's input at the call, so a program may reuse it at once."""
    return [plain(x).clone() for x in xs] if opts.asyncOp else xs


def _arranged(work: Handle, arrange: Arrange) -> Handle:
    if isinstance(work, Finished):
        work.arrange = arrange
    return work


def _by_rank(size: int, coalesced: bool, outputs: Tensors) -> list:
    """How gloo's future presents what was gathered into whole tensors."""
    parts = [list(out.chunk(size)) if out.dim() else [out] for out in outputs]
    if coalesced and size > 1:
        return [list(tensors) for tensors in zip(*parts, strict=False)]
    return [x for tensors in parts for x in tensors]
