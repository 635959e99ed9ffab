"""The route of a group of one, where every collective is a copy."""

from torch import Tensor

from ..calls import Call


class LocalRoute:
    def run(self, call: Call, x: Tensor, out: Tensor | None = None) -> Tensor:
        return x.clone() if out is None else out.copy_(x)
