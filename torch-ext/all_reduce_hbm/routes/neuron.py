"""The Trainium route: nkilib's collective kernels, called through `wrap_nki`.

docs/trainium.md gives the reason for each guard. neuron_setup.py checks the installation.
"""

import contextlib
import math
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import warn_once
from .base import Call, Partition, Route, Run, Shape, result_shape, stacked

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
TILE_ROWS = 128  # Our own guard, which keeps to the shapes that nkilib tests.
SB2SB_ROW_BYTES = 32 << 10  # These two are the largest that nkilib tests.
MATMUL_BYTES = 8 << 20
RETILE = "retile=True would reshape it to fit"

wrapped: dict[str, Any] = {}  # By the kernel's name.


def wrap_kernels(platform: str) -> None:
    """Wrapping starts the runtime, so it waits for the first Neuron tensor."""
    from nkilib.experimental.collectives.collectives import all_reduce_hbm_kernel
    from torch_neuronx import wrap_nki

    wrapped["all_reduce_hbm_kernel"] = wrap_nki(all_reduce_hbm_kernel)
    for name in ("all_gather_hbm_kernel", "reduce_scatter_hbm_kernel", "all_to_all_hbm_kernel"):
        if kernel := getattr(
            sys.modules["nkilib.experimental.collectives.collectives"], name, None
        ):
            wrapped[name] = wrap_nki(kernel)
    if not platform.startswith("trn2"):
        return
    with contextlib.suppress(ImportError):
        from nkilib.experimental.collectives import sb2sb_allgather

        wrapped["allgather_sb2sb"] = wrap_nki(sb2sb_allgather.allgather_sb2sb)
        wrapped["allgather_sb2sb_tiled"] = wrap_nki(sb2sb_allgather.allgather_sb2sb_tiled)
    with contextlib.suppress(ImportError):
        from nkilib.experimental.collectives.fgcc import allgather_compute_matmul

        wrapped["allgather_compute_matmul"] = wrap_nki(allgather_compute_matmul)


def bind_kernel(name: str, call: Call, shape: Shape, lnc: int, partition: Partition) -> Run:
    from nki.collectives import ReplicaGroup

    # The LNC must index the wrapper: on the kernel itself, many versions ignore it.
    kernel = launch = wrapped[name][lnc]

    def first_launch(*arguments: Any) -> Tensor:
        nonlocal kernel
        y, kernel = _launch_and_wait(name, lnc, arguments), launch
        return y

    if not torch.compiler.is_compiling():
        kernel = first_launch
    groups, size = ReplicaGroup([list(group) for group in partition]), len(partition[0])
    result = result_shape(call, shape, size)
    if name == "all_reduce_hbm_kernel":
        tiled = _tiled(shape, call.retile)
        if tiled == shape:
            return lambda x, out: kernel(x, groups)
        return lambda x, out: kernel(x.view(*tiled), groups).view_as(x).detach()
    if name in ("allgather_sb2sb", "allgather_sb2sb_tiled"):
        return lambda x, out: kernel(x.flatten(0, -2), groups, size).view(result).detach()
    if name == "allgather_compute_matmul":  # It makes its own groups, of ranks in a row.
        count, product = len(partition), (*result[:-1], -1)
        return lambda a, out, b: [
            kernel(a.flatten(0, -2), b.contiguous(), size, count).view(product).detach()
        ]
    num_ranks = () if name == "all_to_all_hbm_kernel" else (size,)
    return stacked(call, shape, size, lambda x: kernel(x.flatten(0, -2), groups, *num_ranks))


