"""The Trainium route: nkilib's HBM kernels, called through `wrap_nki`.

docs/trainium.md gives the reason for each guard.
"""

import contextlib
import importlib
import math
import os
import sys
from typing import Any

import torch

from ..errors import by_rank, warn_of_fallback
from .base import Call, Off, Partition, Route, Run, Shape, result_shape, stacked

TILE_ROWS = 128
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
KERNELS = "nkilib.experimental.collectives.collectives"

wrapped: dict[str, Any] = {}  # By collective.


def wrap_kernels() -> None:
    """Wrapping starts the runtime, so it waits for the first Neuron tensor."""
    from nkilib.experimental.collectives.collectives import all_reduce_hbm_kernel
    from torch_neuronx import wrap_nki

    wrapped["all_reduce"] = wrap_nki(all_reduce_hbm_kernel)
    for sibling in ("all_gather", "reduce_scatter", "all_to_all"):
        if kernel := getattr(sys.modules[KERNELS], f"{sibling}_hbm_kernel", None):
            wrapped[sibling] = wrap_nki(kernel)


def bind_kernel(call: Call, shape: Shape, lnc: int, partition: Partition) -> Run:
    from nki.collectives import ReplicaGroup

    # The LNC must index the wrapper: on the kernel itself, many versions ignore it.
    kernel = wrapped[call.collective][lnc]
    groups, size = ReplicaGroup([list(group) for group in partition]), len(partition[0])
    if call.collective == "all_reduce":
        tiled = _tiled(shape, call.retile)
        if tiled == shape:
            return lambda x, out: kernel(x, groups)
        return lambda x, out: kernel(x.view(*tiled), groups).view_as(x).detach()
    num_ranks = () if call.collective == "all_to_all" else (size,)
    return stacked(call, shape, size, lambda x: kernel(x.flatten(0, -2), groups, *num_ranks))


