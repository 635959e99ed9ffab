"""What a sharded tensor and its views hold, and how they are gathered and written back.

rules.py runs torch's operators on these two classes, and tensor.py derives from them the classes
that users meet.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._torch import sharding
from .._torch.sharding import local_of, spec_of
from ..core.compile import is_traced
from ..core.group import Ranks
from . import files, vectors
from .exchange import agreed, meet
from .layout import Layout
from .mesh import cuts_of, ranks_along

_Self = TypeVar("_Self", bound="Shards")
Selection = Callable[[Tensor], Tensor]  # From a whole tensor to a view of it.


class Shards(DTensor):
    """A tensor of the whole shape, of which this rank holds a part."""

    label = "a sharded weight"  # Which tensor this is, in words that are equal on all its ranks.

    @functools.cached_property
    def cuts(self) -> list[Layout]:
        return cuts_of(self)

    @property
    def ranks(self) -> Ranks:
        """The tensor-parallel group."""
        return ranks_along(self.device_mesh, self.device_mesh.ndim - 1)

    def holding(self: _Self, local: Tensor) -> _Self:
        """A tensor that is sharded as this one is."""
        new = sharding.new_dtensor(type(self), local, sharding.spec_for(self, local.dtype))
        new.label = self.label
        return new

    def viewed(self, blank: Tensor, select: Selection) -> "Window":
        """The view that `select` takes. `blank` is that view of a tensor without values."""
        raise NotImplementedError

    def part_of(self, x: Tensor) -> Tensor:
        """This rank's part of an operand that broadcasts to this tensor's shape."""
        if x is self or (isinstance(x, DTensor) and self.is_cut_like(x)):
            return local_of(x)
        x = whole(x)
        for cut in self.cuts if x.ndim else ():
            dim = cut.dim - self.ndim
            if x.ndim >= -dim and x.shape[dim] == cut.length:
                x = cut.take(x, dim)
        return x

    def agreed(self, x: Tensor) -> Tensor:
        """The first rank's `x`, if it is a plain tensor that is about to be cut into parts.

        Parts of different tensors, such as two randomised SVDs, would not add up to either.
        """
        if isinstance(x, (DTensor, Window)) or x.numel() < 2 or x.layout != torch.strided:
            return x
        if is_traced(x) or is_traced(local_of(self)):
            return x
        purpose = f"combine a plain tensor of shape {list(x.shape)} with {self.label}"
        return agreed(x, self.ranks, purpose)

    def is_cut_like(self, x: DTensor) -> bool:
        ours, theirs = spec_of(self), spec_of(x)
        if ours is theirs:
            return True
        if not isinstance(x, Shards):
            return files.is_own(x, self)
        same = ours.placements == theirs.placements and ours.mesh == theirs.mesh
        return same and self.shape == x.shape

    def announce(self, cut: Layout, operation: str) -> None:
        """Raise unless the other ranks of this cut are at the same operation on the same tensor."""
        if not is_traced(local_of(self)):
            vectors.check_unwritten(local_of(self))
            # FSDP2's cut joins ranks of other groups, which number their tensors by themselves.
            is_ours = cut is self.cuts[0] and not self.placements[-1].is_replicate()
            label = self.label if is_ours else Shards.label
            meet(cut.ranks, f"run {operation} on {label}, of shape {list(self.shape)}")

    def joined(self, local: Tensor, operation: str) -> Tensor:
        """The whole tensor, from `local`, which is this rank's part in or outside autograd."""
        for cut in reversed(self.cuts):
            self.announce(cut, operation)
            local = cut.whole(local)
        return local

    def write(self, value: Tensor) -> None:
        """Keep this rank's part of a whole tensor."""
        local_of(self).copy_(self.part_of(self.agreed(value)))
        self.note_change()

    def note_change(self) -> None:
        """Below autograd no version counter moves, yet saved tensors go by the part's."""
        if not local_of(self).is_inference():
            torch.autograd.graph.increment_version(local_of(self))


class Window(Tensor):
    """A view of `source`. It holds no values: each use gathers them, so it is never out of date."""

    source: Shards
    selection: Selection


def source_of(x: Shards | Window) -> Shards:
    return x.source if isinstance(x, Window) else x


def whole(x: Tensor, operation: str = "a gather") -> Tensor:
    """`x` as a plain tensor, outside autograd if it was none. It may share `x`'s memory."""
    if isinstance(x, Shards):
        return x.joined(local_of(x), operation)
    if isinstance(x, Window):
        return x.selection(whole(x.source, operation))
    if isinstance(x, DTensor):
        files.check_own(x)
        return local_of(x) if files.cuts_in(x) == [] else DTensor.full_tensor(x).detach()
    return x
