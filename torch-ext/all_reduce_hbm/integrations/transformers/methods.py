"""The methods of a transformers model that must know that it is sharded."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ...tp import checks, rng
from ...tp.exchange import gathered
from ...tp.lockstep import Lockstep, stand_before
from ...tp.state import all_ranks_call, gather_state, is_sharded
from ...tp.tensor import ShardedTensor


def join(model: Any, lockstep: Lockstep) -> None:
    methods: dict[str, Callable] = {
        "generate": functools.partial(_generate, lockstep),
        "save_pretrained": functools.partial(_save_pretrained, lockstep),
        "resize_token_embeddings": _resize_token_embeddings,
        "generate_batch": _refuse_batching,
        "init_continuous_batching": _refuse_batching,
        "_get_static_cache_init_shape": _leave_shape_to_first_step,
    }
    for name, function in methods.items():
        if hasattr(model, name):
            stand_before(model, name, function)


def _generate(
    lockstep: Lockstep, model: Any, generate: Callable, /, *args: Any, **kwargs: Any
) -> Any:
    """Checks the prompt and the result, so the steps in between need no check."""
    config = kwargs.get("generation_config") or model.generation_config
    if kwargs.get("max_time", config.max_time) is not None:
        raise ValueError("max_time would stop ranks at different tokens; use max_new_tokens")
    inputs = {name: x for name, x in kwargs.items() if name != "streamer"}  # Often one rank's.
    with lockstep.entered(model, [*checks.leaves([args, inputs], lockstep.caches)], True, True):
        if kwargs.get("do_sample", config.do_sample):
            rng.seed_device(model.device)
        result = generate(*args, **kwargs)
    tokens = [*checks.leaves(getattr(result, "sequences", result), lockstep.caches)]
    cure = "Give every rank the same options and logits processors."
    lockstep.check(tokens, "generated other tokens", cure)
    return result


def _save_pretrained(
    lockstep: Lockstep, model: Any, save: Callable, /, *args: Any, **kwargs: Any
) -> Any:
    """The weights are gathered one by one, and only the rank that writes keeps them."""
    call = inspect.signature(save).bind(*args, **kwargs)
    state = call.arguments.get("state_dict")
    state = model.state_dict(keep_vars=True) if state is None else dict(state)
    if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is written.
        with all_ranks_call("save_pretrained"):
            return save(*args, **kwargs)
    if not any(isinstance(x, ShardedTensor) for x in state.values()):
        return save(*args, **kwargs)  # Nothing is sent, so one rank may call alone.
    writes = call.arguments.get("is_main_process", True) and dist.get_rank() == 0
    with all_ranks_call("save_pretrained"):
        gathered(torch.zeros(_UNUSUAL), lockstep.ranks)
    call.arguments["state_dict"] = gather_state(state, keep=writes)
    failed = torch.ones(1)
    try:
        result = save(*call.args, **call.kwargs) if writes else None
        failed.zero_()
    finally:
        failed = gathered(failed, lockstep.ranks)  # So that all can read it, once this returns.
    if failed.any():
        raise RuntimeError("save_pretrained failed on rank 0, which writes; see its error")
    return result


_UNUSUAL = 13  # A size that a peer's other calls are unlikely to match.


def _resize_token_embeddings(model: Any, resize: Callable, /, *args: Any, **kwargs: Any) -> Any:
    if any(map(is_sharded, (model.get_input_embeddings(), model.get_output_embeddings()))):
        raise RuntimeError(
            "the vocabulary is divided over the ranks, and cannot be resized; call "
            "resize_token_embeddings before parallelize"
        )
    return resize(*args, **kwargs)


def _refuse_batching(*_: object, **__: object) -> NoReturn:
    raise ValueError(
        "continuous batching, as in generate_batch, schedules by each rank's own clock, so the "
        "ranks of a sharded model would part; pad the prompts and call generate"
    )


def _leave_shape_to_first_step(*_: object, **__: object) -> None:
    """The config has the whole model's head counts, and a static cache holds this rank's."""