@dataclass
class NeuronRoute(Route):
    name = "nki"

    size: int
    world_size: int
    lnc: int
    kernels: set[str]  # Those that every rank has.
    registered: Partition  # The group and its siblings, if torch-neuronx knows them.
    max_bytes: float
    fuses: bool = False

    def partition(self, call: Call) -> Partition:
        return call.partition or self.registered

    def kernel(self, call: Call, shape: Shape, dtype: torch.dtype) -> str:
        if call.collective == "all_gather_matmul":
            return "allgather_compute_matmul"
        if _gathers_columns(call, shape) and not self._refuse_sb2sb(call, shape, dtype):
            return "allgather_sb2sb" if _rows(shape) <= TILE_ROWS else "allgather_sb2sb_tiled"
        return f"{call.collective}_hbm_kernel"

    def bind(self, call: Call, shape: Shape, dtype: torch.dtype) -> Run:
        name = self.kernel(call, shape, dtype)
        return bind_kernel(name, call, shape, self.lnc, self.partition(call))

    def describe(self, call: Call, shape: Shape, dtype: torch.dtype) -> str:
        serving = f"nkilib's {self.kernel(call, shape, dtype)}, at LNC {self.lnc}"
        return serving + self._why_not_sb2sb(call, shape, dtype)

    def refusal(self, call: Call, shape: Shape, dtype: torch.dtype) -> str | None:
        if call.lnc not in (None, self.lnc):
            raise ValueError(
                f"lnc={call.lnc}, but the Neuron runtime has LNC {self.lnc}; leave lnc out, or "
                f"start the job with NEURON_LOGICAL_NC_CONFIG={call.lnc}"
            )
        name = self.kernel(call, shape, dtype)
        if name not in self.kernels:
            return f"the installed nkilib has no {call.collective} kernel for this platform"
        if reason := self._refuse_group(call) or self._refuse_payload(call, shape, dtype):
            return reason
        if name == "allgather_compute_matmul":
            return self._refuse_matmul(call, shape, dtype)
        reason = self._refuse_rows(call, shape) if name.endswith("_hbm_kernel") else None
        return reason and reason + self._why_not_sb2sb(call, shape, dtype)

    def _refuse_group(self, call: Call) -> str | None:
        partition = self.partition(call)
        if self.world_size % self.size:
            return f"the group's {self.size} ranks do not divide the world's {self.world_size}"
        if sorted(rank for group in partition for rank in group) != list(range(self.world_size)):
            return "no partition of the world is known for this group; pass one: [[0, 1], [2, 3]]"
        if any(len(group) != self.size for group in partition):
            return "the groups of the partition differ in size"
        return self._refuse_part_chips(call) if call.collective == "all_to_all" else None

    def _refuse_part_chips(self, call: Call) -> str | None:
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
                f"{elements * dtype.itemsize} bytes is too large for the kernel to be faster; the "
                f"limit is ALL_REDUCE_HBM_NKI_MAX_BYTES ({self.max_bytes:.0f}), and 2^31 elements"
            )
        return None

    def _refuse_rows(self, call: Call, shape: Shape) -> str | None:
        if call.collective in ("reduce_scatter", "all_to_all"):  # Each rank's share counts.
            shape = result_shape(Call("reduce_scatter", dim=call.dim), shape, self.size)
        if _tiled(shape, call.retile and call.collective == "all_reduce"):
            return None
        reason = f"the row count, {_rows(shape)}, is not a multiple of {TILE_ROWS}"
        retiles = call.collective == "all_reduce" and _tiled(shape, True)
        return f"{reason}, which is this package's guard" + (f"; {RETILE}" if retiles else "")

    def _refuse_sb2sb(self, call: Call, shape: Shape, dtype: torch.dtype) -> str | None:
        if "allgather_sb2sb" not in self.kernels:
            return "it needs trn2, and an nkilib that has it"
        if _rows(shape) > TILE_ROWS and _rows(shape) % (TILE_ROWS * self.lnc):
            return f"it takes up to {TILE_ROWS} rows, or a multiple of {TILE_ROWS * self.lnc}"
        if shape[-1] * self.size * dtype.itemsize > SB2SB_ROW_BYTES:
            return f"a gathered row may have {SB2SB_ROW_BYTES} bytes at most"
        return self._refuse_part_chips(call)

    def _why_not_sb2sb(self, call: Call, shape: Shape, dtype: torch.dtype) -> str:
        reason = _gathers_columns(call, shape) and self._refuse_sb2sb(call, shape, dtype)
        return f" (not allgather_sb2sb: {reason})" if reason else ""

    def _refuse_matmul(self, call: Call, shape: Shape, dtype: torch.dtype) -> str | None:
        return_a, *widths = call.operands
        if not self.fuses:
            return "allgather_compute_matmul is opt-in; set ALL_REDUCE_HBM_NKI_MATMUL=1"
        if return_a or len(widths) != 1:
            return "the fused kernel gives one product only; pass one b, and return_a=False"
        if call.dim == len(shape) - 1 or math.prod(shape[: call.dim]) != 1:
            return "the fused kernel gathers the leading dimension only"
        if dtype != torch.bfloat16 or self.lnc != 2 or self.size > 16:
            return "the fused kernel needs bfloat16, LNC 2 and at most 16 ranks"
        m, k, n = _rows(shape), shape[-1], widths[0]
        if not n or m % 512 or k % 128 or n % 512:
            return f"[{m}, {k}] @ [{k}, {n}] is not whole tiles of [512, 128] @ [128, 512]"
        if max(m * k, k * n, m * n) * dtype.itemsize > MATMUL_BYTES:
            return f"[{m}, {k}] @ [{k}, {n}] has a matrix of more than {MATMUL_BYTES} bytes"
        return self._refuse_part_chips(call)


