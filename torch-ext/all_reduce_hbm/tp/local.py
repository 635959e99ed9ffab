"""A sharded tensor's local part inside autograd: its gradient comes back sharded alike."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_compiling

from .._torch.calls import are_transforms_active
from .._torch.sharding import Spec, local_of, new_dtensor, spec_of
from .shards import Shards


def differentiable_local(x: Shards) -> Tensor:
    function = _LocalUnderTransforms if are_transforms_active() else _Local
    label = Shards.label if is_compiling() else gradient_label(x)  # It would be a graph's guard.
    return function.apply(x, type(x), spec_of(x), label)


def gradient_label(x: Shards) -> str:
    return f"the gradient of {x.label}"


class _Local(Function):
    @staticmethod
    def forward(ctx: Any, x: Shards, kind: type, spec: Spec, label: str) -> Tensor:
        ctx.kind, ctx.spec, ctx.label = kind, spec, label
        return local_of(x).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        if grad.requires_grad and torch.is_grad_enabled():
            return _Sharded.apply(grad, ctx.kind, ctx.spec), None, None, None
        sharded = new_dtensor(ctx.kind, grad.detach().contiguous(), ctx.spec)
        if not is_compiling():
            sharded.label = ctx.label
        return sharded, None, None, None


class _LocalUnderTransforms(_Local):
    """torch.func needs this form, which is slower to call."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Shards, *_: object) -> Tensor:  # type: ignore[override]
        return local_of(x).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[object, ...], output: Tensor) -> None:
        _, ctx.kind, ctx.spec, ctx.label = inputs


class _Sharded(Function):
    """The way back, for a gradient that is itself differentiated."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, kind: type, spec: Spec) -> Tensor:
        ctx.like = new_dtensor(kind, local.detach().contiguous(), spec)
        return ctx.like.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.like.part_of(grad), None, None
