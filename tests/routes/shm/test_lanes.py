"""The engine with many threads, and its ways. tests/native has the lanes under the sanitizers."""

import contextlib
import functools
import io
import json
import os
import platform
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import all_reduce_hbm as ar
from all_reduce_hbm import errors
from all_reduce_hbm.core.group import members_of
from all_reduce_hbm.core.registry import communicator_of
from all_reduce_hbm.routes.shm import native, placement, tuning
from oracle import COLLECTIVES, answer, assert_same, bits, data, reduced
from ranks import Ranks, my_rank
from support import command, require, taking

INTEL_OPENMP = Path(os.environ.get("INTEL", f"{sys.prefix}/intel"), "lib", "libiomp5.so")


def on_a_socket_each():
    os.sched_getaffinity = lambda _: range(8 * my_rank(), 8 * my_rank() + 8)


def usage(group=None):
    """The latest call's way and lanes, and the parallel regions so far."""
    way, lanes, regions = communicator_of(members_of(group)).agreement().shm.engine.usage()
    return tuning.WAYS[way], lanes, regions


@pytest.fixture(scope="module", params=[2, pytest.param(3, marks=pytest.mark.slow)])
def sockets(request):
    require(native.parallel_address(), "this torch has no OpenMP")
    with Ranks(request.param, setup=on_a_socket_each) as ranks:
        yield ranks


def every_collective(threads, way):
    """Returns the ways that were taken, and the bits of a norm, which has no exact answer."""
    rank, size = dist.get_rank(), dist.get_world_size()
    group, taken, lanes = dist.new_group(), set(), min(threads[:size])
    with mock.patch.multiple(tuning, ways=lambda _: [way], UNCACHED_BYTES=1 << 18):
        ar.all_reduce(torch.ones(1), group)
    xs = [data(peer, (3 * size, 50_001), torch.bfloat16) for peer in range(size)]
    wide = [x.view(3, -1) for x in xs]
    cases = [(name, xs, {}, answer(name, xs, rank)) for name in COLLECTIVES[:4]]
    cases += [("broadcast", xs, {"src": 1}, xs[1])]
    cases += [("all_gather", wide, {"dim": 1}, torch.cat(wide, 1))]
    cases += [("reduce_scatter", wide, {"dim": 1}, reduced(wide).chunk(size, 1)[rank])]
    for name, inputs, options, expected in cases:
        torch.set_num_threads(threads[rank])
        regions = usage(group)[2]
        with taking("shm"):
            result = getattr(ar, name)(inputs[rank], ranks=group, **options)
        torch.set_num_threads(1)
        assert usage(group)[1:] == (lanes, regions + (lanes > 1)), name
        assert_same(result, expected, name)
        taken.add(usage(group)[0])
    torch.set_num_threads(threads[rank])
    normed, hidden = ar.all_reduce_rmsnorm(xs[rank], None, xs[0][0], ranks=group)
    torch.set_num_threads(1)
    assert usage(group)[1] == lanes
    assert_same(hidden, reduced(xs))
    dist.destroy_process_group(group)
    return way in taken, bits(normed).numpy().tobytes()


@pytest.mark.parametrize(
    "way",
    [
        "streamed",
        *(pytest.param(w, marks=pytest.mark.slow) for w in tuning.WAYS if w != "streamed"),
    ],
)
def test_any_threads_and_any_way_give_the_same_bits_in_one_region(sockets, way):
    expected = sockets.run(every_collective, (1, 3, 1), "plain")[0][1]
    serves = sockets.size == 2 or way not in ("pipeline", "long_pipeline", "one_shot")
    for threads in ((3, 2, 4), (5, 5, 5), (1, 1, 1)):
        assert sockets.run(every_collective, threads, way) == [(serves, expected)] * sockets.size


def lanes_by_size():
    torch.set_num_threads(12)
    lanes = []
    for kib in (8, 127, 128, 192, 1024):
        ar.all_reduce(torch.empty(kib << 10, dtype=torch.uint8))
        lanes.append(usage()[1])
    torch.set_num_threads(1)
    return lanes


