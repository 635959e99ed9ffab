import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import all_reduce_hbm as ar
from oracle import data
from support import taking


def everything(x, w, ranks, ar=ar):
    h = ar.copy_to_group(x, ranks)
    gathered, (product,) = ar.all_gather_matmul(h, [w], ranks)
    return (
        ar.all_reduce(x.T, ranks, op="avg"),
        ar.NkiAllReduce.apply(h, ranks),
        ar.all_reduce(y := x * 2, ranks, 2, out=y),
        ar.gather_from_group(x, ranks),
        ar.reduce_scatter(ar.all_to_all(ar.all_gather(x, ranks), ranks), ranks, dim=-2),
        ar.broadcast(x.detach(), 1, ranks),
        gathered,
        ar.matmul_reduce_scatter(product, w, ranks),
        *ar.all_reduce_rmsnorm(x, h, w[0], ranks),
    )


def compare(compiled, eager, rows, route, package=ar):
    """Values, strides and gradients."""
    rank, outcomes = dist.get_rank(), []
    for function in (eager, compiled):
        inputs = [data(rank, shape).requires_grad_() for shape in [(rows, 8), (8, 8)]]
        with taking(route, package=package):
            ys = function(*inputs)
            grads = torch.autograd.grad(sum(y.sum() for y in ys), inputs)
        outcomes.append((ys, grads))
    torch.testing.assert_close(outcomes[1][0], outcomes[0][0], check_stride=True)
    torch.testing.assert_close(outcomes[1][1], outcomes[0][1])


def with_inductor(route, package=ar):
    def step(x, w):
        return everything(x, w, None, package)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    compare(compiled, step, 6, route, package)
    with torch.compiler.set_stance("fail_on_recompile"):
        compare(compiled, step, 10, route, package)


@pytest.mark.parametrize("route", ["shm", "dist"])
@pytest.mark.slow
def test_inductor_with_dynamic_shapes(on, route):
    on(route, 2, with_inductor, route)


def with_each_form_of_ranks():
    from torch.distributed.device_mesh import init_device_mesh

    def step(x, ranks):
        return ar.all_gather(x, ranks)

    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    groups = [mesh.get_group("dp"), mesh.get_group("tp")]
    lists = [[rank % 2, rank % 2 + 2], [rank // 2 * 2, rank // 2 * 2 + 1]]
    for forms in ([mesh["dp"], mesh["tp"]], groups, lists, [[[0, 2], [1, 3]], [[0, 1], [2, 3]]]):
        torch.compiler.reset()
        compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
        for ranks, members in list(zip(forms, lists, strict=True)) * 2:
            with taking("shm"):
                assert compiled(torch.tensor([rank]), ranks).tolist() == members, ranks


@pytest.mark.slow
def test_a_compiled_function_follows_its_ranks_argument(on):
    on("shm", 4, with_each_form_of_ranks)


def used_on_one_rank_only():
    rank = dist.get_rank()

    def step(x):
        first, second, again = ar.all_reduce(x), ar.all_gather(x), ar.all_reduce(x)
        third = ar.broadcast(x, 0)
        return (third + 1, second + 1) if rank == 0 else (again + first,)

    before = ar.stats()["shm"]
    results = torch.compile(step, fullgraph=True)(torch.full((2,), rank + 1.0))
    return ar.stats()["shm"] - before, [result.tolist() for result in results]


@pytest.mark.slow
def test_no_collective_is_dropped_merged_or_reordered(on):
    assert on("shm", 2, used_on_one_rank_only) == [(4, [[2, 2], [2, 2, 3, 3]]), (4, [[6, 6]])]


def opcheck():
    from all_reduce_hbm.core.compile import collective
    from all_reduce_hbm.fused import matmul, rmsnorm

    x, w = data(dist.get_rank(), (4, 6)), data(0, (6, 6))
    group = [0, 1], dist.get_rank(), dist.group.WORLD.group_name
    cases = [
        *(
            (collective, (x.T, *group, name, "sum", 0, 0))
            for name in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
        ),
        (matmul.fused_matmul, (x, [w], *group, "all_gather_matmul", 0, "sum", True)),
        (matmul.fused_matmul, (x, [w], *group, "matmul_reduce_scatter", 1, "avg", False)),
        (rmsnorm.rmsnorm, (x, None, w[0], *group, 1e-6)),
    ]
    for op, arguments in cases:
        with taking("shm"):
            assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_opcheck(on):
    on("shm", 2, opcheck)


class Reducer(torch.nn.Module):
    def forward(self, x):
        return ar.all_reduce(x)


def without_data():
    x, w = data(dist.get_rank(), (6, 8)), data(0, (8, 8))
    shapes = [y.shape for y in everything(x, w, None)]
    with taking():
        assert [y.shape for y in everything(x.to("meta"), w.to("meta"), None)] == shapes
        with FakeTensorMode() as mode:
            assert [y.shape for y in everything(*map(mode.from_tensor, (x, w)), None)] == shapes
    ar.all_reduce(x)
    for traced in (
        make_fx(lambda x: ar.all_reduce(x))(x),
        make_fx(lambda x: ar.all_reduce(x), pre_dispatch=True)(x),
        torch.export.export(Reducer(), (x,)).module(),
        # torch 2.16 has dropped this tracer.
        *([torch.jit.trace(lambda x: ar.all_reduce(x), x)] if hasattr(torch.jit, "trace") else []),
    ):
        with taking("shm"):
            assert (traced(torch.ones(6, 8)) == 2).all()


def test_meta_fake_and_traced_tensors(on):
    on("shm", 2, without_data)
