"""The common small calls, straight from ProcessGroup's methods while nothing in torch is watching.

The way through the dispatcher takes several times as long as such a call. Each function here has
the arguments of its method, and returns None for anything unusual, which then goes that way.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp
from torch.distributed.distributed_c10d import AllgatherOptions

from .. import _torch
from ..core.replay import replay
from ..core.tensors import is_plain, overlap
from ..routes.base import BARRIER, UNEVEN, Call
from . import recorder
from .operators import counts_of
from .served import Served
from .work import Finished

_SUM, _OPS = ReduceOp.SUM, {ReduceOp.AVG: "avg", ReduceOp.MAX: "max", ReduceOp.MIN: "min"}
_UNSET, _CPU = timedelta(milliseconds=-1), torch.device("cpu")
_BARRIER, _UNEVEN = Call(BARRIER), Call(UNEVEN)


def _all_reduce(served: Served, xs: Any = None, opts: Any = None, *_: Any, **__: Any) -> Any:
    if type(opts) is dist.AllreduceOptions and type(xs) is list and len(xs) == 1:
        return _replayed(served, opts, xs[0], xs[0], "all_reduce", _op_of(opts))


def _broadcast(served: Served, xs: Any = None, opts: Any = None, *_: Any, **__: Any) -> Any:
    if type(opts) is dist.BroadcastOptions and type(xs) is list and len(xs) == 1:
        return _replayed(served, opts, xs[0], xs[0], "broadcast", "sum", opts.rootRank)


def _all_gather(served: Served, out: Any = None, x: Any = None, opts: Any = None, **_: Any) -> Any:
    if type(opts) is AllgatherOptions:
        return _replayed(served, opts, x, out, "all_gather", "sum")


def _scatter(served: Served, out: Any = None, x: Any = None, opts: Any = None, **_: Any) -> Any:
    if type(opts) is dist.ReduceScatterOptions:
        return _replayed(served, opts, x, out, "reduce_scatter", _op_of(opts))


def _all_to_all(served: Served, *arguments: Any, **_: Any) -> Any:
    if len(arguments) != 5 or type(arguments[4]) is not dist.AllToAllOptions:
        return None
    out, x, out_splits, splits, opts = arguments
    if _is_direct(served, x) and _is_direct(served, out) and x.dtype is out.dtype:
        sends = counts_of(served.size, x.shape, tuple(splits))
        receives = counts_of(served.size, out.shape, tuple(out_splits))
        if not overlap(x, out):
            run = served.communicator.bind(_UNEVEN, (), x.dtype, "cpu")
            return _now(served, opts, x, out, "all_to_all", run, x, out, sends, receives)


def _barrier(served: Served, opts: Any = None, **_: Any) -> Any:
    ours = type(opts) is dist.BarrierOptions and served.route and opts.device in (None, _CPU)
    if ours and not _torch.is_watched():
        run = served.communicator.bind(_BARRIER, (), torch.uint8, "cpu")
        return _now(served, opts, None, None, BARRIER, lambda: run(None) or True)


def _message(title: str) -> Callable[..., Any]:
    def post(served: Served, xs: Any = None, peer: Any = None, tag: Any = None, **_: Any) -> Any:
        usual = type(xs) is list and len(xs) == 1 and type(peer) is type(tag) is int
        valid = usual and 0 <= peer < served.size and peer != served.rank and 0 <= tag < 1 << 31
        if valid and _is_direct(served, xs[0]):
            return served.post(title, xs[0], peer, tag)

    return post


def _op_of(opts: Any) -> str | None:
    op = opts.reduceOp
    return "sum" if op == _SUM else _OPS.get(op.op)  # The look-up takes three times as long.


def _is_direct(served: Served, x: Any) -> bool:
    ordinary = served.route and type(x) is Tensor and x.layout is torch.strided
    return ordinary and is_plain(x) and not x.is_conj() and not _torch.is_watched()


def _replayed(
    served: Served, opts: Any, x: Any, out: Any, title: str, op: Any, root: int = 0
) -> Any:
    if isinstance(x, Tensor) and isinstance(out, Tensor):
        return _now(
            served, opts, x, out, title, replay, (served.label.number, title, op, root), x, out
        )


def _now(served: Served, opts: Any, x: Any, out: Any, title: str, run: Any, *arguments: Any) -> Any:
    """Like `Served.run`, for a `run` that takes its own turn, or returns None without running."""
    if opts.asyncOp or opts.timeout != _UNSET:
        return None
    served.sequence += 1
    sizes = ((), (), None) if x is None else ((x.shape,), (out.shape,), x.dtype)
    entry = recorder.add(served.label, served.sequence, title, *sizes, served.timeout)
    try:
        ran = run(*arguments) is not None
    finally:
        entry[0] = True
    if not ran:
        served.sequence -= 1
        return entry.clear()
    work = Finished()
    work.outputs = [] if out is None else [out]
    return work


SHORTCUTS: dict[str, Callable[..., Any]] = {
    "allreduce": _all_reduce,
    "broadcast": _broadcast,
    _torch.ALL_GATHER: _all_gather,
    _torch.REDUCE_SCATTER: _scatter,
    _torch.ALL_TO_ALL: _all_to_all,
    "barrier": _barrier,
    "send": _message("send"),
    "recv": _message("recv"),
}
