"""The backend looks like gloo to torch's tools, and to every form of call that gloo takes."""

import contextlib
import json
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native
from torch._subclasses import FakeTensorMode
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import all_reduce_hbm as ar
from oracle import assert_same, data, reduced
from support import taking

MAX = dist.ReduceOp.MAX


def calls(x, group=None):
    """Every collective, and a message. Returns what they wrote."""
    rank, peer = dist.get_rank(), 1 - dist.get_rank()
    ys = [x.clone() for _ in range(6)] + [x.repeat(2), x[:2].clone()]
    dist.all_reduce(ys[0], group=group)
    dist.broadcast(ys[1], 1, group)
    dist.all_to_all_single(ys[2], x, group=group)
    dist.all_gather(ys[3:5], x, group)
    dist.all_gather_into_tensor(ys[6], x, group)
    dist.reduce_scatter_tensor(ys[7], x, group=group)
    dist.recv(ys[5], peer, group) if rank else dist.send(x, peer, group)
    return ys


@contextlib.contextmanager
def beside_gloo():
    groups = dist.new_group(), dist.new_group(backend="gloo")
    yield groups
    dist.barrier()
    [dist.destroy_process_group(group) for group in groups]


def traced():
    x, other = (data(dist.get_rank(), (4,), seed=seed) for seed in (0, 1))
    with beside_gloo() as (ours, gloo):
        with taking():
            expected = calls(other, gloo)
        calls(x, ours)  # From here on, the replay knows each.
        graphs = make_fx(lambda x: calls(x, ours))(x), make_fx(lambda x: calls(x, gloo))(x)
        names = [[str(n.target) for n in g.graph.nodes if "c10d" in str(n.target)] for g in graphs]
        assert names[0] == names[1]
        assert len(names[0]) == 7
        with taking("shm"):
            ys = graphs[0](other)
            dist.barrier(ours)  # The graph has no waits.
        assert_close(ys[:5] + ys[6:], expected[:5] + expected[6:])

        counts = []
        for group in (ours, gloo):
            with CommDebugMode() as mode:
                assert_close(calls(other, group), expected)
            counts.append(dict(mode.get_comm_counts()))
        assert counts[0] == counts[1]
        assert sum(counts[0].values()) >= 6
        with taking():
            assert calls(x.to("meta"), ours)[6].shape == (8,)
            with FakeTensorMode():
                assert calls(torch.ones(4), ours)[7].shape == (2,)


def test_make_fx_comm_debug_mode_and_tensors_without_data(on):
    on("backend", 2, traced)


def compiled():
    from torch._dynamo.testing import CompileCounter

    def step(x, group):
        ys = calls(x * 2, group)
        dist.barrier(group)
        dist.reduce(ys[0], 0, group=group, async_op=True).wait()
        return [y + 1 for y in ys[1:]]

    x, frames = data(dist.get_rank(), (4,), kind="exact"), []
    with beside_gloo() as groups:
        expected = step(x, groups[1])
        for group, routes in zip(groups, (["shm"], []), strict=True):
            torch.compiler.reset()
            run = torch.compile(step, backend=(counter := CompileCounter()))
            with taking(*routes):
                assert_close([run(x, group), run(x, group)], [expected] * 2)
            frames.append(counter.frame_count)
    assert frames[0] == frames[1]  # None of the backend's own code has been compiled.


@pytest.mark.slow
def test_calls_at_and_between_graph_breaks(on):
    on("backend", 2, compiled)


def profiled():
    x, ours = torch.ones(4), dist.new_group()
    calls(x, ours), calls(x, ours)
    assert ours._get_sequence_number_for_group() == 14
    with torch.profiler.profile(record_shapes=True) as profile:
        calls(x, ours)
    events = {event.name: event.input_shapes for event in profile.events()}
    assert events["shm:all_reduce"] == events["shm:reduce_scatter"] == [[4]]
    assert {"c10d::allreduce_", "shm:recv" if dist.get_rank() else "shm:send"} <= {*events}
    dist.destroy_process_group(ours)


@pytest.mark.slow
def test_the_profiler_shows_each_call(on):
    on("backend", 2, profiled)


