"""Inputs that differ on every rank, with answers worked out without any collective."""

import torch
from torch import Tensor

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")


def sample(rank: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Small whole numbers, whose sums are exact in any order and any float dtype."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(-3, 4, shape, generator=generator, dtype=torch.int8).to(dtype)


def answer(
    collective: str, rank: int, size: int, shape: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """What `rank` should get when every rank passes its `sample`. Broadcasts are from rank 0."""
    if collective == "broadcast":
        return sample(0, shape, dtype)
    inputs = (sample(peer, shape, dtype) for peer in range(size))
    if collective == "all_gather":
        return torch.cat(list(inputs))
    if collective == "all_to_all":
        return torch.cat([x.chunk(size)[rank] for x in inputs])
    total = sum(inputs, torch.zeros(shape, dtype=dtype))
    return total if collective == "all_reduce" else total.chunk(size)[rank]
