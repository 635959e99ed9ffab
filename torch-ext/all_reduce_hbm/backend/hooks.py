"""Puts us in gloo's place, with no code that depends on torch's version.

A group that we serve is a plain ProcessGroup with a real gloo. Each of its calls reaches a `c10d`
operator, from Python or C++, and we are those operators' CPU kernels: below the dispatcher, where
all of torch's tools expect a backend. Other groups are passed on to their own backends.

A Work that has been through C++ keeps only `wait` and `get_future`. So the Python methods of our
groups are wrapped, to return the whole one. They also try shortcuts.py first.
"""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, distributed_c10d

from .. import _torch
from . import recorder
from .operators import OPERATORS, start
from .served import SERVED, Served
from .shortcuts import SHORTCUTS

EVERY_GROUP = object()

_METHODS = (
    *("allreduce", "allreduce_coalesced", "allgather", "allgather_coalesced", "alltoall"),
    *("allgather_into_tensor_coalesced", "all_gather_single_coalesced", "reduce_scatter"),
    *("reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"),
    *("reduce", "gather", "scatter", "recv_anysource", *SHORTCUTS, *_torch.OLD_METHODS),
)
_aliases: weakref.WeakKeyDictionary[ProcessGroup, Any] = weakref.WeakKeyDictionary()
_caller = threading.local()  # `works` is a list, while a wrapped method waits for its kernel.


@functools.cache
def serve_new_groups() -> set[object]:
    """Return a set for the names of the groups to serve, each once torch has finished making it."""
    wanted: set[object] = set()

    def adopt(group: ProcessGroup) -> None:
        if not wanted or id(group) in SERVED or not (gloo := _torch.cpu_gloo(group)):
            return
        named = _torch.name_of(group) in wanted
        wanted.discard(_torch.name_of(group))
        if named or (EVERY_GROUP in wanted and "shm" not in dist.get_backend(group)):
            _install()
            if _torch.devices_of(group) == ["cpu"]:  # C++ has sequence numbers only for gloo.
                _torch.serve_with_gloo(group, _torch.backend_of(group, "cpu"))
            ranks = gloo.options.global_ranks_in_group or range(group.size())
            Served(group, "shm" if named else "gloo", ranks)

    _torch.on_new_group(adopt)
    return wanted


@functools.cache
def _install() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, key in [*((name, "CPU") for name in OPERATORS), ("allreduce_", "SparseCPU")]:
            library.impl(name, _kernel(name, key), key, with_keyset=True, allow_override=True)
    for name in set(_METHODS):
        _Override(name, functools.partial(_call, SHORTCUTS.get(name)))
    _Override("split_group", _split)
    _Override("shutdown", lambda served, method: (served.close(), method())[1])
    _Override("abort", lambda served, method: (served.communicator.abandon(), method())[1])
    _Override(_torch.SEQUENCE_NUMBER, lambda served, _: served.sequence)
    for name in ("name", _torch.BACKEND_NAME):
        _Override(name, lambda served, method: method().replace("gloo", served.label.backend))
    _Override("set_timeout", lambda served, method, timeout: (method(timeout), served.follow())[0])
    _torch.on_new_timeout(_follow_timeout)
    dist.monitored_barrier = distributed_c10d.monitored_barrier = _monitored(dist.monitored_barrier)
    _torch.amend_flight_dumps(recorder.amended)
    return library


