"""Looks up what is bound to a public call's signature, and binds it on its first use."""

import marshal
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch import FakeTensor, is_tracing, live_groups
from ..routes.base import Call, Run
from .checks import Request, check_tensor, checked
from .communicator import CAPACITY
from .group import Members, spelling
from .registry import bindings, communicator_of


class Bound(NamedTuple):
    members: Members
    call: Call
    run: Run | None = None  # None for a call that is traced.
    owner: Callable[[], Any] = object


def bind(x: Tensor, request: Request) -> Bound:
    if is_dynamo_compiling() or is_tracing():
        return Bound(*checked(x, *request))
    try:
        ranks = request[1]
        by_value = ranks is None or type(ranks) is list
        # Unlike a tuple of them, these bytes tell 1 from True and 1.0, and may hold lists.
        text = marshal.dumps(request if by_value else (request[0], spelling(ranks), request[2:]), 2)
        signature = text, type(x), x.layout, x.shape, x.dtype, x.device
    except (AttributeError, RuntimeError, ValueError):  # Either bad, or too unusual to keep.
        check_tensor("x", x)
        return _bound(x, request)
    bound = bindings.get(signature)
    if bound is None or bound.owner() not in live_groups:
        bound = _bound(x, request)
        if len(bindings) >= CAPACITY:
            bindings.clear()
        bindings[signature] = bound
    return bound


def _bound(x: Tensor, request: Request) -> Bound:
    members, call = checked(x, *request)
    communicator = communicator_of(members)
    if x.is_meta or isinstance(x, FakeTensor):
        return Bound(members, call, None, communicator.owner)
    run = communicator.bind(call, x.shape, x.dtype, x.device.type)
    return Bound(members, call, run, communicator.owner)
