"""What the `shm` route promises beyond the others: its bits, its sizes, its memory."""

import os
import platform
import threading
import time
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist

import all_reduce_hbm as ar
from all_reduce_hbm import collectives
from all_reduce_hbm.routes.shm import native
from oracle import FLOATS, INTEGERS, answer, assert_same, bits, data, reduced
from ranks import Ranks, my_rank, tiny_slots
from support import taking

ISAS = {"x86_64": ["avx512", "avx2"], "aarch64": ["neon"]}.get(platform.machine(), [])


def every_bit_pattern():
    """Returns the bits, so that the caller can compare NaNs across ranks and instruction sets."""
    rank, size = dist.get_rank(), dist.get_world_size()
    results = []
    for dtype in FLOATS + INTEGERS:
        xs = [data(peer, (size * 4099,), dtype, kind="bits") for peer in range(size)]
        if dtype in FLOATS:
            tiny = torch.finfo(dtype).tiny
            edges = torch.tensor([0.0, -0.0, tiny / 4, -tiny, torch.inf, -torch.inf], dtype=dtype)
            for peer, x in enumerate(xs):
                x[:216] = edges.repeat_interleave(6**peer).repeat(36 // 6**peer)
        for op in ["sum", "max", "min"] + ["avg"] * (dtype in FLOATS):
            expected = reduced(xs, op)
            torch.set_flush_denormal(rank == 1)
            with taking("shm"):
                whole, start = ar.all_reduce(xs[rank], op=op), ar.all_reduce(xs[rank][3:40], op=op)
                own = ar.reduce_scatter(xs[rank], op=op)
            torch.set_flush_denormal(False)
            assert_same(whole, expected, f"{dtype} {op}")
            assert torch.equal(bits(start), bits(whole[3:40]))
            assert torch.equal(bits(own), bits(whole.chunk(size)[rank]))
            results.append(bits(whole).numpy().tobytes())
    return results


def every_tail():
    """Each length up to two batches of the widest vectors, with the bytes after it untouched."""
    rank, size = dist.get_rank(), dist.get_world_size()
    for dtype in (torch.bfloat16, torch.float16, torch.int8):
        xs = [data(peer, (520 // dtype.itemsize,), dtype) for peer in range(size)]
        expected = reduced(xs)
        with taking("shm"):
            for count in range(len(expected)):
                x = xs[rank].clone()
                ar.all_reduce(x[:count], out=x[:count])
                assert torch.equal(x, torch.cat([expected[:count], xs[rank][count:]])), count


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("isa", [*ISAS, "portable"])
def test_each_instruction_set_gives_the_promised_bits(on, isa, size):
    if isa not in native.isas():
        pytest.skip(f"this CPU has no {isa}")
    assert native.isas(isa)[0] == isa
    with Ranks(size, env={"ALL_REDUCE_HBM_ISA": isa}, setup=tiny_slots) as ranks:
        results = ranks.run(every_bit_pattern)
        ranks.run(every_tail)
    assert results == [on("shm", size, every_bit_pattern)[0]] * size


def sizes_round_thresholds():
    rank, size = dist.get_rank(), dist.get_world_size()
    thresholds = [
        64,
        8 << 10,
        (16 << 10) // (size - 1),
        (64 << 10) // (size - 1),
        32 << 10,
        192 << 10,
        512 << 10,
        (512 << 10) // (size - 1) * size,
        8 << 20,
        16 << 20,
    ]
    stock = [data(peer, (max(thresholds) // 2 + 8,), torch.bfloat16) for peer in range(size)]
    for count in [bytes // 2 + step for bytes in thresholds for step in (-1, 0, 1)]:
        xs = [x[count % 7 :][:count] for x in stock]
        with taking("shm"):
            assert_same(ar.all_reduce(xs[rank]), reduced(xs))
            assert_same(ar.all_gather(xs[rank]), torch.cat(xs))
            whole = [x[: count // size * size] for x in xs]
            assert_same(ar.all_to_all(whole[rank]), answer("all_to_all", whole, rank))
            assert_same(ar.broadcast(xs[rank][1:], count % size), xs[count % size][1:])
    odd = torch.frombuffer(bytearray(4001), dtype=torch.float32, offset=1).fill_(rank + 1)
    assert odd.data_ptr() % 4
    assert (ar.all_reduce(odd, out=odd) == size * (size + 1) / 2).all()


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_sizes_round_each_threshold_and_an_unaligned_address(on, size):
    on("shm", size, sizes_round_thresholds)


def segment_bytes():
    maps = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in maps if "memfd:all_reduce_hbm" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def beyond_32_bits():
    period = 1 << 20
    patterns = [data(peer, (period + 1,), torch.uint8) for peer in range(2)]
    x = torch.from_numpy(numpy.tile(patterns[dist.get_rank()].numpy(), 4097))  # On huge pages.
    assert x.numel() > 2**32
    with taking("shm"):
        ar.all_reduce(x, out=x)
    expected = reduced(patterns)
    assert all(numpy.array_equal(row, expected.numpy()) for row in x.view(4097, -1).numpy())
    return segment_bytes()


@pytest.mark.slow
def test_more_than_2_to_the_32_elements_in_8_mib_a_rank():
    available = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) << 10
    if available < 11 << 30:
        pytest.skip("needs 11 GiB of memory")
    with Ranks(2) as ranks:
        assert all(0 < mapped <= 2 * (8 << 20) for mapped in ranks.run(beyond_32_bits))


def many_ranks():
    from torch.testing._internal.distributed.fake_pg import FakeProcessGroup  # noqa: F401

    # The engine needs only the store. gloo would spend minutes on 2016 connections.
    store = dist.FileStore(f"{os.environ['RANKS_FOLDER']}/store", -1)
    rank, size = my_rank(), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("fake", store=store, rank=rank, world_size=size)
    for count in (1, 300):
        xs = [data(peer, (size * count,), torch.bfloat16) for peer in range(size)]
        for collective in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all"):
            with taking("shm"):
                assert_same(getattr(ar, collective)(xs[rank]), answer(collective, xs, rank))
    return segment_bytes()


@pytest.mark.slow
def test_64_ranks():
    with Ranks(64, backend=None) as ranks:
        assert all(0 < mapped <= 64 * (8 << 20) for mapped in ranks.run(many_ranks))


def wait_beside_a_thread():
    ar.all_reduce(torch.ones(1))
    if dist.get_rank() == 1:
        dist.recv(torch.ones(1), 0)
    else:
        threading.Thread(target=lambda: (time.sleep(0.2), dist.send(torch.ones(1), 1))).start()
    with taking("shm"):
        return ar.all_reduce(torch.ones(1)).item()


def test_a_wait_releases_the_gil(on):
    assert on("shm", 2, wait_beside_a_thread) == [2, 2]


def replays():
    x = torch.ones(7, 3)
    for ranks in (None, [0, 1], dist.group.WORLD):
        ar.all_reduce(x, ranks)
        bind, collectives.bind = collectives.bind, None
        try:
            with taking("shm"):
                assert (ar.all_reduce(x, ranks) == 2).all()
        finally:
            collectives.bind = bind


def test_a_repeated_call_skips_the_python_checks(on):
    on("shm", 2, replays)


def alike_dtypes():
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    for dtype in sorted((d for d in dtypes if "torch.q" not in str(d)), key=str) * 2:
        xs = [data(peer, (16 * dtype.itemsize,), torch.uint8) & 1 for peer in range(2)]
        with taking("shm"):
            y = ar.all_gather(xs[dist.get_rank()].view(dtype))
        assert y.dtype == dtype
        assert_same(y.view(torch.uint8), torch.cat(xs))


def test_no_dtype_is_replayed_as_another(on):
    on("shm", 2, alike_dtypes)
