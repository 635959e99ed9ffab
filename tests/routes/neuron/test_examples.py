"""The programs of docs/trainium.md and the README, as a new user would run them on the stand-in."""

import contextlib
import os
import re
import warnings

import pytest
import torch
import torch.distributed as dist

import all_reduce_hbm as ar
from ranks import ROOT, Ranks, stand_in, unlaunched
from routes.neuron.test_models import NAME, mistral, publish

pytestmark = pytest.mark.slow


def programs(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


GENERATING, FINE_TUNING = programs("docs/trainium.md")


def changed(program, changes):
    for old, new in changes.items():
        assert old in program
        program = program.replace(old, new)
    return program


def unsharded(program):
    """The same program in plain transformers, for one process on the CPU."""
    loading = "import transformers\nmodel = transformers.AutoModelForCausalLM.from_pretrained(name)"
    program = re.sub(r"model = ar.from_pretrained.*", loading, program)
    return changed(program, {"ar.init_process_group()": ""})


@contextlib.contextmanager
def torchrun(size):
    """Ranks that have yet to make their process group."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port}
    with Ranks(size, None, env | {"TORCHELASTIC_USE_AGENT_STORE": True}, stand_in) as ranks:
        yield ranks


def run(program, folder):
    """Returns its variables. The package must have no cause to warn."""
    os.chdir(folder)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "all_reduce_hbm")
        exec(program, names := {"ar": ar, "torch": torch})
    return names


def sums_by_route():
    """How many sums went to the kernel, and the bytes of each that went to the backend."""
    from torch_neuronx import backend, nki_hop

    sent = zip(backend.calls, backend.sent, strict=True)
    kernels = [name for name, *_ in nki_hop.launches]
    return kernels.count("all_reduce"), [size for (name, _), size in sent if name == "allreduce"]


def generates(program, folder):
    return run(program, folder)["tokens"].tolist(), *sums_by_route()


def test_the_page_generates_the_whole_models_tokens_on_the_kernel(tmp_path):
    publish(whole := mistral(128), tmp_path / NAME)
    prompt = torch.tensor([[ord(letter) for letter in "A supercomputer is"]])
    expected = whole.generate(prompt, max_new_tokens=8).tolist()
    with torchrun(2) as ranks:  # In each step the embedding sums once, and each layer twice.
        assert ranks.run(generates, GENERATING, tmp_path) == [(expected, 8 * 5, [])] * 2


@pytest.mark.parametrize("source", ["the natural call", "README.md"])
def test_a_model_that_is_loaded_with_no_option_reaches_the_kernel(tmp_path, source):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    program = f"""
model = ar.from_pretrained("{name}").to("neuron")
tokens = model.generate(torch.tensor([[1, 2, 3]]).to("neuron"), max_new_tokens=4)
"""
    if source == "README.md":
        (program,) = [
            each
            for each in programs(source)
            if "ar.from_pretrained" in each and "processes=" not in each
        ]
    (whole := mistral(128)).save_pretrained(tmp_path / name)
    expected = whole.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=4).tolist()
    program = f"ar.init_process_group()\ndevice = 'neuron'\n{program}"
    with torchrun(2) as ranks:
        assert ranks.run(generates, program, tmp_path) == [(expected, 4 * 5, [])] * 2


def fine_tunes(program, folder):
    """Each step's loss, and the adapter's weights as this rank has them."""
    names = run(program, folder)
    losses = [entry["loss"] for entry in names["trainer"].state.log_history if "loss" in entry]
    learnt = [p.detach().cpu().flatten() for p in names["model"].parameters() if p.requires_grad]
    return losses, torch.cat(learnt).tolist()


def test_without_dropout_the_page_fine_tunes_as_the_cpu_does(tmp_path):
    publish(mistral(128), tmp_path / NAME)
    program = changed(FINE_TUNING, {"lora_dropout=0.05": "lora_dropout=0"})
    with Ranks(1, None, setup=unlaunched) as alone:
        ((expected, _),) = alone.run(fine_tunes, unsharded(program), tmp_path)
    assert expected == sorted(set(expected), reverse=True)
    with torchrun(2) as ranks:
        for losses, _ in ranks.run(fine_tunes, program, tmp_path):
            assert losses == pytest.approx(expected, abs=1e-4)
        for by_kernel, by_backend in ranks.run(sums_by_route):
            assert by_kernel >= 3 * (5 + 4)  # Three steps, forward and backward.
            assert all(size <= 8 for size in by_backend)  # Only Trainer's own counts.


def test_with_dropout_the_page_keeps_the_ranks_equal_and_can_be_resumed(tmp_path):
    publish(mistral(128), tmp_path / NAME)
    resuming = {"ar.init_process_group()": "", "epochs=3": "epochs=4"}
    resuming["train()"] = "train(resume_from_checkpoint=True)"
    with torchrun(2) as ranks:
        first, second = ranks.run(fine_tunes, FINE_TUNING, tmp_path)
        assert first == second
        (later, weights), other = ranks.run(fine_tunes, changed(FINE_TUNING, resuming), tmp_path)
    assert (later, weights) == other
    assert later[:3] == first[0]
    assert later[3] < later[2]
    assert (tmp_path / "run" / "adapter" / "adapter_model.safetensors").exists()
