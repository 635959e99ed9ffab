"""A mixture's experts, each divided along its inner features, so all ranks have the same work."""

from typing import TypeVar

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..collectives import all_reduce, copy_to_group
from ..core.group import Ranks, members_of
from .contents import Parts, contents_of
from .layout import Layout, feature_spans, scaled
from .modules import Sharded
from .region import Attribute, shadowed

_OUTPUT_BIAS = "down_proj_bias"
_Value = TypeVar("_Value")


class Experts(Sharded):
    """The model's own forward runs on this rank's spans, which hide the parameters meanwhile.

    While a module inside, such as the activation, has a hook or has been changed, the weights are
    gathered instead, and every rank does all the work.
    """

    known_parts: Parts

    def use(self, layouts: dict[str, Layout]) -> None:
        super().use(layouts)
        self.known_parts = contents_of(self).parts[1:]

    def reason(self) -> str:
        """Why the weights are gathered, or "" if they are not."""
        parts, hooked = contents_of(self)
        if hooked:
            return f"{hooked[0]} has a hook, or another forward"
        return "" if parts[1:] == self.known_parts else "a module in it was changed after sharding"

    def forward(self, *args: object, **kwargs: object) -> Tensor:
        if self.reason():
            with shadowed([(self, name, _whole(getattr(self, name))) for name in self.layouts]):
                return super().forward(*args, **kwargs)
        spans: list[Attribute] = [(self, name, self.own(name)) for name in self.layouts]
        if (bias := getattr(self, _OUTPUT_BIAS, None)) is not None:  # The sum must hold it once.
            spans.append((self, _OUTPUT_BIAS, self._shared(bias) * (self.layout.rank == 0)))
        kwargs = {name: self._shared(x) for name, x in kwargs.items()}
        with shadowed(spans):
            y = super().forward(*[self._shared(x) for x in args], **kwargs)
        return all_reduce(y, self.ranks, retile=self.retile)

    def _shared(self, x: _Value) -> _Value | Tensor:
        return copy_to_group(x, self.ranks, retile=self.retile) if isinstance(x, Tensor) else x


def _whole(x: Tensor) -> Tensor:
    return x.full_tensor() if isinstance(x, DTensor) else x


def misfit_of_experts(module: nn.Module) -> str:
    """Why the module's experts cannot be divided, or "" if they can."""
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    up = "gate_up_proj" if "gate_up_proj" in shapes else "up_proj"
    weights = {
        name: len(x) for name, x in shapes.items() if name not in (f"{up}_bias", _OUTPUT_BIAS)
    }
    if weights != {up: 3, "down_proj": 3}:
        return f"it has {list(shapes)}, not a 3-D down_proj and gate_up_proj or up_proj"
    if getattr(module, "has_post_expert_norm", False):
        return "it normalises each expert's output, of which a rank has only a part"
    if _is_transposed(module, up) is None:
        return f"its {up} of {list(shapes[up])} does not fit its down_proj"
    return ""


def layouts_of_experts(module: nn.Module, ranks: Ranks) -> dict[str, Layout]:
    """Experts with fewer features than there are ranks stay whole, and get no layouts."""
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    up = "gate_up_proj" if "gate_up_proj" in shapes else "up_proj"
    up_dim, down_dim = (2, 1) if _is_transposed(module, up) else (1, 2)
    length, size = shapes["down_proj"][down_dim], members_of(ranks).size
    spans, pieces = feature_spans(length, size), shapes[up][up_dim] // length
    layouts = {"down_proj": Layout.over(ranks, spans, down_dim)}
    if getattr(module, "is_concatenated", True):
        layouts[up] = Layout.over(ranks, spans, up_dim, pieces)
    else:  # Each feature's gate and up lie side by side.
        layouts[up] = Layout.over(ranks, scaled(spans, pieces), up_dim)
    if f"{up}_bias" in shapes:
        layouts[f"{up}_bias"] = layouts[up].along(1)
    return layouts if length >= size else {}


def _is_transposed(module: nn.Module, up: str) -> bool | None:
    """Whether each expert's matrices are [in, out]. None if their sizes fit neither way."""
    (_, a, b), (_, c, d) = getattr(module, up).shape, module.get_parameter("down_proj").shape
    pieces = 2 if up == "gate_up_proj" else 1
    fits = {False: (a, b) == (pieces * d, c), True: (a, b) == (d, pieces * c)}
    stated = bool(getattr(module, "is_transposed", False))
    return next((way for way in (stated, not stated) if fits[way]), None)
