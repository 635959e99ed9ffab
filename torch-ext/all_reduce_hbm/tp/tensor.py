"""A sharded weight: a DTensor of the whole shape, on which every operation has its whole meaning.

DTensor's own operators cannot promise that. They leave a sum's `.item()` partial, draw the same
numbers in every shard on the CPU, write through an index to a gathered copy, refuse plain operands,
and need a process group. So this class runs them itself, by three rules:

- An elementwise operation runs on the shards, and its result is sharded alike.
- Any other runs on the gathered tensor. Its result is plain, and what it changed is written back.
- A view is a `View` of the gathered tensor, which follows the weight and writes through to it.

A plain tensor counts as whole and as equal on all ranks. test_weights.py holds DTensor's own
behaviour beside ours, to show when a rule can go.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from .._torch import sharding
from .._torch.calls import are_transforms_active
from .._torch.compiler import no_entry_point
from .._torch.sharding import local_of, spec_of, tree_leaves, tree_map_only
from . import files, operators
from .exchange import from_first, gathered
from .layout import Layout
from .mesh import cuts_of, ranks_along

aten = torch.ops.aten
_DATA: Any = Tensor.data
_GRAD: Any = Tensor.grad


class _Whole:
    """Operators go by the rules. What leaves torch's dispatcher must gather by itself."""

    @classmethod
    @no_entry_point
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _rule(func)(func, args, kwargs or {})

    def tolist(self: Any) -> Any:
        return whole(self).tolist()

    def numpy(self: Any, *, force: bool = False) -> Any:
        array = whole(self).clone().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False  # A write could not reach the weight.
        return array

    def storage(self) -> Any:
        raise RuntimeError(
            "this tensor is sharded, so no one rank holds its memory. To save it, call "
            "ar.full_state_dict(model) or x.full_tensor() on every rank and write the result, or "
            "use save_pretrained or torch.distributed.checkpoint"
        )

    def __dlpack__(self, **_: object) -> Any:
        return self.storage()


