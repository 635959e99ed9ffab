"""Works, futures and callbacks: who keeps them alive, what they hold, and when they run."""

import contextlib
import copy
import gc
import io
import re
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import all_reduce_hbm as ar
from all_reduce_hbm import errors
from all_reduce_hbm.core import queue
from backend.test_tools import beside_gloo
from oracle import assert_same, data, reduced
from support import all_gather_single, reduce_scatter_single, taking


def exact(seed=0, shape=(4,)):
    xs = [data(peer, shape, seed=seed, kind="exact") for peer in range(dist.get_world_size())]
    return xs[dist.get_rank()].clone(), reduced(xs)


def uneven_inputs():
    def trained(group, **options):
        torch.manual_seed(0)
        model = DistributedDataParallel(torch.nn.Linear(4, 4), process_group=group)
        with model.join(**options):
            for step in range(3 + 2 * dist.get_rank()):
                model(exact(step, (2, 4))[0]).sum().backward()
        return model.module.weight.grad if dist.get_rank() else None

    with beside_gloo() as (ours, gloo):
        for divides in (False, True):
            with taking("shm"):
                got = trained(ours, divide_by_initial_world_size=divides)
            assert_close(got, trained(gloo, divide_by_initial_world_size=divides))


def test_ddp_joins_with_uneven_inputs(on):
    on("backend", 2, uneven_inputs)


def held_by_others():
    rank, world, now = dist.get_rank(), dist.group.WORLD, dist.AllreduceOptions()
    now.asyncOp = False

    def receive(x):
        dist.isend(x.clone(), 1 - rank)
        return dist.irecv(x, 1 - rank)

    def by_the_registry(work, x):
        native._register_work(x, work)
        return lambda: torch.ops._c10d_functional.wait_tensor(x)

    def by_a_box(work, x):
        boxed = work.boxed()
        return lambda: dist.Work.unbox(boxed).wait()

    starts = [lambda x: world.allreduce([x]), lambda x: world.allreduce([x], now), receive]
    for start in starts:
        for hold in (by_the_registry, by_a_box, lambda work, x: work.get_future().wait):
            x, total = exact()
            expected = total - x if start is receive else total
            time.sleep(0.01 * rank)
            wait = hold(start(x), x)
            gc.collect()
            wait()
            assert_same(x, expected)


def test_a_call_finishes_for_whoever_holds_its_handle(on):
    on("backend", 2, held_by_others)


def test_we_know_every_way_for_a_work_to_get_into_cpp():
    owners = [native, *(kind for kind in vars(native).values() if isinstance(kind, type))]
    takers = {
        name
        for owner in owners
        for name in vars(owner)
        if re.search(r"\(.*(?<!self): \S*Work\b.*\) ->", getattr(owner, name, 0).__doc__ or "")
    }
    assert takers - {"_set_forward_pass_work_handle"} == {"_register_work"}


@taking("shm")
def input_reused():
    rank, world = dist.get_rank(), dist.group.WORLD
    forms = [
        lambda y, x: reduce_scatter_single(y, x, async_op=True),
        lambda y, x: dist.reduce_scatter(y, list(x.chunk(2)), async_op=True),
        lambda y, x: world.reduce_scatter_tensor_coalesced([y], [x]),
        lambda y, x: world.reduce_scatter_tensor_coalesced([y.clone(), y], [x, x]),
    ]
    for form in forms * 2:  # The repeats take the shortcuts.
        (x, total), y = exact(), torch.zeros(2)
        work = form(y, x)
        x.zero_()
        work.wait()
        assert_same(y, total.chunk(2)[rank])


def test_an_async_reduce_scatter_reads_its_input_at_the_call(on):
    on("backend", 2, input_reused)


