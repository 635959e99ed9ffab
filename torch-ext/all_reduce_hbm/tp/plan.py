"""Turns a plan, which gives a style for each module's name, into layouts. Nothing is changed yet.

A block is the smallest module round some column- and row-parallel layers. If their sizes fit
together, they are divided by the same heads or features, and blocks.py decides for each call
whether the block is split. Otherwise each layer is divided by itself, and always gathers its output
or splits its input.
"""

import dataclasses
from collections.abc import Mapping

from torch import nn

from ..core.group import Ranks, members_of
from .experts import layouts_of_experts
from .layout import Layout, feature_spans
from .shares import Shares
from .sizes import Misfit, divide
from .steps import OPENING, ROWS, Dialect, Step, refuse, steps_of

_IN_BLOCKS = (*OPENING, "row", "summed", "by_head", "outside")


@dataclasses.dataclass
class Block:
    """A block that can be split."""

    module: nn.Module
    layers: list[nn.Module]
    shares: Shares
    # If a published plan vouches for the block's code: the modules that are not between its layers.
    outside: tuple[str, ...] | None


def resolve(
    model: nn.Module, plan: Mapping[str, str], ranks: Ranks, dialect: Dialect, published: bool
) -> tuple[list[Step], list[Block]]:
    """Returns the steps that divide a module, and the blocks among them."""
    steps = steps_of(model, plan, dialect, published)
    inner = [step for step in steps if step.kind in _IN_BLOCKS]
    by_block: dict[str, list[Step]] = {}
    for step in inner:
        by_block.setdefault(_block_of(step.name, inner), []).append(step)
    blocks = []
    for name, own in by_block.items():
        nested = [other for other in by_block if other.startswith(f"{name}.")]
        try:
            blocks.append(_block(model, name, own, nested, ranks, dialect if published else None))
        except Misfit as misfit:
            for step in own:
                gathering = "gather" if step.kind in OPENING else "whole"
                step.kind, step.reason = "split" if step.kind == "row" else gathering, str(misfit)
    for step in steps:
        if step.kind == "experts":
            step.layouts = layouts_of_experts(step.module, ranks)
        elif step.kind in ("gather", "split", "embedding"):
            step.layouts = _own_layouts(step, ranks)
    _respect_ties(model, steps)
    return [step for step in steps if step.layouts], blocks


def _block_of(name: str, steps: list[Step]) -> str:
    while name := name.rpartition(".")[0]:
        kinds = {step.kind for step in steps if step.name.startswith(f"{name}.")}
        if "row" in kinds and kinds & set(OPENING):
            break
    return name


def _block(
    model: nn.Module,
    name: str,
    steps: list[Step],
    nested: list[str],
    ranks: Ranks,
    publisher: Dialect | None,
) -> Block:
    """`nested` names the blocks inside this one. `publisher` is None for the user's own plan."""
    module, prefix = model.get_submodule(name), f"{name}." if name else ""

    def paths(*kinds: str) -> list[str]:
        return [step.name.removeprefix(prefix) for step in steps if step.kind in kinds]

    if not (paths("row") and paths(*OPENING)):
        raise Misfit("the plan does not give it both column and row layers")
    outside = None
    if publisher:
        if not publisher.is_vouched_for(module):
            raise Misfit("the published plan does not know its code")
        others = [*paths("outside"), *(other.removeprefix(prefix) for other in nested)]
        for path, _ in module.named_parameters():
            is_known = _is_within(path, [*paths(*_IN_BLOCKS), *others])
            if not (is_known or publisher.is_adapter_weight(path)):
                raise Misfit(f"the published plan leaves out its parameter {path}")
        parts, layers = dict(module.named_modules()), paths(*OPENING, "row")
        between = [x for path, x in parts.items() if not _is_within(path, layers + others)]
        if all(map(publisher.is_known_part, between)):
            outside = tuple(path for path in parts if _is_within(path, others))
    shares = divide(name, module, steps, ranks)
    shares.summed, shares.by_head = paths("summed"), paths("by_head")
    for path in shares.by_head:
        if not shares.heads or module.get_parameter(path).shape[-1:] != (shares.heads.length,):
            refuse(prefix + path, "'by_head' needs one value for each head in its last dimension")
    return Block(module, [step.module for step in steps if step.layouts], shares, outside)


def _is_within(path: str, parents: list[str]) -> bool:
    return any(f"{path}.".startswith(f"{parent}.") for parent in parents)


def _own_layouts(step: Step, ranks: Ranks) -> dict[str, Layout]:
    """For a layer that takes and gives whole tensors. If it is too small, it stays whole."""
    size = members_of(ranks).size
    layout = Layout.over(ranks, feature_spans(step.features, size), step.dim)
    return {"weight": layout} if step.features >= size else {}


def _respect_ties(model: nn.Module, steps: list[Step]) -> None:
    """A parameter is divided only if all the modules that hold it divide it alike."""
    divided = {step.module: step for step in steps if step.layouts}
    holders: dict[int, dict[nn.Module, Layout | None]] = {}
    for module in model.modules():
        step = divided.get(module)
        for name, parameter in module.named_parameters(recurse=False):
            layout = step.layouts.get(name if step.kind in ROWS else "weight") if step else None
            holders.setdefault(id(parameter), {})[module] = layout
    for tied in holders.values():
        if len(set(tied.values())) > 1:
            for step in (divided[module] for module, layout in tied.items() if layout):
                if step.kind in (*OPENING, "row"):
                    refuse(step.name, "it is tied to a module that the plan divides another way")
                step.layouts = {}
            return _respect_ties(model, steps)
