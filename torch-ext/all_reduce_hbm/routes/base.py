"""What a call is, and the one interface through which every route serves it."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

ROUTES = ("nki", "shm", "staged", "dist", "local")
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
REDUCING = ("all_reduce", "reduce_scatter")
SCATTERING = ("reduce_scatter", "all_to_all")
# A fused call is offered only to the route of its collective. If that refuses, it runs unfused.
FUSED = {
    "all_gather_matmul": "all_gather",
    "matmul_reduce_scatter": "reduce_scatter",
    "all_reduce_rmsnorm": "all_reduce",
}
BARRIER, UNEVEN = "barrier", "all_to_all with splits"  # For the backend.
OPS = ("sum", "avg", "max", "min")
SHAPE_BYTES = 24

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
COMPLEX = (torch.complex32, torch.complex64, torch.complex128)
INTEGERS = tuple(getattr(torch, f"{u}int{bits}") for bits in (8, 16, 32, 64) for u in ("", "u"))

Shape = tuple[int, ...]
Partition = tuple[tuple[int, ...], ...]
Run = Callable[..., Any]


class Call(NamedTuple):
    collective: str
    op: str = "sum"
    dim: int = 0  # Never negative.
    root: int = 0  # An index in the group, not a global rank.
    retile: bool = False
    lnc: int | None = None
    partition: Partition = ()
    operands: tuple[Any, ...] = ()  # What a route must know of a fused call's other arguments.
    shaped: bool = True  # Whether ranks must agree on the shape. gloo's calls need not.


class Route:
    name: str  # One of ROUTES.
    reason: str
    # Whether the ranks go through a call step by step. Such a route compares their calls itself,
    # and an error in it leaves the peers half way.
    lockstep = False

    def refusal(self, call: Call, shape: Shape, dtype: torch.dtype) -> str | None:
        """Why this route does not serve the call, or None. All ranks must answer alike."""
        raise NotImplementedError

    def describe(self, call: Call, shape: Shape, dtype: torch.dtype) -> str:
        """What `explain` says when no earlier route has refused."""
        return self.reason

    def bind(self, call: Call, shape: Shape, dtype: torch.dtype) -> Run:
        """Do every look-up for a call that is not refused, and return `run(x, out, *operands)`.

        Its tensors are contiguous and outside autograd. It returns `out`, if that is given and
        suits the route, and else a new contiguous tensor that is no view.
        """
        raise NotImplementedError


class Off(Route):
    """Stands in for a fast route that the group cannot use."""

    def __init__(self, reason: str, warn: Callable[[str], None] | None = None) -> None:
        self.reason, self._warn = reason, warn

    def refusal(self, call: Call, shape: Shape, dtype: torch.dtype) -> str:
        if self._warn:
            self._warn(self.reason)
        return self.reason


class LocalRoute(Route):
    name, reason = "local", "the group has one rank"

    def refusal(self, call: Call, shape: Shape, dtype: torch.dtype) -> str | None:
        return self.reason if call.collective in FUSED else None

    def bind(self, call: Call, shape: Shape, dtype: torch.dtype) -> Run:
        if call.collective == "all_gather" and not shape:
            return lambda x, out: x[None].clone()
        return lambda x, out, *_: x.clone()


def can_reduce(dtype: torch.dtype, op: str) -> bool:
    if dtype in COMPLEX:
        return op in ("sum", "avg")
    return dtype in FLOATS or (op != "avg" and (dtype in INTEGERS or dtype == torch.bool))


def result_shape(call: Call, shape: Sequence[int], size: int) -> Shape:
    result, collective = list(shape), FUSED.get(call.collective, call.collective)
    if collective == "all_gather":
        result = result or [1]
        result[call.dim] *= size
    elif collective == "reduce_scatter":
        result[call.dim] //= size
    return tuple(result)


def compared_shape(call: Call, shape: Shape) -> str:
    """The shape without its dimensions of size 1, as text of at most SHAPE_BYTES.

    It is empty where the number of elements says as much, and ends in a digest if it is too long.
    """
    sizes = [str(size) for size in shape if size != 1]
    text = "x".join(sizes) if call.shaped and len(sizes) > 1 else ""
    if len(text) <= SHAPE_BYTES:
        return text
    return f"{text[: SHAPE_BYTES - 11]}...{zlib.crc32(text.encode()):08x}"


def stacked(call: Call, shape: Shape, size: int, run: Callable[[Tensor], Tensor]) -> Run:
    """Bind a `run` that scatters its input's first dimension, or gathers along its result's."""
    dim, result = call.dim, result_shape(call, shape, size)
    gathers, scatters = call.collective == "all_gather", call.collective in SCATTERING

    def along_dim(x: Tensor, out: Tensor | None) -> Tensor:
        if scatters:
            x = x.unflatten(dim, (size, shape[dim] // size)).movedim(dim, 0).contiguous()
        y = run(x).view(size, *shape).movedim(0, dim) if gathers else run(x)
        return y.contiguous().view(result).detach()

    return along_dim


def averaged(x: Tensor, size: int, total: Callable[[Tensor], Tensor]) -> Tensor:
    """Return total(x) / size. 16-bit floats are summed in fp32, where the sum cannot overflow."""
    if x.is_complex():
        return torch.view_as_complex(averaged(torch.view_as_real(x), size, total))
    return (total(x.float() if x.element_size() == 2 else x) / size).to(x.dtype)
