"""Every collective and op, in every dtype, with values at the ends of its range."""

import itertools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import all_reduce_hbm as ar
from all_reduce_hbm.routes.base import OPS, can_reduce
from all_reduce_hbm.routes.neuron import backend
from oracle import COLLECTIVES, FLOATS, INTEGERS, answer, assert_same, bits, data
from routes.test_routes import in_graphs
from support import device, taking

COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
DTYPES = [*FLOATS, *INTEGERS, *COMPLEX, torch.bool, torch.float8_e4m3fn, torch.float8_e5m2]
LENGTH = 9  # Odd, so that a share of bytes fills no whole word.
neuron = pytest.mark.neuron
pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def ends(dtype, size, op):
    """[ranks, LENGTH] values. A float sum has one term that counts, so its order does not."""
    if dtype.is_complex:
        real = ends(dtype.to_real(), size, op)
        return torch.view_as_complex(torch.stack([real, real.flip(1)], -1))
    if dtype == torch.bool:
        values = [False] * 6 + [True] * 3
    elif dtype.is_floating_point:
        info = torch.finfo(dtype)
        values = [info.max, info.min, info.tiny * 4, 1 + info.eps, torch.inf, -torch.inf, 3, -7]
        values.append(torch.nan)
    else:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        values = [low, low + 1, high, high - 1, high - 2, high // 2 + 1, high // 3, 5, 0]
    row = torch.tensor(values, dtype=dtype)
    if dtype.is_floating_point and op in ("sum", "avg"):
        return torch.stack([row.where(torch.arange(LENGTH) % size == r, 0) for r in range(size)])
    return torch.stack([torch.cat([row[rank:], row[:rank]]) for rank in range(size)])


def cases(dtype, size):
    """(collective, options, each rank's input)"""
    for collective, op in itertools.product(("all_reduce", "reduce_scatter"), OPS):
        if can_reduce(dtype, op):
            rows = ends(dtype, size, op)
            xs = [torch.stack([rows[(r + i) % size] for i in range(size)]) for r in range(size)]
            yield collective, {"op": op}, xs
    xs = [data(rank, (size, LENGTH), dtype, kind="bits") for rank in range(size)]
    for rank, x in enumerate(xs if dtype.is_floating_point else ()):
        x[0, :2] = torch.tensor([-0.0, torch.finfo(dtype).max], dtype=torch.float64).roll(rank)
    yield "all_gather", {"dim": 1}, xs
    yield "all_to_all", {}, xs
    yield "broadcast", {"src": size - 1}, xs


def check(y, collective, options, xs):
    op, dim, root = options.get("op", "sum"), options.get("dim", 0), options.get("src", 0)
    expected = answer(collective, xs, dist.get_rank(), op, dim, root)
    context = f"{collective} {options} {xs[0].dtype}"
    if "op" not in options:
        assert torch.equal(bits(y.cpu()), bits(expected)), context
    if expected.is_complex():
        y, expected = torch.view_as_real(y.cpu()), torch.view_as_real(expected)
    assert_same(y, expected, context)


def exact(*routes):
    with warnings.catch_warnings(), taking(*routes):
        warnings.filterwarnings("error", "all_reduce_hbm")
        for dtype in DTYPES:
            for collective, options, xs in cases(dtype, dist.get_world_size()):
                x = xs[dist.get_rank()]
                unaligned = torch.cat([x.flatten()[:1], x.flatten()]).to(device())[1:].view(x.shape)
                check(getattr(ar, collective)(unaligned, **options), collective, options, xs)


@pytest.mark.parametrize(
    ("kind", "size", "routes"),
    [
        ("shm", 2, ["shm"]),
        ("dist", 2, ["dist"]),
        ("staged", 3, ["staged", "dist"]),
        pytest.param("nki", 2, ["dist"], marks=neuron),
        pytest.param("nki", 4, ["dist", "nki"], marks=neuron),
    ],
)
def test_the_ends_of_every_range_arrive_exact(on, kind, size, routes):
    on(kind, size, exact, *routes)


def beyond_the_limits():
    """A large broadcast, and more ranks than fp32 can sum limbs for."""
    with mock.patch.multiple(backend, GATHERED_BYTES=0, LIMB_RANKS=2), taking("dist"):
        for dtype in (torch.bfloat16, torch.uint8, torch.int32, torch.int64):
            for collective, options, xs in cases(dtype, 4):
                if collective == "broadcast" or "op" in options:
                    xs = [x[:, :7] for x in xs] if "op" in options else [x[0] for x in xs]
                    y = getattr(ar, collective)(xs[dist.get_rank()].to("neuron"), **options)
                    check(y, collective, options, xs)


@neuron
def test_large_broadcasts_and_large_groups_are_exact(on):
    on("nki", 4, beyond_the_limits)


def bytes_sent():
    from torch_neuronx.backend import sent

    for dtype in (torch.uint8, torch.bool, torch.int16, torch.float8_e5m2, torch.int64):
        x = data(dist.get_rank(), (4, 64), dtype, kind="bits").to("neuron")
        for collective in COLLECTIVES[1], COLLECTIVES[3], COLLECTIVES[4]:
            sent.clear()
            getattr(ar, collective)(x, *[0] * (collective == "broadcast"))
            assert sent == [x.nbytes], (collective, dtype)


def test_data_is_sent_at_its_own_size(on):
    on("nki", 4, bytes_sent)


@in_graphs()
def compiled(dtype, whole):
    calls = list(cases(dtype, dist.get_world_size()))[:: 1 if whole else 4]
    inputs = [xs[dist.get_rank()].to("neuron") for *_, xs in calls]
    functions = [(getattr(ar, collective), options) for collective, options, _ in calls]

    def step(inputs):
        return [call(x, **options) for (call, options), x in zip(functions, inputs)]  # noqa: B905

    torch.compiler.reset()
    results = torch.compile(step, backend="aot_eager", fullgraph=whole)(inputs)
    for y, case in zip(results, calls, strict=True):
        check(y, *case)
    if not whole:
        torch.compiler.reset()
        with pytest.raises(RuntimeError, match=f"cannot compile an exact all_reduce of {dtype}"):
            torch.compile(step, backend="aot_eager", fullgraph=True)(inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "whole"),
    [
        *((dtype, True) for dtype in (torch.uint8, torch.bool, torch.int32)),
        *((dtype, False) for dtype in (torch.uint32, torch.int64, torch.float64)),
    ],
    ids=str,
)
def test_a_compiled_call_is_exact_or_says_that_it_cannot_be_compiled(on, dtype, whole):
    on("nki", 2, compiled, dtype, whole)
