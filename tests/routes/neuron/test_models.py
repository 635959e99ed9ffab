"""A whole Mistral on the stand-in: its decode step, and every command of docs/trainium.md."""

import os
import re
import shutil
import sys
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import all_reduce_hbm as ar
from integrations.test_transformers_styles import restoring_the_registry
from ranks import ROOT, STAND_IN, Ranks, stand_in
from support import BIN, command, taking

pytestmark = pytest.mark.slow
NAME = "mistralai/Mistral-7B-v0.3"


def mistral(vocabulary):
    from transformers import MistralConfig, MistralForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": None}
    return MistralForCausalLM(MistralConfig(vocab_size=vocabulary, **sizes, **heads)).eval()


def publish(model, folder):
    """Save it, with a tokenizer whose words are letters."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    model.save_pretrained(folder)
    letters = {chr(token): token for token in range(model.config.vocab_size)}
    tokenizer = Tokenizer(models.BPE(letters, []))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=chr(2)).save_pretrained(folder)


@torch.no_grad()
def last_step(model, *routes):
    """Where it had the host wait for the device, and its logits."""
    from torch_neuronx import backend
    from transformers import StaticCache

    cache, tokens = StaticCache(model.config, 8), torch.tensor([[1, 31999, 9000, 7, 20000]])
    *earlier, last = tokens.to("neuron").split([3, 1, 1], 1)
    for inputs in earlier:
        model(inputs, cache=cache)
    backend.calls.clear(), torch.neuron.waits.clear()
    with taking(*routes):
        logits = model(last, cache=cache).logits
    assert backend.calls == []
    return list(torch.neuron.waits), logits.cpu()


def accelerated(folder):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    with restoring_the_registry():
        ar.accelerate_transformers()
        config = DistributedConfig(tp_size=4)
        return AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)


def decodes(folder, vocabulary):
    own_waits, expected = last_step(mistral(vocabulary).to("neuron"))
    for model in (
        ar.parallelize(mistral(vocabulary)).to("neuron"),
        ar.parallelize(mistral(vocabulary).to("neuron")),
        ar.from_pretrained(folder).to("neuron"),
        accelerated(folder),
    ):
        waits, logits = last_step(model, "nki")
        assert waits == own_waits
        assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("vocabulary", [32000, 32768])
def test_a_decode_step_takes_only_kernels_and_adds_no_wait(on, tmp_path, vocabulary):
    mistral(vocabulary).save_pretrained(tmp_path)
    on("nki", 4, decodes, tmp_path, vocabulary)


def generates_compiled(folder):
    """transformers compiles the steps on this device, if the cache is static."""
    from torch_neuronx import backend, nki_hop

    prompt, checks = torch.tensor([[1, 31999, 9000]]), []
    static = {"cache_implementation": "static", "max_cache_len": 8}
    model = ar.from_pretrained(folder).to("neuron")
    for count in (2, 4, 2):  # The first call also compares the buffers.
        backend.calls.clear(), nki_hop.launches.clear()
        before = ar.stats()["nki"]
        with torch._dynamo.error_on_graph_break(True):
            tokens = model.generate(prompt.to("neuron"), max_new_tokens=count, **static)
        assert len(nki_hop.launches) == 6 * count
        assert ar.stats()["nki"] - before == 6  # Only the prompt's calls are eager.
        assert torch.equal(tokens.cpu(), mistral(32000).generate(prompt, max_new_tokens=count))
        checks.append(len(backend.calls))
    assert checks[1] == checks[2]  # dist compares prompts and results, and serves no step.


def test_compiled_steps_take_only_kernels(on, tmp_path):
    mistral(32000).save_pretrained(tmp_path)
    on("nki", 4, generates_compiled, tmp_path)


def test_the_benchmark_compares_steps_until_the_tokens_part(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from contenders import Result, difference

    logits = torch.randn(3, 50, generator=torch.Generator().manual_seed(0))
    theirs = Result(1, 1, {}, logits, (4, 5, 6))
    ours = theirs._replace(outputs=logits * torch.tensor([[1], [1.01], [2]]))
    assert difference(ours, theirs) == pytest.approx(1)
    assert difference(ours._replace(tokens=(4, 0, 0)), theirs) == pytest.approx(0.01, rel=1e-3)
    assert not difference(ours._replace(outputs=logits.log()), theirs) <= 1  # NaN


@pytest.mark.parametrize(
    ("rates", "said"),
    [
        ((3, 2, 1), r"our kernels won, with 1.50x the speed of dist\. Keep the defaults\."),
        ((2, 5, 4), "dist won, with 2.50x the speed of our kernels. Set ALL_REDUCE_HBM_ROUTE=dist"),
        ((2, 1, 4), ".*=1 won, with 2.00x .* Set .*ROUTE=dist NEURON_DYN_NKI_COLLECTIVES=1 .*'"),
    ],
)
def test_the_benchmarks_verdict_names_the_winner_and_its_setting(monkeypatch, rates, said):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from contenders import CONTENDERS, verdict

    assert re.fullmatch(said, verdict(dict(zip(CONTENDERS, rates, strict=True))))


def operators_before_the_sums():
    """The last operator that was launched before each of a step's sums through the backend."""
    from torch_neuronx import backend, device

    model, tokens = ar.parallelize(mistral(128)).to("neuron"), torch.tensor([[1]]).to("neuron")
    latest, compute = {}, device.compute

    def noting(func, *arguments):
        if not func.is_view:
            latest[len(backend.calls)] = func.overloadpacket.__name__
        return compute(func, *arguments)

    backend.calls.clear()
    with torch.no_grad(), taking("dist"), mock.patch.object(device, "compute", noting):
        model(tokens)
    return [latest[i] for i, (name, _) in enumerate(backend.calls) if name == "allreduce"]


