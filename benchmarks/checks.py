"""What a sharded model's checks cost, in a training step of SmolLM2-135M and in decoding."""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from torch import nn
from transformers import logging

import all_reduce_hbm as ar
from all_reduce_hbm.tp import checks, gradients, lockstep, replicas, rng, shards
from harness import join, medians, say
from sharding import SMOL, step_of

TOKENS = 32
# All that a step runs only to compare its ranks. None of these calls another.
PARTS: dict[str, list[tuple[object, str]]] = {
    "inputs": [(checks, "require_same"), (checks, "stamps"), (checks, "exempt_new")],
    "weights": [(lockstep.Lockstep, "_label"), (replicas, "keep_equal")],
    "random state": [(rng, "has_dropout"), (rng, "meet")],
    "gradients": [(gradients, "watch_outputs"), (gradients, "_note")],
    "end of the backward": [(gradients._Backward, "compare")],
    "announced norms": [(shards.Shards, "announce")],
}


@contextlib.contextmanager
def timing(part: str, seconds: list[float]) -> Iterator[None]:
    def timed(function: Callable[..., object]) -> Callable[..., object]:
        def call(*args: object) -> object:
            start = time.perf_counter()
            result = function(*args)
            seconds.append(time.perf_counter() - start)
            return result

        return call

    with contextlib.ExitStack() as stack:
        for owner, name in PARTS[part]:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        yield


def time_inside(step: Callable[[], None]) -> dict[str, float]:
    """Each call counts as on the rank where it was shortest: the other one waited for that."""
    seconds: dict[str, list[float]] = {part: [] for part in (*PARTS, "step")}
    with contextlib.ExitStack() as stack:
        for part in PARTS:
            stack.enter_context(timing(part, seconds[part]))
        start = time.perf_counter()
        step()
        seconds["step"].append(time.perf_counter() - start)
    shortest = {part: ar.all_reduce(torch.tensor(x), op="min") for part, x in seconds.items()}
    return {part: float(x.sum()) for part, x in shortest.items()}


def without_checks(model: nn.Module, call: Callable[[], object]) -> Callable[[], None]:
    def unchecked() -> None:
        with contextlib.ExitStack() as stack:
            for each in (model, model.get_submodule("model")):
                stack.enter_context(mock.patch.dict(vars(each)))
                for name in ("forward", "generate"):
                    vars(each).pop(name, None)
            call()

    return unchecked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    gloo = join()
    logging.disable_progress_bar()
    model = ar.from_pretrained(SMOL, dtype=torch.float32)

    def decode() -> None:
        model.generate(torch.tensor([[1, 2, 3]]), min_new_tokens=TOKENS, max_new_tokens=TOKENS)

    found = medians({"with": decode, "without": without_checks(model, decode)}, rounds, gloo)
    for name, seconds in found.items():
        say(f"generate {name} checks: {1e3 * seconds / TOKENS:.2f} ms a token")

    step = step_of(model)
    step()
    steps = [time_inside(step) for _ in range(rounds)]
    parts = {part: statistics.median(each[part] for each in steps) for part in steps[0]}
    whole = parts.pop("step")
    say(f"128 tokens, AdamW and clipping: {whole:.2f} s a step, of which")
    for part, seconds in [*parts.items(), ("all checks", sum(parts.values()))]:
        say(f"  {part:20} {1e3 * seconds:6.1f} ms {seconds / whole:7.2%}")


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
