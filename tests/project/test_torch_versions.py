"""The package beside torch: it replaces none of its names, and outlives the loss of one."""

import operator
import os
import sys
import warnings
from importlib.metadata import entry_points

import pytest
import torch
import torch.distributed as dist

from oracle import assert_same, data, reduced
from ranks import Ranks, init, my_rank, stand_in
from support import device, needs_backend, taking

VARIABLE = "ALL_REDUCE_HBM_REPLACE_GLOO"


def torchs_names():
    """Each function, class and method in torch's modules, with the code that it runs."""
    found = {}
    for path, module in list(sys.modules.items()):
        if path.split(".")[0] == "torch" and module is not None:
            for name, value in list(vars(module).items()):
                found[path, name] = value
                if issubclass(type(value), type) and str(value.__module__).startswith("torch"):
                    found.update({(path, name, key): item for key, item in vars(value).items()})
    is_code = (type(torchs_names), type(len), type, property, classmethod, staticmethod)
    return {
        key: (value, value.__code__ if type(value) is is_code[0] else None)
        for key, value in found.items()
        if issubclass(type(value), is_code) or type(value).__name__ == "instancemethod"
    }


def trained_with_ddp(backend):
    before, kernels = torchs_names(), set(torch.library._impls)
    if backend == "gloo":
        os.environ[VARIABLE] = "1"
        entry_points(group="torch.backends")["all_reduce_hbm"].load()()
    init(backend)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    with taking("shm"):
        for _ in range(3):
            model(data(my_rank(), (2, 4))).sum().backward()
    after = torchs_names()
    assert ("torch._C._distributed_c10d", "Work", "wait") in before
    assert not [name for name in torch.library._impls - kernels if "all_reduce_hbm" not in name]
    return [key for key, was in before.items() if any(map(operator.is_not, was, after[key]))]


@needs_backend
@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_importing_the_package_and_running_ddp_replace_none_of_torchs_names(backend):
    with Ranks(2, None) as ranks:
        assert ranks.run(trained_with_ddp, backend) == [[], []]


def assert_sums(route):
    import all_reduce_hbm as ar

    xs = [data(peer, (128, 2), kind="exact") for peer in range(dist.get_world_size())]
    with taking(route):
        assert_same(ar.all_reduce(xs[my_rank()].to(device())).cpu(), reduced(xs))


def loaded_for_trainium():
    assert_sums("nki")
    return [name.removeprefix("all_reduce_hbm.") for name in sys.modules if "reduce_hbm." in name]


def test_trainiums_path_loads_neither_the_engines_set_up_nor_the_backend():
    with Ranks(2, "neuron", setup=stand_in) as ranks:
        loaded, _ = ranks.run(loaded_for_trainium)
    unwanted = ("backend.", "_torch.backend", "routes.shm.attach", "routes.shm.route", "tp")
    assert not [name for name in loaded if name.startswith(unwanted)]


def without(path):
    owner, name = path.rsplit(".", 1)
    delattr(operator.attrgetter(owner)(torch), name)


def on_a_torch_that_does_not_fit(way, missing, port):
    if missing:
        without(missing)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import all_reduce_hbm as ar

        if way == "variable":
            os.environ[VARIABLE] = "1"
            sys.modules["all_reduce_hbm"].backend.replace_gloo()
        ar.init_process_group({"variable": "gloo", "name": "shm", "default": None}[way])
        for group in (None, dist.new_group()):
            with taking():
                dist.all_reduce(x := torch.tensor([1.0 + my_rank()]), group=group)
                dist.barrier(group)
            assert x.item() == 3
        assert_sums("shm")
    (said,) = (str(each.message) for each in caught if "all_reduce_hbm" in str(each.message))
    assert said.startswith("all_reduce_hbm: gloo serves")
    assert torch.__version__ in said


@pytest.mark.parametrize("way", ["default", "name", "variable"])
def test_where_the_backend_does_not_fit_gloo_serves_with_one_warning(way):
    """An older torch needs no help to be unfit."""
    missing = "_C._distributed_c10d.Backend.recv_anysource" if torch.__version__ >= "2.14" else None
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    with Ranks(2, None) as ranks:
        ranks.run(on_a_torch_that_does_not_fit, way, missing, store.port)


def compiled_without(path):
    without(path)
    init()
    assert_sums("shm")
    from torch.fx.experimental.proxy_tensor import make_fx

    import all_reduce_hbm as ar

    with pytest.raises(RuntimeError, match=f"cannot compile .* torch .*{path.split('.')[-1]}"):
        make_fx(lambda x: ar.all_reduce(x))(torch.ones(2))


def test_a_private_name_that_only_compiling_needs_stops_only_that():
    with Ranks(2, None) as ranks:
        ranks.run(compiled_without, "utils.checkpoint._CachingTorchDispatchMode")


def summed_without(paths):
    for path in paths:
        without(path)
    init()
    assert_sums("shm")


def test_the_collectives_outlive_the_private_names_that_they_do_not_need():
    paths = [
        "_C._dynamo.guards._empty_strided_cpu",
        "_C._dynamo.eval_frame.set_code_exec_strategy",
        "_C._is_alias_of",
        "_C._distributed_c10d._DistributedBackendOptions",
    ]
    with Ranks(2, None) as ranks:
        ranks.run(summed_without, paths)
