"""Gives a Trainer that is handed a sharded model the subclass in sharded_trainer.py.

A model cannot give Trainer a callback or choose its class, so two methods are patched: `__init__`,
and `call_model_init`, where the model of `model_init=` first appears. They only look at the model,
and a trainer of any other model keeps its class.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from torch import nn

from ...tp.state import is_sharded
from ...versions import require
from ..accelerate import require_names
from ..imports import wrap

if TYPE_CHECKING:
    from transformers import Trainer, TrainingArguments

# Each is called before a trainer takes a sharded model, by a library that builds on Trainer.
before_adoption: list[Callable[[Trainer, nn.Module, TrainingArguments | None], None]] = []


def join(module: ModuleType) -> None:
    """This runs while transformers is imported, so it must not fail on any version."""
    wrap(module.Trainer, "__init__", _init)
    if hasattr(module.Trainer, "call_model_init"):  # If it is missing, `_init` raises.
        wrap(module.Trainer, "call_model_init", _call_model_init)


def _init(trainer: Trainer, init: Callable[..., None], /, *args: object, **kwargs: object) -> None:
    given = args[0] if args else kwargs.get("model")
    _adopt(trainer, given, args[1] if len(args) > 1 else kwargs.get("args"))
    init(*args, **kwargs)
    if given is None and is_sharded(trainer.model):
        require_names("transformers", type(trainer), ["call_model_init"])


def _call_model_init(
    trainer: Trainer, call: Callable[..., nn.Module], /, *args: object, **kwargs: object
) -> nn.Module:
    model = call(*args, **kwargs)
    _adopt(trainer, model, trainer.args)
    return model


def _adopt(trainer: Trainer, model: object, config: TrainingArguments | None) -> None:
    if isinstance(model, nn.Module) and is_sharded(model):
        require("transformers", "Trainer with a sharded model")
        for check in before_adoption:
            check(trainer, model, config)
        from . import sharded_trainer  # It imports names that other versions may lack.

        sharded_trainer.adopt(trainer, model)
