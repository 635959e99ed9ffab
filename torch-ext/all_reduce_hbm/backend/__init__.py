"""The "shm" backend of torch.distributed. Only its name is registered until it is used."""

from typing import Any

import torch.distributed as dist

from ..routes.shm import native


def register() -> None:
    """Of several copies of the package in a process, the last one with a native core serves."""
    if native.core is not None or not hasattr(dist.Backend, "SHM"):
        dist.Backend.register_backend("shm", _create, extended_api=True, devices=["cpu"])


def _create(options: Any, _: object) -> dist.ProcessGroup:
    from .process_group import ShmProcessGroup

    return ShmProcessGroup(options)
