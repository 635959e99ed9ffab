"""How all_reduce's time and shared memory grow with the payload, in place, in bf16."""

import functools
from pathlib import Path

import torch

import all_reduce_hbm as ar
from harness import join, medians, say


def shared_mib() -> float:
    maps = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in maps if "memfd:all_reduce_hbm" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in spans) / 2**20


if __name__ == "__main__":
    gloo = join()
    whole = torch.zeros(640 << 19, dtype=torch.bfloat16)
    runs, mapped = {}, {}
    for mib in (64, 128, 256, 384, 512, 640):
        x = whole[: mib << 19]
        runs[str(mib)] = functools.partial(ar.all_reduce, x, out=x)
        runs[str(mib)]()
        mapped[str(mib)] = shared_mib()
    for size, seconds in medians(runs, 15, gloo).items():
        rate = f"{seconds * 1e6 / int(size):5.1f} us a MiB"
        say(f"{size:>4} MiB {seconds * 1e3:6.1f} ms  {rate}  {mapped[size]:.2f} MiB of segment")
