"""Runs torch's operators on sharded tensors, so that each has its whole meaning.

DTensor's own operators cannot promise that. They leave a sum's `.item()` partial, draw the same
numbers in every shard on the CPU, write through an index to a gathered copy, refuse plain operands,
and need a process group. So we run them ourselves, by three rules:

- An elementwise operation runs on the shards, and its result is sharded alike.
- Any other runs on the gathered tensor. Its result is plain, and what it changed is written back.
- A view only remembers what it selects. An operation on it follows the second rule.

A plain tensor counts as whole, and where it goes into shards, the first rank's counts.
test_weights.py holds DTensor's own behaviour beside ours, to show when a rule can go.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._torch import sharding
from .._torch.sharding import Arguments, Operator, Options, local_of, tree_leaves, tree_map_only
from . import files, operators
from .exchange import from_first, gathered
from .mesh import ranks_along
from .operators import Kind
from .shards import Selection, Shards, Window, source_of, whole

aten = torch.ops.aten
_OURS = (Shards, Window)
Rule = Callable[[Operator, Arguments, Options], object]


@functools.cache
def rule_for(func: Operator) -> Rule:
    if func in (aten.detach.default, aten.alias.default):
        return _alias
    if func in (aten.linalg_vector_norm.default, aten._foreach_norm.Scalar):
        return _norm
    if func in (aten.new_empty.default, aten.new_empty_strided.default):
        return _new_like
    rules: dict[Kind, Rule] = {
        Kind.COMPOSITE: lambda func, args, kwargs: func.decompose(*args, **kwargs),
        Kind.RESHAPING: _refuse,
        Kind.VIEW: _view,
        Kind.ELEMENTWISE: _elementwise,
        Kind.FOR_EACH: _for_each,
        Kind.BLIND: _blind,
        Kind.OTHER: _on_whole,
    }
    return rules[operators.kind_of(func)]


def _refuse(func: Operator, args: Arguments, kwargs: Options) -> object:
    if not isinstance(args[0], _OURS):
        return _on_whole(func, args, kwargs)
    raise RuntimeError(
        f"{func} would change the shape or memory of a sharded tensor in place; use the form "
        "that returns a new tensor, or do it before sharding"
    )


def _alias(func: Operator, args: Arguments, kwargs: Options) -> object:
    x = args[0]
    with torch.inference_mode(x.is_inference()):
        if isinstance(x, Shards):
            return x.holding(local_of(x))
        return x.source.viewed(x.selection(_blank(x.source)), x.selection)


def _view(func: Operator, args: Arguments, kwargs: Options) -> object:
    x, *rest = args
    if isinstance(x, Shards) and operators.changes_nothing(func, x, rest):
        return _alias(func, args, kwargs)
    # A compiled graph could not write through the view.
    sharding.break_graph_at(func, local_of(source_of(x)))
    with torch.inference_mode(x.is_inference()), torch.no_grad():
        source = x.source if isinstance(x, Window) else x.holding(local_of(x))
        before = x.selection if isinstance(x, Window) else Tensor.contiguous

        def select(full: Tensor) -> Any:
            return func(before(full), *rest, **kwargs)

        if isinstance(blanks := select(_blank(source)), Tensor):
            return source.viewed(blanks, select)

        def select_one(index: int) -> Selection:
            return lambda full: select(full)[index]

        return [source.viewed(y, select_one(index)) for index, y in enumerate(blanks)]


def _blank(x: Shards) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def _blind(func: Operator, args: Arguments, kwargs: Options) -> object:
    """The operator looks at no values, so a stand-in of the right shape will do."""

    def stand_in(x: Shards | Window) -> Tensor:
        return local_of(source_of(x)).new_empty((), dtype=x.dtype).expand(x.shape)

    return func(*tree_map_only(_OURS, stand_in, args), **kwargs)


def _new_like(func: Operator, args: Arguments, kwargs: Options) -> object:
    """Autograd makes room for a gradient by its strides, and `async_save` for a copy by device."""
    x, shape, *strides = args
    is_copy = tuple(strides[0]) == x.stride() if strides else "device" in kwargs
    if isinstance(x, Shards) and x.shape == tuple(shape) and is_copy:
        return x.holding(torch.empty_like(local_of(x), **kwargs))
    return _blind(func, args, kwargs)


def _elementwise(func: Operator, args: Arguments, kwargs: Options) -> object:
    changed = operators.changed(func, args, kwargs)
    operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    leader = _leader(changed, operands)
    if leader is None or len(changed) > 1:
        return _on_whole(func, args, kwargs)
    result = func(
        *[_part(leader, x) if isinstance(x, Tensor) else x for x in args],
        **{name: _part(leader, x) if isinstance(x, Tensor) else x for name, x in kwargs.items()},
    )
    if changed:
        leader.note_change()
        return leader
    if isinstance(result, Tensor):
        return leader.holding(result.contiguous())
    return tuple(leader.holding(y.contiguous()) for y in result)


def _part(leader: Shards, x: Tensor) -> Tensor:
    return leader.part_of(x if isinstance(x, DTensor) else leader.agreed(x))


def _leader(changed: Sequence[Tensor], operands: Sequence[Tensor]) -> Shards | None:
    """The operand whose shape and shards the result has, if there is one."""
    for x in changed[:1] or operands:
        if isinstance(x, Shards):
            shape = x.shape
            if all(y.shape == shape or operators.broadcasts(y.shape, shape) for y in operands):
                return x
    return None


def _for_each(func: Operator, args: Arguments, kwargs: Options) -> object:
    """Elementwise on lists of tensors, as in optimisers. Each index has a leader of its own."""
    lists = [x for x in args if isinstance(x, (list, tuple)) and x and isinstance(x[0], Tensor)]
    written = operators.written(func, args, kwargs)
    changed = [each for each in lists if any(each is x for x in written)]
    if any(len(each) != len(lists[0]) for each in lists):
        return _on_whole(func, args, kwargs)
    leaders = [
        _leader([each[index] for each in changed], row)
        for index, row in enumerate(zip(*lists, strict=True))
    ]
    for each in changed:  # A whole tensor must change in full, which its leader's part would not.
        for x, leader in zip(each, leaders, strict=True):
            follows = isinstance(x, Shards) and leader is not None and leader.is_cut_like(x)
            if not follows and (isinstance(x, _OURS) or (leader is not None and x.ndim)):
                return _on_whole(func, args, kwargs)

    def parts(value: Any) -> object:
        if not any(value is each for each in lists):
            return whole(value) if isinstance(value, Tensor) else value
        pairs = zip(value, leaders, strict=True)
        return [whole(x) if lead is None else _part(lead, x).contiguous() for x, lead in pairs]

    result = func(*map(parts, args), **{name: parts(x) for name, x in kwargs.items()})
    for x in (x for each in changed for x in each if isinstance(x, Shards)):
        x.note_change()
    if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
        groups = {cut.members: cut.ranks for x in leaders if x is not None for cut in x.cuts}
        for ranks in groups.values():  # If a GradScaler skips a step, it must on every rank.
            args[1].copy_(gathered(args[1], ranks).amax(0))
    if result is None:
        return None
    return [y if x is None else x.holding(y) for x, y in zip(leaders, result, strict=True)]


def _norm(func: Operator, args: Arguments, kwargs: Options) -> object:
    """Clipping takes the norm of every gradient at every step, so only numbers are sent."""
    x, order = args[0], args[1] if len(args) > 1 else 2
    if not isinstance(x, Tensor):
        dtype = args[2] if len(args) > 2 else kwargs.get("dtype")
        return [torch.linalg.vector_norm(each, order, dtype=dtype) for each in x]
    usual = len(args) < 3 and order in (1, 2, math.inf) and x.is_floating_point() and x.numel()
    if not (usual and isinstance(x, Shards)):
        return _on_whole(func, args, kwargs)
    local, dtype = local_of(x), kwargs.get("dtype") or x.dtype
    wide = torch.promote_types(dtype, torch.float32) if x.cuts else dtype
    norm = func(local if local.numel() else local.new_zeros(1), order, dtype=wide)
    for cut in x.cuts:
        x.announce(cut, f"a {order:g}-norm")
        norm = func(gathered(norm, cut.ranks, norm.device), order)
    return norm.to(dtype)


def _on_whole(func: Operator, args: Arguments, kwargs: Options) -> object:
    changed = [x for x in operators.changed(func, args, kwargs) if isinstance(x, (DTensor, Window))]
    if foreign := [x for x in changed if not isinstance(x, _OURS)]:
        return _by_dtensor(func, args, kwargs, foreign[0])
    targets = [source_of(x) for x in changed if isinstance(x, _OURS)]
    if func is torch.ops.c10d.broadcast_.default:
        _check_broadcast(targets, dist.ProcessGroup.unbox(args[1]))
    sources: dict[int, Tensor] = {}  # By the part's id, so that views of one tensor share a gather.
    wholes: dict[int, Tensor] = {}

    def plain(x: Tensor) -> Tensor:
        if not isinstance(x, _OURS):
            return whole(x)
        if (key := id(local_of(source_of(x)))) not in sources:
            sources[key] = whole(source_of(x), func.overloadpacket.__name__).contiguous()
        return wholes.setdefault(
            id(x), x.selection(sources[key]) if isinstance(x, Window) else sources[key]
        )

    result = func(*tree_map_only(Tensor, plain, args), **tree_map_only(Tensor, plain, kwargs))
    if func.namespace == "c10d":  # What is written back must have arrived.
        for work in (x for x in tree_leaves(result) if isinstance(x, torch.ScriptObject)):
            dist.Work.unbox(work).wait()
    if operators.draws(func):  # The ranks may be seeded differently.
        ours = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, _OURS))
        _take_first_ranks(result, source_of(ours))
    if resized := [x for x in changed if wholes[id(x)].shape != x.shape]:
        raise RuntimeError(f"a sharded tensor of shape {list(resized[0].shape)} cannot be resized")
    for key, target in {id(local_of(x)): x for x in targets}.items():
        target.write(sources[key])
    originals = {id(wholes[id(x)]): x for x in changed}
    return tree_map_only(Tensor, lambda y: originals.get(id(y), y), result)


def _check_broadcast(targets: list[Shards], group: dist.ProcessGroup) -> None:
    """It would spread what one rank wrote alone, but that rank has kept only its own part."""
    peers = set(dist.get_process_group_ranks(group))
    if any(len(peers.intersection(cut.members)) > 1 for x in targets for cut in x.cuts):
        raise RuntimeError(
            "no rank holds all of a sharded tensor, so none can broadcast it to the others of "
            "its group. Have every rank load or change the weight, or broadcast before sharding"
        )


def _take_first_ranks(result: object, operand: Shards) -> None:
    mesh = operand.device_mesh
    for value in (x for x in tree_leaves(result) if isinstance(x, Tensor) and not x.is_meta):
        for dim in range(mesh.ndim):
            value.copy_(from_first(value, ranks_along(mesh, dim)))


def _by_dtensor(func: Operator, args: Arguments, kwargs: Options, target: DTensor) -> object:
    """One of torch's own DTensors is to change, so ours join it as replicated ones."""
    files.check_own(target)
    args, kwargs = tree_map_only(
        _OURS, lambda x: DTensor.from_local(whole(x), target.device_mesh), (args, kwargs)
    )
    return func(*args, **kwargs)
