"""The `staged` route, on hosts that are network namespaces."""

import contextlib
import functools
import signal

import pytest
import torch
import torch.distributed as dist

import all_reduce_hbm as ar
import hosts
from oracle import COLLECTIVES, answer, assert_same, bits, data
from ranks import Ranks, my_rank
from routes.test_collectives import random_cases, run_case, special_values
from support import all_gather_single, reduce_scatter_single, require, taking


@pytest.fixture(scope="module")
def names():
    with contextlib.ExitStack() as stack:
        try:
            made = stack.enter_context(hosts.hosts(3))
        except OSError as error:
            require(False, f"cannot make network namespaces: {error}")
        yield made


def move(places):
    hosts.enter(places[my_rank()])


def placed(names, layout):
    return Ranks(
        len(layout), "shm", setup=functools.partial(move, [names[host] for host in layout])
    )


def everything():
    rank, size = dist.get_rank(), dist.get_world_size()
    for collective in COLLECTIVES:
        staged = collective in COLLECTIVES[:3]
        random_cases("staged" if staged else "dist", collective, 30 if staged else 5)
    special_values("staged")
    xs = [data(peer, (size * 5,), kind="exact") for peer in range(size)]
    with taking("staged"):
        dist.all_reduce(y := xs[rank].clone(), async_op=True).wait()
        assert_same(y, answer("all_reduce", xs, rank))
        all_gather_single(y := xs[0].repeat(size), xs[rank])
        assert_same(y, torch.cat(xs))
        reduce_scatter_single(y := torch.empty(5), xs[rank])
        assert_same(y, answer("reduce_scatter", xs, rank))
        rounded = ar.all_reduce(data(rank, (50_000,), torch.bfloat16))
    with taking("dist"):
        dist.barrier()
        splits = [peer + 1 for peer in range(size)]
        y = torch.empty(size * (rank + 1))
        dist.all_to_all_single(
            y, torch.full((sum(splits),), float(rank)), [rank + 1] * size, splits
        )
        assert_same(y, torch.arange(float(size)).repeat_interleave(rank + 1))
    return bits(rounded).numpy().tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("layout", [(0, 0, 1, 1), (0, 1, 0, 2, 1)])
def test_every_collective_with_equal_bits_on_all_ranks(names, layout):
    with placed(names, layout) as ranks:
        assert len(set(ranks.run(everything))) == 1


def by_group():
    rank, x = dist.get_rank(), torch.ones(1)
    return [
        ar.explain(x, ranks).route for ranks in (None, [[0, 1], [2, 3]], [rank % 2, rank % 2 + 2])
    ]


def link_bytes():
    x, flat, sent = torch.ones(1 << 20), dist.new_group(backend="gloo"), []

    def bytes_for(run):
        dist.barrier()
        before = hosts.bytes_sent()
        dist.barrier()
        run(x)
        dist.barrier()
        return hosts.bytes_sent() - before

    for run in (
        ar.all_reduce,
        lambda x: dist.all_reduce(x, group=flat),
        ar.all_gather,
        ar.reduce_scatter,
    ):
        sent.append(min(bytes_for(run) for _ in range(4)) / x.nbytes)  # TCP may send some twice.
    return sent


@pytest.mark.slow
def test_a_hosts_data_crosses_the_link_once(names):
    with placed(names, (0, 0, 1, 1)) as ranks:
        assert ranks.run(by_group) == [["staged", "shm", "dist"]] * 4
        for reduce, flat, gather, scatter in ranks.run(link_bytes):
            assert 1 <= reduce < 1.1 < 1.5 <= flat
            assert 2 <= gather < 2.2
            assert 0.5 <= scatter < 0.55


def fails():
    with pytest.raises(RuntimeError) as error:
        ar.all_reduce(torch.ones(3))
    return type(error.value).__name__


def test_a_lost_leader_fails_both_hosts(names):
    with placed(names, (0, 0, 1, 1)) as ranks:
        ranks.run(run_case, "staged", "all_reduce", (3,), torch.float32, 0)
        ranks.signal(2, signal.SIGKILL)
        assert ranks.run(fails, only=[0, 1, 3], deadline=20)[1:] == ["PeerLostError"] * 2


def disagree(ours, theirs):
    with pytest.raises(ar.CollectiveError) as error:
        ar.all_reduce(torch.ones(ours if my_rank() < 2 else theirs))
    with pytest.raises(ar.CollectiveError, match="has failed"):
        ar.all_reduce(torch.ones(1))
    return error.value


@pytest.mark.parametrize("count", [0, 4])
def test_hosts_that_disagree_are_told(names, count):
    with placed(names, (0, 0, 1)) as ranks:
        errors = ranks.run(disagree, 3, count, deadline=20)
    assert list(map(type, errors)) == [ar.MismatchError, ar.PeerLostError, ar.MismatchError]
    assert f"rank 2: all_reduce({count} x" in str(errors[0])
