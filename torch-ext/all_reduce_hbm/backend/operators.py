"""torch.distributed's collectives, in terms of a communicator's calls.

Each public function that takes a request checks the call's tensors, and returns the action that
does the work, or None for a form that only gloo has. The actions write into the caller's tensors as
gloo does: outside autograd, and without bumping their version counters.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from ..core.communicator import counts
from ..core.replay import remember, replay
from ..core.tensors import overlap, plain, writable
from ..routes.base import UNEVEN, Call, Route, Run
from ..routes.waits import Wait
from .served import RECEIVING, Served, catch_up

Action = Callable[[], object] | None
Tensors = list[Tensor]
# The backend's number, the collective, its op and its root. The replay takes only plain tuples.
Request = tuple[int, str, str, int]

TOKEN = torch.zeros((), dtype=torch.uint8, device="cpu")  # What a barrier is a call on.
_EXCHANGE = Call(UNEVEN, shaped=False)
_ROOTED_TAG = -1  # Users' tags are never negative.


def call_of(request: Request) -> Call:
    _, collective, op, root = request
    return Call(collective, op, root=root, shaped=False)


def again(served: Served, request: Request, x: Tensor, out: Tensor) -> None:
    """Run a call that the replay knew when it was made, and may have forgotten since."""
    if replay(request, x, out) is None:
        if (call := call_of(request)).collective == "all_to_all":
            counts = [x.numel() // served.size] * served.size
            _exchange(served, plain(x).view(-1), [out], counts, counts)
        else:
            _transfer(served, request, call, x, out)
    if RECEIVING:
        catch_up()


def each(
    served: Served, request: Request, outs: Tensor | Tensors, xs: Tensor | Tensors | None = None
) -> Action:
    """The forms that are one of the communicator's calls for each tensor."""
    call, pairs = (
        call_of(request),
        list(zip(flat(outs if xs is None else xs), flat(outs), strict=True)),
    )
    for x, out in pairs:
        if call.collective in ("all_gather", "reduce_scatter"):
            small, large = (x, out) if call.collective == "all_gather" else (out, x)
            _check(call, small, [large], served.size * small.numel())
            _check_blocks(call, small, large, served.size)

    def action() -> None:
        for x, out in pairs:
            _transfer(served, request, call, x, out)

    return action


def only(served: Served, request: Request, xs: Tensors) -> Action:
    """With several tensors, gloo's all_reduce and broadcast also combine them with each other."""
    return each(served, request, xs) if len(xs) == 1 else None


def barrier(served: Served, request: Request) -> Action:
    return each(served, request, TOKEN)


def reduce(served: Served, request: Request, xs: Tensors) -> Action:
    if len(xs) != 1:
        return None
    call = call_of(request)
    return partial(_reduce_to_root, served, call, xs[0], xs[0])


def all_gather(served: Served, request: Request, lists: list[Tensors], xs: Tensors) -> Action:
    if len(lists) != 1 or len(xs) != 1:
        return None
    return all_gather_coalesced(served, request, [[out] for out in lists[0]], xs)


def all_gather_coalesced(
    served: Served, request: Request, ranks: list[Tensors], xs: Tensors
) -> Action:
    call, pairs = call_of(request), list(zip(xs, zip(*ranks, strict=True), strict=True))
    for x, outs in pairs:
        _check(call, x, outs, x.numel(), served.size)
        _check_shapes(call, x, outs)

    def action() -> None:
        for x, outs in pairs:
            _assign(outs, _run(served, call, plain(x).view(-1)))

    return action


def reduce_scatter(served: Served, request: Request, outs: Tensors, lists: list[Tensors]) -> Action:
    if len(outs) != 1 or len(lists) != 1:
        return None
    call, (out,), (xs,) = call_of(request), outs, lists
    _check(call, out, xs, None, served.size)
    _check(call, out, [xs[served.rank]], out.numel())
    _check_shapes(call, out, [xs[served.rank]])
    if all(x.numel() == out.numel() for x in xs):
        return lambda: _transfer(served, request, call, _joined(xs), out)

    def action() -> None:
        for root, x in enumerate(xs):
            _reduce_to_root(served, call._replace(collective="all_reduce", root=root), x, out)

    return action


