"""An Accelerator that takes each tensor-parallel group for one process.

accelerate's own support is refused on CPUs, and where it is not, it still counts each rank in
metrics, schedules and checkpoints. It has no hook for a model, so four methods are patched:

- `Accelerator.prepare` and `prepare_model` make an accelerator that meets a sharded model an
  instance of the subclass below.
- `Accelerator.get_state_dict` gathers the weights of a sharded model, prepared or not.
- `ParallelismConfig._validate_accelerator` accepts `tp_size` on CPUs. It runs before any model is
  known, so it is the one patch that a program without a sharded model can notice.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..tp.layout import Layout
from ..tp.modules import Sharded
from ..tp.state import all_ranks_call, gather_state, is_sharded, whole_state_dicts, with_ties
from ..versions import require
from .imports import wrap

if TYPE_CHECKING:
    from accelerate import Accelerator, ParallelismConfig
else:
    Accelerator = object

_T = TypeVar("_T")


def join(module: ModuleType) -> None:
    """This runs while accelerate is imported, so it must not fail on any version."""
    wrap(module.Accelerator, "prepare", _adopting)
    wrap(module.Accelerator, "prepare_model", _adopting)
    wrap(module.Accelerator, "get_state_dict", _get_state_dict)
    config = getattr(module, "ParallelismConfig", None)
    if hasattr(config, "_validate_accelerator"):  # Without the patch, accelerate itself raises.
        wrap(config, "_validate_accelerator", _validate)


def require_names(library: str, owner: object, names: Iterable[str]) -> None:
    """Raise if a release has renamed something that we override, which would then never run."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise ImportError(
            f"training a sharded model relies on {getattr(owner, '__name__', owner)}.{missing[0]}, "
            f"which this release of {library} does not have; install an earlier {library}, or a "
            "later all_reduce_hbm"
        )


def methods_of(cls: type) -> list[str]:
    """The methods and properties that the class itself defines."""
    found = [name for name, x in vars(cls).items() if callable(x) or isinstance(x, property)]
    return [name for name in found if not name.startswith("__")]


def _adopting(
    accelerator: Accelerator, method: functools.partial[_T], /, *args: object, **kwargs: object
) -> _T:
    before = type(accelerator)
    for each in (*args, *kwargs.values()):
        adopt(accelerator, each)
    if type(accelerator) is not before:
        method = getattr(accelerator, method.func.__name__)
    return method(*args, **kwargs)


def _get_state_dict(
    _: Accelerator, get: Callable[..., _T], model: nn.Module, *args: object, **kwargs: object
) -> _T:
    state: Any = get(model, *args, **kwargs)
    if not is_sharded(model):
        return state
    with all_ranks_call("Accelerator's save_model, save_state or get_state_dict"):
        return gather_state(with_ties(model, state))


def _validate(
    config: ParallelismConfig, validate: Callable[[Accelerator], None], accelerator: Accelerator
) -> None:
    """Lets `ParallelismConfig(tp_size=N)` through on CPUs, as it is on other devices."""
    only_tensors = config.tp_size == config.total_size == accelerator.num_processes
    if not (only_tensors and accelerator.device.type == "cpu"):
        validate(accelerator)


def unwrapped(optimiser: Optimizer) -> Optimizer:
    from accelerate.optimizer import AcceleratedOptimizer

    while isinstance(optimiser, AcceleratedOptimizer):
        optimiser = optimiser.optimizer
    return optimiser


def layout_of(model: nn.Module) -> Layout:
    """The layout of any one layer, which names the group that the model is sharded over."""
    return next(each.layout for each in model.modules() if isinstance(each, Sharded))


def adopt(accelerator: Accelerator, model: object) -> None:
    """If `model` is sharded, have the accelerator count groups from now on. All ranks call."""
    if isinstance(accelerator, _GroupsAsProcesses) or not isinstance(model, nn.Module):
        return
    if not is_sharded(model):
        return
    require("accelerate", "An Accelerator with a sharded model")
    require_names("accelerate", type(accelerator), methods_of(_GroupsAsProcesses))
    members = layout_of(model).members
    if len(members) == 1:
        return
    if accelerator.device.type == "cpu" and accelerator.state.num_processes == 1:
        _show_the_ranks(accelerator)
    _check(accelerator)
    seen = [members] * dist.get_world_size()
    dist.all_gather_object(seen, members)
    groups = vars(accelerator)["groups"] = sorted(set(seen))
    if len(groups) > 1:
        replicas = [list(ranks) for ranks in zip(*groups, strict=True)]
        vars(accelerator)["replicas"] = dist.new_subgroups_by_enumeration(replicas)[0]
    accelerator.__class__ = _combined(accelerator.__class__)


def group_index(accelerator: Accelerator) -> int:
    """Which of the data-parallel processes this rank's group stands for."""
    rank = accelerator.state.process_index
    if not isinstance(accelerator, _GroupsAsProcesses):
        return rank
    return next(index for index, group in enumerate(accelerator.groups) if rank in group)


def is_first_of_group(accelerator: Accelerator) -> bool:
    """Where each process contributes something once, a group's first rank does it."""
    if not isinstance(accelerator, _GroupsAsProcesses):
        return True
    return accelerator.groups[group_index(accelerator)][0] == accelerator.state.process_index


