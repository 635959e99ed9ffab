"""Sorts torch's operators by what they need of a sharded tensor, from their tags and schemas."""

import enum
from collections.abc import Sequence

import torch
from torch import Tensor

from .._torch.sharding import Arguments, Operator, Options, is_composite, written_arguments


class Kind(enum.Enum):
    COMPOSITE = "made of others, which inference mode leaves to us"
    RESHAPING = "changes a tensor's shape or memory in place"
    VIEW = "returns a view"
    ELEMENTWISE = "each element of its result needs only the same element of each operand"
    FOR_EACH = "the same, on lists of tensors"
    BLIND = "looks at no values"
    OTHER = "may need all of its operands"


aten = torch.ops.aten
_UNTAGGED = {"clone", "copy", "fill", "masked_fill", "zero", "_to_copy", "floor_divide"}
_UNTAGGED |= {f"{name}_like" for name in ("empty", "full", "ones", "zeros")}
_FUSED = {"_fused_adam", "_fused_adamw", "_fused_adagrad", "_fused_sgd"}
_FUSED |= {"_amp_foreach_non_finite_check_and_unscale"}
_BLIND = {"new_empty", "new_full", "new_ones", "new_zeros", "is_same_size", "is_pinned"}


def kind_of(func: Operator) -> Kind:
    name = func.overloadpacket.__name__
    stem = name.removesuffix("_")
    if func.namespace != "aten" or draws(func):
        return Kind.OTHER
    if name in _BLIND or name == "_has_compatible_shallow_copy_type":
        return Kind.BLIND
    if is_composite(func):
        return Kind.COMPOSITE
    if torch.Tag.inplace_view in func.tags:
        return Kind.RESHAPING
    if func.is_view:
        return Kind.VIEW
    if stem.startswith("_foreach_"):
        each = stem.removeprefix("_foreach_")
        return Kind.FOR_EACH if each != "max" and _is_elementwise(each) else Kind.OTHER
    if stem in _FUSED:
        return Kind.FOR_EACH if stem != name else Kind.OTHER
    tagged = torch.Tag.pointwise in func.tags and stem != "equal"
    return Kind.ELEMENTWISE if tagged or stem in _UNTAGGED else Kind.OTHER


def draws(func: Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags


def _is_elementwise(name: str) -> bool:
    packet = getattr(aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return name in _UNTAGGED or any(torch.Tag.pointwise in each.tags for each in overloads)


def written(func: Operator, args: Arguments, kwargs: Options) -> list[object]:
    """The arguments that this call writes to: tensors, or lists of them."""
    return [
        args[index] if index < len(args) else kwargs.get(name)
        for index, name in written_arguments(func)
    ]


def changed(func: Operator, args: Arguments, kwargs: Options) -> list[Tensor]:
    """The tensors that this call writes to."""
    found = written(func, args, kwargs)
    while any(isinstance(x, (list, tuple)) for x in found):
        found = [y for x in found for y in (x if isinstance(x, (list, tuple)) else [x])]
    return [x for x in found if isinstance(x, Tensor)]


def changes_nothing(func: Operator, x: Tensor, options: Sequence[Sequence[int]]) -> bool:
    """Whether this view is `x` as it is, as `view_as` and `expand_as` may ask."""
    return func in (aten.view.default, aten.expand.default) and tuple(options[0]) == x.shape


def broadcasts(shape: torch.Size, to: torch.Size) -> bool:
    ends = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(length in (1, full) for length, full in ends)
