"""A sharded weight as users meet it: a DTensor of the whole shape, and its views.

Operators go by rules.py. This file has the methods that do not pass through torch's dispatcher.
"""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from .._torch import sharding
from .._torch.calls import are_transforms_active
from .._torch.compiler import no_entry_point
from .._torch.sharding import Arguments, Operator, Options, local_of, spec_of
from . import files, vectors
from .layout import Layout
from .local import differentiable_local, gradient_label
from .rules import rule_for
from .shards import Selection, Shards, Window, whole

if TYPE_CHECKING:
    from torch.distributed.checkpoint import ChunkStorageMetadata, WriteItem
    from torch.distributed.checkpoint.metadata import MetadataIndex

__all__ = ["ShardedTensor", "View", "adopt", "next_number", "sharing_locals", "whole"]

_DATA: Any = Tensor.data
_GRAD: Any = Tensor.grad
_numbers: collections.Counter[tuple[int, ...]] = collections.Counter()


def next_number(members: Sequence[int]) -> int:
    """Counts what a group has sharded. Its ranks make the same calls, so they count alike."""
    _numbers[tuple(members)] += 1
    return _numbers[tuple(members)]


class _Whole:
    """What both classes share."""

    @classmethod
    @no_entry_point
    def __torch_dispatch__(
        cls, func: Operator, types: object, args: Arguments = (), kwargs: Options | None = None
    ) -> object:
        return rule_for(func)(func, args, kwargs or {})

    def tolist(self: Any) -> Any:
        return whole(self).tolist()

    def numpy(self: Any, *, force: bool = False) -> Any:
        array = whole(self).clone().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False  # A write could not reach the weight.
        return array

    def storage(self) -> NoReturn:
        raise RuntimeError(
            "this tensor is sharded, so no one rank holds its memory. To save it, call "
            "ar.full_state_dict(model) or x.full_tensor() on every rank and write the result, or "
            "use save_pretrained or torch.distributed.checkpoint"
        )

    def __dlpack__(self, **_: object) -> NoReturn:
        self.storage()


