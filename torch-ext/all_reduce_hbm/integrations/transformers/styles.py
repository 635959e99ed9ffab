"""Sends the sums of transformers' own tensor parallelism through our routes.

Each class is mixed into one of its styles, which still places the weights. What a class does not
know, such as a DTensor input or another layout, it leaves to that style.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard

from ...collectives import all_reduce, copy_to_group, gather_from_group
from ...versions import require

# The methods of a style that we override. If one were renamed, ours would never be called.
_HOOKS = (
    "install_forward",
    "should_use_local_tensors",
    "transform_inputs_pre_forward",
    "transform_output_post_forward",
)
_CHANGED = (
    "this release of transformers has changed the tensor-parallel styles that "
    "accelerate_transformers extends ({}); install transformers 5.27, or shard the model with "
    "from_pretrained or parallelize"
)

_Group = DeviceMesh | ProcessGroup
_Args = tuple[Tensor, ...]
_Kwargs = dict[str, object]
_Inputs = tuple[_Args, _Kwargs]  # As a forward pre-hook returns them.


def accelerate_transformers(*, retile: bool = True) -> None:
    """Have the models that transformers shards from now on use this package's collectives.

    Call it on every rank, before `from_pretrained(..., distributed_config=...)`.

    Args:
        retile: On Trainium, False keeps the kernel to tensors with a multiple of 128 rows.
    """
    require("transformers", "accelerate_transformers")
    try:
        from transformers.distributed import tensor_parallel as stock

        registry = stock.ALL_PARALLEL_STYLES
        mixins: dict[type, type] = {
            stock.ColwiseParallel: _Column,
            stock.RowwiseParallel: _Row,
            stock.UnitColwiseParallel: _UnitColumn,
            stock.UnitRowwiseParallel: _UnitRow,
            stock.PackedColwiseParallel: _PackedColumn,
            stock.EmbeddingParallel: _Embedding,
            stock.AllReduceParallel: _Sum,
        }
    except (ImportError, AttributeError) as error:
        raise ImportError(_CHANGED.format(error)) from error
    for style, mixin in mixins.items():
        if missing := [name for name in _HOOKS if hasattr(mixin, name) > hasattr(style, name)]:
            raise ImportError(_CHANGED.format(f"{style.__name__} has no {missing[0]}"))
    for name, style in list(registry.items()):
        if type(style) in mixins or isinstance(style, _Routed):
            routed = copy.copy(style)
            if type(style) in mixins:
                routed.__class__ = _mixed(mixins[type(style)], style.__class__)
            routed.retile = retile
            registry.register(name, routed)


@functools.cache
def _mixed(mixin: type, style: type) -> type:
    return type(f"Routed{style.__name__}", (mixin, style), {})


class _Routed:
    retile: bool
    use_local_output: bool
    input_layouts: Placement
    output_layouts: Placement

    @property
    def stock(self) -> Any:
        return super()

    def ranks(self, module: nn.Module, mesh: DeviceMesh) -> _Group:
        return _tensor_parallel(mesh)

    def copied(self, x: Tensor, ranks: _Group) -> Tensor:
        learns = x.requires_grad and torch.is_grad_enabled()
        return copy_to_group(x, ranks, retile=self.retile) if learns else x


class _Linear(_Routed):
    def should_use_local_tensors(self, module: nn.Module) -> bool:
        """The stock styles do so only for inference, and leave training's sums to DTensor."""
        return isinstance(module, nn.Linear) or self.stock.should_use_local_tensors(module)


