"""`torch.autocast("neuron")`: products run in the narrow dtype, and all else as it is given."""

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


def _narrowing(op):
    def narrow(x):
        is_cast = x.is_floating_point() and x.dtype != torch.float64
        return x.to(torch.get_autocast_dtype("neuron")) if is_cast else x

    def run(*args, **kwargs):
        with torch.autocast("neuron", torch.get_autocast_dtype("neuron"), enabled=False):
            args, kwargs = tree_map_only(torch.Tensor, narrow, (args, kwargs))
            return op(*args, **kwargs)

    return run


_everything, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _name in ("linear", "matmul", "mm", "bmm", "addmm", "scaled_dot_product_attention"):
    _aten.impl(_name, _narrowing(getattr(aten, _name).default), "AutocastPrivateUse1")