@sharding.dispatching_itself
class ShardedTensor(_Whole, DTensor):  # type: ignore[misc]
    layout_in_use: Layout  # On a module's parameter, whose placement may say less.
    shared_local: Tensor | None = None  # See `sharing_locals`.

    @classmethod
    def of(cls, x: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> "ShardedTensor":
        """A copy of this rank's part of `x`."""
        empty = sharding.new_dtensor(cls, x.detach(), sharding.new_spec(mesh, placements, x))
        return empty.holding(_copied(empty.part_of(x.detach())))

    @functools.cached_property
    def cuts(self) -> list[Layout]:
        return cuts_of(self)

    def holding(self, local: Tensor) -> "ShardedTensor":
        """A tensor that is sharded as this one is."""
        return sharding.new_dtensor(ShardedTensor, local, sharding.spec_for(self, local.dtype))

    def part_of(self, x: Tensor) -> Tensor:
        """This rank's part of an operand that broadcasts to this tensor's shape."""
        if x is self or (isinstance(x, DTensor) and self.is_cut_like(x)):
            return local_of(x)
        x = whole(x)
        for cut in self.cuts if x.ndim else ():
            dim = cut.dim - self.ndim
            if x.ndim >= -dim and x.shape[dim] == cut.length:
                x = cut.take(x, dim)
        return x

    def is_cut_like(self, x: DTensor) -> bool:
        ours, theirs = spec_of(self), spec_of(x)
        if ours is theirs:
            return True
        if not isinstance(x, ShardedTensor):
            return files.is_own(x, self)
        same = ours.placements == theirs.placements and ours.mesh == theirs.mesh
        return same and self.shape == x.shape

    # DTensor's own methods, by our collectives and on any device.

    def to_local(self, *, grad_placements: Any = None) -> Tensor:
        if grad_placements is not None:
            return super().to_local(grad_placements=grad_placements)
        if not (self.requires_grad and torch.is_grad_enabled()):
            return local_of(self)
        if are_transforms_active():
            return _LocalUnderTransforms.apply(self, spec_of(self))
        return _Local.apply(self, spec_of(self)) if self.shared_local is None else self.shared_local

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        if grad_placements is not None:
            return super().full_tensor(grad_placements=grad_placements)
        return _gather(self, self.to_local())

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **options: Any) -> Any:
        replicates = placements and all(each.is_replicate() for each in placements)
        if replicates and device_mesh in (None, self.device_mesh):
            return DTensor.from_local(self.full_tensor(), self.device_mesh, placements)
        return super().redistribute(device_mesh, placements, **options)

    @staticmethod
    def __tensor_unflatten__(*parts: Any) -> Any:
        return adopt(DTensor.__tensor_unflatten__(*parts))

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        """DTensor's would change the dtype that it reports, and keep the old numbers."""
        if value.shape != self.shape:
            raise ValueError(
                f"a sharded tensor of shape {list(self.shape)} cannot take data of shape "
                f"{list(value.shape)}; give it the whole tensor, or resize before sharding"
            )
        part = self.part_of(value.detach())
        new = self.holding(part if isinstance(value, ShardedTensor) else _copied(part))
        _DATA.__set__(self, new)
        sharding.take_over(self, new)

    @property
    def grad(self) -> Any:
        return _GRAD.__get__(self)

    @grad.setter
    def grad(self, value: Any) -> None:
        ours = type(value) is DTensor and spec_of(value) == spec_of(self)  # FSDP2 sets these.
        _GRAD.__set__(self, adopt(value) if ours else value)

    @grad.deleter
    def grad(self) -> None:
        _GRAD.__delete__(self)

    def share_memory_(self) -> Tensor:
        local_of(self).share_memory_()
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self.holding(local_of(self).clone()).requires_grad_(self.requires_grad)
        vars(twin).update(vars(self))
        return memo.setdefault(id(self), twin)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return files.stored(self).__reduce_ex__(protocol)

    # What torch.distributed.checkpoint asks. DTensor's answers take a packed shard for one box.

    def __create_chunk_list__(self) -> list[Any]:
        return files.chunks(self)

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        return files.write_items(self, key)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return files.boxes(self)[index.offset]


class _Local(Function):
    @staticmethod
    def forward(ctx: Any, x: ShardedTensor, spec: Any) -> Tensor:
        ctx.spec = spec
        return local_of(x).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if grad.requires_grad and torch.is_grad_enabled():
            return _Sharded.apply(grad, ctx.spec), None
        return sharding.new_dtensor(ShardedTensor, grad.detach().contiguous(), ctx.spec), None


class _LocalUnderTransforms(_Local):
    """torch.func needs this form, which is slower to call."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: ShardedTensor, spec: Any) -> Tensor:  # type: ignore[override]
        return local_of(x).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.spec = inputs[1]


class _Sharded(Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, spec: Any) -> Tensor:
        ctx.like = sharding.new_dtensor(ShardedTensor, local.detach().contiguous(), spec)
        return ctx.like.detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return ctx.like.part_of(grad), None


class _Gathered:
    """The whole of a sharded tensor, which its views share."""

    def __init__(self, source: ShardedTensor) -> None:
        self.source, self.local = source, local_of(source)
        self.tensor, self.version = whole(source), sharding.version_of(self.local)

    def refresh(self) -> None:
        version = sharding.version_of(self.local)
        if self.source.cuts and (version is None or version != self.version):
            self.tensor.copy_(_gather(self.source, self.local))
            self.version = version

    def write_back(self) -> None:
        if self.source.cuts:
            self.local.copy_(self.source.part_of(self.tensor))
        _note_change(self.local)
        self.version = sharding.version_of(self.local)


class View(_Whole, Tensor):  # type: ignore[misc]
    """A view of a sharded tensor, such as `weight[3]` or `weight.T`."""

    tensor: Tensor
    gathered: _Gathered

    def __new__(cls, tensor: Tensor, gathered: _Gathered) -> "View":
        view = sharding.wrapper_of(cls, tensor)
        view.tensor, view.gathered = tensor, gathered
        return view

    __torch_function__ = DTensor.__torch_function__

    def full_tensor(self) -> Tensor:
        return self.clone()

    def data_ptr(self) -> int:
        """With the next, for whatever copies memory: a wrapper's own holds nothing."""
        return whole(self).data_ptr()

    def untyped_storage(self) -> Any:
        return whole(self).untyped_storage()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"View({self.tensor!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self.detach().clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