@contextlib.contextmanager
def indexing_groups(accelerator: Accelerator) -> Iterator[None]:
    """Meanwhile `process_index` is the group's index, for code that divides data by it.

    At other times it is the rank, because scripts use it to choose the one that writes a file.
    """
    before = getattr(accelerator, "indexes_groups", False)
    vars(accelerator)["indexes_groups"] = True
    try:
        yield
    finally:
        vars(accelerator)["indexes_groups"] = before


def _show_the_ranks(accelerator: Accelerator) -> None:
    """Without `cpu=True` each rank takes itself for the only one, and all would write the files."""
    from accelerate import DistributedType, PartialState

    states: list[Any] = [PartialState(), accelerator.state]
    for state in states:
        state.backend, state.distributed_type = "gloo", DistributedType.MULTI_CPU
        state.num_processes, state.process_index = dist.get_world_size(), dist.get_rank()
        state.local_process_index = dist.get_node_local_rank(dist.get_rank())


def _check(accelerator: Accelerator) -> None:
    state = accelerator.state
    if getattr(state, "fsdp_plugin", None) or getattr(state, "deepspeed_plugins", None):
        problem = "is set up for FSDP or DeepSpeed; turn that off"
    elif state.num_processes != dist.get_world_size():
        problem = "does not see the other ranks; use torchrun, and for CPUs cpu= or use_cpu=True"
    elif accelerator._dataloaders or accelerator._schedulers:
        problem = "has already prepared a data loader or schedule; prepare the model first"
    else:
        return
    raise ValueError(f"the model is sharded, but this Accelerator {problem}")


@functools.cache
def _combined(base: type) -> type:
    return type(base.__name__, (_GroupsAsProcesses, base), {})


class _GroupsAsProcesses(Accelerator):
    """Its groups are data parallel with each other. Only the first rank is the main process."""

    groups: list[tuple[int, ...]]
    replicas: dist.ProcessGroup | None = None  # The ranks that hold the same shards as this one.
    indexes_groups = False
    parallelism_config = None

    @property
    def num_processes(self) -> int:
        return len(self.groups)

    @property
    def process_index(self) -> int:
        return group_index(self) if self.indexes_groups else super().process_index

    def _prepare_device_mesh(self) -> None:
        return None

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        if device_placement is None:  # accelerate would leave a model with DTensors where it is.
            device_placement = self.device_placement
        model = super().prepare_model(model, device_placement, evaluation_mode=True)
        learns = any(parameter.requires_grad for parameter in model.parameters())
        if (
            self.replicas
            and learns
            and not (evaluation_mode or isinstance(model, DistributedDataParallel))
        ):
            options = self.ddp_handler.to_kwargs() if self.ddp_handler else {}
            model = DistributedDataParallel(model, process_group=self.replicas, **options)
        return model

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        self.dataloader_config.dispatch_batches = False  # It would deal batches to all ranks.
        if len(self.groups) == 1:
            self.rng_types = ["torch", "generator"]  # A shuffle then needs no equal seeds.
        with indexing_groups(self):
            return super().prepare_data_loader(*args, **kwargs)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """accelerate's schedule would step once for each rank. This steps once for each group."""
        prepared = super().prepare_scheduler(scheduler)
        if prepared.step_with_optimizer and not prepared.split_batches:
            prepared.split_batches, step = True, prepared.step
            prepared.step = functools.partial(_repeated, step, self)
        return prepared

    def gather(self, tensor: _T) -> _T:
        """Each group contributes the tensor of its first rank."""

        def once(x: Tensor) -> Tensor:
            rows = x.unflatten(0, (self.state.num_processes, -1))
            return rows[[group[0] for group in self.groups]].flatten(0, 1)

        return _on_tensors(once, super().gather(tensor))

    def gather_for_metrics(self, input_data: object, use_gather_object: bool = False) -> object:
        try:
            _on_tensors(lambda x: x, input_data)
        except TypeError:
            use_gather_object = True
        if not use_gather_object:
            return super().gather_for_metrics(input_data)
        return super().gather_for_metrics(input_data if is_first_of_group(self) else [], True)

    def reduce(self, tensor: _T, reduction: str = "sum", scale: float = 1.0) -> _T:
        if reduction == "sum" and not is_first_of_group(self):
            tensor = _on_tensors(lambda x: x.new_zeros(x.shape), tensor)
        return super().reduce(tensor, reduction, scale)

    def save_state(self, *args: Any, **kwargs: Any) -> object:
        with whole_state_dicts(map(unwrapped, self._optimizers)):
            return super().save_state(*args, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> object:
        with whole_state_dicts(self._models):  # safetensors looks for ties in their memory.
            return super().load_state(*args, **kwargs)


def _on_tensors(function: Callable[[Tensor], Tensor], data: _T) -> _T:
    from accelerate.utils import recursively_apply

    return recursively_apply(function, data, error_on_other_type=True)


def _repeated(
    step: Callable[..., None], accelerator: Accelerator, *args: object, **kwargs: object
) -> None:
    for _ in range(accelerator.num_processes if accelerator.sync_gradients else 1):
        step(*args, **kwargs)
