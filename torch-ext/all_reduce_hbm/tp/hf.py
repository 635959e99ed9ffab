"""What transformers publishes about a model, and its methods that must see the whole of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .lockstep import gathered, stand_before
from .plan import has_plain_experts, is_plain_embedding, refuse, unwrapped
from .shards import layout_of
from .state import gather_state
from .tensors import Shard

# For the families that publish none.
PLANS = {
    "gpt2": {
        "h.*.attn.c_attn": "packed_colwise",
        "h.*.attn.c_proj": "rowwise",
        "h.*.mlp.c_fc": "colwise",
        "h.*.mlp.c_proj": "rowwise",
    },
}


def models_in(root: nn.Module) -> dict[str, Any]:
    return {n: m for n, m in root.named_modules() if hasattr(type(m), "base_model_prefix")}


def published_plan(root: nn.Module) -> dict[str, str]:
    """Each base model's `base_model_tp_plan`, with its experts, its embedding and its head."""
    plan: dict[str, str] = {}
    ends = {}
    names = {module: name for name, module in root.named_modules()}
    for name, model in models_in(root).items():
        config = model.config
        found = PLANS.get(config.model_type) or getattr(config, "base_model_tp_plan", None)
        if found and model.base_model is model:
            plan |= {f"{name}.{key}".lstrip("."): style for key, style in found.items()}
            for path, module in model.named_modules(prefix=name):
                adapted = path.endswith(".base_layer")  # Those stay whole.
                if hasattr(module, "is_concatenated") and has_plain_experts(module) and not adapted:
                    plan[path] = "moe_tp_experts"
            embedding = getattr(model, "embed_tokens", None) or getattr(model, "wte", None)
            if embedding and is_plain_embedding(unwrapped(embedding)):
                ends[names[embedding]] = "embedding_rowwise"
        head = getattr(model, "lm_head", None)
        if head and type(unwrapped(head)) is nn.Linear:
            ends[names[head]] = "colwise_gather_output"
    if not set(plan.values()) - {"embedding_rowwise", "replicate"}:
        reason = "transformers publishes no tensor-parallel plan for its layers; pass plan="
        refuse(type(root).__name__, reason)
    return ends | plan


def see_whole(model: nn.Module) -> None:
    """For a model of transformers or of peft that holds shards."""
    for name, function in _METHODS.items():
        if hasattr(type(model), name) and name not in vars(model):
            stand_before(model, name, function)


def _save_pretrained(model: Any, save: Callable, /, *args: Any, **kwargs: Any) -> Any:
    adapters = hasattr(type(model), "get_base_model")
    if len(args) > 2 and not adapters:
        kwargs, args = {"state_dict": args[2], **kwargs}, args[:2] + args[3:]
    given = kwargs.get("state_dict")
    state = model.state_dict(keep_vars=True) if given is None else dict(given)
    shards = {name: x for name, x in state.items() if isinstance(x, Shard)}
    if adapters:
        saved = _saved_by_peft(model, kwargs.get("save_embedding_layers") is True)
        shards = {name: x for name, x in shards.items() if name in saved}
    if not shards:  # Nothing is sent, so one rank may call alone.
        return save(*args, **kwargs)
    state = gather_state(state, lambda name: not adapters or name in shards)
    result = save(*args, **{**kwargs, "state_dict": state})
    gathered(torch.zeros(1), next(iter(shards.values())).shard_layout.ranks)  # All wait for it.
    return result


def _saved_by_peft(model: Any, embeddings: bool) -> set[str]:
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    embeddings |= any(hasattr(end, "base_layer") for end in ends)
    theirs = {id(p) for end in ends if end and embeddings for p in end.parameters()}
    return {
        name
        for name, p in model.named_parameters(remove_duplicate=False)
        if p.requires_grad or id(p) in theirs or "modules_to_save" in name
    }


def _num_parameters(
    model: Any, count: Callable, /, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    left_out = [m.weight for m in model.modules() if isinstance(m, nn.Embedding)]
    return count(only_trainable, exclude_embeddings) + sum(
        layout.whole_shape(p).numel() - p.numel()
        for p in model.parameters()
        if (layout := layout_of(p)) and (p.requires_grad or not only_trainable)
        if not (exclude_embeddings and any(p is weight for weight in left_out))
    )


def _resize_token_embeddings(model: Any, resize: Callable, /, *args: Any, **kwargs: Any) -> Any:
    ends = [end for end in (model.get_input_embeddings(), model.get_output_embeddings()) if end]
    if any(layout_of(p) for end in ends for p in end.parameters()):
        raise RuntimeError(
            "the vocabulary is divided over the ranks, and cannot be resized; call "
            "resize_token_embeddings before parallelize"
        )
    return resize(*args, **kwargs)


_METHODS: dict[str, Callable] = {
    "save_pretrained": _save_pretrained,
    "num_parameters": _num_parameters,
    "resize_token_embeddings": _resize_token_embeddings,
}
