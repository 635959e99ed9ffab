"""What the followers do for the caller's model. Every rank runs each of these functions."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, PreTrainedConfig, PreTrainedModel, logging

from ...._torch.sharding import tree_map_only
from ....followers import follower
from ..loading import Loaded
from .caches import Description
from .hollow import refuse

Settings = dict[tuple[str, ...], object]  # A config's values, by their paths through sub-configs.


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
    description: Description


def load(read: Callable[[], Loaded], random: Tensor, verbosity: int, bars: bool) -> Loaded:
    torch.set_rng_state(random.clone())  # A new head is drawn as it would be in the caller.
    logging.set_verbosity(verbosity)
    if not bars:
        logging.disable_progress_bar()
    return read()


def outline(loaded: Loaded) -> Outline:
    model = loaded.model
    generation = getattr(model, "generation_config", None)
    return Outline(type(model), model.config, generation, model.dtype, loaded.report)


def configure(loaded: Loaded, changes: Settings) -> None:
    for (*path, name), value in changes.items():
        config = loaded.model.config
        for step in path:
            config = vars(config)[step]
        vars(config)[name] = value


@torch.no_grad()
def forward(loaded: Loaded, call: Forward) -> object:
    device, inputs = loaded.model.device, (call.args, call.kwargs)
    args, kwargs = (
        inputs if device.type == "cpu" else tree_map_only(Tensor, lambda x: x.to(device), inputs)
    )
    with torch.autocast(device.type, call.autocast, enabled=call.autocast is not None):
        result = loaded.model.get_submodule(call.path)(*args, **kwargs)

    def sendable(x: object) -> object:
        if isinstance(x, (Tensor, bool, int, float, type(None))):
            return x
        if isinstance(x, Cache):
            follower.held.setdefault(call.spare, x)
            for number, each in follower.held.items():
                if each is x:
                    return Returned(number, Description.of(x))
        refuse(f"a forward that returns a {type(x).__name__}, which may hold one rank's part")

    return tree_map_only(object, sendable, result)


def save(
    loaded: Loaded,
    generation: GenerationConfig | None,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> object:
    if generation is not None:
        loaded.model.generation_config = generation
    return loaded.model.save_pretrained(*args, **kwargs)
