"""From `ranks` and a layout to a DTensor's mesh and placements, and back."""

from typing import cast

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from .._torch.groups import MESH_GROUP_NAMES
from .._torch.sharding import mesh_without_groups, renamed
from ..core.group import Ranks, members_of, process_group_of
from .exchange import device_of
from .layout import Layout, chunk_spans

# Not "tp": under that name, libraries take a layer's forward to be DTensor's own.
NAME = "tensor_parallel"


class _ListMesh(DeviceMesh):
    """For a list of ranks with no process group, which our collectives do without."""

    def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
        return self.mesh.tolist().index(dist.get_rank())


def mesh_of(ranks: Ranks) -> DeviceMesh:
    """A 1-D mesh of the group. Nothing is sent, so only its members need call."""
    members = members_of(ranks)
    if isinstance(ranks, DeviceMesh):
        return renamed(ranks, NAME)  # FSDP2 joins it with the other dimension of its root.
    if members.name and (group := process_group_of(members)):
        return DeviceMesh.from_group(group, device_of(ranks), mesh_dim_names=(NAME,))
    return mesh_without_groups(_ListMesh, device_of(ranks), members.ranks, NAME)


def storable(mesh: DeviceMesh) -> DeviceMesh:
    """The mesh as one of torch's own class, so that a file which holds it opens without us."""
    if not isinstance(mesh, _ListMesh):
        return mesh
    return mesh_without_groups(DeviceMesh, mesh.device_type, mesh.mesh.tolist(), NAME)


def ranks_along(mesh: DeviceMesh, dim: int) -> Ranks:
    return mesh.get_group(dim) if hasattr(mesh, MESH_GROUP_NAMES) else mesh.mesh.tolist()


def cuts_of(x: DTensor) -> list[Layout]:
    """The layouts that lead from the whole tensor to this rank's part, in order.

    Ours is the mesh's last dimension. FSDP2 puts its own before it, and cuts our shard again.
    """
    cuts, shape, mesh = [], list(x.shape), x.device_mesh
    for dim, placement in reversed(list(enumerate(x.placements))):
        if not placement.is_replicate():
            packed = getattr(placement, "split_factor", 1) if dim == mesh.ndim - 1 else 1
            cut = cast(Shard, placement).dim
            spans = chunk_spans(shape[cut] // packed, mesh.size(dim))
            cuts.append(Layout.over(ranks_along(mesh, dim), spans, cut, packed))
            shape[cut] = cuts[-1].own_length
    return cuts
