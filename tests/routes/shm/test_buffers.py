"""`ar.empty` on the `shm` route: direct calls, mixed ones, and the life of the memory."""

import gc
import itertools
import os
import random
import resource
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import all_reduce_hbm as ar
from oracle import COLLECTIVES, FLOATS, INTEGERS, answer, assert_same, data, reduced
from ranks import Ranks, my_rank
from routes.shm.test_faults import shm_route
from routes.test_collectives import random_options
from support import direct_calls, shared, taking


def view_in_heap(x, lead):
    return shared(torch.cat([x.new_zeros(lead), x.view(-1)]))[lead:].view(x.shape)


@taking("shm")
def random_calls(collective, threads):
    from all_reduce_hbm.routes.shm.tuning import UNCACHED_BYTES  # As this world has set it.

    rank, size = dist.get_rank(), dist.get_world_size()
    chance = random.Random(f"{collective} {size}")
    torch.set_num_threads(threads)
    for seed, dtype in enumerate(FLOATS * 3 + INTEGERS):
        shape = [chance.choice([1, 3]), chance.choice([1, 5, 333, 70_001 if threads > 1 else 4099])]
        options = random_options(collective, shape, dtype, size, chance)
        xs = [data(peer, shape, dtype, seed) for peer in range(size)]
        known = {name: options[name] for name in ("op", "dim") if name in options}
        expected = answer(collective, xs, rank, root=options.get("src", 0), **known)
        for form in ("shared", "in place", "new"):
            x, before = view_in_heap(xs[rank], 3 * rank), direct_calls()
            if form == "in place" and x.shape != expected.shape:
                continue
            outs = {"shared": view_in_heap(torch.zeros_like(expected), rank), "in place": x}
            y = getattr(ar, collective)(x, out=outs.get(form), **options)
            assert_same(y, expected, f"{form} {shape} {dtype} {options}")
            assert form == "in place" or torch.equal(x, xs[rank])
            if not (collective == "all_reduce" and form == "new" and size > 2):
                pulls = collective == "reduce_scatter" or (form == "new" and "src" not in options)
                swaps_slots = pulls and size == 2 and max(x.nbytes, y.nbytes) <= UNCACHED_BYTES
                assert direct_calls() == before + (not swaps_slots)
    torch.set_num_threads(1)


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize(
    ("size", "threads"), [(2, 1), (3, 1), pytest.param(2, 2, marks=pytest.mark.slow)]
)
def test_views_of_shared_tensors_go_directly_and_keep_their_bits(on, size, threads, collective):
    on("tiny", size, random_calls, collective, threads)


@taking("shm")
def mixed(collective, count):
    """Every choice of who shares its input and its output, with the tuner's trials in between."""
    rank, size = dist.get_rank(), dist.get_world_size()
    options = {"src": 1} if collective == "broadcast" else {}
    kinds = [(False, False), (True, False), (True, True), (False, True)]
    for seed, choice in enumerate(list(itertools.product(kinds, repeat=size))[:: size - 1]):
        xs = [data(peer, (size, count), seed=seed) for peer in range(size)]
        expected, (shares_x, shares_out) = answer(collective, xs, rank, root=1), choice[rank]
        out = shared(torch.zeros_like(expected)) if shares_out else None
        y = getattr(ar, collective)(shared(xs[rank]) if shares_x else xs[rank], out=out, **options)
        assert_same(y, expected, str(choice))


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize(("kind", "size", "count"), [("tiny", 3, 700), ("shm", 2, 50_000)])
def test_ranks_may_mix_shared_and_ordinary_tensors(on, kind, size, count, collective):
    on(kind, size, mixed, collective, count)


@taking("shm")
def own_blocks():
    rank, xs = dist.get_rank(), [data(peer, (2, 5000)) for peer in range(2)]
    whole, before = shared(xs[rank]), direct_calls()
    ar.reduce_scatter(whole, out=whole[rank : rank + 1])
    ar.all_gather(whole[rank : rank + 1], out=whole)
    assert_same(whole, reduced(xs))
    assert direct_calls() == before + 2


def test_the_smaller_tensor_may_be_the_ranks_block_of_the_larger(on):
    on("tiny", 2, own_blocks)


@taking("shm")
def pushed_again_and_again(collective):
    """Long enough for the tuner to try each way, with an input that overlaps the output too."""
    rank, size = dist.get_rank(), dist.get_world_size()
    out, before = ar.empty(size * (size if collective == "all_gather" else 1), 999), direct_calls()
    for seed in range(30):
        xs = [data(peer, (size, 999), seed=seed) for peer in range(size)]
        x = out[-size:].copy_(xs[rank]) if seed >= 25 else xs[rank]
        assert_same(getattr(ar, collective)(x, out=out), answer(collective, xs, rank))
    assert direct_calls() >= before + 25


@pytest.mark.parametrize("collective", ["all_gather", "all_to_all"])
@pytest.mark.parametrize("size", [2, 3])
def test_an_ordinary_input_is_written_straight_to_shared_outputs(on, size, collective):
    on("tiny", size, pushed_again_and_again, collective)


def of_another_group():
    pair, xs = dist.new_group(), [data(peer, (5000,)) for peer in range(2)]
    x, before = shared(xs[dist.get_rank()], pair), direct_calls()
    with taking("shm"):
        assert_same(ar.all_reduce(x), reduced(xs))
    assert direct_calls() == before
    dist.barrier()
    dist.destroy_process_group(pair)
    del pair
    gc.collect()
    assert_same(ar.all_reduce(x, out=x), reduced(xs))


