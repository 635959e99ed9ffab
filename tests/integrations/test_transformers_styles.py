"""`accelerate_transformers`, beside stock transformers and the whole model."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import all_reduce_hbm as ar
from project.test_hub import REPO, load
from ranks import Ranks, stand_in
from support import device, taking

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 66}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4, "pad_token_id": 40, "eos_token_id": 2}
UNITS = {f"model.layers.*.self_attn.{name}_proj": "unit_colwise" for name in "qkv"}
MODELS = {  # A family, its options, and what is changed in its plan.
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}, {}),
    "tied": ("mistral", {"tie_word_embeddings": True}, {}),
    "norms": ("qwen3", {"head_dim": 8}, {}),
    "gathered": ("phi3", {}, {}),
    "repeated heads": (
        "llama",
        {"num_attention_heads": 2, "num_key_value_heads": 1},
        {**UNITS, "model.layers.*.self_attn.o_proj": "unit_rowwise"},
    ),
    "packed": (
        "phi3",
        {},
        {
            "model.layers.*.mlp.gate_up_proj": "packed_colwise",
            "model.layers.*.mlp.down_proj": "local_params",
            "model.layers.*.mlp.down_proj.weight": "rowwise",
            "model.layers.*.mlp": "all_reduce",
        },
    ),
}


def save(folder, name):
    from transformers import AutoConfig, AutoModelForCausalLM

    family, options, _ = MODELS[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **SIZES | HEADS | options)
    )
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)


def outcome(model):
    """The logits in inference and in training, and each whole gradient."""
    tokens = torch.tensor([[1, 40, 65, 17, 33], [64, 0, 40, 50, 16]]).to(model.device)
    with torch.no_grad():
        results = {"inference": model(tokens).logits, "a step": model(tokens[:1, :1]).logits}
    results["training"] = model(tokens).logits
    results["training"].sin().sum().backward()
    return results | {name: parameter.grad for name, parameter in model.named_parameters()}


def whole(results):
    return {k: (x.full_tensor() if isinstance(x, DTensor) else x).cpu() for k, x in results.items()}


@contextlib.contextmanager
def restoring_the_registry():
    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

    with mock.patch.dict(type(ALL_PARALLEL_STYLES)._global_mapping):
        yield


@restoring_the_registry()
def agrees(folder, name, route, package=ar):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    def sharded():
        if package is not ar:  # The card's spelling.
            return AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
        config = DistributedConfig(tp_size=dist.get_world_size(), tp_plan=MODELS[name][2] or None)
        return AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)

    with taking(package=package):
        stock = whole(outcome(sharded()))
    for _ in range(2):
        package.accelerate_transformers()
    model = sharded()
    assert model.device.type == device().type
    # Every rank repeats the one key, and Neuron knows no partition for the heads' groups.
    others = ["local", *["dist"] * (route == "nki")] * (name == "repeated heads")
    profiler = torch.profiler.profile() if route == "shm" else contextlib.nullcontext()
    with taking(route, *others, package=package), profiler as profile:
        ours = outcome(model)
    if route == "shm":  # Only the two norms' gradients are left to torch.distributed.
        theirs = [e.name for e in profile.events() if "c10d" in e.name and "reduce" in e.name]
        assert len(theirs) == 2 * (name == "norms"), theirs
    for expected in (stock, outcome(AutoModelForCausalLM.from_pretrained(folder))):
        assert_close(whole(ours), expected, atol=2e-4, rtol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "name"),
    [
        *(("shm", name) for name in MODELS),
        *(
            pytest.param("nki", name, marks=pytest.mark.neuron)
            for name in ("tied", "repeated heads")
        ),
    ],
)
def test_logits_and_gradients_are_those_of_stock_transformers(on, tmp_path, route, name):
    if name == "packed" and torch.__version__ < "2.11":
        pytest.skip("this torch cannot gather the packed gradients of stock transformers")
    save(tmp_path, name)
    on(route, 4, agrees, tmp_path, name, route)


@restoring_the_registry()
def compiles(folder):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    ar.accelerate_transformers()
    config = DistributedConfig(tp_size=2)
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)
    torch.compiler.reset()
    model.compile(backend="aot_eager", fullgraph=True)
    with taking("shm"):
        ours = outcome(model)
    expected = outcome(AutoModelForCausalLM.from_pretrained(folder))
    assert_close(whole(ours), expected, atol=2e-4, rtol=2e-4)


@pytest.mark.slow
def test_the_model_still_compiles_whole(on, tmp_path):
    save(tmp_path, "tied")
    on("shm", 2, compiles, tmp_path)


def from_the_hub(folder, route):
    agrees(folder, "tied", route, load())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "backend", "setup"), [("shm", "gloo", None), ("nki", "neuron", stand_in)]
)
def test_it_works_from_the_hub_copy(hub, tmp_path, route, backend, setup):
    save(tmp_path, "tied")
    with Ranks(2, backend, {"LOCAL_KERNELS": f"{REPO}={hub}"}, setup) as ranks:
        ranks.run(from_the_hub, tmp_path, route)


def test_another_transformers_is_told_which_it_needs():
    absent = mock.patch.dict("sys.modules", {"transformers.distributed": None})
    with absent, pytest.raises(ImportError, match=r"transformers 5\.27.*parallelize"):
        ar.accelerate_transformers()


def test_a_renamed_method_of_a_style_is_an_error(monkeypatch):
    from transformers.distributed.tensor_parallel import RowwiseParallel

    for kind in RowwiseParallel.__mro__[:-1]:
        if "transform_output_post_forward" in vars(kind):
            monkeypatch.delattr(kind, "transform_output_post_forward")
    with pytest.raises(ImportError, match="has no transform_output_post_forward"):
        ar.accelerate_transformers()
