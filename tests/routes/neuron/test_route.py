"""The `nki` route. Tests marked `neuron` also run on Trainium; the rest need the stand-in."""

import contextlib
import functools
import io
import os
import re
import socket
import sys
import types
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import all_reduce_hbm as ar
from all_reduce_hbm.cli import main
from oracle import answer, assert_same, data
from ranks import Ranks, init, my_rank, stand_in
from support import taking

KERNELS = "nkilib.experimental.collectives.collectives"


def expect(route, reason="", shape=(128, 8), dtype=torch.bfloat16, members=None, **options):
    """Make an all_reduce, or options["collective"], and check its route, reason and result."""
    members = members or range(dist.get_world_size())
    xs = [data(peer, shape, dtype, kind="exact") for peer in members]
    place = list(members).index(dist.get_rank())
    x = xs[place].to("neuron")
    explained = ar.explain(x, **options)
    assert explained.route == route, explained
    assert reason in explained.reason, explained
    collective = options.pop("collective", "all_reduce")
    with taking(route):
        y = getattr(ar, collective)(x, **options)
    assert y.device.type == "neuron"
    assert_same(y, answer(collective, xs, place, options.get("op", "sum"), options.get("dim", 0)))
    assert_same(x, xs[place])


def guards():
    expect("nki", "all_reduce_hbm_kernel", shape=(2, 64, 16))
    expect("nki", dtype=torch.float32)
    expect(
        "dist",
        "row count, 100, is not a multiple of 128, which is this package's",
        shape=(2, 50, 16),
    )
    expect("dist", "retile=True", shape=(1, 1, 4096))
    expect("nki", shape=(1, 1, 4096), retile=True)
    expect("dist", "retile=True", shape=(3, 100))
    expect("dist", "not torch.int32", dtype=torch.int32)
    expect("dist", "op is 'max'", op="max")
    expect("dist", "op is 'avg'", op="avg")
    expect("dist", "empty", shape=(128, 0))
    expect("dist", "row count, 32", collective="reduce_scatter")
    huge = torch.empty(1, dtype=torch.bfloat16).to("neuron").expand(16384, 4096)
    assert "ALL_REDUCE_HBM_NKI_MAX_BYTES" in ar.explain(huge).reason
    assert ar.explain(huge[128:]).route == "nki"
    assert ar.explain(huge[:4096], collective="all_gather").route == "dist"
    parameter = torch.nn.Parameter(torch.ones(128, 2).to("neuron"))
    with taking("nki"), torch.no_grad():
        assert (ar.all_reduce(parameter).cpu() == 4).all()


@pytest.mark.neuron
def test_what_the_kernel_cannot_take_goes_to_dist(on):
    on("nki", 4, guards)


def retiled():
    """Among them a step's logits, for vocabularies of 32768 and 32000."""
    for shape in [(), (3, 100), (1, 1, 8192), (1, 1, 8000), (2, 1, 8000), (130, 3)]:
        expect("nki", "all_reduce_hbm_kernel", shape, retile=True)
        for dim in (0, -1):
            expect("nki", "", shape, collective="all_gather", dim=dim, retile=True)
    for collective, alike in [(ar.gather_from_group, True), (ar.all_gather, False)]:
        x = data(dist.get_rank(), (2, 8000)).to("neuron").requires_grad_()
        with taking("nki"):
            y = collective(x, dim=-1, retile=True)
        y.backward((grad := data(9, y.shape, kind="exact")).to("neuron"))
        assert_same(x.grad, grad.chunk(4, 1)[dist.get_rank()] * (1 if alike else 4))
    assert ar.explain(x, collective="gather_from_group", retile=True).route == "nki"
    assert "retile=True" in ar.explain(x, collective="gather_from_group").reason


@pytest.mark.neuron
def test_retile_takes_any_shape_to_the_kernel(on):
    on("nki", 4, retiled)


