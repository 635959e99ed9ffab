"""A decoder layer's step for one new token in each sequence, in our C++ kernels.

Streaming the weights empties the CPU's caches, after which each of a layer's fifty small torch
operations takes tens of microseconds. This takes their place, in two halves, between which the
caller keeps its cache and attends:

    q, k, v = rotated(query(norm(x))), rotated(key(norm(x))), value(norm(x))
    x = x + out(attention(q, k, v))
    x = x + down(silu(gate(mlp_norm(x))) * up(mlp_norm(x)))
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from ..collectives import all_reduce
from ..core.group import Ranks
from ..core.replay import replay

if TYPE_CHECKING:
    from .._core import Decode


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Part(NamedTuple):
    """Stands for `get().narrow(dim, start, stop - start)`, which C++ takes anew at each step.

    A kept view would go stale, or hold on to memory that its parameter has given up.
    """

    get: Callable[[], Tensor]
    dim: int
    start: int
    stop: int


def summing(ranks: Ranks, retile: bool) -> tuple[object, ...]:
    """How C++ sums a row layer's products. To the peers it is the layer's own all_reduce."""
    request = "all_reduce", ranks, None, "sum", retile
    return replay, request, lambda y: all_reduce(y, ranks, retile=retile, out=y)


@dataclass(slots=True)
class Step:
    """The tuples are the flat argument lists of `Decode`'s methods, which _core.pyi describes."""

    head_width: int
    projecting: tuple[object, ...]
    gating: tuple[object, ...]
    finishing: tuple[object, ...]
    out: Callable[[Tensor], Tensor]
    down: Callable[[Tensor], Tensor]
    mlp: Callable[[Tensor], Tensor]  # The model's own code, from the MLP's norm to `down`.

    def heads(
        self, core: "Decode", x: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """The queries, keys and values. Or None, if the kernels cannot take this step."""
        return core.project(x, self.head_width, cos, sin, *self.projecting)

    def finish(self, core: "Decode", x: Tensor, attended: Tensor) -> Tensor:
        if (y := core.finish(x, attended, *self.finishing)) is not None:
            return y
        x = x + self.out(attended)
        gated = core.gate(x, *self.gating)
        return x + (self.mlp(x) if gated is None else self.down(gated))
