"""The sizes and limits that a host's engines share: `Tuning` in tuner.h.

They bound what a call may do. Within them, the engine times its ways on the program's own calls.
"""

from typing import NamedTuple

from . import native

# `Way` in tuner.h
WAYS = ("plain", "pipeline", "long_pipeline", "one_shot", "streamed", "demoted", "uncached")

SLOT_BYTES = 3 << 20  # Two for each rank.
CHUNK_BYTES = 512 << 10  # Fewer steps, against staying in the caches.
CELL_BYTES = 32 << 10  # The least worth a step, for each peer.
PIECE_BYTES = 32 << 10  # For the pipeline of two ranks: about a first-level cache.
LANE_BYTES = 32 << 10  # The least worth a thread.
# A result that fits a rank's share of the caches is likely to be read from them. Beyond this size
# it is not, whatever they hold: a virtual machine's are its neighbours' too.
UNCACHED_BYTES = 8 << 20
# What a rank may read from all its peers together to save a step: normally, and when ranks
# outnumber cores, so that a step costs context switches.
ONE_SHOT_BYTES, CROWDED_ONE_SHOT_BYTES = 16 << 10, 64 << 10
DIRECT_BYTES = 1 << 10  # A smaller shared tensor is copied through the slots, which saves a step.


class Tuning(NamedTuple):
    chunk_bytes: int
    piece_bytes: int
    one_shot_bytes: int
    lane_bytes: int
    uncached_bytes: int
    lanes: int
    ways: int
    apart: bool
    direct_bytes: int


def ways(crowded: bool) -> list[str]:
    """Where ranks outnumber cores, a time says more of the scheduler than of a way."""
    return ["plain"] if crowded else [w for w in WAYS if w != "demoted" or native.core.CAN_DEMOTE]


def tuning(size: int, lanes: int, crowded: bool, caches: list[int]) -> Tuning:
    """`caches` has the bytes of each last-level cache of the ranks' cores."""
    return Tuning(
        chunk_bytes=min(SLOT_BYTES, max(CHUNK_BYTES, CELL_BYTES * (size - 1))),
        piece_bytes=PIECE_BYTES,
        one_shot_bytes=(CROWDED_ONE_SHOT_BYTES if crowded else ONE_SHOT_BYTES) // (size - 1),
        lane_bytes=LANE_BYTES,
        uncached_bytes=min(UNCACHED_BYTES, sum(caches) // size or UNCACHED_BYTES),
        lanes=max(1, lanes),
        ways=sum(1 << WAYS.index(way) for way in ways(crowded)),
        apart=len(caches) > 1,
        direct_bytes=DIRECT_BYTES,
    )
