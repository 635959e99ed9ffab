"""One follower as the caller sees it: a process, a socket and a log.

The socket, the log and the store have no names, so only these processes can reach them, and nothing
is left behind.
"""

import codecs
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from .cores import Share

# These would bind a follower's threads to the caller's cores, or make it part of the caller's job.
_NOT_INHERITED = (
    *("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"),
    *("MASTER_PORT", "TORCHELASTIC_", "ALL_REDUCE_HBM_REPLACE_GLOO"),
)
_TAIL_BYTES = 3000


class Process:
    """The kernel kills the process when the thread that made this object ends."""

    def __init__(self, rank: int, size: int, share: Share, backend: str, store: int) -> None:
        self.rank, self.cores, self._shown = rank, share.cores, 0
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(True)
        given = {
            "caller": os.getpid(),
            "cores": share.cores,
            "path": [str(each) for each in sys.path],
            "package": __name__.removesuffix(".followers.process"),
            "backend": backend,
            "socket": theirs.fileno(),
            "store": store,
        }
        with theirs:
            self.child = subprocess.Popen(
                [sys.executable, "-u", Path(__file__).with_name("boot.py"), json.dumps(given)],
                env=_environment(rank, size, share.threads),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno(), store],
                start_new_session=True,  # Ctrl-C goes to the caller's whole process group.
            )

    def show_log(self) -> None:
        """Pass on what is new: all of rank 0's, and from the others only this package's lines."""
        while new := os.pread(self._log.fileno(), 1 << 16, self._shown):
            self._shown += len(new)
            lines = self._decode(new).splitlines(keepends=True)
            shown = [line for line in lines if self.rank == 0 or line.startswith("all_reduce_hbm:")]
            with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be closed.
                sys.stderr.write("".join(shown))
                sys.stderr.flush()

    def describe_end(self) -> str:
        """For a process that has closed its socket."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.child.wait(1)  # Python closes the socket before it has quite exited.
        status = self.child.poll()
        if status is None:
            how = "is exiting"
        elif status < 0:
            how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        else:
            how = f"exited with status {status}"
        start = max(0, os.fstat(self._log.fileno()).st_size - _TAIL_BYTES)
        tail = os.pread(self._log.fileno(), _TAIL_BYTES, start).decode(errors="replace").strip()
        return (
            f"rank {self.rank} of this model, process {self.child.pid}, {how}; load the model "
            f"again. The end of its log:\n{tail or '(empty)'}"
        )

    def close(self) -> None:
        self.child.kill()
        self.child.wait()
        self.socket.close()
        self._log.close()


def _environment(rank: int, size: int, threads: int) -> dict[str, str]:
    kept = {name: text for name, text in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    return kept | {
        **dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),  # The second picks a NeuronCore.
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size)),
        **dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(threads)),
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_GLOO_LAZY_INIT": "0",
    }
