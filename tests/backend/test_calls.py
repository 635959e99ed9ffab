"""torch.distributed's own functions on the "shm" backend."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

import all_reduce_hbm as ar
from oracle import answer, assert_same, data, reduced
from ranks import Ranks
from support import all_gather_single, assert_completed, reduce_scatter_single, taking


def inputs(shape=(12, 2), dtype=torch.float32, seed=0, kind="exact"):
    rank, size = dist.get_rank(), dist.get_world_size()
    return rank, size, [data(peer, shape, dtype, seed, kind) for peer in range(size)]


def every_form(route, async_op):
    def finish(work):
        if async_op:
            assert isinstance(work, dist.Work)
            work.get_future().wait()
            assert work.wait()
            assert_completed(work)

    def strided(x):
        return x.new_zeros((*x.shape, 2))[..., 0].copy_(x)

    options = {"async_op": async_op}
    for dtype in (torch.bfloat16, torch.int64, torch.complex64):
        rank, size, xs = inputs(dtype=dtype)
        x, expected = (
            xs[rank],
            {
                name: answer(name, xs, rank)
                for name in ("all_gather", "reduce_scatter", "all_to_all")
            },
        )
        for fresh in (torch.clone, torch.clone, strided):
            with taking(route):
                finish(dist.all_reduce(y := fresh(x), **options))
                assert_same(y, reduced(xs))
                assert y._version == fresh(x)._version
                finish(dist.broadcast(y := fresh(x), size - 1, **options))
                assert_same(y, xs[-1])
                finish(all_gather_single(y := fresh(x.repeat(size, 1)), fresh(x), **options))
                assert_same(y, expected["all_gather"])
                finish(dist.all_gather(ys := [fresh(x) for _ in xs], x, **options))
                assert_same(torch.cat(ys), expected["all_gather"])
                finish(reduce_scatter_single(y := fresh(x[: 12 // size]), fresh(x), **options))
                assert_same(y, expected["reduce_scatter"])
                finish(
                    dist.reduce_scatter(y := fresh(x[: 12 // size]), list(x.chunk(size)), **options)
                )
                assert_same(y, expected["reduce_scatter"])
                finish(dist.all_to_all_single(y := fresh(x), fresh(x), **options))
                assert_same(y, expected["all_to_all"])
                finish(
                    dist.all_to_all(
                        ys := list(fresh(x).chunk(size)), list(x.chunk(size)), **options
                    )
                )
                assert_same(torch.cat(ys), expected["all_to_all"])
                finish(dist.barrier(**options))


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("size", [2, 3])
def test_list_and_tensor_forms(on, size, async_op):
    on("backend", size, every_form, "shm", async_op)


def test_the_dist_route_and_a_world_of_one():
    with Ranks(2, "shm", {"ALL_REDUCE_HBM_ROUTE": "dist"}) as ranks:
        ranks.run(every_form, "dist", True)
    with Ranks(1, "shm") as ranks:
        ranks.run(every_form, "local", False)


def coalesced_and_functional():
    rank, size, xs = inputs()
    x, world = xs[rank], dist.group.WORLD
    with taking("shm"):
        ys = [x.clone(), x[:3].clone()]
        with dist._coalescing_manager():
            [dist.all_reduce(y, dist.ReduceOp.MAX) for y in ys]
        assert_same(ys[1], reduced(xs, "max")[:3])
        gathered, parts = [x.repeat(size, 1) for _ in ys], [x[:4].clone() for _ in ys]
        with dist._coalescing_manager():
            [all_gather_single(y, x) for y in gathered]
        with dist._coalescing_manager(async_ops=True) as manager:
            [reduce_scatter_single(y, x) for y in parts]
        manager.wait()
        assert_same(gathered[1], torch.cat(xs))
        assert_same(parts[1], answer("reduce_scatter", xs, rank))
        world.allgather_coalesced(lists := [[x.clone()] for _ in xs], [x]).wait()
        assert_same(lists[2][0], xs[2])
        world.allreduce(y := x.clone()).wait()
        assert_same(y, reduced(xs))
    for run, expected in [
        (lambda: funcol.all_reduce(x, "avg", world), reduced(xs, "avg")),
        (lambda: funcol.all_reduce_coalesced([x, x], "sum", world)[1], reduced(xs)),
        (lambda: funcol.all_gather_tensor(x, 0, world), torch.cat(xs)),
        (
            lambda: funcol.reduce_scatter_tensor(x, "sum", 0, world),
            answer("reduce_scatter", xs, rank),
        ),
        (lambda: funcol.all_to_all_single(x, None, None, world), answer("all_to_all", xs, rank)),
        (lambda: funcol.broadcast(x, 1, world), xs[1]),
    ]:
        with taking("shm"):
            assert_same(run().clone(), expected)


def test_coalesced_and_functional_forms(on):
    on("backend", 3, coalesced_and_functional)


@taking("shm")
def aliased():
    rank, size, xs = inputs((300_000,))
    for _ in range(2):
        whole = xs[rank].repeat(size)
        all_gather_single(whole, whole.chunk(size)[rank])
        assert_same(whole, torch.cat(xs))
        whole = xs[rank].repeat(size)
        all_gather_single(whole, whole.chunk(size)[0])
        assert_same(whole, torch.cat(xs))
        for place in (rank, 0):
            whole = xs[rank].clone()
            reduce_scatter_single(whole.chunk(size)[place], whole)
            assert_same(whole.chunk(size)[place], answer("reduce_scatter", xs, rank))
        dist.all_to_all_single(whole := xs[rank].clone(), whole)
        assert_same(whole, answer("all_to_all", xs, rank))
    parameter = torch.nn.Parameter(xs[rank].clone())
    dist.broadcast(parameter, 0)
    assert_same(parameter, xs[0])
    with torch.inference_mode():
        y = xs[rank].clone()[::2]
        dist.all_reduce(y, async_op=True).get_future().wait()
    assert_same(y, reduced(xs)[::2])


def test_aliased_buffers_parameters_and_inference_tensors(on):
    on("backend", 2, aliased)


def uneven():
    rank, size = dist.get_rank(), dist.get_world_size()
    for seed in range(12):
        rows = data(0, (size, size), torch.uint8, seed).long() // 40 * [0, 1, 9000][seed % 3]
        xs = [data(peer, (int(rows[peer].sum()), 3), seed=seed) for peer in range(size)]
        expected = torch.cat([x.split(rows[peer].tolist())[rank] for peer, x in enumerate(xs)])
        with taking("shm"):
            out = torch.empty_like(expected)
            dist.all_to_all_single(out, xs[rank], rows[:, rank].tolist(), rows[rank].tolist())
        assert_same(out, expected)


def with_and_without_splits():
    rank, size, xs = inputs()
    for _ in range(3):  # The repeats take another way on rank 0.
        splits = [12 // size] * size if rank else None
        with taking("shm"):
            dist.all_to_all_single(y := torch.empty(12, 2), xs[rank], splits, splits)
        assert_same(y, answer("all_to_all", xs, rank))


def test_uneven_all_to_all(on):
    on("backend", 3, with_and_without_splits)
    on("backend", 3, uneven)


def disputed():
    out = torch.zeros(2 + dist.get_rank())
    with pytest.raises(ar.MismatchError, match="rank 0 sends 4 bytes to rank 1, which expects 8"):
        dist.all_to_all_single(out, torch.ones(2), [1 + dist.get_rank(), 1], [1, 1])
    assert not out.any()


def test_splits_that_disagree():
    with Ranks(2, "shm") as ranks:
        ranks.run(disputed)


def the_rest():
    rank, _, xs = inputs()
    x = xs[rank]
    with taking("dist"):
        dist.all_reduce(y := x.clone(), dist.ReduceOp.PRODUCT)
        assert_same(y + 0, xs[0] * xs[1] + 0)
        dist.all_reduce(sparse := x.to_sparse())
        assert_same(sparse.to_dense(), reduced(xs))
        reduce_scatter_single(y := x[:6].clone(), x, dist.ReduceOp.PRODUCT)
        assert_same(y + 0, (xs[0] * xs[1]).chunk(2)[rank] + 0)
    with taking("shm"):
        dist.gather(x, ys := [x.clone() for _ in xs] if rank == 0 else None)
        dist.scatter(y := torch.empty_like(x), ys and ys[::-1])
        assert_same(y, xs[1 - rank])
        dist.reduce(y := x.clone(), 1, async_op=True).wait()
        assert rank == 0 or torch.equal(y, reduced(xs))
        swap = [dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, y, 1 - rank)]
        [work.wait() for work in dist.batch_isend_irecv(swap)]
        assert_same(y, xs[1 - rank])
    with taking("shm"):
        dist.all_gather_object(objects := [None, None], {"rank": rank})
    assert objects == [{"rank": 0}, {"rank": 1}]
    for bad, message in [
        (lambda: all_gather_single(x.clone(), x), "expected a tensor of 48"),
        (lambda: all_gather_single(x, x), "expected a tensor of 48"),
        (lambda: dist.all_gather([x], x), "1 tensors for 2 ranks"),
        (lambda: dist.all_to_all_single(x.clone(), x, [5, 5], [6, 6]), "does not split 12"),
    ]:
        with pytest.raises(ValueError, match=message):
            bad()


def test_other_ops_go_to_gloo_and_bad_arguments_are_refused(on):
    on("backend", 2, the_rest)


def never_blocks_and_keeps_order():
    rank, _, xs = inputs()
    other, x, token = dist.new_group(), xs[rank], torch.ones(1)
    with taking("shm"):
        if rank == 1:
            dist.recv(token, 0)
        work = dist.all_reduce(y := x.clone(), async_op=True)
        if rank == 0:
            assert not work.get_future().done()
            dist.send(token, 1)
        work.wait()
        assert_same(y, reduced(xs))

        groups = [dist.group.WORLD, other][:: 1 if rank else -1]
        [
            work.wait()
            for work in [dist.all_reduce(x.clone(), group=g, async_op=True) for g in groups]
        ]

        for _ in range(50):
            y = x.clone()
            works = [dist.all_reduce(y, async_op=True) for _ in range(3)]
            works.append(dist.all_reduce(y, async_op=True))
            dist.all_reduce(y)
            [assert_completed(work) for work in works]
            assert_same(y, 16 * reduced(xs))

        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        time.sleep(0.1 * rank)
        chained = dist.all_reduce(x.clone(), async_op=True).get_future().then(again)
        assert_same(chained.wait(), 2 * reduced(xs))
    dist.destroy_process_group(other)


def test_async_calls_never_block_and_keep_their_order(on):
    on("backend", 2, never_blocks_and_keeps_order)


def subgroups():
    rank, _, xs = inputs()
    odd = dist.new_group([1, 3])
    if rank % 2:
        with taking("shm"):
            dist.broadcast(y := xs[rank].clone(), 3, odd)
            assert_same(y, xs[3])
            for ranks in (odd, [1, 3]):
                assert_same(ar.all_reduce(xs[rank], ranks), xs[1] + xs[3])
        dist.destroy_process_group(odd)
    assert dist.get_backend() == "shm"


def test_subgroups(on):
    on("backend", 4, subgroups)


def times_out():
    first, second = dist.new_group(timeout=timedelta(seconds=1)), dist.new_group()
    if dist.get_rank() == 0:
        with pytest.raises(ar.CollectiveTimeoutError, match="waited 1 s for rank 1"):
            dist.all_reduce(torch.ones(1), group=first)
        options = dist.BarrierOptions()
        options.timeout = timedelta(seconds=0.3)
        with pytest.raises(ar.CollectiveTimeoutError, match=r"0\.3 s"):
            second.barrier(options).wait()
    dist.barrier()
    if dist.get_rank() == 1:
        return
    work = dist.all_reduce(torch.ones(1), async_op=True)
    with pytest.raises(RuntimeError, match="lost rank 1"):
        work.get_future().wait()
    with pytest.raises(ar.PeerLostError):
        work.wait()


def test_timeouts_and_errors_reach_the_work_and_its_future():
    with Ranks(2, "shm") as ranks:
        ranks.start(times_out)
        ranks.start(os._exit, 0, only=[1])
        assert ranks.results() == [None, None]


def strided_outputs():
    rank, _, xs = inputs()
    for run, expected in [
        (lambda y: dist.all_reduce(y, dist.ReduceOp.PRODUCT), xs[0] * xs[1]),
        (lambda y: dist.reduce(y, 0), None if rank else xs[0] + xs[1]),
        (lambda y: dist.scatter(y, None if rank else [x.T.contiguous().T for x in xs]), xs[rank]),
        (lambda y: dist.gather(y.clone(), None if rank else [y.clone(), y]), xs[1]),
    ]:
        wide = torch.stack([xs[rank], torch.full_like(xs[0], 99)], -1)
        run(wide[..., 0])
        assert expected is None or torch.equal(wide[..., 0], expected)
        assert (wide[..., 1] == 99).all()


def test_strided_tensors_are_safe_in_gloo_and_in_rooted_calls(on):
    on("backend", 2, strided_outputs)


def state_at_call_time(route):
    rank, size, xs = inputs()
    time.sleep(0.2 * rank)
    with taking(route):
        with torch.inference_mode():
            first = dist.all_reduce(y := xs[rank].clone(), async_op=True)
        parts, outs = list(xs[rank].chunk(size)), [torch.empty(12, 2) for _ in xs]
        kept, own = list(outs), torch.empty(12 // size, 2)
        works = [
            dist.reduce_scatter(own, parts, async_op=True),
            dist.all_gather(outs, y, async_op=True),
        ]
        parts[:], outs[:] = [part + 1 for part in parts], [out.clone() for out in outs]
        [work.wait() for work in (*works, first)]
    assert_same(own, answer("reduce_scatter", xs, rank))
    assert_same(kept[-1], reduced(xs))


def test_an_async_call_keeps_its_lists_and_its_mode(on):
    on("backend", 2, state_at_call_time, "shm")
    with Ranks(2, "shm", {"ALL_REDUCE_HBM_ROUTE": "dist"}) as ranks:
        ranks.run(state_at_call_time, "dist", deadline=20)


def other_ops_disagree():
    op = [dist.ReduceOp.PRODUCT, dist.ReduceOp.BOR, dist.ReduceOp.SUM][dist.get_rank()]
    with pytest.raises(ar.MismatchError, match=r"(?s)op=product.*op=bor.*op=sum"):
        dist.all_reduce(torch.ones(3, dtype=torch.int32), op)


def test_ops_that_only_gloo_has_are_compared_too():
    with Ranks(3, "shm") as ranks:
        ranks.run(other_ops_disagree)
