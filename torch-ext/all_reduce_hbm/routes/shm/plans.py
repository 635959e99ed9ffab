"""A call as the engine takes it: `Plan` in engine.h, which starts with the fingerprint."""

import math
import struct
import zlib
from collections.abc import Sequence

import torch

from ...calls import COLLECTIVES, FLOATS, INTEGERS, OPS, Call, result_shape

TYPES = {dtype: code for code, dtype in enumerate((*FLOATS, *INTEGERS))}

_KINDS = ("announce", *COLLECTIVES, "all_reduce_rmsnorm")
_NAMES = (
    *COLLECTIVES,
    *("all_gather_matmul", "matmul_reduce_scatter", "all_reduce_rmsnorm"),
    *("barrier", "all_to_all with splits"),
)
_OPS = (*OPS, "product", "band", "bor", "bxor", "premul_sum")  # The backend announces them all.
_ROUTES = ("shm", "dist", "nki", "staged")
_FINGERPRINT = struct.Struct("=BBBBIQQ")  # name, route, op, root, dtype, elements, rows
_WORK = struct.Struct("=QIIQQQQIf")  # kind, type, op, block, root, fresh bytes, weight type, eps
FINGERPRINT_BYTES = _FINGERPRINT.size


def plan(
    call: Call,
    shape: Sequence[int],
    dtype: torch.dtype,
    size: int,
    fresh: bool,
    weight_dtype: torch.dtype = torch.float32,
    eps: float = 0,
) -> bytes:
    """`fresh` says that the output's pages have not been touched yet."""
    elements, rows = _measure(call, shape)
    scattered = call.collective in ("reduce_scatter", "all_to_all")
    block_bytes = elements // (size if scattered else 1) * dtype.itemsize
    fresh_bytes = math.prod(result_shape(call, shape, size)) * dtype.itemsize if fresh else 0
    arithmetic = arithmetic_of(dtype, call.op) if "reduce" in call.collective else (0, 0)
    block = rows, block_bytes // max(rows, 1)
    work = _WORK.pack(
        _KINDS.index(call.collective),
        *arithmetic,
        *block,
        call.root,
        fresh_bytes,
        TYPES[weight_dtype],
        eps,
    )
    return _fingerprint(call, "shm", dtype, elements, rows) + work


def announcement(call: Call, shape: Sequence[int], dtype: torch.dtype, route: str) -> bytes:
    """A plan that only compares fingerprints, for a call whose data moves some other way."""
    return _fingerprint(call, route, dtype, *_measure(call, shape)) + bytes(_WORK.size)


def arithmetic_of(dtype: torch.dtype, op: str) -> tuple[int, int]:
    """The core's type and op. A complex number is two reals, and a sum of bools is their max."""
    if dtype == torch.bool:
        return TYPES[torch.uint8], OPS.index("min" if op == "min" else "max")
    return TYPES[dtype.to_real() if dtype.is_complex else dtype], OPS.index(op)


def describe(fingerprint: bytes, ranks: Sequence[int]) -> str:
    """Put a fingerprint into words. A peer wrote it, so any field may be out of range."""
    name, route, op, root, dtype, elements, rows = _FINGERPRINT.unpack(fingerprint)
    collective = dict(enumerate(_NAMES)).get(name, "an unknown call")
    if collective == "barrier":
        return collective
    dtypes = (value for value in vars(torch).values() if isinstance(value, torch.dtype))
    named = str(next((known for known in dtypes if _code(known) == dtype), "an unknown dtype"))
    details = [named if collective.endswith("splits") else f"{elements} x {named}"]
    if rows != 1:
        details.append(f"in {rows} rows")
    if "reduce" in collective and "rmsnorm" not in collective:
        details.append(f"op={dict(enumerate(_OPS)).get(op)}")
    if collective == "broadcast" and route == 0:
        details.append(f"src={dict(enumerate(ranks)).get(root)}")
    elif collective == "broadcast":
        details.append(f"group_src={root}")
    if route != 0:
        details.append(f"route={dict(enumerate(_ROUTES)).get(route)}")
    return f"{collective}({', '.join(details)})"


def _measure(call: Call, shape: Sequence[int]) -> tuple[int, int]:
    """The number of elements, and of rows before the dimension that the call works along."""
    return math.prod(shape), math.prod(shape[: call.dim])


def _fingerprint(call: Call, route: str, dtype: torch.dtype, elements: int, rows: int) -> bytes:
    kind = _NAMES.index(call.collective), _ROUTES.index(route), _OPS.index(call.op)
    return _FINGERPRINT.pack(*kind, call.root % 256, _code(dtype), elements, rows)


def _code(dtype: torch.dtype) -> int:
    return zlib.crc32(str(dtype).encode())
