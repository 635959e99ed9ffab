"""Shards a model that exists. Importing this joins the libraries that may then meet one."""

from collections.abc import Mapping
from typing import TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._torch.compiler import no_entry_point
from .core.group import Ranks
from .integrations import accelerate, peft
from .integrations.imports import when_imported
from .integrations.transformers import attention, decoder, experts, methods, plans, trainer
from .tp.ddp import check_data_parallel
from .tp.linear import ColumnParallelLinear, RowParallelLinear
from .tp.lockstep import Lockstep
from .tp.parallelize import keep_in_step, shard
from .tp.plan import resolve
from .tp.state import before_step, is_sharded

__all__ = ["ColumnParallelLinear", "RowParallelLinear", "parallelize"]

_Model = TypeVar("_Model", bound=nn.Module)


def parallelize(
    model: _Model,
    ranks: Ranks = None,
    *,
    retile: bool = True,
    plan: Mapping[str, str] | None = None,
) -> _Model:
    """Shard a model over the group, in place, and return it. All ranks call.

    `plan` gives a style, such as "colwise" or "rowwise", for each pattern of module names; by
    default it is the one that transformers publishes. The weights are the first rank's. Every rank
    is given the same inputs, and gets the whole output. `retile` is passed to each collective.
    """
    if not isinstance(model, nn.Module) or not isinstance(plan, (Mapping, type(None))):
        raise TypeError("parallelize takes an nn.Module, and as plan a dict of names to styles")
    styles = plan or plans.published_plan(model)
    steps, blocks = resolve(model, styles, ranks, plans.DIALECT, published=not plan)
    outer = {step.name: model.get_submodule(step.name) for step in steps}
    adapters = {name: each for name, each in outer.items() if peft.unwrapped(each) is not each}
    for name, adapter in adapters.items():
        peft.check_adapter(adapter, name)

    shard(model, steps, blocks, ranks, retile)
    for name, adapter in adapters.items():
        peft.adopt_adapter(adapter, name)
    inner = [each for each in plans.models_in(model).values() if is_sharded(each)]
    lockstep = Lockstep(ranks, plans.caches())
    keep_in_step(dict.fromkeys([model, *inner]), lockstep)
    for each in inner:
        methods.join(each, lockstep)
    if inner:
        attention.join(inner, blocks)
        experts.join(model)
    if isinstance(model, peft.models()):
        peft.join(model)
    decoder.speed_up(model)
    return model


@no_entry_point  # Dynamo cannot look at a parent that is half made.
def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is not None and isinstance(parent, DistributedDataParallel):
        check_data_parallel(parent, child)
    elif child is not None:
        peft.on_registration(parent, name, child)


nn.modules.module.register_module_module_registration_hook(_on_registration)
register_optimizer_step_pre_hook(before_step)
when_imported("accelerate.accelerator", accelerate.join)
when_imported("transformers.trainer", trainer.join)
