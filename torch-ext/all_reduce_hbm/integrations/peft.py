"""peft's adapters on a sharded model.

An adapter stays whole on every rank, so peft saves, loads and merges it as it always does. Its
matrix that faces the region is divided afresh in each forward.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from torch import nn

from ..tp.exchange import equalise
from ..tp.linear import Column, Projection, Row
from ..tp.lockstep import stand_before
from ..tp.modules import Sharded, combined
from ..tp.state import all_ranks_call, is_sharded
from ..versions import require
from .imports import classes
from .names import require_attributes

_LORA, _TUNERS, _MODELS = "peft.tuners.lora.layer", "peft.tuners.tuners_utils", "peft.peft_model"
_LORA_PARTS = "base_layer", "lora_A", "lora_B", "lora_dropout", "lora_variant"
_FEATURE = "an adapter on a sharded model"


def unwrapped(module: Any) -> Any:
    """The layer inside an adapter."""
    is_adapter = isinstance(module, classes(_TUNERS, "BaseTunerLayer"))
    return getattr(module, "base_layer", module) if is_adapter else module


def is_adapter_weight(name: str) -> bool:
    return ".lora_" in name


def models() -> tuple[type, ...]:
    return classes(_MODELS, "PeftModel")


def on_registration(parent: nn.Module, name: str, child: nn.Module) -> None:
    if isinstance(child, Sharded) and type(parent).__module__.startswith("peft."):
        _require_peft()
    if (base := unwrapped(child)) is not child and isinstance(base, Sharded):
        adopt_adapter(child, name)
    elif isinstance(parent, models()) and is_sharded(child):
        join(parent)


def _require_peft() -> None:
    """If peft renamed one of these classes, an adapter would go unnoticed and be wrong."""
    require("peft", _FEATURE)
    for module, name in [(_TUNERS, "BaseTunerLayer"), (_MODELS, "PeftModel"), (_LORA, "Linear")]:
        require_attributes(importlib.import_module(module), [name], _FEATURE)


def join(model: nn.Module) -> None:
    if "save_pretrained" not in vars(model):
        _require_peft()
        require_attributes(model, ["save_pretrained", "get_prompt", "load_adapter"], _FEATURE)
        stand_before(model, "save_pretrained", _save_pretrained)
        stand_before(model, "get_prompt", _get_prompt)
        stand_before(model, "load_adapter", _load_adapter)


def _load_adapter(model: nn.Module, load: Callable, /, *args: object, **kwargs: object) -> object:
    """peft would have safetensors read onto the accelerator, and that does not know Trainium."""
    if len(args) < 4 and kwargs.get("torch_device") is None:  # It is the fourth argument.
        kwargs["torch_device"] = "cpu"
    return load(*args, **kwargs)


def _save_pretrained(model: Any, save: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """One rank may call alone, unless peft also saves weights of the base, which it gathers."""
    with all_ranks_call("save_pretrained"):
        return save(*args, **kwargs)


def _get_prompt(model: Any, get: Callable, /, *args: Any, **kwargs: Any) -> Any:
    from peft import PeftType

    if model.active_peft_config.peft_type in (PeftType.PREFIX_TUNING, PeftType.CARTRIDGE):
        raise ValueError(
            "prefix tuning gives every layer keys for all heads, but a rank of a sharded model "
            "has only its own; use prompt tuning or LoRA"
        )
    return get(*args, **kwargs)


def check_adapter(wrapper: Any, name: str) -> None:
    _require_peft()
    kind = f"{type(wrapper).__module__}.{type(wrapper).__name__}"
    known = type(wrapper) in classes(_LORA, "Linear") + classes(_LORA, "Embedding")
    if known:
        require_attributes(wrapper, _LORA_PARTS, _FEATURE)
    variants = [type(each).__name__ for each in wrapper.lora_variant.values()] if known else []
    if variants or not known or getattr(unwrapped(wrapper), "sequence_parallel", False):
        raise ValueError(
            f"{name} is sharded, and takes plain LoRA without sequence parallelism, not "
            f"{', '.join(variants) or kind}; leave it out of the adapter's targets, or merge the "
            "adapter before parallelize"
        )


def adopt_adapter(wrapper: Any, name: str) -> None:
    if "adopted" not in vars(wrapper):
        _adopt_new(name, wrapper)
        wrapper.register_forward_pre_hook(functools.partial(_adopt_new, name))  # For add_adapter.


def _adopt_new(name: str, wrapper: Any, *_: object) -> None:
    base = wrapper.base_layer
    is_column = isinstance(base, Column)
    matrices = getattr(wrapper, "lora_B" if is_column else "lora_A", {})
    fresh = [key for key, matrix in matrices.items() if not hasattr(matrix, "adopted")]
    if hasattr(wrapper, "adopted") and not fresh:
        return
    check_adapter(wrapper, name)
    wrapper.adopted = True
    for key in fresh:
        matrix = matrices[key]
        equalise([*wrapper.lora_A[key].parameters(), *wrapper.lora_B[key].parameters()], base.ranks)
        matrix.adopted = True
        if not (base.gather_output if is_column else base.split_input):
            matrix.__class__ = combined(Column if is_column else Row, nn.Linear)
            matrix.region, matrix.retile = base.region, base.retile
            matrix.split(base.layout)
            if base.region and isinstance(dropout := wrapper.lora_dropout[key], nn.Dropout):
                dropout.register_forward_pre_hook(functools.partial(_choose_stream, base))


def _choose_stream(base: Projection, dropout: nn.Module, args: Any) -> None:
    """The input of a column-parallel layer is replicated, and a row-parallel one's is sharded."""
    if not (base.region and base.region.splits) or base.region.tokens:
        return  # The block gathers, or its decoder layer has chosen the stream for a rank's tokens.
    if isinstance(base, Column):
        base.region.stream.use_common()
    elif dropout.training:
        base.region.stream.use_own(args[0].device)
