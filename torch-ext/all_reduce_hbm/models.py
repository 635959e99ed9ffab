"""Shards a model that exists. Importing this joins the libraries that may then meet one."""

import functools
from collections.abc import Mapping
from typing import TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._torch.compiler import no_entry_point
from .core.group import Ranks
from .integrations import accelerate, peft
from .integrations.imports import when_imported
from .integrations.transformers import (
    attention,
    decoder,
    experts,
    loss,
    methods,
    plans,
    sequence,
    trainer,
)
from .integrations.trl import trainers as trl
from .tp.ddp import check_data_parallel
from .tp.linear import ColumnParallelLinear, RowParallelLinear
from .tp.lockstep import Lockstep
from .tp.parallelize import enclose, join_adapter, keep_in_step, shard
from .tp.plan import resolve
from .tp.report import describe
from .tp.state import before_step, is_sharded
from .versions import require

__all__ = ["ColumnParallelLinear", "RowParallelLinear", "describe", "parallelize"]

_Model = TypeVar("_Model", bound=nn.Module)


def parallelize(
    model: _Model,
    ranks: Ranks = None,
    *,
    retile: bool = True,
    plan: Mapping[str, str] | None = None,
    sequence_parallel: bool = False,
    sharded_loss: bool = False,
) -> _Model:
    """Shard `model` over the group, in place, and return it. All ranks call.

    The weights are the first rank's. Every rank is given the same inputs, and gets the whole
    output. A model that cannot be sharded raises a `ValueError`, and is left as it was.

    `ranks` names the group, as for `all_reduce`, and `retile` is passed to each collective.
    `plan` gives a style, such as "colwise" or "rowwise", for each pattern of module names; by
    default it is the one for the model's family in transformers. With `sequence_parallel`, the
    norms and residuals of a transformers model hold only a rank's own tokens, which saves memory.
    With `sharded_loss`, a forward that is given `labels=`, with gradients on, computes its loss
    without building the whole logits, and returns None for them. Trainer's steps do that anyway.
    """
    if not isinstance(model, nn.Module) or not isinstance(plan, (Mapping, type(None))):
        raise TypeError("parallelize takes an nn.Module, and as plan a dict of names to styles")
    if plans.models_in(model):
        require("transformers", "parallelize")
    layers = sequence.decoder_layers(model) if sequence_parallel else []
    styles = plan or plans.published_plan(model)
    steps, blocks = resolve(model, styles, ranks, plans.DIALECT, published=not plan)
    outer = {step.name: model.get_submodule(step.name) for step in steps}
    adapters = {name: each for name, each in outer.items() if peft.unwrapped(each) is not each}
    for name, adapter in adapters.items():
        peft.check_adapter(adapter, name)

    shard(model, steps, ranks, retile)
    split = [enclose(block, ranks, plans.DIALECT.harmless_hooks, retile) for block in blocks]
    for name, adapter in adapters.items():
        peft.adopt_adapter(adapter, name)
        join_adapter(adapter, peft.unwrapped(adapter))
    for block in split:
        block.note_parts()
    if sharded_loss:
        loss.shard_loss(model)
    # trl's reference model is sharded with this, so it holds every option that decides the layout.
    vars(model)["shard_alike"] = functools.partial(
        parallelize, retile=retile, plan=plan, sequence_parallel=sequence_parallel
    )
    inner = [each for each in plans.models_in(model).values() if is_sharded(each)]
    lockstep = Lockstep(ranks, plans.caches())
    keep_in_step(dict.fromkeys([model, *inner]), lockstep)
    for each in inner:
        methods.join(each, lockstep)
    if inner:
        attention.join(inner, split)
        experts.join(model)
    if isinstance(model, peft.models()):
        peft.join(model)
    decoder.speed_up(model)
    sequence.join(layers, ranks, retile)
    return model


@no_entry_point  # Dynamo cannot look at a parent that is half made.
def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is not None and isinstance(parent, DistributedDataParallel):
        check_data_parallel(parent, child)
    elif child is not None:
        peft.on_registration(parent, name, child)
        if (layer := peft.unwrapped(child)) is not child:
            join_adapter(child, layer)


nn.modules.module.register_module_module_registration_hook(_on_registration)
register_optimizer_step_pre_hook(before_step)
when_imported("accelerate.accelerator", accelerate.join)
when_imported("transformers.trainer", trainer.join)
trl.join()
