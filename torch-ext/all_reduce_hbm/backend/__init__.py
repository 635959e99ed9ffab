"""The torch.distributed backend. Only its name, "shm", is registered until a group uses it."""

import contextlib
import functools
import os
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from ..core.communicator import BACKEND
from ..core.rendezvous import Handshake
from ..errors import AbsentError, name_ranks, warn_once
from ..routes.shm import native
from ..routes.waits import Wait, Waiter

if TYPE_CHECKING:
    from .._torch.backend import Backend, NewGroup

VARIABLE = "ALL_REDUCE_HBM_REPLACE_GLOO"


def register() -> None:
    """Of several copies of the package in a process, the last one with a native core serves."""
    if native.core is not None or BACKEND not in dist.Backend.backend_list:
        _register(BACKEND, ["cpu"])


def replace_gloo() -> None:
    """Serve every gloo group that is made from now on."""
    if fits():
        _register("gloo", dist.Backend.backend_capability["gloo"])


def fits() -> bool:
    """Whether this torch can run our backend. If it cannot, a warning says so, once."""
    if reason := misfit():
        warn_once(
            f"gloo serves torch.distributed's calls, because {reason}. The package's own "
            "collectives keep their speed."
        )
    return not reason


@functools.cache
def misfit() -> str | None:
    """Why this torch cannot run our backend, or None if it can."""
    try:
        from .._torch.backend import check_subclass
        from .methods import ShmBackend

        check_subclass(ShmBackend)
    except Exception as error:
        why = "needs torch 2.14" if torch.__version__ < "2.14" else f"does not fit it ({error!r})"
        return f"this is torch {torch.__version__}, and our backend {why}"
    return None


def _register(name: str, devices: list[str]) -> None:
    create = functools.partial(_create, name)
    dist.Backend.register_backend(name, create, extended_api=True, devices=devices)
    # A group holds one backend of each type. Neuron's may be its CUSTOM one, and DDP's logger would
    # take a GLOO one for gloo's own C++ class. Older torches give every third party CUSTOM.
    if torch.__version__ >= "2.14":
        dist.Backend.backend_type_map[name] = dist.ProcessGroup.BackendType.UNDEFINED


def _create(name: str, new: "NewGroup", _: object) -> "Backend":
    """Return our backend if every member wants it and can run it, and otherwise gloo."""
    ranks = tuple(new.global_ranks_in_group or range(new.group_size))
    roll, own = dist.PrefixStore("all_reduce_hbm/roll", new.store), str(new.group_rank)
    if fits():
        roll.add(own, 1)
    gloo = _connect(name, new, ranks)
    if not fits():
        return gloo
    # gloo has now connected to every member, so all who will answer the roll have done so.
    is_lazy = os.environ.get("TORCH_GLOO_LAZY_INIT", "0") != "0"
    absent = [rank for index, rank in enumerate(ranks) if not roll.check([str(index)])]
    if absent and not is_lazy:
        cause = "our backend cannot run" if name == BACKEND else f"{VARIABLE} is not set"
        warn_once(f"gloo serves a group, because {cause} on {name_ranks(absent)}")
        return gloo
    from .methods import ShmBackend

    try:
        backend = ShmBackend(gloo, new.store, name)
    except AbsentError as error:
        hint = f" Is {VARIABLE} set on every rank?" if name != BACKEND else ""
        raise AbsentError(f"{error}{hint}") from None
    with contextlib.suppress(RuntimeError):  # Not every store can delete.
        roll.delete_key(own)
    return backend


def _connect(name: str, new: "NewGroup", ranks: tuple[int, ...]) -> dist.ProcessGroupGloo:
    rank, store, seconds = new.group_rank, new.store, new.timeout.total_seconds()
    if name == BACKEND:
        # A store can outlive a group, and gloo would connect to the addresses of the last one.
        handshake = Handshake(store, ranks, rank, seconds, "gloo")
        with handshake.running():
            handshake.introduce(None)
            handshake.share(None)
        store = dist.PrefixStore(handshake.digest, store)
    peers = ranks[:rank] + ranks[rank + 1 :]
    with Wait(Waiter(ranks[rank], ranks, peers, seconds, "the set-up")):
        gloo = dist.ProcessGroupGloo(store, rank, len(ranks), new.timeout)
    gloo.options.global_ranks_in_group = new.global_ranks_in_group
    gloo.options.group_name = new.group_id
    return gloo
