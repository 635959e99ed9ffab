"""What the servers' plugins share. Each plugin is a subclass of one of its server's classes."""

import inspect
import logging
from datetime import timedelta
from importlib import import_module, metadata

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from .._torch.groups import backend_of, timeout_of
from ..collectives import explain

VARIABLE = "ALL_REDUCE_HBM_SERVING"


class MisfitError(Exception):
    """The server is not as its plugin expects."""


def plug_into(server: str, tested: str) -> None:
    """Install the plugin of that name. `tested` says on which of the server's versions it ran."""
    try:
        import_module(f".{server}", __package__).install()
    except (AttributeError, ImportError, MisfitError) as error:
        raise RuntimeError(
            f"all_reduce_hbm {metadata.version('all-reduce-hbm')} does not fit {server} "
            f"{import_module(server).__version__} on torch {torch.__version__}: {error}. It is "
            f"tested with {server} {tested} on CPUs. Install one that fits, or unset {VARIABLE}."
        ) from error


def check_overrides(subclass: type) -> None:
    """Each method must have the parameters of the one that it replaces, or pass the rest on."""
    base = subclass.__mro__[1]
    for name, method in vars(subclass).items():
        if inspect.isfunction(method):
            ours, theirs = inspect.getfullargspec(method), getattr(base, name)
            names = [*inspect.signature(theirs).parameters]
            if ours.args != (names[: len(ours.args)] if ours.varkw else names):
                raise MisfitError(f"{base.__name__}.{name} takes {names}, not {ours.args}")


def with_messages(group: ProcessGroup) -> ProcessGroup:
    """A new group like `group`, whose sends and receives are on the engine. Only members call."""
    made = dist.new_group(
        dist.get_process_group_ranks(group),
        timedelta(seconds=timeout_of(backend_of(group, "cpu"))),
        backend="shm",
        use_local_synchronization=True,
    )
    assert isinstance(made, ProcessGroup)
    return made


def meet(name: str, group: ProcessGroup, logger: logging.Logger) -> None:
    """Agree on the route at start-up: from then on, a rank that dies is named at once."""
    route, reason = explain(torch.empty(1, device="cpu"), group)
    if group.rank() == 0:
        ranks = dist.get_process_group_ranks(group)
        logger.info("all_reduce_hbm serves %s, ranks %s, on %s: %s", name, ranks, route, reason)
