"""torch.distributed's forms of the collectives, in terms of a communicator's.

These write into the caller's tensors as gloo does: outside autograd, and without bumping their
version counters.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import tree_leaves, tree_map_only
from ..core.communicator import Communicator
from ..core.replay import Request, remember
from ..core.tensors import overlap, plain, writable
from ..routes.base import BARRIER, UNEVEN, Call


def transfer(
    communicator: Communicator,
    call: Call,
    xs: Sequence[Tensor],
    outs: Sequence[Tensor],
    options: Request | None = None,
) -> None:
    for x, out in zip(xs, outs, strict=True):
        source, direct = plain(x).view(-1), writable(out)
        run = communicator.bind(call, source.shape, x.dtype, "cpu")
        result = run(source, out.data.view(-1) if direct else None)
        if not direct:
            _assign(out, result)
        if options is not None:
            remember(options, communicator, call, x, out)


def gather_to_lists(
    communicator: Communicator, xs: Sequence[Tensor], lists: Sequence[Sequence[Tensor]]
) -> None:
    for x, outs in zip(xs, lists, strict=True):
        row = plain(x).view(1, -1)
        stacked = communicator.bind(Call("all_gather"), row.shape, x.dtype, "cpu")(row)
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
    source, call = plain(x).view(-1), Call(UNEVEN)
    direct = writable(out) and not overlap(source, out)
    result = out.data.view(-1) if direct else source.new_empty(out.numel())
    communicator.bind(call, (), x.dtype, "cpu")(source, result, sends, receives)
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
    communicator.bind(Call(BARRIER), (), torch.uint8, "cpu")(torch.empty(0, device="cpu"))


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


def _joined(xs: Sequence[Tensor]) -> Tensor:
    return torch.cat([plain(x).view(-1) for x in xs])


def _assign(out: Tensor, values: Tensor) -> None:
    with torch.inference_mode(out.is_inference()):
        out.data.copy_(values.view(out.shape))
