"""Fine-tunes a model from the Hub with Trainer and LoRA, sharded over the ranks.

    torchrun --nproc-per-node 2 examples/finetune.py --out run1

Run it again with more --steps, on any number of ranks, and it goes on from its last checkpoint. It
ends by writing run1/adapter for peft and run1/merged for transformers, which it loads as a check.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    logging,
)
from transformers.trainer_utils import get_last_checkpoint

import hub

LESSONS = {
    "What is a rank?": "One process of a group.",
    "What is a shard?": "The part of a weight that one rank holds.",
}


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


def main() -> None:
    options = parse()
    ar, device = hub.load(options.repo)
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = [tokenizer(f"{prompt(question)} {answer}\n") for question, answer in LESSONS.items()]
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)

    sharded = ar.from_pretrained(options.model, dtype=torch.float32, device_map=device)
    torch.manual_seed(0)
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = get_peft_model(sharded, lora)
    arguments = TrainingArguments(
        options.out,
        max_steps=options.steps,
        save_steps=options.save_every,
        learning_rate=2e-3,
        lr_scheduler_type="constant",
        logging_steps=1,
        disable_tqdm=True,
        use_cpu=device.type == "cpu",
    )
    trainer = Trainer(model, arguments, collate, train_dataset=rows)
    options.out.mkdir(parents=True, exist_ok=True)  # Trainer makes it on the first rank only.
    trainer.train(resume_from_checkpoint=get_last_checkpoint(options.out))
    trainer.save_model(options.out / "adapter")

    tuned = trainer.evaluate(rows)["eval_loss"]
    trainer.model.merge_and_unload().save_pretrained(options.out / "merged")
    if dist.get_rank() == 0:
        plain = AutoModelForCausalLM.from_pretrained(options.out / "merged").requires_grad_(False)
        loaded = plain(**collate(rows)).loss.item()
        print(f"final loss: {tuned:.3f} sharded, {loaded:.3f} in plain transformers")
        asked = tokenizer(prompt(next(iter(LESSONS))), return_tensors="pt")
        print(tokenizer.decode(plain.generate(**asked, max_new_tokens=6, do_sample=False)[0]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
