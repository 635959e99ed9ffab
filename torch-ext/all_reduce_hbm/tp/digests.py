"""Small stand-ins for tensors, by which ranks compare them without sending them.

A *checksum* is a CRC of every bit, taken on the host. No integer arithmetic runs on a device:
Trainium's sums saturate and pass through float32. A *sketch* is a float tensor's product with fixed
irregular numbers. It costs one read of the tensor, on its own device, and close tensors have close
sketches.
"""

import ctypes
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

SKETCH_LENGTH = 4
_SMALL = 1 << 16  # Up to this many elements, a tensor is cheaper to hash than to sketch.


def checksum(x: Tensor) -> int:
    """Of the values, in order, as a signed 32-bit number."""
    if not (x.is_cpu and x.is_contiguous()) or x.is_conj() or x.is_neg():
        x = x.detach().cpu().resolve_conj().resolve_neg().contiguous()
    if not x.numel():
        return 0
    return _signed(zlib.crc32((ctypes.c_char * x.nbytes).from_address(x.data_ptr())))


def text_checksum(value: object) -> int:
    """Of the `repr` of plain values."""
    return _signed(zlib.crc32(repr(value).encode()))


@torch.no_grad()
def quick_checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Checksums for what is compared at every step. They may miss a large tensor's last bits.

    A large float tensor is first reduced to a number for each row, and all that lies on one device
    in one dtype comes to the host in one copy.
    """
    parts = [_shortened(x) for x in tensors]
    elsewhere: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, x in enumerate(parts):
        if not x.is_cpu:
            elsewhere.setdefault((x.device, x.dtype), []).append(index)
    for indices in elsewhere.values():
        joined = torch.cat([parts[index].reshape(-1) for index in indices]).cpu()
        for index, x in zip(
            indices, joined.split([parts[i].numel() for i in indices]), strict=True
        ):
            parts[index] = x
    return [checksum(x) for x in parts]


def sketch(x: Tensor) -> Tensor:
    """Three weighted sums of `x`, and last their usual size, in float32 on its device."""
    rows = _shortened(torch.view_as_real(x.resolve_conj()) if x.is_complex() else x)
    rows = rows.detach().reshape(-1).float()
    weights = _irregular(len(rows) * (SKETCH_LENGTH - 1), x.device).view(
        SKETCH_LENGTH - 1, len(rows)
    )
    return torch.cat([(weights * rows).sum(1), torch.linalg.vector_norm(rows)[None]])


def _shortened(x: Tensor) -> Tensor:
    """A weighted sum of each row of a large float matrix. Any other tensor is returned as it is."""
    if x.numel() <= _SMALL or x.ndim < 2 or not x.is_floating_point() or x.dtype.itemsize == 1:
        return x
    width = x.shape[-1]
    return torch.mv(x.detach().reshape(-1, width), _irregular(width, x.device).to(x.dtype))


def _irregular(count: int, device: torch.device) -> Tensor:
    """Numbers between -0.5 and 0.5 that follow no pattern, and use no random generator."""
    waves = torch.arange(1, count + 1, dtype=torch.float32, device=device).sin()
    return (waves * 43.7585).sin() * 0.5


def _signed(number: int) -> int:
    return number - (1 << 31)
