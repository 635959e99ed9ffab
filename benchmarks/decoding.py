"""Greedy decoding of a 16-layer Mistral in bf16: `parallelize` against its alternatives."""

import os
import statistics
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
from transformers import MistralConfig, MistralForCausalLM, logging
from transformers.distributed import DistributedConfig

import all_reduce_hbm as ar
from harness import join, say

TOKENS, ROUNDS = 32, 7
CONFIG = MistralConfig(
    hidden_size=1024,
    intermediate_size=3584,
    num_hidden_layers=16,
    num_attention_heads=16,
    num_key_value_heads=4,
    vocab_size=8192,
    eos_token_id=None,
)


def tokens_per_second(model: Any) -> float:
    model.generate(torch.arange(8)[None], max_new_tokens=3, do_sample=False)
    start = time.perf_counter()
    model.generate(torch.arange(8)[None], max_new_tokens=TOKENS, do_sample=False)
    return TOKENS / (time.perf_counter() - start)


def alone(model: Any, cores: set[int]) -> float:
    """Rank 0 takes all cores, while rank 1 sleeps in a barrier."""
    if dist.get_rank() != 0:
        return 0
    own = os.sched_getaffinity(0)
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), cores)
    torch.set_num_threads(2)
    speed = tokens_per_second(model)
    torch.set_num_threads(1)
    os.sched_setaffinity(0, own)
    return speed


def one_round(whole: Any, folder: str, cores: set[int]) -> dict[str, float]:
    """transformers always shards over the world, so each backend has a turn at being the world."""
    speeds = {}
    for backend in ("gloo", "shm"):
        dist.destroy_process_group()
        ar.init_process_group(backend)
        config, before = DistributedConfig(tp_size=2), ar.stats()["shm"]
        model = MistralForCausalLM.from_pretrained(folder, distributed_config=config)
        speeds[f"transformers TP on {backend}"] = tokens_per_second(model)
        assert (ar.stats()["shm"] > before) == (backend == "shm")
    model = ar.parallelize(MistralForCausalLM.from_pretrained(folder))
    speeds["parallelize"] = tokens_per_second(model)
    speeds["one process, both cores"] = alone(whole, cores)
    dist.barrier()
    return speeds


def main() -> None:
    cores = os.sched_getaffinity(0)
    join()
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as own_folder:
        folders = [own_folder]
        dist.broadcast_object_list(folders)
        whole = MistralForCausalLM._from_config(CONFIG, dtype=torch.bfloat16).eval()
        whole.save_pretrained(folders[0])
        dist.barrier()
        rounds = [one_round(whole, folders[0], cores) for _ in range(ROUNDS)]
    if dist.get_rank() != 0:
        return
    speeds = {name: statistics.median(one[name] for one in rounds) for name in rounds[0]}
    for name, speed in speeds.items():
        say(f"{name:<25} {speed:5.1f} tokens/s")
    for name, rival, target in (
        ("parallelize", "transformers TP on gloo", 2),
        ("parallelize", "one process, both cores", 1),
        ("transformers TP on shm", "transformers TP on gloo", 1.5),
    ):
        gain = speeds[name] / speeds[rival]
        say(f"{name}: {gain:.2f}x {rival}", f"{target}x", gain >= target)


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
