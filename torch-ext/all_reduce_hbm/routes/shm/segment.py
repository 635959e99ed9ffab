"""A group's shared memory, and how it gets from one rank to the others.

The segment is a memfd. It has no name, so nothing can leak or collide and /dev/shm plays no part.
Nobody can ask for it: its creator pushes it to the sockets that the members have announced.
"""

import ctypes
import errno
import mmap
import os
import secrets
import socket
import struct
import sys
import weakref
from typing import TYPE_CHECKING

from . import native

if TYPE_CHECKING:
    from .heap import Heap
if sys.platform != "win32":
    import fcntl

TOKEN_BYTES = 16


class Segment:
    """A mapped memfd. Takes over the descriptor, and closes it when collected."""

    heap: "Heap | None" = None  # Held here, so that it stays mapped for as long as the engine.

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.memory = mmap.mmap(descriptor, 0)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.token = self.memory[:TOKEN_BYTES].hex()

    @classmethod
    def create(cls, nbytes: int, header_bytes: int) -> "Segment":
        descriptor = native.core.sealed_memfd(nbytes)
        try:
            os.posix_fallocate(descriptor, 0, header_bytes)
            os.pwrite(descriptor, secrets.token_bytes(TOKEN_BYTES), 0)
        except BaseException:
            os.close(descriptor)
            raise
        return cls(descriptor)

    def reserve(self, offset: int, nbytes: int) -> None:
        """Allocate these pages now, and so on the NUMA node of the calling thread."""
        os.posix_fallocate(self.descriptor, offset, nbytes)

    def claim(self, rank: int, offset: int, nbytes: int) -> None:
        """Reserve this rank's pages, and take the lock that shows that it lives.

        Closing any descriptor of the segment in this process drops the lock.
        """
        self.reserve(offset, nbytes)
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)

    def release(self, rank: int) -> None:
        fcntl.lockf(self.descriptor, fcntl.LOCK_UN, 1, rank)


class Mailbox:
    """A socket with a random abstract name, on which a rank receives its segment."""

    def __init__(self, backlog: int) -> None:
        self.name = f"all_reduce_hbm.{secrets.token_hex(16)}"
        self._socket = _new_socket()
        self._socket.bind(f"\0{self.name}")
        self._socket.listen(backlog + 16)

    def collect(self, token: str, nbytes: int) -> Segment:
        """Return the segment with this token, which was sent earlier. Ignore anything else."""
        while True:
            try:
                connection, _ = self._socket.accept()
            except BlockingIOError:
                raise OSError(errno.ENOENT, "the segment did not arrive") from None
            with connection:
                descriptor = _receive(connection)
            if descriptor is None:
                continue
            whole = os.fstat(descriptor).st_size == nbytes
            if whole and os.pread(descriptor, TOKEN_BYTES, 0).hex() == token:
                return Segment(descriptor)
            os.close(descriptor)

    def close(self) -> None:
        self._socket.close()


def reachable(mailbox: str) -> bool:
    with _new_socket() as connection:
        return connection.connect_ex(f"\0{mailbox}") in (0, errno.EAGAIN)


def send(segment: Segment, mailbox: str) -> None:
    with _new_socket() as connection:
        connection.connect(f"\0{mailbox}")
        if not _same_user(connection):
            raise PermissionError(errno.EPERM, "a rank on this host runs as another user")
        socket.send_fds(connection, [b"s"], [segment.descriptor], socket.MSG_NOSIGNAL)


def _new_socket() -> socket.socket:
    made = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    made.setblocking(False)
    return made


def _same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return struct.unpack("iII", credentials)[1] == os.geteuid()


def _receive(connection: socket.socket) -> int | None:
    if not _same_user(connection):
        return None
    connection.setblocking(False)
    try:
        descriptors = socket.recv_fds(connection, 1, 1)[1]
    except OSError:
        return None
    for extra in descriptors[1:]:
        os.close(extra)
    if not descriptors:
        return None
    os.set_inheritable(descriptors[0], False)
    return descriptors[0]
