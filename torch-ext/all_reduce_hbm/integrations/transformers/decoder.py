"""Gives the one-token steps of transformers' Llama-like decoder layers to the decoding kernels.

transformers has no extension point for a whole layer, so each gets a `forward` of its own. That
takes a step only if the tests have compared the kernels with this transformers' source, and only
while none of the code that it stands in for is hooked or replaced, which it checks every time.
"""

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, NamedTuple, TypedDict, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._torch.decode import SILU
from ..._torch.sharding import SPEC, local_of
from ...decode import matvec, stock
from ...decode.facts import Changed, Decision, Facts, expect, require
from ...decode.step import Norm, Part, Step, summing
from ...tp.blocks import SplitBlock
from ...tp.linear import Column, Row
from ...tp.tensor import ShardedTensor
from .attention import gather_map
from .compared import COMPARED, source_hash

if TYPE_CHECKING:
    from transformers import Cache

# The start of each family's class names, and the norms that it has for single heads.
_FAMILIES = {"Llama": (), "Mistral": (), "Qwen2": (), "Qwen3": ("q_norm", "k_norm")}
_OUR_WRAPPERS = {SplitBlock.forward, gather_map}  # They change nothing in a step that is split.
# The modules whose decorators pass a one-token step on as it is.
_DECORATORS = "transformers.utils.deprecation", "transformers.modeling_layers", "kernels."
_TENSOR_ATTRIBUTES = (
    *("shape", "dtype", "to", "pow", "mean", "view", "reshape", "transpose", "unsqueeze"),
    *("contiguous", "__getitem__", "__add__", "__mul__", "__neg__"),
)
_Operand = Part | Tensor | None


class _Given(TypedDict):
    """What a model passes to its layers by name. A call with anything else is not for us."""

    attention_mask: Tensor | None
    position_embeddings: tuple[Tensor, Tensor]
    position_ids: Tensor | None
    use_cache: bool | None
    cache: "Cache | None"


_GIVEN = _Given.__required_keys__


class _Recognised(NamedTuple):
    step: Step
    layer_index: int
    scale: float


def speed_up(model: nn.Module) -> None:
    for family, source in _sources():
        for layer in model.modules():
            ours = getattr(source, f"{family}DecoderLayer") in type(layer).__mro__
            if ours and "forward" not in vars(layer):
                layer.forward = functools.partial(_forward, layer, Decision(_recognise))


def _sources() -> Iterator[tuple[str, ModuleType]]:
    for family in _FAMILIES:
        if source := sys.modules.get("transformers.models.{0}.modeling_{0}".format(family.lower())):
            yield family, source


def _forward(
    layer: nn.Module, decision: Decision[_Recognised], /, *args: Tensor, **kwargs: object
) -> object:
    if (
        not (torch.compiler.is_compiling() or torch.is_grad_enabled())
        and len(args) == 1
        and args[0].is_cpu
        and args[0].shape[1] == 1
        and kwargs.keys() == _GIVEN
        and (y := _step(layer, decision, args[0], cast(_Given, kwargs))) is not None
    ):
        return y
    return type(layer).forward(layer, *args, **kwargs)


def _step(
    layer: nn.Module, decision: Decision[_Recognised], x: Tensor, given: _Given
) -> Tensor | None:
    """Returns None, with nothing changed, if this is not a step for the kernels."""
    if not (core := matvec.kernels()) or not (found := decision.now(core, layer)):
        return None
    step, scale = found.step, found.scale
    if (heads := step.heads(core, x, *given["position_embeddings"])) is None:
        return None
    q, k, v = heads
    if (cache := given["cache"]) is not None:
        rest = {"position_ids": given["position_ids"], "use_cache": given["use_cache"]}
        k, v = cache.update(k, v, found.layer_index, kwargs=rest)
    mask = given["attention_mask"]
    if (h := core.attend(q, k, v, None if mask is None else mask.contiguous(), scale)) is None:
        h = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        h = h.reshape(len(x), 1, -1)
    return step.finish(core, x, h)