def recorded():
    ours = dist.new_group()
    with taking("shm"):
        dist.all_reduce(torch.ones(2, 3).bfloat16(), group=ours)
    entries = json.loads(native._dump_fr_trace_json(backend="shm"))["entries"]
    (entry,) = (entry for entry in entries if entry["process_group"][0] == ours.group_name)
    assert (entry["input_sizes"], entry["input_dtypes"]) == ([[2, 3]], ["BFloat16"])
    dist.destroy_process_group(ours)


@pytest.mark.skipif(torch.__version__ < "2.15", reason="torch records any backend from 2.15")
def test_the_flight_recorder_has_each_call(on):
    on("backend", 2, recorded)


def monitored():
    ours = dist.new_group()
    dist.monitored_barrier(ours)
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="Rank 1 failed to pass monitoredBarrier"):
            dist.monitored_barrier(ours, timedelta(seconds=0.1))
    dist.barrier()
    dist.destroy_process_group(ours)


def test_monitored_barrier_names_the_late_rank(on):
    on("backend", 2, monitored)


def short_forms():
    rank, x = dist.get_rank(), data(dist.get_rank(), (4,), kind="exact")
    second = timedelta(seconds=60)

    def unequal():
        return [x[:1] * 2, x[1:] * 3]

    forms = [
        lambda g, y, ys: g.allreduce(y, op=MAX),
        lambda g, y, ys: g.allreduce([y], MAX, second),
        lambda g, y, ys: g.allreduce(tensors=ys),
        lambda g, y, ys: g.allreduce_coalesced(ys),
        lambda g, y, ys: g.broadcast(y, root=1),
        lambda g, y, ys: g.reduce(x.clone() if rank else y, root=0),
        lambda g, y, ys: g.allgather(ys, y),
        lambda g, y, ys: g.gather([] if rank else ys, y, root=0),
        lambda g, y, ys: g.scatter(y, [] if rank else ys, root=0),
        lambda g, y, ys: g.reduce_scatter(y, ys, op=MAX),
        lambda g, y, ys: g.reduce_scatter(y[: 1 + 2 * rank], unequal()),
        lambda g, y, ys: g.alltoall_base(y, x, [], [], timeout=second),
        lambda g, y, ys: g.barrier(timeout=second),
    ]
    with beside_gloo() as groups:
        for index, form in enumerate(forms):
            outcomes = []
            for group in groups:
                y, ys = x.clone(), [x + 1, x + 2]
                work = form(group, y, ys)
                work.wait()
                outcomes.append([y, ys, [] if index in (5, 9, 10) else work.get_future().wait()])
            assert_close(*outcomes, msg=f"form {index}: {outcomes}")
    with taking("shm"):
        dist.reduce_scatter(x[: 1 + 2 * rank].clone(), unequal())


def test_short_forms_uneven_lists_and_futures_equal_gloos(on):
    on("backend", 2, short_forms)


def split():
    rank = dist.get_rank()
    own = [2, 0] if rank != 1 else [1]
    group = dist.group.WORLD.split_group(own)
    with taking("shm" if rank != 1 else "local"):
        group.allreduce(y := data(rank, (4,), kind="exact")).wait()
    assert_same(y, sum(data(peer, (4,), kind="exact") for peer in own))


def test_split_group(on):
    on("backend", 3, split)


def as_it_was_called():
    rank, world, x = dist.get_rank(), dist.group.WORLD, torch.tensor([2.0 + dist.get_rank()])
    time.sleep(0.1 * rank)
    first = dist.barrier(async_op=True)
    options, rooted = dist.AllreduceOptions(), dist.BroadcastOptions()
    options.reduceOp = dist.ReduceOp.PRODUCT
    works = [world.allreduce([y := x.clone()], options), world.broadcast([z := x.clone()], rooted)]
    options.reduceOp, rooted.rootRank = MAX, 1
    [work.wait() for work in (first, *works)]
    assert (y.item(), z.item()) == (6, 2)

    group = dist.new_group()
    with (
        mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("no thread")),
        pytest.raises(RuntimeError, match="no thread"),
    ):
        dist.all_reduce(x, group=group, async_op=True)
    dist.barrier(group)
    assert x.item() == 2 + rank
    dist.destroy_process_group(group)


