"""Decoding with `processes=`, beside the same model under torchrun and in plain transformers.

    python benchmarks/processes.py

All three stay loaded on the same cores, and take turns. Only the steps after the first token count.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Client, Connection, Listener
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, logging

import all_reduce_hbm as ar
from all_reduce_hbm.cli import machine, ranks


class Turn(NamedTuple):
    speed: float  # Steps a second.
    tokens: list[list[int]]


class Clock(list[float]):
    """A streamer that notes when the prompt and each token came."""

    def put(self, tokens: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    return parser.parse_args()


def take_turn(model: PreTrainedModel, count: int) -> Turn:
    clock, lengths = Clock(), {"min_new_tokens": count, "max_new_tokens": count}
    tokens = model.generate(
        torch.arange(100, 108)[None], do_sample=False, streamer=clock, **lengths
    )
    return Turn((count - 1) / (clock[-1] - clock[1]), tokens.tolist())


def serve(options: argparse.Namespace) -> None:
    """As a rank under torchrun, or as plain transformers."""
    if "RANK" in os.environ:
        ranks.pin()
        ar.init_process_group()
        model = ar.from_pretrained(options.model, dtype=options.dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    with Client(options.serve) as referee:
        referee.send("RANK" in os.environ)
        while referee.recv():
            referee.send(take_turn(model, options.tokens))


def ask(servers: list[Connection]) -> Turn:
    for server in servers:
        server.send(True)
    return min(server.recv() for server in servers)


def race(options: argparse.Namespace, folder: str) -> dict[str, list[Turn]]:
    count, cores = options.processes, len(machine.cores())
    script = [*sys.argv, "--serve", f"{folder}/referee"]
    with Listener(script[-1]) as listener:
        bound = {"OMP_NUM_THREADS": str(cores), "OMP_PROC_BIND": "close"}
        shared = {"OMP_NUM_THREADS": str(max(1, cores // count))}
        jobs = [
            subprocess.Popen([sys.executable, *script], env=os.environ | bound),
            subprocess.Popen([*ranks.torchrun(count), *script], env=os.environ | shared),
        ]
        try:
            model = ar.from_pretrained(options.model, processes=count, dtype=options.dtype)
            servers = {each: each.recv() for each in [listener.accept() for _ in range(count + 1)]}
            contenders = {
                f"processes={count}": lambda: take_turn(model, options.tokens),
                "torchrun": lambda: ask([each for each, is_rank in servers.items() if is_rank]),
                "transformers": lambda: ask([each for each in servers if not servers[each]]),
            }
            turns: dict[str, list[Turn]] = {name: [] for name in contenders}
            for round in range(options.rounds + 1):
                for name in [*contenders][:: 1 if round % 2 else -1]:
                    time.sleep(0.05)  # The last one's threads stop spinning.
                    turns[name].append(contenders[name]())
            for server in servers:
                server.send(False)
            for job in jobs:
                job.wait()
        finally:
            for job in jobs:
                job.terminate()
    return {name: each[1:] for name, each in turns.items()}  # The first round warms up.


def main() -> None:
    options = parse()
    logging.disable_progress_bar()
    if options.serve:
        return serve(options)
    print(f"# {options.model} in {options.dtype}, {machine.summary()}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        turns = race(options, folder)
    ours = turns[f"processes={options.processes}"]
    print("| Way | Tokens/s | processes= against it | Range over the rounds | Same tokens |")
    print("|---|---|---|---|---|")
    for name, theirs in turns.items():
        ratios = [a.speed / b.speed for a, b in zip(ours, theirs, strict=True)]
        print(
            f"| {name} | {statistics.median(turn.speed for turn in theirs):.1f} | "
            f"{statistics.median(ratios):.2f}x | {min(ratios):.2f}x to {max(ratios):.2f}x | "
            f"{'yes' if theirs[0].tokens == ours[0].tokens else 'no'} |"
        )


if __name__ == "__main__":
    main()