def all_to_all_single(
    served: Served,
    request: Request,
    out: Tensor,
    x: Tensor,
    out_splits: list[int],
    splits: list[int],
) -> Action:
    _check(call_of(request), x, [out], None)
    sends = _counts(served.size, x.shape, splits)
    receives = _counts(served.size, out.shape, out_splits)

    def action() -> None:
        _exchange(served, plain(x).view(-1), [out], sends, receives)
        rows = x.shape[:1] + out.shape[:1]
        even = len({*sends, *receives}) == 1 and not any(n % served.size for n in rows)
        if even and not overlap(x, out):
            remember(request, served.communicator, _EXCHANGE, x, out)

    return action


def are_even(splits: list[int], size: int, x: Tensor, out: Tensor) -> bool:
    """Whether these split sizes give every rank as many rows of both tensors."""
    if not splits:
        return True
    return splits == splits[:1] * size and x.shape[:1] == out.shape[:1] == (splits[0] * size,)


def all_to_all(served: Served, request: Request, outs: Tensors, xs: Tensors) -> Action:
    for tensors in (xs, outs):
        _check(call_of(request), xs[0], tensors, None, served.size)
    counts = [x.numel() for x in xs], [out.numel() for out in outs]
    return lambda: _exchange(served, _joined(xs), outs, *counts)


def gather(served: Served, request: Request, lists: list[Tensors], xs: Tensors) -> Action:
    return rooted(served, request, xs, lists)


def rooted(served: Served, request: Request, own: Tensors, lists: list[Tensors]) -> Action:
    """Messages between the root and each rank: as on gloo, the others wait only for the root."""
    call, courier, route = call_of(request), served.courier, served.shm
    is_root = served.rank == call.root
    if not (courier and route) or len(own) != 1 or (len(lists) != 1 if is_root else any(lists)):
        return None
    sends = is_root == (call.collective == "scatter")
    parts = dict(enumerate(lists[0])) if is_root else {call.root: own[0]}
    if is_root:
        _check(call, own[0], lists[0], own[0].numel(), served.size)
        _check_shapes(call, own[0], lists[0])

    def action(*_: object) -> None:
        start = courier.core.send if sends else courier.core.receive
        moves = []
        for peer, x in parts.items():
            if peer != served.rank:
                dense = plain(x) if sends else x if writable(x) else x.new_empty(x.shape)
                transfer = start(dense, dense.data_ptr(), x.nbytes, peer, _ROOTED_TAG)
                moves.append((transfer, peer, x, dense))
        if is_root:
            target, source = (own[0], parts[call.root])[:: 1 if sends else -1]
            _assign([target], plain(source))
        for transfer, peer, x, dense in moves:
            if transfer:
                seconds = route.timeout
                courier.wait(transfer, call.collective, x.nbytes, peer, seconds, x.nbytes)
            if not sends and dense is not x:
                _assign([x], dense)

    return partial(_as_call, served, route, call, own[0], action)


def by_gloo(
    served: Served,
    call: Call,
    on_gloo: Callable[..., dist.Work],
    tensors: Sequence,
    outputs: Tensors,
) -> None:
    """Run on_gloo(*tensors) to its end. gloo ignores strides, so it gets contiguous tensors."""
    has_root = call.collective in ("gather", "scatter")
    peer = call.root if has_root and served.rank != call.root else -1

    def action(*_: object) -> None:
        packed = _mapped(
            lambda x: x if x.layout != torch.strided or writable(x) else plain(x), list(tensors)
        )
        with Wait(served.waiter(call.collective, peer)):
            on_gloo(*packed).wait()
        for out, result in zip(outputs, flat(packed[0]), strict=True):
            if result is not out:
                _assign([out], result)

    if has_root:  # Comparing the calls would make every rank wait for all the others.
        counts["dist"] += 1
        return action()
    _as_call(served, served.communicator.fallback("cpu"), call, outputs[0], action)


def _as_call(served: Served, route: Route, call: Call, x: Tensor, action: Run) -> None:
    served.communicator.as_call(action, route, call, x.shape, x.dtype, "cpu")(x)


def _run(served: Served, call: Call, x: Tensor, out: Tensor | None = None) -> Tensor:
    return served.communicator.bind(call, x.shape, x.dtype, "cpu")(x, out)