def test_an_async_call_keeps_its_options_and_one_that_raised_never_runs(on):
    on("backend", 2, as_it_was_called)


def patience():
    rank, group, x = dist.get_rank(), dist.new_group(), torch.ones(1)
    group.set_timeout(timedelta(seconds=0.05))
    long = timedelta(seconds=60)
    for call in (
        lambda: group.allreduce(x, timeout=long).wait(),
        lambda: group.allreduce(x, dist.ReduceOp.PRODUCT, long).wait(),
        lambda: group.barrier(long).wait(),
        lambda: group.send([x], 0, 0).wait() if rank else group.recv([x], 1, 0).wait(long),
    ):
        time.sleep(0.2 * rank)
        call()
    assert x.item() == 4
    if rank == 0:
        with pytest.raises(ar.CollectiveTimeoutError, match=r"waited 0\.05 s"):
            dist.all_reduce(x, group=group)
        work = dist.all_reduce(x, async_op=True)
        with pytest.raises(ar.CollectiveTimeoutError, match="still pending"):
            work.wait(timedelta(seconds=0.01))
        dist.send(x, 1)
        work.wait()
    else:
        dist.recv(torch.ones(1), 0)
        dist.all_reduce(x)
    assert x.item() == 8
    dist.destroy_process_group(group)

    group = dist.new_group()
    if rank == 0:
        with pytest.raises(ar.CollectiveTimeoutError):
            dist.barrier(group, async_op=True).wait(timedelta(seconds=0.01))
        dist.destroy_process_group(group)  # This must not wait for the call.
    dist.barrier()


def test_timeouts_of_a_call_a_wait_and_a_group(on):
    on("backend", 2, patience)


def compressed():
    xs = [data(peer, (3, 4), kind="exact") for peer in range(2)]
    for register in (
        lambda model: model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE),
        lambda model: model.register_comm_hook(None, fp16_compress_hook),
    ):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
        register(model)
        with taking("shm"):
            model(xs[dist.get_rank()]).sum().backward()
        assert_close(model.module.weight.grad[0], reduced(xs).sum(0) / 2, atol=0.05, rtol=2e-3)


def test_ddps_hooks(on):
    on("backend", 2, compressed)


def beside_the_private_fp16_hook():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    with pytest.raises(RuntimeError, match="TensorList"):
        model(torch.ones(4)).sum().backward()
    x = torch.ones(4).half()
    with taking("shm"):
        if dist.get_rank() == 1:  # Rank 0's get_future() must return before rank 1 calls.
            dist.recv(torch.ones(1), 0)
        future = dist.all_reduce(x, async_op=True).get_future()
        if dist.get_rank() == 0:
            dist.send(torch.ones(1), 1)
        assert future.wait()[0].tolist() == [2] * 4


def test_ddps_private_fp16_hook_raises_and_blocks_no_other_future(on):
    on("backend", 2, beside_the_private_fp16_hook)


def pairs():
    x = data(dist.get_rank(), (4,), kind="exact")
    group = dist.new_group(backend="cpu:shm,cuda:gloo")
    with taking("shm"):
        dist.all_reduce(y := x.clone(), group=group)
        assert_same(ar.all_reduce(x, group), y)
    assert_same(y, sum(data(peer, (4,), kind="exact") for peer in range(2)))
    assert {device.type for device in group._device_types} == {"cpu", "cuda"}
    dist.destroy_process_group(group)

    class Own(dist.ProcessGroup):
        def allreduce(self, tensors, options):
            return super().allreduce(tensors, options)

    with beside_gloo() as (_, gloo), taking():
        own = Own(dist.get_rank(), 2)
        own._register_backend(x.device, dist.ProcessGroup.GLOO, gloo._get_backend(x.device))
        dist.all_reduce(z := x.clone(), group=own)
        assert_same(z, y)
        for _ in range(200):  # gloo's threads free these tensors, for which they need the GIL.
            work = dist.all_reduce(x.clone(), group=gloo, async_op=True)
        work.wait()


def test_a_pair_of_backends_and_other_groups_beside_ours(on):
    on("backend", 2, pairs)
