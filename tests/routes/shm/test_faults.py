"""A rank that dies, stalls, disagrees or is interrupted: what its peers get, and how soon."""

import contextlib
import os
import signal
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import all_reduce_hbm as ar
from all_reduce_hbm.core import registry, rendezvous
from all_reduce_hbm.core.group import members_of
from all_reduce_hbm.routes import overlap
from oracle import COLLECTIVES, assert_same, data
from ranks import DIED, Ranks, init, my_rank, stand_in, tiny_slots
from support import TORCHRUN, command, shared, taking


def shm_route():
    return registry.communicator_of(members_of(None)).agreement().shm


def call(collective="all_reduce", count=6):
    x = data(my_rank(), (count,))
    with taking("shm"):
        return getattr(ar, collective)(x, *([0] if collective == "broadcast" else []))


def failing(action=call, *args):
    """Returns the error, and checks that a later call repeats it at once."""
    with pytest.raises(ar.CollectiveError) as first:
        action(*args)
    when, x = time.monotonic(), torch.ones(6)
    with pytest.raises(type(first.value), match="has failed") as second:
        ar.all_reduce(x)
    assert time.monotonic() - when < 0.5
    assert str(first.value) in str(second.value)
    assert (x == 1).all()
    return first.value, when


def assert_all(results, kind, *texts, before=float("inf")):
    for error, when in results:
        assert isinstance(error, kind), error
        assert all(text in str(error) for text in texts), error
        assert when < before


def fork_a_worker():
    if os.fork() == 0:
        time.sleep(30)
        os._exit(0)


def forever(shares=False):
    x = shared(torch.zeros(300_000)) if shares else torch.ones(300_000)
    while True:
        ar.all_reduce(x, out=x if shares else None)


@pytest.mark.parametrize(("child", "shares"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("moment", ["between calls", "in a call"])
def test_a_killed_rank_is_named_within_2_seconds(moment, child, shares):
    with Ranks(3, setup=tiny_slots) as ranks:
        ranks.run(call)
        if child:
            ranks.run(fork_a_worker, only=[1])
        ranks.start(failing, forever, shares, only=[0, 2] if moment == "between calls" else None)
        time.sleep(0.3)
        ranks.signal(1, signal.SIGKILL)
        limit = time.monotonic() + 2
        assert_all(ranks.results([0, 2]), ar.PeerLostError, "lost rank 1,", before=limit)


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_a_rank_that_exits_is_named_in_every_collective(collective):
    with Ranks(2) as ranks:
        ranks.run(call, collective)
        ranks.start(os._exit, 0, only=[1])
        results = ranks.run(failing, call, collective, only=[0])
        assert_all(results, ar.PeerLostError, "lost rank 1", "call 2", collective)


def die_in_round(number):
    share, rounds = rendezvous.Handshake.share, iter(range(9))
    if number < 0:
        os._exit(1)
    rendezvous.Handshake.share = lambda *args: (
        os._exit(1) if next(rounds) == number else share(*args)
    )
    call()


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "number"), [(1, -1), (1, 0), (0, 1), (0, 2), (2, 2)])
def test_a_rank_that_dies_in_set_up_is_named_within_the_timeout(victim, number):
    others = [rank for rank in range(3) if rank != victim]
    with Ranks(3, env={"ALL_REDUCE_HBM_TIMEOUT": 1}) as ranks:
        ranks.run(my_rank)
        ranks.start(die_in_round, number, only=[victim])
        results = ranks.run(failing, only=others, deadline=10)
        assert_all(results, ar.PeerLostError, f"for rank {victim}:", "set-up")


def last_call_then_exit(count):
    result = call(count=count)
    if my_rank() != 2:
        os._exit(0)
    assert_same(result, sum(data(peer, (count,)) for peer in range(3)))


@pytest.mark.parametrize("count", [1, 1_000_000])
def test_exiting_straight_after_the_last_call_is_no_error(count):
    with Ranks(3) as ranks:
        ranks.start(last_call_then_exit, count)
        assert ranks.results() == [DIED, DIED, None]


def timed_failure():
    start, cpu = time.monotonic(), time.process_time()
    error, when = failing()
    assert 1.9 < when - start < 3.5
    assert time.process_time() - cpu < 0.3
    return error, when


@pytest.mark.parametrize(
    "source",
    [{"timeout": 2}, pytest.param({"env": {"ALL_REDUCE_HBM_TIMEOUT": 2}}, marks=pytest.mark.slow)],
)
def test_late_ranks_are_named_and_waiting_is_cheap(source):
    with Ranks(4, None, source.get("env")) as ranks:
        ranks.run(init, "gloo", source.get("timeout", 60))
        ranks.run(call)
        results = ranks.run(timed_failure, only=[0, 2])
        results += ranks.run(failing, only=[1, 3])
        assert_all(results, ar.CollectiveTimeoutError, "for ranks 1, 3", "call 2", "all_reduce(6 x")


