"""Messages between the caller and a follower: a pickle, followed by the bytes of its tensors."""

import io
import pickle
import socket
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

Message = Sequence[memoryview]


class _Pickler(pickle.Pickler):
    def reducer_override(self, x: object) -> Any:
        """torch's own pickles would copy a view's whole storage, and take ten times as long."""
        if not isinstance(x, Tensor):
            return NotImplemented
        if isinstance(x, nn.Parameter) or x.requires_grad:
            x = x.detach()
        flat = torch.empty(x.numel(), dtype=x.dtype, device="cpu")
        flat.view(x.shape).copy_(x)
        data = pickle.PickleBuffer(flat.view(torch.uint8).numpy().data)
        return _tensor, (data, x.dtype, (*x.shape,))


def _tensor(data: memoryview, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if not len(data):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(shape)


def pack(value: object) -> Message:
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(file, 5, buffer_callback=buffers.append).dump(value)
    return [file.getbuffer(), *(each.raw() for each in buffers)]


def unpack(message: Message) -> Any:
    return pickle.loads(message[0], buffers=message[1:])


def send(peer: socket.socket, message: Message) -> None:
    header = struct.pack(f"{len(message) + 1}Q", len(message), *map(len, message))
    if sum(map(len, message)) < 1 << 16:  # One write wakes the peer once.
        return peer.sendall(b"".join([header, *message]))
    for part in (memoryview(header), *message):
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
