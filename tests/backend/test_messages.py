"""Sends, receives and the calls with a root, on the engine."""

import contextlib
import gc
import io
import os
import random
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import all_reduce_hbm as ar
from all_reduce_hbm import backend, errors
from oracle import assert_same, data, reduced
from ranks import DIED, Ranks
from support import assert_completed, taking

LARGE = 700_001  # Floats: more than a ring holds.
SIZES = (0, 1, 15, 4096, 70_000, LARGE)


def message(source, target, index):
    count = random.Random(f"{source} {target} {index}").choice(SIZES)
    return data(source, (count,), seed=10 * index + target)


@taking("shm")
def in_any_order():
    rank, peers = dist.get_rank(), {*range(dist.get_world_size())} - {dist.get_rank()}
    posts = [(peer, tag, sends) for peer in peers for tag in range(3) for sends in (0, 1)] * 2
    random.Random(rank).shuffle(posts)
    started = []
    for at, (peer, tag, sends) in enumerate(posts):
        index = 2 * tag + posts[:at].count(posts[at])
        x = message(rank, peer, index) if sends else message(peer, rank, index)
        y = x.clone() if sends else torch.zeros_like(x)
        started.append(((dist.isend if sends else dist.irecv)(y, peer, tag=tag), x, y))
    for work, x, y in reversed(started):
        assert isinstance(work, dist.Work)
        assert work.wait()
        assert_completed(work)
        assert_same(y, x)


@pytest.mark.parametrize("size", [2, 3])
def test_messages_match_by_peer_and_tag_and_keep_their_order(on, size):
    on("backend", size, in_any_order)


@taking("shm")
def from_any_rank():
    rank = dist.get_rank()
    for count in (3, LARGE):
        if rank != 0:
            dist.send(data(rank, (count,)), 0, tag=count)
            continue
        sources = [dist.recv(y := torch.zeros(count), tag=count)]
        assert_same(y, data(sources[0], (count,)))
        work = dist.irecv(y, tag=count)
        assert work.get_future().wait()[0] is y
        sources.append(work._source_rank())
        assert_same(y, data(sources[1], (count,)))
        assert sorted(sources) == [1, 2]


def test_a_receive_from_any_rank_names_its_source(on):
    on("backend", 3, from_any_rank)


@taking("shm")
def unattended():
    rank, x = dist.get_rank(), data(0, (LARGE,))
    for busy in (0, 1):  # That rank sits in a barrier, which its peer reaches only afterwards.
        y = torch.zeros_like(x) if rank else x
        work = dist.irecv(y, 0) if rank else dist.isend(y, 1)
        (dist.barrier(), work.wait()) if rank == busy else (work.wait(), dist.barrier())
        assert_same(y, x)
    if rank == 0:  # Neither the work nor the tensor is kept.
        dist.isend(sent := x.clone(), 1)
        sent = weakref.ref(sent)
        gc.collect()
    dist.barrier()
    if rank == 1:
        dist.recv(y.zero_(), 0)
        assert_same(y, x)
    dist.barrier()
    for _ in range(9):
        dist.recv(y[:1], 0) if rank else dist.send(x[:1], 1)
    assert rank == 1 or sent() is None


def test_transfers_need_no_attention_from_their_caller(on):
    on("backend", 2, unattended)


@taking("shm")
def ahead_of_the_receiver():
    xs = data(0, (300, 4096))
    if dist.get_rank() == 0:
        works = [dist.isend(x, 1) for x in xs]
        assert works[0].get_future().done()
        assert not works[-1].get_future().done()  # Or the receiver's memory would have no bound.
        dist.send(xs[0], 1, tag=1)
        [work.wait() for work in works]
    else:
        ys = torch.zeros_like(xs)
        dist.recv(ys[0], 0, tag=1)
        [dist.recv(y, 0) for y in ys]
        assert_same(ys, xs)


def test_a_sender_gets_only_so_far_ahead(on):
    on("backend", 2, ahead_of_the_receiver)


def kinds_of_tensor():
    rank, peer = dist.get_rank(), 1 - dist.get_rank()

    def swap(tag, dtype):
        x, y = data(rank, (5000,), dtype), torch.zeros(5000, dtype=dtype)
        ops = [dist.P2POp(dist.irecv, y, peer, tag=tag), dist.P2POp(dist.isend, x, peer, tag=tag)]
        [work.wait() for work in dist.batch_isend_irecv(ops)]
        assert_same(y, data(peer, (5000,), dtype))

    dtypes = [torch.bfloat16, torch.int64, torch.complex64, torch.uint8] * 5
    with taking("shm"), ThreadPoolExecutor(20) as threads:
        list(threads.map(swap, range(20), dtypes))
    with taking("shm"):
        weight = torch.nn.Parameter(data(rank, (4,)))
        dist.recv(weight, 0) if rank else dist.send(weight[:3], 1)  # As on gloo, it may be shorter.
    assert_same(weight.data, torch.cat([data(0, (4,))[:3], data(rank, (4,))[3:]]))
    for bad, error, text in [
        (lambda: dist.isend(torch.ones(4)[::2], peer), RuntimeError, "contiguous"),
        (lambda: dist.irecv(torch.ones(4), peer, tag=-1), RuntimeError, "[Tt]ag"),
        (lambda: dist.isend(torch.ones(4), rank), ValueError, "another rank"),
        (lambda: dist.group.WORLD.recv([torch.ones(4)], 2, 0), ValueError, "another rank"),
    ]:
        with pytest.raises(error, match=text):
            bad()


