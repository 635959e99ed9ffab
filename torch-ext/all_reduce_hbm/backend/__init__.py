"""The torch.distributed backend. Only its name, "shm", is registered until it is used.

Its groups are ordinary gloo groups, whose CPU calls we serve: hooks.py says how.
"""

from typing import Any

import torch.distributed as dist

from ..core.rendezvous import Handshake
from ..routes.shm import native


def register() -> None:
    """Of several copies of the package in a process, the last one with a native core serves."""
    if native.core is not None or not hasattr(dist.Backend, "SHM"):
        dist.Backend.register_backend("shm", _create, extended_api=True, devices=["cpu"])


def replace_gloo() -> None:
    """Serve every group that is made from now on with gloo for its CPU tensors."""
    from . import hooks

    hooks.serve_new_groups().add(hooks.EVERY_GROUP)


def _create(options: Any, _: object) -> Any:
    from . import hooks

    # A store can outlive a group, and gloo would connect to the addresses of the last one.
    rank, size, timeout = options.group_rank, options.group_size, options.timeout
    ranks = options.global_ranks_in_group or range(size)
    handshake = Handshake(options.store, ranks, rank, timeout.total_seconds(), "gloo")
    with handshake.running():
        handshake.introduce(None)
        handshake.share(None)
    store = dist.PrefixStore(handshake.digest, options.store)
    gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
    gloo.options.global_ranks_in_group = options.global_ranks_in_group
    gloo.options.group_name = options.group_id
    hooks.serve_new_groups().add(options.group_id)
    return gloo