def adopt(x: Any) -> Any:
    """Make a DTensor that a library rebuilt from one of ours into ours again, in place."""
    x.__class__ = ShardedTensor
    return x


@contextlib.contextmanager
def sharing_locals(parameters: Iterable[Tensor]) -> Iterator[None]:
    """For those that occur twice. Autograd adds gradients in place only if they are plain."""
    counts = collections.Counter(x for x in parameters if type(x) is ShardedTensor)
    tied = [x for x, count in counts.items() if count > 1 and x.requires_grad]
    for x in tied:
        x.shared_local = x.to_local()
    try:
        yield
    finally:
        for x in tied:
            x.shared_local = None


def whole(x: Tensor) -> Tensor:
    """`x` as a plain tensor, outside autograd if it was none. It may share `x`'s memory."""
    if isinstance(x, ShardedTensor):
        return _gather(x, local_of(x))
    if isinstance(x, View):
        x.gathered.refresh()
        return x.tensor
    if isinstance(x, DTensor):
        files.check_own(x)
        return DTensor.full_tensor(x).detach()
    return x


def _gather(x: ShardedTensor, local: Tensor) -> Tensor:
    for cut in reversed(x.cuts):
        local = cut.whole(local)
    return local


def _copied(view: Tensor) -> Tensor:
    """So that the whole can be freed."""
    return view.clone(memory_format=torch.contiguous_format)


def _note_change(local: Tensor) -> None:
    """Below autograd no version counter moves, yet views and saved tensors go by this one."""
    if not local.is_inference():
        torch.autograd.graph.increment_version(local)


@functools.cache
def _rule(func: Any) -> Any:
    if func in (aten.detach.default, aten.alias.default):
        return _alias
    if func in (aten.linalg_vector_norm.default, aten._foreach_norm.Scalar):
        return _norm
    if func in (aten.new_empty.default, aten.new_empty_strided.default):
        return _new_like
    kinds = {
        operators.COMPOSITE: lambda func, args, kwargs: func.decompose(*args, **kwargs),
        operators.RESHAPING: _refuse,
        operators.VIEW: _view,
        operators.ELEMENTWISE: _elementwise,
        operators.FOR_EACH: _for_each,
        operators.BLIND: _blind,
    }
    return kinds.get(operators.kind_of(func), _on_whole)


def _refuse(func: Any, args: Any, kwargs: Any) -> Any:
    if not isinstance(args[0], _Whole):
        return _on_whole(func, args, kwargs)
    raise RuntimeError(
        f"{func} would change the shape or memory of a sharded tensor in place; use the form "
        "that returns a new tensor, or do it before sharding"
    )


def _alias(func: Any, args: Any, kwargs: Any) -> Any:
    (x,) = args
    with torch.inference_mode(x.is_inference()):
        return (
            x.holding(local_of(x)) if isinstance(x, ShardedTensor) else View(x.tensor, x.gathered)
        )


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    x = args[0]
    if isinstance(x, ShardedTensor) and operators.changes_nothing(func, x, args[1:]):
        return _alias(func, (x,), {})
    sharding.break_graph_at(func, _inner(x))  # A compiled graph could not write through the view.
    with torch.inference_mode(x.is_inference()), torch.no_grad():
        source = x.gathered if isinstance(x, View) else _Gathered(x)
        found = func(x.tensor if isinstance(x, View) else source.tensor, *args[1:], **kwargs)
        return tree_map_only(Tensor, lambda view: View(view, source), found)


