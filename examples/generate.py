"""Streams text from a language model that is sharded over several processes.

    python examples/generate.py --prompt "Why is the sky blue?"

The model starts its own ranks, unless a launcher has. On Trainium:

    torchrun --nproc-per-node 4 examples/generate.py --model mistralai/Mistral-7B-v0.3

There it uses a static cache, since every new shape compiles.
"""

import argparse
import os
import time

import torch.distributed as dist
from transformers import AutoTokenizer, TextStreamer, logging, pipeline

import hub


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="Explain in two sentences what a supercomputer is.")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--sample", action="store_true", help="sample instead of taking the best")
    parser.add_argument("--dtype", choices=("auto", "bfloat16", "float32"), default="auto")
    parser.add_argument("--compile", action="store_true", help="on Trainium, under a launcher")
    parser.add_argument("--processes", type=int, help="ranks to start (2; on Trainium, 4)")
    parser.add_argument("--repo", help=hub.REPO_HELP)
    return parser.parse_args()


def main() -> None:
    options, on_trainium = parse(), hub.device_type() == "neuron"
    launched = bool({"RANK", "PMIX_RANK"} & os.environ.keys())
    logging.disable_progress_bar()
    if launched:
        ar, device = hub.load(options.repo)
        size, speaks = dist.get_world_size(), dist.get_rank() == 0
        model = ar.from_pretrained(options.model, dtype=options.dtype).to(device)
    else:
        ar = hub.package(options.repo)
        size, speaks = options.processes or (4 if on_trainium else 2), True
        with hub.stopping_on_the_xla_build():
            model = ar.from_pretrained(options.model, processes=size, dtype=options.dtype)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    generator = pipeline("text-generation", model=model, tokenizer=tokenizer, device=model.device)
    chat = [{"role": "user", "content": options.prompt}]
    streamer = CountingStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    start = time.perf_counter()
    generator(
        chat if tokenizer.chat_template else options.prompt,
        max_new_tokens=options.tokens,
        do_sample=options.sample,
        cache_implementation="static" if on_trainium else None,
        disable_compile=not options.compile,
        streamer=streamer if speaks else None,
    )
    if speaks:
        speed = streamer.count / (time.perf_counter() - start)
        routes = {route: calls for route, calls in ar.stats().items() if calls}
        print(
            f"\n{streamer.count} tokens on {size} ranks: {speed:.1f} tokens per second, the prompt "
            f"included.{f' Calls by route: {routes}' if launched else ''}"
        )
    if launched:
        dist.destroy_process_group()


class CountingStreamer(TextStreamer):
    count = -1  # The prompt comes first.

    def put(self, value: object) -> None:
        self.count += 1
        super().put(value)


if __name__ == "__main__":
    main()