@sharding.dispatching_itself
class ShardedTensor(_Whole, Shards):  # type: ignore[misc]
    layout_in_use: Layout  # On a module's parameter, whose placement may say less.
    shared_local: Tensor | None = None  # See `sharing_locals`.

    @classmethod
    def of(cls, x: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> "ShardedTensor":
        """A copy of this rank's part of `x`."""
        empty = sharding.new_dtensor(cls, x.detach(), sharding.new_spec(mesh, placements, x))
        empty.label = f"weight number {next_number(mesh.mesh.flatten().tolist())} of its group"
        return empty.holding(_copied(empty.part_of(x.detach())))

    def viewed(self, blank: Tensor, select: Selection) -> "View":
        view = sharding.wrapper_of(View, blank, self.device)
        view.source, view.selection = self, select
        return view

    # DTensor's own methods, by our collectives and on any device.

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        if grad_placements is not None:
            return super().to_local(grad_placements=grad_placements)
        if not (self.requires_grad and torch.is_grad_enabled()):
            return local_of(self)
        if self.shared_local is None or are_transforms_active():
            return differentiable_local(self)
        return self.shared_local

    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        if grad_placements is not None:
            return super().full_tensor(grad_placements=grad_placements)
        return self.joined(self.to_local(), "a gather")

    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        **options: Any,
    ) -> DTensor:
        replicates = placements and all(each.is_replicate() for each in placements)
        if replicates and device_mesh in (None, self.device_mesh):
            return DTensor.from_local(self.full_tensor(), self.device_mesh, placements)
        return super().redistribute(device_mesh, placements, **options)

    @staticmethod
    def __tensor_unflatten__(*parts: Any) -> Any:
        return adopt(DTensor.__tensor_unflatten__(*parts))

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        """DTensor's would change the dtype that it reports, and keep the old numbers."""
        if value.shape != self.shape:
            raise ValueError(
                f"a sharded tensor of shape {list(self.shape)} cannot take data of shape "
                f"{list(value.shape)}; give it the whole tensor, or resize before sharding"
            )
        part = self.part_of(self.agreed(value.detach()))
        new = self.holding(part if isinstance(value, ShardedTensor) else _copied(part))
        _DATA.__set__(self, new)
        sharding.take_over(self, new)
        vectors.note_copy(local_of(self), value)

    @property
    def grad(self) -> Tensor | None:
        return _GRAD.__get__(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if type(value) is DTensor and spec_of(value) == spec_of(self):  # FSDP2 sets these.
            adopt(value).label = gradient_label(self)
        _GRAD.__set__(self, value)

    @grad.deleter
    def grad(self) -> None:
        _GRAD.__delete__(self)

    def share_memory_(self) -> Tensor:
        local_of(self).share_memory_()
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self.holding(local_of(self).clone()).requires_grad_(self.requires_grad)
        vars(twin).update(vars(self))
        return memo.setdefault(id(self), twin)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return files.stored(self).__reduce_ex__(protocol)

    # What torch.distributed.checkpoint asks. DTensor's answers take a packed shard for one box.

    def __create_chunk_list__(self) -> list["ChunkStorageMetadata"]:
        return files.chunks(self)

    def __create_write_items__(self, key: str, _: object) -> list["WriteItem"]:
        return files.write_items(self, key)

    def __get_tensor_shard__(self, index: "MetadataIndex") -> Tensor:
        return files.boxes(self)[torch.Size(index.offset or ())]


class View(_Whole, Window):  # type: ignore[misc]
    """A view of a sharded tensor, such as `weight[3]` or `weight.T`."""

    __torch_function__ = DTensor.__torch_function__

    def full_tensor(self) -> Tensor:
        return self.clone()

    def data_ptr(self) -> int:
        return self._readable().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._readable().untyped_storage()

    def new_empty(self, *size: Any, **options: Any) -> Tensor:
        """One of the view's own shape gets its values. From torch 2.16, `async_save` stages a
        tensor that has no memory by this call alone.
        """
        made = super().new_empty(*size, **options)
        return made.copy_(whole(self, "new_empty")) if made.shape == self.shape else made

    def _readable(self) -> Tensor:
        """For code that copies memory, of which a view has none. It is kept, so that it lasts."""
        self.kept = whole(self)
        return self.kept

    # torch.distributed.checkpoint plans on all ranks, but then has one rank read the values alone.

    def __create_write_items__(self, key: str, _: object) -> list["WriteItem"]:
        self.to_save = whole(self)
        return [files.write_item(key, self.to_save, files.whole_chunk(self), self.shape)]

    def __create_chunk_list__(self) -> list["ChunkStorageMetadata"]:
        vars(self).pop("to_save", None)
        return [files.whole_chunk(self)]

    def __get_tensor_shard__(self, index: "MetadataIndex") -> Tensor:
        return vars(self).pop("to_save", self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"View({whole(self)!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self.detach().clone())

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.detach().clone().__reduce_ex__(protocol)


def adopt(x: DTensor) -> ShardedTensor:
    """Make a DTensor that a library rebuilt from one of ours into ours again, in place."""
    x.__class__ = ShardedTensor
    return cast(ShardedTensor, x)


@contextlib.contextmanager
def sharing_locals(parameters: Iterable[Tensor]) -> Iterator[None]:
    """For those that occur twice. Autograd adds gradients in place only if they are plain."""
    counts = collections.Counter(x for x in parameters if type(x) is ShardedTensor)
    tied = [x for x, count in counts.items() if count > 1 and x.requires_grad]
    for x in tied:
        x.shared_local = x.to_local()
    try:
        yield
    finally:
        for x in tied:
            x.shared_local = None


def _copied(view: Tensor) -> Tensor:
    """So that the whole can be freed."""
    return view.clone(memory_format=torch.contiguous_format)