def _blind(func: Any, args: Any, kwargs: Any) -> Any:
    """It looks at no values, so a stand-in of the right shape will do."""
    blank = tree_map_only(_Whole, lambda x: _inner(x).new_empty(()).expand(x.shape), args)
    return func(*blank, **kwargs)


def _inner(x: Any) -> Tensor:
    return x.tensor if isinstance(x, View) else local_of(x)


def _new_like(func: Any, args: Any, kwargs: Any) -> Any:
    """Autograd makes room for a gradient by its strides, and `async_save` for a copy by device."""
    x, shape, *strides = args
    is_copy = tuple(strides[0]) == x.stride() if strides else "device" in kwargs
    if isinstance(x, ShardedTensor) and x.shape == tuple(shape) and is_copy:
        return x.holding(torch.empty_like(local_of(x), **kwargs))
    return _blind(func, args, kwargs)


def _elementwise(func: Any, args: Any, kwargs: Any) -> Any:
    changed = operators.changed(func, args, kwargs)
    operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    leader = _leader(changed, operands)
    if leader is None or len(changed) > 1:
        return _on_whole(func, args, kwargs)
    part = leader.part_of
    result = func(
        *[part(x) if isinstance(x, Tensor) else x for x in args],
        **{name: part(x) if isinstance(x, Tensor) else x for name, x in kwargs.items()},
    )
    if changed:
        _note_change(local_of(leader))
        return leader
    if isinstance(result, Tensor):
        return leader.holding(result.contiguous())
    return tuple(leader.holding(y.contiguous()) for y in result)


def _leader(changed: list[Tensor], operands: list[Tensor]) -> ShardedTensor | None:
    """The operand whose shape and shards the result has, if there is one."""
    for x in changed[:1] or operands:
        if isinstance(x, ShardedTensor):
            shape = x.shape
            if all(y.shape == shape or operators.broadcasts(y.shape, shape) for y in operands):
                return x
    return None


def _for_each(func: Any, args: Any, kwargs: Any) -> Any:
    """Elementwise on lists of tensors, as in optimisers. Each place has a leader of its own."""
    lists = [x for x in args if isinstance(x, (list, tuple)) and x and isinstance(x[0], Tensor)]
    changed = [
        x for x in operators.changed(func, args, kwargs, flat=False) if any(x is y for y in lists)
    ]
    if any(len(each) != len(lists[0]) for each in lists):
        return _on_whole(func, args, kwargs)
    leaders = [
        _leader([each[index] for each in changed], list(row))
        for index, row in enumerate(zip(*lists, strict=True))
    ]
    for each in changed:  # A whole tensor must change in full, which its leader's part would not.
        for x, leader in zip(each, leaders, strict=True):
            follows = isinstance(x, ShardedTensor) and leader is not None and leader.is_cut_like(x)
            if not follows and (isinstance(x, _Whole) or (leader is not None and x.ndim)):
                return _on_whole(func, args, kwargs)

    def parts(value: Any) -> Any:
        if not any(value is each for each in lists):
            return whole(value) if isinstance(value, Tensor) else value
        pairs = zip(value, leaders, strict=True)
        return [whole(x) if lead is None else lead.part_of(x).contiguous() for x, lead in pairs]

    result = func(*map(parts, args), **{name: parts(x) for name, x in kwargs.items()})
    for x in (x for each in changed for x in each if isinstance(x, ShardedTensor)):
        _note_change(local_of(x))
    if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
        groups = {cut.members: cut.ranks for x in leaders if x is not None for cut in x.cuts}
        for ranks in groups.values():  # If a GradScaler skips a step, it must on every rank.
            args[1].copy_(gathered(args[1], ranks).amax(0))
    if result is None:
        return None
    return [y if x is None else x.holding(y) for x, y in zip(leaders, result, strict=True)]


