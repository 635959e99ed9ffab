"""The short way into the engine, for a call like one that has already run on `shm`.

At decode sizes even a look-up in Python takes as long as the collective. So replay.cpp keeps the
engine's plan under the call's signature, and checks what is left: the state of the tensors and of
torch. For anything unusual `replay` returns None, and the call goes the long way, which knows what
to do or say about it.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch.engine import tensor_functions
from .._torch.groups import live_groups
from ..routes.base import Call, result_shape
from ..routes.shm import native, plans
from .checks import Request
from .communicator import Communicator
from .group import spelling


def _new_replays() -> Any:
    """None without the core, or on a torch whose tensors it cannot read."""
    with contextlib.suppress(AttributeError, ValueError):
        native.core.use_torch(
            tensor_type=Tensor,
            parameter_type=torch.nn.Parameter,
            exchange=Tensor.__dlpack_c_exchange_api__,
            is_grad_enabled=torch.is_grad_enabled,
            **tensor_functions(),
        )
        return native.core.Replays(live_groups, torch.distributed.ProcessGroup, spelling)
    return None


_replays = _new_replays()

# replay(request, x, out=None, residual=None, weight=None) -> the result, or None
replay: Callable[..., Any] = _replays.run if _replays else lambda *_: None
# key(request, x) is None unless the core can read `x`, and nothing in torch is watching.
key: Callable[..., bytes | None] = _replays.key if _replays else lambda *_: None
# knows(request, x, out) says whether `replay` would run the call now.
knows: Callable[..., bool | None] = _replays.knows if _replays else lambda *_: None
count: Callable[[], int] = _replays.count if _replays else int


def forget(communicator: Communicator | None = None) -> None:
    if _replays:
        _replays.forget(communicator and communicator.owner)


def remember(
    request: Request,
    communicator: Communicator,
    call: Call,
    x: Tensor,
    out: Tensor | None = None,
    *operands: Tensor | None,
    bumps: bool = False,
) -> None:
    """Note that this call has passed all checks, and has run on the CPU.

    `operands` are the residual and weight of all_reduce_rmsnorm. `bumps` asks for `out`'s version
    counter to go up.
    """
    if communicator.members.size == 1 or call.collective not in plans.KINDS or x.is_complex():
        return
    shm = communicator.agreement().shm
    if not shm or not (text := key(request, x, out, *operands)):
        return
    if communicator.choose(call, x.shape, x.dtype, "cpu").route is not shm:
        return
    shape = result_shape(call, x.shape, shm.size)
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    _replays.remember(
        key=text,
        engine=shm.engine,
        plan=plans.plan(call, x.shape, x.dtype, shm.size),
        layout=(shape, strides, x.dtype),
        owner=communicator.owner,
        registered=isinstance(communicator.owner(), torch.distributed.ProcessGroup),
        acquire=communicator.lock.acquire,
        release=communicator.lock.release,
        fail=shm.fail,
        bumps=bumps,
    )
