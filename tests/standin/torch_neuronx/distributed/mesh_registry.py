"""Notes when consecutive calls of dist.new_group cover the world."""

import torch.distributed as dist

_tables = {}
_run = []
_new_group = dist.new_group


def _recording(ranks=None, *args, **kwargs):
    group = _new_group(ranks, *args, **kwargs)
    ranks = sorted(range(dist.get_world_size()) if ranks is None else ranks)
    if any(set(ranks) & set(earlier) or len(ranks) != len(earlier) for earlier, _ in _run):
        _run.clear()
    _run.append((ranks, getattr(group, "group_name", None)))
    if sum(len(cell) for cell, _ in _run) == dist.get_world_size():
        _tables.update({name: [cell for cell, _ in _run] for _, name in _run})
        _run.clear()
    return group


dist.new_group = _recording


def get_all_replica_groups(name):
    """Like the real one, it falls back on the group alone."""
    group = dist.distributed_c10d._resolve_process_group(name)
    return _tables.get(name) or [dist.get_process_group_ranks(group)]
