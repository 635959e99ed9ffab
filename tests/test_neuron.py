"""The `nki` route. Tests marked `neuron` also run on Trainium; the rest need the stand-in."""

import functools
import os
import socket
import sys
import types
import warnings

import pytest
import torch
import torch.distributed as dist

import all_reduce_hbm as ar
from oracle import answer, assert_same, data
from ranks import STAND_IN, Ranks, init, my_rank, stand_in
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
    assert_same(y, answer(collective, xs, place, options.get("op", "sum")))
    assert_same(x, xs[place])


def guards():
    expect("nki", shape=(2, 64, 16))
    expect("nki", dtype=torch.float32)
    expect("dist", "row count, 100, is not a multiple of 128", shape=(2, 50, 16))
    expect("dist", "retile=True", shape=(1, 1, 4096))
    expect("nki", shape=(1, 1, 4096), retile=True)
    expect("dist", "not a multiple of 128", shape=(3, 100), retile=True)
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
    dist.new_group([0, 1, 2])
    if rank < 3:
        expect("dist", "pass one", members=[0, 1, 2], ranks=[0, 1, 2])
        expect("dist", "differ in size", members=[0, 1, 2], ranks=[[0, 1, 2], [3]])


@pytest.mark.neuron
def test_subgroups_need_a_partition(on):
    on("nki", 4, subgroups)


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
    from torch_neuronx.nki_hop import launches

    expect("nki", shape=(2, 64, 16))
    expect("nki", shape=(1, 1, 4096), retile=True)
    return launches[-2:]


def test_the_kernel_gets_bf16_in_two_dimensions(on):
    shapes = [("all_reduce", [[0, 1]], shape, torch.bfloat16) for shape in [(128, 16), (128, 32)]]
    assert on("nki", 2, launched) == [shapes] * 2


def placeholder():
    class Finder:
        def find_spec(self, name, *_):
            if name == "nki":
                raise ImportError("WRONG PACKAGE. Please install the real one")

    del sys.modules["nki"], sys.modules["nki.collectives"]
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


def warns_of_narrowing():
    with pytest.warns(RuntimeWarning, match="narrow torch.float64") as caught:
        [ar.all_reduce(torch.ones(2, dtype=torch.float64).to("neuron")) for _ in range(2)]
    return len(caught)


def test_64_bit_dtypes_warn_once():
    with neuron_ranks() as ranks:
        assert ranks.run(warns_of_narrowing) == [1, 1]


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


def breaks_each_rule():
    from nki.collectives import ReplicaGroup
    from nkilib.experimental.collectives.collectives import all_reduce_hbm_kernel as kernel
    from torch_neuronx import wrap_nki

    wrapped, world, x = wrap_nki(kernel[2]), ReplicaGroup([[0, 1]]), torch.ones(128, 2).to("neuron")
    for bad in (
        lambda: wrapped(x, world),
        lambda: wrapped[2](x, ReplicaGroup([[my_rank()]])),
        lambda: wrapped[2](x, ReplicaGroup([[0], [1]])),
        lambda: wrapped[2](x[:100], world),
        lambda: wrapped[2](x[None], world),
        lambda: wrapped[2](x.long(), world),
        lambda: wrapped[2](x[:, :1], world),
        lambda: wrapped[2](x.clone().requires_grad_(), world),
        lambda: wrap_nki(kernel),
    ):
        with pytest.raises(AssertionError):
            bad()
    assert sys.modules["torch_neuronx"].__file__.startswith(str(STAND_IN))


def test_the_stand_in_is_strict():
    with neuron_ranks() as ranks:
        ranks.run(breaks_each_rule)