def test_threads_dtypes_parameters_and_bad_arguments(on):
    on("backend", 2, kinds_of_tensor)


def rooted(route):
    rank, size = dist.get_rank(), dist.get_world_size()
    for root, count in enumerate((0, 5, LARGE)[-size:]):
        xs, mine = [data(peer, (count,), kind="exact") for peer in range(size)], rank == root
        with taking(route):
            ys = [torch.zeros(count) for _ in xs] if mine else None
            assert dist.gather(xs[rank], ys, root, async_op=True).get_future().wait() == (ys or [])
            assert_same(torch.cat(ys or xs), torch.cat(xs))
            dist.scatter(y := torch.zeros(count), xs if mine else None, root)
            assert_same(y, xs[rank])
            dist.reduce(y, root, dist.ReduceOp.MAX)
            assert_same(y, reduced(xs, "max") if mine else xs[rank])


def only_the_root_is_waited_for(route):
    rank, x = dist.get_rank(), torch.ones(1)
    with taking(route):
        if rank == 2:
            dist.recv(x, 1)
        dist.gather(x * rank, ys := [x.clone() for _ in range(3)] if rank == 0 else None)
        if rank == 1:
            dist.send(x, 2)
    assert rank or torch.cat(ys).tolist() == [0, 1, 2]


def test_gather_scatter_and_reduce(on):
    on("backend", 3, rooted, "shm")
    on("backend", 3, only_the_root_is_waited_for, "shm")


def test_they_all_work_without_a_segment():
    with Ranks(3, "shm", {"ALL_REDUCE_HBM_ROUTE": "dist"}) as ranks:
        ranks.run(rooted, "dist")
        ranks.run(only_the_root_is_waited_for, "dist")


WAITS = {
    "recv": lambda group: dist.recv(torch.ones(1), 1, group),
    "any": lambda group: dist.recv(torch.ones(1), group=group),
    "send": lambda group: dist.send(torch.ones(LARGE), 1, group),
    "future": lambda group: dist.irecv(torch.ones(1), 1, group).get_future().wait(),
    "gather": lambda group: dist.gather(x := torch.ones(1), [x, x.clone()], 0, group),
}


def late_and_then_dead():
    late = [dist.new_group(timeout=timedelta(seconds=20)) for _ in WAITS]
    dead, last_words = [dist.new_group() for _ in range(len(WAITS) + 2)], torch.zeros(3)
    for group, wait in zip(late, WAITS.values(), strict=True):
        group.set_timeout(timedelta(seconds=0.05))
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match=r"rank 0 waited 0\.05 s for rank 1"):
                wait(group)
            with pytest.raises(ar.CollectiveTimeoutError, match="this group has failed"):
                dist.barrier(group)
    dist.barrier()
    if dist.get_rank() == 1:
        with pytest.raises(ar.CollectiveTimeoutError):
            dist.send(last_words, 0, late[0])
        dist.send(last_words + 7, 0, dead[-1])
        os.kill(os.getpid(), signal.SIGKILL)
    for group, wait in zip(dead, WAITS.values(), strict=False):
        with pytest.raises(RuntimeError, match="lost rank 1"):
            wait(group)
    with pytest.raises(ar.PeerLostError, match="in a send of group"):
        dist.send(last_words, 1, dead[-2])
    dist.recv(last_words, 1, dead[-1])
    return last_words.tolist()


def test_late_and_dead_peers_are_named():
    with Ranks(2, "shm") as ranks:
        ranks.start(late_and_then_dead)
        assert ranks.results(deadline=60) == [[7, 7, 7], DIED]


def wrong_sizes():
    rank, groups = dist.get_rank(), [dist.new_group() for _ in range(3)]
    x = torch.zeros(LARGE if rank else 2)
    if rank == 0:
        with pytest.raises(ar.MismatchError, match="rank 1 sends 2800004 bytes to a tensor of 8"):
            dist.recv(x, 1, groups[0])
        with pytest.raises(ar.MismatchError, match="rank 1 sends 4 bytes to a tensor of 8"):
            dist.gather(x, [x.clone(), x.clone()], 0, groups[1])
        assert not x.any()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            dist.recv(x, 1, groups[2])
    else:
        with pytest.raises(ar.PeerLostError, match="rank 0"):
            dist.send(x + 1, 0, groups[0])
        dist.gather(x[:1], None, 0, groups[1])
        with pytest.raises(ar.PeerLostError, match="rank 0 was interrupted"):
            dist.barrier(groups[2])
    [dist.destroy_process_group(group) for group in groups]


