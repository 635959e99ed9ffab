"""Looks up what is bound to a public call's signature, and binds it on its first use."""

from collections.abc import Callable
from dataclasses import dataclass
from marshal import dumps
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from .._torch import FakeTensor, is_watching, live_groups
from ..routes.base import Call, Run
from .checks import Request, checked
from .communicator import CAPACITY
from .group import Members, spelling
from .registry import bindings, communicator_of


@dataclass(slots=True)
class Bound:
    members: Members
    call: Call
    run: Run | None = None  # None while torch is watching, and for a tensor without data.
    direct: bool = False  # Whether a tensor of this type and device is plain if its flags are.
    owner: Callable[[], Any] = object


def bind(x: Tensor, request: Request) -> Bound:
    if is_dynamo_compiling() or is_watching():
        return Bound(*checked(x, *request))
    ranks = request[1]
    by_value = (
        request
        if ranks is None or type(ranks) is list
        else (spelling(ranks), request[0], request[2:])
    )
    try:  # Unlike a tuple, these bytes tell 1 from True and 1.0, and may stand for lists.
        signature = dumps(by_value, 2), type(x), x.layout, x.shape, x.dtype, x.device
    except (AttributeError, RuntimeError, ValueError):  # Either bad, or too unusual to keep.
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
        return Bound(members, call, owner=communicator.owner)
    run = communicator.bind(call, x.shape, x.dtype, x.device.type)
    needs_care = x.is_cpu or x.is_complex() or type(x) is Parameter or hasattr(x, "trigger_wait")
    return Bound(members, call, run, not needs_care, communicator.owner)
