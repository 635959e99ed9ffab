"""A sharded tensor in files: a rank's pickle, and its boxes in a distributed checkpoint.

A pickle holds one of torch's own DTensors, so it opens without this package. Its `shard_cuts`
says whose part it is: `Layout.stored` of each cut.
"""

from typing import TYPE_CHECKING, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from .._torch.sharding import local_of, new_dtensor, new_spec
from .layout import Layout
from .mesh import storable

if TYPE_CHECKING:
    from torch.distributed.checkpoint import ChunkStorageMetadata, WriteItem


class Cut(Protocol):
    """What this file needs of a sharded tensor."""

    shape: torch.Size
    requires_grad: bool

    @property
    def cuts(self) -> list[Layout]: ...
    @property
    def placements(self) -> tuple[Placement, ...]: ...
    @property
    def device_mesh(self) -> DeviceMesh: ...


def stored(x: Cut) -> DTensor:
    spec = new_spec(
        storable(x.device_mesh), x.placements, local_of(x).new_empty(()).expand(x.shape)
    )
    twin = new_dtensor(DTensor, local_of(x), spec).requires_grad_(x.requires_grad)
    if isinstance(x, nn.Parameter):
        twin = nn.Parameter(twin, x.requires_grad)
    twin.shard_cuts = [cut.stored for cut in x.cuts]
    return twin


def cuts_in(x: DTensor) -> list[Layout] | None:
    """The cuts of a tensor that came from a rank's pickle."""
    found = getattr(x, "shard_cuts", None)
    return None if found is None else [Layout(*cut) for cut in found]


def are_alike(theirs: list[Layout], ours: list[Layout]) -> bool:
    """The same part, if perhaps in another group."""
    return [cut.stored[1:] for cut in theirs] == [cut.stored[1:] for cut in ours]


def is_own(x: DTensor, like: Cut) -> bool:
    """Whether the local tensor of one of torch's DTensors is the part that `like` holds."""
    if x.shape != like.shape:
        return False
    if (cuts := cuts_in(x)) is None:
        return (
            x.placements == like.placements
            and x.device_mesh == like.device_mesh
            and (len(like.cuts) < 2 or all(cut.packed == 1 for cut in like.cuts))
        )
    if are_alike(cuts, like.cuts):
        return True
    if cuts:
        refuse("this tensor", cuts, like.cuts)
    return False


def check_own(x: DTensor) -> None:
    if (cuts := cuts_in(x)) and cuts[0].members[cuts[0].rank] != dist.get_rank():
        refuse("this tensor", cuts, [])


def refuse(name: str, theirs: list[Layout], ours: list[Layout]) -> None:
    had, needed = (" within ".join(cut.describe() for cut in x[::-1]) for x in (theirs, ours))
    raise RuntimeError(
        f"{name} is the shard of {had}, but rank {dist.get_rank()} needs "
        f"{'that of ' + needed if needed else 'another'}. Give each rank its own file, or save "
        "with torch.distributed.checkpoint, which any number of ranks can load."
    )


def boxes(x: Cut) -> dict[torch.Size, Tensor]:
    """Each box of the whole tensor that this rank holds, by its offsets."""
    found = [([0] * len(x.shape), local_of(x))] if local_of(x).numel() else []
    for cut in reversed(x.cuts):
        inner, found, dim = found, [], cut.dim
        for corner, box in inner:
            runs = list(cut.runs(corner[dim], box.shape[dim]))
            parts = box.split([length for _, length in runs], dim)
            for (start, _), part in zip(runs, parts, strict=True):
                found.append(([*corner[:dim], start, *corner[dim + 1 :]], part))
    return {torch.Size(corner): box for corner, box in found}


def chunks(x: Cut) -> list["ChunkStorageMetadata"]:
    from torch.distributed.checkpoint import ChunkStorageMetadata

    return [ChunkStorageMetadata(offsets, box.shape) for offsets, box in boxes(x).items()]


def whole_chunk(x: Tensor) -> "ChunkStorageMetadata":
    from torch.distributed.checkpoint import ChunkStorageMetadata

    return ChunkStorageMetadata(torch.Size([0] * x.ndim), x.shape)


def write_items(x: Cut, key: str) -> list["WriteItem"]:
    return [write_item(key, local_of(x), chunk, x.shape) for chunk in chunks(x)]


def write_item(
    key: str, like: Tensor, chunk: "ChunkStorageMetadata", shape: torch.Size
) -> "WriteItem":
    from torch.distributed.checkpoint import metadata, planner

    properties = metadata.TensorProperties.create_from_tensor(like)
    return planner.WriteItem(
        metadata.MetadataIndex(key, chunk.offsets),
        planner.WriteItemType.SHARD,
        tensor_data=planner.TensorWriteData(chunk, properties, shape),
    )
