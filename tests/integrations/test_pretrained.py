"""`from_pretrained` beside transformers' own: other loads, adapters, remote code and devices."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import all_reduce_hbm as ar
from families import EVEN, assert_same_gradients, assert_same_logits, tiny, tokens, with_lora
from support import taking


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    tiny("llama", **EVEN).save_pretrained(path)
    return path


def whole(folder, **options):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, **options)


def is_sharded(model):
    return any(isinstance(parameter, DTensor) for parameter in model.parameters())


def loads_another_meanwhile(folder, moment, in_a_thread):
    from transformers import LlamaForCausalLM

    others, environment = [], dict(os.environ)

    def load_other():
        assert os.environ == environment
        with torch.device("cpu"), ThreadPoolExecutor(1) as thread:
            others.append(thread.submit(whole, folder).result() if in_a_thread else whole(folder))

    class Nesting(LlamaForCausalLM):
        def post_init(self):
            super().post_init()
            if moment == "building":
                load_other()

        @staticmethod
        def _load_pretrained_model(*args):
            if moment == "reading":
                load_other()
            return LlamaForCausalLM._load_pretrained_model(*args)

    model = ar.from_pretrained(folder, auto_class=Nesting)
    (other,) = others
    assert type(model) is Nesting
    assert is_sharded(model)
    assert not is_sharded(other)
    assert_same_logits(model, other)


@pytest.mark.parametrize("in_a_thread", [False, True])
@pytest.mark.parametrize("moment", ["building", "reading"])
def test_a_model_that_loads_meanwhile_is_not_sharded(on, tmp_path, moment, in_a_thread):
    # Untied, since transformers itself ties no weights while any model is being built.
    tiny("llama", tie_word_embeddings=False).save_pretrained(tmp_path)
    on("shm", 2, loads_another_meanwhile, tmp_path, moment, in_a_thread)


def loads_like_transformers(folder, options):
    model, expected = ar.from_pretrained(folder, **options), whole(folder, **options)
    assert is_sharded(model)
    assert type(model).__qualname__ == type(expected).__qualname__
    with taking("shm"):
        assert_same_logits(model, expected)
    return model


def loads_adapter(folder):
    model, expected = loads_like_transformers(folder, {}), whole(folder)
    model.disable_adapters()
    with torch.no_grad():
        assert not torch.allclose(model(tokens(9)).logits, expected(tokens(9)).logits, atol=1e-2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"modules_to_save": ["lm_head"]}, marks=pytest.mark.slow),
        pytest.param({"target_modules": ["embed_tokens", "v_proj"]}, marks=pytest.mark.slow),
    ],
)
def test_an_adapters_folder_loads_as_in_transformers(on, tmp_path, options):
    tiny("llama", tie_word_embeddings=False).save_pretrained(tmp_path / "base")
    adapted = with_lora(whole(tmp_path / "base"), **options)
    for parameter in adapted.parameters():
        parameter.data.mul_(1.5 if parameter.requires_grad else 1)
    adapted.save_pretrained(tmp_path / "adapter")
    on("shm", 2, loads_adapter, tmp_path / "adapter")


def trains_with_options(folder):
    model = ar.from_pretrained(folder, sequence_parallel=True, sharded_loss=True)
    saved = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.add(x.shape) or x, lambda x: x):
        found = model(tokens(0, 10), labels=tokens(0, 10))
    assert found.logits is None
    assert (2, 5, 64) in saved  # A norm's input, with this rank's half of the tokens.
    assert_same_gradients(model, whole(folder))


def test_the_training_options_reach_parallelize(on, folder):
    on("shm", 2, trains_with_options, folder)


def save_with_code(folder):
    """A Llama under a name that only the folder's own code knows."""
    (folder / "river.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class RiverConfig(LlamaConfig):\n    model_type = 'river'\n"
        "class River(LlamaForCausalLM):\n    config_class = RiverConfig\n"
    )
    model = tiny("llama")
    model.config.auto_map = {
        "AutoConfig": "river.RiverConfig",
        "AutoModelForCausalLM": "river.River",
    }
    model.save_pretrained(folder)
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"llama"', '"river"'))
    return model.eval()


def loads_remote_code(folder):
    with mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "modules")):
        loads_like_transformers(folder, {"trust_remote_code": True})


@pytest.mark.slow
def test_remote_code_is_sharded_too(on, tmp_path):
    save_with_code(tmp_path)
    on("shm", 2, loads_remote_code, tmp_path)


def loads_onto_the_chip(folder):
    expected = whole(folder)(tokens(0)).logits
    names = "neuron", "neuron:0", torch.device("neuron"), {"": "neuron"}
    parts = {"model": "neuron", "lm_head": "neuron"}
    for device_map in (*names, parts, None):
        model = ar.from_pretrained(folder, device_map=device_map)
        assert {x.device.type for x in (*model.parameters(), *model.buffers())} == {"neuron"}
        assert model.lm_head.weight is model.model.embed_tokens.weight
        with torch.no_grad():
            assert_close(model(tokens(0).to("neuron")).logits.cpu(), expected, atol=1e-4, rtol=1e-4)
    assert {x.device.type for x in ar.from_pretrained(folder, device_map="cpu").parameters()} == {
        "cpu"
    }


def test_each_way_of_naming_one_device_loads_onto_it(on, folder):
    on("nki", 4, loads_onto_the_chip, folder)


def generates_through_the_kernel(folder):
    from torch_neuronx import nki_hop

    prompt = torch.tensor([[1, 2, 3]])
    for model in (
        ar.from_pretrained(folder, device_map="neuron"),
        ar.from_pretrained(folder).to("neuron"),
    ):
        nki_hop.launches.clear()
        found = model.generate(prompt.to("neuron"), max_new_tokens=4)
        assert len(nki_hop.launches) >= 4 * 5  # The embedding, and two sums in each layer.
        assert torch.equal(found.cpu(), whole(folder).generate(prompt, max_new_tokens=4))


@pytest.mark.slow
def test_the_natural_call_reaches_the_kernel(on, tmp_path):
    tiny("llama", **EVEN | {"hidden_size": 128}).save_pretrained(tmp_path)
    on("nki", 4, generates_through_the_kernel, tmp_path)


@pytest.mark.parametrize(
    "device_map", ["auto", "balanced", {"model": "cpu", "lm_head": 0}, {"": "disk"}, {}]
)
def test_a_map_over_several_devices_is_refused(folder, device_map):
    with pytest.raises(ValueError, match="name that one, as in device_map='neuron'"):
        ar.from_pretrained(folder, device_map=device_map)


def test_device_is_refused_with_the_right_spelling(folder):
    with pytest.raises(TypeError, match="device_map='neuron'"):
        ar.from_pretrained(folder, device="neuron")


def test_transformers_own_parallelism_is_refused(folder):
    with pytest.raises(ValueError, match="leave out tp_plan"):
        ar.from_pretrained(folder, tp_plan="auto")


def test_a_renamed_loader_is_an_error(folder, monkeypatch):
    monkeypatch.delattr("transformers.PreTrainedModel._load_pretrained_model")
    with pytest.raises(TypeError, match="this release has changed its loader"):
        ar.from_pretrained(folder)
