"""trl's trainers, which must take each tensor-parallel group for one process.

Most of what they ask about processes goes to their accelerator, which counts groups. The rest goes
to functions that they import by name, and that know only ranks. trl has no hook for those, so:

- Each trainer's `__init__` is patched, to see whether its model is sharded.
- The first sharded model patches the names in `_STAND_INS`, in its trainer's module. A stand-in
  runs only inside a call of a trainer whose model is sharded, and otherwise trl's function does.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch.distributed as dist
from torch import Tensor, nn

from ...tp.lockstep import stand_before
from ...tp.state import is_sharded
from ...versions import require
from .. import accelerate
from ..imports import classes, when_imported, wrap
from ..transformers import loading
from ..transformers.plans import models
from ..transformers.trainer import before_adoption
from . import configs, head

if TYPE_CHECKING:
    from transformers import PreTrainedModel, Trainer, TrainingArguments

_T = TypeVar("_T")


class _Kind(NamedTuple):
    module: str
    name: str
    uses: tuple[str, ...]  # The names in its module that need a stand-in.


_SCORES = ("add_fused_lm_head",)
_LOADS = ("create_model_from_path",)
_GENERATES = "set_seed", "gather_object"
_SUPPORTED = (
    _Kind("trl.trainer.sft_trainer", "SFTTrainer", _SCORES),
    _Kind("trl.trainer.dpo_trainer", "DPOTrainer", _SCORES + _LOADS),
    _Kind("trl.trainer.kto_trainer", "KTOTrainer", _SCORES + _LOADS),
    _Kind("trl.trainer.reward_trainer", "RewardTrainer", ()),
    _Kind("trl.trainer.grpo_trainer", "GRPOTrainer", (*_SCORES, *_LOADS, *_GENERATES, "gather")),
    _Kind("trl.trainer.rloo_trainer", "RLOOTrainer", (*_SCORES, *_LOADS, *_GENERATES, "gather")),
    _Kind("trl.trainer.distillation_trainer", "DistillationTrainer", _LOADS + _GENERATES),
)
# It would change the model before Trainer sees it, so it is refused as it starts.
_ASYNC = _Kind("trl.trainer.async_grpo_trainer", "AsyncGRPOTrainer", ())


class _Running(NamedTuple):
    trainer: Trainer
    model: PreTrainedModel  # The trainer has none until part of its `__init__` has run.


_running: ContextVar[_Running | None] = ContextVar("running", default=None)


def join() -> None:
    before_adoption.append(_check)
    for kind in (*_SUPPORTED, _ASYNC):
        when_imported(kind.module, functools.partial(_join, kind))


def _join(kind: _Kind, module: ModuleType) -> None:
    """This runs while trl is imported, so it must not fail on any version."""
    if hasattr(module, kind.name):  # If it has moved, `_check` refuses it.
        wrap(getattr(module, kind.name), "__init__", functools.partial(_init, kind))


def _check(trainer: Trainer, model: nn.Module, config: TrainingArguments | None) -> None:
    """Refuse those of trl's trainers that no test compares with one process, and fit the config."""
    theirs = [cls for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")]
    if not theirs:
        return
    require("trl", f"{type(trainer).__name__} with a sharded model")
    supported = [cls for each in _SUPPORTED for cls in classes(each.module, each.name)]
    if theirs[0] not in supported:
        raise ValueError(
            f"trl's {theirs[0].__name__} does not take a sharded model. Give it an unsharded one, "
            f"or use one of {', '.join(each.name for each in _SUPPORTED)}"
        )
    if getattr(config, "use_vllm", False):
        raise ValueError(
            "use_vllm=True would send vLLM each rank's part of the weights as if it were whole; "
            "leave it out, and the sharded model generates by itself"
        )
    if config is not None:
        groups = dist.get_world_size() // len(accelerate.layout_of(model).members)
        configs.count_groups(config, groups)


def _init(
    kind: _Kind,
    trainer: Trainer,
    init: Callable[..., None],
    /,
    *args: object,
    **kwargs: object,
) -> None:
    model = args[0] if args else kwargs.get("model")
    if not (isinstance(model, nn.Module) and is_sharded(model)):
        return init(*args, **kwargs)
    kinds = classes("transformers.training_args", "TrainingArguments")
    config = next((each for each in (*args, *kwargs.values()) if isinstance(each, kinds)), None)
    _check(trainer, model, config)  # GRPO reads its config before Trainer sees it.
    if getattr(config, "precompute_ref_log_probs", False) and dist.get_world_size() > 1:
        _check_files([*args, *kwargs.values()])
    _patch_names(kind)
    with _inside(_Running(trainer, model)):
        init(*args, **kwargs)
    if "gather_object" in kind.uses:
        stand_before(trainer, "_prepare_inputs", _generate_and_score)
    return None


def _check_files(arguments: list[object]) -> None:
    if any(getattr(each, "cache_files", None) == [] for each in arguments):
        raise ValueError(
            "precompute_ref_log_probs=True passes its results to the other ranks in a file beside "
            "the dataset's own, and this dataset lies only in memory; load it with load_dataset "
            "or load_from_disk"
        )


@contextlib.contextmanager
def _inside(running: _Running) -> Iterator[None]:
    token = _running.set(running)
    try:
        yield
    finally:
        _running.reset(token)


def _generate_and_score(trainer: Trainer, prepare: Callable[[object], _T], inputs: object) -> _T:
    """trl gathers all processes' rewards here, and then takes its own by `process_index`."""
    with _inside(_Running(trainer, trainer.model)), accelerate.indexing_groups(trainer.accelerator):
        return prepare(inputs)


@functools.cache
def _patch_names(kind: _Kind) -> None:
    module = sys.modules[kind.module]
    accelerate.require_names("trl", module, kind.uses)
    for name in kind.uses:
        vars(module)[name] = functools.partial(_choose, vars(module)[name], _STAND_INS[name])


def _choose(
    stock: Callable[..., _T], stand_in: Callable[..., _T], /, *args: object, **kwargs: object
) -> _T:
    running = _running.get()
    return stock(*args, **kwargs) if running is None else stand_in(running, stock, *args, **kwargs)


def _gather(running: _Running, _: object, tensor: Tensor) -> Tensor:
    """Each group gives its first rank's rewards, so a random reward is equal on its ranks."""
    return running.trainer.accelerator.gather(tensor)


def _gather_object(
    running: _Running, gather: Callable[[list[_T]], list[_T]], objects: list[_T]
) -> list[_T]:
    return gather(objects if accelerate.is_first_of_group(running.trainer.accelerator) else [])


def _set_seed(
    running: _Running, set_seed: Callable[[int], None], seed: int, device_specific: bool = False
) -> None:
    """The groups sample different completions, and the ranks of a group shuffle them alike."""
    set_seed(seed + (accelerate.group_index(running.trainer.accelerator) if device_specific else 0))


def _add_fused_lm_head(
    _: _Running, add: Callable[..., None], model: PreTrainedModel, *args: object, **kwargs: object
) -> None:
    add(model, *args, **kwargs)
    if is_sharded(model):  # A reference model that the user gave may be whole.
        head.join(model)


def _create_model_from_path(
    running: _Running, create: Callable[..., PreTrainedModel], path: str, **options: object
) -> PreTrainedModel:
    """Load a reference model as the trained one is sharded, and a teacher by its family's plan."""
    model = running.model
    if not hasattr(model, "shard_alike"):  # Its layers were put together by hand.
        return create(path, **options)
    shard = functools.partial(model.shard_alike, ranks=accelerate.layout_of(model).ranks)
    is_reference = issubclass(type(model), models()) and path == model.config.name_or_path
    if not is_reference:
        shard = functools.partial(shard, plan=None, sequence_parallel=False)

    def from_pretrained(name: str, **given: object) -> PreTrainedModel:
        return loading.load(type(model) if is_reference else None, name, given, shard).model

    loader = SimpleNamespace(from_pretrained=from_pretrained)
    return create(path, architecture=loader, **options | {"device_map": None})


_STAND_INS: dict[str, Callable[..., object]] = {
    "gather": _gather,
    "gather_object": _gather_object,
    "set_seed": _set_seed,
    "add_fused_lm_head": _add_fused_lm_head,
    "create_model_from_path": _create_model_from_path,
}
