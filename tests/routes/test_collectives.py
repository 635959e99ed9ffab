"""One meaning on every route: each collective, on each route, at 2, 3 and 4 ranks."""

import inspect
import random

import pytest
import torch
import torch.distributed as dist

import all_reduce_hbm as ar
from oracle import COLLECTIVES, FLOATS, INTEGERS, answer, assert_same, data
from support import device, taking

NKI = pytest.param("nki", marks=pytest.mark.neuron)
KERNEL_DTYPES = FLOATS[:3]
MOVABLE = [torch.bool, torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2]


def laid_out(x, layout):
    """The same values on this rank's device, with other strides or at an odd address."""
    x = x.to(device())
    if layout == "transposed" and x.ndim > 1:
        return x.transpose(0, -1).contiguous().transpose(0, -1)
    if layout == "stepped":
        return x.new_empty((*x.shape, 2))[..., 1].copy_(x)
    if layout == "offset":
        return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
    return x


def run_case(route, collective, shape, dtype, seed, layout="plain", **options):
    rank, size = dist.get_rank(), dist.get_world_size()
    kind = "normal" if route == "shm" else "exact"
    xs = [data(peer, shape, dtype, seed, kind) for peer in range(size)]
    root = options.get("src", 0)
    expected = answer(collective, xs, rank, options.get("op", "sum"), options.get("dim", 0), root)
    x, context = laid_out(xs[rank], layout), f"{collective} {shape} {dtype} {layout} {options}"
    assert ar.explain(x, collective=collective, **options).route == route, context
    with taking(route):  # The second call is replayed, where that is possible.
        results = [getattr(ar, collective)(x, **options) for _ in range(2)]
    for result in results:
        if route != "shm" and options.get("op") == "avg":
            torch.testing.assert_close(result.cpu(), expected)
        else:
            assert_same(result, expected, context)
        assert result.is_contiguous(), context
    assert_same(x, xs[rank], context)


def random_options(collective, shape, dtype, size, chance):
    options = {}
    if collective in ("all_gather", "reduce_scatter"):
        options["dim"] = chance.randrange(-len(shape), len(shape)) if shape else 0
    if collective in ("reduce_scatter", "all_to_all"):
        shape[options.get("dim", 0)] *= size
    if "reduce" in collective:
        ops = ["sum", "avg"] if dtype.is_complex else ["sum", "max", "min"]
        options["op"] = chance.choice(ops + ["avg"] * dtype.is_floating_point)
    if collective == "broadcast":
        options["src"] = chance.randrange(size)
    return options


