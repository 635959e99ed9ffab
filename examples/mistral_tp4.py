"""A Mistral-7B decoder layer at TP=4, with the drop-in call after o_proj and down_proj.

    torchrun --nproc-per-node 4 examples/mistral_tp4.py

The same command runs on CPUs and on a trn2.3xlarge. It checks the output and the gradients against
the unsharded layer, and times the row-parallel all-reduce. On Trainium it then times the layer,
beside `dist` and torch-neuronx's own kernels; `retile=True` lets ours take fewer than 128 tokens.
"""

import argparse
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable
from types import ModuleType

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import contenders
import hub

HIDDEN, MLP, HEADS, KV_HEADS, HEAD = 4096, 14336, 32, 8, 128
TOKENS, TIMED = 128, (1, 16, 128, 1024, 4096, 16384)
TOLERANCE = 0.02  # bf16 against fp32, as a fraction of the tensor's norm.

# Each weight's whole shape, and the dimension that is divided over the ranks.
WEIGHTS = {
    "q_proj": ((HEADS * HEAD, HIDDEN), 0),
    "k_proj": ((KV_HEADS * HEAD, HIDDEN), 0),
    "v_proj": ((KV_HEADS * HEAD, HIDDEN), 0),
    "o_proj": ((HIDDEN, HEADS * HEAD), 1),
    "gate_proj": ((MLP, HIDDEN), 0),
    "up_proj": ((MLP, HIDDEN), 0),
    "down_proj": ((HIDDEN, MLP), 1),
}

Step = Callable[[Tensor], Tensor]


