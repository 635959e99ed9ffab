"""Keeps the ranks of a sharded model on the same tokens in `generate`."""

from typing import Any

import torch

from ..collectives import broadcast
from ..core.group import Ranks, members_of


def generate_in_step(model: Any, ranks: Ranks, /, *args: Any, **kwargs: Any) -> Any:
    """Run `generate` with the first rank's random state. The others get their own back after."""
    config = kwargs.get("generation_config") or model.generation_config
    if kwargs.get("max_time", config.max_time) is not None:
        raise ValueError("max_time would stop the ranks at different tokens; use max_new_tokens")
    members, device = members_of(ranks), model.device
    generators = [torch.random]
    if device.type != "cpu" and hasattr(module := getattr(torch, device.type), "get_rng_state"):
        generators.append(module)
    own = [generator.get_rng_state() for generator in generators]
    for generator, state in zip(generators, own, strict=True):
        first = broadcast(state.int().to(device), members.ranks[0], ranks)
        generator.set_rng_state(first.cpu().byte())
    try:
        return type(model).generate(model, *args, **kwargs)
    finally:
        if members.rank != 0:
            for generator, state in zip(generators, own, strict=True):
                generator.set_rng_state(state)
