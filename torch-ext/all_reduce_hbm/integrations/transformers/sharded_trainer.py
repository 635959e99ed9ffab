"""The Trainer of a sharded model, which takes each tensor-parallel group for one process.

Trainer's own support for tensor parallelism is refused on CPUs by accelerate, saves the first
rank's part of the optimiser, and evaluates each sample once for each rank.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from types import SimpleNamespace

import torch
import transformers.trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from ...tp.state import full_state_dict, whole_state_dicts
from ...tp.tensor import ShardedTensor
from .. import accelerate, peft
from . import loss
from .plans import models


def adopt(trainer: Trainer, model: nn.Module) -> None:
    """Put `ShardedTrainer` between the trainer's class and Trainer."""
    if not isinstance(trainer, ShardedTrainer):
        accelerate.require_names("transformers", Trainer, accelerate.methods_of(ShardedTrainer))
        _keep_parameter_groups()
        trainer.__class__ = _combined(trainer.__class__)
    if hasattr(trainer, "accelerator"):  # The model comes from `model_init`.
        _count_groups(trainer, model)


@functools.cache
def _combined(base: type) -> type:
    bases = (ShardedTrainer,) if base is Trainer else (base, ShardedTrainer)
    return type(base.__name__, bases, {})


@functools.cache
def _keep_parameter_groups() -> None:
    """Trainer splits the optimiser's groups where DTensors mix with plain tensors.

    Ours need no split, and with one their checkpoints would not open in one process. Trainer asks
    a function and not a method, so that function is patched to pass over our tensors.
    """
    accelerate.require_names("transformers", transformers.trainer, ["has_mixed_dtensor"])
    stock = transformers.trainer.has_mixed_dtensor

    def has_mixed_dtensor(tensors: Iterable[Tensor]) -> bool:
        return stock(x for x in tensors if not isinstance(x, ShardedTensor))

    transformers.trainer.has_mixed_dtensor = has_mixed_dtensor


def _count_groups(trainer: Trainer, model: nn.Module) -> None:
    accelerate.adopt(trainer.accelerator, model)
    trainer.gather_function = functools.partial(  # It was bound to the accelerator's former class.
        trainer.accelerator.gather_for_metrics,
        use_gather_object=trainer.args.eval_use_gather_object,
    )


@contextlib.contextmanager
def _seeing_groups(trainer: Trainer, args: TrainingArguments) -> Iterator[None]:
    """Meanwhile `args.world_size` counts groups, and `args.process_index` is this group's."""
    state, accelerator = args.distributed_state, trainer.accelerator
    args.distributed_state = SimpleNamespace(**vars(state))
    args.distributed_state.num_processes = accelerator.num_processes
    args.distributed_state.process_index = accelerate.group_index(accelerator)
    try:
        yield
    finally:
        args.distributed_state = state


class ShardedTrainer(Trainer):
    """Every method here overrides one of Trainer's, which `adopt` checks."""

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        _count_groups(self, self.model)

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        with _seeing_groups(self, args):
            return super().get_total_train_batch_size(args)

    def _get_dataloader(self, *args: object, **kwargs: object) -> DataLoader[object]:
        """The ranks of a group need the same sampler, and the same seeds in their workers."""
        with _seeing_groups(self, self.args):
            return super()._get_dataloader(*args, **kwargs)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Tensor],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Tensor:
        """Where nobody can see the logits, the loss is computed without them."""
        only_loss = not (return_outputs or self.compute_loss_func or self.args.torch_compile)
        with contextlib.ExitStack() as stack:
            if only_loss and "labels" in inputs and torch.is_grad_enabled():
                stack.enter_context(loss.for_trainer(self, inputs["labels"], num_items_in_batch))
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def store_flos(self) -> None:
        """Trainer sums over the ranks, and each has counted its whole group's operations."""
        if not accelerate.is_first_of_group(self.accelerator):
            self.current_flos *= 0
        super().store_flos()

    def _save(
        self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None
    ) -> None:
        """Only the first rank would ask for the weights, but all must send theirs."""
        if not issubclass(type(self.model), models() + peft.models()):
            state_dict = full_state_dict(self.model) if state_dict is None else state_dict
        elif not self.args.should_save:
            folder = output_dir or self.args.output_dir
            self.model.save_pretrained(folder, state_dict=state_dict, is_main_process=False)
        super()._save(output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        optimiser = accelerate.unwrapped(self.optimizer)
        with whole_state_dicts([optimiser], keep=self.args.should_save):
            if not self.args.should_save:
                optimiser.state_dict()
            super()._save_optimizer_and_scheduler(output_dir)
