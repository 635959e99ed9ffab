"""The short way into the engine, for a call like one that has already run on `shm`.

At decode sizes, checking the arguments and choosing the route takes several times as long as the
collective. Their outcome depends only on the options, the shape and the dtype, so it is kept under
those. What is left to check is the state of the tensors and of torch. Anything unusual returns
None, and the call goes the long way, which knows what to do or say about it.
"""

from collections.abc import Hashable
from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad, profiler
from torch.distributed import ProcessGroup
from torch.distributed.distributed_c10d import _pg_map

from .calls import Call, result_shape
from .communicator import Communicator
from .groups import is_mesh
from .records import counts

_CAPACITY = 4096
_entries: dict[Hashable, tuple[Any, ...]] = {}

forget = _entries.clear


def key_of(ranks: Any) -> Hashable:
    """`ranks` as part of a key, which must not keep a process group alive."""
    if type(ranks) is list:
        return tuple(map(key_of, ranks)) if ranks and type(ranks[0]) is list else tuple(ranks)
    if isinstance(ranks, ProcessGroup):
        return "group", id(ranks)
    if type(ranks) in (tuple, range) or ranks is None:
        return ranks
    return key_of(ranks.get_group()) if is_mesh(ranks) and ranks.ndim == 1 else object()


def remember(
    options: Hashable, communicator: Communicator, call: Call, x: Tensor, out: Tensor | None
) -> None:
    """Note that the call with these `options` has passed all checks, and has run."""
    if not x.is_cpu or x.is_complex() or x.ndim == 0 or communicator.members.size == 1:
        return
    route = communicator.agreement.shm
    if route is None or route.size != communicator.members.size:
        return
    if len(_entries) >= _CAPACITY:
        forget()
    shape = result_shape(call, x.shape, route.size) if out is None else out.shape
    turns = communicator.turns
    _entries[options, x.shape, x.dtype, out is None] = (
        *(route.engine.run, route.plan(call, x, out is None), shape, shape == x.shape),
        *(communicator.owner, turns.lock, turns.pending, route.fail),
    )


def replay(options: Hashable, x: Any, out: Any = None) -> Tensor | None:
    if type(x) is not Tensor:
        return None
    try:
        entry = _entries.get((options, x.shape, x.dtype, out is None))
        if entry is None or not x.is_cpu or not x.is_contiguous() or x.is_neg():
            return None
        source = x.data_ptr()
    except (TypeError, RuntimeError):  # Unhashable options, or a tensor without plain storage.
        return None
    run, plan, shape, same_shape, owner, lock, pending, fail = entry
    if (
        not source
        or (x.requires_grad and is_grad_enabled())
        or owner() not in _pg_map
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
        or _len_torch_dispatch_stack()
        or _is_tracing()
    ):
        return None
    if out is None:
        out = x.new_empty(*shape)
        target = out.data_ptr()
    elif out is x and same_shape:
        target = source
    elif not (target := _separate_output(out, shape, x, source)):
        return None
    with lock:
        if pending:
            return None
        counts["shm"] += 1
        if not run(plan, source, target):
            fail(plan)
    return out


def _separate_output(out: Any, shape: tuple[int, ...], x: Tensor, source: int) -> int:
    """The address of `out` if it is plain, fits and lies apart from `x`, else 0."""
    try:
        if type(out) is not Tensor or out.shape != shape or out.dtype is not x.dtype:
            return 0
        if not out.is_cpu or not out.is_contiguous() or out.is_neg() or out.requires_grad:
            return 0
        target = out.data_ptr()
    except RuntimeError:
        return 0
    return target if target >= source + x.nbytes or source >= target + out.nbytes else 0
