"""With activation checkpointing, the memory of freed tensors goes back to the system."""

import ctypes
import platform
from unittest import mock

import pytest
from torch.utils.checkpoint import checkpoint

from all_reduce_hbm.tp import blocks, trimming
from support import private_bytes, require, taking

from .small import batch, small_pair

BLOCK_BYTES, BLOCKS = 100_000, 1000  # Too small for malloc to give each a mapping of its own.


def leave_holes(libc):
    """Use some memory, and free all but a little of it. Returns the blocks that remain."""
    found = [libc.malloc(BLOCK_BYTES) for _ in range(BLOCKS)]
    for address in found:
        ctypes.memset(address, 1, BLOCK_BYTES)
    found.sort()
    kept = [*found[::50], found[-1]]
    for address in set(found) - set(kept):
        libc.free(address)
    return kept


def holes_go(is_needed):
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    with mock.patch.object(trimming, "_needed", 1 << 40 if is_needed else 0):
        trimming.keep_near_need()
        kept, before = leave_holes(libc), private_bytes()
        trimming.keep_near_need()
        returned = before - private_bytes()
    [libc.free(address) for address in kept]
    assert (returned > 0.8 * BLOCKS * BLOCK_BYTES) != is_needed


@pytest.mark.parametrize("is_needed", [False, True], ids=["a new peak", "below the peak"])
def test_holes_are_given_back_only_to_avoid_a_new_peak(on, is_needed):
    require(platform.libc_ver()[0] == "glibc", "needs glibc")
    on("shm", 2, holes_go, is_needed)


@taking("shm")
def trims(checkpoints):
    model = small_pair()[1].train()
    with mock.patch.object(blocks, "keep_near_need") as keep:
        for _ in range(2):
            y = checkpoint(model, batch(), use_reentrant=False) if checkpoints else model(batch())
            y.sum().backward()
    assert keep.called == checkpoints


@pytest.mark.parametrize("checkpoints", [False, True])
def test_only_a_checkpointed_model_pays_for_it(on, checkpoints):
    on("shm", 2, trims, checkpoints)
