"""Linear layers whose weight is divided over a group.

With `sequence_parallel`, activations outside a column- and row-parallel pair are divided along
dimension -2, the sequence of [batch, sequence, features].
"""

from typing import Any, TypeVar

import torch
from torch import nn

from ..core.group import Ranks, members_of
from .modules import Sharded
from .projections import Column, Projection, Row
from .shards import Layout, even_spans
from .state import watch_state
from .wrappers import watch_wrappers

_Self = TypeVar("_Self", bound="_ParallelLinear")

# Whatever makes shards imports this module first.
watch_state()
watch_wrappers()


class _ParallelLinear(Projection, nn.Linear):
    @classmethod
    def from_linear(cls: type[_Self], linear: nn.Linear, **options: Any) -> _Self:
        """Return this rank's shard of `linear`, which must be equal on all ranks.

        The options are the constructor's. `bias=False` drops a bias, and `bias=True` adds zeros.
        """
        if not isinstance(linear, nn.Linear) or isinstance(linear, Sharded):
            raise TypeError(f"from_linear takes an nn.Linear, not {type(linear).__name__}")
        target = {name: options.pop(name) for name in ("device", "dtype") if name in options}
        module = cls(linear.in_features, linear.out_features, device="meta", **options)
        weight, bias = linear.weight, linear.bias
        if not options.get("bias", bias is not None):
            module.register_parameter("bias", None)
        elif bias is None:
            bias = nn.Parameter(weight.new_zeros(len(weight)), weight.requires_grad)
        for name, _ in list(module.named_parameters()):
            whole, layout = {"weight": weight, "bias": bias}[name], module.layouts.get(name)
            own = (layout.take(whole) if layout else whole).detach()
            own = own.clone(memory_format=torch.contiguous_format)
            setattr(module, name, nn.Parameter(own, whole.requires_grad))
        return module.train(linear.training).to(**target)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, shard={self.start}:{self.stop}"


class ColumnParallelLinear(Column, _ParallelLinear):
    """y = x @ W.T + b, where each rank computes a span of the output features.

    The sizes are the whole layer's. With equal seeds it starts as the shard of an `nn.Linear`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        ranks: Ranks = None,
        gather_output: bool = False,
        sequence_parallel: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.gather_output, self.sequence_parallel = gather_output, sequence_parallel
        self.split(Layout.over(ranks, even_spans(out_features, members_of(ranks).size), 0))


class RowParallelLinear(Row, _ParallelLinear):
    """y = x @ W.T + b, where each rank is given a span of the input features.

    The sizes are the whole layer's. With equal seeds the weight starts as the shard of an
    `nn.Linear`'s. The bias starts as zeros, so that it is equal on all ranks whatever their seeds.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        ranks: Ranks = None,
        sequence_parallel: bool = False,
        retile: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.sequence_parallel, self.retile = sequence_parallel, retile
        self.split(Layout.over(ranks, even_spans(in_features, members_of(ranks).size), 1))
        if bias:
            nn.init.zeros_(self.bias)
