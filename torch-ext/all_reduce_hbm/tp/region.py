"""The part of a block between its column- and row-parallel layers, where the ranks differ."""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.compiler import is_compiling

from .._torch.modules import own_attribute, set_for_a_while
from ..collectives import copy_to_group
from ..core.group import Ranks
from .rng import Stream
from .tokens import OwnTokens

Attribute = tuple[object, str, object]  # Its owner, its name and its value.


class Region:
    """What a block's layers share while the block's forward runs.

    The layers keep to this rank's heads or features only while `splits` is set. At any other time,
    as when one is called by itself, they take and give whole tensors.
    """

    splits = False
    tokens: OwnTokens | None = None  # Set while the block runs with sequence parallelism.

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.inputs: list[tuple[Tensor, Tensor]] = []

    def shared_input(self, x: Tensor, ranks: Ranks, retile: bool) -> Tensor:
        """`copy_to_group`, once for all layers that take `x`, so that the backward sums once."""
        if is_compiling() or not self.splits:
            return copy_to_group(x, ranks, retile=retile)
        for given, copied in self.inputs:
            if given is x:
                return copied
        self.inputs.append((x, copy_to_group(x, ranks, retile=retile)))
        return self.inputs[-1][1]

    def close(self) -> None:
        self.stream.use_common()
        if self.inputs:
            self.inputs = []


class shadowed:
    """Sets attributes in a `with`. On a module, each hides a parameter of the same name."""

    def __init__(self, attributes: list[Attribute]) -> None:
        self.attributes = attributes
        self.former = [(owner, name, own_attribute(owner, name)) for owner, name, _ in attributes]

    def __enter__(self) -> None:
        for owner, name, value in self.attributes:
            set_for_a_while(owner, name, value)

    def __exit__(self, *_: object) -> None:
        for owner, name, value in self.former:
            set_for_a_while(owner, name, value)


def summed(modules: Iterable[nn.Module], ranks: Ranks, retile: bool) -> list[Attribute]:
    """The modules' own parameters, for ranks that use them on different heads or tokens."""
    return [
        (module, name, copy_to_group(parameter, ranks, retile=retile))
        for module in modules
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.requires_grad
    ]