class _Column(_Linear):
    def transform_inputs_pre_forward(
        self, module: nn.Module, args: _Args, kwargs: _Kwargs, mesh: DeviceMesh
    ) -> _Inputs:
        whole = not isinstance(args[0], DTensor) and self.input_layouts.is_replicate()
        if not (whole and self.should_use_local_tensors(module)):
            return self.stock.transform_inputs_pre_forward(module, args, kwargs, mesh)
        return (self.copied(args[0], self.ranks(module, mesh)), *args[1:]), kwargs

    def transform_output_post_forward(
        self, module: nn.Linear, y: Tensor, mesh: DeviceMesh, **more: object
    ) -> Tensor:
        if not _leaves_whole(self, y):
            return self.stock.transform_output_post_forward(module, y, mesh, **more)
        ranks, features = self.ranks(module, mesh), module.out_features
        missing = -(-features // ranks.size()) - y.shape[-1]  # The last shards may be shorter.
        y = gather_from_group(F.pad(y, (0, missing)) if missing else y, ranks, retile=self.retile)
        return y if y.shape[-1] == features else y[..., :features].contiguous()


class _Row(_Linear):
    def transform_output_post_forward(
        self, module: nn.Linear, y: Tensor, mesh: DeviceMesh, **more: object
    ) -> Tensor:
        if not _leaves_whole(self, y):
            return self.stock.transform_output_post_forward(module, y, mesh, **more)
        y = all_reduce(y, self.ranks(module, mesh), retile=self.retile)
        bias = getattr(module, "bias", None)  # The stock style kept it from the forward.
        return y if bias is None else y + _local(bias).to(y.dtype)


class _UnitColumn(_Column):
    """Whole heads are divided along a mesh's first dimension, and repeated along its second."""

    def ranks(self, module: nn.Module, mesh: DeviceMesh) -> _Group:
        return _unit_mesh(module).get_group(0)

    def transform_inputs_pre_forward(
        self, module: nn.Module, args: _Args, kwargs: _Kwargs, mesh: DeviceMesh
    ) -> _Inputs:
        x = args[0].full_tensor() if isinstance(args[0], DTensor) else args[0]
        return super().transform_inputs_pre_forward(module, (x, *args[1:]), kwargs, mesh)

    def transform_output_post_forward(
        self, module: nn.Linear, y: Tensor, mesh: DeviceMesh, **more: object
    ) -> Tensor:
        if not isinstance(y, DTensor) and _unit_mesh(module).size(1) > 1:
            y = self.copied(y, _unit_mesh(module).get_group(1))
        return self.stock.transform_output_post_forward(module, y, mesh, **more)


class _UnitRow(_Row):
    ranks = _UnitColumn.ranks

    def transform_inputs_pre_forward(
        self, module: nn.Module, args: _Args, kwargs: _Kwargs, mesh: DeviceMesh
    ) -> _Inputs:
        (x, *rest), kwargs = self.stock.transform_inputs_pre_forward(module, args, kwargs, mesh)
        repeats = _unit_mesh(module).size(1)
        if not isinstance(x, DTensor) and repeats > 1 and x.requires_grad:
            x = _SharesGradient.apply(x, repeats)
        return (x, *rest), kwargs


class _SharesGradient(torch.autograd.Function):
    """Among the ranks that repeat a head, whose gradients `_UnitColumn` will sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, repeats: int) -> Tensor:
        ctx.repeats = repeats
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad / ctx.repeats, None


class _PackedColumn(_Routed):
    def transform_inputs_pre_forward(
        self, module: nn.Module, args: _Args, kwargs: _Kwargs, mesh: DeviceMesh
    ) -> _Inputs:
        if isinstance(args[0], DTensor):
            return self.stock.transform_inputs_pre_forward(module, args, kwargs, mesh)
        return (self.copied(args[0], self.ranks(module, mesh)), *args[1:]), kwargs


class _Sum(_Routed):
    def transform_output_post_forward(
        self, module: nn.Module, y: Tensor | None, mesh: DeviceMesh, **more: object
    ) -> Tensor | None:
        if y is None or isinstance(y, DTensor):
            return self.stock.transform_output_post_forward(module, y, mesh, **more)
        return all_reduce(y, self.ranks(module, mesh), retile=self.retile)


class _Embedding(_Routed):
    def install_forward(self, module: nn.Embedding, mesh: DeviceMesh, **more: object) -> nn.Module:
        plain = getattr(module.forward, "__func__", None) is nn.Embedding.forward
        self.stock.install_forward(module, mesh, **more)
        if plain and not (module.max_norm or module.scale_grad_by_freq or module.sparse):
            vars(module)["forward"] = functools.partial(self.look_up, module, module.forward, mesh)
        return module

    def look_up(
        self,
        module: nn.Embedding,
        stock: Callable[[Tensor], Tensor],
        mesh: DeviceMesh,
        input: Tensor,
    ) -> Tensor:
        by_rows = getattr(module.weight, "placements", None) == (Shard(0),)
        if not (by_rows and self.use_local_output) or isinstance(input, DTensor):
            return stock(input)
        ranks, rows = _tensor_parallel(mesh), _local(module.weight)
        start = ranks.get_local_rank() * -(-len(module.weight) // ranks.size())
        padding = -1 if module.padding_idx is None else module.padding_idx - start
        theirs = (input < start) | (input >= start + len(rows))
        own = (input - start).masked_fill(theirs, 0)
        found = F.embedding(own, rows, padding if 0 <= padding < len(rows) else None)
        return all_reduce(found.masked_fill(theirs[..., None], 0), ranks, retile=self.retile)


def _leaves_whole(style: _Routed, y: Tensor) -> bool:
    """Whether `y` is a rank's own part, which the style would make a whole, plain tensor."""
    wanted = style.use_local_output and style.output_layouts.is_replicate()
    return wanted and not isinstance(y, DTensor)


def _tensor_parallel(mesh: DeviceMesh) -> DeviceMesh:
    return mesh if mesh.ndim == 1 else mesh["tp"]


def _unit_mesh(module: nn.Module) -> DeviceMesh:
    return cast(DeviceMesh, module._unit_mesh)


def _local(x: Tensor) -> Tensor:
    return x.to_local() if isinstance(x, DTensor) else x
