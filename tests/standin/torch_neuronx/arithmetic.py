"""Where the chip's operators give another result than the CPU's. All tensors here are the CPU's."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_WORDS = torch.int32, torch.int64
_NARROW = torch.int8, torch.uint8, torch.int16
_PRODUCTS = aten.mm.default, aten.bmm.default
# Integer operators that saturate, and the dtype in which each computes.
_SATURATING = {
    **dict.fromkeys(("add", "sub", "rsub", "mul", "pow"), torch.float64),
    **dict.fromkeys(("sum", "cumsum", "prod", "cumprod"), torch.float32),
}


def compute(func, args, kwargs):
    name = func.overloadpacket.__name__
    if func in _PRODUCTS and args[0].dtype.itemsize == 2:  # Many CPUs are slow at 16 bits.
        return func(*(x.float() for x in args), **kwargs).to(args[0].dtype)
    if name == "histc":  # transformers gives it integers on any accelerator; the CPU's takes none.
        return func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    computes = name.rstrip("_") in _SATURATING or torch.Tag.pointwise in func.tags
    if name == "clone" or not computes or any(map(_is_float, tensors)):
        return func(*args, **kwargs)

    target = args[0] if name.endswith("_") and not name.endswith("__") else kwargs.get("out")
    operands, options = tree_map_only(torch.Tensor, _low_word, (args, kwargs))
    result = func(*operands, **options)
    if not isinstance(result, torch.Tensor):
        return result
    if result.dtype in _WORDS and (exact := _SATURATING.get(name.rstrip("_"))):
        options = {key: value for key, value in kwargs.items() if key not in ("dtype", "out")}
        widened = tree_map_only(torch.Tensor, lambda x: _low_word(x).to(exact), args)
        total = getattr(aten, name.rstrip("_"))(*widened, **options)
        result = total.double().clamp(-(2**31), 2**31 - 1).to(result.dtype)
    result = _low_word(result)
    return result if target is None else target.copy_(result)


def check_cast(source, target):
    if source in _WORDS and target in _NARROW:
        raise RuntimeError(f"[NCC_IBCG902] a cast from {source} to {target} fails to compile")


def _is_float(x):
    return x.is_floating_point() or x.is_complex()


def _low_word(x):
    """A copy. The device stores all 64 bits of an int64, but computes with the low 32 only."""
    return x.int().long() if x.dtype == torch.int64 else x.clone()
