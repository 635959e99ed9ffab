"""Trainer and accelerate with a sharded model, against one process with the whole model."""

import contextlib
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from families import EVEN, adam, tiny
from trainers import (
    ROWS,
    arguments,
    assert_near,
    files_of,
    logged,
    model_for,
    route,
    sharded,
    whole_logits,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def worlds(on):
    return lambda size, *call: on("accelerate" if size > 1 else "alone", size, *call)


def trains(sizes, lora, folder, resume=None, replicas=1):
    from transformers import Trainer, TrainingArguments

    options = arguments(folder, per_device_train_batch_size=2 // replicas, eval_strategy="steps")
    options |= {"eval_steps": 2, "load_best_model_at_end": True, "eval_on_start": resume is None}
    options |= {"include_num_input_tokens_seen": "all", "use_cpu": lora}
    model = model_for(sizes, lora, replicas)
    trainer = Trainer(
        model, TrainingArguments(**options), train_dataset=ROWS[:12], eval_dataset=ROWS
    )
    with route():
        trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(folder / "final")
    names = "loss", "grad_norm", "learning_rate", "epoch", "num_input_tokens_seen", "total_flos"
    predictions = trainer.predict(ROWS).predictions.tolist()
    return logged(trainer, *names, *["eval_loss"] * (replicas == 1)), predictions


@pytest.mark.parametrize(
    ("size", "sizes", "lora"), [(2, EVEN, False), (4, {}, False), (2, {}, True)]
)
def test_trainer_gives_the_logs_checkpoints_and_model_of_one_process(
    worlds, tmp_path, size, sizes, lora
):
    (expected,) = worlds(1, trains, sizes, lora, tmp_path / "one")
    for found in worlds(size, trains, sizes, lora, tmp_path / "many"):
        assert_near(found, expected)
    for name in ("checkpoint-2", "checkpoint-4", "final"):
        assert_near(files_of(tmp_path / "many" / name), files_of(tmp_path / "one" / name))
    for ranks, source in [(size, "one"), (size, "many"), (1, "many")]:
        folder = tmp_path / f"{ranks} from {source}"
        worlds(ranks, trains, sizes, lora, folder, str(tmp_path / source / "checkpoint-2"))
        assert_near(files_of(folder / "checkpoint-4"), files_of(tmp_path / "one" / "checkpoint-4"))


def test_trainer_is_data_parallel_over_several_groups(worlds, tmp_path):
    (expected,) = worlds(1, trains, {}, False, tmp_path / "one")
    (logs, predictions), *_ = worlds(4, trains, {}, False, tmp_path / "many", None, 2)
    assert_near(
        [entry.get("grad_norm", 0.0) for entry in logs],
        [e.get("grad_norm", 0.0) for e in expected[0]],
    )
    assert logs[-1]["total_flos"] == expected[0][-1]["total_flos"] > 0
    assert_near(predictions, expected[1])
    assert_near(*(files_of(tmp_path / name / "checkpoint-4") for name in ("many", "one")))


def accelerates(sizes, folder, configured=False):
    from accelerate import Accelerator, ParallelismConfig
    from accelerate.state import AcceleratorState
    from safetensors.torch import load_file

    AcceleratorState._reset_state(True)
    model = model_for(sizes)
    config = ParallelismConfig(tp_size=dist.get_world_size()) if configured else None
    accelerator = Accelerator(
        cpu=configured, gradient_accumulation_steps=2, parallelism_config=config
    )
    optimiser, loader = adam(model), torch.utils.data.DataLoader(ROWS, 2, shuffle=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.8)
    model, optimiser, loader, schedule = accelerator.prepare(model, optimiser, loader, schedule)

    def epoch():
        torch.manual_seed(accelerator.process_index)
        seen = []
        for batch in loader:
            with route(), accelerator.accumulate(model):
                accelerator.backward(loss := model(**batch).loss)
                norm = accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimiser.step()
                schedule.step()
                optimiser.zero_grad()
            rows = accelerator.gather_for_metrics(batch["labels"]).tolist()
            names = accelerator.gather_for_metrics([str(row) for row in rows])
            seen.append((accelerator.reduce(loss.detach()).item(), norm.item(), rows, len(names)))
        return seen, schedule.get_last_lr()

    first = epoch()
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    second = epoch()
    accelerator.load_state(folder)
    assert_near(epoch(), second)
    state = torch.load(folder / "optimizer.bin")["state"], load_file(folder / "model.safetensors")
    return first, second, [x.tolist() for each in (state[0][1], state[1]) for x in each.values()]


@pytest.mark.parametrize(("size", "sizes", "configured"), [(2, EVEN, True), (4, {}, False)])
def test_a_loop_with_accelerate_is_that_of_one_process(worlds, tmp_path, size, sizes, configured):
    (expected,) = worlds(1, accelerates, sizes, tmp_path / "one")
    for found in worlds(size, accelerates, sizes, tmp_path / "many", configured):
        assert_near(found, expected)


def prepares_too_late():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)
    accelerator = Accelerator(cpu=True)
    assert len(accelerator.prepare(torch.utils.data.DataLoader(ROWS[:12], 2))) == 3
    plain = accelerator.prepare(tiny("llama"))
    assert isinstance(plain, torch.nn.parallel.DistributedDataParallel)
    with pytest.raises(ValueError, match="prepare the model first"):
        accelerator.prepare(model_for({}))


def test_other_models_stay_data_parallel_and_a_divided_loader_is_refused(worlds):
    worlds(2, prepares_too_late)


class Noisy(torch.utils.data.Dataset):
    """Its rows are drawn in the loader's worker, as an augmentation's are."""

    def __len__(self):
        return 8

    def __getitem__(self, _):
        row = torch.randint(101, (9,))
        return {"input_ids": row, "labels": row}


def loads(folder, options):
    from transformers import Trainer, TrainingArguments

    noisy = "dataloader_num_workers" in options
    args = TrainingArguments(**arguments(folder, max_steps=2, save_strategy="no", **options))
    trainer = Trainer(model_init=lambda: model_for({}), args=args)
    trainer.train_dataset = Noisy() if noisy else ROWS[:12]
    with route():
        trainer.train()
    return logged(trainer, "loss", "grad_norm", "epoch")


@pytest.mark.parametrize(
    "options",
    [
        {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"},
        {"train_sampling_strategy": "batch_rebalance"},
    ],
)
def test_the_ranks_of_a_group_load_the_batches_of_one_process(worlds, tmp_path, options):
    (expected,) = worlds(1, loads, tmp_path, options)
    assert_near(worlds(2, loads, tmp_path, options), [expected] * 2)


def meets_another_release(folder, change):
    import accelerate
    import transformers

    model = model_for({})
    changes = {
        "accelerate": mock.patch.object(accelerate, "__version__", "1.2.3"),
        "transformers": mock.patch.object(transformers, "__version__", "6.0.0"),
        "Trainer": without(transformers.Trainer, "_save_optimizer_and_scheduler"),
        "Accelerator": without(accelerate.Accelerator, "_prepare_device_mesh"),
    }
    args = transformers.TrainingArguments(**arguments(folder))
    with changes[change]:
        assert type(transformers.Trainer(tiny("llama"), args)) is transformers.Trainer
        with pytest.raises(ImportError) as raised:
            transformers.Trainer(model, args)
    return str(raised.value)


@contextlib.contextmanager
def without(owner, name):
    with mock.patch.object(owner, name):
        delattr(owner, name)
        yield


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("accelerate", r"needs accelerate 1\.\d+ .* accelerate 1\.2\.3"),
        ("transformers", r"needs transformers 5\.\d+.* transformers 6\.0\.0"),
        ("Trainer", "Trainer._save_optimizer_and_scheduler, which this release of transformers"),
        ("Accelerator", "Accelerator._prepare_device_mesh, which this release of accelerate"),
    ],
)
def test_another_release_stops_only_a_sharded_model(worlds, tmp_path, change, message):
    for found in worlds(2, meets_another_release, tmp_path, change):
        assert re.search(message, found)