def _kernel(name: str, key: str) -> Callable[..., Any]:
    operator = getattr(torch.ops.c10d, name).default
    (names, returns), replaced = _torch.schema_of(operator), _torch.python_kernel(name, key)
    at = names.index("process_group")
    twin = torch.DispatchKeySet(getattr(torch.DispatchKey, key.replace("CPU", "CUDA")))

    def pass_on(keys: Any, group: ProcessGroup, *arguments: Any) -> Any:
        """torch's own kernel could only be called with the GIL held, which gloo's threads may need
        while they hold its lock. Its twin for CUDA differs only in the backend that it looks up.
        """
        if replaced:  # As by another copy of this package.
            return replaced.call_boxed(keys, *arguments)
        if group not in _aliases:
            _aliases[group] = _torch.with_cpu_backend_as_cuda(group).boxed()
        return operator.redispatch(twin, *arguments[:at], _aliases[group], *arguments[at + 1 :])

    def kernel(keys: Any, *arguments: Any) -> Any:
        works, group = vars(_caller).pop("works", None), ProcessGroup.unbox(arguments[at])
        if (served := SERVED.get(id(group))) is None:
            return pass_on(keys, group, *arguments)
        options = dict(zip(names[at + 1 :], arguments[at + 1 :], strict=False))

        def by_gloo(*tensors: Any) -> dist.Work:
            result = pass_on(keys, group, *tensors, *arguments[at:])
            return dist.Work.unbox(result if returns == 1 else result[1])

        work = start(served, name, arguments[:at], options, by_gloo)
        if works is not None:
            works.append(work)
        held = _Holder.hold(work if works is not None else _ForCpp(work)).boxed()
        return held if returns == 1 else (arguments[0], held)

    return kernel


class _Holder(ProcessGroup):
    """A Python Work dies with its last Python reference, unless C++ got it from such a method."""

    def barrier(self, _: object) -> Any:  # type: ignore[override]
        return vars(_caller).pop("held")

    @classmethod
    def hold(cls, work: dist.Work) -> dist.Work:
        _caller.held = work
        return ProcessGroup.barrier(_HOLDER, _NO_OPTIONS)


_HOLDER, _NO_OPTIONS = _Holder(0, 1), dist.BarrierOptions()  # type: ignore[call-arg]


class _ForCpp(dist.Work):
    def __init__(self, work: Any) -> None:
        super().__init__()
        self._work, self.wait = work, work.wait  # type: ignore[method-assign]

    def get_future(self) -> Any:
        """DDP's built-in fp16 hook needs a typed future, which Python can only make finished."""
        if any(x.dtype == torch.float16 for x in getattr(self._work, "outputs", ())):
            return _torch.typed_future(self._work.result())
        return self._work.get_future()


class _Override:
    """Replaces a method of ProcessGroup with function(served, method, ...), for our groups only."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        if name in vars(ProcessGroup):
            self._bind, self._function = vars(ProcessGroup)[name].__get__, function
            setattr(ProcessGroup, name, self)

    def __get__(self, group: ProcessGroup | None, owner: type | None = None) -> Any:
        served, method = SERVED.get(id(group)), self._bind(group, owner)
        return method if served is None else functools.partial(self._function, served, method)


def _call(shortcut: Any, served: Served, method: Any, *arguments: Any, **named: Any) -> Any:
    if shortcut and (work := shortcut(served, *arguments, **named)) is not None:
        return work
    works = _caller.works = []
    try:
        work = method(*arguments, **named)
    finally:
        vars(_caller).pop("works", None)
    return works[0] if works else work


def _split(served: Served, method: Any, ranks: list[int], *arguments: Any, **named: Any) -> Any:
    group = method(ranks, *arguments, **named)
    if group is not None and _torch.cpu_gloo(group):
        ours = [served.label.ranks[rank] for rank in ranks]
        Served(group, served.label.backend, ours)
    return group


def _follow_timeout(gloo: object, _: timedelta) -> None:
    for served in list(SERVED.values()):
        if served.gloo is gloo:
            served.follow()


def _monitored(original: Callable[..., None]) -> Callable[..., None]:
    """torch's function insists on the name "gloo"."""

    @functools.wraps(original)
    def monitored_barrier(
        group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
    ) -> None:
        ours = group or dist.group.WORLD
        if id(ours) not in SERVED or dist.get_backend(ours) == "gloo":
            return original(group, timeout, wait_all_ranks)
        if isinstance(timeout, float):
            timeout = timedelta(seconds=timeout)
        return ours.monitored_barrier(timeout or dist.default_pg_timeout, wait_all_ranks)

    return monitored_barrier
