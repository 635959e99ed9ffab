"""Process groups and meshes."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

functional_collectives = torch.ops._c10d_functional
live_groups = c10d._pg_map
ranks_by_group = c10d._pg_group_ranks
MESH_GROUP_NAMES = "_dim_group_names"
store_of = c10d._get_process_group_store


def devices_of(group: ProcessGroup) -> list[str]:
    return [device.type for device in group._device_types]


def backend_of(group: ProcessGroup, device: str) -> Any:
    return group._get_backend(torch.device(device))


def timeout_of(backend: Any) -> float:
    """In seconds, or 0 if the backend does not say."""
    return getattr(getattr(backend, "options", None), "_timeout", timedelta()).total_seconds()


def around_gloo(gloo: Any, store: dist.Store) -> ProcessGroup:
    """A process group that torch's registry does not know, with `gloo` as its CPU backend."""
    group = ProcessGroup(store, gloo.rank(), gloo.size())
    group._set_default_backend(ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), ProcessGroup.BackendType.GLOO, gloo)
    return group


def name_of(group: ProcessGroup) -> str:
    return c10d._pg_names[group]


def root_of(mesh: Any) -> Any:
    return mesh._get_root_mesh()


# ProcessGroup's methods for whole tensors, which 2.13 renamed.
ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL = (
    ("all_gather_single", "reduce_scatter_single", "all_to_all_single")
    if hasattr(ProcessGroup, "all_gather_single")
    else ("_allgather_base", "_reduce_scatter_base", "alltoall_base")
)
