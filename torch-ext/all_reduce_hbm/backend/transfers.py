"""torch.distributed's forms of the collectives, in terms of a communicator's.

These write into the caller's tensors as gloo does: outside autograd, and without bumping their
version counters.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..calls import Call
from ..communicator import Communicator
from ..replay import Options, remember
from ..tensors import overlap, plain, writable


def transfer(
    communicator: Communicator,
    call: Call,
    xs: Sequence[Tensor],
    outs: Sequence[Tensor],
    options: Options | None = None,
) -> None:
    for x, out in zip(xs, outs, strict=True):
        source = plain(x)
        direct = writable(out) and _may_share(communicator, call, source, out)
        result = communicator.run(call, source.view(-1), out.data.view(-1) if direct else None)
        if not direct:
            _assign(out, result)
        if options is not None:
            remember(options, communicator, call, x, out)


def gather_to_lists(
    communicator: Communicator, xs: Sequence[Tensor], lists: Sequence[Sequence[Tensor]]
) -> None:
    for x, outs in zip(xs, lists, strict=True):
        stacked = communicator.run(Call("all_gather"), plain(x).view(1, -1))
        for out, block in zip(outs, stacked, strict=True):
            _assign(out, block)


def scatter_from_list(
    communicator: Communicator, op: str, xs: Sequence[Tensor], out: Tensor
) -> None:
    transfer(communicator, Call("reduce_scatter", op), [_joined(xs)], [out])


def exchange(
    communicator: Communicator, x: Tensor, out: Tensor, sends: list[int], receives: list[int]
) -> None:
    """All-to-all, with these numbers of elements for each rank."""
    source, call = plain(x).view(-1), Call("all_to_all with splits")
    direct = writable(out) and not overlap(source, out)
    result = out.data.view(-1) if direct else source.new_empty(out.numel())
    name = communicator.explain(call, (), x.dtype, x.device).route

    def action(route: Any) -> None:
        if name == "local":
            result.copy_(source)
        else:
            route.exchange(source, result, sends, receives)

    # Each rank may have another size, so its fingerprint has none.
    communicator.perform(name, call, x, None if name == "shm" else (), action)
    if not direct:
        _assign(out, result)


def exchange_lists(
    communicator: Communicator, xs: Sequence[Tensor], outs: Sequence[Tensor]
) -> None:
    receives = [out.numel() for out in outs]
    result = xs[0].new_empty(sum(receives))
    exchange(communicator, _joined(xs), result, [x.numel() for x in xs], receives)
    for out, block in zip(outs, result.split(receives), strict=True):
        _assign(out, block)


def barrier(communicator: Communicator) -> None:
    call, nothing = Call("barrier"), torch.empty(0, dtype=torch.uint8, device="cpu")
    name = communicator.explain(call, (), nothing.dtype, nothing.device).route
    communicator.perform(
        name, call, nothing, (), lambda route: name == "dist" and route.group.barrier().wait()
    )


def by_gloo(communicator: Communicator, method: str, outs: Any, *arguments: Any) -> Any:
    """Call gloo's `method` on contiguous tensors, since it ignores strides, and fill `outs`.

    Returns gloo's result where that is not the caller's own tensor, as for a sparse sum.
    """
    packed = {
        id(x): plain(x)
        for x in tree_leaves(arguments)
        if isinstance(x, Tensor) and x.layout == torch.strided and not writable(x)
    }
    given = tree_map_only(Tensor, lambda x: packed.get(id(x), x), arguments)
    work = getattr(communicator.gloo(), method)(*given)
    work.wait()
    for out in tree_leaves(outs):
        if id(out) in packed:
            _assign(out, packed[id(out)])
    return work.result() if method == "allreduce" and not packed else None


def _may_share(communicator: Communicator, call: Call, x: Tensor, out: Tensor) -> bool:
    """Whether the two lie apart, or the smaller is this rank's own block of the larger."""
    if not overlap(x, out):
        return True
    small, large = (out, x) if call.collective == "reduce_scatter" else (x, out)
    place = communicator.members.rank if small.numel() != large.numel() else 0
    return small.data_ptr() == large.data_ptr() + place * small.nbytes


def _joined(xs: Sequence[Tensor]) -> Tensor:
    return torch.cat([plain(x).view(-1) for x in xs])


def _assign(out: Tensor, values: Tensor) -> None:
    with torch.inference_mode(out.is_inference()):
        out.data.copy_(values.view(out.shape))
