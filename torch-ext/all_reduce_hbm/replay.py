"""The short way into the engine, for a call like one that has already run on `shm`.

At decode sizes, checking the arguments and choosing the route takes several times as long as the
collective. Their outcome depends only on the options, the shapes and the dtypes, so it is kept
under those, and replay.cpp checks what is left: the state of the tensors and of torch. For
anything unusual `replay` returns None, and the call goes the long way, which knows what to do or
say about it.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch.autograd import forward_ad, profiler
from torch.distributed import ProcessGroup, distributed_c10d
from torch.utils import _python_dispatch

from . import records
from .calls import Call, result_shape
from .communicator import Communicator
from .groups import is_mesh
from .routes.shm import native

Options = tuple[Any, ...]  # All of a call's arguments but its tensors, as the caller gave them.

_CAPACITY = 4096
_entries: dict[bytes, tuple[Any, ...]] = {}  # `Entry` in replay.cpp.
_watched: dict[int, weakref.ref] = {}  # Objects that keys name by their address.


def _new_replays() -> Any:
    """None without the core, or on a torch that lacks something it reads."""
    with contextlib.suppress(AttributeError, ValueError):
        return native.core.Replays(  # `Setup` in replay.cpp.
            *(Tensor, torch.nn.Parameter, Tensor.__dlpack_c_exchange_api__),
            *(_entries, distributed_c10d._pg_map),
            (torch._C._len_torch_dispatch_stack, torch._C._is_tracing),
            (  # Module variables, and their values at rest.
                *(vars(profiler), "_is_profiler_enabled", False),
                *(vars(forward_ad), "_current_level", -1),
                *(vars(_python_dispatch), "_is_in_torch_dispatch_mode", False),
            ),
            *(torch.is_grad_enabled, torch._C._increment_version),
            *(
                sys.intern("requires_grad"),
                sys.intern("dtype"),
                Tensor.is_neg,
                Tensor.storage_offset,
            ),
        )
    return None


def _empty(shape: tuple[int, ...], _: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


# Inductor's allocator skips the dispatcher, and takes half the time.
_allocate = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", _empty)
_replays = _new_replays()

# replay(options, x, out=None, residual=None, weight=None) -> the result, or None
replay: Callable[..., Any] = _replays.run if _replays else lambda *_: None
if _replays:
    records.count_replays = _replays.count


def forget(*_: object) -> None:
    _entries.clear()
    _watched.clear()


def remember(
    options: Options,
    communicator: Communicator,
    call: Call,
    x: Tensor,
    out: Tensor | None = None,
    *norm: Any,
    bumps: bool = False,
) -> None:
    """Note that this call has passed all checks, and has run.

    `norm` is the residual, weight and eps of all_reduce_rmsnorm. `bumps` asks for `out`'s version
    counter to go up.
    """
    route = communicator.agreement.shm if communicator.members.size > 1 else None
    if not _replays or route is None or route.size != communicator.members.size:
        return
    if len(_entries) >= _CAPACITY:
        forget()
    key = _replays.key(options, x, out, *norm[:2])
    if key is None or x.is_complex() or x.ndim == 0 or not _watch(options):
        return
    shape, turns = result_shape(call, x.shape, route.size), communicator.turns
    _entries[key] = (
        *(route.engine, route.plan(call, x, out is None, *norm[1:])),
        *(_allocate, (shape, make_contiguous_strides_for(shape), x.dtype), communicator.owner),
        *(turns.lock.acquire, turns.lock.release, turns.pending, route.fail, bumps),
    )


def _watch(option: Any) -> bool:
    """Whether a key can stand for `option`: by its value, or by its address while it lives."""
    if type(option) in (tuple, list):
        return all(map(_watch, option))
    if isinstance(option, ProcessGroup) or is_mesh(option):
        _watched[id(option)] = weakref.ref(option, forget)
        return True
    return option is None or type(option) in (bool, int, float, str, range)
