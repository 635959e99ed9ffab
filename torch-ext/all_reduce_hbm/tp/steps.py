"""Matches a plan's patterns to a model's modules, and refuses what cannot be sharded."""

import dataclasses
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import NoReturn

from torch import Tensor, nn

from .experts import misfit_of_experts
from .layout import Layout
from .modules import Sharded

# The kind of step that each style asks for. Most of the names are transformers'.
STYLES = {
    "colwise": "column",
    "unit_colwise": "column",
    "packed_colwise": "packed",
    "grouped_colwise": "grouped",
    "colwise_gather_output": "gather",
    "colwise_rep": "gather",
    "rowwise": "row",
    "unit_rowwise": "row",
    "rowwise_split_input": "split",
    "rowwise_rep": "split",
    "embedding_rowwise": "embedding",
    "moe_tp_experts": "experts",
    "replicated_with_grad_allreduce": "summed",
    "by_head": "by_head",
    "replicate_outside": "outside",
    "replicate": "whole",
    "local_params": "whole",
    "mla_kv_a_proj": "whole",
}
OPENING = ("column", "packed", "grouped")  # The layers that a split block starts with.
COLUMNS, ROWS = (*OPENING, "gather"), ("row", "split")


@dataclasses.dataclass(frozen=True)
class Dialect:
    """What other libraries' modules are, in a plan's terms."""

    unwrapped: Callable[[nn.Module], nn.Module]  # The layer inside an adapter.
    is_adapter_weight: Callable[[str], bool]  # By a parameter's name.
    is_linear: Callable[[nn.Module], bool]  # Its forward is another spelling of `nn.Linear`'s.
    is_transposed: Callable[[nn.Module], bool]  # A linear layer whose weight is [in, out].
    is_embedding: Callable[[nn.Module], bool]
    is_vouched_for: Callable[[nn.Module], bool]  # By a published plan, which knows only some code.
    is_known_part: Callable[[nn.Module], bool]  # Of such a block: as published, or elementwise.
    harmless_hooks: tuple[str, ...]  # The Python modules whose hooks see only whole tensors.

    def is_plain_embedding(self, module: nn.Module) -> bool:
        known = self.is_embedding(module)
        return known and not (module.max_norm or module.sparse or module.scale_grad_by_freq)


@dataclasses.dataclass
class Step:
    """What is to become of one module. For the kind "by_head", `name` is a parameter of it."""

    name: str
    module: nn.Module
    kind: str
    transposed: bool = False
    layouts: dict[str, Layout] = dataclasses.field(default_factory=dict)
    reason: str = "the plan asks for that"  # Why a layer takes and gives whole tensors, if it does.

    @property
    def dim(self) -> int:
        """The dimension of a layer's weight that is divided."""
        return int((self.kind in ROWS) != self.transposed)

    @property
    def features(self) -> int:
        return self.module.get_parameter("weight").shape[self.dim]


def refuse(name: str, reason: str) -> NoReturn:
    raise ValueError(f"cannot parallelize {name}: {reason}")


def steps_of(
    model: nn.Module, plan: Mapping[str, str], dialect: Dialect, published: bool
) -> list[Step]:
    """A published plan covers all of a family's options, so its patterns need not all match."""
    modules, title = dict(model.named_modules()), type(model).__name__
    parameters = dict(model.named_parameters())
    for name, module in modules.items():
        if isinstance(module, Sharded):
            refuse(name or title, "it is already sharded")
    for name, parameter in parameters.items():
        is_special = parameter.is_cpu and type(parameter.data) is not Tensor
        if is_special or hasattr(parameter, "placements"):
            refuse(name, f"it is a {type(parameter.data).__name__}, not a plain tensor")
    kinds = {}
    for pattern, style in plan.items():
        if not isinstance(style, str) or style not in STYLES:
            refuse(pattern, f"its style {style!r} is not one of {', '.join(STYLES)}")
        found = _matches(pattern, parameters if style == "by_head" else modules)
        if not (found or published):
            _refuse_pattern(model, pattern, style)
        kinds.update(dict.fromkeys(found, STYLES[style]))
    steps = []
    for name in (*modules, *parameters):
        if (kind := kinds.get(name, "whole")) == "by_head":
            steps.append(Step(name, modules[name.rpartition(".")[0]], kind))
        elif kind != "whole":
            layer = dialect.unwrapped(modules[name])
            steps.append(Step(name, layer, kind, dialect.is_transposed(layer)))
            if misfit := _misfit(steps[-1], dialect):
                refuse(name, misfit)
    return steps


def _matches(pattern: str, names: Mapping[str, object]) -> list[str]:
    return [x for x in names if x.count(".") == pattern.count(".") and fnmatchcase(x, pattern)]


def _refuse_pattern(model: nn.Module, pattern: str, style: str) -> NoReturn:
    if style == "by_head":
        refuse(type(model).__name__, f"it has no parameter that the plan's {pattern!r} matches")
    if _matches(pattern, dict(model.named_parameters())):
        refuse(
            pattern,
            f"it is a parameter, but {style!r} is a style for modules. Name its module; "
            "a module of experts takes 'moe_tp_experts'",
        )
    refuse(type(model).__name__, f"it has no module that the plan's {pattern!r} matches")


def _misfit(step: Step, dialect: Dialect) -> str:
    """Why the module cannot take its style, or "" if it can."""
    module, kind = step.module, type(step.module).__name__
    if step.kind in ("summed", "outside"):
        return ""
    if "forward" in vars(module):
        return "its forward has been replaced, as device_map= does; load it plainly"
    if step.kind == "experts":
        return misfit_of_experts(module)
    if step.kind == "embedding" and not dialect.is_embedding(module):
        return f"it is a {kind}, not a plain Embedding"
    if step.kind == "embedding" and not dialect.is_plain_embedding(module):
        return "max_norm, sparse and scale_grad_by_freq need the whole vocabulary"
    if any(not x.is_floating_point() and not x.is_complex() for x in module.parameters()):
        return f"it is a {kind} with quantised weights; load the model without quantisation"
    if step.kind != "embedding" and not (dialect.is_linear(module) or step.transposed):
        own = ": its own forward would be lost" * isinstance(module, nn.Linear)
        return f"it is a {kind}, not a plain Linear{own}"
    if "weight" not in dict(module.named_parameters(recurse=False)):
        return "its weight is computed, as by pruning or a parametrization; apply that afterwards"
    return ""
