"""The memory of a rank's activations, with and without sequence parallelism, on 2 ranks.

It runs a decoder's forward and backward in fp32, without its output head, and gives how far the
process's private memory rises above the weights and their gradients.
"""

import argparse
import copy
import os

import torch
import torch.distributed as dist
from transformers import AutoModel, LlamaConfig, PreTrainedModel

import all_reduce_hbm as ar
from harness import join, say
from sharding import peak_during

NAMES = "num_hidden_layers", "hidden_size", "intermediate_size"
HEADS = "num_attention_heads", "num_key_value_heads"
SIZES = {"smollm2": (30, 576, 1536, 9, 3), "llama": (4, 512, 1408, 8, 4)}


def peak_of_a_step(model: PreTrainedModel, length: int) -> int:
    def step(length: int) -> None:
        batch = torch.randint(1000, (1, length), generator=torch.Generator().manual_seed(0))
        model(batch, use_cache=False).last_hidden_state.sum().backward()

    step(16)  # It makes the gradients, which the measured step adds to.
    return peak_during(lambda: step(length))[1]


def largest(count: int) -> int:
    return int(ar.all_reduce(torch.tensor(count), op="max"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SIZES, help="SmolLM2-135M's sizes, or 4 layers of 512")
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048])
    parser.add_argument("--checkpointing", action="store_true")
    options = parser.parse_args()
    # Otherwise glibc keeps what one step has freed, and the next step seems to need nothing.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**16)
    join()

    sizes = dict(zip(NAMES + HEADS, SIZES[options.model], strict=True))
    whole = AutoModel.from_config(LlamaConfig(**sizes, vocab_size=1000)).train()
    if options.checkpointing:
        whole.gradient_checkpointing_enable()
    sharded = [ar.parallelize(copy.deepcopy(whole), sequence_parallel=on) for on in (False, True)]
    say("tokens  one process  a rank             a rank with sequence_parallel")
    for length in options.tokens:
        alone = largest(peak_of_a_step(whole, length) if dist.get_rank() == 0 else 0)
        peaks = [largest(peak_of_a_step(model, length)) for model in sharded]
        shares = "  ".join(f"{peak / 2**20:6.0f} MiB ({peak / alone:.2f})" for peak in peaks)
        say(f"{length:6}  {alone / 2**20:7.0f} MiB  {shares}")


if __name__ == "__main__":
    main()