def decoder_layer(x: Tensor, weights: dict[str, Tensor], enter: Step, reduce: Step) -> Tensor:
    h = enter(F.rms_norm(x, [HIDDEN], eps=1e-5))
    q, k, v = (
        linear(h, weights[name]).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        for name in ("q_proj", "k_proj", "v_proj")
    )
    k, v = (heads.repeat_interleave(HEADS // KV_HEADS, 1) for heads in (rotate(k), v))
    h = F.scaled_dot_product_attention(rotate(q), k, v, is_causal=True).transpose(1, 2).flatten(2)
    x = x + reduce(linear(h, weights["o_proj"]))

    h = enter(F.rms_norm(x, [HIDDEN], eps=1e-5))
    h = F.silu(linear(h, weights["gate_proj"])) * linear(h, weights["up_proj"])
    return x + reduce(linear(h, weights["down_proj"]))


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """On a CPU without AVX-512, torch's backward pass in bf16 would take minutes."""
    if x.is_cpu and torch.backends.cpu.get_cpu_capability() != "AVX512":
        return F.linear(x.float(), weight.float()).to(x.dtype)
    return F.linear(x, weight)


def rotate(x: Tensor) -> Tensor:
    cos, sin = waves(x.shape[-2], x.dtype, x.device)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


@functools.cache
def waves(tokens: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    angles = torch.outer(torch.arange(tokens), 1e6 ** (-torch.arange(0, HEAD, 2) / HEAD))
    return angles.cos().to(device, dtype), angles.sin().to(device, dtype)


def seeded(seed: int, shape: tuple[int, ...], scale: float = 1) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).mul_(scale).bfloat16()


def shard(rank: int, size: int, like: Tensor) -> dict[str, Tensor]:
    return {
        name: seeded(seed, shape, shape[1] ** -0.5).chunk(size, dim)[rank].to(like, copy=True)
        for seed, (name, (shape, dim)) in enumerate(WEIGHTS.items())
    }


def forward_and_backward(
    rank: int, size: int, like: Tensor, enter: Step, reduce: Step
) -> dict[str, Tensor]:
    """The output and gradients of one rank's shard, in the dtype and on the device of `like`."""
    weights = shard(rank, size, like)
    x, upstream = (seeded(seed, (1, TOKENS, HIDDEN)).to(like) for seed in (100, 101))
    leaves = {name: leaf.requires_grad_() for name, leaf in {"input": x, **weights}.items()}
    y = decoder_layer(x, weights, enter, reduce)
    grads = torch.autograd.grad(y, list(leaves.values()), upstream)
    return {"output": y.detach().cpu(), **{n: g.cpu() for n, g in zip(leaves, grads, strict=True)}}


def check(ar: ModuleType, device: torch.device, ranks: list[int]) -> bool:
    sharded = forward_and_backward(
        dist.get_rank(),
        len(ranks),
        torch.empty(0, dtype=torch.bfloat16).to(device),
        enter=lambda h: ar.copy_to_group(h, ranks),
        reduce=lambda y: ar.NkiAllReduce.apply(y, ranks),
    )
    if dist.get_rank() != 0:
        return True
    print(f"Calls by route: { {route: calls for route, calls in ar.stats().items() if calls} }")
    whole = forward_and_backward(0, 1, torch.empty(0), lambda h: h, lambda y: y)
    print(f"Relative error at TP={len(ranks)} in bf16, against the unsharded layer in fp32:")
    errors = []
    for name, ours in sharded.items():
        expected = whole[name][tuple(map(slice, ours.shape))]
        errors.append(float((ours - expected).norm() / expected.norm()))
        print(f"  {name if name == 'output' else name + ' gradient':<20} {errors[-1]:.4f}")
    return all(error < TOLERANCE for error in errors)


def microseconds(run: Callable[[], object], device: torch.device, calls: int) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(calls):
            run()
        getattr(torch, device.type).synchronize()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(times[1:])  # The first round compiles.


def compare(
    ar: ModuleType, tokens: int, device: torch.device, ranks: list[int], plain: dist.ProcessGroup
) -> str:
    y = torch.zeros(1, tokens, HIDDEN, dtype=torch.bfloat16).to(device)
    calls = max(1, min(20, 8192 // tokens))
    ours = microseconds(lambda: ar.all_reduce(y, ranks, retile=True), device, calls)
    theirs = microseconds(lambda: dist.all_reduce(y, group=plain), device, calls)
    route, payload = ar.explain(y, ranks, retile=True).route, f"{y.nbytes >> 10} KiB"
    return (
        f"{tokens:>7} {payload:>11} {route:>6} {ours:>12.1f} {theirs:>21.1f} {theirs / ours:>6.1f}x"
    )


def check_and_time_sums(ar: ModuleType, device: torch.device, timed: list[int]) -> None:
    ranks = list(range(dist.get_world_size()))
    if KV_HEADS % len(ranks):
        sys.exit(f"{len(ranks)} ranks do not divide {KV_HEADS} KV heads; start 2, 4 or 8")
    if not check(ar, device, ranks):
        sys.exit(f"an error is above {TOLERANCE}")

    # On CPUs the world is this package's own backend, so the baseline needs a gloo group.
    plain = dist.new_group(backend="gloo") if device.type == "cpu" else dist.group.WORLD
    assert isinstance(plain, dist.ProcessGroup)  # Only a rank outside a new group gets none.
    rows = [compare(ar, tokens, device, ranks, plain) for tokens in timed]
    if dist.get_rank() == 0:
        print("\n tokens     payload  route    ours (us)  dist.all_reduce (us)   ratio")
        print(*rows, sep="\n", flush=True)


def time_layer(
    options: argparse.Namespace, ar: ModuleType, device: torch.device
) -> dict[str, contenders.Result]:
    """A prompt's pass stands for the first token, and a pass of one token for each later one."""
    if ours := os.environ["ALL_REDUCE_HBM_ROUTE"] == "auto":
        check_and_time_sums(ar, device, options.tokens)
    prompt, token = (seeded(100, (1, count, HIDDEN)).to(device) for count in (TOKENS, 1))
    weights = shard(dist.get_rank(), dist.get_world_size(), prompt)

    def reduce(y: Tensor) -> Tensor:
        return ar.all_reduce(y, retile=True, out=None if ours else y)  # dist works in place.

    def run(x: Tensor) -> Tensor:
        return decoder_layer(x, weights, lambda h: h, reduce)

    first = microseconds(lambda: run(prompt), device, 1)
    step = microseconds(lambda: run(token), device, options.steps)
    outputs: list[Tensor] = []
    routes = contenders.calls_in(ar, lambda: outputs.extend(run(x)[0] for x in (prompt, token)))
    return {"eager": contenders.Result(first / 1e6, 1e6 / step, routes, torch.cat(outputs).cpu())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repo", help=hub.REPO_HELP)
    parser.add_argument("--tokens", type=int, nargs="+", default=TIMED, help="the sizes to time")
    parser.add_argument("--steps", type=int, default=20, help="of the layer, in a timed round")
    options = parser.parse_args()
    if hub.device_type() == "neuron":
        measure = functools.partial(time_layer, options)
        contenders.compare(measure, options.repo, f"One layer, a prompt of {TOKENS} tokens")
    else:
        check_and_time_sums(*hub.load(options.repo), options.tokens)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