def _norm(func: Any, args: Any, kwargs: Any) -> Any:
    """Clipping takes the norm of every gradient at every step, so only numbers are sent."""
    x, order = args[0], args[1] if len(args) > 1 else 2
    if not isinstance(x, Tensor):
        dtype = args[2] if len(args) > 2 else kwargs.get("dtype")
        return [torch.linalg.vector_norm(each, order, dtype=dtype) for each in x]
    usual = len(args) < 3 and order in (1, 2, math.inf) and x.is_floating_point() and x.numel()
    if not (usual and isinstance(x, ShardedTensor)):
        return _on_whole(func, args, kwargs)
    local, dtype = local_of(x), kwargs.get("dtype") or x.dtype
    wide = torch.promote_types(dtype, torch.float32) if x.cuts else dtype
    norm = func(local if local.numel() else local.new_zeros(1), order, dtype=wide)
    for cut in x.cuts:
        norm = func(gathered(norm, cut.ranks, norm.device), order)
    return norm.to(dtype)


def _on_whole(func: Any, args: Any, kwargs: Any) -> Any:
    operands = {id(x): x for x in tree_leaves((args, kwargs)) if isinstance(x, (DTensor, View))}
    changed = [x for x in operators.changed(func, args, kwargs) if id(x) in operands]
    if foreign := [x for x in changed if not isinstance(x, _Whole)]:
        return _by_dtensor(func, args, kwargs, foreign[0])
    if func is torch.ops.c10d.broadcast_.default:
        _check_broadcast(changed, dist.ProcessGroup.unbox(args[1]))
    wholes = {key: whole(x) for key, x in operands.items()}
    plain = tree_map_only(Tensor, lambda x: wholes.get(id(x), x), (args, kwargs))
    result = func(*plain[0], **plain[1])
    if func.namespace == "c10d":  # What is written back must have arrived.
        for work in (x for x in tree_leaves(result) if isinstance(x, torch.ScriptObject)):
            dist.Work.unbox(work).wait()
    if operators.draws(func):  # The ranks may be seeded differently.
        _take_first_ranks(result, next(x for x in operands.values() if isinstance(x, _Whole)))
    for x in changed:
        _write_back(x, wholes[id(x)])
    originals = {id(wholes[id(x)]): x for x in changed}
    return tree_map_only(Tensor, lambda y: originals.get(id(y), y), result)


def _check_broadcast(tensors: list[Any], group: dist.ProcessGroup) -> None:
    """It would spread what one rank wrote alone, but that rank has kept only its own part."""
    peers = set(dist.get_process_group_ranks(group))
    for x in tensors:
        if any(len(peers.intersection(cut.members)) > 1 for cut in _source(x).cuts):
            raise RuntimeError(
                "no rank holds all of a sharded tensor, so none can broadcast it to the others of "
                "its group. Have every rank load or change the weight, or broadcast before sharding"
            )


def _source(x: Any) -> ShardedTensor:
    return x.gathered.source if isinstance(x, View) else x


def _take_first_ranks(result: Any, operand: Any) -> None:
    mesh = _source(operand).device_mesh
    for value in (x for x in tree_leaves(result) if isinstance(x, Tensor) and not x.is_meta):
        for dim in range(mesh.ndim):
            value.copy_(from_first(value, ranks_along(mesh, dim)))


def _write_back(x: Any, value: Tensor) -> None:
    if value.shape != x.shape:
        raise RuntimeError(f"a sharded tensor of shape {list(x.shape)} cannot be resized")
    if isinstance(x, View):
        x.gathered.write_back()
    else:
        local_of(x).copy_(x.part_of(value))
        _note_change(local_of(x))


def _by_dtensor(func: Any, args: Any, kwargs: Any, target: Any) -> Any:
    """One of torch's own DTensors is to change, so ours join it as replicated ones."""
    files.check_own(target)
    args, kwargs = tree_map_only(
        _Whole, lambda x: DTensor.from_local(whole(x), target.device_mesh), (args, kwargs)
    )
    return func(*args, **kwargs)
