"""trl's trainers with a sharded model, against as many processes as there are groups."""

import contextlib
import random
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from all_reduce_hbm.tp.state import is_sharded
from all_reduce_hbm.tp.tensor import ShardedTensor
from families import EVEN, tiny, tokens
from ranks import ROOT
from trainers import arguments, assert_near, files_of, sharded, whole_logits

pytestmark = pytest.mark.slow

TEXTS = [
    " ".join(map(str, row.tolist())) for seed in range(12) for row in tokens(seed).clamp(min=3)
]
PROMPTS = [{"prompt": text[: text.index(" ", 3 + i % 5)]} for i, text in enumerate(TEXTS[:8])]
PAIRS = [
    {**row, "chosen": f" {TEXTS[8 + i]}", "rejected": f" {TEXTS[16 + i][:10].strip()}"}
    for i, row in enumerate(PROMPTS)
]
DATA = {
    "SFT": [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS],
    "DPO": PAIRS,
    "KTO": PAIRS,
    "Reward": PAIRS,
    **dict.fromkeys(["GRPO", "RLOO", "Distillation", "AsyncGRPO"], PROMPTS),
}
SAMPLING = {"max_completion_length": 4, "temperature": 0.8}
REWARDING = {**SAMPLING, "num_generations": 2, "beta": 0.1, "per_device_eval_batch_size": 2}
USUAL = {
    "GRPO": {**REWARDING, "scale_rewards": "batch"},
    "RLOO": REWARDING,
    "Distillation": SAMPLING,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Folders with models, from which trl loads a reference model or a teacher."""
    from datasets import Dataset

    folder = tmp_path_factory.mktemp("models")
    Dataset.from_list(PAIRS).save_to_disk(folder / "pairs")
    tiny("llama").save_pretrained(folder / "uneven")
    tiny("gemma2", **EVEN, final_logit_softcapping=2.0).save_pretrained(folder / "even")
    tiny("mistral").save_pretrained(folder / "teacher")
    return folder


@pytest.fixture
def worlds(on):
    return lambda size, *call: on("accelerate" if size > 1 else "alone", size, *call)


def reward(prompts, completion_ids, log_metric, **_):
    """It is not deterministic: each rank draws its own noise."""
    noise = random.Random(reward.seed + len(reward.seen))
    reward.seen.extend(prompts)
    log_metric("noise", noise.random())
    return [sum(ids) / 100 + noise.random() for ids in completion_ids]


def tokenizer():
    """It also prepares the process for another trainer."""
    import huggingface_hub
    from accelerate.state import AcceleratorState
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # trl would report each trainer.
    AcceleratorState._reset_state(True)
    indices = {"<pad>": 0, "<end>": 1} | {str(index): index for index in range(2, 101)}
    words = Tokenizer(models.WordLevel(indices, "2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<pad>")


def build(name, saved, folder, groups, options):
    """`groups` is None for processes that each hold the whole model."""
    import transformers
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    words = tokenizer()
    options, extras = {**USUAL.get(name, {}), **options}, {}
    source = saved / options.pop("model", "uneven")
    by_tokens = options.pop("sequence_parallel", False)
    if options.pop("lora", False):
        extras["peft_config"] = LoraConfig(target_modules="all-linear")
    if "GRPO" in name or name == "RLOO":
        extras["reward_funcs"] = reward
    elif name == "Distillation":
        extras["teacher_model"] = str(saved / "teacher")
    rows = Dataset.from_list(DATA[name])
    if options.pop("on_disk", False):
        rows = Dataset.load_from_disk(saved / "pairs")
    if "eval_strategy" in options:
        extras["eval_dataset"] = rows
    usual = {"bf16": False, "max_steps": 2, "save_steps": 2, "use_cache": False}
    config = getattr(trl, f"{name}Config")(**arguments(str(folder), **usual | options))
    torch.manual_seed(0)
    if name == "Reward":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            source, num_labels=1
        )
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
    model = sharded(model, groups, sequence_parallel=by_tokens) if groups else model
    kind = getattr(trl, f"{name}Trainer")
    return kind(model, args=config, train_dataset=rows, processing_class=words, **extras)


def trains(name, saved, folder, groups, options):
    """Returns the logs, and the prompts that were rewarded and that were noted for the log."""
    trainer = build(name, saved, folder, groups, options)
    rank, size = trainer.args.process_index, trainer.args.world_size // (groups or 1)
    index, place = divmod(rank, size) if groups else (rank, 0)
    reward.seen, reward.seed = [], 1000 * index + 100 * place
    gathers = mock.patch.object(ShardedTensor, "full_tensor", side_effect=AssertionError)
    with whole_logits() as built, contextlib.nullcontext() if name == "Distillation" else gathers:
        trainer.train()
    assert not built
    others = [getattr(trainer, "ref_model", None), *getattr(trainer, "teacher_models", {}).values()]
    assert all(is_sharded(each) == is_sharded(trainer.model) for each in others if each)
    logs = [
        {key: float(x) for key, x in entry.items() if "time" not in key and "second" not in key}
        for entry in trainer.state.log_history
    ]
    return logs, reward.seen, list(getattr(trainer, "_logs", {}).get("prompt", ()))


def assert_matches(worlds, saved, folder, name, options, groups):
    found = worlds(2 * groups, trains, name, saved, folder / "sharded", groups, options)
    for cached in saved.glob("pairs/cache-*"):  # The whole model must compute its own.
        cached.unlink()
    expected = worlds(groups, trains, name, saved, folder / "whole", None, options)
    assert expected[0][0][0]["grad_norm"] > 0
    for rank, (logs, *prompts) in enumerate(found):
        assert prompts == list(expected[rank // 2][1:])
        assert_near(logs, expected[rank // 2][0])
    assert_near(*(files_of(folder / each / "checkpoint-2") for each in ("sharded", "whole")))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SFT", {"sequence_parallel": True}),
        ("SFT", {"model": "even", "lora": True, "loss_type": "dft"}),
        ("DPO", {"use_weighting": True}),
        ("DPO", {"model": "even", "sync_ref_model": True, "ref_model_sync_steps": 1}),
        ("DPO", {"precompute_ref_log_probs": True, "on_disk": True}),
        ("KTO", {}),
        ("Reward", {}),
        ("GRPO", {"eval_strategy": "steps", "eval_steps": 2, "entropy_coef": 0.1}),
        ("GRPO", {"generation_batch_size": 8, "lora": True, "model": "even"}),
        ("RLOO", {"steps_per_generation": 4, "sequence_parallel": True}),
        ("Distillation", {}),
    ],
)
def test_one_group_trains_as_one_process(worlds, saved, tmp_path, name, options):
    assert_matches(worlds, saved, tmp_path, name, options, 1)


@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO", "Distillation"])
def test_two_groups_train_as_two_data_parallel_processes(worlds, saved, tmp_path, name):
    assert_matches(worlds, saved, tmp_path, name, {}, 2)


def runs_the_page(folder):
    words = tokenizer()
    if dist.get_rank() == 0:
        words.save_pretrained(folder / "model")
        tiny("llama").save_pretrained(folder / "model")
    dist.barrier()
    page = (ROOT / "docs" / "training.md").read_text()
    (code,) = (x for x in re.findall(r"```python\n(.*?)```", page, re.S) if "GRPOTrainer" in x)
    code = re.sub(r'"HuggingFaceTB/.*?"', repr(str(folder / "model")), code)
    code = code.replace("ar.init_process_group()", "")
    exec(code.replace('"out"', repr(str(folder))), names := {})
    return names["trainer"].state.global_step


def test_the_example_with_two_groups_takes_two_prompts_a_step(worlds, tmp_path):
    assert worlds(4, runs_the_page, tmp_path) == [4] * 4


def test_every_trainer_of_the_stable_api_is_tested_here():
    import trl

    assert {name for name in dir(trl) if name.endswith("Trainer")} == {f"{x}Trainer" for x in DATA}


def is_refused(saved, folder):
    import trl
    from datasets import Dataset
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    from all_reduce_hbm.integrations.trl import configs

    words, rows = tokenizer(), Dataset.from_list(PAIRS)
    config = ORPOConfig(**arguments(str(folder), bf16=False))
    with pytest.raises(ValueError, match="trl's AsyncGRPOTrainer does not take a sharded"):
        trl.AsyncGRPOTrainer(sharded(tiny("llama")))
    with pytest.raises(ValueError, match="trl's ORPOTrainer does not take a sharded"):
        ORPOTrainer(sharded(tiny("llama")), config, train_dataset=rows, processing_class=words)
    with pytest.raises(ValueError, match="lies only in memory"):
        build("DPO", saved, folder, 1, {"precompute_ref_log_probs": True})
    for message, options in [
        ("use_vllm=True would", {"use_vllm": True, "vllm_mode": "colocate"}),
        (r"generation batch \(4\) must be a multiple", {"num_generations": 8}),
        (r"evaluation batch \(2\)", {"num_generations": 4, "eval_strategy": "steps"}),
    ]:
        with pytest.raises(ValueError, match=message):
            build("GRPO", saved, folder, 1, options)
    config = trl.GRPOConfig(**arguments(str(folder), num_generations=2, bf16=False))
    del config.generation_batch_size_was_given
    with pytest.raises(ValueError, match="import all_reduce_hbm before"):
        configs.count_groups(config, 1)


def test_what_cannot_match_is_refused_by_name(worlds, saved, tmp_path):
    worlds(2, is_refused, saved, tmp_path)


def meets_another_release(saved, folder):
    import trl

    with mock.patch.object(trl, "__version__", "1.3.0"):
        build("DPO", saved, folder, None, {})
        with pytest.raises(ImportError, match=r"DPOTrainer .* needs trl 1\.\d+ .* trl 1\.3\.0"):
            build("DPO", saved, folder, 1, {})


def test_another_release_stops_only_a_sharded_model(worlds, saved, tmp_path):
    worlds(2, meets_another_release, saved, tmp_path)
