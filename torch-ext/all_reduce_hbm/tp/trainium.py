"""Refuses the two uses of dropout for which torch-neuronx computes wrong gradients.

Outside a compiled graph, the backward of its fused attention ignores the dropout mask. And an
activation checkpoint does not restore the chip's generator, so it recomputes with another mask,
unless the checkpointed code seeds the chip itself, as a split block with dropout does.
"""

import inspect
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from .._torch.compiler import opaque
from .._torch.sharding import Arguments, Options, current_checkpoint
from . import rng

DEVICE = "neuron"
_DROPOUTS = (
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d),
    *(F.alpha_dropout, F.feature_alpha_dropout),
)
_SDPA_RATE = 4  # The index of `dropout_p`.


class DropoutWatch(TorchFunctionMode):
    """Sees each of torch's calls during a forward that will have a backward."""

    saw_dropout = False

    @opaque
    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Arguments = (),
        kwargs: Options | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            if args[_SDPA_RATE] if len(args) > _SDPA_RATE else kwargs.get("dropout_p"):
                self._check(is_fused=True)
        elif func is F.multi_head_attention_forward:
            given = inspect.signature(func).bind(*args, **kwargs).arguments
            if given["dropout_p"] and given["training"]:
                self._check(is_fused=not given["need_weights"])
        elif func in _DROPOUTS and kwargs["p"] and kwargs["training"]:
            self._check(is_fused=False)
        return func(*args, **kwargs)

    def _check(self, is_fused: bool) -> None:
        self.saw_dropout = True
        checkpoint = current_checkpoint()
        if is_fused and (torch.is_grad_enabled() or checkpoint):
            raise RuntimeError(
                "on Trainium, scaled_dot_product_attention with dropout gives wrong gradients "
                "(torch-neuronx issue 1031). Set the attention's dropout to 0, or load the model "
                'with attn_implementation="eager"'
            )
        if checkpoint and checkpoint is not rng.checkpoint_of_last_seed():
            raise RuntimeError(
                "on Trainium, activation checkpointing would recompute this dropout with another "
                "mask, which gives wrong gradients. Set the model's dropout to 0, or turn "
                "checkpointing off. With use_reentrant=False, dropout in and after a split block "
                "that has dropout is safe"
            )
