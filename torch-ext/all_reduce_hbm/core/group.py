"""What the `ranks` argument means."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.compiler import is_dynamo_compiling
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from .._torch.compiler import constant_when_compiled
from .._torch.groups import (
    MESH_GROUP_NAMES,
    devices_of,
    live_groups,
    name_of,
    ranks_by_group,
    root_of,
)
from ..errors import name_ranks
from ..routes.base import Partition

Ranks = Sequence[int] | Sequence[Sequence[int]] | ProcessGroup | DeviceMesh | None


class Members(NamedTuple):
    """A group as plain values, which a compiled graph can hold."""

    ranks: tuple[int, ...]  # Global ranks, in the group's order.
    rank: int  # The caller's index in `ranks`.
    name: str  # The process group's name; empty for a plain list.
    partition: Partition = ()  # This group and its siblings, where they are known.

    @property
    def size(self) -> int:
        """Dynamo 2.10 cannot combine this property with a tensor; there, use `len(ranks)`."""
        return len(self.ranks)

    @property
    def own(self) -> int:
        """The caller's global rank."""
        return self.ranks[self.rank]

    @property
    def peers(self) -> tuple[int, ...]:
        """The other members' global ranks."""
        return self.ranks[: self.rank] + self.ranks[self.rank + 1 :]


def members_of(ranks: Ranks) -> Members:
    """Check `ranks` and find the caller in it. Nothing is sent."""
    if is_dynamo_compiling():
        return Members(*_as_constants(constant(ranks)))
    if not dist.is_initialized():
        raise RuntimeError(
            "there is no process group; call init_process_group() before the first collective"
        )
    if ranks is None:
        return _of_process_group(world())
    if isinstance(ranks, ProcessGroup):
        return _of_process_group(ranks)
    if isinstance(ranks, DeviceMesh):
        return _of_mesh(ranks)
    if isinstance(ranks, int) and ranks == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"rank {dist.get_rank()} is not in this process group; only members call")
    if not isinstance(ranks, (list, tuple, range)):
        raise TypeError(
            "ranks must be None, a list of global ranks, a list of such lists, a ProcessGroup or "
            f"a 1-D DeviceMesh, not {type(ranks).__name__}"
        )
    nested = len(ranks) > 0 and all(isinstance(item, (list, tuple, range)) for item in ranks)
    return _of_lists(ranks if nested else [ranks])


def constant(value: Any) -> Any:
    """Dynamic shapes make symbols of integers. A rank must be a constant, with a guard on it."""
    if isinstance(value, (list, tuple, range)):
        return tuple([constant(item) for item in value])
    whole = isinstance(value, int) and not isinstance(value, bool)
    return operator.index(value) if whole else value


@constant_when_compiled
def _as_constants(ranks: Ranks) -> tuple[Any, ...]:
    return tuple(members_of(ranks))


def world() -> Any:
    return dist.group.WORLD


def spelling(ranks: Ranks) -> object:
    """Plain values that stand for `ranks` while its group lives. They outlive a sliced mesh."""
    if names := getattr(ranks, MESH_GROUP_NAMES, None):
        return names[0], hash(ranks)  # A later world uses the same names again.
    if isinstance(ranks, ProcessGroup):
        return None, id(ranks)
    return tuple(ranks) if isinstance(ranks, range) else ranks


def process_group_of(members: Members, device: str | None = None) -> ProcessGroup | None:
    """The process group that `members` names, if it serves `device`.

    A list, or the world, may also use any other with its ranks. For a device, gloo comes last.
    """
    anonymous = not members.name or (device and members.name == name_of(world()))
    found = [
        group
        for group, ranks in list(ranks_by_group.items())
        if group in live_groups and tuple(ranks) == members.ranks
        if anonymous or name_of(group) == members.name
        if device is None or device in devices_of(group)
    ]
    if device not in (None, "cpu"):
        found.sort(key=lambda group: dist.get_backend(group) == "gloo")
    return found[0] if found else None


def _of_process_group(group: ProcessGroup) -> Members:
    if group not in live_groups:
        raise ValueError(
            "this process group has been destroyed, or torch.distributed never made it"
        )
    ranks = tuple(dist.get_process_group_ranks(group))
    whole = (ranks,) if len(ranks) == dist.get_world_size() else ()
    return Members(ranks, ranks.index(dist.get_rank()), name_of(group), whole)


def _of_mesh(mesh: DeviceMesh) -> Members:
    if mesh.ndim != 1:
        raise ValueError(f"the DeviceMesh has {mesh.ndim} dimensions; pass one, as in mesh['tp']")
    if mesh.get_coordinate() is None:
        raise ValueError(f"rank {dist.get_rank()} is not in {mesh}; only members call")
    members = _of_process_group(mesh.get_group())
    if sorted(members.ranks) != sorted(mesh.mesh.tolist()):
        raise ValueError(f"the process group of {mesh} has been destroyed; make the mesh anew")
    grid = root_of(mesh).mesh
    for dim in range(grid.ndim):
        rows = [tuple(row) for row in grid.movedim(dim, -1).reshape(-1, grid.shape[dim]).tolist()]
        if members.ranks in rows:
            return members._replace(partition=tuple(sorted(rows)))
    return members


def _of_lists(lists: Sequence[Any]) -> Members:
    groups = tuple(sorted(tuple(sorted(map(_as_rank, group))) for group in lists))
    listed = [rank for group in groups for rank in group]
    caller, world_size = dist.get_rank(), dist.get_world_size()
    if not all(groups):
        raise ValueError("ranks holds an empty list; a group needs at least one rank")
    if outside := [rank for rank in listed if not 0 <= rank < world_size]:
        raise ValueError(f"{name_ranks(outside)} out of range: the world has {world_size} ranks")
    if len(set(listed)) < len(listed):
        twice = sorted({rank for rank in listed if listed.count(rank) > 1})
        raise ValueError(f"ranks has duplicates: it names {name_ranks(twice)} more than once")
    for group in groups:
        if len(group) == world_size:
            return members_of(None)
        if caller in group:
            return Members(group, group.index(caller), "", groups if len(groups) > 1 else ())
    raise ValueError(f"rank {caller} is not in ranks {sorted(listed)}; only members call")


def _as_rank(item: object) -> int:
    if isinstance(item, bool) or not hasattr(item, "__index__"):
        raise TypeError(f"ranks must hold integers or lists of integers, but it holds {item!r}")
    return operator.index(item)
