"""Gradients of several calls together. test_routes.py has each call's own."""

import pytest
import torch
import torch.distributed as dist

import all_reduce_hbm as ar
from oracle import data
from support import taking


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
