"""Seeded random calls on overlapping groups and shared tensors, with every result checked."""

import argparse
import functools
import random
import time

import torch
import torch.distributed as dist

import all_reduce_hbm as ar
from oracle import COLLECTIVES, FLOATS, answer, assert_same, data
from ranks import Ranks
from support import shared as in_heap
from support import taking

GROUPS = [[0, 1, 2, 3], [0, 1], [2, 3], [1, 2], [0, 2, 3], [0, 1, 3]]
DTYPES = [*FLOATS, torch.int8, torch.int16, torch.int32, torch.int64]
# In bytes: a cache line, streaming, one shot for each group size, a cell, and the chunks.
SMALL = [0, 64, 256, 4096, 8 << 10, 16 << 10]
LARGE = [(64 << 10) // 3, 32 << 10, 64 << 10, (512 << 10) // 3, 128 << 10, 512 << 10, 1 << 20]
STOCK_BYTES = 2 * 4 * max(LARGE) + (1 << 20)  # Doubled, for each of 4 ranks, from a random start.


@functools.cache
def stock(rank, dtype):
    return data(rank, (STOCK_BYTES // dtype.itemsize,), dtype)


def soak(calls, seed):
    """Every rank draws every call, and makes those of its groups. Returns how many it made."""
    rank, made = dist.get_rank(), 0
    shared, own = random.Random(seed), random.Random(f"{seed} {rank}")
    for number in range(calls):
        group, collective = shared.choice(GROUPS), shared.choice(COLLECTIVES)
        dtype, rows = shared.choice(DTYPES), shared.choice([1, 1, 1, 3])
        nbytes = shared.choice(LARGE if shared.random() < 0.01 else SMALL) * shared.choice(
            [1, 1, 1, 2]
        )
        width = max(0, nbytes // dtype.itemsize // rows + shared.randint(-2, 2))
        shape, options, root = [rows, width], {}, shared.randrange(len(group))
        if collective in ("all_gather", "reduce_scatter"):
            options["dim"] = shared.choice([0, -1])
        if collective in ("reduce_scatter", "all_to_all"):
            shape[options.get("dim", 0)] *= len(group)
        if "reduce" in collective:
            options["op"] = shared.choice(
                ["sum", "sum", "max", "min"] + ["avg"] * (dtype in FLOATS)
            )
        start, in_place = shared.randrange(10_000), shared.random() < 0.5
        sharers = shared.choice([(), (), group, group, group[:1], group[1:]])
        if rank not in group:
            continue
        xs = [stock(peer, dtype)[start : start + shape[0] * shape[1]].view(shape) for peer in group]
        expected = answer(collective, xs, group.index(rank), root=root, **options)
        x = xs[group.index(rank)].clone()
        if rank in sharers:  # A view that starts at another place on each rank.
            lead = x.new_zeros(own.randrange(70))
            x = in_heap(torch.cat([lead, x.view(-1)]), group)[len(lead) :].view(shape)
        if collective == "broadcast":
            options["src"] = group[root]
        if in_place and collective in ("all_reduce", "all_to_all", "broadcast"):
            options["out"] = x
        elif rank in sharers and own.random() < 0.8:
            options["out"] = ar.empty(expected.shape, dtype=dtype, ranks=group)
        if own.random() < 0.002:
            time.sleep(own.random() * 0.005)
        with taking("shm"):
            result = getattr(ar, collective)(x, ranks=group, **options)
        assert_same(result, expected, f"in call {number}: {collective} {group} {dtype} {shape}")
        made += 1
    return made


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments, began = parser.parse_args(), time.monotonic()
    with Ranks(4) as ranks:
        counts = ranks.run(
            soak, arguments.calls, arguments.seed, deadline=60 + arguments.calls / 100
        )
    seconds = time.monotonic() - began
    print(f"{arguments.calls} calls, no wrong element, {seconds:.0f} s; by rank: {counts}")
