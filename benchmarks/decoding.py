"""Greedy decoding of a 16-layer Mistral in bf16: `parallelize` against its alternatives."""

import os
import statistics
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from transformers import MistralConfig, MistralForCausalLM, logging
from transformers.distributed import DistributedConfig

import all_reduce_hbm as ar
from harness import join, say

TOKENS, ROUNDS = 32, 9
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
    start = time.perf_counter()
    model.generate(torch.arange(8)[None], max_new_tokens=TOKENS, do_sample=False)
    return TOKENS / (time.perf_counter() - start)


def alone(model: Any, cores: set[int]) -> float:
    """Rank 0 takes all cores, while rank 1 sleeps in gloo's barrier."""
    if dist.get_rank() != 0:
        return 0
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(2)
    speed = tokens_per_second(model)
    torch.set_num_threads(1)
    os.sched_setaffinity(0, own)
    return speed


def theirs(folder: str, group: Any) -> Any:
    mesh = DeviceMesh.from_group(group, "cpu", mesh_dim_names=("tp",))
    config = DistributedConfig(tp_size=2)
    return MistralForCausalLM.from_pretrained(folder, distributed_config=config, device_mesh=mesh)


def main() -> None:
    cores = os.sched_getaffinity(0)
    gloo = join()
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as own_folder:
        folders = [own_folder]
        dist.broadcast_object_list(folders)
        torch.manual_seed(0)
        whole = MistralForCausalLM._from_config(CONFIG, dtype=torch.bfloat16).eval()
        whole.save_pretrained(folders[0])
        dist.barrier()
        ours = ar.parallelize(MistralForCausalLM.from_pretrained(folders[0]))
        on_gloo, on_shm = (theirs(folders[0], group) for group in (gloo, dist.group.WORLD))
        runs = {
            "parallelize": lambda: tokens_per_second(ours),
            "transformers TP on gloo": lambda: tokens_per_second(on_gloo),
            "transformers TP on shm": lambda: tokens_per_second(on_shm),
            "one process, both cores": lambda: alone(whole, cores),
        }
        rounds: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(ROUNDS + 1):
            for name, run in runs.items():
                dist.barrier(gloo)
                before = ar.stats()["shm"]
                rounds[name].append(run())
                assert (ar.stats()["shm"] > before) == (name == "parallelize" or "shm" in name)
        dist.barrier(gloo)
    if dist.get_rank() != 0:
        return
    speeds = {name: statistics.median(values[1:]) for name, values in rounds.items()}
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