def is_mesh(ranks: tuple[int, ...]) -> bool:
    """Whether these ranks can use the mesh algorithm, as every all-to-all on Trainium must."""
    size, first = len(ranks), ranks[0]
    in_a_row = first % size == 0 and ranks == tuple(range(first, first + size))
    return in_a_row and (size in (4, 8, 16) or size % 32 == 0)


def advise(reason: str) -> None:
    """Given why a call missed the kernel, speak up once if that is cheap to mend."""
    if RETILE in reason:
        warn_once(
            f"an all_reduce whose rows are not a multiple of {TILE_ROWS}, as in a decode step, "
            "goes through torch.distributed: about 900 us against the kernel's 145 us, by a third "
            "party's timings. Pass retile=True to use the kernel, at one compile for each size."
        )


def _launch_and_wait(name: str, lnc: int, arguments: tuple[Any, ...]) -> Tensor:
    """A new shape compiles in the background, and a failure would surface in some later call."""
    device = torch.get_device_module("neuron")
    device.synchronize()  # An earlier operation's failure is not this kernel's.
    try:
        y = wrapped[name][lnc](*arguments)
        device.synchronize()
    except Exception as error:
        shapes = " and ".join(str(list(x.shape)) for x in arguments if isinstance(x, Tensor))
        off = "NKI_MATMUL=0" if name == "allgather_compute_matmul" else "ROUTE=dist"
        raise RuntimeError(
            f"on rank {torch.distributed.get_rank()}, nkilib's {name} failed to compile or run for "
            f"shape {shapes}, {arguments[0].dtype}, at LNC {lnc}. Set ALL_REDUCE_HBM_{off} to do "
            "without it; `all-reduce-hbm doctor --neuron` shows whether the installation is at "
            f"fault. Neuron said: {error}"
        ) from error
    return y


def _rows(shape: Shape) -> int:
    return math.prod(shape[:-1])


def _gathers_columns(call: Call, shape: Shape) -> bool:
    return call.collective == "all_gather" and 0 < call.dim == len(shape) - 1


def _tiled(shape: Shape, retile: bool) -> Shape:
    """The 2-D shape in which a tensor passes the 128-row guard, or ()."""
    if _rows(shape) % TILE_ROWS == 0:
        return _rows(shape), shape[-1]
    elements = math.prod(shape)
    return (TILE_ROWS, elements // TILE_ROWS) if retile and elements % TILE_ROWS == 0 else ()
