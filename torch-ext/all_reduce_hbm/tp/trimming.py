"""Has glibc give back the memory that freed tensors leave behind.

A freed tensor's hole is a little too small for the next of its size, which must be aligned anew,
and the small objects of autograd keep the holes apart. With activation checkpointing a process can
so keep every layer's activations, though it uses one layer's at a time.
"""

import contextlib
import ctypes
import platform
from pathlib import Path

_MALLOC_TRIM = ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None
_SPARE = 1 / 32  # Of the most that was needed.
_needed = 0


def trim() -> None:
    if _MALLOC_TRIM:
        _MALLOC_TRIM(0)


def keep_near_need() -> None:
    """Trim only to avoid a new peak, since what is given back must be faulted in again."""
    global _needed
    with contextlib.suppress(OSError):  # There may be no /proc.
        if _private_pages() > _needed * (1 + _SPARE):
            trim()
            _needed = max(_needed, _private_pages())


def _private_pages() -> int:
    _, resident, shared, *_ = Path("/proc/self/statm").read_bytes().split()
    return int(resident) - int(shared)
