"""Fine-tunes a model from the Hub with LoRA, sharded over the ranks, and survives restarts.

    torchrun --nproc-per-node 2 examples/finetune.py --out run1

Run it again with more --steps, on any number of ranks, and it goes on from its last save. It ends
by writing run1/adapter for peft and run1/merged for transformers, which it loads as a check.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, get_peft_model
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import hub

LESSONS = {
    "What is a rank?": "One process of a group.",
    "What is a shard?": "The part of a weight that one rank holds.",
}
ADAPTERS_ONLY = StateDictOptions(ignore_frozen_params=True, strict=False)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a folder that all ranks see")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--save-every", type=int, default=4)
    parser.add_argument("--repo", help=hub.REPO_HELP)
    return parser.parse_args()


def prompt(question: str) -> str:
    return f"Question: {question}\nAnswer:"


def batch_of(tokenizer: Any, device: torch.device) -> Any:
    """All ranks of a tensor-parallel group take the same batch."""
    texts = [f"{prompt(question)} {answer}\n" for question, answer in LESSONS.items()]
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return batch.to(device)


def state_of(model: Any, optimiser: torch.optim.Optimizer) -> dict:
    states = get_state_dict(model, optimiser, options=ADAPTERS_ONLY)
    return dict(zip(("model", "optimiser"), states, strict=True))


def resume(folder: Path, model: Any, optimiser: torch.optim.Optimizer) -> int:
    """Return the last saved step. A save writes .metadata last, so a broken one has none."""
    step = max((int(path.parent.name) for path in folder.glob("[0-9]*/.metadata")), default=0)
    if step:
        state = state_of(model, optimiser)
        dcp.load(state, checkpoint_id=folder / str(step))
        states = {"model_state_dict": state["model"], "optim_state_dict": state["optimiser"]}
        set_state_dict(model, optimiser, **states, options=ADAPTERS_ONLY)
    return step


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    options = parse()
    ar, device = hub.load(options.repo)
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    batch = batch_of(tokenizer, device)

    # In its own dtype the checkpoint is only mapped, so shard it first and convert it after.
    sharded = ar.parallelize(AutoModelForCausalLM.from_pretrained(options.model))
    torch.manual_seed(0)
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model: Any = get_peft_model(sharded.to(device, torch.float32), lora).train()
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-3)
    done = resume(options.out, model, optimiser)
    say(f"starting after step {done}, on {dist.get_world_size()} ranks")

    for step in range(done + 1, options.steps + 1):
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        say(f"step {step}: loss {loss.item():.3f}")
        if step % options.save_every == 0 or step == options.steps:
            dcp.save(state_of(model, optimiser), checkpoint_id=options.out / str(step))

    with torch.no_grad():
        tuned = model.eval()(**batch).loss.item()
    model.save_pretrained(options.out / "adapter", is_main_process=dist.get_rank() == 0)
    model.merge_and_unload().save_pretrained(options.out / "merged")
    if dist.get_rank() == 0:
        plain = AutoModelForCausalLM.from_pretrained(options.out / "merged").requires_grad_(False)
        loaded = plain(**batch.to("cpu")).loss.item()
        say(f"final loss: {tuned:.3f} sharded, {loaded:.3f} in plain transformers")
        asked = tokenizer(prompt(next(iter(LESSONS))), return_tensors="pt")
        say(tokenizer.decode(plain.generate(**asked, max_new_tokens=6, do_sample=False)[0]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
