"""What makes a block's own code work on one rank's heads, beside its layers."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from ..collectives import copy_to_group
from .layout import Layout
from .region import Attribute, summed

Arguments = tuple[tuple[object, ...], dict[str, object]]  # The positional ones and the keywords.
Forward = Callable[..., object]


class Count(NamedTuple):
    """An attribute such as `num_heads`."""

    name: str
    by_rank: tuple[int, ...]


class Boundary:
    """What enters and leaves a block. A subclass knows the arguments that have heads."""

    def call(self, forward: Forward, arguments: Arguments, rank: int | None) -> object:
        """Run the block on the heads of `rank`, or on all heads if that is None."""
        args, kwargs = arguments
        return forward(*args, **kwargs)

    def for_trial(self, arguments: Arguments) -> Arguments:
        """The arguments without those that hold one rank's heads."""
        return arguments

    def whole_part(self, output: object) -> object:
        """The part of the output that must not depend on how the block is divided."""
        return output


@dataclasses.dataclass
class Shares:
    """Paths are relative to the block, so they hold for a copy of it too."""

    layout: Layout  # Of any of its layers, for the group.
    heads: Layout | None = None  # Of the query heads, if the block is an attention.
    kv_heads: Layout | None = None
    owner: str = ""  # The module that holds the column layers, and the counts.
    counts: list[Count] = dataclasses.field(default_factory=list)
    summed: list[str] = dataclasses.field(default_factory=list)  # Modules used on every head.
    by_head: list[str] = dataclasses.field(default_factory=list)  # Parameters, as [..., heads].

    def attributes(self, block: nn.Module, rank: int, retile: bool) -> list[Attribute]:
        """What stands in for the block's attributes while it runs on the heads of `rank`."""
        found: list[Attribute] = [
            (block.get_submodule(self.owner), name, by_rank[rank]) for name, by_rank in self.counts
        ]
        for path in self.summed if torch.is_grad_enabled() else ():
            found += summed(block.get_submodule(path).modules(), self.layout.ranks, retile)
        for path in self.by_head:
            assert self.heads
            parent, _, name = path.rpartition(".")
            owner = block.get_submodule(parent)
            whole = copy_to_group(getattr(owner, name), self.layout.ranks, retile=retile)
            found.append((owner, name, self.heads.of(rank).take(whole, -1)))
        return found
