"""Gradients against one process's autograd over all ranks' inputs."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import all_reduce_hbm as ar
from oracle import data
from support import device, taking

# For each pair: ours, every rank's result from every rank's input, and whether all ranks go on
# alike, in which case the loss counts once.
PAIRS = {
    "all_reduce": (ar.all_reduce, lambda xs: [sum(xs)] * len(xs), True),
    "in place": (lambda x: ar.all_reduce(y := x * 1, out=y), lambda xs: [sum(xs)] * len(xs), True),
    "NkiAllReduce": (ar.NkiAllReduce.apply, lambda xs: [sum(xs)] * len(xs), True),
    "avg": (lambda x: ar.all_reduce(x, op="avg"), lambda xs: [sum(xs) / len(xs)] * len(xs), True),
    "gather_from_group": (ar.gather_from_group, lambda xs: [torch.cat(xs, -1)] * len(xs), True),
    "all_gather": (
        lambda x: ar.all_gather(x, dim=1),
        lambda xs: [torch.cat(xs, 1)] * len(xs),
        False,
    ),
    "reduce_scatter": (ar.reduce_scatter, lambda xs: sum(xs).chunk(len(xs)), False),
    "reduce_scatter avg": (
        lambda x: ar.reduce_scatter(x, dim=-1, op="avg"),
        lambda xs: (sum(xs) / len(xs)).chunk(len(xs), -1),
        False,
    ),
    "all_to_all": (
        ar.all_to_all,
        lambda xs: [torch.cat([x.chunk(len(xs))[r] for x in xs]) for r in range(len(xs))],
        False,
    ),
}


def pair_matches(route, name):
    ours, whole, alike = PAIRS[name]
    rank, size = dist.get_rank(), dist.get_world_size()
    xs = [data(peer, (128 * size, size * 2)).requires_grad_() for peer in range(size)]
    ys = whole([x.sin() for x in xs])
    upstreams = [data(0 if alike else peer, ys[0].shape[::-1], seed=1).T for peer in range(size)]
    counted = 1 if alike else size
    torch.autograd.backward(list(ys[:counted]), upstreams[:counted])
    if route == "nki" and ("avg" in name or name == "all_to_all"):
        route = None  # Some of these go to dist.

    def step(x):
        return ours(x.sin())

    for run in (
        step,
        *(lambda x, r=r: checkpoint(step, x, use_reentrant=r) for r in (False, True)),
    ):
        x, before = xs[rank].detach().to(device()).requires_grad_(), ar.stats()
        y = run(x)
        y.backward(upstreams[rank].to(device()))
        taken = {name for name, count in ar.stats().items() if count > before[name]}
        assert taken == {route} if route else "dist" in taken
        torch.testing.assert_close(y.detach().cpu(), ys[rank])
        torch.testing.assert_close(x.grad.cpu(), xs[rank].grad)


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("route", ["shm", "dist", pytest.param("nki", marks=pytest.mark.neuron)])
def test_each_pair(on, route, name):
    on(route, 3, pair_matches, route, name)


def mlp(route, autocast):
    rank, size = dist.get_rank(), dist.get_world_size()
    x, up, down = (
        data(0, shape, torch.float32, seed).div(3).requires_grad_()
        for seed, shape in enumerate([(5, 8), (8, 4 * size), (4 * size, 8)])
    )
    own = slice(4 * rank, 4 * rank + 4)

    def derivatives(y):
        first = torch.autograd.grad(y.float().square().sum(), [x, up, down], create_graph=True)
        return *first, *torch.autograd.grad(first[0].square().sum(), [x, up, down])

    with torch.autocast("cpu", enabled=autocast):
        expected = (x @ up).tanh() @ down
        with taking(route):
            y = ar.all_reduce((ar.copy_to_group(x) @ up[:, own]).tanh() @ down[own])
    assert y.dtype == expected.dtype
    parts = [..., (..., own), own] * 2
    for ours, theirs, part in zip(derivatives(y), derivatives(expected), parts, strict=True):
        assert (ours[part] - theirs[part]).norm() <= (0.05 if autocast else 1e-5) * theirs.norm()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("route", ["shm", "dist"])
def test_first_and_second_derivatives_of_a_parallel_mlp(on, route, autocast):
    on(route, 2, mlp, route, autocast)


@taking("shm")
def after_replays():
    """A call that was replayed without grad must not cut the graph with it."""
    x = data(dist.get_rank(), (4, 2)).requires_grad_()
    for function in (ar.all_reduce, ar.all_gather, ar.reduce_scatter, ar.all_to_all):
        with torch.no_grad():
            function(x), function(x)
        assert function(x).requires_grad
    saved = x.exp()
    with torch.no_grad():
        ar.all_reduce(saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()
    scalar = torch.ones((), requires_grad=True)
    ar.all_gather(scalar).sum().backward()
    assert scalar.grad == 2


def test_the_graph_is_never_cut(on):
    on("shm", 2, after_replays)