def subgroups():
    from torch.distributed.device_mesh import init_device_mesh

    rank = dist.get_rank()
    pair = [rank // 2 * 2, rank // 2 * 2 + 1]
    expect("local", members=[rank], ranks=[[0], [1], [2], [3]])
    expect("nki", members=pair, ranks=[[2, 3], [0, 1]])
    with pytest.raises(RuntimeError, match=r"dist.new_group\(\[[02], [13]\]\)"):
        ar.all_reduce(torch.ones(3).to("neuron"), pair)
    groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    expect("nki", members=pair, ranks=groups[rank // 2])
    expect("dist", "row count", (3, 8), members=pair, ranks=[[0, 1], [2, 3]])
    expect(
        "dist",
        "whole chips",
        (256, 2),
        members=pair,
        ranks=[[0, 1], [2, 3]],
        collective="all_to_all",
    )
    expect(
        "nki",
        members=pair,
        ranks=init_device_mesh("neuron", (2, 2), mesh_dim_names=("d", "t"))["t"],
    )
    dist.new_group([1, 2])
    if rank in (1, 2):
        expect("dist", "pass one", members=[1, 2], ranks=[1, 2])
        expect("dist", "differ in size", members=[1, 2], ranks=[[0], [1, 2], [3]])
        expect("dist", "", (6, 2), members=[1, 2], ranks=[1, 2], collective="all_to_all")


@pytest.mark.neuron
def test_subgroups_need_a_partition(on):
    on("nki", 4, subgroups)


def three_of_four():
    trio = [0, 2, 3]
    group = dist.new_group(trio)
    if dist.get_rank() not in trio:
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for ranks in (trio, group, [trio, [1]]):
            for collective in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all"):
                options = {"members": trio, "ranks": ranks, "collective": collective}
                expect("dist", "3 ranks do not divide the world's 4", (384, 2), **options)
    assert sum("host's memory" in str(warning.message) for warning in caught) == 1
    x = data(dist.get_rank(), (5,)).to("neuron").requires_grad_()
    assert_same(ar.broadcast(x.detach(), 2, trio), data(2, (5,)))
    ar.all_gather(x, trio).sum().backward()
    assert x.grad.tolist() == [3] * 5


@pytest.mark.neuron
def test_a_group_that_does_not_divide_the_world_goes_through_the_host(on):
    on("nki", 4, three_of_four)


def compiles_three_of_four():
    def step(x):
        return ar.all_reduce(x, [0, 1, 2])

    if dist.get_rank() < 3:
        with pytest.raises(RuntimeError, match="cannot compile a collective among 3 ranks"):
            torch.compile(step, backend="eager")(torch.ones(128, 2).to("neuron"))


def test_compiling_a_call_on_such_a_group_says_why_it_cannot(on):
    on("nki", 4, compiles_three_of_four)


def gathers_columns():
    def gather(route, reason, *shape, **options):
        expect(route, reason, shape, collective="all_gather", dim=len(shape) - 1, **options)

    gather("nki", "nkilib's allgather_sb2sb,", 128, 512)
    gather("nki", "nkilib's allgather_sb2sb,", 2, 1, 4096)
    gather("nki", "nkilib's allgather_sb2sb,", 3, 5, dtype=torch.float32)
    gather("nki", "nkilib's allgather_sb2sb_tiled,", 2, 128, 8)
    gather("nki", "all_gather_hbm_kernel, at LNC 2 (not allgather_sb2sb: it takes up to", 384, 8)
    gather("nki", "(not allgather_sb2sb: a gathered row may have 32768 bytes", 128, 4097)
    gather("dist", "(not allgather_sb2sb: a gathered row may have 32768 bytes", 1, 4097)
    gather("dist", "or a multiple of 256", 130, 8)
    gather("dist", "not torch.int32", 4, 8, dtype=torch.int32)
    gather("dist", "empty", 4, 0)
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    pair = dist.get_process_group_ranks(pairs[dist.get_rank() // 2])
    gather("dist", "whole chips", 4, 8, members=pair, ranks=[[0, 1], [2, 3]])
    expect("nki", "all_gather_hbm_kernel", (2, 64, 8), collective="all_gather", dim=1)

    x = data(dist.get_rank(), (4, 8)).to("neuron").requires_grad_()
    with taking("nki"):
        ar.gather_from_group(x).backward(data(9, (4, 32)).to("neuron"))
    assert_same(x.grad, data(9, (4, 32)).chunk(4, 1)[dist.get_rank()])


@pytest.mark.neuron
def test_the_last_dimension_is_gathered_by_sb2sb_within_its_limits(on):
    on("nki", 4, gathers_columns)


def lnc_is_checked():
    from torch_neuronx.utils import get_logical_neuron_cores

    actual = int(get_logical_neuron_cores())
    expect("nki", f"LNC {actual}")
    expect("nki", lnc=actual)
    with taking(), pytest.raises(ValueError, match=f"lnc={3 - actual}.*has LNC {actual}"):
        ar.all_reduce(torch.ones(128, 2).to("neuron"), lnc=3 - actual)


@pytest.mark.neuron
def test_lnc_is_detected_and_checked(on):
    on("nki", 2, lnc_is_checked)


def neuron_ranks(size=2, change=None, **env):
    return Ranks(size, "neuron", env, functools.partial(altered, change))


def altered(change):
    stand_in()
    if change:
        change()


@pytest.mark.parametrize("variable", ["NEURON_LOGICAL_NC_CONFIG", "STAND_IN_LNC"])
def test_lnc_1(variable):
    with neuron_ranks(4, **{variable: 1}) as ranks:
        ranks.run(lnc_is_checked)
        ranks.run(
            functools.partial(expect, "dist", "whole chips", (512, 2), collective="all_to_all")
        )


def launched():
    from torch_neuronx.nki_hop import launches, wraps

    expect("nki", shape=(2, 64, 16))
    expect("nki", shape=(1, 1, 4096), retile=True)
    assert wraps.count("all_reduce") == 1
    return launches[-2:]


def test_the_kernel_gets_bf16_in_two_dimensions(on):
    shapes = [("all_reduce", [[0, 1]], shape, torch.bfloat16) for shape in [(128, 16), (128, 32)]]
    assert on("nki", 2, launched) == [shapes] * 2


def columns_launched():
    from torch_neuronx.nki_hop import launches

    for shape in [(2, 3, 16), (4, 64, 16)]:
        expect("nki", shape=shape, collective="all_gather", dim=2)
    return [(kernel, shape) for kernel, _, shape, _ in launches[-2:]]


def test_sb2sb_gets_the_tensor_as_it_is(on):
    launched = [("allgather_sb2sb", (6, 16)), ("allgather_sb2sb_tiled", (256, 16))]
    assert on("nki", 4, columns_launched) == [launched] * 4


def multiplies(reason, shape=(512, 128), widths=(512,), dtype=torch.bfloat16, **options):
    """Check all_gather_matmul's reason and results, and return the kernels that it launched."""
    from torch_neuronx.nki_hop import launches

    rank, options = dist.get_rank(), {"return_a": False, **options}
    shards = [data(peer, shape, dtype, kind="exact") for peer in range(dist.get_world_size())]
    whole = torch.cat(shards, options.get("gather_dim", 0))
    weights = [data(rank, (width, whole.shape[-1]), dtype, 1, "exact") for width in widths]
    a, bs = shards[rank].to("neuron"), [weight.to("neuron").T for weight in weights]
    assert reason in ar.explain(a, collective="all_gather_matmul", bs=bs, **options).reason
    launches.clear()
    with taking("nki"):
        gathered, products = ar.all_gather_matmul(a, bs, **options)
    for product, weight in zip(products, weights, strict=True):
        assert_same(product, (whole.float() @ weight.float().T).to(dtype))
    assert torch.equal(gathered.cpu(), whole) if options["return_a"] else gathered is None
    return [kernel for kernel, *_ in launches]


def test_the_fused_kernel_is_opt_in(on):
    assert on("nki", 4, multiplies, "ALL_REDUCE_HBM_NKI_MATMUL=1") == [["all_gather"]] * 4


def fuses():
    from torch_neuronx import nki_hop

    fused = ["allgather_compute_matmul"]
    assert multiplies("nkilib's allgather_compute_matmul") == fused
    assert multiplies("allgather_compute_matmul", (1, 512, 256), gather_dim=1) == fused
    for reason, options in [
        ("return_a=False", {"return_a": True}),
        ("pass one b", {"widths": (512, 512)}),
        ("leading dimension", {"shape": (2, 256, 128), "gather_dim": 1}),
        ("leading dimension", {"shape": (512, 128), "gather_dim": 1}),
        ("bfloat16", {"dtype": torch.float32}),
        ("whole tiles", {"shape": (640, 128)}),
        ("whole tiles", {"shape": (512, 130)}),
        ("whole tiles", {"widths": (520,)}),
    ]:
        assert multiplies(reason, **options) in (["all_gather"], ["allgather_sb2sb_tiled"])
    a, b = (torch.empty(1).bfloat16().to("neuron").expand(rows, 4096) for rows in (512, 4096))
    explained = ar.explain(a, collective="all_gather_matmul", bs=[b], return_a=False)
    assert "more than 8388608 bytes" in explained.reason

    rank, shapes = dist.get_rank(), [(512, 128), (128, 512), (2048, 512)]
    a, b, grad = ([data(peer, shape, kind="exact") for peer in range(4)] for shape in shapes)
    leaves = [x[rank].bfloat16().to("neuron").requires_grad_() for x in (a, b)]
    _, (product,) = ar.all_gather_matmul(leaves[0], leaves[1:], return_a=False)
    assert nki_hop.launches[-1][0] == fused[0]
    product.backward(grad[rank].bfloat16().to("neuron"))
    grad_a = sum(grad[peer] @ b[peer].T for peer in range(4)).chunk(4)[rank]
    for leaf, expected in zip(leaves, [grad_a, torch.cat(a).T @ grad[rank]], strict=True):
        assert (leaf.grad.cpu() - expected).norm() < 0.01 * expected.norm()

    nki_hop.failing[fused[0]] = "compile"
    with pytest.raises(RuntimeError, match=r"\[512, 384\] and \[384, 512\].*NKI_MATMUL=0"):
        multiplies("", (512, 384))


def test_the_fused_kernel_serves_all_gather_matmul_within_its_limits():
    with neuron_ranks(4, ALL_REDUCE_HBM_NKI_MATMUL=1) as ranks:
        ranks.run(fuses)


def without_the_trn2_kernels():
    expect("nki", "not allgather_sb2sb: it needs trn2", collective="all_gather", dim=1)
    assert multiplies("no all_gather_matmul kernel for this platform") == ["all_gather"]


def old_nkilib_without_them_on_rank_1():
    for module in ("sb2sb_allgather", "fgcc") if my_rank() == 1 else ():
        sys.modules[f"nkilib.experimental.collectives.{module}"] = None


@pytest.mark.parametrize(
    "options", [{"STAND_IN_PLATFORM": "trn3"}, {"change": old_nkilib_without_them_on_rank_1}]
)
def test_the_trn2_kernels_may_be_absent(options):
    with neuron_ranks(4, ALL_REDUCE_HBM_NKI_MATMUL=1, **options) as ranks:
        ranks.run(without_the_trn2_kernels)


def fails(stage, width):
    from torch_neuronx.nki_hop import failing

    for kernel, name, collective, shape in [
        ("all_reduce", "all_reduce_hbm_kernel", ar.all_reduce, (128, width)),
        ("reduce_scatter", "reduce_scatter_hbm_kernel", ar.reduce_scatter, (512, width)),
        ("allgather_sb2sb", "allgather_sb2sb", ar.gather_from_group, (3, width)),
    ]:
        x, failing[kernel] = torch.ones(shape).to("neuron"), stage
        said = f"rank {dist.get_rank()}, nkilib's {name} failed.*{re.escape(str(list(shape)))}"
        for _ in range(2):
            with pytest.raises(RuntimeError, match=f"{said}, torch.float32.*ROUTE=dist.*said: ."):
                collective(x)
        failing.clear()
    expect("nki", shape=(128, width), dtype=torch.float32)


@pytest.mark.parametrize(("stage", "width"), [("trace", 71), ("compile", 73)])
def test_a_kernel_that_fails_to_compile_is_named_with_its_shape_and_a_cure(on, stage, width):
    on("nki", 4, fails, stage, width)


def goes_on_without_its_peer():
    """Rank 1 makes its calls only after rank 0 has come back from them."""
    from torch_neuronx.backend import calls

    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    for route, shape in [("nki", (2, 64, 5)), ("dist", (3, 5))]:
        xs = [data(peer, shape, kind="exact") for peer in range(2)]
        x = xs[rank].to("neuron")
        ar.all_reduce(x).cpu()
        calls.clear()
        if rank == 1:
            store.wait([f"back from {route}"], timedelta(seconds=20))
        with taking(route):
            y = ar.all_reduce(x)
        store.set(f"back from {route}", "")
        assert_same(y, xs[0] + xs[1])
    for collective in (ar.all_gather, ar.reduce_scatter, lambda x: ar.broadcast(x, 1)):
        collective(x[:2])
    assert calls == [
        (name, False) for name in ("allreduce", "allgather", "reduce_scatter", "allgather")
    ]


def test_a_repeated_call_only_queues_its_work_and_not_as_an_async_op(on):
    on("nki", 2, goes_on_without_its_peer)


def decodes():
    def hints(*shape, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ar.all_reduce(torch.ones(shape).to("neuron"), **options)
        return [str(warning.message) for warning in caught]

    ar.explain(torch.ones(1, 1, 4096).to("neuron"))
    assert hints(1, 1, 4096, retile=True) + hints(3, 100) + hints(1, 4096, op="max") == []
    (hint,) = hints(1, 1, 4096)
    assert "Pass retile=True" in hint
    assert hints(1, 1, 4096) + hints(2, 1, 4096) == []


def test_a_decode_step_that_misses_the_kernel_is_told_of_retile_once():
    with neuron_ranks() as ranks:
        ranks.run(decodes)


def placeholder():
    class Finder:
        def find_spec(self, name, *_):
            if name == "nki":
                raise ImportError("WRONG PACKAGE. Please install the real one")

    sys.meta_path.insert(0, Finder())


def old_nkilib_on_rank_1():
    if my_rank() == 1:
        sys.modules[KERNELS] = None


def old_torch_neuronx():
    del sys.modules["torch_neuronx"].wrap_nki


def refuses(message):
    for shape in [(128, 2), (3,)]:
        with pytest.raises(
            ImportError, match=f"{message}.*AWS's Neuron.*ALL_REDUCE_HBM_ROUTE=dist"
        ):
            ar.all_reduce(torch.ones(shape).to("neuron"), lnc=2)
    with taking("shm"):
        assert ar.all_reduce(torch.ones(())).item() == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (placeholder, "ranks 0, 1: nki is a placeholder"),
        (old_nkilib_on_rank_1, "rank 1: nki-library is missing or too old"),
        (old_torch_neuronx, "torch-neuronx is missing or too old"),
    ],
)
def test_a_broken_installation_says_what_to_install(change, message):
    with neuron_ranks(change=change) as ranks:
        ranks.run(refuses, message)
    with neuron_ranks(change=change, ALL_REDUCE_HBM_ROUTE="dist") as ranks:
        ranks.run(expect, "dist", "ALL_REDUCE_HBM_ROUTE")


def on_the_xla_build(folder):
    sys.path.insert(0, str(folder))
    with pytest.warns(RuntimeWarning, match="is the XLA build.*Install the native build"):
        ar.init_process_group(world_size=1)
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        assert main(["doctor", "--neuron"]) == 1
    assert re.search(r"FAIL +torch-neuronx .*XLA build.*\n.*native build", printed.getvalue())
    assert "none served a call" in printed.getvalue()


@pytest.mark.parametrize("source", ["def trace(): ...", "import torch_xla"])
def test_the_xla_build_is_told_from_the_native_one(tmp_path, source):
    (tmp_path / "torch_neuronx.py").write_text(source)
    with Ranks(1, None) as ranks:
        ranks.run(on_the_xla_build, tmp_path)


def checkout_without_all_gather_on_rank_1():
    module = __import__(KERNELS, fromlist=["*"])
    if my_rank() == 1:
        del module.all_gather_hbm_kernel
    sys.modules[KERNELS], sys.modules[f"nkilib_src.{KERNELS}"] = None, module
    sys.modules["nkilib_src"] = types.ModuleType("nkilib_src")


def test_a_missing_kernel_leaves_the_others():
    with neuron_ranks(change=checkout_without_all_gather_on_rank_1) as ranks:
        ranks.run(
            functools.partial(expect, "dist", "no all_gather kernel", collective="all_gather")
        )
        ranks.run(expect, "nki")


def two_hosts():
    socket.gethostname = lambda: f"host{my_rank()}"


def two_lncs():
    warnings.simplefilter("ignore")
    os.environ["NEURON_LOGICAL_NC_CONFIG"] = str(my_rank() + 1)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"change": two_hosts}, "spans hosts"),
        ({"change": two_lncs}, "differ in their LNC"),
        ({"ALL_REDUCE_HBM_NKI_MAX_BYTES": 2048}, "2048 bytes is too large"),
    ],
)
def test_ranks_agree_on_dist(options, reason):
    with neuron_ranks(**options) as ranks:
        ranks.run(expect, "dist", reason)


