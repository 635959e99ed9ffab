"""Outside a library's range, the feature that needs it says so, and the library still imports."""

import sys

import pytest

import all_reduce_hbm as ar
from all_reduce_hbm import versions
from support import command


@pytest.mark.parametrize("library", versions.SUPPORTED)
def test_the_installed_version_works(library):
    versions.require(library, "this test")
    assert versions.works(library)


@pytest.mark.parametrize(
    ("found", "works"),
    [
        *((text, True) for text in ("5.25.1", "5.26.0.dev0", "5.100.0", "5.27.1+local")),
        *((text, False) for text in ("4.57.6", "5.9.0", "5.25.0", "6.0.0rc1", "6.0.0")),
    ],
)
def test_the_ends_of_a_range(monkeypatch, found, works):
    monkeypatch.setattr("transformers.__version__", found)
    assert versions.works("transformers") == works


@pytest.mark.parametrize(
    ("feature", "args"), [("from_pretrained", ["name"]), ("accelerate_transformers", [])]
)
def test_a_feature_names_both_versions(monkeypatch, feature, args):
    function = getattr(ar, feature)
    monkeypatch.setattr("transformers.__version__", "5.16.1")
    with pytest.raises(ImportError, match=rf"{feature} needs transformers 5.25.1 .* 5.16.1"):
        function(*args)


OLD_TRAINER = """
import sys, pytest, torch, transformers
import all_reduce_hbm as ar
from all_reduce_hbm.integrations.imports import when_imported

def make_old(trainer):  # What transformers 5.16 lacks.
    vars(trainer).pop("has_mixed_dtensor", None)
    sys.modules["transformers"].__version__ = "5.16.1"

when_imported("transformers.trainer", make_old)
ar.parallelize
from transformers import Trainer, TrainingArguments

arguments = TrainingArguments(sys.argv[1], use_cpu=True)
Trainer(torch.nn.Linear(2, 2), arguments)
ar.init_process_group()
sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
with pytest.raises(ImportError, match="needs transformers 5.25.1 .* 5.16.1"):
    ar.parallelize(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)))
own = torch.nn.Sequential(torch.nn.Linear(2, 2))
ar.parallelize(own, plan={"0": "colwise_gather_output"})
with pytest.raises(ImportError, match="needs transformers 5.25.1 .* 5.16.1"):
    Trainer(own, arguments)
"""


@pytest.mark.slow
def test_an_old_trainer_imports_and_refuses_only_a_sharded_model(tmp_path):
    command(sys.executable, "-c", OLD_TRAINER, tmp_path)
