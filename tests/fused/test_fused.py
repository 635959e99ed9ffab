"""The fused operations, against PyTorch's own fallbacks and one process's autograd."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import all_reduce_hbm as ar
from all_reduce_hbm.core.group import members_of
from all_reduce_hbm.core.registry import communicator_of
from all_reduce_hbm.routes import overlap
from all_reduce_hbm.routes.dist import DistRoute
from all_reduce_hbm.routes.shm.route import ShmRoute
from oracle import assert_same, data, reduced
from support import device, taking

ROUTES = pytest.mark.parametrize(
    ("kind", "route"), [("shm", "shm"), ("tiny", "shm"), ("dist", "dist")]
)


@contextlib.contextmanager
def in_pieces(route, method):
    """Split small matmuls too, and assert that `method` of the route did the work."""
    kind = ShmRoute if route == "shm" else DistRoute
    spy = mock.patch.object(kind, method, autospec=True, side_effect=getattr(kind, method))
    limits = mock.patch.multiple(overlap, MIN_ROWS=1, MIN_COLUMNS=1, MIN_PRODUCT_BYTES=1)
    bound = communicator_of(members_of(None)).bind
    bound.cache_clear()
    with limits, spy as called, taking(route):
        yield
    bound.cache_clear()
    assert called.called


def gathers_match(route):
    from torch.distributed._symmetric_memory import _fused_all_gather_matmul_fallback as fallback

    rank, size, name = dist.get_rank(), dist.get_world_size(), dist.group.WORLD.group_name
    for shape in [(90, 20), (5, 23, 20), (2, 3, 17, 20)]:
        for dim in range(len(shape)):
            a, last = data(rank, shape), dim == len(shape) - 1
            bs = [
                data(rank, (width, 20 * (size if last else 1)), seed=width).T for width in (7, 12)
            ]
            whole, products = fallback(a, bs, dim, name)
            for keep in (True, False):
                for context in (in_pieces(route, "shards"), taking(route)):
                    with context:
                        ours = ar.all_gather_matmul(
                            a, bs, gather_dim=dim - len(shape), return_a=keep
                        )
                    assert_close(ours, (whole if keep else None, products), atol=1e-4, rtol=1e-5)
    empty = ar.all_gather_matmul(torch.ones(0, 2), [torch.ones(2 * size, 3)], gather_dim=1)
    assert (empty[0].shape, empty[1][0].shape) == ((0, 2 * size), (0, 3))


@ROUTES
@pytest.mark.parametrize("size", [2, 3])
def test_all_gather_matmul_on_every_dimension(on, kind, route, size):
    on(kind, size, gathers_match, route)


def scatters_match(route):
    from torch.distributed._symmetric_memory import (
        _fused_matmul_reduce_scatter_fallback as fallback,
    )

    rank, name = dist.get_rank(), dist.group.WORLD.group_name
    for shape in [(60, 5), (6, 18, 5), (6, 6, 6, 5)]:
        for dim in range(len(shape)):
            a, b = data(rank, shape), data(rank, (42, 5), seed=1).T
            for op in ("sum", "avg"):
                expected = fallback(a, b, op, dim, name)
                for context in (in_pieces(route, "reduce_pieces"), taking(route)):
                    with context:
                        ours = ar.matmul_reduce_scatter(a, b, scatter_dim=dim, op=op)
                    assert_close(ours, expected, atol=1e-4, rtol=1e-5)
                    assert ours.is_contiguous()


@ROUTES
@pytest.mark.parametrize("size", [2, 3])
def test_matmul_reduce_scatter_on_every_dimension(on, kind, route, size):
    on(kind, size, scatters_match, route)


def largest_allocation(action):
    with torch.profiler.profile(profile_memory=True) as profile:
        action()
    return max(event.nbytes() for event in profile.profiler.kineto_results.events())


def never_gathers(route):
    a, b = data(dist.get_rank(), (128, 2048)), data(0, (3 * 2048, 8))
    with taking(route):
        return largest_allocation(
            lambda: ar.all_gather_matmul(a, [b], gather_dim=1, return_a=False)
        )


def test_the_contraction_is_never_gathered(on):
    assert on("shm", 3, never_gathers, "shm") == [128 * 8 * 4] * 3
    assert on("dist", 3, never_gathers, "dist") == [128 * 2048 * 4] * 3


def matmul_gradients(route):
    rank, size = dist.get_rank(), dist.get_world_size()

    def leaves(shape, seed):
        whole = [data(peer, shape, seed=seed).div(4).requires_grad_() for peer in range(size)]
        return whole, whole[rank].detach().to(device()).requires_grad_()

    def check(ours, theirs, pairs):
        sum((y * y).sum() for y in ours).backward()
        sum((y * y).sum() for ys in theirs for y in ys).backward()
        for whole, own in pairs:
            assert_close(own.grad.cpu(), whole[rank].grad, atol=1e-3, rtol=1e-4)

    for dim in range(3):
        for count, keep in [(1, False), (2, True)]:
            a, bs = (
                leaves((2, 64, 4), 0),
                [leaves((4 * (size if dim == 2 else 1), 6), s) for s in (1, 2)],
            )
            with taking(route) if route == "nki" else in_pieces(route, "shards"):
                whole, ys = ar.all_gather_matmul(
                    a[1], [b[1] for b in bs[:count]], gather_dim=dim, return_a=keep
                )
            full = torch.cat(a[0], dim)
            theirs = [
                [full @ b[0][peer] for b in bs[:count]] + [full] * keep for peer in range(size)
            ]
            check(ys + [whole] * keep, theirs, [a, *bs[:count]])
        a, b = leaves((6, 384, 4), 3), leaves((4, 6), 4)
        with taking(route) if route == "nki" else in_pieces(route, "reduce_pieces"):
            y = ar.matmul_reduce_scatter(a[1], b[1], scatter_dim=dim)
        check([y], [[sum(map(torch.matmul, a[0], b[0]))]], [a, b])
    a, b = leaves((6, 4), 5), leaves((4, 6), 6)
    with mock.patch.object(overlap, "MIN_PRODUCT_BYTES", 1):
        y = ar.matmul_reduce_scatter(a[1], b[1], op="avg")
    check([y], [[sum(map(torch.matmul, a[0], b[0])) / size]], [a, b])


@pytest.mark.parametrize("route", ["shm", "dist", pytest.param("nki", marks=pytest.mark.neuron)])
def test_gradients_of_the_fused_matmuls(on, route):
    on(route, 3, matmul_gradients, route)


def under_autocast():
    a, b = data(dist.get_rank(), (8, 4)).requires_grad_(), data(0, (4, 4))
    with torch.autocast("cpu"), in_pieces("shm", "reduce_pieces"):
        y = ar.matmul_reduce_scatter(ar.all_gather_matmul(a, [b])[1][0], b)
    y.sum().backward()
    assert (y.dtype, a.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_close(y.float(), 2 * a @ b @ b, atol=0.3, rtol=0.03)


def test_autocast(on):
    on("shm", 2, under_autocast)


def norms_match(route):
    rank, size = dist.get_rank(), dist.get_world_size()
    kind = "normal" if route == "shm" else "exact"
    for shape in [(4096,), (3, 5, 37), (128, 100), (2, 1), (0, 8)]:
        for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
            xs = [data(peer, shape, dtype, kind=kind) for peer in range(size)]
            for residual in (data(rank, shape, dtype, 1), None):
                hidden = reduced(xs) if residual is None else reduced(xs) + residual
                for weight_dtype in (dtype, torch.float32, torch.bfloat16):
                    weight = data(0, shape[-1:], weight_dtype, 2)
                    expected = torch.rms_norm(hidden.double(), shape[-1:], weight.double(), 1e-3)
                    for _ in range(2):
                        with taking(route):
                            ours = ar.all_reduce_rmsnorm(xs[rank], residual, weight, eps=1e-3)
                        assert_same(ours[1], hidden)
                        assert_close(ours[0], expected.to(dtype))


@ROUTES
@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_rmsnorm(on, kind, route, size):
    on(kind, size, norms_match, route)


@pytest.mark.parametrize("isa", ["avx2", "portable"])
def test_rmsnorm_on_other_instruction_sets(isa):
    from ranks import Ranks

    with Ranks(2, env={"ALL_REDUCE_HBM_ISA": isa}) as ranks:
        ranks.run(norms_match, "shm")


def norm_gradients(route):
    rank = dist.get_rank()
    xs = [data(peer, (128, 16)).requires_grad_() for peer in range(2)]
    residual, weight = (
        data(0, (128, 16), seed=1).requires_grad_(),
        data(0, (16,), seed=2).requires_grad_(),
    )
    upstream = [data(0, (128, 16), seed=seed) for seed in (3, 4)]
    hidden = sum(xs) + residual
    leaves = [xs[rank], residual, weight]
    expected = torch.autograd.grad(
        [torch.rms_norm(hidden, [16], weight, 1e-6), hidden], leaves, upstream
    )
    leaves = [leaf.detach().to(device()).requires_grad_() for leaf in leaves]
    with taking(route):
        grads = torch.autograd.grad(
            ar.all_reduce_rmsnorm(*leaves), leaves, [g.to(device()) for g in upstream]
        )
    assert_close([grad.cpu() for grad in grads], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("route", ["shm", "dist", pytest.param("nki", marks=pytest.mark.neuron)])
def test_gradients_of_rmsnorm(on, route):
    on(route, 2, norm_gradients, route)
