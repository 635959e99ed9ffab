"""The methods of a transformers model that must know that it is sharded."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch.distributed as dist

from ...tp import checks, rng
from ...tp.exchange import meet
from ...tp.lockstep import Lockstep, stand_before
from ...tp.state import all_ranks_call, gather_state, is_sharded
from ...tp.tensor import ShardedTensor
from ..imports import classes
from ..names import require_attributes

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel

_OF_ONE_RANK = "streamer", "stopping_criteria", "max_time"  # Options of `generate`.
_IN_GENERATE = "_get_stopping_criteria", "_get_static_cache_init_shape"
_OTHER_TOKENS = (
    "{odd} generated other tokens than {first}. Give every rank the same options and logits "
    "processors, and draw no random numbers in another thread meanwhile."
)


def join(model: "PreTrainedModel", lockstep: Lockstep) -> None:
    methods: dict[str, Callable] = {
        "save_pretrained": functools.partial(_save_pretrained, lockstep),
        "resize_token_embeddings": _resize_token_embeddings,
    }
    if isinstance(model, classes("transformers.generation.utils", "GenerationMixin")):
        methods["generate"] = functools.partial(_generate, lockstep)
        methods["generate_batch"] = methods["init_continuous_batching"] = _refuse_batching
        if all(hasattr(model, name) for name in _IN_GENERATE):  # Otherwise `generate` raises.
            methods["_get_stopping_criteria"] = functools.partial(_before_first_step, lockstep)
            methods["_get_static_cache_init_shape"] = _leave_shape_to_first_step
    require_attributes(model, methods, "parallelize")
    for name, function in methods.items():
        stand_before(model, name, function)


def _generate(
    lockstep: Lockstep, model: "PreTrainedModel", generate: Callable, /, *args: Any, **kwargs: Any
) -> object:
    """Checks the prompt and the result, so the steps in between need no check."""
    require_attributes(model, _IN_GENERATE, "generate")
    options = {name: x for name, x in kwargs.items() if name not in _OF_ONE_RANK}
    inputs = list(checks.leaves([args, options], lockstep.caches))
    with lockstep.entered(model, inputs, weights=True, draws=True):
        with lockstep.threads.refusing(lockstep.ranks):
            result = generate(*args, **kwargs)
        tokens = list(checks.leaves(getattr(result, "sequences", result), lockstep.caches))
        checks.require_same(tokens, lockstep.ranks, "compare its tokens", _OTHER_TOKENS)
    return result


def _before_first_step(
    lockstep: Lockstep,
    model: "PreTrainedModel",
    get_criteria: Callable,
    /,
    generation_config: "GenerationConfig",
    *args: object,
    **kwargs: object,
) -> object:
    """Only here are all the options known, wherever they came from."""
    from . import stopping

    criteria = get_criteria(generation_config, *args, **kwargs)
    if not lockstep.inside:  # This rank generates alone, and the others follow its forwards.
        return criteria
    if generation_config.do_sample:
        rng.seed_device(model.device)
    return stopping.shared(criteria, lockstep.ranks)


def _save_pretrained(
    lockstep: Lockstep, model: "PreTrainedModel", save: Callable, /, *args: Any, **kwargs: Any
) -> object:
    """The weights are gathered one by one, and only the rank that writes keeps them."""
    call = inspect.signature(save).bind(*args, **kwargs)
    state = call.arguments.get("state_dict")
    state = model.state_dict(keep_vars=True) if state is None else dict(state)
    require_attributes(model, ["_hf_peft_config_loaded"], "save_pretrained")
    if model._hf_peft_config_loaded:  # Only the adapter is written.
        with all_ranks_call("save_pretrained"):
            return save(*args, **kwargs)
    if not any(isinstance(x, ShardedTensor) for x in state.values()):
        return save(*args, **kwargs)  # Nothing is sent, so one rank may call alone.
    writes = call.arguments.get("is_main_process", True) and dist.get_rank() == 0
    with all_ranks_call("save_pretrained"):
        meet(lockstep.ranks, "run save_pretrained on a sharded model, and every rank must call it")
    call.arguments["state_dict"] = gather_state(state, keep=writes)
    failed = True
    try:
        result = save(*call.args, **call.kwargs) if writes else None
        failed = False
    finally:  # All ranks can read the files once this returns.
        (failures,) = meet(lockstep.ranks, "finish saving", failed)
    if any(failures):
        raise RuntimeError("save_pretrained failed on rank 0, which writes; see its error")
    return result


def _resize_token_embeddings(
    model: "PreTrainedModel", resize: Callable, /, *args: object, **kwargs: object
) -> object:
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
