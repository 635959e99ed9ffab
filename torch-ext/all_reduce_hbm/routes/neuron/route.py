"""The Trainium route: nkilib's collective kernels, called through `wrap_nki`.

docs/trainium.md gives the reason for each guard. setup.py checks the installation, and
trn2.py adds two optional kernels.
"""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import warn_once
from ..base import SCATTERING, Call, Partition, Route, Run, Shape, result_shape, stacked

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
TILE_ROWS = 128  # Our own guard, which keeps to the shapes that nkilib tests.
RETILE = "retile=True would reshape it to fit"

wrapped: dict[str, Mapping[int, Run]] = {}  # By the kernel's name, and then by the LNC.


def wrap_kernels() -> None:
    """Wrapping starts the runtime, so it waits for the first Neuron tensor."""
    from nkilib.experimental.collectives.collectives import all_reduce_hbm_kernel
    from torch_neuronx import wrap_nki

    wrapped["all_reduce_hbm_kernel"] = wrap_nki(all_reduce_hbm_kernel)
    others = vars(sys.modules["nkilib.experimental.collectives.collectives"])
    for name in ("all_gather_hbm_kernel", "reduce_scatter_hbm_kernel", "all_to_all_hbm_kernel"):
        if name in others:
            wrapped[name] = wrap_nki(others[name])


def bind_kernel(name: str, call: Call, shape: Shape, lnc: int, partition: Partition) -> Run:
    kernel, size = Kernel(name, lnc, partition), len(partition[0])
    groups = kernel.groups
    num_ranks = (size,) if call.collective in ("all_gather", "reduce_scatter") else ()
    if call.collective in SCATTERING:
        return stacked(
            call, shape, size, lambda x: kernel.launch(x.flatten(0, -2), groups, *num_ranks)
        )
    tiled, count = _tiled(shape), math.prod(shape)
    padding = math.prod(tiled) - count
    if call.collective == "all_reduce" and tiled == shape:
        return lambda x, out: kernel.launch(x, groups)
    if call.collective == "all_reduce" and not padding:
        return lambda x, out: kernel.launch(x.view(*tiled), groups).view_as(x).detach()

    def run(x: Tensor) -> Tensor:
        x = torch.nn.functional.pad(x.view(-1), (0, padding)) if padding else x
        y = kernel.launch(x.view(*tiled), groups, *num_ranks)
        return y.view(-1, count + padding)[:, :count] if padding else y

    return stacked(call, shape, size, run)


class Kernel:
    """A wrapped kernel, for one signature. `off` is the setting that does without it."""

    def __init__(self, name: str, lnc: int, partition: Partition, off: str = "ROUTE=dist") -> None:
        from nki.collectives import ReplicaGroup

        self.name, self.lnc, self.off = name, lnc, off
        self.groups = ReplicaGroup([list(group) for group in partition])
        # The LNC must index the wrapper: on the kernel itself, many versions ignore it.
        self.wrapper = wrapped[name][lnc]
        self.launch: Run = self.wrapper if torch.compiler.is_compiling() else self._first_launch

    def _first_launch(self, x: Tensor, *rest: object) -> Tensor:
        """A new shape compiles in the background, and a failure would surface in a later call."""
        device = torch.get_device_module("neuron")
        device.synchronize()  # An earlier operation's failure is not this kernel's.
        try:
            y = self.wrapper(x, *rest)
            device.synchronize()
        except Exception as error:
            shapes = " and ".join(str(list(a.shape)) for a in (x, *rest) if isinstance(a, Tensor))
            raise RuntimeError(
                f"on rank {torch.distributed.get_rank()}, nkilib's {self.name} failed to compile "
                f"or run for shape {shapes}, {x.dtype}, at LNC {self.lnc}. Set "
                f"ALL_REDUCE_HBM_{self.off} to do without it; `all-reduce-hbm doctor --neuron` "
                f"shows whether the installation is at fault. Neuron said: {error}"
            ) from error
        self.launch = self.wrapper
        return y