def values():
    x, options = exact(shape=(2, 3))[0], dist.distributed_c10d.AllgatherOptions()

    def wholes(count):
        return [torch.zeros(4, 3) for _ in range(count)]

    def lists(count):
        return [[x + 0 for _ in range(count)] for _ in range(2)]

    forms = [
        lambda g: all_gather_single(*wholes(1), x, g, True),
        lambda g: g.allgather_into_tensor_coalesced(wholes(1), [x], options),
        lambda g: g.allgather_into_tensor_coalesced(wholes(2), [x, x + 1]),
        lambda g: g.allgather_coalesced(lists(1), [x]),
        lambda g: g.allgather_coalesced(lists(2), [x, x + 1]),
        lambda g: g.allgather([[x + 0 for _ in range(4)] for _ in range(2)], [x, x + 1]),
        lambda g: g.allreduce_coalesced([x + 0, x + 1]),
        lambda g: dist.all_to_all_single(x + 0, x, None, None, g, True),
        lambda g: dist.barrier(g, True),
    ]
    with beside_gloo() as groups:
        for index, form in [*enumerate(forms)] * 2:
            ours, gloos = (form(group).get_future().wait() for group in groups)
            assert_close(ours, gloos, msg=f"form {index}: {ours} for {gloos}")


def test_futures_hold_what_gloos_do(on):
    on("backend", 2, values)


def low_rank():
    def gradients(serial):
        torch.manual_seed(0)
        layers = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(4)))
        group = gloo if serial else ours
        model = DistributedDataParallel(layers, process_group=group, bucket_cap_mb=0.004)
        buckets = set()

        def noted(state, bucket):
            buckets.add(bucket.index())
            future = power.powerSGD_hook(state, bucket)
            future.wait() if serial else time.sleep(0.002 * dist.get_rank())
            return future

        state = power.PowerSGDState(group, 2, start_powerSGD_iter=2, min_compression_rate=1)
        model.register_comm_hook(state, noted)
        for step in range(5):
            model.zero_grad()
            model(data(dist.get_rank(), (8, 32), seed=step)).square().mean().backward()
        assert len(buckets) >= 3
        return copy.deepcopy([weight.grad for weight in model.parameters()])

    with beside_gloo() as (ours, gloo):
        with taking("shm"):
            got = gradients(False)
        assert_close(got, gradients(True))


def test_power_sgd_with_several_buckets(on):
    on("backend", 2, low_rank)


def start(x):
    return dist.all_reduce(x, async_op=True)


@taking("shm")
def in_the_order_attached():
    """One rank attaches its callbacks early, and the other after their futures have finished."""
    for late in range(2):
        xs, totals = zip(*map(exact, range(7)), strict=True)
        pause = 0.03 * (dist.get_rank() == late)
        time.sleep(pause)
        first, second = start(xs[0]).get_future(), start(xs[1]).get_future()
        time.sleep(pause)
        ends = [second.then(lambda _, x=xs[2]: dist.all_reduce(x))]
        ends.append(child := first.then(lambda _, x=xs[3]: x.copy_(ar.all_reduce(x))))
        first.add_done_callback(lambda _, x=xs[4]: start(x))
        ends.append(start(xs[5]))
        ends.append(child.then(lambda _, x=xs[6]: start(x).wait()))
        [end.wait() for end in ends]
        assert_close(xs, totals)


def test_a_callbacks_calls_go_where_it_was_attached(on):
    on("backend", 2, in_the_order_attached)


@taking("shm")
def waits_for_later_calls():
    for wait in (lambda work: work.wait(), lambda work: work.get_future().wait(), None):
        (x, total), later, made = exact(), [], threading.Event()

        def callback(_, wait=wait, later=later, made=made):
            made.wait()
            return wait and wait(later[0])

        if dist.get_rank() == 1:
            dist.recv(torch.ones(1), 0)
        first = start(x.clone())
        future = first.get_future().then(callback) if dist.get_rank() == 0 else first.get_future()
        if dist.get_rank() == 0:
            dist.send(torch.ones(1), 1)
        later.append(start(x))
        if not wait:  # The callback now waits for this thread, which is behind it.
            later[0].wait()
        made.set()
        future.wait()
        later[0].wait()
        assert_same(x, total)


def test_a_callback_may_wait_for_what_comes_after_it(on):
    on("backend", 2, waits_for_later_calls)


def attached_early(group, callback):
    """Rank 0 attaches it before rank 1 has made the call."""
    if dist.get_rank() == 1:
        dist.recv(torch.ones(1), 0, group)
    future = dist.barrier(group, True).get_future().then(callback)
    if dist.get_rank() == 0:
        dist.send(torch.ones(1), 1, group)
    return future


