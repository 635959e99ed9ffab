"""The fused operations against their unfused forms, in bf16 at Mistral-7B's sizes."""

import itertools
import operator
import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import all_reduce_hbm as ar
from all_reduce_hbm.cli.timing import race, turn_of
from harness import join, medians, say

HIDDEN, MLP = 4096, 14336


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def rmsnorm(rows: int, gloo: dist.ProcessGroup) -> None:
    x, residual, weight = randn(rows, HIDDEN), randn(rows, HIDDEN), randn(HIDDEN)
    times = medians(
        {
            "fused": lambda: ar.all_reduce_rmsnorm(x, residual, weight),
            "unfused": lambda: F.rms_norm(ar.all_reduce(x) + residual, [HIDDEN], weight, 1e-6),
        },
        41,
        gloo,
    )
    gain = times["unfused"] / times["fused"]
    text = f"all_reduce_rmsnorm {rows:>4} rows  {times['fused'] * 1e6:7.1f} us  {gain:.1f}x unfused"
    say(text)


def gloo_gather(a: Tensor, dim: int, gloo: dist.ProcessGroup) -> Tensor:
    dist.all_gather(parts := [torch.empty_like(a), torch.empty_like(a)], a, gloo)
    return torch.cat(parts, dim)


def gloo_scatter(y: Tensor, dim: int, gloo: dist.ProcessGroup) -> Tensor:
    parts = [part.contiguous() for part in y.chunk(2, dim)]
    dist.reduce_scatter(out := torch.empty_like(parts[0]), parts, group=gloo)
    return out


def matmul(name: str, dim: int, tokens: int, weight: Tensor, gloo: dist.ProcessGroup) -> None:
    if name == "all_gather_matmul":
        a = randn(tokens, HIDDEN).chunk(2, dim)[0].contiguous()
        contenders = {
            "fused": lambda: ar.all_gather_matmul(a, [weight], gather_dim=dim, return_a=False),
            "unfused": lambda: ar.all_gather(a, dim=dim) @ weight,
            "gloo": lambda: gloo_gather(a, dim, gloo) @ weight,
        }
    else:
        a = randn(tokens, MLP // 2)
        contenders = {
            "fused": lambda: ar.matmul_reduce_scatter(a, weight, scatter_dim=dim),
            "unfused": lambda: ar.reduce_scatter(a @ weight, dim=dim),
            "gloo": lambda: gloo_scatter(a @ weight, dim, gloo),
        }
    turns = {name: turn_of(call) for name, call in contenders.items()}
    times = race(turns, 81 if tokens <= 16 else 21 if tokens <= 256 else 15, gloo)
    # Differences of 1% only show between neighbouring turns.
    unfused, framework = (
        statistics.median(map(operator.truediv, times[rival].turns, times["fused"].turns))
        for rival in ("unfused", "gloo")
    )
    say(
        f"{name:<21} dim {dim} {tokens:>4} tokens {times['fused'].median * 1e3:7.2f} ms  "
        f"{unfused:.3f}x unfused  {framework:.2f}x gloo"
    )


def peak_bytes(run: Callable[[], object]) -> int:
    """The most that torch's allocator holds at once during the call."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    assert profile.profiler is not None
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def memory(weight: Tensor) -> None:
    a = randn(1024, HIDDEN // 2)
    output = len(a) * weight.shape[1] * a.element_size()
    fused = peak_bytes(lambda: ar.all_gather_matmul(a, [weight], gather_dim=1, return_a=False))
    unfused = peak_bytes(lambda: ar.all_gather(a, dim=1) @ weight)
    extra = (fused - output) / a.nbytes
    text = f"last-dim all_gather_matmul, 1024 tokens: {extra:.2f} shards beyond its output"
    say(f"{text}; unfused {(unfused - output) / a.nbytes:.2f}")


if __name__ == "__main__":
    group = join()
    for count in (1, 128):
        rmsnorm(count, group)
    up, down = randn(MLP // 2, HIDDEN).T, randn(HIDDEN, MLP // 2).T
    memory(up)
    for function, matrix in (("all_gather_matmul", up), ("matmul_reduce_scatter", down)):
        for along, count in itertools.product((0, 1), (1, 16, 128, 256, 512, 1024)):
            matmul(function, along, count if along else max(count, 2), matrix, group)