def steps(folder, family, options, reader=None, replicas=1):
    """Returns the logs, the sums of the logits that `reader` saw, and whether any were built."""
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments

    AcceleratorState._reset_state(True)  # It remembers the precision of the last trainer.
    model, seen, extras = sharded(tiny(family), replicas), [], {}

    def read(output):
        seen.append(output.logits.sum().item())
        return output.logits.square().mean()

    class Reading(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, output = super().compute_loss(model, inputs, True, num_items_in_batch)
            return loss + read(output)

    if reader == "function":
        extras["compute_loss_func"] = lambda output, labels, num_items_in_batch: read(output)
    elif reader == "hook" and not (dist.is_initialized() and dist.get_rank()):
        model.register_forward_hook(lambda module, args, output: (read(output), None)[1])
    options = {"max_steps": 2, "per_device_train_batch_size": 2 // replicas, **options}
    args = TrainingArguments(**arguments(folder, save_strategy="no", **options))
    rows = [{**row, "labels": row["labels"].masked_fill(row["labels"] < 30, -100)} for row in ROWS]
    kind = Reading if reader == "subclass" else Trainer
    trainer = kind(model, args, train_dataset=rows[:12], **extras)
    with whole_logits() as built:
        trainer.train()
    return logged(trainer, "loss", "grad_norm"), seen, bool(built)


@pytest.mark.parametrize(
    ("family", "options", "replicas"),
    [
        ("llama", {"activation_checkpointing": True}, 1),
        ("gemma2", {"label_smoothing_factor": 0.2}, 1),
        ("mistral", {"label_smoothing_factor": 0.2}, 2),
    ],
)
def test_trainers_steps_build_no_whole_logits(worlds, tmp_path, family, options, replicas):
    ((expected, _, _),) = worlds(1, steps, tmp_path, family, options)
    for logs, _, built in worlds(2 * replicas, steps, tmp_path, family, options, None, replicas):
        assert_near(logs, expected)
        assert not built


def test_mixed_precision_builds_no_whole_logits(worlds, tmp_path):
    ((expected, _, _),) = worlds(1, steps, tmp_path, "llama", {"bf16": True})
    for logs, _, built in worlds(2, steps, tmp_path, "llama", {"bf16": True}):
        assert_close(logs, expected, atol=0, rtol=0.03)
        assert not built


@pytest.mark.parametrize("reader", ["function", "subclass", "hook"])
def test_a_script_that_reads_the_logits_gets_the_whole_ones(worlds, tmp_path, reader):
    ((logs, seen, _),) = worlds(1, steps, tmp_path, "llama", {}, reader)
    (ours, our_seen, _), _ = worlds(2, steps, tmp_path, "llama", {}, reader)
    assert len(seen) == 4
    assert_near((ours, our_seen), (logs, seen))
