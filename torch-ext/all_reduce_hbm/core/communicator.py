"""This rank's live state for one group: its routes, and the calls that are bound to them."""

import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.profiler import record_function

from .._torch.calls import is_profiling
from .._torch.groups import backend_of, live_groups
from ..errors import CollectiveError, FirstFailure
from ..routes.base import FUSED, ROUTES, Call, LocalRoute, Route, Run, Shape
from ..routes.compare import comparison
from ..routes.dist import DistRoute, private_gloo
from ..routes.neuron import route as neuron
from ..routes.neuron.backend import BackendRoute, HostRoute
from ..routes.waits import Waiter
from .agreement import Agreement, Meeting, agree
from .group import Members, process_group_of
from .settings import read_settings

CAPACITY = 4096  # Signatures in a cache.

BACKEND = "shm"  # The name of our torch.distributed backend.

counts = dict.fromkeys(ROUTES, 0)


class Choice(NamedTuple):
    route: Route
    reason: str
    serves: bool  # False for a fused call that must run unfused.


class Communicator:
    def __init__(
        self,
        members: Members,
        owner: object,
        store: dist.Store,
        timeout: float,
        gloo: ProcessGroup | None = None,
    ) -> None:
        """It lasts as long as `owner`: the group's process group, the world for a plain list, or
        the backend that makes its calls. `gloo`, if given, serves the `dist` route on the CPU.
        """
        self.members, self._store = members, store
        self.owner = weakref.ref(owner, bool)  # With a callback, no other communicator shares it.
        self.settings = read_settings()
        self.timeout = self.settings.timeout or timeout
        self.failure = FirstFailure(members.own)
        self.lock = threading.RLock()  # Held for the length of a call that waits for the peers.
        self.bind: Callable[..., Any] = functools.lru_cache(CAPACITY)(self._bind)
        self._agreements: dict[str, Agreement] = {}
        self._groups: dict[str, Callable[[], ProcessGroup | None]] = {}
        self._gloo = gloo

    def close(self) -> None:
        """Let go of the segment and the sockets now, without waiting for the garbage collector."""
        self.bind.cache_clear()  # type: ignore[attr-defined]
        self._agreements, self._gloo = {}, None

    def agreement(self, device: str = "cpu") -> Agreement:
        """The first use waits for all members."""
        return self._agreements.get(device) or self._agree(device)

    def choose(self, call: Call, shape: Shape, dtype: torch.dtype, device: str) -> Choice:
        """The first route that does not refuse. A failed call is never retried on another."""
        if call.collective in FUSED:
            plain = call._replace(collective=FUSED[call.collective], operands=())
            route, reason, _ = self.choose(plain, shape, dtype, device)
            if refusal := route.refusal(call, shape, dtype):
                return Choice(route, f"{reason}; unfused: {refusal}", False)
            return Choice(route, route.describe(call, shape, dtype), True)
        refusals: list[str] = []
        fast = [LocalRoute()] if self.members.size == 1 else self.agreement(device).routes
        for route in (*fast, self.fallback(device)):
            if not (refusal := route.refusal(call, shape, dtype)):
                break
            refusals.append(refusal)
        return Choice(route, "; ".join(refusals) or route.describe(call, shape, dtype), True)

    def _bind(self, call: Call, shape: Shape, dtype: torch.dtype, device: str) -> Run | None:
        """Return run(x, out=None, *operands) for plain tensors; None for a refused fused call."""
        route, reason, serves = self.choose(call, shape, dtype, device)
        neuron.advise(reason)
        if not serves:
            return None
        return self.as_call(route.bind(call, shape, dtype), route, call, shape, dtype, device)

    def as_call(
        self, bound: Run, route: Route, call: Call, shape: Shape, dtype: torch.dtype, device: str
    ) -> Run:
        """Make `bound` a call of this group: counted, profiled, and on the CPU one at a time."""
        name, nbytes = route.name, math.prod(shape) * dtype.itemsize
        label = f"all_reduce_hbm::{call.collective} route={name} bytes={nbytes}"
        if device == "cpu" or self._checks(device):
            checks = [] if route.lockstep else self._comparisons(call, shape, dtype, name)
            bound = functools.partial(self._locked, bound, checks, route.lockstep)

        def run(x: Tensor, out: Tensor | None = None, *operands: Any) -> Any:
            counts[name] += 1
            if is_profiling():
                with record_function(label):
                    y = bound(x, out, *operands)
            else:
                y = bound(x, out, *operands) if operands else bound(x, out)
            return y if out is None or y is out else out.copy_(y)

        return run

    def abandon(self) -> None:
        """Make the calls that wait for this rank fail, on every rank of its host."""
        if (agreement := self._agreements.get("cpu")) and agreement.shm:
            agreement.shm.engine.abandon()

    def fail(self, error: CollectiveError) -> NoReturn:
        self.failure.keep(error)
        self.abandon()
        raise error

    def fallback(self, device: str) -> DistRoute:
        ranks, find = self.members.ranks, functools.partial(self.process_group, device)
        if device != "neuron":
            return DistRoute(find, *self._position())
        if dist.get_world_size() % len(ranks):
            return HostRoute(self.gloo, *self._position())
        return BackendRoute(find, *self._position(), neuron.is_mesh(ranks))

    def _position(self) -> tuple[int, int, Waiter]:
        members = self.members
        waiter = Waiter(members.own, members.ranks, members.peers, self.timeout)
        return members.rank, members.size, waiter

    def process_group(self, device: str) -> ProcessGroup:
        """Where the `dist` route goes. Never to our backend, whose calls have their own order."""
        if device == "cpu" and self._gloo:
            return self._gloo
        if device in self._groups and (known := self._groups[device]()) in live_groups:
            return known
        group = process_group_of(self.members, device)
        if device == "cpu" and (group is None or backend_of(group, "cpu").name() == BACKEND):
            return self.gloo()
        if group is None:
            ranks = list(self.members.ranks)
            raise RuntimeError(
                f"this call goes through torch.distributed, which has no {device} process "
                f"group for ranks {ranks}; call dist.new_group({ranks}) on every rank first"
            )
        self._groups[device] = weakref.ref(group)
        return group

    def gloo(self) -> ProcessGroup:
        """The group's private gloo. The first use waits for all members."""
        if self._gloo is None and self.members.size == 1:
            self._gloo = private_gloo(dist.HashStore(), 0, 1, self.timeout)
        elif self._gloo is None:
            name = f"{self.agreement().digest}/all"
            self._gloo = self._connect(name, self.members.rank, self.members.size)
        return self._gloo

    def _connect(self, name: str, rank: int, size: int) -> ProcessGroup:
        store: Any = self._store
        with contextlib.suppress(RuntimeError):  # Not every store can.
            store = store.clone()  # gloo blocks its client, which other threads may need.
        prefixed = dist.PrefixStore(f"all_reduce_hbm/{name}", store)
        return private_gloo(prefixed, rank, size, self.timeout)

    def _checks(self, device: str) -> bool:
        return self.members.size > 1 and self.agreement(device).check

    def _comparisons(self, call: Call, *rest: Any) -> list[Callable[[], None]]:
        """On the segment, where there is one, and through torch.distributed if that leaves ranks
        out. The backend's calls skip the second, as on gloo, unless CHECK is set.
        """
        if self.members.size == 1:
            return []
        cpu, members = self.agreement(), self.members
        checks = [cpu.shm.comparison(call, *rest)] if cpu.shm else []
        if len(cpu.hosts) != 1 and (cpu.check or (cpu.apart and call.shaped)):
            over = DistRoute(self.gloo, *self._position()) if cpu.check else self.fallback("cpu")
            checks.append(comparison(over, [[rank] for rank in members.ranks], call, *rest))
        return checks

    def _locked(self, run: Run, checks: list[Run], lockstep: bool, *arguments: Any) -> Any:
        """An error that leaves the peers half way through the call fails the whole group."""
        half_way = False
        try:
            with self.lock:
                self.failure.repeat()
                half_way = True
                for check in checks:
                    check()
                half_way = lockstep
                return run(*arguments)
        except Exception as error:
            if half_way:
                self.failure.keep(error)
                self.abandon()
            raise
        except BaseException:  # After Ctrl-C, this rank's next call must not pass for this one.
            self.abandon()
            raise

    def _agree(self, device: str) -> Agreement:
        with self.lock:
            self.failure.repeat()
            if device not in self._agreements:
                facts = self.members, self.settings, self.timeout, self._store, self.failure
                try:
                    self._agreements[device] = agree(device, Meeting(*facts, self._connect))
                except ImportError:  # All members have met, and all raise it.
                    raise
                except BaseException as error:
                    self.failure.keep(error)
                    raise
            return self._agreements[device]