def _recognise(facts: Facts, layer: nn.Module) -> _Recognised:
    forward = facts.attribute(facts.kind(layer), "forward")
    home = getattr(_undecorated(forward), "__globals__", None)
    require(found := {name: each for name, each in _sources() if vars(each) is home})
    family, source = found.popitem()
    require(source_hash(family, Path(inspect.getfile(source)).parents[2]) in COMPARED[family])
    _check_function(facts, forward, source, f"{family}DecoderLayer.forward")

    def part(parent: nn.Module, name: str, kind: str, home: ModuleType = source) -> nn.Module:
        module = stock.child(facts, parent, name)
        forward = stock.forward_of(facts, module, _OUR_WRAPPERS)
        _check_function(facts, forward, home, f"{kind}.forward")
        require(not ((block := vars(module).get("split_block")) and block.was_replaced))
        return module

    def norm(parent: nn.Module, name: str) -> Norm:
        module = part(parent, name, f"{family}RMSNorm")
        weight = expect(Tensor, stock.member(facts, module, "weight"))
        return Norm(weight, _number(facts, module, "variance_epsilon"))

    attention = part(layer, "self_attn", f"{family}Attention")
    mlp = part(layer, "mlp", f"{family}MLP")
    part(mlp, "act_fn", "SiLUActivation", activations := sys.modules["transformers.activations"])
    _check_rotation(facts, attention, source)
    _check_sdpa(facts, attention, source)
    stock.linear(facts)
    stock.torch_names(facts, source, ["torch.rsqrt", "torch.cat"])
    stock.torch_names(facts, activations, ["nn.functional.silu"])
    stock.torch_names(facts, nn.functional, [SILU])
    stock.tensor_attributes(facts, Tensor, _TENSOR_ATTRIBUTES)
    stock.tensor_attributes(facts, nn.Parameter, ["__mul__"])
    out, down = stock.child(facts, attention, "o_proj"), stock.child(facts, mlp, "down_proj")
    projecting = (
        *norm(layer, "input_layernorm"),
        *_columns(facts, attention, "q_proj", "k_proj", "v_proj"),
        *(each for name in _FAMILIES[family] for each in norm(attention, name)),
    )
    gating = *norm(layer, "post_attention_layernorm"), *_columns(facts, mlp, "gate_proj", "up_proj")
    rows = _rows(facts, out, down)
    step = Step(
        head_width=expect(int, facts.setting(attention, "head_dim")),
        projecting=projecting,
        gating=gating,
        finishing=gating + rows,
        out=out,
        down=down,
        mlp=lambda x: mlp(layer.get_submodule("post_attention_layernorm")(x)),
    )
    index = expect(int, facts.setting(attention, "layer_idx"))
    return _Recognised(step, index, _number(facts, attention, "scaling"))


def _number(facts: Facts, module: nn.Module, name: str) -> float:
    if not isinstance(value := facts.setting(module, name), (int, float)):
        raise Changed
    return value


def _undecorated(function: object) -> object:
    while type(function) is FunctionType and hasattr(function, "__wrapped__"):
        if not function.__globals__.get("__name__", "").startswith(_DECORATORS):
            break
        function = function.__wrapped__
    return function


def _check_function(facts: Facts, found: object, home: ModuleType, path: str) -> None:
    stock.function(facts, _undecorated(found), home, path)


def _check_rotation(facts: Facts, attention: nn.Module, source: ModuleType) -> None:
    """The `kernels` package makes a module of the function, and gives each attention another."""
    _check_function(facts, facts.entry(vars(source), "rotate_half"), source, "rotate_half")
    found = [facts.entry(vars(source), "apply_rotary_pos_emb")]
    copies = expect(dict, facts.entry(vars(attention), "_kernel_funcs") or {})
    for rotate in found + [facts.entry(copies, name) for name in copies]:
        if isinstance(rotate, nn.Module):
            stock.lookups(facts, rotate)
            forward = expect(FunctionType, stock.forward_of(facts, rotate))
            require(forward.__globals__.get("__name__", "").startswith("kernels."))
            rotate = inspect.getclosurevars(forward).nonlocals.get("func")
        _check_function(facts, rotate, source, "apply_rotary_pos_emb")


