"""The layer kernels run only for source of transformers that they were compared with."""

import base64
import hashlib
import shutil
from pathlib import Path

import pytest
import transformers

from all_reduce_hbm.integrations.transformers.compared import COMPARED, source_hash
from decode.test_patches import run_early
from decoders import FAMILIES

HOME = Path(transformers.__file__).parent
LLAMA, SDPA = "models/llama/modeling_llama.py", "integrations/sdpa_attention.py"


def edited(folder, file, old, new):
    """A copy of the files that a Llama layer's step runs, with one edit."""
    for name in (LLAMA, SDPA, "activations.py", "modeling_layers.py", "utils/deprecation.py"):
        text = (HOME / name).read_text()
        assert name != file or old in text
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace(old, new) if name == file else text)
    return folder


def test_the_installed_source_is_known_and_each_known_family_is_tested():
    assert [family.lower() for family in COMPARED] == FAMILIES
    for family, hashes in COMPARED.items():
        assert source_hash(family, HOME) in hashes


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        (LLAMA, "(variance +", "(2 * variance +"),
        (LLAMA, "self.act_fn(self.gate_proj(x))", "self.gate_proj(self.act_fn(x))"),
        (LLAMA, "scaling=self.scaling", "scaling=None"),
        (LLAMA, "residual + hidden_states", "residual - hidden_states"),
        (LLAMA, "(-x2, x1)", "(x2, -x1)"),
        (LLAMA, "(q * cos)", "(q * sin)"),
        (LLAMA, "def rotate_half", "@torch.no_grad()\ndef rotate_half"),
        (SDPA, "scale=scaling", "scale=1.0"),
        ("activations.py", "functional.silu", "functional.gelu"),
        ("modeling_layers.py", "return forward(self,", "return 2 * forward(self,"),
        ("utils/deprecation.py", "return func(", "return 2 * func("),
    ],
)
def test_a_change_to_what_a_step_runs_is_unknown(tmp_path, file, old, new):
    assert source_hash("Llama", edited(tmp_path, file, old, new)) not in COMPARED["Llama"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# Self Attention", "# Attend.\n\n"),
        ("Rotates half", "Turns\n    half"),
        ("class LlamaMLP(", "UNUSED = 1\n\n\nclass LlamaMLP("),
    ],
)
def test_comments_and_other_code_may_change(tmp_path, old, new):
    assert source_hash("Llama", edited(tmp_path, LLAMA, old, new)) in COMPARED["Llama"]


def test_source_that_cannot_be_read_is_unknown(tmp_path):
    assert source_hash("Llama", tmp_path) not in COMPARED["Llama"]


@pytest.mark.slow
def test_a_release_that_changes_a_llama_layer_decodes_with_its_own_arithmetic(tmp_path):
    """The files are just as pip's record says, as those of a real release would be."""

    def recorded(file):
        digest = hashlib.sha256(file.read_bytes()).digest()
        return base64.urlsafe_b64encode(digest).rstrip(b"=").decode()

    for folder in (HOME, *HOME.parent.glob("transformers-*.dist-info")):
        shutil.copytree(folder, tmp_path / folder.name)
    file = edited(tmp_path / "transformers", LLAMA, "(variance +", "(2 * variance +") / LLAMA
    (record,) = tmp_path.glob("*.dist-info/RECORD")
    record.write_text(record.read_text().replace(recorded(HOME / LLAMA), recorded(file)))
    run_early(tmp_path, "")
