"""Messages between the caller and a follower: a pickle, followed by its large tensors."""

import ctypes
import io
import itertools
import pickle
import socket
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Message = Sequence[memoryview]

_SMALL = 1 << 16  # Up to so many bytes, a copy costs less than another write to the socket.


class _Pickler(pickle.Pickler):
    def reducer_override(self, x: object) -> Any:
        """torch's own pickle of a tensor is slow, and holds all the storage behind a view."""
        if not isinstance(x, Tensor):
            return NotImplemented
        x = x.detach() if x.requires_grad else x
        is_plain = type(x) is Tensor and x.is_cpu and x.is_contiguous()
        if not is_plain or x.is_conj() or x.is_neg():
            x = torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x)
        if x.nbytes < _SMALL:
            data: object = bytearray(ctypes.string_at(x.data_ptr(), x.nbytes))
        else:
            memory: Any = (ctypes.c_char * x.nbytes).from_address(x.data_ptr())
            memory.owner = x  # The message reads the tensor's own memory, so it keeps that alive.
            data = pickle.PickleBuffer(memory)
        return _tensor, (data, x.dtype, (*x.shape,))


def _tensor(data: bytearray | memoryview, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    if not len(data):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(shape)


def pack(value: object) -> Message:
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(file, 5, buffer_callback=buffers.append).dump(value)
    return [memoryview(file.getvalue()), *(each.raw() for each in buffers)]


def unpack(message: Message) -> Any:
    return pickle.loads(message[0], buffers=message[1:])


def send(peer: socket.socket, message: Message) -> None:
    header = struct.pack(f"{len(message) + 1}Q", len(message), *map(len, message))
    small = [*itertools.takewhile(lambda part: len(part) < _SMALL, message)]
    peer.sendall(b"".join([header, *small]))
    for part in message[len(small) :]:
        peer.sendall(part)


def receive(peer: socket.socket) -> Message:
    """Raises a ConnectionError if the peer has ended."""
    (count,) = _read(peer, 8).cast("Q")
    return [_read(peer, length) for length in _read(peer, 8 * count).cast("Q")]


def _read(peer: socket.socket, length: int) -> memoryview:
    rest = data = memoryview(bytearray(length))
    while rest:
        if not (count := peer.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError
        rest = rest[count:]
    return data