def _transfer(served: Served, request: Request, call: Call, x: Tensor, out: Tensor) -> None:
    if not writable(out):
        _assign([out], _run(served, call, plain(x).view(-1)))
    elif replay(request, x, out) is None:
        with torch.inference_mode(out.is_inference()):
            _run(served, call, plain(x).view(-1), out.data.view(-1))
        remember(request, served.communicator, call, x, out)


def _reduce_to_root(served: Served, call: Call, x: Tensor, out: Tensor) -> None:
    """An all_reduce whose result only the root keeps."""
    _assign([out] if served.rank == call.root else [], _run(served, call, plain(x).view(-1)))


def _exchange(
    served: Served, x: Tensor, outs: Tensors, sends: list[int], receives: list[int]
) -> None:
    direct = len(outs) == 1 and writable(outs[0]) and not overlap(x, outs[0])
    result = outs[0].data.view(-1) if direct else x.new_empty(sum(receives))
    with torch.inference_mode(result.is_inference()):
        served.communicator.bind(_EXCHANGE, (), x.dtype, "cpu")(x, result, sends, receives)
    _assign([] if direct else outs, result)


def _counts(size: int, shape: Sequence[int], splits: Sequence[int]) -> list[int]:
    """Elements for each rank, from rows for each rank."""
    rows = shape[0] if shape else 1
    splits = list(splits) or [rows // size] * size
    if len(splits) != size or sum(splits) != rows or min(splits) < 0:
        raise ValueError(f"all_to_all: {splits} does not split {rows} rows over {size} ranks")
    return [split * math.prod(shape[1:]) for split in splits]


def _check(
    call: Call, like: Tensor, xs: Sequence[Tensor], numel: int | None, count: int = 1
) -> None:
    if len(xs) != count:
        raise ValueError(f"{call.collective}: the list has {len(xs)} tensors for {count} ranks")
    for x in xs:
        if x.dtype != like.dtype or numel not in (None, x.numel()):
            wanted = like.dtype if numel is None else f"{numel} x {like.dtype}"
            raise ValueError(
                f"{call.collective}: expected a tensor of {wanted}, not {x.numel()} x {x.dtype}"
            )


def _check_shapes(call: Call, like: Tensor, xs: Sequence[Tensor]) -> None:
    for x in xs:
        if x.shape != like.shape and not _alike(x.shape, like.shape):
            raise ValueError(
                f"{call.collective}: expected a tensor of shape {list(like.shape)}, not "
                f"{list(x.shape)}"
            )


def _check_blocks(call: Call, small: Tensor, large: Tensor, size: int) -> None:
    """`large` must be one `small` for each rank, stacked or joined along the first dimension."""
    rows, *rest = small.shape or (1,)
    if not (_alike(large.shape, (size * rows, *rest)) or _alike(large.shape, (size, rows, *rest))):
        raise ValueError(
            f"{call.collective}: expected a tensor of shape {[size * rows, *rest]}, not "
            f"{list(large.shape)}"
        )


def _alike(first: Sequence[int], second: Sequence[int]) -> bool:
    """For as many elements. Dimensions of size 1 do not count, and a flat tensor suits any."""
    first, second = ([n for n in shape if n != 1] for shape in (first, second))
    return first == second or min(len(first), len(second)) <= 1 or 0 in first


def _mapped(function: Callable[[Tensor], Tensor], tensors: Sequence) -> list:
    """`tensors` holds tensors, and lists of them to any depth."""
    return [_mapped(function, x) if isinstance(x, list) else function(x) for x in tensors]


def flat(tensors: Tensor | list) -> Tensors:
    return [x for item in tensors for x in flat(item)] if isinstance(tensors, list) else [tensors]


def _joined(xs: Tensors) -> Tensor:
    return torch.cat([plain(x).view(-1) for x in xs])


def _assign(outs: Sequence[Tensor], values: Tensor) -> None:
    blocks = values.view(-1).split_with_sizes([out.numel() for out in outs]) if outs else ()
    with torch.inference_mode():  # It may write to any tensor, from any thread.
        for out, block in zip(outs, blocks, strict=True):
            out.data.copy_(block.view_as(out))
