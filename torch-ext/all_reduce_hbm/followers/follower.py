"""A follower's life: it joins the others, then runs each request of the caller's and answers it."""

import contextlib
import ctypes
import os
import socket
import struct
import traceback
from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist

from . import wire

_SO_ATTACH_FILTER, _BPF_RETURN = 26, 6

held: dict[int, object] = {}  # What the caller's handles stand for, by their numbers.


@dataclass
class Failure:
    """The answer to a request that raised."""

    error: Exception
    traceback: str


def follow(backend: str, descriptor: int, store: int) -> None:
    caller = socket.socket(fileno=descriptor)
    caller.setblocking(True)
    caller.set_inheritable(False)  # The caller sees this process end when the socket closes.
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    file = dist.FileStore(f"/proc/self/fd/{store}", -1)
    dist.init_process_group(backend, store=file, rank=rank, world_size=size)
    if backend == "gloo":
        _stop_listening()
    while True:
        wire.send(caller, _answer(wire.receive(caller), rank == 0))


def _answer(request: wire.Message, with_result: bool) -> wire.Message:
    """The first part is empty unless the request failed, which the caller sees without a pickle."""
    for number in request[0].cast("Q"):
        held.pop(number, None)
    try:
        function, args = wire.unpack(request[1:])
        result = function(*args)
        return [memoryview(b""), *(wire.pack(result) if with_result else ())]
    except Exception as error:
        text = traceback.format_exc()
        try:
            wire.unpack(failure := wire.pack(Failure(error, text)))
        except Exception:  # Not every exception survives pickling.
            failure = wire.pack(Failure(RuntimeError(f"{type(error).__name__}: {error}"), text))
        return [memoryview(b"!"), *failure]


def look_up(number: int) -> object:
    return held[number]


def keep(number: int, function: Callable[..., object], *args: object) -> None:
    held[number] = function(*args)


def _stop_listening() -> None:
    """gloo keeps its port open once all have connected, and any user could connect to it.

    Closing it would fail gloo's own loop, so it gets a filter that drops every packet.
    """
    drop_all = ctypes.create_string_buffer(struct.pack("HBBI", _BPF_RETURN, 0, 0, 0))
    program = struct.pack("HP", 1, ctypes.addressof(drop_all))
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # Most are not sockets.
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(name))) as found:
                    if found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                        found.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
