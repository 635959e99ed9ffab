"""Tensors that all ranks of a group can see."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ._torch.calls import are_transforms_active, is_tracing
from .core.group import Ranks, members_of
from .core.registry import communicator_of


def empty(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    ranks: Ranks = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """Like `torch.empty`, but on the `shm` route the tensor lies in the group's shared memory.

    A collective of that group on such tensors, or on contiguous views of them, then reads and
    writes the peers' tensors directly. All members call. The tensor's memory returns when it goes.

    Args:
        size: The shape, as several integers or as one sequence.
        dtype: The type of the elements; by default, torch's default.
        ranks: The group, named as in the collectives that will use the tensor.
        device: By default, torch's default device. Only CPU tensors are shared.

    Raises:
        torch.OutOfMemoryError: The rank's shared memory is used up. The group still works.
    """
    members = members_of(ranks)
    traced = is_compiling() or is_tracing() or are_transforms_active()
    if not traced and members.size > 1 and torch.empty(0, device=device).is_cpu:
        like = torch.empty(*size, dtype=dtype, device="meta")  # type: ignore[arg-type]
        communicator = communicator_of(members)
        agreement = communicator.agreement()
        communicator.failure.repeat()  # After a failure, a late peer may write to any free block.
        if agreement.shm and not agreement.apart and like.numel():
            return agreement.shm.empty(like)
    return torch.empty(*size, dtype=dtype, device=device)  # type: ignore[arg-type]
