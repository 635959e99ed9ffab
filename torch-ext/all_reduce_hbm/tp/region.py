"""The part of a block between its column- and row-parallel layers, where the ranks differ."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..collectives import copy_to_group
from ..core.group import Ranks
from .layout import Layout
from .rng import Stream


class Region:
    """Sums the gradient of each input once, and gives dropout a random stream for each rank."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.inputs: list[tuple[Tensor, Tensor]] = []

    def shared_input(self, x: Tensor, ranks: Ranks) -> Tensor:
        if is_compiling():
            return copy_to_group(x, ranks)
        for given, copied in self.inputs:
            if given is x:
                return copied
        self.inputs.append((x, copy_to_group(x, ranks)))
        return self.inputs[-1][1]

    def close(self, *_: object) -> None:
        self.stream.use_common()
        if self.inputs:
            self.inputs = []


def sum_gradients(module: Any, layout: Layout) -> None:
    """For a module that all ranks hold but use on other heads, such as a norm over each head."""
    for owner in module.modules():
        names = [name for name, _ in owner.named_parameters(recurse=False)]
        if names:
            owner.summed = names, layout
            module.register_forward_pre_hook(Shadow(owner).cast)
            module.register_forward_hook(Shadow(owner).lift, always_call=True)


class Shadow:
    """An attribute hides the parameter of the same name, for the length of one forward."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def cast(self, *_: object) -> None:
        names, layout = self.owner.summed
        for name in names if torch.is_grad_enabled() else ():
            self.owner.__dict__[name] = copy_to_group(getattr(self.owner, name), layout.ranks)

    def lift(self, *_: object) -> None:
        for name in self.owner.summed[0] if torch.is_grad_enabled() else ():
            self.owner.__dict__.pop(name, None)