def test_a_tensor_is_an_ordinary_one_to_other_groups_and_outlives_its_own(on):
    on("shm", 2, of_another_group)


def as_torch_empty():
    for size in [(2, 3), ((2, 3),), (torch.Size([4]),), ((),), (0, 5)]:
        for dtype in (None, torch.bfloat16, torch.complex64, torch.bool):
            ours, theirs = ar.empty(*size, dtype=dtype), torch.empty(*size, dtype=dtype)
            assert (ours.shape, ours.stride()) == (theirs.shape, theirs.stride())
            assert (type(ours), ours.dtype, ours._base) == (torch.Tensor, theirs.dtype, None)
    with torch.device("meta"):
        assert ar.empty(3).is_meta
    with pytest.raises(RuntimeError, match="negative dimension"):
        ar.empty(-1)
    compiled = torch.compile(lambda x: ar.empty(3).copy_(x) + 1, fullgraph=True, backend="eager")
    assert compiled(torch.ones(3)).tolist() == [2, 2, 2]


def test_it_takes_what_torch_empty_takes(on):
    on("shm", 2, as_torch_empty)


def segment_bytes():
    """Both ranks' pages, once both have come this far."""
    dist.barrier()
    used = os.fstat(shm_route().segment.descriptor).st_blocks * 512
    dist.barrier()
    return used


def returned():
    ar.empty(1)
    before, x = segment_bytes(), ar.empty(32 << 20, dtype=torch.uint8)
    address, view = x.data_ptr(), x[5:].fill_(7)
    del x
    assert segment_bytes() == before + (64 << 20)
    if os.fork() == 0:  # As a DataLoader worker may, it drops its copy of the tensor.
        del view
        os._exit(0)
    os.wait()
    assert (view == 7).all()
    del view
    assert segment_bytes() == before
    assert ar.empty(32 << 20, dtype=torch.uint8).data_ptr() == address


def test_the_memory_returns_when_the_last_view_goes(on):
    on("shm", 2, returned)


def blocks_never_overlap():
    chance, live = random.Random(dist.get_rank()), []
    for number in range(500):
        live.append((number, ar.empty(chance.choice([1, 1024, 1025, 9000])).fill_(number)))
        if chance.random() < 0.45:
            live.pop(chance.randrange(len(live)))
    assert all((x == number).all() for number, x in live)


def test_tensors_that_come_and_go_never_overlap(on):
    on("shm", 2, blocks_never_overlap)


def exhausted(limit):
    from all_reduce_hbm.routes.shm import heap

    heap.CONTAINER_LIMIT = limit
    ar.all_reduce(torch.ones(1))
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (64 << 20), resource.RLIM_INFINITY))
    with pytest.raises(torch.OutOfMemoryError, match="cannot get 4 bytes of shared memory"):
        ar.empty(1)
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    with pytest.raises(torch.OutOfMemoryError, match=r"rank \d cannot get .* left for 2 ranks"):
        ar.empty(1 << 46, dtype=torch.uint8)
    with pytest.raises(torch.OutOfMemoryError, match="of the 268435456 bytes that it may have"):
        ar.empty(300 << 20, dtype=torch.uint8)
    time.sleep(0.2 * my_rank())  # A rank that had lost its lock would now be taken for dead.
    x = shared(torch.ones(5000))
    with taking("shm"):
        assert (ar.all_reduce(x, out=x) == 2).all()


def test_running_out_is_an_error_and_the_group_goes_on(tmp_path):
    (tmp_path / "memory.max").write_text(f"{512 << 20}\n")
    with Ranks(2) as ranks:
        ranks.run(exhausted, tmp_path / "memory.max")


def until_it_fails(collective, in_place):
    """Keeps the tensors in this process, and uses them again as soon as a call has raised."""
    global kept
    out = shared(torch.ones(2, 8 << 20))
    x = out if in_place else shared(out)
    if collective == "all_gather":
        x = x[my_rank() : my_rank() + 1]
    kept = [x, out]
    shm_route().set_timeout(0.3)
    with pytest.raises(ar.CollectiveError):  # noqa: PT012
        while True:
            x.fill_(1)
            y = getattr(ar, collective)(x, out=out)
            assert y.min() == y.max() == 1 + (collective == "all_reduce")
    [each.fill_(5) for each in kept]
    with pytest.raises(ar.CollectiveError, match="has failed"):
        ar.empty(1)


def is_in_a_direct_call():
    return shm_route().engine.traffic()[0] % 2


def stop_inside_a_call():
    """Stop this process once it has made its offer, and its peer has had time to make one too."""

    def watch():
        while not (direct_calls() and is_in_a_direct_call()):
            time.sleep(0.0005)
        os.kill(os.getpid(), signal.SIGSTOP)

    ar.empty(1)
    threading.Thread(target=watch, daemon=True).start()


def untouched():
    return all(bool((each == 5).all()) for each in kept)


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("collective", ["all_reduce", "all_gather", "all_to_all"])
def test_a_rank_that_wakes_after_a_timeout_writes_nothing_and_gets_no_result(collective, in_place):
    with Ranks(2) as ranks:
        ranks.start(stop_inside_a_call, only=[1])
        ranks.start(until_it_fails, collective, in_place)
        ranks.results([0], deadline=60)
        ranks.results([1], deadline=60)
        ranks.signal(1, signal.SIGCONT)
        ranks.results([1], deadline=60)
        assert ranks.run(untouched) == [True, True]
