import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ranks import ROOT
from support import TORCHRUN, command

EXAMPLES = ROOT / "examples"
MISTRAL = EXAMPLES / "mistral_tp4.py"

# Runs train.py, and kills rank 1 once in a step and then once in the middle of a save.
SABOTEUR = f"""
import os, runpy, signal, sys, torch
from torch.distributed.checkpoint import filesystem
attempt, steps, step = os.environ["TORCHELASTIC_RESTART_COUNT"], [], torch.optim.AdamW.step
def die_if(condition):
    if condition and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
def counted(self, **options):
    steps.append(die_if(attempt == "0" and len(steps) == 4))
    return step(self, **options)
write, written = filesystem._write_item, []
def writing(*args, **kwargs):
    written.append(die_if(attempt == "1" and len(written) == 5))
    return write(*args, **kwargs)
torch.optim.AdamW.step, filesystem._write_item = counted, writing
sys.path.insert(0, "{EXAMPLES}")
runpy.run_path("{EXAMPLES / "train.py"}", run_name="__main__")
"""


@pytest.fixture
def env(hub):
    return {"LOCAL_KERNELS": f"local/all-reduce-hbm-neuron-kernels={hub}"}


@pytest.mark.slow
def test_mistral_layer(env):
    text = command(*TORCHRUN, "--nproc-per-node=4", MISTRAL, env=env).stdout
    errors = [float(error) for error in re.findall(r"(?:output|gradient) +([\d.]+)", text)]
    assert len(errors) == 9
    assert max(errors) < 0.02
    assert "Calls by route: {'shm': 4}" in text  # Two sums forward, and two backward.
    assert re.findall(r"KiB +(\w+)", text) == ["shm"] * 6
    assert "131072 KiB" in text


@pytest.mark.slow
def test_an_example_stops_on_the_xla_build(env, tmp_path):
    (tmp_path / "torch_neuronx.py").write_text("def trace(): ...")
    done = command(sys.executable, MISTRAL, env=env | {"PYTHONPATH": tmp_path}, status=1)
    assert re.fullmatch(r".* is the XLA build.*Install the native build.*\n", done.stderr)


@pytest.mark.slow
def test_generate(env):
    options = "--processes", "2", "--tokens", "12", "--prompt", "What is the capital of France?"
    text = command(sys.executable, EXAMPLES / "generate.py", *options, env=env).stdout
    assert text.count("Paris") == 1
    assert re.search(r"on 2 ranks: [\d.]+ tokens per second", text)


def weights(checkpoint):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(checkpoint, checkpoint / "whole.pt")
    return torch.load(checkpoint / "whole.pt")["model"]


@pytest.mark.slow
def test_training_survives_kills_and_a_new_world_size(env, tmp_path):
    def train(size, folder, *script):
        launcher = *TORCHRUN, f"--nproc-per-node={size}", "--max-restarts=2"
        options = "--checkpoints", tmp_path / folder, "--steps", "9", "--save-every", "3"
        text = command(*launcher, *(script or [EXAMPLES / "train.py"]), *options, env=env).stdout
        assert re.search(r"'shm': [1-9]\d*, 'staged': 0, 'dist': 0", text)
        return [int(step) for step in re.findall(r"starting after step (\d+)", text)]

    with ThreadPoolExecutor() as threads:
        calm = threads.submit(train, 2, "calm")
        assert train(2, "rough", "--no-python", sys.executable, "-c", SABOTEUR) == [0, 3, 3]
    assert calm.result() == [0]
    expected = weights(tmp_path / "calm" / "9")
    torch.testing.assert_close(weights(tmp_path / "rough" / "9"), expected, atol=0, rtol=0)

    (tmp_path / "rough" / "9" / ".metadata").unlink()
    assert train(3, "rough") == [6]
    resized = weights(tmp_path / "rough" / "9")
    for name, weight in expected.items():  # Adam magnifies the rounding of gradients near zero.
        assert (resized[name] - weight).abs().median() < 1e-5, name
