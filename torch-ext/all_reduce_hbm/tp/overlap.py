"""The fused matmuls below autograd: how each is cut into pieces, and when it is not worth it.

A matmul is split only into pieces that run as fast as the whole. docs/performance.md has the
measurements behind the limits.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..calls import Call, result_shape
from ..communicator import Communicator
from ..groups import Members
from ..registry import communicator_of
from ..routes import Piece, StreamingRoute
from ..tensors import plain

MIN_ROWS = 256  # Each piece reads all the weights again, which fewer rows do not pay for.
MIN_COLUMNS = 1024  # Each piece reads all the activations again.
MIN_PRODUCT_BYTES = 2 << 20
MIN_SHARD_BYTES = 1 << 20  # From here, the memory saved is worth splitting a contraction.
DIST_PIECES = 4


def worth_gathering_in_pieces(a: Tensor, dim: int, return_a: bool) -> bool:
    if dim != a.ndim - 1:
        return math.prod(a.shape[dim:-1]) >= MIN_ROWS
    if math.prod(a.shape[:-1]) >= MIN_ROWS:
        return True
    return not return_a and a.numel() * a.element_size() >= MIN_SHARD_BYTES


def worth_scattering_in_pieces(a: Tensor, b: Tensor) -> bool:
    return math.prod(a.shape[:-1]) * b.shape[1] * a.element_size() >= MIN_PRODUCT_BYTES


def gather_matmul(
    a: Tensor, bs: Sequence[Tensor], members: Members, dim: int, return_a: bool
) -> list[Tensor]:
    """Return the products, followed by the gathered `a` if it is asked for."""
    communicator, size = communicator_of(members), members.size
    a, bs, gather = plain(a), [b.detach() for b in bs], Call("all_gather", dim=dim)
    contracts, width = dim == a.ndim - 1, a.shape[-1]
    route = _streaming_route(communicator, gather, a)
    worth_it = worth_gathering_in_pieces(a, dim, return_a)
    too_wide = route == "shm" and width * a.element_size() > _piece_bytes(communicator)
    if route is None or not worth_it or too_wide or a.numel() == 0:
        gathered = communicator.run(gather, a)
        return [gathered @ b for b in bs] + [gathered] * return_a

    shape = result_shape(gather, a.shape, size)
    results = [a.new_empty((*shape[:-1], b.shape[1])) for b in bs]
    results += [a.new_empty(shape)] if return_a else []
    place = _accumulate if contracts else functools.partial(_multiply, math.prod(a.shape[dim:-1]))

    def multiply(stream: StreamingRoute) -> None:
        for rank, span, shard in stream.shards(a.view(-1, width)):
            place(members, rank, span.start or 0, shard, bs, results)

    communicator.perform(route, Call("all_gather_matmul", dim=dim), a, a.shape, multiply)
    return results


def _accumulate(
    members: Members, rank: int, start: int, shard: Tensor, bs: list[Tensor], results: list[Tensor]
) -> None:
    """A shard of the contraction: our own, which comes first, starts the sum."""
    rows = slice(start, start + len(shard))
    columns = slice(rank * shard.shape[1], (rank + 1) * shard.shape[1])
    for b, product in zip(bs, results, strict=False):
        out = product.flatten(0, -2)[rows]
        if rank == members.rank:
            torch.mm(shard, b[columns], out=out)
        else:
            out.addmm_(shard, b[columns])
    for gathered in results[len(bs) :]:
        gathered.flatten(0, -2)[rows, columns] = shard


def _multiply(
    run: int,
    members: Members,
    rank: int,
    start: int,
    shard: Tensor,
    bs: list[Tensor],
    results: list[Tensor],
) -> None:
    """A shard of rows. In the results, each `run` of them is followed by the next rank's."""
    while len(shard):
        outer, offset = divmod(start, run)
        part, shard = shard[: run - offset], shard[run - offset :]
        first = (outer * members.size + rank) * run + offset
        outs = [result.flatten(0, -2)[first : first + len(part)] for result in results]
        for b, out in zip(bs, outs, strict=False):
            torch.mm(part, b, out=out)
        for gathered in outs[len(bs) :]:
            gathered.copy_(part)
        start += len(part)


def matmul_scatter(a: Tensor, b: Tensor, members: Members, dim: int, op: str) -> Tensor:
    """Each piece has a share for every rank, so the cuts cross the scattered dimension."""
    communicator, size = communicator_of(members), members.size
    a, b, scatter = plain(a), b.detach(), Call("reduce_scatter", op, dim)
    shape, by_rows = (*a.shape[:-1], b.shape[1]), dim == a.ndim - 1
    nbytes = math.prod(shape) * a.element_size()
    route = _streaming_route(communicator, scatter, a) if worth_scattering_in_pieces(a, b) else None
    length, least = (math.prod(shape[:-1]), MIN_ROWS) if by_rows else (shape[-1], MIN_COLUMNS)
    step = 0
    if route == "shm":
        step = _piece_bytes(communicator) // (nbytes // length)
    elif route == "dist":
        step = max(least, -(-length // DIST_PIECES))
    if route is None or step < max(1, min(least, length)):
        return communicator.run(scatter, (a @ b).contiguous())

    result = a.new_empty(result_shape(scatter, shape, size))
    matrix, pieces = a.flatten(0, -2), []
    for start in range(0, length, step):
        span = slice(start, start + step)
        if by_rows:
            factors, out = (matrix[span], b), result.view(length, 1, -1)[span]
        else:
            factors = matrix, b[:, span]
            out = result.view(math.prod(shape[:dim]), -1, length)[..., span]
        pieces.append(Piece(functools.partial(_fill, *factors), out))
    call = Call("matmul_reduce_scatter", op, dim)
    communicator.perform(
        route, call, result, shape, lambda stream: stream.reduce_pieces(pieces, op)
    )
    return result


def _fill(a: Tensor, b: Tensor, buffer: Tensor) -> None:
    torch.mm(a, b, out=buffer.view(len(a), b.shape[1]))


def _streaming_route(communicator: Communicator, call: Call, a: Tensor) -> str | None:
    """Across hosts the whole collective is better: in stages, its data crosses the network once."""
    route = communicator.explain(call, a.shape, a.dtype, a.device).route
    return route if route in ("shm", "dist") and a.is_floating_point() else None


def _piece_bytes(communicator: Communicator) -> int:
    shm = communicator.agreement.shm
    return shm.piece_bytes if shm else 0
