"""What the followers do for the caller's model. Every rank runs each of these functions."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationConfig, PreTrainedConfig, PreTrainedModel, logging
from transformers.utils import ModelOutput

from ...._torch.sharding import tree_map_only
from ....followers import follower
from ....tp.lockstep import lockstep_of
from ..loading import Loaded
from .caches import Description
from .hollow import refuse


@dataclass
class Outline:
    """All that the caller needs to build the model without its weights."""

    kind: type[PreTrainedModel]
    config: PreTrainedConfig
    generation_config: GenerationConfig | None
    dtype: torch.dtype
    report: dict[str, object] | None


@dataclass
class Forward:
    path: str  # The module's name in the model.
    args: tuple[object, ...]
    kwargs: dict[str, object]
    autocast: torch.dtype | None
    spare: int  # The number of a handle for the cache, in case the forward makes one.


@dataclass
class Returned:
    """Stands for a cache in a forward's result."""

    number: int
    description: Description | None  # Only of one that the forward has made.


@dataclass
class Output:
    """Stands for a `ModelOutput`, which is slow to pickle and to build."""

    kind: type[ModelOutput]
    fields: dict[str, object]


_for_life = contextlib.ExitStack()


def load(read: Callable[[], Loaded], random: Tensor, verbosity: int, bars: bool) -> Loaded:
    torch.set_rng_state(random.clone())  # A new head is drawn as it would be in the caller.
    logging.set_verbosity(verbosity)
    if not bars:
        logging.disable_progress_bar()
    loaded = read()
    torch.set_grad_enabled(False)
    # All ranks get each call from one message, so their forwards need not compare inputs.
    _for_life.enter_context(lockstep_of(loaded.model).entered(loaded.model, [], False, False))
    return loaded


def outline(loaded: Loaded) -> Outline:
    model = loaded.model
    generation = getattr(model, "generation_config", None)
    return Outline(type(model), model.config, generation, model.dtype, loaded.report)


def configure(loaded: Loaded, config: PreTrainedConfig) -> None:
    _update(loaded.model.config, config)


def _update(own: PreTrainedConfig, new: PreTrainedConfig) -> None:
    """In place, also in the sub-configs, since the modules hold those objects."""
    for name, value in vars(new).items():
        if isinstance(value, PreTrainedConfig) and vars(own).get(name):
            _update(vars(own)[name], value)
        else:
            vars(own)[name] = value


def forward(loaded: Loaded, call: Forward) -> object:
    module, device = _module(loaded.model, call.path)
    args, kwargs = call.args, call.kwargs
    if device.type != "cpu":
        args, kwargs = tree_map_only(Tensor, lambda x: x.to(device), (args, kwargs))
    with torch.autocast(device.type, call.autocast) if call.autocast else contextlib.nullcontext():
        return _sendable(module(*args, **kwargs), call.spare)


@functools.cache
def _module(model: PreTrainedModel, path: str) -> tuple[nn.Module, torch.device]:
    return model.get_submodule(path), model.device


def _sendable(x: object, spare: int) -> object:
    if x is None or isinstance(x, (Tensor, int, float)):
        return x
    if isinstance(x, ModelOutput):
        return Output(type(x), {name: _sendable(each, spare) for name, each in x.items()})
    if type(x) is tuple or type(x) is list:
        return type(x)(_sendable(each, spare) for each in x)
    if isinstance(x, Cache):
        for number, each in follower.held.items():
            if each is x and number != spare:
                return Returned(number, None)
        if follower.held.setdefault(spare, x) is x:
            return Returned(spare, Description.of(x))
    refuse(f"a forward that returns a {type(x).__name__}, which may hold one rank's part")


def save(
    loaded: Loaded,
    generation: GenerationConfig | None,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> object:
    if generation is not None:
        loaded.model.generation_config = generation
    return loaded.model.save_pretrained(*args, **kwargs)
