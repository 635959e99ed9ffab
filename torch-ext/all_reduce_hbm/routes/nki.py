"""The Trainium route: nkilib's HBM collective kernels, called through `wrap_nki`.

docs/trainium.md gives the reason for each guard.
"""

import functools
import importlib
import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..calls import Call, result_shape
from ..groups import Partition
from . import StackedRoute

TILE_ROWS = 128
KERNELS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
PACKAGES = {  # What to install: the module to import, and the name we need from it.
    "torch-neuronx": ("torch_neuronx", "wrap_nki"),
    "nki": ("nki.collectives", "ReplicaGroup"),
    "nki-library": ("nkilib.experimental.collectives.collectives", None),
}
CURE = (
    "Install torch-neuronx, nki and nki-library (Neuron 2.31 or later) from AWS's Neuron package "
    "index or use its PyTorch Native container; elsewhere those names are placeholders. Until "
    "then, ALL_REDUCE_HBM_ROUTE=dist runs without them."
)

_launchers: dict[str, tuple[Any, Any]] = {}


def package_problem(package: str) -> str | None:
    try:
        _load(package)
    except (ImportError, AttributeError) as error:
        kind = "a placeholder" if "WRONG PACKAGE" in str(error) else "missing or too old"
        return f"{package} is {kind} ({error})"
    return None


def kernels() -> list[str]:
    return [name for name in KERNELS if hasattr(_load("nki-library"), f"{name}_hbm_kernel")]


def runtime_lnc() -> int:
    """The number of physical NeuronCores in a logical one."""
    value = os.environ.get("NEURON_LOGICAL_NC_CONFIG") or _detected_lnc()
    if str(value).strip() not in ("1", "2"):
        raise ValueError(f"NEURON_LOGICAL_NC_CONFIG must be 1 or 2, but the runtime has {value!r}")
    return int(value)


def check_lnc(lnc: int) -> None:
    try:
        actual = runtime_lnc()
    except (ImportError, AttributeError):  # Reported when the route is chosen, if it matters.
        return
    if lnc != actual:
        raise ValueError(
            f"lnc={lnc}, but the Neuron runtime has LNC {actual}; leave lnc out, or start the job "
            f"with NEURON_LOGICAL_NC_CONFIG={lnc}"
        )


def registered_partition(group_name: str) -> Partition:
    """The siblings that torch-neuronx has recorded for a process group, if any."""
    try:
        registry = importlib.import_module("torch_neuronx.distributed.mesh_registry")
        groups = registry.get_all_replica_groups(group_name)
    except (ImportError, AttributeError, RuntimeError):
        return ()
    return tuple(sorted(tuple(int(rank) for rank in group) for group in groups))


def traceable() -> bool:
    """Whether Dynamo can trace a kernel call that has a ReplicaGroup argument."""
    try:
        module = importlib.import_module("torch_neuronx.nki_hop")
    except ImportError:
        return False
    return hasattr(module, "register_nki_constant_args")


def launcher(collective: str) -> tuple[Any, Any]:
    """The wrapped kernel and ReplicaGroup. Wrapping starts the runtime, so it waits until now."""
    if collective not in _launchers:
        kernel = getattr(_load("nki-library"), f"{collective}_hbm_kernel")
        _launchers[collective] = _load("torch-neuronx")(kernel), _load("nki")
    return _launchers[collective]


class NkiRoute(StackedRoute):
    def __init__(self, size: int, lnc: int) -> None:
        self.size, self.lnc = size, lnc

    def refusal(
        self, call: Call, shape: Sequence[int], dtype: torch.dtype, max_bytes: float
    ) -> str | None:
        """Why the kernel cannot take this call, if it cannot."""
        result = result_shape(call, shape, self.size)
        elements = max(math.prod(shape), math.prod(result))
        if dtype not in (torch.bfloat16, torch.float16, torch.float32):
            return f"the kernels take bfloat16, float16 and float32, not {dtype}"
        if call.op != "sum":
            return f"the kernels only sum, and op is {call.op!r}"
        if elements == 0:
            return "the tensor is empty"
        if elements * dtype.itemsize >= max_bytes or elements >= 2**31:
            return (
                f"{elements * dtype.itemsize} bytes is too large for the kernel to be faster; the "
                f"limit is ALL_REDUCE_HBM_NKI_MAX_BYTES ({max_bytes:.0f}), and 2^31 elements"
            )
        if call.collective == "all_to_all" and not self._whole_chips(call.partition):
            return "all_to_all needs aligned groups of whole chips: 4, 8, 16 or 32n ranks in a row"
        block = list(result if call.collective == "reduce_scatter" else shape)
        if call.collective == "all_to_all":
            block[0] //= self.size
        if _tiled(block, call.retile) is None:
            reason = f"the row count, {math.prod(block[:-1])}, is not a multiple of {TILE_ROWS}"
            retiles = call.collective == "all_reduce" and _tiled(block, True)
            return reason + ("; retile=True would reshape it to fit" if retiles else "")
        return None

    def all_reduce(self, call: Call, x: Tensor, out: Tensor | None) -> Tensor:
        return self._launch(call, x.view(_tiled(x.shape, call.retile))).view(x.shape)

    def all_gather(self, call: Call, x: Tensor) -> Tensor:
        return self._launch(call, x.flatten(0, -2), self.size).view(self.size, *x.shape)

    def reduce_scatter(self, call: Call, stacked: Tensor) -> Tensor:
        return self._launch(call, stacked.flatten(0, -2), self.size).view(stacked.shape[1:])

    def all_to_all(self, call: Call, stacked: Tensor) -> Tensor:
        return self._launch(call, stacked.flatten(0, -2)).view(stacked.shape)

    def _launch(self, call: Call, matrix: Tensor, *arguments: int) -> Tensor:
        wrapped, replica_group = launcher(call.collective)
        groups = replica_group([list(group) for group in call.partition])
        # The LNC must index the wrapper: on the kernel itself, many versions ignore it.
        return wrapped[self.lnc](matrix, groups, *arguments)

    def _whole_chips(self, partition: Partition) -> bool:
        size = self.size
        in_a_row = all(
            group[0] % size == 0 and group == tuple(range(group[0], group[0] + size))
            for group in partition
        )
        return in_a_row and (size in (4, 8, 16) or size % 32 == 0) and size * self.lnc % 8 == 0


def _tiled(shape: Sequence[int], retile: bool) -> Any:
    """The 2-D shape in which a tensor meets the 128-row rule, or None."""
    rows, elements = math.prod(shape[:-1]), math.prod(shape)
    if rows % TILE_ROWS == 0:
        return rows, shape[-1]
    if retile and elements % TILE_ROWS == 0:
        return TILE_ROWS, elements // TILE_ROWS
    return None


def _load(package: str) -> Any:
    module_name, name = PACKAGES[package]
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        if package != "nki-library":
            raise
        try:  # Its name in a git checkout.
            module = importlib.import_module(f"nkilib_src.{module_name}")
        except ImportError:
            raise error from None
    return getattr(module, name) if name else module


@functools.cache
def _detected_lnc() -> Any:
    return importlib.import_module("torch_neuronx.utils").get_logical_neuron_cores()
