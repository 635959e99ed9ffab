"""This rank's live state for one group: its agreement, its routes and the order of its calls."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from .agreement import Agreement, agree
from .calls import Call
from .errors import CollectiveError, PeerLostError, repeated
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
        self._failure: tuple[type[CollectiveError], str] | None = None
        self._gloo: ProcessGroup | None = None
        self._staged: StagedRoute | None = None

    @property
    def agreement(self) -> Agreement:
        """The first use waits for all members."""
        if self._agreement is None:
            with self.turns:
                self._agreement = self._agreement or self._agree()
        return self._agreement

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
        with self.turns:
            name = self.explain(call, x.shape, x.dtype, x.device).route
            if name == "nki":
                call = self.with_partition(call)
            with self.calling(name, call, x, None if name == "shm" else x.shape) as route:
                result = route.run(call, x, out)
            return result if out is None or result is out else out.copy_(result)

    @contextlib.contextmanager
    def calling(
        self, name: str, call: Call, x: Tensor, shape: Sequence[int] | None
    ) -> Iterator[Any]:
        """Take the group's turn for one call on the route `name`, and yield that route.

        With a `shape`, the call is first compared with the peers'. Leave it out only where the
        engine will do that itself.
        """
        with self.turns, recorded(call.collective, name, x):
            if shape is not None and self.members.size > 1 and (shm := self.agreement.shm):
                shm.announce(call, shape, x.dtype, name)
            yield self._route(name, x.device)

    def abandon(self) -> None:
        """Make the calls that wait for this rank fail, on every rank of its host."""
        if self._agreement and self._agreement.shm:
            self._agreement.shm.engine.abandon()

    def gloo(self) -> ProcessGroup:
        """The group's private gloo. The first use waits for all members."""
        if self._gloo is None:
            self._gloo = self._connect("all", self.members.rank, self.members.size)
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
            abandon = agreement.shm.engine.abandon if agreement.shm else lambda: None
            self._staged = StagedRoute(agreement.hosts, rank, inside, between, abandon)
        return self._staged

    def _connect(self, purpose: str, rank: int, size: int) -> ProcessGroup:
        store = dist.HashStore() if size == 1 else self._store
        prefix = f"all_reduce_hbm/{self.agreement.digest if size > 1 else ''}/{purpose}"
        return private_gloo(dist.PrefixStore(prefix, store), rank, size, self.timeout)

    def _agree(self) -> Agreement:
        if self._failure:
            raise repeated(*self._failure)
        try:
            return agree(self.members, self._store, self.settings, self.timeout)
        except CollectiveError as error:
            self._failure = type(error), str(error)
            raise
        except BaseException as error:
            rank = self.members.ranks[self.members.rank]
            self._failure = PeerLostError, f"rank {rank} left the group's set-up with {error!r}"
            raise
