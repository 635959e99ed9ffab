"""The part of a block between its column- and row-parallel layers, where the ranks differ."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..collectives import copy_to_group
from ..core.group import Ranks


class Region:
    """Sums the gradient of each input once, and gives dropout a random stream for each rank.

    The ranks' common stream is put aside meanwhile, and moves on only if the region drew from its
    own. So a model without dropout here draws the numbers that the whole model would.
    """

    def __init__(self, rank: int, has_dropout: bool) -> None:
        self.rank, self.has_dropout = rank, has_dropout
        self.inputs: list[tuple[Tensor, Tensor]] = []
        self.aside: list[tuple[Any, Tensor, Tensor]] = []  # Generator, common state, first own.

    def shared_input(self, x: Tensor, ranks: Ranks) -> Tensor:
        if is_compiling():
            return copy_to_group(x, ranks)
        for given, copied in self.inputs:
            if given is x:
                return copied
        self.inputs.append((x, copy_to_group(x, ranks)))
        return self.inputs[-1][1]

    def use_own_stream(self, device: torch.device) -> None:
        if is_compiling():
            if self.has_dropout:
                torch.compiler.disable(self.use_own_stream)(device)
        elif not self.aside:
            common = [(each, each.get_rng_state()) for each in generators(device)]
            seed = int(_draw()) + self.rank
            for each, state in common:
                (torch.default_generator if each is torch.random else each).manual_seed(seed)
                self.aside.append((each, state, each.get_rng_state()))

    def use_common_stream(self) -> None:
        if self.aside and is_compiling():
            torch.compiler.disable(self.use_common_stream)()
        elif self.aside:
            drew = any(not torch.equal(each.get_rng_state(), own) for each, _, own in self.aside)
            for each, state, _ in self.aside:
                each.set_rng_state(state)
            self.aside = []
            if drew:
                _draw()

    def close(self, *_: object) -> None:
        if self.aside:
            self.use_common_stream()
        if self.inputs:
            self.inputs = []


def generators(device: torch.device) -> list[Any]:
    """The modules that hold the random state of the CPU and of `device`."""
    module = getattr(torch, device.type, None)
    return [torch.random, module] if hasattr(module, "get_rng_state") else [torch.random]


def _draw() -> Tensor:
    return torch.randint(2**31, (), device="cpu")
