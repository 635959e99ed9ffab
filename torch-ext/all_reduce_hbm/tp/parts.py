"""What `parallelize` makes of the modules that are not linear layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..collectives import all_reduce, copy_to_group
from .modules import Sharded
from .shards import Layout


class Embedding(Sharded, nn.Embedding):
    """Each rank looks up the tokens in its span of the vocabulary, and gives zeros for the rest."""

    retile = False

    def forward(self, input: Tensor) -> Tensor:
        start, stop, padding = self.start, self.stop, self.padding_idx
        padding = padding - start if padding is not None and start <= padding < stop else None
        # A token outside the vocabulary is nobody else's, so its look-up raises on every rank.
        theirs = ((input >= 0) & (input < start)) | ((input >= stop) & (input < self.layout.length))
        found = F.embedding((input - start).masked_fill(theirs, 0), self.weight, padding)
        return all_reduce(found.masked_fill(theirs[..., None], 0), self.ranks, retile=self.retile)


class Experts(Sharded):
    """Each rank holds a span of the features of every expert, so all have the same work to do."""

    retile = False

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        def shared(x: Any) -> Any:
            return copy_to_group(x, self.ranks) if isinstance(x, Tensor) else x

        y = super().__call__(*map(shared, args), **{name: shared(x) for name, x in kwargs.items()})
        return all_reduce(y, self.ranks, retile=self.retile)


def sum_gradients(module: Any, layout: Layout) -> None:
    """For a module that all ranks hold but use on other heads, such as a norm over each head."""
    for owner in module.modules():
        names = [name for name, _ in owner.named_parameters(recurse=False)]
        if names:
            owner.summed = names, layout
            module.register_forward_pre_hook(_Shadow(owner).cast)
            module.register_forward_hook(_Shadow(owner).lift, always_call=True)


class _Shadow:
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
