"""Makes several hosts on one machine, as network namespaces on a bridge of their own."""

import contextlib
import ctypes
import os
import secrets
import subprocess
from collections.abc import Iterator
from pathlib import Path

LINK = "eth0"
_CLONE_NEWNET = 0x40000000


@contextlib.contextmanager
def hosts(count: int) -> Iterator[list[str]]:
    """Yield the namespaces' names. Needs root and iproute2; raises OSError without."""
    switch, *names = (f"arh-{secrets.token_hex(4)}" for _ in range(count + 1))
    with contextlib.ExitStack() as stack:
        for name in (switch, *names):
            _ip(f"netns add {name}")
            stack.callback(_ip, f"netns delete {name}")
        _ip(f"-n {switch} link add bridge0 up type bridge")
        for index, name in enumerate(names):
            _ip(f"-n {switch} link add port{index} type veth peer name {LINK} netns {name}")
            _ip(f"-n {switch} link set port{index} master bridge0 up")
            _ip(f"-n {name} address add 10.77.0.{index + 1}/24 dev {LINK}")
            _ip(f"-n {name} link set {LINK} up")
            _ip(f"-n {name} link set lo up")
        yield names


def enter(name: str) -> None:
    """Move this thread, and those it starts, to a host. Call it before init_process_group."""
    with open(f"/run/netns/{name}") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), f"cannot enter {name}")
    os.environ["GLOO_SOCKET_IFNAME"] = LINK


def bytes_sent() -> int:
    """What this host has put on its link so far."""
    table = Path("/proc/thread-self/net/dev").read_text()
    return int(table.split(f"{LINK}:")[1].split()[8])


def _ip(arguments: str) -> None:
    done = subprocess.run(["ip", *arguments.split()], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise OSError(f"ip {arguments}: {done.stderr.strip()}")
