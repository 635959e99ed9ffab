"""Works and futures: who keeps them alive, what they hold, and when their calls run."""

import gc
import signal
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import all_reduce_hbm as ar
from all_reduce_hbm import errors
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
    rank, world = dist.get_rank(), dist.group.WORLD

    def receive(x):
        dist.isend(x.clone(), 1 - rank)
        return dist.irecv(x, 1 - rank)

    def by_the_registry(work, x):
        native._register_work(x, work)
        return lambda: torch.ops._c10d_functional.wait_tensor(x)

    def by_a_box(work, x):
        boxed = work.boxed()
        return lambda: dist.Work.unbox(boxed).wait()

    starts = [lambda x: world.allreduce([x]), receive]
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


@taking("shm")
def input_reused():
    rank, world = dist.get_rank(), dist.group.WORLD
    forms = [
        lambda y, x: reduce_scatter_single(y, x, async_op=True),
        lambda y, x: dist.reduce_scatter(y, list(x.chunk(2)), async_op=True),
        lambda y, x: world.reduce_scatter_tensor_coalesced([y], [x]),
        lambda y, x: world.reduce_scatter_tensor_coalesced([y.clone(), y], [x, x]),
    ]
    for form in forms * 2:  # The repeats take the replay.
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


def start(x):
    return dist.all_reduce(x, async_op=True)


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


def behind_another():
    group = dist.new_group()
    if dist.get_rank() == 0:
        stuck = dist.barrier(group, True).get_future()
        with pytest.raises(ar.CollectiveTimeoutError, match=r"after 0\.05 s .* behind an earlier"):
            group.barrier(timedelta(seconds=0.05)).wait()
        with pytest.raises(RuntimeError, match="group has failed"):
            stuck.then(lambda done: done.value()).wait()
    dist.barrier()
    dist.destroy_process_group(group)


def test_a_calls_timeout_counts_while_it_is_in_the_queue(on):
    on("backend", 2, behind_another)


def interrupted():
    group = dist.new_group()
    if dist.get_rank() == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        (work := dist.barrier(group, True)).get_future()
        with pytest.raises(KeyboardInterrupt):
            work.wait()
    dist.barrier()
    if dist.get_rank() == 1:
        with pytest.raises(ar.PeerLostError, match="rank 0 was interrupted"):
            dist.barrier(group), dist.barrier(group)
    dist.destroy_process_group(group)


def test_ctrl_c_ends_a_wait_and_tells_the_peers(on):
    on("backend", 2, interrupted)


@taking("shm")
def polled():
    x, total = exact()
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(errors, "LONG_WAIT_SECONDS", 0.2)
        work = start(x)
        while not (work.is_completed() or caught):
            time.sleep(0.01)
    assert_same(x, total)
    return [str(warning.message) for warning in caught]


def test_polling_works_or_says_why_not(on):
    for said in on("backend", 2, polled):
        assert len(said) == (torch.__version__ < "2.16")
        assert all("Poll work.get_future().done()" in text for text in said)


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
