"""The batch that GRPO and RLOO generate at once, counted by groups and not by ranks.

Their configs take `generation_batch_size` or `steps_per_generation`, and work out the other from
the number of ranks, before any model is known. Afterwards nothing says which of the two the user
gave, so `__post_init__` is patched to note that. It changes no setting.

A script often makes its config before it touches a model, so the package calls `watch` on import,
and this module imports nothing heavy.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from ..imports import classes, when_imported, wrap

if TYPE_CHECKING:
    from trl import GRPOConfig

_CONFIGS = {"trl.trainer.grpo_config": "GRPOConfig", "trl.trainer.rloo_config": "RLOOConfig"}
_NOTE = "generation_batch_size_was_given"


def watch() -> None:
    for module, name in _CONFIGS.items():
        when_imported(module, functools.partial(_join, name))


def _join(name: str, module: ModuleType) -> None:
    """This runs while trl is imported, so it must not fail on any version."""
    if hasattr(getattr(module, name, None), "__post_init__"):
        wrap(getattr(module, name), "__post_init__", _note_what_was_given)


def _note_what_was_given(config: GRPOConfig, post_init: Callable[[], None]) -> None:
    setattr(config, _NOTE, getattr(config, "generation_batch_size", None) is not None)
    post_init()


def count_groups(config: GRPOConfig, groups: int) -> None:
    """Give the config the sizes that it would have had with one process for each group."""
    if not any(isinstance(config, classes(*each)) for each in _CONFIGS.items()):
        return
    name, step = type(config).__name__, config.per_device_train_batch_size * groups
    size, steps = config.generation_batch_size or 0, config.steps_per_generation or 0
    if size != step * steps and not hasattr(config, _NOTE):
        raise ValueError(
            f"this {name} has counted every rank as a process, and was made too early to be "
            "corrected; import all_reduce_hbm before you make it"
        )
    if getattr(config, _NOTE, False):
        steps = size // step
    else:
        size = step * steps
    generations = config.num_generations or 1
    evaluates = config.do_eval and config.eval_strategy != "no"
    evaluated = config.per_device_eval_batch_size * groups
    if size != step * steps:
        problem = f"generation_batch_size ({size}) must be a multiple of a step's batch ({step})"
    elif size % generations:
        problem = f"the generation batch ({size}) must be a multiple of num_generations"
    elif evaluates and evaluated % (config.num_generations_eval or generations):
        problem = f"the evaluation batch ({evaluated}) must be a multiple of its generations"
    else:
        config.generation_batch_size, config.steps_per_generation = size, steps
        return
    raise ValueError(
        f"the ranks of a sharded model share one batch, so this {name} is for {groups} "
        f"data-parallel process(es), and {problem}; change the batch size"
    )
