"""The arguments and results of transformers' attention modules that have a dimension of heads.

A block may be split in one call and gather in the next. So a cache always holds this rank's heads
between calls, and a block that gathers borrows the others' for as long as it runs.
"""

import collections
import functools
import inspect
from collections.abc import Callable, Iterator, MutableMapping
from typing import Protocol

import torch
from torch import Tensor, nn

from ..._torch.sharding import forward_hooks_of
from ...collectives import copy_to_group
from ...tp.blocks import SplitBlock
from ...tp.layout import Layout
from ...tp.lockstep import stand_before
from ...tp.shares import Arguments, Boundary, Forward
from .plans import caches, is_stock

# Each is [batch, heads or 1, queries, keys]. T5 passes `position_bias` from layer to layer.
_BIASES = ("attention_mask", "mask", "position_bias")
_CACHES = ("cache", "past_key_values", "layer_past")


class _CacheLayer(Protocol):
    keys: Tensor
    values: Tensor


class Attention(Boundary):
    """The boundary of an attention block whose `layer_idx` is `index`."""

    def __init__(self, block: nn.Module, heads: Layout, kv_heads: Layout, index: object) -> None:
        self.heads, self.kv_heads, self.index = heads, kv_heads, index
        self.names = list(inspect.signature(type(block).forward).parameters)[1:]

    def _mapped(self, arguments: Arguments, change: Callable[[str, object], object]) -> Arguments:
        args, kwargs = arguments
        named = [change(name, x) for name, x in zip(self.names, args, strict=False)]
        return (*named, *args[len(named) :]), {name: change(name, x) for name, x in kwargs.items()}

    def for_trial(self, arguments: Arguments) -> Arguments:
        return self._mapped(arguments, lambda name, x: None if name in _BIASES + _CACHES else x)

    def whole_part(self, output: object) -> object:
        return output[0] if isinstance(output, tuple) else output

    def call(self, forward: Forward, arguments: Arguments, rank: int | None) -> object:
        if rank is not None:
            args, kwargs = self._mapped(arguments, functools.partial(self._own, rank))
            return forward(*args, **kwargs)
        args, kwargs = self._mapped(arguments, self._whole)
        given = [x for x in (*args, *kwargs.values()) if isinstance(x, caches())]
        self._convert(given, functools.partial(_all_heads, self.kv_heads))
        try:
            return forward(*args, **kwargs)
        finally:
            self._convert(given, functools.partial(_own_heads, self.kv_heads))

    def _own(self, rank: int, name: str, x: object) -> object:
        if name in _BIASES and isinstance(x, Tensor) and x.ndim == 4:
            return _own_heads(self.heads.of(rank), x)
        if name == "alibi" and isinstance(x, Tensor):  # BLOOM's is [batch * heads, 1, keys].
            by_head = x.unflatten(0, (-1, self.heads.length))
            return _own_heads(self.heads.of(rank), by_head).flatten(0, 1)
        return x

    def _whole(self, name: str, x: object) -> object:
        if name == "position_bias" and isinstance(x, Tensor):
            return _all_heads(self.heads, x)
        if name == "shared_kv_states" and isinstance(x, MutableMapping):
            return _WholeStates(x, self.kv_heads)
        return x

    def _convert(self, given: list[object], change: Callable[[Tensor], Tensor]) -> None:
        for cache in given:
            for layer in _layers_of(cache, self.index):
                layer.keys, layer.values = change(layer.keys), change(layer.values)


class _WholeStates(collections.UserDict[str, tuple[Tensor, ...]]):
    """The keys and values that layers share in some families, as a gathering block sees them."""

    def __init__(self, states: MutableMapping[str, tuple[Tensor, ...]], heads: Layout) -> None:
        self.data, self.heads = states, heads  # type: ignore[assignment]

    def __getitem__(self, key: str) -> tuple[Tensor, ...]:
        return tuple(_all_heads(self.heads, x) for x in self.data[key])

    def __setitem__(self, key: str, value: tuple[Tensor, ...]) -> None:
        self.data[key] = tuple(_own_heads(self.heads, x) for x in value)


def _own_heads(heads: Layout, x: Tensor) -> Tensor:
    if x.shape[1] != heads.length:
        return x
    return heads.take(copy_to_group(x, heads.ranks)).contiguous()


def _all_heads(heads: Layout, x: Tensor) -> Tensor:
    is_own = x.shape[1] == heads.own_length
    return heads.gather(x, 1) if is_own else x


def _layers_of(cache: object, index: object) -> Iterator[_CacheLayer]:
    """The cache's filled layers for the attention with this `layer_idx`. Some caches hold two."""
    names = "self_attention_cache", "cross_attention_cache"
    for each in [getattr(cache, name) for name in names if hasattr(cache, name)] or [cache]:
        layers = getattr(each, "layers", ())
        layer = layers[index] if type(index) is int and index < len(layers) else None
        if isinstance(keys := getattr(layer, "keys", None), Tensor) and keys.ndim == 4:
            assert layer is not None
            yield layer


def gather_map(
    heads: Layout, module: nn.Module, args: object, kwargs: dict[str, object], output: object
) -> object:
    """Eager attention always returns its map. Gather it if somebody may look, or else drop it."""
    last = output[-1] if isinstance(output, tuple) and len(output) > 1 else None
    if not isinstance(last, Tensor) or last.ndim != 4 or last.shape[1] == heads.length:
        return None
    config = getattr(module, "config", None)
    asked = kwargs.get("output_attentions", getattr(config, "output_attentions", False))
    assert isinstance(output, tuple)
    watched = asked or len(forward_hooks_of(module)) > 1
    return *output[:-1], _all_heads(heads, last) if watched else None


def join(models: list[nn.Module], blocks: list[SplitBlock]) -> None:
    """`models` are the transformers models that hold the blocks."""
    unchecked = [model for model in models if model.base_model is model]
    for block in blocks:
        heads, kv_heads = block.shares.heads, block.shares.kv_heads
        if not (heads and kv_heads and is_stock(block.module, or_its_bases=True)):
            continue
        attention = block.module.get_submodule(block.shares.owner)
        index = getattr(attention, "layer_idx", None)
        block.boundary = Attention(block.module, heads, kv_heads, index)
        hook = functools.partial(gather_map, heads)
        attention.register_forward_hook(hook, prepend=True, with_kwargs=True)
        for model in [each for each in unchecked if attention in each.modules()]:
            unchecked.remove(model)
            check = functools.partial(_check_cache, index, kv_heads.own_length)
            stand_before(model, "forward", check)


def _check_cache(
    index: object, heads: int, _: nn.Module, forward: Forward, /, *args: object, **kwargs: object
) -> object:
    given = () if torch.compiler.is_compiling() else kwargs.values()
    for cache in (x for x in given if isinstance(x, caches())):
        for layer in _layers_of(cache, index):
            if layer.keys.shape[1] > heads:
                raise ValueError(
                    f"the cache has {layer.keys.shape[1]} heads, but this rank of the sharded "
                    f"model keeps its own {heads}; start with an empty cache, and let this model "
                    "fill it"
                )
    return forward(*args, **kwargs)