def idle_callbacks():
    rank, (group, other) = dist.get_rank(), (dist.new_group() for _ in range(2))
    (x, total), (y, second) = exact(), exact(1)
    dist.all_reduce(x.clone(), group=group)  # From here on it has a shortcut.

    def after_a_late_peer(_):
        time.sleep(0.4 * rank)
        dist.barrier(other)
        dist.all_reduce(x, group=group)

    def alone(_):
        time.sleep(0.3)
        dist.all_reduce(y.clone(), group=group)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(queue, "IDLE_SECONDS", 60 if rank else 0.1)
        patch.setattr(queue, "IDLE_LOAD", 0.5)
        future = attached_early(group, after_a_late_peer)
        dist.all_reduce(y, group=group)
        future.wait()
        assert_close((x, y), (total, second))
        attached_early(group, alone).wait()

        passed = threading.Event()
        future = attached_early(
            group, lambda _: rank or (passed.wait(), dist.all_reduce(x, group=group))
        )
        dist.all_reduce(y, group=group)
        passed.set()
        with pytest.raises(RuntimeError, match="rank 0 was" if rank else "later calls went ahead"):
            future.wait(), dist.barrier(group)
    [dist.destroy_process_group(each) for each in (group, other)]


@pytest.mark.slow
def test_an_idle_callback_keeps_its_place_or_may_make_no_calls(on):
    on("backend", 2, idle_callbacks)


def traced_wait():
    def gathered(x):
        ys = [x + 0, x + 0]
        work = dist.all_gather(ys, x, async_op=True)
        work.wait()
        return ys

    with taking("shm"):
        graph = make_fx(gathered)(exact()[0]).graph
    assert {str(node.target) for node in graph.nodes if "aten" in str(node.target)} == {
        "aten.add.Tensor"
    }


def test_a_tracer_does_not_see_the_calls_that_a_wait_runs(on):
    on("backend", 2, traced_wait)


def slow_callback():
    (x, total), seen = exact(), []
    time.sleep(0.05 * dist.get_rank())
    work = start(x.clone())
    work.get_future().then(lambda _: (time.sleep(0.4), seen.append(1)))
    with contextlib.redirect_stderr(io.StringIO()) as said, pytest.MonkeyPatch.context() as patch:
        patch.setattr(errors, "LONG_WAIT_SECONDS", 0.2)
        patch.setattr(queue, "IDLE_SECONDS", 60)
        held = not seen and start(x)
        held.wait() if held else dist.all_reduce(x)
    work.wait()
    assert seen
    assert_same(x, total)
    assert said.getvalue().count("behind a future's callback") == bool(held)


def test_a_wait_includes_the_callbacks_and_says_when_one_holds_it_up(on):
    on("backend", 2, slow_callback)


def impatient():
    groups = [dist.new_group() for _ in range(2)]
    if dist.get_rank() == 0:
        stuck = dist.barrier(groups[0], True).get_future()
        with pytest.raises(ar.CollectiveTimeoutError, match=r"after 0\.05 s .* behind an earlier"):
            groups[0].barrier(timedelta(seconds=0.05)).wait()
        with pytest.raises(RuntimeError, match="group has failed"):
            stuck.then(lambda done: done.value()).wait()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            dist.barrier(groups[1], True).get_future().then(lambda _: 0).wait()
    dist.barrier()
    [dist.destroy_process_group(group) for group in groups]


def test_a_timeout_counts_in_the_queue_and_ctrl_c_ends_a_futures_wait(on):
    on("backend", 2, impatient)


@taking("shm")
def unattended():
    for _ in range(3):  # With the worker asleep, and napping.
        x, total = exact()
        if dist.get_rank() == 0:
            start(x)
            dist.recv(torch.ones(1), 1)
            dist.barrier()
        else:
            dist.all_reduce(x)
            dist.send(x[:1], 0)
            dist.barrier()
        assert_same(x, total)


def test_a_call_that_nobody_waits_for_runs(on):
    on("backend", 2, unattended)
