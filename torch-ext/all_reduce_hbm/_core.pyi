"""The native core, built from all_reduce_hbm_cpu/python/binding.cpp.

Tensors are passed as addresses. A method that returns False has failed: see `Engine.failure`.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

PROTOCOL: int
MAX_RANKS: int
CAN_DEMOTE: int

def sealed_memfd(nbytes: int, /) -> int: ...
def use_torch(**names: object) -> None:
    """See core/replay.py and tensors.h."""

def memory_at(address: int, nbytes: int, /) -> memoryview: ...
def give_back(address: int, nbytes: int, /) -> None:
    """Free these pages of a heap. They read as zeros afterwards."""

def unmap(address: int, nbytes: int, /) -> None: ...
def header_bytes(size: int, /) -> int: ...
def isa(index: int, /) -> str | None:
    """The instruction sets that this CPU has, best first; None past the last."""

class Courier:
    """Sends and receives. It keeps a transfer and its `owner` alive until the transfer is done."""

    def __init__(self, engine: Engine, address: int, ring_bytes: int, /) -> None: ...
    @staticmethod
    def area_bytes(size: int, ring_bytes: int, /) -> int: ...
    def send(self, owner: object, x: int, nbytes: int, peer: int, tag: int, /) -> bytearray | None:
        """The transfer, or None if it is already done."""
    def receive(self, owner: object, out: int, nbytes: int, peer: int, tag: int, /) -> bytearray:
        """A negative `peer` is any rank."""
    def poll(self, transfer: bytearray, /) -> bool: ...
    def wait(self, transfer: bytearray, seconds: float, last: bool, /) -> tuple[int, int] | None:
        """The peer and the message's size, or None. Only a `last` wait fails by taking too long."""
    def catch_up(self) -> bool:
        """Take in what has arrived, and return whether any transfer is still open."""
    def unreceived(self, peer: int, /) -> tuple[int, bool]:
        """How many finished sends the peer has not received, and whether it lives."""
    def serve(self) -> None: ...
    def close(self) -> None: ...
    def failure(self) -> tuple[int, int, bytes]:
        """The fault, the rank that reported it, and a flag for each rank that it blames."""

class Engine:
    def __init__(
        self,
        *,
        segment: object,
        address: int,
        descriptor: int,
        rank: int,
        size: int,
        slot_bytes: int,
        tuning: bytes,
        timeout: float,
        crowded: bool,
        isa: str,
        openmp: tuple[int, ...],
        count_threads: Callable[[], int],
        long_wait: float,
        say_long_wait: Callable[[bytes, int, bytes, float], None],
    ) -> None: ...
    def run(
        self,
        plan: bytes,
        x: int = 0,
        out: int = 0,
        fresh: bool = False,
        residual: int = 0,
        weight: int = 0,
        normed: int = 0,
        /,
    ) -> bool: ...
    def run_uneven(self, plan: bytes, x: int, out: int, spans: bytes, /) -> bool: ...
    def reduce_rows(
        self,
        *,
        first: int,
        rank_stride: int,
        in_stride: int,
        out: int,
        out_stride: int,
        rows: int,
        row_bytes: int,
        type: int,
        op: int,
    ) -> bool: ...
    def post(self) -> None: ...
    def wait(self) -> bool: ...
    def abandon(self) -> None: ...
    def set_timeout(self, seconds: float, /) -> None: ...
    def failure(self) -> dict[str, Any]:
        """The `fault`, its `reporter`, the call's `number`, `flags` for the blamed ranks, all
        ranks' `fingerprints`, and the `dispute` of an uneven all-to-all."""

    def traffic(self) -> tuple[int, int, int]:
        """Steps taken, and bytes written to and read from the segment."""

    def map_heaps(self, offset: int, nbytes: int, /) -> int:
        """Map a heap of `nbytes` for each rank, from `offset` in the segment. Return the address,
        which must stay mapped for as long as the engine runs calls."""

    def direct_calls(self) -> int:
        """How many calls have worked on the peers' tensors directly."""

    def usage(self) -> tuple[int, int, int]:
        """The latest collective's way and lanes, and the parallel regions of all lanes so far."""

class Replays:
    """See core/replay.py. `tensors` is x, and optionally out, residual and weight."""

    def __init__(self, live_groups: object, group_type: type, spelling: object, /) -> None: ...
    def key(self, request: object, /, *tensors: object) -> bytes | None: ...
    def knows(self, request: object, /, *tensors: object) -> bool | None: ...
    def run(self, request: object, /, *tensors: object) -> Any: ...
    def remember(self, **entry: object) -> None: ...
    def forget(self, owner: object, /) -> None:
        """The entries of this owner; for None, all."""

    def count(self) -> int: ...

class Decode:
    """Kernels for a few tokens. Each makes new tensors, or returns None and leaves the call to
    torch: unless all are contiguous CPU tensors of one dtype (bf16, fp16 or fp32) and the shapes
    given here, and nothing in torch would follow the call.

    In `operands` an RMSNorm is its weight and eps, and a linear layer its weight and bias or None.
    Each of the last two may be a `Part` from decode/step.py, and the weight's rows may lie apart.
    """

    def __init__(
        self,
        *,
        isa: int,
        parallel: int,
        count_threads: Callable[[], int],
        guards: tuple[Callable[[], bool], ...],
    ) -> None: ...
    def linear(self, x: object, weight: object, bias: object, /) -> Tensor | None:
        """`F.linear`."""

    def gate(self, x: object, /, *operands: object) -> Tensor | None:
        """silu(gate(norm(x))) * up(norm(x)), for the operands norm, gate and up."""

    def finish(self, x: object, attended: object, /, *operands: object) -> Tensor | None:
        """y + sum(down(`gate`(y))), where y = x + sum(out(attended)), and a sum is over the ranks.

        The operands are those of `gate`, then out and down, whose biases are added after the sums,
        and then the `summing` of each, from decode/step.py.
        """

    def hold(self, facts: tuple[object, ...], /) -> bool:
        """Whether each owner, key and value that `facts` lists in a row still go together.

        The value is the owner's type for the key None, and its length for `...`. Else it is a
        dict's entry or another owner's attribute, with None for one that is absent. A class's
        `vars` must lack the key.
        """

    def project(
        self, x: object, width: int, cos: object, sin: object, /, *operands: object
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """The rotated queries and keys, and the values, each [batch, heads, 1, width].

        `x` is [batch, 1, hidden], and `cos` and `sin` are [batch or 1, 1, width]. The operands are
        x's norm, the three linear layers, and perhaps the norms of a query and of a key.
        """

    def attend(
        self, query: object, keys: object, values: object, mask: object, scale: float, /
    ) -> Tensor | None:
        """Attention: [batch, heads, 1, width] to [batch, 1, heads * width]. `keys` and `values` are
        [batch, KV heads, positions, width], and `mask` is None or [batch, 1, 1, positions] bool."""
