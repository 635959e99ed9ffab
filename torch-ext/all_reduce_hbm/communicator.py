"""This rank's live state for one group: its agreement, its routes and the order of its calls."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from .agreement import Agreement, agree
from .calls import Call
from .errors import FirstFailure
from .groups import Members, process_group_of
from .records import recorded
from .routes import Route
from .routes.dist import DistRoute, private_gloo
from .routes.local import LocalRoute
from .routes.nki import NkiRoute
from .routes.staged import StagedRoute
from .routing import LOCAL, Explanation, route_on_cpu, route_on_neuron
from .settings import read_settings
from .turns import Turns

_Result = TypeVar("_Result")

_CPU = torch.device("cpu")


class Communicator:
    def __init__(
        self, members: Members, owner: ProcessGroup, store: dist.Store, timeout: float
    ) -> None:
        """It lasts as long as `owner`: the group's process group, or for a plain list the world."""
        self.members, self.owner = members, weakref.ref(owner)
        self.settings = read_settings()
        self.timeout = self.settings.timeout or timeout
        self.turns = Turns()
        self._store = store
        self._agreement: Agreement | None = None
        self._failure = FirstFailure()
        self._gloo: ProcessGroup | None = None
        self._staged: StagedRoute | None = None

    @property
    def agreement(self) -> Agreement:
        """The first use waits for all members."""
        return self._agreement or self.turns.take(self._agree)

    def explain(
        self, call: Call, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Explanation:
        if self.members.size == 1:
            return LOCAL
        agreement = self.agreement
        if device == _CPU:
            return route_on_cpu(agreement, call)
        if device.type != "neuron":
            return Explanation("dist", f"{device.type} tensors have no faster route")
        call = self.with_partition(call)
        return route_on_neuron(agreement.neuron, self.members, self.settings, call, shape, dtype)

    def with_partition(self, call: Call) -> Call:
        return call if call.partition else call._replace(partition=self.agreement.neuron.partition)

    def run(self, call: Call, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Run a checked call on plain, contiguous tensors."""
        name = self.explain(call, x.shape, x.dtype, x.device).route
        if name == "nki":
            call = self.with_partition(call)

        def action(route: Route) -> Tensor:
            result = route.run(call, x, out)
            return result if out is None or result is out else out.copy_(result)

        return self.perform(name, call, x, None if name == "shm" else x.shape, action)

    def perform(
        self,
        name: str,
        call: Call,
        x: Tensor,
        shape: Sequence[int] | None,
        action: Callable[[Any], _Result],
    ) -> _Result:
        """Return action(the route `name`), as one call of the group.

        With a `shape`, the call is first compared with the peers'. Leave it out only where the
        engine will do that itself.
        """

        def turn() -> _Result:
            self._failure.repeat()
            with recorded(call.collective, name, x):
                if shape is not None and self.members.size > 1 and (shm := self.agreement.shm):
                    shm.announce(call, shape, x.dtype, name)
                try:
                    return action(self._route(name, x.device))
                except Exception as error:
                    if name in ("shm", "staged"):  # The peers are half way through this call.
                        self._failure.keep(error, self.members.ranks[self.members.rank])
                        self.abandon()
                    raise

        return self.in_turn(turn)

    def in_turn(self, action: Callable[[], _Result]) -> _Result:
        try:
            return self.turns.take(action)
        except (KeyboardInterrupt, SystemExit):  # This rank's next call must not pass for this one.
            self.abandon()
            raise

    def abandon(self) -> None:
        """Make the calls that wait for this rank fail, on every rank of its host."""
        if self._agreement and self._agreement.shm:
            self._agreement.shm.engine.abandon()

    def gloo(self, store: dist.Store | None = None) -> ProcessGroup:
        """The group's private gloo. The first use waits for all members, on `store` if given."""
        if self._gloo is None:
            self._gloo = self._connect("all", self.members.rank, self.members.size, store)
        return self._gloo

    def process_group(self, device: torch.device) -> ProcessGroup:
        """Where the `dist` route goes. That is never the "shm" backend, which would come back."""
        group = None if self._gloo and device == _CPU else process_group_of(self.members)
        if device == _CPU:
            usable = group and _CPU in group._device_types and dist.get_backend(group) != "shm"
            return group if group and usable else self.gloo()
        if group is None:
            ranks = list(self.members.ranks)
            raise RuntimeError(
                f"this call goes through torch.distributed, which has no {device.type} process "
                f"group for ranks {ranks}; call dist.new_group({ranks}) on every rank first"
            )
        return group

    def _route(self, name: str, device: torch.device) -> Route:
        if name == "local":
            return LocalRoute()
        if name == "dist":
            return DistRoute(self.process_group(device))
        agreement = self.agreement
        if name == "nki":
            return NkiRoute(self.members.size, agreement.neuron.lnc)
        inside: Route = agreement.shm or LocalRoute()
        if name == "shm":
            return inside
        if self._staged is None:
            rank, leaders = self.members.rank, [host[0] for host in agreement.hosts]
            between = None
            if rank in leaders:
                between = DistRoute(self._connect("leaders", leaders.index(rank), len(leaders)))
            self._staged = StagedRoute(self.members, agreement.hosts, inside, between)
        return self._staged

    def _connect(self, purpose: str, rank: int, size: int, store: Any = None) -> ProcessGroup:
        if size == 1:
            return private_gloo(dist.HashStore(), rank, size, self.timeout)
        prefix = f"all_reduce_hbm/{self.agreement.digest}/{purpose}"
        if store is None:
            store = self._store
            with contextlib.suppress(RuntimeError):  # Not every store can.
                store = store.clone()  # gloo blocks its client, which other threads may need.
        return private_gloo(dist.PrefixStore(prefix, store), rank, size, self.timeout)

    def _agree(self) -> Agreement:
        self._failure.repeat()
        if self._agreement is None:
            try:
                self._agreement = agree(self.members, self._store, self.settings, self.timeout)
            except BaseException as error:
                self._failure.keep(error, self.members.ranks[self.members.rank])
                raise
            if self._agreement.shm:  # Replayed calls fail there, without passing through here.
                self._failure = self._agreement.shm.failure
        return self._agreement
