"""Checks the Neuron installation. Each rank writes a card, and all agree on what the cards say."""

import contextlib
import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import NamedTuple

import torch

from ...errors import by_rank, warn_of_fallback, warn_once
from ..base import Off, Route
from . import route, trn2

PACKAGES = {  # What to install: the module to import, and the name we need from it.
    "torch-neuronx": ("torch_neuronx", "wrap_nki"),
    "nki": ("nki.collectives", "ReplicaGroup"),
    "nki-library": ("nkilib.experimental.collectives.collectives", "all_reduce_hbm_kernel"),
}
XLA = "the XLA build, which has no neuron device and cannot call the kernels"
CURE = (
    "Install the native build of torch-neuronx (TorchNeuron), nki and nki-library, from Neuron "
    "2.33 or later: use AWS's PyTorch image, or AWS's Neuron package index in a new environment. "
    "Elsewhere those names are placeholders."
)


class Installation(NamedTuple):
    """What one rank has. With a problem, the other fields say nothing."""

    problem: str | None = None
    platform: str = ""
    lnc: int = 0
    kernels: Sequence[str] = ()
    partition: Sequence[list[int]] = ()  # The group and its siblings, if torch-neuronx knows them.


def card(group_name: str | None) -> dict[str, object]:
    """This rank's installation, as it is sent to the others."""
    return examine(group_name)._asdict()


def examine(group_name: str | None) -> Installation:
    if problems := [text for text in map(package_problem, PACKAGES) if text]:
        return Installation(", and ".join(problems))
    try:
        from torch_neuronx.utils import get_logical_neuron_cores, get_platform_target

        platform = str(get_platform_target())
        lnc = int(os.environ.get("NEURON_LOGICAL_NC_CONFIG") or get_logical_neuron_cores())
        if not route.wrapped:
            route.wrap_kernels()
            if platform.startswith("trn2"):
                trn2.wrap_kernels()
    except Exception as error:  # The peers must hear of it too.
        return Installation(f"the Neuron runtime does not answer ({error!r})")
    if lnc not in (1, 2):
        return Installation(f"NEURON_LOGICAL_NC_CONFIG must be 1 or 2, but the runtime has {lnc}")
    return Installation(None, platform, lnc, list(route.wrapped), _registered(group_name))


def agree(
    ranks: tuple[int, ...],
    world: int,
    cards: Sequence[Mapping[str, object]],
    max_bytes: float,
    fuses: bool,
) -> Route:
    """The route for these ranks, of a world of that size. The last two are the user's settings."""
    found = [Installation._make(card[name] for name in Installation._fields) for card in cards]
    if problems := by_rank(ranks, [each.problem for each in found]):
        without = "Until then, ALL_REDUCE_HBM_ROUTE=dist runs without the kernels."
        raise ImportError(f"the nki route cannot run: {problems}. {CURE} {without}")
    if any(card["machine"] != cards[0]["machine"] for card in cards):
        return Off("the group spans hosts, where the kernels are untried")
    if len(set(lncs := [each.lnc for each in found])) > 1:
        return Off(f"the ranks differ in their LNC ({by_rank(ranks, lncs)})", warn_of_fallback)
    partition = found[0].partition
    known = list(ranks) in partition and all(each.partition == partition for each in found)
    registered = tuple(map(tuple, partition)) if known else ()
    kernels = set.intersection(*(set(each.kernels) for each in found))
    return trn2.Trn2Route(len(ranks), world, lncs[0], kernels, registered, max_bytes, fuses)


def package_problem(package: str) -> str | None:
    module, name = PACKAGES[package]
    try:
        getattr(_imported(module), name)
    except Exception as error:
        deviceless = package == "torch-neuronx" and not hasattr(torch, "neuron")
        if deviceless and (isinstance(error, AttributeError) or "xla" in repr(error).lower()):
            return f"{package} is {XLA}"
        kind = "a placeholder" if "WRONG PACKAGE" in str(error) else "missing or too old"
        return f"{package} is {kind} ({error})"
    return None


def warn_of_xla_build() -> None:
    """For a program that is about to run, without the kernels, on what may be a Trainium host."""
    if XLA in (problem := package_problem("torch-neuronx") or ""):
        warn_once(f"{problem}. {CURE}")


def traceable() -> bool:
    """Whether Dynamo can trace a kernel call that has a ReplicaGroup argument."""
    return hasattr(sys.modules.get("torch_neuronx.nki_hop"), "register_nki_constant_args")


def _registered(group_name: str | None) -> list[list[int]]:
    """A process group and its siblings, as far as torch-neuronx has recorded them."""
    with contextlib.suppress(ImportError, RuntimeError):
        from torch_neuronx.distributed.mesh_registry import get_all_replica_groups

        groups = get_all_replica_groups(group_name) if group_name else ()
        return sorted([int(rank) for rank in group] for group in groups)
    return []


def _imported(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        with contextlib.suppress(ImportError):  # nkilib's name in a git checkout.
            sys.modules[module] = importlib.import_module(f"nkilib_src.{module}")
            return sys.modules[module]
        raise
