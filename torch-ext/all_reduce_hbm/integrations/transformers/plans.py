"""What transformers publishes about a model, and what a plan needs to know of its modules."""

from typing import Any

from torch import nn

from ...tp.experts import misfit_of_experts
from ...tp.steps import Dialect, refuse
from .. import peft
from ..imports import classes
from .families import PLANS


def models() -> tuple[type, ...]:
    return classes("transformers.modeling_utils", "PreTrainedModel")


def caches() -> tuple[type, ...]:
    return classes("transformers.cache_utils", "Cache")


def models_in(root: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in root.named_modules() if isinstance(each, models())}


def is_stock(module: nn.Module, or_its_bases: bool = False) -> bool:
    """Whether transformers defines the module's class."""
    kinds = type(module).__mro__ if or_its_bases else (type(module),)
    return any(kind.__module__.startswith("transformers.") for kind in kinds)


def _is_linear(module: nn.Module) -> bool:
    falcon = classes("transformers.models.falcon.modeling_falcon", "FalconLinear")
    return type(module).forward is nn.Linear.forward or type(module) in falcon


def _is_embedding(module: nn.Module) -> bool:
    """A scaled one multiplies what its base class looks up."""
    scaled = (
        isinstance(module, nn.Embedding) and is_stock(module) and hasattr(module, "embed_scale")
    )
    return type(module) is nn.Embedding or scaled


def _is_vouched_for(block: nn.Module) -> bool:
    """Two options work across the features, with no parameter to show it.

    They are Gemma 3n's sparse activation, and BLOOM's own slicing of its row layers.
    """
    crosses = hasattr(block, "activation_sparsity") or getattr(block, "slow_but_exact", False)
    return is_stock(block) and not crosses


_ELEMENTWISE = (nn.Dropout, nn.Identity, nn.GELU, nn.ReLU, nn.SiLU, nn.Sigmoid, nn.Tanh)


def _is_norm(module: nn.Module) -> bool:
    """One with a weight is in the plan, or else its block always gathers."""
    return type(module) in (nn.LayerNorm, nn.RMSNorm) and module.weight is not None


def _is_known_part(module: nn.Module) -> bool:
    """The `kernels` package decorates some of transformers' forwards."""
    home = getattr(type(module).forward, "__globals__", {}).get("__name__", "")
    is_unpatched = home.startswith(("transformers.", "kernels.", "torch."))
    return is_unpatched and (is_stock(module) or type(module) in _ELEMENTWISE or _is_norm(module))


DIALECT = Dialect(
    unwrapped=peft.unwrapped,
    is_adapter_weight=peft.is_adapter_weight,
    is_linear=_is_linear,
    is_transposed=lambda module: type(module) in classes("transformers.pytorch_utils", "Conv1D"),
    is_embedding=_is_embedding,
    is_vouched_for=_is_vouched_for,
    is_known_part=_is_known_part,
    harmless_hooks=("transformers.utils.output_capturing",),
)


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
                if hasattr(module, "is_concatenated") and not (
                    adapted or misfit_of_experts(module)
                ):
                    plan[path] = "moe_tp_experts"
            embedding = getattr(model, "embed_tokens", None) or getattr(model, "wte", None)
            if embedding and DIALECT.is_plain_embedding(peft.unwrapped(embedding)):
                ends[names[embedding]] = "embedding_rowwise"
        head = getattr(model, "lm_head", None)
        if head and type(peft.unwrapped(head)) is nn.Linear:
            ends[names[head]] = "colwise_gather_output"
    if not set(plan.values()) - {"embedding_rowwise", "replicate"}:
        reason = "transformers publishes no tensor-parallel plan for its layers; pass plan="
        refuse(type(root).__name__, reason)
    return ends | plan
