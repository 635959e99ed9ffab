"""Fits what a state dict holds to a sharded parameter: a whole tensor, or this rank's shard.

Ranks' files come in three formats:

1. Plain local tensors. Features were divided as `torch.tensor_split` does.
2. The same, each with `shard_layout`, which is its `Layout.stored`.
3. DTensors, as files.py writes them.
"""

import dataclasses

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._torch.sharding import local_of
from . import files
from .layout import Layout, even_spans
from .tensor import ShardedTensor


def check(given: object, parameter: ShardedTensor, name: str) -> None:
    """Refuse another rank's shard. Nothing is sent."""
    if (record := getattr(given, "shard_layout", None)) is not None:
        theirs, ours = Layout(*record), parameter.layout_in_use
        if (theirs.rank, len(theirs.spans)) != (ours.rank, len(ours.spans)):
            files.refuse(name, [theirs], [ours])
    cuts = isinstance(given, DTensor) and files.cuts_in(given)
    if cuts and not (files.are_alike(cuts, parameter.cuts) or _is_recut(cuts, parameter)):
        files.refuse(name, cuts, parameter.cuts)


def _is_recut(cuts: list[Layout], parameter: ShardedTensor) -> bool:
    """Whether it is this rank's shard, from a model that divided the layer at other places."""
    if len(cuts) != 1 or parameter.device_mesh.ndim != 1:
        return False
    theirs, ours = cuts[0], parameter.layout_in_use
    return (theirs.rank, len(theirs.spans), theirs.dim) == (ours.rank, len(ours.spans), ours.dim)


def fitted(given: Tensor, parameter: ShardedTensor, name: str) -> Tensor:
    """`given`, sharded as `parameter` is. One that does not fit is returned for torch to report."""
    check(given, parameter, name)
    cuts = files.cuts_in(given) if isinstance(given, DTensor) else None
    if cuts and not files.are_alike(cuts, parameter.cuts):
        given = _with_spans(parameter.layout_in_use, cuts[0]).whole(local_of(given).detach())
    elif given.shape != parameter.shape:
        layout = _former_layout(given, parameter)
        if given.shape != layout.take(torch.empty(parameter.shape, device="meta")).shape:
            return given
        local = given.full_tensor() if isinstance(given, DTensor) else given  # FSDP2's.
        if parameter.cuts == [layout]:
            return parameter.holding(local.detach().contiguous())
        given = layout.whole(local.detach())
    part = parameter.part_of(given.detach() if type(given) is not DTensor else given)
    shares = isinstance(given, DTensor) and part is local_of(given)
    return parameter.holding(part if shares else part.contiguous().clone())


def _with_spans(layout: Layout, former: Layout) -> Layout:
    return dataclasses.replace(layout, spans=former.spans, packed=former.packed)


def _former_layout(given: Tensor, parameter: ShardedTensor) -> Layout:
    layout = parameter.layout_in_use
    if (record := getattr(given, "shard_layout", None)) is not None:
        return _with_spans(layout, Layout(*record))
    if layout.placement.is_replicate():
        return layout
    return dataclasses.replace(layout, spans=even_spans(layout.spans[-1][1], len(layout.spans)))
