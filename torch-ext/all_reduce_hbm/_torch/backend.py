"""What the backend needs. It is imported only once a group asks for the backend."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend as Backend
from torch._C._distributed_c10d import _DistributedBackendOptions

from .groups import around_gloo

NewGroup = _DistributedBackendOptions
Gloo = Any  # A ProcessGroupGloo. torch's type stubs lack most of its methods.

# Whether the calling thread holds this lock.
holds: Callable[[threading.RLock], bool] = type(threading.RLock())._is_owned  # type: ignore


def check_subclass(subclass: type) -> None:
    """Raise unless torch calls a Python backend's methods, and still has those of `subclass`."""
    forwards_polls()
    overrides = {name for name, item in vars(subclass).items() if callable(item) and name[0] != "_"}
    if gone := overrides - {*dir(Backend), "getBackendName"}:
        raise AttributeError(f"torch's Backend has no {', '.join(sorted(gone))}")


@functools.cache
def forwards_polls() -> bool:
    """Whether a caller's `is_completed` and `source_rank` reach a Python backend's handle.

    Before 2.16, torch wraps it in its own, which passes on only `wait` and `get_future`.
    """

    class Completed(dist.Work):
        def is_completed(self) -> bool:
            return True

    class Probe(Backend):
        def barrier(self, _: object) -> dist.Work:
            return Completed()

    return around_gloo(Probe(0, 1), dist.HashStore()).barrier().is_completed()


class Received(list[Tensor]):
    """The value of a message's future: its tensors, and the rank at the other end."""

    def __init__(self, tensors: list[Tensor], peer: int) -> None:
        super().__init__(tensors)
        self.peer = peer


def source_rank_of(work: dist.Work) -> int:
    return work._source_rank()


@functools.cache
def ensure_source_rank() -> None:
    """Before torch 2.16, patch `Work._source_rank`: `dist.recv` from any rank needs it.

    This runs at a program's first such receive. It reads the rank from the handle's future.
    """
    if forwards_polls():
        return
    stock = dist.Work._source_rank

    def source_rank(work: dist.Work) -> int:
        try:
            return stock(work)
        except RuntimeError:
            if isinstance(value := work.get_future().wait(), Received):
                return value.peer
            raise

    dist.Work._source_rank = source_rank  # type: ignore[method-assign, assignment]


def start_event(name: str, inputs: list[Tensor]) -> Callable[[], None]:
    """Start an event in the profiler, and return what ends it."""
    ended: torch.futures.Future = torch.futures.Future()
    event = torch._C._autograd._record_function_with_args_enter(name, *inputs)
    torch.ops.profiler._call_end_callbacks_on_jit_fut(event, ended)

    def end() -> None:
        # Calls overlap, and the profiler allows that only for events that end on another thread.
        with ThreadPoolExecutor() as thread:
            thread.submit(ended.set_result, None)

    return end