class NeuronRoute(Route):
    name = "nki"

    def __init__(self, size: int, world_size: int, agreed: dict[str, Any]) -> None:
        self.size, self.world_size, self.max_bytes = size, world_size, agreed["max_bytes"]
        self.lnc, self.kernels = agreed["lnc"], agreed["kernels"]
        self.registered = tuple(map(tuple, agreed["partition"]))
        self.reason = f"Neuron tensors that fit nkilib's kernel, at LNC {self.lnc}"

    def partition(self, call: Call) -> Partition:
        return call.partition or self.registered

    def bind(self, call: Call, shape: Shape, dtype: torch.dtype) -> Run:
        return bind_kernel(call, shape, self.lnc, self.partition(call))

    def refusal(self, call: Call, shape: Shape, dtype: torch.dtype) -> str | None:
        if call.lnc not in (None, self.lnc):
            raise ValueError(
                f"lnc={call.lnc}, but the Neuron runtime has LNC {self.lnc}; leave lnc out, or "
                f"start the job with NEURON_LOGICAL_NC_CONFIG={call.lnc}"
            )
        if call.collective not in self.kernels:
            return f"the installed nkilib has no {call.collective} kernel"
        return self._refuse_group(call) or self._refuse_tensor(call, shape, dtype)

    def _refuse_group(self, call: Call) -> str | None:
        partition, size = self.partition(call), self.size
        if sorted(rank for group in partition for rank in group) != list(range(self.world_size)):
            return "no partition of the world is known for this group; pass one: [[0, 1], [2, 3]]"
        if any(len(group) != size for group in partition):
            return "the groups of the partition differ in size"
        in_a_row = all(group == tuple(range(group[0], group[0] + size)) for group in partition)
        whole_chips = (size in (4, 8, 16) or size % 32 == 0) and size * self.lnc % 8 == 0
        if call.collective == "all_to_all" and not (in_a_row and whole_chips):
            return "all_to_all needs aligned groups of whole chips: 4, 8, 16 or 32n ranks in a row"
        return None

    def _refuse_tensor(self, call: Call, shape: Shape, dtype: torch.dtype) -> str | None:
        result = result_shape(call, shape, self.size)
        elements = max(math.prod(shape), math.prod(result))
        if dtype not in DTYPES:
            return f"the kernels take bfloat16, float16 and float32, not {dtype}"
        if call.op != "sum":
            return f"the kernels only sum, and op is {call.op!r}"
        if elements == 0:
            return "the tensor is empty"
        if elements * dtype.itemsize >= self.max_bytes or elements >= 2**31:
            return (
                f"{elements * dtype.itemsize} bytes is too large for the kernel to be faster; the "
                f"limit is ALL_REDUCE_HBM_NKI_MAX_BYTES ({self.max_bytes:.0f}), and 2^31 elements"
            )
        share = result if call.collective == "reduce_scatter" else shape
        if call.collective == "all_to_all":
            share = (shape[0] // self.size, *shape[1:])
        if not _tiled(share, call.retile):
            reason = f"the row count, {math.prod(share[:-1])}, is not a multiple of {TILE_ROWS}"
            retiles = call.collective == "all_reduce" and _tiled(share, True)
            return reason + ("; retile=True would reshape it to fit" if retiles else "")
        return None


def _tiled(shape: Shape, retile: bool) -> Shape:
    """The 2-D shape in which a tensor passes the 128-row guard, or ()."""
    rows, elements = math.prod(shape[:-1]), math.prod(shape)
    if rows % TILE_ROWS == 0:
        return rows, shape[-1]
    return (TILE_ROWS, elements // TILE_ROWS) if retile and elements % TILE_ROWS == 0 else ()


# On a group's first Neuron call, each rank writes a card, and all agree on what the cards say.

PACKAGES = {  # What to install: the module to import, and the name we need from it.
    "torch-neuronx": ("torch_neuronx", "wrap_nki"),
    "nki": ("nki.collectives", "ReplicaGroup"),
    "nki-library": (KERNELS, "all_reduce_hbm_kernel"),
}
CURE = (
    "Install torch-neuronx, nki and nki-library (Neuron 2.31 or later) from AWS's Neuron package "
    "index or use its PyTorch Native container; elsewhere those names are placeholders. Until "
    "then, ALL_REDUCE_HBM_ROUTE=dist runs without them."
)


def card(group_name: str | None) -> dict[str, Any]:
    if problems := [text for text in map(package_problem, PACKAGES) if text]:
        return {"problem": ", and ".join(problems)}
    try:
        if not wrapped:
            wrap_kernels()
        return {"lnc": runtime_lnc(), "kernels": [*wrapped], "partition": _registered(group_name)}
    except Exception as error:  # The peers must hear of it too.
        return {"problem": f"the Neuron runtime does not answer ({error!r})"}


def agree(ranks: tuple[int, ...], world_size: int, cards: list[Any], max_bytes: float) -> Route:
    if problems := by_rank(ranks, [card.get("problem") for card in cards]):
        raise ImportError(f"the nki route cannot run: {problems}. {CURE}")
    if any(card["machine"] != cards[0]["machine"] for card in cards):
        return Off("the group spans hosts, where the kernels are untried")
    if len(set(lncs := [card["lnc"] for card in cards])) > 1:
        return Off(f"the ranks differ in their LNC ({by_rank(ranks, lncs)})", warn_of_fallback)
    partition = cards[0]["partition"]
    known = list(ranks) in partition and all(card["partition"] == partition for card in cards)
    kernels = set.intersection(*(set(card["kernels"]) for card in cards))
    agreed = {"lnc": lncs[0], "kernels": kernels, "partition": partition if known else ()}
    return NeuronRoute(len(ranks), world_size, {**agreed, "max_bytes": max_bytes})


def package_problem(package: str) -> str | None:
    module, name = PACKAGES[package]
    try:
        getattr(_imported(module), name)
    except (ImportError, AttributeError) as error:
        kind = "a placeholder" if "WRONG PACKAGE" in str(error) else "missing or too old"
        return f"{package} is {kind} ({error})"
    return None


def runtime_lnc() -> int:
    """The number of physical NeuronCores in a logical one."""
    from torch_neuronx.utils import get_logical_neuron_cores

    value = os.environ.get("NEURON_LOGICAL_NC_CONFIG") or get_logical_neuron_cores()
    if str(value).strip() not in ("1", "2"):
        raise ValueError(f"NEURON_LOGICAL_NC_CONFIG must be 1 or 2, but the runtime has {value!r}")
    return int(value)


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


def _imported(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        with contextlib.suppress(ImportError):  # nkilib's name in a git checkout.
            sys.modules[module] = importlib.import_module(f"nkilib_src.{module}")
            return sys.modules[module]
        raise
