"""A model's tokens a second and time to first token on Trainium, with and without our kernels.

    make bench-neuron MODEL=mistralai/Mistral-7B-v0.3

Batch 1 in bf16, greedy, with a static cache: in eager steps, and then in compiled ones. The first
run of each compiles, and gives the logits that are compared. The figures are medians of the later
runs. Beside our kernels, a few calls go to `dist`: those with which `generate` compares the ranks'
prompts and results. It ends with a verdict, and the setting to use if our kernels lost.
"""

import argparse
import functools
import statistics
import time
from types import ModuleType

import torch

import contenders
import hub


class Clock(list[float]):
    """A streamer. `generate` hands it the prompt, and then each token once that is on the host."""

    def put(self, tokens: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def measure(
    options: argparse.Namespace, ar: ModuleType, device: torch.device
) -> dict[str, contenders.Result]:
    from transformers import logging

    logging.disable_progress_bar()
    model = ar.from_pretrained(options.model, dtype=torch.bfloat16, device_map=device)
    seeded = torch.Generator().manual_seed(0)
    prompt = torch.randint(model.config.vocab_size, (1, options.prompt), generator=seeded)
    generate = functools.partial(
        model.generate,
        prompt.to(device),
        attention_mask=torch.ones_like(prompt).to(device),
        max_new_tokens=options.tokens,
        eos_token_id=None,
        do_sample=False,
        cache_implementation="static",
    )
    results = {}
    for mode in options.modes or ("eager", "compiled"):
        run = functools.partial(generate, disable_compile=mode == "eager")
        first = run(output_logits=True, return_dict_in_generate=True)
        waits, rates = [], []
        for _ in range(options.runs):
            start, clock = time.perf_counter(), Clock()
            routes = contenders.calls_in(ar, functools.partial(run, streamer=clock))
            _, *arrivals = clock
            waits.append(arrivals[0] - start)
            rates.append((len(arrivals) - 1) / (arrivals[-1] - arrivals[0]))
        logits, tokens = torch.cat(first.logits).cpu(), first.sequences.cpu()[0, options.prompt :]
        figures = statistics.median(waits), statistics.median(rates)
        results[mode] = contenders.Result(*figures, routes, logits, tuple(tokens.tolist()))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--prompt", type=int, default=128, help="its length, in tokens")
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    parser.add_argument("--runs", type=int, default=3)
    for flag, mode in (("--eager", "eager"), ("--compile", "compiled")):
        only = f"time only {mode} steps"
        parser.add_argument(flag, action="append_const", const=mode, dest="modes", help=only)
    parser.add_argument("--repo", help=hub.REPO_HELP)
    options = parser.parse_args()
    if options.prompt < 1 or options.tokens < 2 or options.runs < 1:
        parser.error("it needs a prompt, two tokens and one run at least")
    title = f"{options.model}, {options.prompt} + {options.tokens} tokens"
    contenders.compare(functools.partial(measure, options), options.repo, title)


if __name__ == "__main__":
    main()
