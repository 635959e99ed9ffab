"""Greedy decoding of a 16-layer Mistral on 2 ranks: `parallelize` against its alternatives."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import MistralConfig, MistralForCausalLM, PreTrainedModel, logging
from transformers.distributed import DistributedConfig

import all_reduce_hbm as ar
from harness import join, say, world_on

CONFIG = MistralConfig(
    hidden_size=1024,
    intermediate_size=3584,
    num_hidden_layers=16,
    num_attention_heads=16,
    num_key_value_heads=4,
    vocab_size=8192,
    eos_token_id=None,
)
CORES = sorted(os.sched_getaffinity(0))  # Read before each rank takes its share.


class Stopwatch(list[float]):
    """A streamer for `generate`, which gives it the prompt and then each step's tokens."""

    def put(self, _: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def tokens_per_second(model: PreTrainedModel, batch: int, options: argparse.Namespace) -> float:
    """As llama.cpp counts them: the steps after the one that reads the prompt."""
    prompts = torch.arange(batch * options.prompt).view(batch, -1) % CONFIG.vocab_size
    times = Stopwatch()
    model.generate(prompts, max_new_tokens=options.tokens + 1, do_sample=False, streamer=times)
    return batch * options.tokens / (times[options.tokens + 1] - times[1])


def write_gguf(model: PreTrainedModel, path: Path) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(CONFIG.num_hidden_layers)
    writer.add_context_length(CONFIG.max_position_embeddings)
    writer.add_embedding_length(CONFIG.hidden_size)
    writer.add_feed_forward_length(CONFIG.intermediate_size)
    writer.add_head_count(CONFIG.num_attention_heads)
    writer.add_head_count_kv(CONFIG.num_key_value_heads)
    writer.add_layer_norm_rms_eps(CONFIG.rms_norm_eps)
    writer.add_vocab_size(CONFIG.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, CONFIG.num_hidden_layers)
    for key, weight in model.state_dict().items():
        name = names.get_name(key, try_suffixes=[".weight"])
        if "q_proj" in key or "k_proj" in key:  # llama.cpp rotates neighbours, not halves.
            weight = weight.unflatten(0, (-1, 2, CONFIG.head_dim // 2)).transpose(1, 2)
            weight = weight.flatten(0, 2)
        if weight.ndim == 2 and weight.dtype == torch.bfloat16:
            raw = weight.view(torch.uint8).numpy()
            writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:  # It takes a norm's weight in fp32 only.
            writer.add_tensor(name, weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(folder: Path, batch: int, options: argparse.Namespace) -> float:
    command = [
        *(options.llama_cpp, "--model", folder / "model.gguf", "--output-format", "jsonl"),
        *("--threads", len(CORES), "--ctx-size", batch * (options.prompt + options.tokens + 256)),
        *("-npp", options.prompt, "-ntg", options.tokens, "-npl", batch),
        *options.llama_cpp_options.split(),
    ]
    # Its threads stay on their cores and spin, as our ranks do.
    variables = {**os.environ, "OMP_PROC_BIND": "true", "OMP_WAIT_POLICY": "active"}
    variables["OMP_NUM_THREADS"] = str(len(CORES))
    output = subprocess.run(
        list(map(str, command)), env=variables, capture_output=True, text=True, check=True
    ).stdout
    return json.loads(output[output.index("{") :])["speed_tg"]


@contextlib.contextmanager
def on_all_cores() -> Iterator[None]:
    own, threads = os.sched_getaffinity(0), torch.get_num_threads()
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), CORES)
    torch.set_num_threads(len(CORES))
    yield
    torch.set_num_threads(threads)
    os.sched_setaffinity(0, own)


def one_round(
    model: PreTrainedModel, folder: Path, options: argparse.Namespace
) -> Iterator[tuple[str, int, float]]:
    """Yields a contender, a batch size and its speed."""
    referee = world_on("gloo")  # A rank that waits in it sleeps.
    for batch in options.batches:
        yield "parallelize", batch, tokens_per_second(model, batch, options)
        if dist.get_rank() == 0:
            with on_all_cores():
                if options.llama_cpp:
                    yield "llama.cpp", batch, llama_cpp(folder, batch, options)
                if options.transformers:
                    whole = MistralForCausalLM.from_pretrained(folder)
                    yield "one process", batch, tokens_per_second(whole, batch, options)
        dist.barrier(referee)
    dist.destroy_process_group(referee)
    # transformers always shards over the world, so each backend has a turn at being the world.
    # gloo is faster if its threads may use any core.
    turns = {"gloo": CORES, "shm": os.sched_getaffinity(0)} if options.transformers else {}
    for backend, cores in turns.items():
        dist.destroy_process_group()
        os.sched_setaffinity(0, cores)
        ar.init_process_group(backend)
        config, before = DistributedConfig(tp_size=2), ar.stats()["shm"]
        theirs = MistralForCausalLM.from_pretrained(folder, distributed_config=config)
        for batch in options.batches:
            yield f"transformers TP on {backend}", batch, tokens_per_second(theirs, batch, options)
        assert (ar.stats()["shm"] > before) == (backend == "shm")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--llama-cpp", metavar="PATH", help="also time this llama-batched-bench; needs gguf")
    add("--llama-cpp-options", default="", metavar="TEXT")
    add("--transformers", action="store_true", help="also time it, in one process and sharded")
    add("--batches", type=int, nargs="+", default=[1, 4, 16])
    add("--prompt", type=int, default=8, help="tokens in each prompt")
    add("--tokens", type=int, default=32, help="steps that are timed")
    add("--rounds", type=int, default=7)
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    options = parser.parse_args()
    join()
    logging.disable_progress_bar()
    speeds: dict[tuple[int, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as own_folder:
        folders = [Path(own_folder)]
        if dist.get_rank() == 0:
            whole = MistralForCausalLM._from_config(CONFIG, dtype=getattr(torch, options.dtype))
            whole.save_pretrained(own_folder)
            if options.llama_cpp:
                write_gguf(whole, folders[0] / "model.gguf")
            os.sync()  # Else the files are written out during the first round.
        dist.broadcast_object_list(folders)
        model = ar.parallelize(MistralForCausalLM.from_pretrained(folders[0]))
        for _ in range(options.rounds):
            for name, batch, speed in one_round(model, folders[0], options):
                speeds[batch, name].append(speed)
        dist.barrier()
    for (batch, name), own in sorted(speeds.items(), key=lambda item: item[0][0]):
        text = f"batch {batch:<3} {name:<24} {statistics.median(own):6.1f} tokens/s"
        if name != "parallelize":
            gains = [a / b for a, b in zip(speeds[batch, "parallelize"], own, strict=True)]
            text += f"  parallelize is {statistics.median(gains):.2f}x"
            text += f" ({min(gains):.2f} to {max(gains):.2f} over the rounds)"
        say(text)


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
