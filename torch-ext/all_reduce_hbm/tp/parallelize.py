"""Carries out a resolved plan, in place. The model's own code is left untouched."""

import functools
from collections.abc import Iterable

from torch import Tensor, nn

from ..core.group import Ranks, members_of
from .blocks import SplitBlock
from .embedding import Embedding
from .exchange import equalise
from .experts import Experts
from .linear import Column, ColumnParallelLinear, Projection, Row, RowParallelLinear
from .lockstep import Lockstep, stand_before
from .mesh import mesh_of
from .modules import Sharded, combined
from .plan import Block
from .region import Region
from .rng import Stream
from .state import check_state, is_sharded
from .steps import COLUMNS, Step


def shard(model: nn.Module, steps: list[Step], ranks: Ranks, retile: bool) -> None:
    equalise([*model.parameters(), *model.buffers()], ranks)
    mesh = mesh_of(ranks)
    for step in steps:
        module = _converted(step)
        module.retile = retile
        module.divide(mesh)


def enclose(block: Block, ranks: Ranks, harmless: tuple[str, ...], retile: bool) -> SplitBlock:
    """Have the block's forward decide whether its layers keep to this rank's features."""
    region = Region(Stream(block.module, members_of(ranks).rank))
    for layer in block.layers:
        vars(layer)["region"] = region
    split = SplitBlock(block.module, region, block.shares, harmless, block.outside, retile)
    vars(block.module)["split_block"] = split
    stand_before(block.module, "forward", split.forward)
    if isinstance(block.module, nn.TransformerEncoderLayer):
        block.module.register_forward_pre_hook(_call_the_layers)
    return split


def _call_the_layers(*_: object) -> None:
    """Unless it has a hook, torch's encoder layer reads its whole weights in one fused operator."""


def join_adapter(adapter: nn.Module, layer: nn.Module) -> None:
    """Have a block take `adapter` for the sharded layer that it wraps."""
    if isinstance(layer, Sharded) and "adapted_layer" not in vars(adapter):
        vars(adapter)["adapted_layer"] = layer
        if isinstance(layer, Column) and layer.region:
            adapter.register_forward_pre_hook(functools.partial(_real_input, layer.region))


def _real_input(region: Region, _: nn.Module, args: tuple[Tensor, ...]) -> object:
    """With sequence parallelism, an adapter too works on this rank's tokens."""
    return (region.tokens.real(args[0]), *args[1:]) if region.tokens else None


def keep_in_step(models: Iterable[nn.Module], lockstep: Lockstep) -> None:
    for model in filter(is_sharded, models):
        lockstep.join(model)
        model.register_load_state_dict_pre_hook(check_state)


def _converted(step: Step) -> Sharded:
    """The step's module with a class of ours. Its parameters are still whole."""
    module, is_column = step.module, step.kind in COLUMNS
    base: type = type(module)
    if step.kind == "embedding":  # A subclass scales what the look-up of its base class returns.
        module.__class__ = Embedding if base is nn.Embedding else combined(base, Embedding)
    elif step.kind == "experts":
        module.__class__ = combined(Experts, base)
    elif base is nn.Linear:
        module.__class__ = ColumnParallelLinear if is_column else RowParallelLinear
    else:
        module.__class__ = combined(Column if is_column else Row, base)
    assert isinstance(module, Sharded)
    if isinstance(module, Projection):
        whole = {"gather_output": step.kind == "gather", "split_input": step.kind == "split"}
        vars(module).update(whole, transposed=step.transposed, reason=step.reason)
        module.split(step.layouts["weight"])
    else:
        module.use(step.layouts)
    return module
