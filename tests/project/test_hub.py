"""The Hub variants, through the real `kernels`."""

import ast
import functools
import json
import os
import platform
import shutil
import sys
import sysconfig
import warnings

import pytest
import torch
import torch.distributed as dist

import build_hub
from core.test_compile import compare, everything
from oracle import assert_same, data
from ranks import ROOT, Ranks, init, my_rank, stand_in
from support import command, device, taking

REPO = "example/all-reduce-hbm-neuron-kernels"
CPU, CUDA_12, CUDA_13 = (
    f"torch-stable-abi210-{build}-{platform.machine()}-linux" for build in ("cpu", "cu120", "cu130")
)
VARIANTS = ["torch-neuron", CPU, CUDA_12, CUDA_13, "torch-universal"]
# Imported inside a function, and only for a user who is running on them.
ON_DEMAND = "nki", "nkilib", "nkilib_src", "torch_neuronx", "rixa"
ON_DEMAND += "transformers", "peft", "accelerate", "trl", "packaging"


@pytest.fixture(scope="module")
def offline(hub, tmp_path_factory):
    """The variables for a Hub cache that holds our branch v1, so that the version is resolved."""
    home, commit = tmp_path_factory.mktemp("home"), "a" * 40
    repo = home / "hub" / f"kernels--{REPO.replace('/', '--')}"
    shutil.copytree(hub, repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "v1").write_text(commit)
    return {"HF_HOME": home, "HF_HUB_CACHE": home / "hub", "HF_HUB_OFFLINE": 1}


def load(**options):
    from kernels import get_kernel

    return get_kernel(REPO, version=1, trust_remote_code=True, **options)


def as_a_build(**versions):
    """Whatever build of torch is installed. With no versions, it is one for CPUs."""
    vars(torch.version).update({"cuda": None, **versions})


def reduces(variant, route, options=None):
    """Returns the warnings."""
    ar = load(**(options or {}))
    assert os.path.basename(os.path.dirname(ar.__file__)) == variant
    if not dist.is_initialized():
        init("neuron" if device().type == "neuron" else "shm")
    xs = [data(peer, (128, 4), torch.bfloat16) for peer in range(2)]
    with warnings.catch_warnings(record=True) as caught, taking(route, package=ar):
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same(ar.all_reduce(xs[my_rank()].to(device()), [0, 1], lnc=2), xs[0] + xs[1])
    assert all(getattr(ar, name) for name in ar.__all__)
    return [str(warning.message) for warning in caught]


def test_a_cpu_build_gets_the_engine(offline):
    with Ranks(2, None, offline, as_a_build) as ranks:
        assert ranks.run(reduces, CPU, "shm") == [[], []]


def test_trainium_gets_the_neuron_variant(offline):
    with Ranks(2, None, offline, stand_in) as ranks:
        assert ranks.run(reduces, "torch-neuron", "nki") == [[], []]


def as_cuda(version, variant):
    from all_reduce_hbm.cli.machine import hub_variant

    as_a_build(cuda=version)
    assert hub_variant() == variant
    return reduces(variant, "shm")


@pytest.mark.parametrize(
    ("version", "variant"),
    [pytest.param("12.8", CUDA_12, marks=pytest.mark.slow), ("13.0", CUDA_13)],
)
def test_a_cuda_build_gets_the_engine(offline, version, variant):
    with Ranks(2, "gloo", offline) as ranks:
        assert ranks.run(as_cuda, version, variant) == [[], []]


@pytest.mark.slow
def test_a_rocm_build_is_told_once_about_the_cpu_variant(offline):
    with Ranks(2, "gloo", offline, functools.partial(as_a_build, hip="7.1", rocm="7.1")) as ranks:
        for (warning,) in ranks.run(reduces, "torch-universal", "dist"):
            assert 'backend="cpu"' in warning
        assert ranks.run(reduces, CPU, "shm", {"backend": "cpu"}) == [[], []]


def beside_the_pip_copy():
    import all_reduce_hbm as pip

    hub = load()
    init("shm")
    for seed, ar in enumerate([pip, hub, pip]):
        xs = [data(peer, (5,), seed=seed) for peer in range(2)]
        with taking("shm", package=ar), taking(package=pip if ar is hub else hub):
            assert_same(ar.all_reduce(xs[my_rank()]), xs[0] + xs[1])
    for ar, backend in [(hub, "inductor"), (pip, "aot_eager")]:
        torch.compiler.reset()

        def step(x, w, ar=ar):
            return everything(x, w, None, ar)

        compare(torch.compile(step, fullgraph=True, backend=backend), step, 6, "shm", ar)


@pytest.mark.slow
def test_a_pip_and_a_hub_copy_both_run_and_compile_in_one_process(hub):
    with Ranks(2, None, {"LOCAL_KERNELS": f"{REPO}={hub}"}) as ranks:
        ranks.run(beside_the_pip_copy)


def kernelized():
    import kernels

    @kernels.use_kernel_forward_from_hub("RowParallelLinear")
    class Shard(torch.nn.Linear):
        ranks = (0, 1)

    torch.manual_seed(0)
    whole, shard, x = torch.nn.Linear(6, 4), Shard(3, 4), data(0, (5, 6))
    shard.load_state_dict({"weight": whole.weight.chunk(2, 1)[my_rank()], "bias": whole.bias})
    layer = kernels.LayerRepository(
        REPO, layer_name="RowParallelLinear", version=1, trust_remote_code=True
    )
    with kernels.use_kernel_mapping({"RowParallelLinear": {"cpu": layer}}):
        kernels.kernelize(shard, mode=kernels.Mode.TRAINING, device="cpu", use_fallback=False)
    with taking("shm", package=load()):
        y = shard(x.chunk(2, 1)[my_rank()])
    torch.testing.assert_close(y, whole(x))
    (y.sum() + whole(x).sum()).backward()
    torch.testing.assert_close(shard.weight.grad, whole.weight.grad.chunk(2, 1)[my_rank()])