@dataclass
class NeuronRoute(Route):
    name = "nki"

    size: int
    world_size: int
    lnc: int
    kernels: set[str]  # Those that every rank has.
    registered: Partition  # The group and its siblings, if torch-neuronx knows them.
    max_bytes: float

    def partition(self, call: Call) -> Partition:
        return call.partition or self.registered

    def kernel(self, call: Call, shape: Shape, dtype: torch.dtype) -> str:
        return f"{call.collective}_hbm_kernel"

    def bind(self, call: Call, shape: Shape, dtype: torch.dtype) -> Run:
        name = self.kernel(call, shape, dtype)
        return bind_kernel(name, call, shape, self.lnc, self.partition(call))

    def describe(self, call: Call, shape: Shape, dtype: torch.dtype) -> str:
        return f"nkilib's {self.kernel(call, shape, dtype)}, at LNC {self.lnc}"

    def refusal(self, call: Call, shape: Shape, dtype: torch.dtype) -> str | None:
        if call.lnc not in (None, self.lnc):
            raise ValueError(
                f"lnc={call.lnc}, but the Neuron runtime has LNC {self.lnc}; leave lnc out, or "
                f"start the job with NEURON_LOGICAL_NC_CONFIG={call.lnc}"
            )
        if self.kernel(call, shape, dtype) not in self.kernels:
            return f"the installed nkilib has no {call.collective} kernel for this platform"
        reason = self._refuse_group(call) or self._refuse_payload(call, shape, dtype)
        return reason or self.refuse_shape(call, shape, dtype)

    def _refuse_group(self, call: Call) -> str | None:
        partition = self.partition(call)
        if self.world_size % self.size:
            return f"the group's {self.size} ranks do not divide the world's {self.world_size}"
        if sorted(rank for group in partition for rank in group) != list(range(self.world_size)):
            return "no partition of the world is known for this group; pass one: [[0, 1], [2, 3]]"
        if any(len(group) != self.size for group in partition):
            return "the groups of the partition differ in size"
        return self.refuse_part_chips(call) if call.collective == "all_to_all" else None

    def refuse_part_chips(self, call: Call) -> str | None:
        if all(map(is_mesh, self.partition(call))) and self.size * self.lnc % 8 == 0:
            return None
        return "the kernel needs aligned groups of whole chips: 4, 8, 16 or 32n ranks in a row"

    def _refuse_payload(self, call: Call, shape: Shape, dtype: torch.dtype) -> str | None:
        elements = max(math.prod(shape), math.prod(result_shape(call, shape, self.size)))
        if dtype not in DTYPES:
            return f"the kernels take bfloat16, float16 and float32, not {dtype}"
        if call.op != "sum":
            return f"the kernels only sum, and op is {call.op!r}"
        if elements == 0:
            return "the tensor is empty"
        if elements * dtype.itemsize >= self.max_bytes or elements >= 2**31:
            return (
                f"{elements * dtype.itemsize} bytes is too large for the kernel; the "
                f"limit is ALL_REDUCE_HBM_NKI_MAX_BYTES ({self.max_bytes:.0f}), and 2^31 elements"
            )
        return None

    def refuse_shape(self, call: Call, shape: Shape, dtype: torch.dtype) -> str | None:
        if scatters := call.collective in SCATTERING:  # Each rank's share counts.
            shape = result_shape(Call("reduce_scatter", dim=call.dim), shape, self.size)
        if rows_of(shape) % TILE_ROWS == 0 or (call.retile and not scatters):
            return None
        reason = f"the row count, {rows_of(shape)}, is not a multiple of {TILE_ROWS}"
        decodes = call.collective == "all_reduce" and math.prod(shape) % TILE_ROWS == 0
        cure = "" if scatters else f"; {RETILE}" if decodes else "; retile=True lifts it"
        return f"{reason}, which is this package's guard{cure}"


def is_mesh(ranks: tuple[int, ...]) -> bool:
    """Whether these ranks can use the mesh algorithm, as every all-to-all on Trainium must."""
    size, first = len(ranks), ranks[0]
    in_a_row = first % size == 0 and ranks == tuple(range(first, first + size))
    return in_a_row and (size in (4, 8, 16) or size % 32 == 0)


def advise(reason: str) -> None:
    """Warn once if the reason why a call missed the kernel is one that `retile=True` mends."""
    if RETILE in reason:
        warn_once(
            f"an all_reduce whose rows are not a multiple of {TILE_ROWS}, as in a decode step, "
            "goes through torch.distributed. Pass retile=True to use the kernel; `all-reduce-hbm "
            "bench` shows which of the two is faster on this machine."
        )


def rows_of(shape: Shape) -> int:
    return math.prod(shape[:-1])


def _tiled(shape: Shape) -> Shape:
    """The 2-D shape that passes the 128-row guard: a tensor's own rows, or else a retiled one."""
    if rows_of(shape) % TILE_ROWS == 0:
        return rows_of(shape), shape[-1]
    return TILE_ROWS, -(-math.prod(shape) // TILE_ROWS)