def test_lanes_grow_with_the_size_up_to_the_ranks_cores(sockets):
    assert sockets.run(lanes_by_size) == [[1, 1, 4, 6, 8]] * sockets.size


def ways_over_time(apart):
    group, size = dist.new_group(), dist.get_world_size()
    with mock.patch.object(placement, "last_caches", return_value=[1 << 25] * (1 + apart)):
        ar.all_reduce(torch.ones(1), group)
    xs, ways = [data(peer, (40_000,)) for peer in range(size)], []
    expected = reduced(xs)
    for _ in range(48):
        assert_same(ar.all_reduce(xs[my_rank()], group), expected)
        ways.append(usage(group)[0])
    dist.destroy_process_group(group)
    return ways


@pytest.mark.parametrize("apart", [False, True])
def test_ranks_try_the_ways_together_and_start_streamed_if_they_share_no_cache(sockets, apart):
    ways, *others = sockets.run(ways_over_time, apart)
    assert all(theirs == ways for theirs in others)
    assert (ways[0] == "streamed") == apart
    assert {"plain", "streamed"} <= set(ways)
    assert len(set(ways[:8])) == len(set(ways[-8:])) == 1


def steps_of_a_broadcast():
    group, x = dist.new_group(), data(1, (4096,))
    engine = communicator_of(members_of(group)).agreement().shm.engine
    assert_same(ar.broadcast(data(my_rank(), (4096,)), 1, group), x)
    found = usage(group)[0], engine.traffic()[0]
    dist.destroy_process_group(group)
    return found


def test_a_broadcast_starts_streamed_and_in_one_step_so_that_its_root_may_run_ahead(sockets):
    assert sockets.run(steps_of_a_broadcast) == [("streamed", 1)] * sockets.size


def reserved_pages():
    group, size = dist.new_group(), dist.get_world_size()
    with mock.patch("os.posix_fallocate", wraps=os.posix_fallocate) as reserve:
        ar.all_reduce(torch.ones(1), group)
    dist.destroy_process_group(group)
    header, area, rank = native.core.header_bytes, 2 * tuning.SLOT_BYTES, my_rank()
    own = [(header(rank), header(rank + 1) - header(rank)), (header(size) + rank * area, area)]
    assert [call.args[1:] for call in reserve.call_args_list] == [(0, 4096)] * (rank == 0) + own


def test_each_rank_allocates_its_own_counters_and_slots(sockets):
    sockets.run(reserved_pages)


def test_caches_and_nodes_are_read_from_the_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "CPUS", tmp_path)
    assert placement.last_caches(1 | 1 << 40) == []
    for core, node, shared in (
        (0, 0, "00,00000003"),
        (1, 0, "00,00000003"),
        (40, 1, "0300,00000000"),
    ):
        (tmp_path / f"cpu{core}/node{node}").mkdir(parents=True)
        for index, mask in ((2, f"{1 << core:x}"), (3, shared)):
            (folder := tmp_path / f"cpu{core}/cache/index{index}").mkdir(parents=True)
            (folder / "shared_cpu_map").write_text(f"{mask}\n")
            (folder / "size").write_text(f"{1 << 4 * index}K\n")
    assert placement.last_caches(0b11) == [4 << 20]
    assert placement.last_caches(0b11 | 1 << 40) == [4 << 20] * 2
    limits = [tuning.tuning(2, 1, False, c).uncached_bytes for c in ([], [4 << 20], [1 << 30])]
    assert limits == [tuning.UNCACHED_BYTES, 2 << 20, tuning.UNCACHED_BYTES]
    assert placement.nodes([0, 1, 40]) == [0, 1]


def forever():
    torch.set_num_threads(3)
    x = torch.zeros(1 << 20)
    try:
        with contextlib.redirect_stderr(io.StringIO()) as said:
            while True:
                ar.all_reduce(x, out=x)
    except (ar.CollectiveError, KeyboardInterrupt) as error:
        return repr(error), usage()[2] > 0, said.getvalue().splitlines()