@pytest.mark.slow
def test_a_rank_that_never_makes_its_first_call_is_named():
    with Ranks(2, env={"ALL_REDUCE_HBM_TIMEOUT": 2}) as ranks:
        assert_all(ranks.run(timed_failure, only=[0]), ar.CollectiveTimeoutError, "for rank 1")


x, out = torch.ones(6, 6), torch.full((6, 6), 7.0)
DISAGREEMENTS = {
    "collective": (lambda: ar.all_gather(x), "all_gather(36 x torch.float32, shape 6x6)"),
    "shape": (lambda: ar.all_reduce(x.view(4, 9), out=out.view(4, 9)), "shape 4x9"),
    "op": (lambda: ar.all_reduce(x, op="max", out=out), "op=max"),
    "dtype": (lambda: ar.all_reduce(x.int(), out=out.view(torch.int32)), "torch.int32"),
    "size": (lambda: ar.all_reduce(x[:5], out=out[:5]), "30 x"),
    "empty": (lambda: ar.all_reduce(x[:0]), "(0 x"),
    "huge": (lambda: ar.all_reduce(torch.ones(10**6)), "1000000 x"),
    "fused": (lambda: ar.all_reduce_rmsnorm(x, None, x[0]), "all_reduce_rmsnorm"),
    "root": (lambda: ar.broadcast(x, 2), "src=2", lambda: ar.broadcast(x, 0)),
    "dim": (lambda: ar.all_gather(x, dim=1), "in 6 rows", lambda: ar.all_gather(x)),
}


def disagree(name):
    odd, _, *usual = DISAGREEMENTS[name]
    usual = usual[0] if usual else lambda: ar.all_reduce(x, out=out)
    usual()
    out.fill_(7)
    result = failing(odd if my_rank() == 1 else usual)
    assert (out == 7).all()
    dist.destroy_process_group()
    init(name=name)
    assert_same(call(), sum(data(peer, (6,)) for peer in range(3)))
    return result


def test_ranks_that_disagree_all_see_each_call_and_recover_with_a_new_group():
    with Ranks(3) as ranks:
        for name, (_, text, *_) in DISAGREEMENTS.items():
            results = ranks.run(disagree, name)
            assert_all(results, ar.MismatchError, text, "rank 0: ", "rank 1: ", "rank 2: ")


def disagree_with_a_message_open():
    calls = [lambda: dist.all_reduce(x.clone()), lambda: dist.broadcast(x.clone(), 0)]
    for call in calls:  # So that the next are replayed.
        call()
    work = dist.irecv(torch.ones(1), 1 - my_rank())
    with pytest.raises(ar.MismatchError):
        calls[my_rank()]()
    with pytest.raises(ar.CollectiveError):
        work.wait()


def test_a_mismatch_fails_the_open_messages_at_once():
    with Ranks(2, "shm") as ranks:
        ranks.run(disagree_with_a_message_open, deadline=20)


def on_other_devices():
    ar.explain(torch.ones(1).to("neuron"))
    return failing(ar.all_reduce, torch.ones(6, 6).to("neuron" if my_rank() else "cpu"))


def test_a_call_that_goes_to_dist_is_compared_too():
    with Ranks(2, "neuron", {"ALL_REDUCE_HBM_CHECK": 1}, stand_in) as ranks:
        assert_all(ranks.run(on_other_devices), ar.MismatchError, "route=dist")


def interrupted(action):
    with pytest.raises(KeyboardInterrupt):
        action()
    when = time.monotonic()
    with pytest.raises(ar.PeerLostError, match="rank 0"):
        call() if action is call else dist.all_reduce(torch.ones(6))
    return when


def async_call():
    work = dist.all_reduce(torch.ones(6), async_op=True)
    time.sleep(0.1)
    work.wait()


def behind_an_async_call():
    dist.all_reduce(torch.ones(6), async_op=True)
    time.sleep(0.1)
    dist.all_reduce(torch.ones(6))


def failing_on_the_backend():
    with pytest.raises(ar.CollectiveError) as first:
        dist.all_reduce(torch.ones(6))
    when = time.monotonic()
    with pytest.raises(type(first.value), match="has failed"):
        dist.all_reduce(torch.ones(6))
    return first.value, when


WAITS = {
    "set-up": call,
    "call": call,
    "async call": async_call,
    "async queue": behind_an_async_call,
}


@pytest.mark.slow
@pytest.mark.parametrize("moment", WAITS)
def test_ctrl_c_is_prompt_and_fails_the_peers(moment):
    with Ranks(3, "shm" if "async" in moment else "gloo") as ranks:
        ranks.run(my_rank if moment == "set-up" else call)
        ranks.start(interrupted, WAITS[moment], only=[0])
        ranks.start(failing_on_the_backend if "async" in moment else failing, only=[1])
        time.sleep(1)
        ranks.signal(0, signal.SIGINT)
        limit = time.monotonic() + 1
        assert ranks.results([0])[0] < limit
        assert_all(ranks.results([1]), ar.PeerLostError, "rank 0 was interrupted", before=limit)


