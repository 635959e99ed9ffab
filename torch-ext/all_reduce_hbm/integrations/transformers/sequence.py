"""Sequence parallelism for the decoder layers of transformers' models.

A layer takes this rank's tokens from its input, and gathers its output, so the model round it and
hooks on it see all tokens. Those whole tensors are not kept for the backward. In between:

- Norms, residuals and dropout work on the rank's own tokens, and their parameters' gradients are
  summed.
- A split block gathers the tokens in its column layers, and scatters them in its row layer.
- Any other part, such as a mixture of experts, is given all tokens, and the rank keeps its own of
  the result.

While one of these parts has a hook, which must see all tokens, the layer runs on all of them.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...core.group import Ranks, members_of
from ...tp.blocks import SplitBlock
from ...tp.contents import contents_of, layer_in
from ...tp.layout import Layout
from ...tp.linear import Column
from ...tp.lockstep import stand_before
from ...tp.modules import Sharded
from ...tp.region import Attribute, shadowed, summed
from ...tp.rng import Stream
from ...tp.shares import Arguments, Forward
from ...tp.steps import refuse
from ...tp.tokens import OwnTokens, Tokens
from ..imports import classes
from .families import SEQUENCE_PARALLEL
from .plans import DIALECT, is_stock, models_in


def decoder_layers(root: nn.Module) -> list[nn.Module]:
    """The layers that are to hold a rank's own tokens. It refuses a model that has none."""
    models, kinds = (
        models_in(root),
        classes("transformers.modeling_layers", "GradientCheckpointingLayer"),
    )
    if not models:
        refuse(
            type(root).__name__,
            "sequence_parallel=True is for transformers' models; build a model of your own from "
            "ColumnParallelLinear and RowParallelLinear with sequence_parallel=True",
        )
    found = []
    for name, module in root.named_modules():
        holders = [
            model for path, model in models.items() if name.startswith(f"{path}.".lstrip("."))
        ]
        if (
            issubclass(type(module), kinds)
            and holders
            and holders[-1].config.model_type in SEQUENCE_PARALLEL
        ):
            if not is_stock(module) or "forward" in vars(module):
                refuse(name, "sequence_parallel=True does not know this layer's code")
            found.append(module)
    if not found:
        family = next(iter(models.values())).config.model_type
        refuse(
            type(root).__name__,
            f"sequence_parallel=True does not fit the family {family!r}; leave it out",
        )
    return found


def join(layers: list[nn.Module], ranks: Ranks, retile: bool) -> None:
    for layer in layers if members_of(ranks).size > 1 else ():
        stand_before(layer, "forward", OwnTokensLayer(layer, ranks, retile).forward)


class _Ways(NamedTuple):
    """The names of a layer's parts that can do without all tokens, in one call."""

    own: list[str]
    split: list[str]