def import_then_start():
    for name in [name for name in sys.modules if name.startswith("all_reduce_hbm")]:
        del sys.modules[name]
    import all_reduce_hbm
    from all_reduce_hbm.launch import default_backend

    assert not torch.neuron.started
    init(default_backend())
    return all_reduce_hbm.explain(torch.ones(128, 1).to("neuron")).route


def test_nothing_touches_the_runtime_before_the_process_group():
    with Ranks(2, None, setup=stand_in) as ranks:
        assert ranks.run(import_then_start) == ["nki"] * 2


def compiled(traceable):
    from torch_neuronx import nki_hop

    if not traceable:
        del nki_hop.register_nki_constant_args
    graphs, rank = [], dist.get_rank()

    def backend(graph, _):
        graphs.append(graph.print_readable(print_output=False))
        return graph

    def step(x):
        return ar.all_reduce(x * 2, [0, 1], 2), ar.all_gather(x[:3]), ar.reduce_scatter(x, op="avg")

    xs = [data(peer, (128, 4), kind="exact") for peer in range(2)]
    results = torch.compile(step, backend=backend, fullgraph=True)(xs[rank].to("neuron"))
    assert_same(results[0], 2 * answer("all_reduce", xs, rank))
    assert_same(results[1], torch.cat([x[:3] for x in xs]))
    assert_same(results[2], answer("reduce_scatter", xs, rank, "avg"))
    (graph,) = graphs
    assert "torch.ops.all_reduce_hbm" not in graph  # The Neuron compiler could not run it.
    assert ("stand_in.launch" in graph) == traceable
    assert ("_c10d_functional.all_reduce" in graph) != traceable


@pytest.mark.parametrize("traceable", [True, False])
def test_compile_traces_the_kernel_or_functional_collectives(traceable):
    with neuron_ranks() as ranks:
        ranks.run(compiled, traceable)