def test_wrong_sizes_and_ctrl_c_fail_both_sides(on):
    on("backend", 2, wrong_sizes)


def test_the_rings_of_any_group_take_little_memory():
    from all_reduce_hbm.routes.shm.courier import area_bytes

    assert max(map(area_bytes, range(2, 257))) < 1.1 * 2**20


@taking("shm")
def before_the_wait():
    for seed, count in enumerate((1, 1, 4096, 70_000, LARGE) * 2):
        x, y = data(0, (count,), seed=seed), torch.zeros(count)
        work = dist.irecv(y, seed % 2 and None) if dist.get_rank() else None
        dist.barrier()
        if not work:
            dist.send(x, 1)
        if seed < 5:
            dist.barrier()
        end = time.monotonic() + 30 * (seed >= 5)  # With no call of ours to move it on.
        while work and not torch.equal(x, y):
            assert time.monotonic() < end
            time.sleep(0.001)
        assert not work or work.wait()


def test_a_message_arrives_without_its_wait(on):
    on("backend", 2, before_the_wait)


@taking("shm")
def reversed_tags(count, first):
    """Returns this process's CPU time. Most messages are offered, as a ring takes only so many."""
    rank, xs = dist.get_rank(), torch.arange(count).split(1)
    ys, tags = xs if rank == 0 else torch.zeros(count).long().split(1), range(count)
    post, start = dist.irecv if rank else dist.isend, time.process_time()
    if rank != first:
        dist.recv(torch.ones(1), first, tag=count)
    works = [post(ys[tag], 1 - rank, tag=tag) for tag in (reversed(tags) if rank else tags)]
    if rank == first:
        dist.send(torch.ones(1), 1 - first, tag=count)
    [work.wait() for work in works]
    seconds = time.process_time() - start
    assert torch.equal(torch.cat(ys), torch.arange(count))
    return seconds


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 1])
def test_matching_does_not_slow_down_with_many_messages_open(on, first):
    few, many = (sum(on("backend", 2, reversed_tags, count, first)) for count in (6_000, 60_000))
    assert many < 35 * few  # A search through all open messages gives about 100.


def never_received():
    rank, x = dist.get_rank(), torch.ones(1)
    late, never, dropped, root = (dist.new_group() for _ in range(4))
    if rank == 1:
        time.sleep(0.2)
        dist.recv(x, 0, late)
    else:
        dist.send(x + 1, 1, late), dist.send(x, 1, never), dist.isend(x, 1, dropped)
        dist.gather(x, None, 1, root)
    dist.destroy_process_group(late)
    for group in (never, dropped, root):
        if rank == 0 and group is not dropped:
            with pytest.raises(ar.PeerLostError, match="rank 1 never received 1 of this rank's"):
                dist.destroy_process_group(group)
        dist.destroy_process_group(group)
    assert x.item() == 1 + rank


def test_a_group_ends_only_once_its_sends_are_received(on):
    on("backend", 2, never_received)


def kept_waiting():
    rank, x, said = dist.get_rank(), torch.ones(LARGE), []
    pairs = [
        (lambda: groups.append(dist.new_group()),) * 2,
        (lambda: dist.recv(x, 1), lambda: dist.send(x, 0)),
        (lambda: dist.recv(x), lambda: dist.send(x, 0)),
        (lambda: dist.send(x, 1), lambda: dist.recv(x, 0)),
        (lambda: dist.gather(x, [x + 0, x + 0]), lambda: dist.gather(x)),
        (lambda: dist.barrier(groups[0], True).wait(timedelta(seconds=60)),) * 2,
        (lambda: dist.all_reduce(x, dist.ReduceOp.PRODUCT),) * 2,
        (dist.monitored_barrier,) * 2,
    ]
    groups = []
    for pair in pairs:
        with contextlib.redirect_stderr(io.StringIO()) as text:
            time.sleep(1.5 * rank)
            pair[rank]()
        said.append(text.getvalue().splitlines())
    return said


@pytest.mark.slow
@pytest.mark.parametrize(("name", "route"), [("shm", "auto"), ("gloo", "dist")])
def test_a_long_wait_is_told_once(name, route):
    with Ranks(2, name, {"ALL_REDUCE_HBM_ROUTE": route}, quick_to_speak) as ranks:
        said, _ = ranks.run(kept_waiting)
    calls = "set-up recv recv send gather barrier all_reduce monitored_barrier"
    for lines, call in zip(said, calls.split(), strict=True):
        assert len([line for line in lines if call in line]) == 1, said
        assert all("has waited 0.3 s for rank 1" in line for line in lines)


def quick_to_speak():
    errors.LONG_WAIT_SECONDS = 0.3
    backend.replace_gloo()
