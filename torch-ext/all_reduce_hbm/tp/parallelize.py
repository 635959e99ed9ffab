"""Carries out a resolved plan, in place. The model's own code is left untouched."""

from collections.abc import Iterable

from torch import nn

from .._torch.sharding import has_hooks
from ..core.group import Ranks, members_of
from .embedding import Embedding
from .exchange import equalise
from .experts import Experts
from .layout import Layout
from .linear import Column, ColumnParallelLinear, Row, RowParallelLinear
from .lockstep import Lockstep
from .mesh import mesh_of
from .modules import combined
from .plan import COLUMNS, Block, Step
from .region import Region, sum_gradients
from .rng import Stream
from .state import check_state, is_sharded


def shard(
    model: nn.Module, steps: list[Step], blocks: list[Block], ranks: Ranks, retile: bool
) -> None:
    equalise([*model.parameters(), *model.buffers()], ranks)
    mesh = mesh_of(ranks)
    for step in steps:
        if step.kind == "summed":
            sum_gradients(step.module, Layout.over(ranks, (), 0))
        else:
            _convert(step)
            step.module.retile = retile
            step.module.divide(mesh)
    for block in blocks:
        _enclose(block, ranks)


def keep_in_step(models: Iterable[nn.Module], lockstep: Lockstep) -> None:
    for model in filter(is_sharded, models):
        lockstep.join(model)
        model.register_load_state_dict_pre_hook(check_state)


def _convert(step: Step) -> None:
    module, base = step.module, step.module.__class__
    if step.kind == "embedding":  # A subclass scales what the look-up of its base class returns.
        module.__class__ = Embedding if base is nn.Embedding else combined(base, Embedding)
        return module.use(step.layouts)
    if step.kind == "experts":
        module.__class__ = combined(Experts, base)
        return module.use(step.layouts)
    column, module.transposed = step.kind in COLUMNS, step.transposed
    if step.transposed:
        module.__class__ = combined(Column if column else Row, base)
    else:
        module.__class__ = ColumnParallelLinear if column else RowParallelLinear
    module.gather_output, module.split_input = step.kind == "gather", step.kind == "split"
    return module.split(step.layouts["weight"])


def _enclose(block: Block, ranks: Ranks) -> None:
    region = Region(Stream(block.module, members_of(ranks).rank))
    for step in block.steps:
        step.module.region = region
        if isinstance(step.module, Row) and has_hooks(step.module):
            step.module.watch()
    for owner, name, count in block.counts:
        setattr(owner, name, count)
    block.module.register_forward_hook(region.close, always_call=True)
