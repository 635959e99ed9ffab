"""Shards a Hugging Face model in place. The model's own code is left untouched."""

import functools
from typing import Any, TypeVar

import torch
from torch import nn

from ..collectives import copy_to_group
from ..core.checks import needs_grad
from ..core.group import Ranks, members_of
from .linear import ColumnParallelLinear, RowParallelLinear
from .parts import Embedding, HeadNorm, Projection
from .sampling import generate_in_step
from .shards import Spans, even_spans

_Model = TypeVar("_Model", bound=nn.Module)

FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}

# For each block of a layer: its class's suffix, and for each of its linear layers how it is
# divided and by what.
PLAN = {
    "self_attn": (
        "Attention",
        {
            "q_proj": ("column", "heads"),
            "k_proj": ("column", "kv_heads"),
            "v_proj": ("column", "kv_heads"),
            "o_proj": ("row", "heads"),
        },
    ),
    "mlp": (
        "MLP",
        {
            "gate_proj": ("column", "features"),
            "up_proj": ("column", "features"),
            "down_proj": ("row", "features"),
        },
    ),
}


def parallelize(model: _Model, ranks: Ranks = None, *, retile: bool = False) -> _Model:
    """Shard a Llama, Mistral, Qwen2 or Qwen3 model over the group, in place, and return it.

    Every rank must start from the same weights and be given the same inputs, and gets the whole
    output. Make the optimiser afterwards. `retile` is passed to each all_reduce.
    """
    members = members_of(ranks)
    whole: Any = model
    _check_supported(whole, members.size)
    for layer in whole.base_model.layers:
        _shard_layer(layer, ranks, members.rank, members.size, retile)

    embedding, head = whole.base_model.embed_tokens, getattr(whole, "lm_head", None)
    whole.base_model.embed_tokens = Embedding(embedding, ranks, retile)
    if head is not None:
        whole.lm_head = ColumnParallelLinear.from_linear(head, ranks=ranks, gather_output=True)
        if head.weight is embedding.weight:
            whole.lm_head.weight = whole.base_model.embed_tokens.weight
    if hasattr(whole, "generate"):
        whole.generate = functools.partial(generate_in_step, model, ranks)
    return model


def split_heads(heads: int, kv_heads: int, size: int) -> tuple[Spans, Spans]:
    """Each rank's query heads and KV heads: whole KV heads, or a part of the queries of one."""
    group = heads // kv_heads
    if size <= kv_heads:
        kv_spans = even_spans(kv_heads, size)
        return _scaled(kv_spans, group), kv_spans
    shares = [
        ((head * group + start, head * group + stop), (head, head + 1))
        for head, (first, last) in enumerate(even_spans(size, kv_heads))
        for start, stop in even_spans(group, last - first)
    ]
    return tuple(queries for queries, _ in shares), tuple(kv for _, kv in shares)


def _shard_layer(layer: Any, ranks: Ranks, rank: int, size: int, retile: bool) -> None:
    attention, width = layer.self_attn, layer.self_attn.head_dim
    counts = attention.q_proj.out_features // width, attention.k_proj.out_features // width
    heads, kv_heads = split_heads(*counts, size)
    spans = {
        "heads": _scaled(heads, width),
        "kv_heads": _scaled(kv_heads, width),
        "features": even_spans(layer.mlp.up_proj.out_features, size),
    }
    for block_name, (_, linears) in PLAN.items():
        block = getattr(layer, block_name)
        for name, (style, unit) in linears.items():
            linear = getattr(block, name)
            shard: nn.Module
            if style == "column":
                shard = Projection(linear, ranks, spans[unit])
            else:
                shard = RowParallelLinear._from_spans(
                    linear, spans[unit], ranks=ranks, retile=retile
                )
            setattr(block, name, shard.train(linear.training))
        block.register_forward_pre_hook(functools.partial(_enter_block, ranks), with_kwargs=True)
    attention.num_key_value_groups = len(range(*heads[rank])) // len(range(*kv_heads[rank]))
    for name in ("q_norm", "k_norm"):
        if hasattr(attention, name):
            setattr(attention, name, HeadNorm(getattr(attention, name), ranks))


def _enter_block(ranks: Ranks, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x = args[0] if args else kwargs["hidden_states"]
    if not needs_grad(x):
        return None
    x = copy_to_group(x, ranks)
    return ((x, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": x})


def _scaled(spans: Spans, factor: int) -> Spans:
    return tuple((start * factor, stop * factor) for start, stop in spans)


def _check_supported(model: Any, size: int) -> None:
    config = getattr(model, "config", None)
    family = FAMILIES.get(getattr(config, "model_type", ""))
    if config is None or family is None:
        raise ValueError(
            f"cannot parallelize {type(model).__name__}: only Hugging Face "
            f"{', '.join(FAMILIES.values())} models are supported"
        )
    names = {module: name for name, module in model.named_modules()}

    def expect(parent: nn.Module, child: str, kind: str) -> Any:
        module = getattr(parent, child, None)
        if type(module).__name__ != kind or (
            kind in ("Linear", "Embedding") and type(module) is not getattr(nn, kind)
        ):
            path = f"{names[parent]}.{child}".lstrip(".")
            raise ValueError(
                f"cannot parallelize {path}: it is a {type(module).__name__}, not a plain {kind}. "
                "Quantised, adapted and already sharded models are not supported."
            )
        return module

    expect(model.base_model, "embed_tokens", "Embedding")
    if hasattr(model, "lm_head"):
        expect(model, "lm_head", "Linear")
    for layer in expect(model.base_model, "layers", "ModuleList"):
        for block_name, (suffix, linears) in PLAN.items():
            block = expect(layer, block_name, family + suffix)
            for name in linears:
                expect(block, name, "Linear")
        if size > config.num_attention_heads:
            raise ValueError(
                f"cannot parallelize {names[layer.self_attn]}: its {config.num_attention_heads} "
                f"heads are too few for {size} ranks"
            )
    for name, parameter in model.named_parameters():
        if type(parameter.data) is not torch.Tensor and parameter.is_cpu:
            raise ValueError(f"cannot parallelize {name}: it is a {type(parameter.data).__name__}")
