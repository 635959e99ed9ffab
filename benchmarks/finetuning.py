"""A rank's peak private memory in training, and a step's time, on 2 ranks and in one process.

    python benchmarks/finetuning.py memory [JOB ...]
    python benchmarks/finetuning.py speed smollm2|large

All is in fp32. "large" is a 4-layer Llama of width 512 with 128,256 words.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

import all_reduce_hbm as ar
from all_reduce_hbm.cli import machine, ranks
from harness import join, private_bytes, say

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "vocab_size": 128256,
}
STEPS = 3  # The optimiser's state exists from the second on.


class Job(NamedTuple):
    model: str
    tokens: int
    lora: bool = False
    sft: bool = False


JOBS = {
    "lora": Job("large", 1024, lora=True),
    "full": Job("large", 1024),
    "sft": Job("large", 256, sft=True),
    "sft-lora": Job("large", 256, lora=True, sft=True),
    "smollm2": Job("smollm2", 1024),
}


def save_large(folder: str) -> None:
    """In bf16, as models are published. So every process converts them into memory of its own."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**LARGE, num_attention_heads=8)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)


def batch_of(tokens: int, words: int) -> torch.Tensor:
    return torch.randint(words, (1, tokens), generator=torch.Generator().manual_seed(0))


def load_whole(name: str, **options: object) -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)


def train(job: Job, name: str, folder: str) -> None:
    """An ordinary script, in which only the loading knows about ranks."""
    sharded = dist.is_initialized()
    model = ar.from_pretrained(name, dtype=torch.float32) if sharded else load_whole(name)
    row = batch_of(job.tokens, model.config.vocab_size)[0].tolist()
    rows = [{"input_ids": row, "labels": row}] * STEPS
    if job.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(target_modules="all-linear"))
    options = {"output_dir": folder, "use_cpu": True, "bf16": False, "save_strategy": "no"}
    options |= {"per_device_train_batch_size": 1, "max_steps": STEPS, "report_to": []}
    options |= {"activation_checkpointing": True, "disable_tqdm": True}
    if job.sft:
        from datasets import Dataset
        from trl.trainer.sft_config import SFTConfig
        from trl.trainer.sft_trainer import SFTTrainer

        words = transformers.AutoTokenizer.from_pretrained(SMOL)  # It only pads.
        config, dataset = SFTConfig(**options), Dataset.from_list(rows)  # type: ignore[arg-type]
        trainer = SFTTrainer(model, config, train_dataset=dataset, processing_class=words)
    else:
        arguments = transformers.TrainingArguments(**options)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()


def run_job(job: Job, folder: str) -> None:
    """Write the most private memory that this process had, sampled every millisecond."""
    peak, done = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.001):
            peak = max(peak, private_bytes())

    if "RANK" in os.environ:
        ranks.join()
    threading.Thread(target=watch, daemon=True).start()
    train(job, SMOL if job.model == "smollm2" else folder, folder)
    done.set()
    Path(folder, f"peak-{os.environ.get('RANK', 'alone')}").write_text(str(peak))
    if dist.is_initialized():
        dist.destroy_process_group()


def memory(names: list[str]) -> None:
    """Each job runs in fresh processes, whose Python and libraries count too."""
    print(f"# {machine.summary()}", flush=True)
    env = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryDirectory() as folder:
        save_large(folder)
        for name in names:
            for launcher in ([sys.executable], ranks.torchrun(2)):
                command = [*launcher, __file__, "job", name, folder]
                done = subprocess.run(command, env=env, capture_output=True, text=True)
                if done.returncode:
                    sys.exit(done.stderr)
            alone, *each = (int(Path(folder, f"peak-{x}").read_text()) for x in ("alone", 0, 1))
            share = max(each) / alone
            text = f"{max(each) >> 20} MiB a rank, {alone >> 20} MiB in one process: {share:.2f}"
            print(f"{name}: {text}", flush=True)


