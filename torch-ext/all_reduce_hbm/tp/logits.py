"""Logits that are not built unless something other than the cross-entropy asks for them.

A model's forward calls its head, may scale or soft-cap the result, and passes it to
`F.cross_entropy`. While the head returns `DeferredLogits`, those steps are only noted, and the loss
is the sharded one. Any other step builds the whole logits and runs on them. So nothing need be
known of the model, and a forward that does something unusual costs memory but is still right.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._torch.sharding import has_hooks, tree_map_only
from .linear import Column
from .loss import REDUCTIONS, cross_entropy
from .scores import Operands, Shaping

_Step = Callable[[Tensor], Tensor]
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Meanwhile this one object has another attribute or method."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def sharded_heads(output_layer: nn.Module | None) -> list[Column]:
    """The layers in it whose logits can be deferred. An adapter may be wrapped around them."""
    return [
        each
        for each in (output_layer.modules() if output_layer is not None else ())
        if isinstance(each, Column) and each.gather_output and not each.sequence_parallel
        if "forward" not in vars(each) and not has_hooks(each)
    ]


@contextlib.contextmanager
def deferring(heads: list[Column]) -> Iterator[None]:
    """Meanwhile these heads return `DeferredLogits`, which must not be used afterwards."""
    with contextlib.ExitStack() as stack:

        def defer(head: Column, forward: _Step, input: Tensor) -> Tensor | DeferredLogits:
            if not torch.is_grad_enabled():
                return forward(input)
            call = _HeadCall(Operands.of(head, input), functools.partial(forward, input))
            stack.callback(call.steps.clear)  # They refer to each other, and hold the graph.
            shape = *input.shape[:-1], head.layout.length
            blank = torch.empty(shape, dtype=call.operands.hidden.dtype, device="meta")
            return DeferredLogits(call, Shaping(), blank, call.forward)

        for head in heads:
            stand_in = functools.partial(defer, head, head.forward)
            stack.enter_context(replaced(head, "forward", stand_in))
        yield


class _HeadCall:
    """One call of a head, with its logits and all that has been derived from them."""

    def __init__(self, operands: Operands, forward: Callable[[], Tensor]) -> None:
        self.operands, self.forward = operands, forward
        self.steps: list[DeferredLogits] = []

    def build(self) -> None:
        """All steps are built together, so that a later write reaches their views and no others."""
        if not torch.is_grad_enabled():
            # Inside an autograd.Function, the logits' gradient would be lost without a word.
            raise RuntimeError(
                "the model's forward reads its logits with gradients turned off, which a sharded "
                "loss does not allow; shard this model without sharded_loss=True"
            )
        for each in self.steps:
            each.built = each.make()


class DeferredLogits:
    """Takes the place of a head's output, by torch's protocol for types that act like tensors."""

    __slots__ = "blank", "built", "call", "make", "shaping"

    def __init__(
        self, call: _HeadCall, shaping: Shaping, blank: Tensor, make: Callable[[], Tensor]
    ) -> None:
        """`blank` is a meta tensor of their shape and dtype, and `make` computes them whole."""
        self.call, self.shaping, self.blank, self.make = call, shaping, blank, make
        self.built: Tensor | None = None
        call.steps.append(self)

    def whole(self) -> Tensor:
        if self.built is None:
            self.call.build()
        assert self.built is not None, "deferred logits were kept after their forward"
        return self.built

    def _after(self, step: _Step, shaping: Shaping | None) -> Tensor | DeferredLogits:
        """Note `step`, which changes the shaping to this one, or to one that we lack if None."""
        if self.built is None and shaping is not None:
            blank = step(self.blank)
            if blank.shape[-1:] == self.blank.shape[-1:] and blank.is_floating_point():
                return DeferredLogits(self.call, shaping, blank, lambda: step(self.whole()))
        return step(self.whole())

    def __mul__(self, other: Tensor | float) -> Tensor | DeferredLogits:
        shaping = self.shaping.times(other) if isinstance(other, (int, float)) else None
        return self._after(lambda x: x * other, shaping)

    __rmul__ = __mul__

    def __truediv__(self, other: Tensor | float) -> Tensor | DeferredLogits:
        shaping = self.shaping.times(1 / other) if isinstance(other, (int, float)) else None
        return self._after(lambda x: x / other, shaping)

    def tanh(self) -> Tensor | DeferredLogits:
        is_first = self.shaping.outer is None
        return self._after(torch.tanh, self.shaping.capped(1.0) if is_first else None)

    def contiguous(self) -> Tensor | DeferredLogits:
        return self._after(Tensor.contiguous, self.shaping)

    def view(self, *shape: Any) -> Tensor | DeferredLogits:
        is_shape = not any(isinstance(each, torch.dtype) for each in shape)
        return self._after(lambda x: x.view(*shape), self.shaping if is_shape else None)

    def reshape(self, *shape: Any) -> Tensor | DeferredLogits:
        return self._after(lambda x: x.reshape(*shape), self.shaping)

    def float(self) -> Tensor | DeferredLogits:
        return self._after(Tensor.float, self.shaping)

    def _cross_entropy(self, *args: object, **kwargs: object) -> Tensor | None:
        """The sharded loss, or None if the call has an option that it lacks."""
        call = _CROSS_ENTROPY.bind(*args, **kwargs)
        call.apply_defaults()
        given = dict(call.arguments)
        logits, labels, reduction = given.pop("input"), given.pop("target"), given.pop("reduction")
        ignored, smoothing = given.pop("ignore_index"), given.pop("label_smoothing")
        is_usual = reduction in REDUCTIONS and all(x is None for x in given.values())
        is_flat = self.blank.ndim == 2 and labels.shape == self.blank.shape[:1]
        if logits is not self or self.built is not None or not (is_usual and is_flat):
            return None
        loss = cross_entropy(
            self.call.operands, self.shaping, labels, ignored, reduction, smoothing
        )
        return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(self.blank.dtype)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        first, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(first, cls) and function is torch.tanh and not kwargs:
            return first.tanh()
        is_loss = function is F.cross_entropy
        if isinstance(first, cls) and is_loss:
            loss = first._cross_entropy(*args, **kwargs)
            if loss is not None:
                return loss
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if self.built is None and name in ("shape", "size", "ndim", "dim", "dtype"):
            return getattr(self.blank, name)
        if self.built is None and name == "device":
            return self.call.operands.hidden.device
        return getattr(self.whole(), name)


def _on_whole(name: str) -> Callable[..., object]:
    return lambda logits, *args: getattr(logits.whole(), name)(*args)


# Python looks for operators on the class, and never asks `__getattr__`.
for _name in (
    *("add", "radd", "iadd", "sub", "rsub", "isub", "imul", "itruediv", "rtruediv", "neg", "abs"),
    *("pow", "matmul", "rmatmul", "getitem", "setitem", "len", "iter"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
):
    setattr(DeferredLogits, f"__{_name}__", _on_whole(f"__{_name}__"))
