"""Looks up what is bound to a public call's signature, and binds it on its first use."""

from collections.abc import Callable
from dataclasses import dataclass
from marshal import dumps
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch.calls import FakeTensor, is_like, is_watching
from .._torch.groups import live_groups
from ..routes.base import Call
from .checks import Request, checked, has_gradient_rule
from .communicator import CAPACITY
from .group import Members, spelling
from .registry import bindings, communicator_of
from .replay import remember, replay
from .tensors import plain

KINDS = 8  # How many kinds of tensor are kept for one request and shape.
# The parts of a request. It is a plain tuple, since making a named one would double a look-up.
_COLLECTIVE, _RANKS, _OPTIONS = 0, 1, slice(2, None)
_WRITTEN_OUT = frozenset([list, tuple, type(None)])


@dataclass(slots=True)
class Bound:
    members: Members
    call: Call
    run: Any = None  # None while torch is watching, and for a tensor without data.
    direct: bool = False  # Whether `run` can take such a tensor just as it is,
    learns: bool = False  # or once detached, for a call that has a gradient.
    owner: Callable[[], Any] = object
    fits: Callable[[Tensor], bool] = bool


def bind(x: Tensor, request: Request) -> Bound:
    if is_dynamo_compiling() or is_watching():
        return Bound(*checked(x, *request))
    try:  # Unlike a tuple, marshal's bytes tell 1 from True and 1.0, and may stand for lists.
        if type(ranks := request[_RANKS]) in _WRITTEN_OUT:
            key: object = dumps(request, 2), x.shape
        else:
            key = request[_COLLECTIVE], spelling(ranks), dumps(request[_OPTIONS], 2), x.shape
        known = bindings.get(key, ())
    except (AttributeError, RuntimeError, TypeError, ValueError):  # Bad, or too unusual to keep.
        return _bound(x, request)
    for bound in known:
        if bound.fits(x) and bound.owner() in live_groups:
            return bound
    bound = _bound(x, request)
    if len(bindings) >= CAPACITY:
        bindings.clear()
    bindings[key] = bound, *[each for each in known if each.owner is bound.owner][: KINDS - 1]
    return bound


def run_bound(bound: Bound, request: Request, x: Tensor) -> Tensor:
    """Run it outside autograd, on a tensor of any kind, and on the CPU through the replay."""
    if not (x := plain(x)).is_cpu:
        return bound.run(x)
    if (y := replay(request, x)) is None:
        y = bound.run(x)
        remember(request, communicator_of(bound.members), bound.call, x)
    return y


def _bound(x: Tensor, request: Request) -> Bound:
    members, call = checked(x, *request)
    communicator = communicator_of(members)
    bound = Bound(members, call, owner=communicator.owner, fits=is_like(x))
    if not (x.is_meta or isinstance(x, FakeTensor)):
        bound.run = communicator.bind(call, x.shape, x.dtype, x.device.type)
        if not x.is_cpu and x.is_contiguous():  # On the CPU, each tensor's memory is checked.
            bound.direct = plain(x) is x
            learns = x.requires_grad and has_gradient_rule(call)
            bound.learns = learns and plain(values := x.detach()) is values
    return bound
