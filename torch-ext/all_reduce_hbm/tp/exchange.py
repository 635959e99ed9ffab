"""Small exchanges between the ranks of a sharded model, wherever its tensors lie."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._torch.calls import are_transforms_active
from .._torch.sharding import outside_transforms
from ..collectives import all_gather, broadcast
from ..core.group import Ranks, members_of
from ..errors import CollectiveError, by_rank, name_ranks
from .digests import checksum, quick_checksums, text_checksum

_NUMBERS = 6  # The most that a rank can bring to a meeting.
_TEXT_BYTES = 400
_ON_ALL = (
    "Every rank of the group must make the same calls. An operation on a sharded weight needs all "
    "its parts, so do it on all ranks, even if only one logs or saves the result."
)


def sendable(x: Tensor, ranks: Ranks) -> Tensor:
    """A group such as Trainium's takes no CPU tensors, yet models are sharded before they move."""
    return x.to(device_of(ranks)) if x.is_cpu else x


def device_of(ranks: Ranks) -> str:
    """Where the group takes small tensors: on the CPU if it can."""
    group = ranks.get_group() if isinstance(ranks, DeviceMesh) else ranks
    backends = dist.get_backend_config(group if isinstance(group, dist.ProcessGroup) else None)
    return "cpu" if "cpu:" in backends else backends.partition(":")[0]


def gathered(x: Tensor, ranks: Ranks, device: torch.device | str = "cpu") -> Tensor:
    """Each rank's `x` as a row."""
    return all_gather(sendable(x, ranks)[None], ranks).to(device)


def gathered_numbers(numbers: Sequence[int], ranks: Ranks) -> list[tuple[int, ...]]:
    """For each of these 32-bit numbers, its value on every rank."""
    table = gathered(torch.tensor(numbers, dtype=torch.int32, device="cpu"), ranks)
    return list(zip(*table.tolist(), strict=True))


def from_first(x: Tensor, ranks: Ranks) -> Tensor:
    return broadcast(sendable(x, ranks), members_of(ranks).ranks[0], ranks).to(x.device)


def meet(ranks: Ranks, purpose: str, *numbers: int) -> list[tuple[int, ...]]:
    """Raise on all ranks unless all have come for this purpose. Returns as `gathered_numbers`.

    `purpose` completes "rank 0 is about to". All meetings send the same number of bytes, so two
    that differ still pair up, and the group stays usable after the error.
    """
    if are_transforms_active():
        with outside_transforms():
            return meet(ranks, purpose, *numbers)
    padding = [0] * (_NUMBERS - len(numbers))
    try:
        purposes, *found = gathered_numbers([text_checksum(purpose), *numbers, *padding], ranks)
    except CollectiveError as error:
        raise type(error)(
            f"{error} (Rank {dist.get_rank()} was about to {purpose}. {_ON_ALL})"
        ) from error
    if differ(purposes):
        own = f"about to {purpose}".encode()[:_TEXT_BYTES].ljust(_TEXT_BYTES)
        columns = gathered_numbers(list(own), ranks)
        texts = [bytes(row).decode(errors="ignore").rstrip() for row in zip(*columns, strict=True)]
        said = by_rank(members_of(ranks).ranks, texts)
        raise RuntimeError(f"the ranks are out of step ({said}). {_ON_ALL}")
    return found[: len(numbers)]


def differ(values: Sequence[int]) -> bool:
    return len(set(values)) > 1


def name_odd(values: Sequence[int], ranks: Ranks) -> str:
    """Name the ranks whose value is not the first rank's."""
    pairs = zip(members_of(ranks).ranks, values, strict=True)
    return name_ranks(rank for rank, value in pairs if value != values[0])


def name_first(ranks: Ranks) -> str:
    return name_ranks(members_of(ranks).ranks[:1])


def agreed(x: Tensor, ranks: Ranks, purpose: str) -> Tensor:
    """The first rank's `x`. It is sent only if some rank's differs."""
    (checksums,) = meet(ranks, purpose, *quick_checksums([x]))
    return from_first(x.detach(), ranks) if differ(checksums) else x


def has_values(x: Tensor) -> bool:
    return not x.is_meta and x.layout == torch.strided and x.numel() > 0


@torch.no_grad()
def equalise(tensors: Iterable[Tensor], ranks: Ranks) -> None:
    """Give all ranks the first rank's values, sending only the tensors whose checksums differ."""
    if dense := [x for x in tensors if has_values(x)]:
        table = gathered_numbers([checksum(x) for x in dense], ranks)
        for x, checksums in zip(dense, table, strict=True):
            if differ(checksums):
                x.copy_(from_first(x.detach(), ranks))