def fails_in_a_fused_matmul():
    overlap.MIN_ROWS = 1
    if my_rank() == 0:
        return failing(ar.all_gather_matmul, x, [x])
    torch.mm = lambda *_, **__: 1 / 0
    with pytest.raises(ZeroDivisionError):
        ar.all_gather_matmul(x, [x])
    return failing()


def test_an_error_in_the_middle_of_a_fused_matmul_fails_the_peers():
    with Ranks(2) as ranks:
        assert_all(ranks.run(fails_in_a_fused_matmul, deadline=20), ar.PeerLostError, "rank 1")


def scribble(offset, value):
    call()
    dist.barrier()
    if my_rank() == 1:
        struct.pack_into("Q", shm_route().segment.memory, offset, value)
    dist.barrier()
    return failing() if my_rank() == 0 else None


ALARM, COUNTER_1 = 128, 4096 + 28672  # Offsets in the header.


@pytest.mark.parametrize(
    ("offset", "value"),
    [(ALARM, 2**64 - 1), (ALARM, 9999 << 8 | 1), (ALARM, 256), (COUNTER_1, 2**60)],
)
def test_a_corrupt_header_is_an_error(offset, value):
    with Ranks(2) as ranks:
        assert_all(ranks.run(scribble, offset, value)[:1], ar.CollectiveError, "corrupt")


def test_any_fingerprint_can_be_described():
    from all_reduce_hbm.routes.shm.plans import FINGERPRINT_BYTES, describe

    for seed in range(2000):
        raw = data(0, (FINGERPRINT_BYTES,), torch.uint8, seed) & (255 if seed % 2 else 7)
        assert describe(bytes(raw.tolist()), [0, 1])


def from_threads(groups):
    """Each thread sends its own constant, so on one group any pairing is a valid order."""
    results = {}

    def work(index, ranks):
        with torch.no_grad():
            value = torch.full((3000,), float(10**index * (my_rank() + 1)))
            results[index] = [ar.all_reduce(value, ranks).unique().tolist() for _ in range(200)]

    groups = [dist.new_group() if own else None for own in groups]
    threads = [threading.Thread(target=work, args=pair) for pair in enumerate(groups)]
    with taking("shm"):
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    return results


def test_threads_on_different_groups(on):
    expected = {index: [[3 * 10**index]] * 200 for index in range(3)}
    assert on("tiny", 2, from_threads, [True] * 3) == [expected] * 2


def test_threads_on_one_group_are_serialised(on):
    first, second = (sorted(r[0] + r[1]) for r in on("tiny", 2, from_threads, [False] * 2))
    assert first == second
    assert {tuple(values) for values in first} <= {(3,), (12,), (21,), (30,)}


def from_a_child(used):
    if used:
        call(), dist.all_reduce(torch.ones(6))
    actions = [call] + [lambda: dist.all_reduce(torch.ones(6))] * (dist.get_backend() == "shm")
    if (child := os.fork()) == 0:
        try:
            for action in actions:
                with pytest.raises(RuntimeError, match="forked child"):
                    action()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert_same(call(), data(0, (6,)) + data(1, (6,)))


@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("backend", ["gloo", "shm"])
def test_a_forked_child_is_refused(backend, used):
    with Ranks(2, backend) as ranks:
        ranks.run(from_a_child, used)


def connect_from_threads(port):
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=my_rank(), world_size=3)
    pairs = [[my_rank(), (my_rank() + step) % 3] for step in (1, 2)]
    with ThreadPoolExecutor() as threads, taking("dist"):
        return list(threads.map(lambda pair: ar.all_reduce(torch.ones(()), pair).item(), pairs))


def test_threads_can_set_up_overlapping_groups_at_once():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    with Ranks(3, None, {"ALL_REDUCE_HBM_ROUTE": "dist"}) as ranks:
        assert ranks.run(connect_from_threads, server.port, deadline=30) == [[2, 2]] * 3


EXITS_WITH_A_CALL_OPEN = """
import torch, torch.distributed as dist, all_reduce_hbm as ar
ar.init_process_group()
other = dist.new_group()
dist.barrier()
if dist.get_rank() == 1:
    dist.all_reduce(torch.ones(1), group=other, async_op=True)
else:
    try:
        dist.barrier()
    except ar.PeerLostError as error:
        print(error)
"""


@pytest.mark.slow
def test_a_rank_that_exits_with_an_unanswered_async_call_is_lost():
    script = sys.executable, "-c", EXITS_WITH_A_CALL_OPEN
    done = command(*TORCHRUN, "--nproc-per-node=2", "--no-python", *script, deadline=60)
    assert "lost rank 1" in done.stdout


def interrupted_anywhere():
    """In a group of one the Python path is all there is, so interrupts land all over it."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    lock = registry.communicator_of(members_of(None)).lock
    for attempt in range(2000):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 1e-4 + attempt * 1e-7)
            while True:
                ar.all_reduce(x)
        assert not lock._is_owned()


def test_ctrl_c_never_leaves_the_group_locked():
    with Ranks(1) as ranks:
        ranks.run(interrupted_anywhere, deadline=60)
