"""Has a transformers model compute its own loss without building the whole logits."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._torch.calls import are_transforms_active
from ..._torch.sharding import has_hooks
from ...tp.exchange import gathered
from ...tp.lockstep import stand_before
from ...tp.logits import DeferredLogits, deferring, replaced, sharded_heads
from .. import peft
from ..accelerate import layout_of
from .plans import models_in

if TYPE_CHECKING:
    from transformers import PreTrainedModel, Trainer
    from transformers.trainer_pt_utils import LabelSmoother
    from transformers.utils import ModelOutput


def shard_loss(root: nn.Module) -> None:
    """This is `sharded_loss=True`. Call it on a sharded model, before its Lockstep is added."""
    model = _outermost(root)
    if model is None or not sharded_heads(model.get_output_embeddings()):
        raise ValueError(
            "sharded_loss=True needs a transformers model whose head is divided by words, and has "
            f"no hooks, and this {type(root).__name__} is not one. Leave the option out; in a "
            "model of your own, call ar.linear_cross_entropy"
        )
    stand_before(model, "forward", _forward_for_loss)


def _outermost(root: nn.Module) -> PreTrainedModel | None:
    return next(iter(models_in(root).values()), None)


def _forward_for_loss(
    model: PreTrainedModel, forward: Callable[..., ModelOutput], /, *args: object, **kwargs: object
) -> ModelOutput:
    if kwargs.get("labels") is None or not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return _without_logits(model, forward, None, *args, **kwargs)


def _without_logits(
    model: PreTrainedModel,
    forward: Callable[..., ModelOutput],
    loss_of: Callable[[Tensor], Tensor] | None,
    /,
    *args: object,
    **kwargs: object,
) -> ModelOutput:
    """Call `forward` with the logits deferred, and return its output without them.

    `loss_of` computes the loss from the logits, where the model is not given the labels.
    """
    can_defer = not (torch.compiler.is_compiling() or are_transforms_active())
    with deferring(sharded_heads(model.get_output_embeddings()) if can_defer else []):
        output = forward(*args, **kwargs)
        if isinstance(output, tuple):
            return tuple(None if isinstance(x, DeferredLogits) else x for x in output)
        kept = {
            name: x.whole() if isinstance(x, DeferredLogits) else x
            for name, x in output.items()
            if name != "logits"
        }
        if loss_of is not None:
            kept["loss"] = loss_of(output["logits"])
        return type(output)(**kept)


@contextlib.contextmanager
def for_trainer(trainer: Trainer, labels: Tensor, count: Tensor | int | None) -> Iterator[None]:
    """Meanwhile Trainer's own `compute_loss` gets the sharded loss, unless others may read logits.

    `count` is the number of labels that the sum of the losses is divided by, if Trainer knows it.
    """
    from transformers.trainer_pt_utils import LabelSmoother

    root, smoother = trainer.model, trainer.label_smoother
    model = _outermost(root)
    fits = model is not None and _only_transformers_sees_logits(root, model)
    if fits and smoother is not None:
        fits = type(smoother) is LabelSmoother and _is_causal(model)
    # A hook that logs may be on one rank alone.
    if not gathered(torch.tensor(float(fits)), layout_of(root).ranks).all():
        yield
        return
    assert model is not None
    with contextlib.ExitStack() as stack:
        loss_of = None
        if smoother is not None:
            # The loss must exist when the forward returns, for DDP looks for unused weights then.
            loss_of = functools.partial(_smoothed, smoother, labels, count)
            stack.enter_context(replaced(trainer, "label_smoother", _take_loss))
        forward = functools.partial(_without_logits, model, model.forward, loss_of)
        stack.enter_context(replaced(model, "forward", forward))
        yield


def _only_transformers_sees_logits(root: nn.Module, model: PreTrainedModel) -> bool:
    """A hook, a wrapper, a subclass's forward or a loss of the user's own may read or keep them."""
    if not sharded_heads(model.get_output_embeddings()):
        return False
    if root is not model and not isinstance(root, peft.models()):
        return False
    code = type(model).forward, model.loss_function
    is_stock = all(getattr(each, "__module__", "").startswith("transformers.") for each in code)
    around = {model} | set(root.modules()) - set(model.modules())
    return is_stock and not any(map(has_hooks, around))


def _is_causal(model: PreTrainedModel) -> bool:
    """Whether Trainer has its label smoother shift the labels."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    is_listed = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None) is type(model)
    return is_listed and model.config.return_dict


def _smoothed(
    smoother: LabelSmoother, labels: Tensor, count: Tensor | int | None, logits: Tensor
) -> Tensor:
    """What `smoother` computes with `shift_labels=True`."""
    following = F.pad(labels[..., 1:], (0, 1), value=smoother.ignore_index)
    loss = F.cross_entropy(
        logits.float().reshape(-1, logits.shape[-1]),
        following.flatten(),
        ignore_index=smoother.ignore_index,
        reduction="mean" if count is None else "sum",
        label_smoothing=smoother.epsilon,
    )
    return loss if count is None else loss / count


def _take_loss(output: ModelOutput, *_: object, **__: object) -> Tensor:
    return output["loss"]
