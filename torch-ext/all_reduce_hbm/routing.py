"""Which route a call takes, from the group's agreement and the call's shape, dtype and op."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from .agreement import Agreement, Neuron, Veto
from .calls import Call
from .errors import warn_once
from .groups import Members
from .routes import nki, staged
from .settings import Settings


class Explanation(NamedTuple):
    """A call's route (nki, shm, staged, dist or local), and why it takes that one."""

    route: str
    reason: str


LOCAL = Explanation("local", "the group has one rank")
_SHM = Explanation("shm", "CPU tensors, and all ranks share memory")


def route_on_cpu(agreement: Agreement, call: Call) -> Explanation:
    if agreement.cpu_veto:
        return _vetoed(agreement.cpu_veto, "CPU")
    hosts = len(agreement.hosts)
    if hosts == 1:
        return _SHM
    if call.collective in staged.COLLECTIVES:
        return Explanation("staged", f"CPU tensors, and the ranks are on {hosts} hosts")
    return Explanation(
        "dist", f"the ranks are on {hosts} hosts, and {call.collective} has no stages"
    )


def route_on_neuron(
    neuron: Neuron,
    members: Members,
    settings: Settings,
    call: Call,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Explanation:
    if neuron.broken:
        raise ImportError(f"the nki route cannot run: {neuron.broken}. {nki.CURE}")
    if neuron.veto:
        return _vetoed(neuron.veto, "Neuron")
    if call.collective not in neuron.kernels:
        return Explanation("dist", f"the installed nkilib has no {call.collective} kernel")
    listed = sorted(rank for group in call.partition for rank in group)
    if listed != list(range(dist.get_world_size())) or members.ranks not in call.partition:
        reason = (
            "no partition of the world is known for this group; pass one, as in [[0, 1], [2, 3]]"
        )
        return Explanation("dist", reason)
    if any(len(group) != members.size for group in call.partition):
        return Explanation("dist", "the groups of the partition differ in size")
    route = nki.NkiRoute(members.size, neuron.lnc)
    if refusal := route.refusal(call, shape, dtype, settings.nki_max_bytes):
        return Explanation("dist", refusal)
    return Explanation("nki", f"Neuron tensors that fit nkilib's kernel, at LNC {neuron.lnc}")


def _vetoed(veto: Veto, device: str) -> Explanation:
    if veto.warn:
        warn_once(f"{device} tensors go through torch.distributed, which is slower: {veto.reason}")
    return Explanation("dist", veto.reason)