def test_the_benchmarks_baselines_do_not_copy_before_a_sum():
    with Ranks(2, "neuron", {"ALL_REDUCE_HBM_ROUTE": "dist"}, stand_in) as ranks:
        for operators in ranks.run(operators_before_the_sums):
            assert len(operators) == 5
            assert not {"clone", "copy_"} & set(operators), operators


def comparison(**calls):
    """The benchmark's output, given the kernel's eager calls in each mode."""
    figures = r" +[\d.]+" * 3
    rows = [rf"our kernels, {mode}{figures} +\{{'nki': {n}\b.*\n" for mode, n in calls.items()]
    for name in ("dist", "NEURON_DYN_NKI_COLLECTIVES=1"):
        rows += [rf"{name}, {mode}{figures} +\{{'dist': \d+\}}\n" for mode in calls]
    verdicts = "".join(rf"{mode}: .* won, .*(Keep the defaults|Set ALL_RED).*\n" for mode in calls)
    return "".join(rows) + rf".*mean nothing.\nThe outputs agree.*\n\nThe verdict.*\n{verdicts}$"


COMMANDS = {  # What is added to shorten each, and what it must print.
    "make check-neuron": ("", r"(?s)platform +trn2 \(a stand-in\).*LNC +2.* nki\n.*Failures: 0\."),
    "make bench-neuron": ("RANKS=2 ARGS='--tokens 3 --runs 1'", comparison(eager=18, compiled=6)),
    "make test-neuron": ("PYTEST_ADDOPTS='-k lnc_is_detected'", "1 passed"),
    "make test-simulator": (
        "",
        r"only this script.*\n(ok  simulate .*\n){16}(ok  compile .*\n){16}",
    ),
    "all-reduce-hbm bench": (
        "--sizes 32K --rounds 1",
        r"verdict.*\n.*eager: .*nki.*\n.*compiled: .*nki.*\n$",
    ),
    "torchrun --nproc-per-node 4 examples/mistral_tp4.py": (
        "--tokens 1 128 --steps 1",
        r"'nki': 4}\n.*\n(.* 0\.0[01]\d+\n){9}\n.*\n(.*KiB +nki.*\n){2}\n.*\n.*\n"
        + comparison(eager=4),
    ),
    "torchrun --nproc-per-node 4 examples/generate.py --model mistralai/Mistral-7B-v0.3": (
        "--tokens 4",
        r"4 tokens on 4 ranks.*'nki': \d+",
    ),
    "torchrun --nproc-per-node 4 examples/finetune.py --out run1": (
        f"--model {NAME} --steps 2 --save-every 2",
        r"final loss: ([\d.]+) sharded, \1 in plain transformers",
    ),
}


def test_every_command_of_the_page_is_run_here():
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "trainium.md").read_text(), re.S)
    lines = [line.split("#")[0].strip() for line in "".join(blocks).splitlines()]
    assert [line for line in lines if not line.startswith(("source ", "pip "))] == list(COMMANDS)


@pytest.fixture(scope="module")
def clone(tmp_path_factory, hub):
    """With a small model where transformers looks first for the real one."""
    folder = tmp_path_factory.mktemp("clone")
    for name in ("examples", "scripts", "tests", "torch-ext"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("Makefile", "metadata.json", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(hub, folder / "dist" / "hub")
    publish(mistral(32768).bfloat16(), folder / NAME)
    return folder


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_runs_on_the_stand_in(clone, line):
    added, expected = COMMANDS[line]
    env = {
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "PYTHONPATH": f"{STAND_IN}:{clone / 'torch-ext'}",
        "PET_STANDALONE": 1,  # So that torchrun picks a free port.
        "PET_LOCAL_ADDR": "127.0.0.1",
    }
    printed = command("sh", "-c", f"{line} {added}", cwd=clone, env=env, deadline=600).stdout
    assert re.search(expected, printed), printed


@pytest.mark.parametrize(
    ("target", "said"),
    [("check-neuron", "none served a call"), ("test-simulator", "cannot run: torch-neuronx is")],
)
def test_without_the_neuron_packages_a_command_says_so(target, said):
    done = command("make", target, f"PYTHON={sys.executable}", cwd=ROOT, status="failure")
    assert said in done.stdout + done.stderr
