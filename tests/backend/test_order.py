"""The one order of a group's calls, with callbacks, pauses and other threads."""

import contextlib
import copy
import io
import os
import subprocess
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import all_reduce_hbm as ar
from all_reduce_hbm import errors
from all_reduce_hbm.backend import operators
from backend.test_handles import exact, start
from backend.test_tools import beside_gloo
from oracle import assert_same, data
from support import taking


def pause(seconds):
    """Stop this whole process, as a debugger or a starved machine does."""
    pid = os.getpid()
    subprocess.run(f"kill -STOP {pid}; sleep {seconds}; kill -CONT {pid}", shell=True, check=True)


def attached_early(group, callback):
    """Rank 0 attaches it before rank 1 has made the call, and rank 1 once the call is over."""
    if dist.get_rank() == 1:
        dist.recv(torch.ones(1), 0, group)
        (work := dist.barrier(group, True)).wait()
        return work.get_future().then(callback)
    future = dist.barrier(group, True).get_future().then(callback)
    dist.send(torch.ones(1), 1, group)
    return future


@taking("shm")
def in_the_order_attached():
    """One rank attaches its callbacks early, and the other after their futures have finished."""
    for late in range(2):
        xs, totals = zip(*map(exact, range(7)), strict=True)
        delay = 0.03 * (dist.get_rank() == late)
        time.sleep(delay)
        first = start(xs[0]).get_future()
        time.sleep(delay)
        ends = [first.then(lambda _, x=xs[1]: dist.all_reduce(x))]
        ends.append(ends[0].then(lambda _, x=xs[2]: start(x).get_future().wait()))
        ends.append(start(xs[3]))
        second = start(xs[4]).get_future()
        time.sleep(delay)
        second.add_done_callback(lambda _, x=xs[5]: start(x))
        dist.all_reduce(xs[6])
        [end.wait() for end in ends]
        assert_close(xs, totals)


def test_a_callbacks_calls_come_before_those_made_after_it_was_attached(on):
    on("backend", 2, in_the_order_attached)


@taking("shm")
def held_up(how):
    (x, total), (y, second) = exact(), exact(1)

    def callback(_):
        if dist.get_rank() == 0:
            how(2.5)
        dist.all_reduce(x)

    future = attached_early(None, callback)
    dist.all_reduce(y)
    assert_same(y, second)
    future.wait()
    assert_same(x, total)


@pytest.mark.slow
@pytest.mark.parametrize("how", [pause, time.sleep])
def test_a_rank_that_stands_still_in_a_callback_changes_no_sum(on, how):
    on("backend", 2, held_up, how)


def low_rank(seconds):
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
            if seconds and not serial and dist.get_rank() == 0 and bucket.index() == 1:
                future = future.then(lambda done: (pause(seconds), done.value())[1])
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


@pytest.mark.parametrize("seconds", [0, pytest.param(1.5, marks=pytest.mark.slow)])
def test_power_sgd_with_several_buckets_and_pauses(on, seconds):
    on("backend", 2, low_rank, seconds)


def failed_on_one_rank():
    group, rank = dist.new_group(), dist.get_rank()
    xs = [exact(seed, (4, 2))[0].T for seed in range(2)]
    with mock.patch.object(operators, "plain", wraps=operators.plain) as plain:
        plain.side_effect = None if rank else [MemoryError, mock.DEFAULT]
        works = [dist.all_reduce(x, group=group, async_op=True) for x in xs]
        for work in works:
            with pytest.raises((MemoryError, ar.PeerLostError)):
                work.wait()
    dist.destroy_process_group(group)


def test_a_call_that_fails_on_one_rank_never_pairs_its_next_with_the_peers(on):
    on("backend", 2, failed_on_one_rank)


def before_a_monitored_barrier():
    work = dist.all_reduce(x := torch.tensor([2.0]), dist.ReduceOp.PRODUCT, async_op=True)
    time.sleep(0.05 * dist.get_rank())
    dist.monitored_barrier(timeout=timedelta(seconds=20))
    work.wait()
    assert x.item() == 4


def test_a_monitored_barrier_comes_after_earlier_calls(on):
    on("backend", 2, before_a_monitored_barrier)


def slow_callback():
    seen = []
    time.sleep(0.05 * dist.get_rank())
    work = start(exact()[0])
    work.get_future().then(lambda _: (time.sleep(0.2), seen.append(1)))
    work.wait()
    assert seen


def test_a_wait_includes_the_callbacks(on):
    on("backend", 2, slow_callback)


def stalled(wait):
    group, later, made = dist.new_group(), [], threading.Event()
    group.set_timeout(timedelta(seconds=2.5))
    with contextlib.redirect_stderr(io.StringIO()) as said, pytest.MonkeyPatch.context() as patch:
        patch.setattr(errors, "LONG_WAIT_SECONDS", 0.2)
        future = attached_early(group, lambda _: dist.get_rank() or (made.wait(), wait(later[0])))
        if dist.get_rank() == 0:
            later.append(dist.barrier(group, True))
            made.set()
            for end in (lambda: wait(later[0]), future.wait):
                with pytest.raises(RuntimeError, match=r"callback has held up .* for 2\.5 s"):
                    end()
            assert said.getvalue().count("a callback must not wait for them") == 1
    dist.barrier()
    dist.destroy_process_group(group)


def by_its_future(work):
    work.get_future().wait()


def by_its_handle(work):
    work.wait()


@pytest.mark.slow
@pytest.mark.parametrize("wait", [by_its_handle, by_its_future])
def test_a_callback_that_waits_for_a_later_call_is_named_and_times_out(on, wait):
    on("backend", 2, stalled, wait)


@taking("shm")
def two_orders():
    """Each rank makes the backend's call and the package's in the other order."""
    for _ in range(3):
        (x, total), (y, second) = exact(), exact(1, (6,))
        work = start(x) if dist.get_rank() == 0 else None
        assert_same(ar.all_reduce(y), second)
        (work or start(x)).wait()
        assert_same(x, total)


def test_the_packages_collectives_have_an_order_of_their_own(on):
    on("backend", 2, two_orders)


def saved_meanwhile(folder):
    torch.manual_seed(0)
    whole = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 8))
    model = ar.parallelize(copy.deepcopy(whole), plan={"0": "colwise", "2": "rowwise"})
    with taking("shm"):
        saving = dcp.async_save(model.state_dict(), checkpoint_id=folder)
        for step in range(200):
            x = data(0, (4, 8), seed=step)
            assert_close(model(x), whole(x))
        saving.result()
    state = {name: torch.zeros_like(x) for name, x in whole.state_dict().items()}
    dcp.load(state, checkpoint_id=folder)
    assert_close(state, dict(whole.state_dict()))


def test_an_asynchronous_checkpoint_may_overlap_a_sharded_models_steps(on, tmp_path):
    on("backend", 2, saved_meanwhile, tmp_path)
