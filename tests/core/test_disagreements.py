"""Shapes that differ between ranks, and what a rank says while it waits for a late one."""

import contextlib
import io
import time

import pytest
import torch
import torch.distributed as dist

import all_reduce_hbm as ar
from all_reduce_hbm import errors
from oracle import COLLECTIVES, assert_same, data, reduced
from ranks import Ranks, init, my_rank, one_rank_a_host, two_ranks_a_host
from support import taking

WORLDS = {
    "shm": {},
    "staged": {"setup": two_ranks_a_host},
    "dist": {"setup": one_rank_a_host},
    "dist, checked": {"env": {"ALL_REDUCE_HBM_ROUTE": "dist", "ALL_REDUCE_HBM_CHECK": 1}},
}
MANY = (3, *[2] * 13)  # More dimensions than a fingerprint spells out.


def shapes_differ(route):
    """Rank 2, which is a host of its own on `staged`, is the odd one."""
    collectives = COLLECTIVES if route != "staged" else COLLECTIVES[:3]
    cases = [(name, (3, 2, 4), (3, 4, 2), "shape 3x4x2") for name in collectives]
    cases += [("all_reduce", (6,), (2, 3), "shape 2x3")]
    cases += [("all_reduce", (*MANY, 1, 2, 3), (*MANY, 3, 2), "shape 3x2x2x2x2x2x2...")]
    errors = []
    for number, (name, usual, odd, text) in enumerate(cases):
        function, options = getattr(ar, name), {"src": 0} if name == "broadcast" else {}
        for shape in (usual, odd):  # So that the next call is replayed.
            with taking(route):
                function(torch.ones(shape), **options)
        with pytest.raises(ar.CollectiveError) as caught:
            function(torch.ones(odd if my_rank() == 2 else usual), **options)
        errors.append((caught.type, text in str(caught.value)))
        dist.barrier()
        dist.destroy_process_group()
        init(name=str(number))
    xs = [data(peer, (2, 3), torch.int32) for peer in range(3)]
    shape = [(2, 3), (1, 2, 3), (2, 1, 3, 1)][my_rank()]
    assert_same(ar.all_reduce(xs[my_rank()].view(shape)), reduced(xs).view(shape))
    return set(errors)


@pytest.mark.parametrize(
    "world", [pytest.param(name, marks=[pytest.mark.slow] * ("dist" in name)) for name in WORLDS]
)
def test_shapes_may_differ_only_in_dimensions_of_size_1(world):
    route = world.split(",")[0]
    with Ranks(3, **WORLDS[world]) as ranks:
        expected = [{(ar.MismatchError, True)}] * 3
        if route == "staged":  # Only a host's first rank hears from the other hosts.
            expected[1] = {(ar.PeerLostError, False)}
        assert ranks.run(shapes_differ, route, deadline=60) == expected


def roots_differ():
    with pytest.raises(ar.MismatchError, match=r"(?s)rank 0: broadcast.*rank 2: broadcast"):
        ar.broadcast(torch.ones(4), my_rank() // 2)


@pytest.mark.slow
def test_a_call_with_no_stages_is_compared_across_hosts():
    with Ranks(3, **WORLDS["staged"]) as ranks:
        ranks.run(roots_differ, deadline=60)


def as_on_gloo():
    for _ in range(2):
        x = torch.ones([(2, 3), (3, 2)][my_rank()])
        with taking("shm"):
            dist.all_reduce(x)
        assert (x == 2).all()


def test_the_backend_sums_shapes_that_differ_as_gloo_does(on):
    on("backend", 2, as_on_gloo)


def wait_for(late, route):
    errors.LONG_WAIT_SECONDS = 0.3
    x = torch.ones(2, 3)
    ar.all_reduce(x)
    dist.barrier()
    time.sleep(1 if my_rank() == late else 0)
    with contextlib.redirect_stderr(io.StringIO()) as said, taking(route):
        assert (ar.all_reduce(x) == dist.get_world_size()).all()
    return said.getvalue().splitlines()


@pytest.mark.parametrize(
    ("route", "late", "awaited"),
    [
        ("shm", 1, ["rank 1", None]),
        ("staged", 1, ["rank 1", None, "ranks 0, 1"]),
        pytest.param("staged", 2, ["rank 2", "rank 0", None], marks=pytest.mark.slow),
    ],
)
def test_a_long_wait_is_told_once(route, late, awaited):
    """Across hosts a rank waits for its host's first rank, and that for the other hosts."""
    with Ranks(len(awaited), **WORLDS[route]) as ranks:
        said = ranks.run(wait_for, late, route, deadline=60)
    for rank, (lines, peer) in enumerate(zip(said, awaited, strict=True)):
        if peer is not None:
            (line,) = lines
            assert line.startswith(f"all_reduce_hbm: rank {rank}, in ")
            assert "all_reduce(" in line
            assert f"has waited 0.3 s for {peer}, and gives up after 120 s" in line
    assert late == 2 or "all_reduce(6 x torch.float32, shape 2x3" in said[0][0]