def _check_sdpa(facts: Facts, attention: nn.Module, source: ModuleType) -> None:
    """The attention calls transformers' own "sdpa" function, without dropout."""
    require(
        not (facts.setting(attention, "attention_dropout") and facts.setting(attention, "training"))
    )
    config = facts.setting(attention, "config")
    require(facts.entry(vars(config), "_attn_implementation_internal") == "sdpa")
    require(getattr(config, "_attn_implementation", None) == "sdpa")
    found = _registered(facts, facts.entry(vars(source), "ALL_ATTENTION_FUNCTIONS"), "sdpa")
    home = sys.modules["transformers.integrations.sdpa_attention"]
    _check_function(facts, found, home, "sdpa_attention_forward")
    for helper in ("repeat_kv", "pack_gqa", "use_gqa_in_sdpa"):
        stock.function(facts, facts.entry(vars(home), helper), home, helper)
    stock.torch_names(facts, home, ["torch.nn.functional.scaled_dot_product_attention"])


def _registered(facts: Facts, table: object, key: str) -> object:
    """What one of transformers' tables of attention functions gives for `key`."""
    generic, modeling = (
        sys.modules[f"transformers.{n}"] for n in ("utils.generic", "modeling_utils")
    )
    kind = facts.kind(table)
    stock.function(
        facts, facts.attribute(kind, "__getitem__"), generic, "GeneralInterface.__getitem__"
    )
    require(facts.attribute(generic.GeneralInterface, "get") is Mapping.get)
    require(facts.entry(vars(table), "get_interface") is None)
    get = expect(FunctionType, facts.attribute(kind, "get_interface"))
    stock.function(facts, get, modeling, "AttentionInterface.get_interface")
    for name in ("_local_mapping", "_global_mapping"):
        facts.entry(expect(dict, facts.setting(table, name)), key)
    return get(table, key, None)


def _columns(facts: Facts, parent: nn.Module, *names: str) -> Iterator[_Operand]:
    for name in names:
        yield from _operands(facts, stock.child(facts, parent, name), Column, "gather_output")


def _rows(facts: Facts, *layers: nn.Module) -> tuple[object, ...]:
    parts = [part for layer in layers for part in _operands(facts, layer, Row, "split_input")]
    rows = [expect(Row, layer) for layer in layers]
    return *parts, *(summing(row.ranks, bool(facts.setting(row, "retile"))) for row in rows)


def _operands(
    facts: Facts, layer: nn.Module, kind: type[Column | Row], option: str
) -> list[_Operand]:
    """`layer.operands()`, if the layer does nothing but multiply by them."""
    forward = stock.forward_of(facts, layer, _OUR_WRAPPERS)
    stock.function(facts, forward, sys.modules[kind.__module__], f"{kind.__name__}.forward")
    options = option, "sequence_parallel", "transposed"
    require(not any(facts.setting(layer, name) for name in options))
    return [_part(facts, expect(kind, layer), name) for name in ("weight", "bias")]


def _part(facts: Facts, layer: Column | Row, name: str) -> _Operand:
    """`layer.own(name)`."""
    if (member := stock.member(facts, layer, name)) is None:
        return None
    parameter = expect(Tensor, member)
    facts.setting(layer, "layouts")
    if (layout := layer.layouts.get(name)) is None:
        return parameter
    require(facts.kind(parameter) is ShardedTensor and layout.packed == 1)
    facts.attribute(parameter, SPEC)  # It holds the placements.
    require(expect(ShardedTensor, parameter).placements == layer.placed[name])
    is_whole = layout.placement.is_replicate()
    start, stop = layout.spans[layout.rank] if is_whole else (0, layout.own_length)
    return Part(functools.partial(local_of, parameter), layout.dim, start, stop)
