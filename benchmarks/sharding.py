"""A rank's peak private memory while a model is loaded sharded, and a training step's time."""

import argparse
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, logging

import all_reduce_hbm as ar
from harness import join, medians, private_bytes, say

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTRAL = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 8}


def peak_during(call: Callable[[], Any]) -> tuple[Any, int]:
    """The result, and the most that private memory grew by, sampled every millisecond."""
    seen, done = [private_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            seen.append(private_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        return call(), max(*seen, private_bytes()) - seen[0]
    finally:
        done.set()
        watcher.join()


def files_of(model: str, folder: Path) -> Any:
    """Every rank imports the model's code here, so that it is not counted."""
    is_smol = model == "smollm2"
    config = AutoConfig.from_pretrained(SMOL) if is_smol else AutoConfig.for_model(model, **MIXTRAL)
    with torch.device("meta"):
        blank = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if dist.get_rank() == 0 and not is_smol:
        blank.to_empty(device="cpu").save_pretrained(folder)
    dist.barrier()
    return SMOL if is_smol else folder


def step_of(model: Any) -> Callable[[], None]:
    optimiser = torch.optim.AdamW(model.train().parameters())
    batch = torch.randint(1000, (1, 128), generator=torch.Generator().manual_seed(0))

    def step() -> None:
        model(batch, labels=batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["mixtral", "smollm2"], help="its files are in bfloat16")
    parser.add_argument("dtype", choices=["bfloat16", "float32"])
    parser.add_argument("--step", action="store_true", help="also time a training step")
    options = parser.parse_args()
    gloo = join()
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as own:
        folders = [Path(own)]
        dist.broadcast_object_list(folders)
        name = files_of(options.model, folders[0] / "in")
        model, loading = peak_during(lambda: ar.from_pretrained(name, dtype=options.dtype))
        _, saving = peak_during(lambda: model.save_pretrained(folders[0] / "out"))
        whole = sum(parameter.nbytes for parameter in model.parameters())
        shares = ar.all_gather(torch.tensor([[loading, saving]]) / whole)
        say(f"Of {whole >> 20} MiB, loading takes at most {shares[:, 0].max():.2f} on a rank,")
        say(f"and saving {shares[-1, 1]:.2f} more on a rank that does not write.")
    if options.step:
        seconds = medians({"step": step_of(model)}, 5, gloo)["step"]
        say(f"128 tokens, AdamW and clipping: {seconds:.2f} s a step")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
