"""Linear layers whose weight is divided over a group.

With `sequence_parallel`, activations outside a column- and row-parallel pair are divided along
dimension -2, the sequence of [batch, sequence, features].
"""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..collectives import all_reduce, copy_to_group
from ..core.group import Ranks
from . import matvec
from .matmul import all_gather_matmul, matmul_reduce_scatter
from .shards import ShardedModule, Spans, gather_spans

_Self = TypeVar("_Self", bound="_ParallelLinear")


class _ParallelLinear(ShardedModule):
    bias: nn.Parameter | None

    @classmethod
    def from_linear(cls: type[_Self], linear: nn.Linear, **options: Any) -> _Self:
        """Return this rank's shard of `linear`, which must be equal on all ranks."""
        return cls._from_spans(linear, None, **options)

    @classmethod
    def _from_spans(
        cls: type[_Self], linear: nn.Linear, spans: Spans | None, **options: Any
    ) -> _Self:
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"from_linear takes an nn.Linear, not {type(linear).__name__}")
        target = {name: options.pop(name) for name in ("device", "dtype") if name in options}
        bias = options.pop("bias", linear.bias is not None)
        made: Any = cls
        module = made(linear.in_features, linear.out_features, device="meta", **options)
        module.spans = spans or module.spans
        module.start, module.stop = module.spans[module.rank]
        module._take(linear)
        if not bias or linear.bias is None:
            module.adopt("bias", linear.weight.new_zeros(linear.out_features) if bias else None)
            if bias:
                module.bias.requires_grad_(linear.weight.requires_grad)
        return module.train(linear.training).to(**target)

    def _take(self, linear: nn.Linear) -> None:
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.adopt("weight", linear.weight)
        self.adopt("bias", linear.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, shard={self.start}:{self.stop}"
        )


class ColumnParallelLinear(_ParallelLinear):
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
        super().__init__(ranks, out_features)
        self.sharded = {"weight": 0, "bias": 0}
        self.gather_output, self.sequence_parallel = gather_output, sequence_parallel
        self._take(nn.Linear(in_features, out_features, bias, device, dtype))

    def forward(self, input: Tensor) -> Tensor:
        if self.sequence_parallel:
            weights = [self.weight.t()]
            y = all_gather_matmul(input, weights, self.ranks, gather_dim=-2, return_a=False)[1][0]
            y = y if self.bias is None else y + self.bias.to(y.dtype)
        else:
            y = matvec.linear(copy_to_group(input, self.ranks), self.weight, self.bias)
        return gather_spans(y, self.spans, self.ranks, -1) if self.gather_output else y


class RowParallelLinear(_ParallelLinear):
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
        super().__init__(ranks, in_features)
        self.sharded = {"weight": 1}
        self.sequence_parallel, self.retile = sequence_parallel, retile
        self._take(nn.Linear(in_features, out_features, bias, device, dtype))
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return row_parallel(self, input)


def row_parallel(module: Any, x: Tensor) -> Tensor:
    """The forward of any module that holds a shard of columns as `weight`."""
    ranks, bias = getattr(module, "ranks", None), getattr(module, "bias", None)
    if getattr(module, "sequence_parallel", False):
        y = matmul_reduce_scatter(x, module.weight.t(), ranks, scatter_dim=-2)
        bias = None if bias is None else copy_to_group(bias, ranks)  # Each rank has other tokens.
    else:
        y = all_reduce(
            matvec.linear(x, module.weight), ranks, retile=getattr(module, "retile", False)
        )
    return y if bias is None else y + bias.to(y.dtype)
