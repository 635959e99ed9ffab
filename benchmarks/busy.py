"""all_reduce beside gloo, with 4 ranks on a machine where 4 other processes compute.

`python benchmarks/busy.py 0` leaves those processes out.
"""

import subprocess
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

import all_reduce_hbm as ar
from harness import join, medians, say

SPINNER = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100000))"

if __name__ == "__main__":
    gloo = join(4)
    count = int(sys.argv[1]) if sys.argv[1:] else 4
    others = [
        subprocess.Popen([sys.executable, "-S", "-c", SPINNER])
        for _ in range(count if dist.get_rank() == 0 else 0)
    ]
    for kib in (8, 64, 1024, 4096, 32768):
        x = torch.zeros(kib * 256)
        y = ar.empty(kib * 256).zero_()
        runs: dict[str, Callable[[], object]] = {
            "ours": partial(ar.all_reduce, x, out=x),
            "shared": partial(ar.all_reduce, y, out=y),
            "gloo": partial(dist.all_reduce, x, group=gloo),
        }
        times = medians(runs, 11, gloo)
        figures = (f"{n} {t * 1e6:.0f} us ({times['gloo'] / t:.2f}x)" for n, t in times.items())
        say(f"{kib:>5} KiB: {', '.join(figures)}")
    for process in others:
        process.kill()