def test_kernelize(offline):
    with Ranks(2, env=offline) as ranks:
        ranks.run(kernelized)


def parsed(hub):
    from kernels import Metadata
    from kernels._rust import Build, Digest

    assert Build.open(ROOT).general
    assert str(Metadata.read_from_file(ROOT / "metadata.json").name) == "all-reduce-hbm"
    for variant in VARIANTS:
        digest = Metadata.read_from_file(hub / "build" / variant / "metadata.json").digest
        digest.validate(Digest.hash_variant(digest.algorithm, hub / "build" / variant))


def test_the_official_parsers_accept_our_files(hub, on):
    on("shm", 2, parsed, hub)
    metadata = [
        json.loads((hub / "build" / name / "metadata.json").read_text()) for name in VARIANTS
    ]
    assert [item["python-depends"] for item in metadata] == [["nki"], [], [], [], []]
    assert len({item["id"] for item in metadata}) == 3
    assert sorted(path.parent.name for path in hub.rglob("*.so")) == [CPU, CUDA_12, CUDA_13]
    build = pytest.importorskip("tomllib").loads((ROOT / "build.toml").read_text())
    listed = build["torch"]["src"] + build["kernel"]["all_reduce_hbm_cpu"]["src"]
    assert {ROOT / name for name in listed} == set((ROOT / "all_reduce_hbm_cpu").glob("*/*"))


def test_the_binary_passes_the_abi_check(hub):
    from kernel_abi_check import ObjectFile

    binary = ObjectFile(hub / "build" / CPU / "_core.abi3.so")
    assert binary.check_manylinux("manylinux_2_28") == []
    assert binary.check_python_abi("3.9") == []


def test_variants_hold_only_what_the_hub_allows(hub):
    """Python 3.9's syntax, and no import at load time but of the standard library and torch."""
    folder = hub / "build" / "torch-neuron"
    assert not list(folder.glob("cli")) + list(folder.glob("__main__.py"))
    for path in folder.rglob("*.py"):
        tree = ast.parse(path.read_text(), path, feature_version=(3, 9))
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            else:
                names = [node.module] if isinstance(node, ast.ImportFrom) and not node.level else []
            # The next test shows that no public name loads an integration that imports its library.
            is_late = node not in tree.body or "integrations" in path.parts
            allowed = {"torch", *sys.stdlib_module_names, *(ON_DEMAND if is_late else ())}
            assert {name.split(".")[0] for name in names} <= allowed, f"{path}:{node.lineno}"


def with_only_torch():
    for name in list(sys.modules):
        if name.split(".")[0] in ON_DEMAND and "packaging" not in name:
            del sys.modules[name]
    ar = load()
    before = set(sys.modules)
    assert all(getattr(ar, name) for name in ar.__all__)
    assert "transformers" not in before
    return {name.split(".")[0] for name in set(sys.modules) - before} & set(ON_DEMAND)


def test_no_public_name_imports_another_library(offline):
    with Ranks(1, None, offline) as ranks:
        assert ranks.run(with_only_torch) == [set()]


@pytest.mark.slow
def test_the_core_loads_as_kernel_builder_names_and_compiles_it(tmp_path):
    """With the definitions, the standard, the headers and the layout of its CMake templates."""
    name, folder = "_all_reduce_hbm_cpu_7a4e5a7", tmp_path / "build" / CPU
    shutil.copytree(
        ROOT / "torch-ext" / "all_reduce_hbm", folder, ignore=lambda *_: [build_hub.CORE]
    )
    command(
        *("g++", "-std=c++20", "-Werror", "-shared", "-fPIC", "-o", folder / f"{name}.abi3.so"),
        *(f"-DTORCH_EXTENSION_NAME={name}", "-DPy_LIMITED_API=3"),
        *("-isystem", sysconfig.get_path("include"), "-isystem", f"{torch.__path__[0]}/include"),
        *(ROOT / "all_reduce_hbm_cpu").glob("*/*.cpp"),
    )
    metadata = json.loads((ROOT / "metadata.json").read_text())
    metadata.update({"id": name, "python-depends": [], "backend": {"type": "cpu"}})
    (folder / "metadata.json").write_text(json.dumps(metadata))
    with Ranks(2, None, {"LOCAL_KERNELS": f"{REPO}={tmp_path}"}, as_a_build) as ranks:
        assert ranks.run(reduces, CPU, "shm") == [[], []]


@pytest.mark.slow
def test_describe_api_lists_the_functions_and_layers(hub):
    import all_reduce_hbm as ar

    run = sys.executable, "-c", "from kernels._internals.cli import main; main()"
    described = json.loads(command(*run, "describe-api", hub, "--json").stdout)
    assert {item["name"] for item in described["functions"]} == set(ar.__all__) - {"layers"}
    flags = {"has_backward": True, "can_torch_compile": True}
    assert {"name": "RowParallelLinear", "attributes": flags} in described["layers"]