def step_of(model: nn.Module, batch: torch.Tensor) -> Callable[[], None]:
    """As Trainer's: clipping, and fused AdamW."""
    by_type: dict[type, list[nn.Parameter]] = {}
    for parameter in model.train().parameters():  # torch's DTensors cannot mix with plain tensors.
        by_type.setdefault(type(parameter), []).append(parameter)
    optimiser = torch.optim.AdamW([{"params": x} for x in by_type.values()], 1e-5, fused=True)

    def step() -> None:
        model(batch, labels=batch, use_cache=False).loss.backward()
        norms = [
            get_total_norm([p.grad for p in x if p.grad is not None]) for x in by_type.values()
        ]
        norm = torch.stack([x.full_tensor() if isinstance(x, DTensor) else x for x in norms]).norm()
        for parameters in by_type.values():
            clip_grads_with_norm_(parameters, 1.0, norm)
        optimiser.step()
        optimiser.zero_grad()

    return step


def on_all_cores(step: Callable[[], None], cores: set[int]) -> Callable[[], None]:
    """The first rank takes the other's core and thread too, while that one sleeps."""

    def alone() -> None:
        own, threads = os.sched_getaffinity(0), torch.get_num_threads()
        os.sched_setaffinity(0, cores)
        torch.set_num_threads(len(cores))
        step()
        torch.set_num_threads(threads)
        os.sched_setaffinity(0, own)

    return alone


def speed(model: str, tokens: int, rounds: int) -> None:
    from transformers.distributed import DistributedConfig

    gloo = join()
    cores = set(ar.all_gather(torch.tensor([min(os.sched_getaffinity(0))])).tolist())
    with tempfile.TemporaryDirectory() as own:
        names = [SMOL if model == "smollm2" else own]
        if model == "large" and dist.get_rank() == 0:
            save_large(own)
        dist.broadcast_object_list(names)
        (name,) = names
        ours = ar.from_pretrained(name, dtype=torch.float32, sharded_loss=True)
        batch = batch_of(tokens, ours.config.vocab_size)
        steps: dict[str, Callable[[], None]] = {"one process": lambda: None}
        if dist.get_rank() == 0:
            steps["one process"] = on_all_cores(step_of(load_whole(name), batch), cores)
        steps["2 ranks, sharded_loss=True"] = step_of(ours, batch)
        steps["2 ranks"] = step_of(ar.from_pretrained(name, dtype=torch.float32), batch)
        try:
            theirs = load_whole(name, distributed_config=DistributedConfig(tp_size=2))
            (step := step_of(theirs, batch))()
            steps["2 ranks, transformers' own"] = step
        except (ValueError, RuntimeError) as error:
            say(f"transformers' own tensor parallelism fails: {str(error).splitlines()[0]}")
        dist.barrier(gloo)

    seconds: dict[str, list[float]] = {label: [] for label in steps}
    for _ in range(rounds + 1):  # They take turns, and the first round only warms up.
        for label, step in steps.items():
            start = time.perf_counter()
            step()
            dist.barrier(gloo)
            seconds[label].append(time.perf_counter() - start)
    medians = {label: statistics.median(times[1:]) for label, times in seconds.items()}
    for label, median in medians.items():
        spread = f"{min(seconds[label][1:]):.2f} to {max(seconds[label][1:]):.2f}"
        say(f"{label}: {median:.2f} s a step ({spread}), {medians['one process'] / median:.2f}x")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("memory").add_argument("jobs", nargs="*", help=f"of {', '.join(JOBS)}")
    timed = commands.add_parser("speed")
    timed.add_argument("model", choices=["smollm2", "large"])
    timed.add_argument("--tokens", type=int, default=256)
    timed.add_argument("--rounds", type=int, default=7)
    one = commands.add_parser("job", help="one process's part of `memory`")
    one.add_argument("name", choices=JOBS)
    one.add_argument("folder")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if options.command == "job":
        run_job(JOBS[options.name], options.folder)
    elif options.command == "speed":
        speed(options.model, options.tokens, options.rounds)
    elif unknown := set(options.jobs) - set(JOBS):
        parser.error(f"there is no job {min(unknown)}")
    else:
        memory(options.jobs or list(JOBS))


if __name__ == "__main__":
    main()
