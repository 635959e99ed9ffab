"""What sharded modules and their weights need."""

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, placement_types
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.utils import _pytree

from .calls import FakeTensor

if TYPE_CHECKING:
    from torch._ops import OpOverload as Operator
else:
    Operator = Callable

# Every sharded model needs the private names above. The others are looked up when they are used,
# so that a torch which lacks one stops only the feature that needs it.

Arguments = Sequence[Any]  # An operator's, whose types only its schema knows.
Options = dict[str, Any]
Spec = DTensorSpec
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only

# DTensors and their meshes.

local_of = operator.attrgetter("_local_tensor")  # Outside autograd.
SPEC = "_spec"
spec_of = operator.attrgetter(SPEC)


def packed_shard(dim: int, pieces: int) -> Placement:
    return placement_types._StridedShard(dim, split_factor=pieces)


def new_spec(mesh: DeviceMesh, placements: Sequence[Placement], like: Tensor) -> Spec:
    strides = torch.empty(like.shape, device="meta").stride()
    return DTensorSpec(mesh, tuple(placements), TensorMeta(like.shape, strides, like.dtype))


def spec_for(x: Any, dtype: torch.dtype) -> Spec:
    spec, meta = x._spec, x._spec.tensor_meta
    if meta.dtype == dtype:
        return spec
    return DTensorSpec(spec.mesh, spec.placements, meta._replace(dtype=dtype))


def new_dtensor(cls: Any, local: Tensor, spec: Spec) -> Any:
    return DTensor.__new__(cls, local, spec, requires_grad=False)


def dispatching_itself(cls: Any) -> Any:
    """Before 2.12, torch passes over the `__torch_dispatch__` of a DTensor's subclass.

    It does follow a rule for one operator and class, so each operator gets one.
    """
    if torch.__version__ < "2.12":
        from torch._library import simple_registry

        rule = cls.__torch_dispatch__.__func__
        for name in torch._C._dispatch_get_all_op_names():
            simple_registry.singleton.find(name).torch_dispatch_rules.register(cls, rule)
    return cls


def take_over(x: DTensor, other: DTensor) -> None:
    x._local_tensor, x._spec = other._local_tensor, other._spec


def renamed(mesh: DeviceMesh, name: str) -> DeviceMesh:
    twin = copy.copy(mesh)
    twin._mesh_dim_names, twin._hash = (name,), None
    return twin


def mesh_without_groups(
    cls: type[DeviceMesh], device: str, ranks: Sequence[int], name: str
) -> DeviceMesh:
    return cls(device, list(ranks), mesh_dim_names=(name,), _init_backend=False)


def is_localised_by_ddp(x: Tensor) -> bool:
    return hasattr(x, "_st_info")


def before_spreading_full_tensors(spread: Callable[[object, Tensor], Tensor | None]) -> bool:
    """For `broadcast_from_rank0`: `spread(entry, full tensor)` gives the new entry, or None.

    Returns whether torch still has the function that this wraps.
    """
    try:
        from torch.distributed import _state_dict_utils as utils

        stock = utils._distribute_tensors
    except (ImportError, AttributeError):
        return False

    def distribute(state: Any, keys: list[str], *rest: Any, **options: Any) -> None:
        for key in keys:
            if isinstance(pair := state.get(key), tuple) and (done := spread(*pair)) is not None:
                state[key] = done
        stock(state, keys, *rest, **options)

    vars(utils)["_distribute_tensors"] = distribute
    return True


# Tensors and operators.


def wrapper_of(cls: Any, like: Tensor, device: torch.device) -> Any:
    """A tensor of class `cls` with no memory of its own."""
    place: Any = {"storage_offset": like.storage_offset(), "dtype": like.dtype, "device": device}
    return Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), **place)


def break_graph_at(func: Operator, x: Tensor) -> None:
    """If Dynamo is tracing `x`, have it leave this operator to eager mode."""
    if isinstance(x, FakeTensor):
        raise torch._subclasses.fake_tensor.UnsupportedOperatorException(func)


def assert_in_graph(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def outside_transforms() -> contextlib.AbstractContextManager[object]:
    """Meanwhile torch.func's transforms, such as `vmap`, see no operator."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    return temporarily_clear_interpreter_stack()


def version_of(x: Tensor) -> int | None:
    return None if x.is_inference() else x._version


def hooks_of(x: Tensor) -> tuple[list[Callable], list[Callable]]:
    """Those on its gradient, and those that run once that is accumulated."""
    first, second = x._backward_hooks or {}, x._post_accumulate_grad_hooks or {}
    return list(first.values()), list(second.values())


def is_composite(func: Operator) -> bool:
    return func._can_decompose()


@functools.cache
def written_arguments(func: Operator) -> list[tuple[int, str]]:
    """The place and name of each. c10d's operators write to tensors without saying so."""
    return [
        (index, argument.name)
        for index, argument in enumerate(func._schema.arguments)
        if func.namespace == "c10d" or (argument.alias_info and argument.alias_info.is_write)
    ]


# Autograd.


def current_backward() -> int | None:
    """A number for the backward that this thread is running."""
    number = torch._C._current_graph_task_id()
    return None if number == -1 else number


def after_backward(callback: Callable[[], None]) -> None:
    """Call it last in the current backward, when DDP and FSDP2 have finished the gradients.

    They queue callbacks too, but later. One that a callback queues runs after all of those.
    """
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def current_checkpoint() -> object | None:
    """Stands for the innermost activation checkpoint whose forward is running.

    A reentrant one is known only as the forward of a Function, so each call gives a new object.
    """
    if not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
        return object()
    pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(True) or (None, None)
    return pack if getattr(pack, "__module__", None) == "torch.utils.checkpoint" else None


# Modules.

parameters_of = operator.attrgetter("_parameters")


def forward_hooks_of(module: nn.Module) -> Mapping[int, Callable]:
    return module._forward_hooks


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