def random_cases(route, collective, count):
    size = dist.get_world_size()
    chance = random.Random(f"{collective} {size}")
    dtypes = FLOATS + INTEGERS + MOVABLE[: 3 if "reduce" in collective else None]
    for seed in range(count):
        ndim = chance.randint(collective in ("reduce_scatter", "all_to_all"), 3)
        shape = [chance.choice([0, 1, 1, 2, 3, 5, 7, 17, 33, 61]) for _ in range(ndim)]
        dtype = dtypes[seed % len(dtypes)]
        options = random_options(collective, shape, dtype, size, chance)
        layout = chance.choice(["plain", "transposed", "stepped", "offset"])
        run_case(route, collective, shape, dtype, seed, layout, **options)


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("size", [2, 3, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("kind", "route", "count"),
    [
        ("shm", "shm", 60),
        ("tiny", "shm", 120),
        ("dist", "dist", 51),
        pytest.param("nki", "dist", 17, marks=pytest.mark.neuron),
    ],
)
def test_random_shapes_dtypes_and_layouts(on, kind, route, count, size, collective):
    on(kind, size, random_cases, route, collective, count)


def tiled_cases(route, collective):
    size = dist.get_world_size()
    if route == "nki" and (collective == "broadcast" or (collective == "all_to_all" and size < 4)):
        route = "dist"
    along = {"all_gather": [0, 1, -1], "reduce_scatter": [0, 1, -1]}.get(collective, [None] * 3)
    for seed, (dtype, dim) in enumerate(zip(KERNEL_DTYPES, along, strict=True)):
        options = {"src": size - 1} if collective == "broadcast" else {}
        options.update({} if dim is None else {"dim": dim})
        shape = (2 * size, 64 * size, 6 * size)
        run_case(
            route, collective, shape, dtype, seed, ["plain", "transposed"][seed % 2], **options
        )


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("route", ["shm", "dist", NKI])
def test_activation_shapes(on, route, size, collective):
    on(route, size, tiled_cases, route, collective)


def edge_shapes(route):
    size = dist.get_world_size()
    for shape in [(), (0,), (0, 3), (size, 0)]:
        for collective in COLLECTIVES:
            if shape or collective not in ("reduce_scatter", "all_to_all"):
                options = {"src": 0} if collective == "broadcast" else {}
                run_case(route, collective, shape, torch.float32, 0, **options)


@pytest.mark.parametrize(
    ("kind", "route"),
    [("shm", "shm"), ("dist", "dist"), pytest.param("nki", "dist", marks=pytest.mark.neuron)],
)
def test_empty_and_0_dim_tensors(on, kind, route):
    on(kind, 3, edge_shapes, route)


def special_values(route):
    rank, size = dist.get_rank(), dist.get_world_size()
    for dtype in FLOATS:
        xs = [data(peer, (size, 5), dtype, kind="exact") for peer in range(size)]
        for peer in range(size):
            xs[peer][:, peer] = torch.nan
        for op in ("max", "min", "sum"):
            for collective in ("all_reduce", "reduce_scatter"):
                with taking(route):
                    result = getattr(ar, collective)(xs[rank], op=op)
                assert_same(result, answer(collective, xs, rank, op))
    large = torch.full((3,), 60000.0 - 64 * rank, dtype=torch.float16)
    assert ar.all_reduce(large, op="avg").tolist() == [60000.0 - 32 * (size - 1)] * 3


@pytest.mark.parametrize("route", ["shm", "dist"])
def test_nan_wins_and_avg_does_not_overflow(on, route):
    on(route, 3, special_values, route)


def lazy_tensors(route):
    from torch.distributed._functional_collectives import all_reduce as functional

    rank = dist.get_rank()
    xs = [data(peer, (6,), torch.complex64, kind="exact") + 100 + 100j for peer in range(2)]
    reals = [x.real.contiguous() for x in xs]
    with taking(route):
        for _ in range(2):
            assert_same(ar.all_reduce(xs[rank]), xs[0] + xs[1])
            assert_same(ar.all_reduce(xs[rank].conj()), (xs[0] + xs[1]).conj())
            assert_same(ar.all_reduce(reals[rank]), reals[0] + reals[1])
            assert_same(ar.all_reduce(reals[rank]._neg_view()), -(reals[0] + reals[1]))
            out = torch.empty(6)._neg_view()
            assert_same(ar.all_reduce(reals[rank], out=out), reals[0] + reals[1])
            pending = functional(reals[rank], "sum", dist.group.WORLD)
            assert_same(ar.all_reduce(pending), 2 * (reals[0] + reals[1]))
            with torch.inference_mode():
                x = reals[rank].clone()
                assert_same(ar.all_reduce(x, out=x), reals[0] + reals[1])
                assert ar.all_reduce(x).is_inference()
            with torch.device("meta"):
                assert_same(ar.all_reduce(reals[rank]), reals[0] + reals[1])


@pytest.mark.parametrize("route", ["shm", "dist"])
def test_lazy_bits_pending_tensors_and_modes(on, route):
    on(route, 2, lazy_tensors, route)


def group_forms(route):
    from torch.distributed.device_mesh import init_device_mesh

    rank = dist.get_rank()
    xs = [data(peer, (4, 3), kind="exact") for peer in range(4)]
    keeps_order = "sort_ranks" in inspect.signature(dist.new_group).parameters  # Not on torch 2.10.
    backwards = dist.new_group([3, 1, 0], **({"sort_ranks": False} if keeps_order else {}))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    forms = [
        ([3, 0, 2], [0, 2, 3]),
        ((1, 2), [1, 2]),
        (range(4), [0, 1, 2, 3]),
        ([[3, 0], [1, 2]], [0, 3] if rank in (0, 3) else [1, 2]),
        (backwards, [3, 1, 0] if keeps_order else [0, 1, 3]),
        (mesh["dp"], [rank % 2, rank % 2 + 2]),
        (mesh["tp"], [rank // 2 * 2, rank // 2 * 2 + 1]),
    ]
    for ranks, members in forms * 2:
        if rank in members:
            with taking(route):
                assert_same(ar.all_gather(xs[rank], ranks), torch.cat([xs[m] for m in members]))
                assert_same(ar.broadcast(xs[rank], members[1], ranks), xs[members[1]])
    with taking("local"):
        alone = ar.all_reduce(xs[rank], [rank], op="avg")
    assert_same(alone, xs[rank])
    assert alone.data_ptr() != xs[rank].data_ptr()


@pytest.mark.parametrize("route", ["shm", "dist"])
def test_every_form_of_ranks_with_overlapping_groups(on, route):
    on(route, 4, group_forms, route)


def profiled():
    x = torch.ones(256)
    ar.all_reduce(x)
    with torch.profiler.profile() as profile:
        ar.all_reduce(x)
        ar.all_gather(x)
    return [event.name for event in profile.events() if event.name.startswith("all_reduce_hbm")]


@pytest.mark.parametrize("route", ["shm", "dist"])
def test_profiler_shows_route_and_bytes(on, route):
    names = [f"all_reduce_hbm::{name} route={route} bytes=1024" for name in COLLECTIVES[:2]]
    assert on(route, 2, profiled) == [names] * 2
