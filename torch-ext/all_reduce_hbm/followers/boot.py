"""The script that a follower starts with. It loads the caller's copy of the package by its path.

Neither the caller's script nor its notebook is imported again.
"""

import ctypes
import faulthandler
import importlib.util
import json
import os
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def main() -> None:
    given = json.loads(sys.argv[1])
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != given["caller"]:  # It ended before the kernel was asked to watch it.
        return
    faulthandler.enable()
    os.sched_setaffinity(0, given["cores"])  # Before torch starts threads, which inherit it.
    sys.path[:] = given["path"]
    name = given["package"]
    spec = importlib.util.spec_from_file_location(name, Path(__file__).parents[1] / "__init__.py")
    assert spec
    assert spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    follower = importlib.import_module(f"{name}.followers.follower")
    follower.follow(given["backend"], given["socket"], given["store"])


if __name__ == "__main__":
    main()