class OwnTokensLayer:
    """Stands before the forward of one decoder layer."""

    def __init__(self, layer: nn.Module, ranks: Ranks, retile: bool) -> None:
        self.group, self.retile = Layout.over(ranks, (), 0), retile  # A layout can be pickled.
        tokenwise = [name for name, part in layer.named_children() if _is_tokenwise(part)]
        self.tokenwise = [part for part in contents_of(layer).parts if part[0] in tokenwise]
        self.stream = Stream(layer, self.group.rank)

    def forward(
        self, layer: nn.Module, forward: Forward, /, *args: object, **kwargs: object
    ) -> object:
        x = _input(args, kwargs)
        if x.shape[-2] < len(self.group.members):  # As in a decoding step.
            return forward(*args, **kwargs)
        parts, hooked = contents_of(layer, DIALECT.harmless_hooks)
        if any("." not in path for path in hooked):
            return forward(*args, **kwargs)
        ways = _Ways(
            own=[part[0] for part in self.tokenwise if part in parts],
            split=[name for name, part in layer.named_children() if _is_split(part)],
        )
        tokens = Tokens(x.shape[-2], self.group.ranks, self.retile)
        args, kwargs = _with_input(tokens.take(x), args, kwargs)
        if not (layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()):
            return _with_output(
                tokens.gather, self._run(layer, tokens, ways, forward, *args, **kwargs)
            )

        # The backward repeats only what the checkpoint was given, so `_run` goes inside it.
        checkpoint = getattr(layer, _CHECKPOINT)

        def inside(function: Forward, *given: object) -> object:
            return checkpoint(functools.partial(self._run, layer, tokens, ways, function), *given)

        with shadowed([(layer, _CHECKPOINT, inside)]):
            return _with_output(tokens.gather, forward(*args, **kwargs))

    def _run(
        self,
        layer: nn.Module,
        tokens: Tokens,
        ways: _Ways,
        forward: Forward,
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        on_own_tokens = [layer]
        changes: list[Attribute] = []
        for name, part in layer.named_children():
            if name in ways.split:
                block = vars(part)["split_block"]
                on_own_tokens += _adapter_parts(part)
                changes.append(
                    (part, "forward", functools.partial(_split, block, tokens, part.forward))
                )
            elif name in ways.own:
                on_own_tokens.append(part)
            else:
                changes.append(
                    (part, "forward", functools.partial(self._whole, tokens, part.forward))
                )
        if torch.is_grad_enabled():
            changes += summed(on_own_tokens, tokens.ranks, self.retile)
        try:
            self.stream.use_own(_input(args, kwargs).device)
            with shadowed(changes):
                return forward(*args, **kwargs)
        finally:
            self.stream.use_common()

    def _whole(
        self, tokens: Tokens, forward: Forward, /, *args: object, **kwargs: object
    ) -> object:
        own = _input(args, kwargs)
        if own.ndim != 3:
            raise RuntimeError(
                "with these options the layer reshapes its tokens, so it cannot keep to a rank's "
                "own; shard the model without sequence_parallel"
            )
        args, kwargs = _with_input(tokens.gather(own), args, kwargs)
        self.stream.use_common()
        output = forward(*args, **kwargs)
        self.stream.use_own(own.device)
        # Llama 4's experts return their tokens flattened, and the layer restores the shape.
        return _with_output(lambda y: tokens.take(y.reshape(len(own), tokens.length, -1)), output)


_CHECKPOINT = "_gradient_checkpointing_func"  # What `gradient_checkpointing_enable` gives a layer.


def _split(
    block: SplitBlock, tokens: Tokens, forward: Forward, /, *args: object, **kwargs: object
) -> object:
    layers = [layer_in(part) for part in block.module.children()]
    weights: dict[nn.Module, Tensor] = {
        layer: layer.operands()[0] for layer in layers if isinstance(layer, Column)
    }
    own = OwnTokens(tokens, _input(args, kwargs), weights)
    args, kwargs = _with_input(own.stand_in, args, kwargs)
    with shadowed([(block.region, "tokens", own)]):
        return forward(*args, **kwargs)


def _is_split(part: nn.Module) -> bool:
    """Only the published code of a block is known to use its input in its column layers alone."""
    block = vars(part).get("split_block")
    return bool(
        block
        and contents_of(part, block.harmless) == (block.vouched, [])
        and not block.was_replaced
    )


def _is_tokenwise(part: nn.Module) -> bool:
    """A norm, an activation or dropout, in the families that are known to fit."""
    is_small = not [*part.children()] and all(x.ndim <= 1 for x in part.parameters())
    return is_small and DIALECT.is_known_part(part)


def _adapter_parts(block: nn.Module) -> list[nn.Module]:
    """The matrices of adapters that face away from the block, and so see this rank's tokens."""
    adapters = [part for part in block.children() if "adapted_layer" in vars(part)]
    return [each for part in adapters for each in part.modules() if not isinstance(each, Sharded)]


def _input(args: tuple[object, ...], kwargs: dict[str, object]) -> Tensor:
    x = args[0] if args else kwargs["hidden_states"]
    assert isinstance(x, Tensor)
    return x


def _with_input(x: Tensor, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments:
    return ((x, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": x})


def _with_output(change: Callable[[Tensor], Tensor], output: object) -> object:
    if isinstance(output, tuple):
        return change(output[0]), *output[1:]
    assert isinstance(output, Tensor)
    return change(output)