def set_up(timeout):
    errors.LONG_WAIT_SECONDS = 1.5
    communicator_of(members_of(None)).agreement().shm.set_timeout(timeout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("theirs", "ours", "text"),
    [
        (signal.SIGKILL, None, "lost rank 1"),
        (signal.SIGSTOP, None, "waited 2 s for rank 1"),
        (signal.SIGSTOP, signal.SIGINT, "KeyboardInterrupt"),
    ],
)
def test_a_peer_that_fails_while_lanes_run_is_reported(theirs, ours, text):
    with Ranks(2, setup=on_a_socket_each) as ranks:
        ranks.run(set_up, 100 if ours else 2)
        ranks.start(forever)
        time.sleep(1)
        ranks.signal(1, theirs)
        if ours:
            time.sleep(0.2)
            ranks.signal(0, ours)
        ((error, in_lanes, notices),) = ranks.results([0], deadline=20)
        assert text in error
        assert in_lanes
        if "waited" in text:  # Several lanes wait, and one speaks.
            assert "has waited 1.5 s for rank 1" in notices[-1]
            assert len(set(notices)) == len(notices)


BOUND = """
import ctypes, json, os, sys, torch, torch.distributed as dist, all_reduce_hbm as ar
from all_reduce_hbm.core.group import members_of
from all_reduce_hbm.core.registry import communicator_of
from all_reduce_hbm.routes.shm import native, placement

rank, store, cores = int(sys.argv[1]), dist.FileStore(sys.argv[2], 2), json.loads(sys.argv[3])
torch.get_num_threads()
if os.environ.get("BY_HAND"):
    pin = lambda _: os.sched_setaffinity(0, [cores[native.openmp("omp_get_thread_num")()]])
    native.openmp("GOMP_parallel")(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(pin), None, 2, 0)
mask_of = placement.mask_of
placement.mask_of = lambda cores: mask_of(cores) << 4096 * rank  # As if on a socket each.
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
engine = communicator_of(members_of(None)).agreement().shm.engine
torch.set_num_threads(2)
x = torch.ones(1 << 20).add_(rank)
threads = set(os.listdir("/proc/self/task"))
assert (ar.all_reduce(x) == 3).all()
assert set(os.listdir("/proc/self/task")) <= threads, "another OpenMP started threads"
print(len(placement.home()), engine.usage()[1])
dist.destroy_process_group()
"""
BINDINGS = {
    "OMP_PROC_BIND": {"OMP_PROC_BIND": "true", "OMP_PLACES": "threads"},
    "threads set later": {"OMP_PROC_BIND": "true", "OMP_PLACES": "threads", "OMP_NUM_THREADS": "1"},
    "GOMP_CPU_AFFINITY": {"GOMP_CPU_AFFINITY": "{0} {1}"},
    "KMP_AFFINITY": {"KMP_AFFINITY": "granularity=fine,explicit,proclist=[{0},{1}]"},
    "by hand": {"BY_HAND": "1", "KMP_AFFINITY": "disabled"},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runtime", "binding"),
    [(r, b) for r in ("gnu", "intel") for b in BINDINGS if (r, b) != ("gnu", "KMP_AFFINITY")],
)
def test_bound_threads_are_all_used(tmp_path, runtime, binding):
    cores = sorted(os.sched_getaffinity(0))[:2]
    require(len(cores) == 2, "needs two cores")
    env = {name: value.format(*cores) for name, value in BINDINGS[binding].items()}
    if runtime == "intel":
        if platform.machine() != "x86_64":
            pytest.skip("Intel's OpenMP is for x86")
        require(INTEL_OPENMP.exists(), "needs Intel's OpenMP, which make test-all installs")
        # GNU's, which torch loads too, binds first. Intel's would then stay on that one core.
        env = {"LD_PRELOAD": INTEL_OPENMP, "KMP_AFFINITY": "norespect", **env}
    start = functools.partial(command, env={"OMP_NUM_THREADS": 2, **env}, deadline=90)
    words = tmp_path / "store", json.dumps(cores)
    with ThreadPoolExecutor() as pool:
        done = pool.map(lambda rank: start(sys.executable, "-c", BOUND, rank, *words), range(2))
        assert [each.stdout.splitlines()[-1] for each in done] == ["1 2"] * 2
