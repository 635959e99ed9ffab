"""A rank's heap: the part of the segment that holds its shared tensors. direct.h uses them.

The heaps are holes at the end of the segment's file, and take no memory until a block is allocated.
Nothing is mapped before this rank's first shared tensor.
"""

import bisect
import contextlib
import errno
import mmap
import os
import re
import threading
import weakref
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from . import native

if TYPE_CHECKING:
    from ..._core import Engine

CONTAINER_LIMIT, MEMORY = Path("/sys/fs/cgroup/memory.max"), Path("/proc/meminfo")
_ALIGNMENT = 2 << 20  # Of a heap, in the file. It is a multiple of every page size.


def heap_bytes(size: int) -> int:
    """A rank's share of the memory of this host or container, in a segment of `size` ranks."""
    memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    with contextlib.suppress(OSError, ValueError):  # It is absent, or "max", if there is no limit.
        memory = min(memory, int(CONTAINER_LIMIT.read_text()))
    return memory // size // _ALIGNMENT * _ALIGNMENT


class Block(NamedTuple):
    start: int
    end: int


class Heap:
    """Each tensor keeps its heap mapped, so it stays valid after its group has gone."""

    def __init__(self, engine: "Engine", after: int, rank: int, size: int, nbytes: int) -> None:
        """Map `size` heaps of `nbytes`, which follow the first `after` bytes of the segment."""
        offset = -(-after // _ALIGNMENT) * _ALIGNMENT
        mapped = engine.map_heaps(offset, nbytes)
        weakref.finalize(self, native.core.unmap, mapped, size * nbytes).atexit = False
        self._address, self._offset = mapped + rank * nbytes, offset + rank * nbytes
        self._nbytes, self._size, self._process = nbytes, size, os.getpid()
        self._lock = threading.Lock()
        self._blocks: list[Block] = []  # Those in use, in rising order.
        self._freed: deque[Block] = deque()  # A tensor may go at any time, even under the lock.

    def empty(self, descriptor: int, like: Tensor) -> Tensor:
        """Return a tensor of the shape and dtype of `like`, which is contiguous and not empty.

        Its pages are allocated now, so using them cannot raise SIGBUS.
        """
        # The kernel never refuses pages for a memfd: it would kill a process to get them.
        found = re.search(r"MemAvailable: *(\d+) kB", MEMORY.read_text())
        if found and like.nbytes * self._size > (free := int(found[1]) << 10):
            raise OSError(errno.ENOMEM, f"the host has {free} bytes left for {self._size} ranks")
        block = self._take(-(-like.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE)
        memory = native.core.memory_at(self._address + block.start, like.nbytes)
        weakref.finalize(memory, self._free, block).atexit = False
        os.posix_fallocate(descriptor, self._offset + block.start, block.end - block.start)
        storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        made = torch.empty(0, dtype=like.dtype, device="cpu")
        return made.set_(storage, 0, like.shape, like.stride())

    def _take(self, nbytes: int) -> Block:
        """The first gap that is large enough."""
        with self._lock:
            while self._freed:
                del self._blocks[bisect.bisect_left(self._blocks, self._freed.pop())]
            start = 0
            for index, after in enumerate([*self._blocks, Block(self._nbytes, self._nbytes)]):
                if after.start - start >= nbytes:
                    self._blocks.insert(index, block := Block(start, start + nbytes))
                    return block
                start = after.end
            used = sum(block.end - block.start for block in self._blocks)
        raise OSError(errno.ENOMEM, f"it holds {used} of the {self._nbytes} bytes that it may have")

    def _free(self, block: Block) -> None:
        if os.getpid() == self._process:  # A forked child shares its parent's pages.
            native.core.give_back(self._address + block.start, block.end - block.start)
            self._freed.append(block)
