"""PyTorch's own distributed_test suite, with ALL_REDUCE_HBM_REPLACE_GLOO=1. See `make test-torch`.

A test that fails runs again on plain gloo, and counts against us if it passes there. The ranks are
forked, since fresh interpreters would take an hour.
"""

import argparse
import collections
import multiprocessing
import os
import re
import sys
import tempfile
import unittest
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import entry_points
from pathlib import Path

os.environ.pop("ALL_REDUCE_HBM_REPLACE_GLOO", None)
os.environ.update(BACKEND="gloo", OMP_NUM_THREADS="1")
os.environ.setdefault("WORLD_SIZE", "3")

import torch._dynamo
from torch.testing._internal.distributed import distributed_test

import all_reduce_hbm as ar

FORK = multiprocessing.get_context("fork")
MANUAL = Path(__file__).resolve().parent.parent / "docs" / "backend.md"
engine_calls = FORK.Value("q", 0)


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    replace = True

    def setUp(self):
        super().setUp()
        self._start_processes(FORK.Process)

    @classmethod
    def _run(cls, *args, **kwargs):
        if cls.replace:  # What `import torch` does in a new process.
            os.environ["ALL_REDUCE_HBM_REPLACE_GLOO"] = "1"
            entry_points(group="torch.backends")["all_reduce_hbm"].load()()
        try:
            super()._run(*args, **kwargs)
        finally:
            with engine_calls.get_lock():
                engine_calls.value += ar.stats()["shm"]


def verdict(name, replace):
    Suite.replace, result = replace, unittest.TestResult()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
        Suite(name).run(result)
        log.seek(0)
        problems = [text for _, text in result.errors + result.failures]
        if problems:
            return "failed", log.read()[-2000:] + problems[0][-4000:]
    return "skipped" if result.skipped else "passed", ""


def is_excused(name):
    """Whether the manual's table says that this test fails on this torch."""
    row = re.search(rf"^\|[^|]*`{name}`[^|]*\| (\S+) \|", MANUAL.read_text(), re.M)
    return row and (row[1] == "all" or torch.__version__.startswith(f"{row[1]}."))


def judge(name):
    ours, log = verdict(name, True)
    if ours == "failed" and verdict(name, False)[0] != "passed":
        return "failed on gloo too", ""
    if ours == "failed" and is_excused(name):
        return "failed, as the manual says", ""
    return ours, log


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the tests that match")
    parser.add_argument("--jobs", type=int, default=3, help="tests at a time; they mostly sleep")
    options = parser.parse_args()
    names = unittest.defaultTestLoader.getTestCaseNames(Suite)
    names = [name for name in names if re.search(options.pattern, name)]
    counts = collections.Counter()
    with ProcessPoolExecutor(options.jobs, FORK) as pool:
        for name, (outcome, log) in zip(names, pool.map(judge, names), strict=True):
            counts[outcome] += 1
            print(f"{name}: {outcome}\n{log}".strip(), flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    print(f"{engine_calls.value} calls ran on the engine")
    sys.exit(1 if counts["failed"] or not engine_calls.value else 0)
