"""Linear layers whose work is divided over a group.

With `sequence_parallel`, activations outside a column- and row-parallel pair are divided along
dimension -2, the sequence of [batch, sequence, features].
"""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..collectives import copy_to_group
from ..core.checks import needs_grad
from ..core.group import Ranks, members_of
from ..decode import matvec
from ..fused.matmul import all_gather_matmul, matmul_reduce_scatter
from . import gradients
from .layout import Layout, even_spans
from .mesh import mesh_of
from .modules import Sharded, sum_of_own
from .region import Region

_Self = TypeVar("_Self", bound="_ParallelLinear")


class Projection(Sharded):
    weight: Tensor
    bias: nn.Parameter
    region: Region | None = None  # Of the block that the layer belongs to, if that can be split.
    sequence_parallel = False
    transposed = False  # The weight is [in, out], as in GPT-2's Conv1D.

    def split(self, layout: Layout) -> None:
        raise NotImplementedError

    def operands(self) -> tuple[Tensor, Tensor | None]:
        """This rank's weight, as [out, in], and its bias."""
        weight, bias = self.own("weight"), self.own("bias")
        return weight.t() if self.transposed else weight, bias

    def _watched(self, whole: Tensor) -> Tensor:
        """Have the ranks compare the gradient of an output that they all hold alike."""
        return gradients.watch(whole, self.ranks) if whole.requires_grad else whole


class Column(Projection):
    """Each rank computes a span of the output features."""

    gather_output = False

    def split(self, layout: Layout) -> None:
        self.use({"weight": layout.along(int(self.transposed)), "bias": layout.along(0)})

    def forward(self, input: Tensor) -> Tensor:
        (weight, bias), region = self.operands(), self.region
        if region and region.tokens:
            return _plus(region.tokens.product(self, input, weight), bias)
        if self.sequence_parallel:
            weights = [weight.t()]
            y = all_gather_matmul(input, weights, self.ranks, gather_dim=-2, return_a=False)[1][0]
            y = _plus(y, bias)
        else:
            if needs_grad(input):
                share = region.shared_input if region else copy_to_group
                input = share(input, self.ranks, retile=self.retile)
            y = matvec.linear(input, weight, bias, self)
        if self.gather_output or (region and not region.splits):
            return self._watched(self.layout.gather(y, -1, self.retile))
        if region and self.training:
            region.stream.use_own(y.device)
        return y


class Row(Projection):
    """Each rank multiplies a span of the input features, and the products are summed."""

    split_input = False  # It is given the whole input.

    def split(self, layout: Layout) -> None:
        self.use({"weight": layout.along(1 - self.transposed)})

    def forward(self, input: Tensor) -> Tensor:
        region, scatter, is_whole = self.region, self.sequence_parallel, self.split_input
        if region and region.tokens:
            input, scatter = region.tokens.tokens.padded(input), True
        elif region and region.splits:
            region.stream.use_common()
        elif region:  # The decoding kernels call it from outside the block, with a rank's features.
            is_whole = input.shape[-1] == self.layout.length
        if is_whole:
            input = self.layout.take(copy_to_group(input, self.ranks, retile=self.retile), -1)
        weight, bias = self.operands()
        y = row_parallel(input, weight, bias, self.ranks, self.retile, scatter, layer=self)
        return self._watched(y) if is_whole or (region and not scatter) else y


def _plus(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.to(y.dtype)


def row_parallel(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ranks: Ranks,
    retile: bool,
    scatter: bool,
    layer: nn.Module | None = None,
) -> Tensor:
    """The sum over the ranks of x @ weight.T, plus `bias`. With `scatter`, this rank's tokens."""
    if scatter:
        y = matmul_reduce_scatter(x, weight.t(), ranks, scatter_dim=-2)
        if bias is not None:  # Each rank adds it to other tokens, so its gradient is summed.
            bias = copy_to_group(bias, ranks, retile=retile)
    else:
        y = sum_of_own(matvec.linear(x, weight, None, layer), ranks, retile)
    return _plus(y, bias)


class _ParallelLinear(Projection, nn.Linear):
    @classmethod
    def from_linear(cls: type[_Self], linear: nn.Linear, **options: Any) -> _Self:
        """Return a sharded copy of `linear`, which must be equal on all ranks.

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
            whole = {"weight": weight, "bias": bias}[name]
            data = whole.detach() if name in module.layouts else whole.detach().clone()
            setattr(module, name, nn.Parameter(data, whole.requires_grad))
        module.divide(mesh_of(module.ranks))
        return module.train(linear.training).to(**target)

    def _shard(self, ranks: Ranks, features: int) -> None:
        self.split(Layout.over(ranks, even_spans(features, members_of(ranks).size), 0))
        if self.layout.placement.is_replicate() and not self.weight.is_meta:
            for name, layout in self.layouts.items():  # The ranks may be seeded differently.
                if (parameter := getattr(self, name)) is not None:
                    parameter.data = layout.whole(layout.take(parameter.detach()))
        self.divide(mesh_of(ranks))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, shard={self.start}:{self.stop}"


class ColumnParallelLinear(Column, _ParallelLinear):
    """y = x @ W.T + b, where each rank computes a span of the output features.

    The sizes are the whole layer's. With equal seeds it starts as an `nn.Linear` does.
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
        self._shard(ranks, out_features)


class RowParallelLinear(Row, _ParallelLinear):
    """y = x @ W.T + b, where each rank is given a span of the input features.

    The sizes are the whole layer's. With equal seeds the weight starts as an `nn.Linear`'s does.
    The bias starts as zeros, so that it is equal on all ranks whatever their seeds.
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
        self._shard(ranks, in_features)
        if bias:
            nn.init.zeros_(self.bias)
