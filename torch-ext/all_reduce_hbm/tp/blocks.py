"""Decides, for each call of a block, whether it is split or gathers.

A split block keeps each rank to its own heads or features, from its column layers to its row
layers, and costs one sum. That is right only if all that stands between them is known to treat
each head or feature by itself. So there is one rule: while anything unknown stands there, the
block gathers. Each layer then takes and gives whole tensors, which is right whatever stands there.
"""

import functools
import uuid
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._torch.calls import are_transforms_active
from .._torch.compiler import constant_when_compiled
from .._torch.modules import is_in_a_backward, unobserved
from .._torch.sharding import tree_leaves, tree_map_only
from ..core.group import constant
from ..errors import MismatchError
from .contents import Parts, contents_of, layer_in
from .region import Region, shadowed
from .shares import Arguments, Boundary, Forward, Shares
from .trial import Subject, Verdict, verdict_on
from .trimming import keep_near_need

_Case = tuple[object, ...]  # All that a verdict depends on, as plain values.
_PLAIN = (bool, int, float, str, type(None))


class SplitBlock:
    """Stands before the forward of a block whose layers are divided by the same heads or features.

    `outside` is given for code that a published plan vouches for, which needs no trial as long as
    its parts stay the same. It holds the paths that are known not to stand between the layers.
    """

    token: str  # Names it for Dynamo, which can pass only constants to code that it does not trace.
    is_checkpointed = False

    def __init__(
        self,
        module: nn.Module,
        region: Region,
        shares: Shares,
        harmless: tuple[str, ...],
        outside: tuple[str, ...] | None,
        retile: bool,
    ) -> None:
        self.module, self.region, self.shares = module, region, shares
        self.harmless, self.retile, self.boundary = harmless, retile, Boundary()
        self.was_replaced = "forward" in vars(module)
        self.outside = outside
        self.vouched: Parts = ()
        self.verdicts: dict[_Case, Verdict] = {}
        self.latest: tuple[Parts, Verdict] | None = None  # Of the last call that needed a trial.
        self.reason_in_forward = ""
        self.__setstate__({})

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, token=uuid.uuid4().hex)
        _BY_TOKEN[self.token] = self

    def note_parts(self) -> None:
        """Call this when sharding is complete, adapters included."""
        if self.outside is not None:
            self.vouched = contents_of(self.module).parts

    def forward(
        self, module: nn.Module, former: Forward, /, *args: object, **kwargs: object
    ) -> object:
        run = former if self.was_replaced else functools.partial(type(module).forward, module)
        reason = self._reason_for_this_call((args, kwargs))
        if not is_compiling() and self.is_checkpointed and module.training:
            keep_near_need()
        if reason:
            return self._gather(run, (args, kwargs), reason)
        rank = self.shares.layout.rank
        own = self.shares.attributes(module, rank, self.retile)
        try:
            with shadowed([(self.region, "splits", True), *own]):
                return self.boundary.call(run, (args, kwargs), rank)
        finally:
            self.region.close()

    def _gather(self, run: Forward, arguments: Arguments, reason: str) -> object:
        if is_compiling():
            return self.boundary.call(run, arguments, None)
        try:
            return self.boundary.call(run, arguments, None)
        except MismatchError as error:
            raise MismatchError(
                f"{error}\nOn this rank a {type(self.module).__name__} gathers, because {reason}. "
                "Make that change on all ranks of the group, or on none."
            ) from None

    def _reason_for_this_call(self, arguments: Arguments) -> str:
        reason = self.reason(arguments)
        assert reason is not None
        if is_compiling() or not (torch.is_grad_enabled() or self.module.training):
            return reason
        if is_in_a_backward():  # A checkpoint repeats its forward, though a hook has gone since.
            self.is_checkpointed = True
            return reason or self.reason_in_forward
        self.reason_in_forward = reason
        return reason

    def reason(self, arguments: Arguments | None = None) -> str | None:
        """Why the block gathers, or "" if it is split. None if that takes a call to find out."""
        if self.was_replaced:
            return "its forward was replaced before sharding"
        parts, hooked = contents_of(self.module, self.harmless)
        if parts == self.vouched:
            verdict = Verdict("", self.outside or ())
        elif arguments is not None:
            verdict = self._verdict(parts, self.boundary.for_trial(arguments))
        elif self.latest and self.latest[0] == parts:
            verdict = self.latest[1]
        else:
            return None
        for path in () if verdict.reason else hooked:
            if path not in verdict.outside:
                return f"{path} has a hook, or another forward"
        return verdict.reason

    def _verdict(self, parts: Parts, arguments: Arguments) -> Verdict:
        case = parts, self._switches(), _kinds(arguments)
        if not is_compiling():
            if are_transforms_active() and case not in self.verdicts:
                arguments = _made_up(tree_map_only(Tensor, _Blank.like, arguments))
            return self.tried(case, parts, arguments)
        if known := _known_verdict(self.token, case):
            return known
        if not all(isinstance(x, (Tensor, *_PLAIN)) for x in tree_leaves(arguments)):
            return Verdict("it was compiled before its first call, and takes objects")
        blanks = tree_map_only((Tensor, int, float), _as_constant, arguments)
        return _verdict_on_blanks(self.token, case, parts, blanks)

    def _switches(self) -> _Case:
        """The attributes of the block's modules that may choose other code, such as `training`."""
        return tuple(
            [
                (path, name, getattr(self.module.get_submodule(path), name))
                for path, name in _names_of_switches(self.token)
            ]
        )

    def tried(self, case: _Case, parts: Parts, arguments: Arguments) -> Verdict:
        if case not in self.verdicts:
            subject = Subject(self.module, self.region, self.shares, self.boundary)
            self.verdicts[case] = verdict_on(subject, arguments)
        self.latest = parts, self.verdicts[case]
        return self.verdicts[case]


_BY_TOKEN: weakref.WeakValueDictionary[str, SplitBlock] = weakref.WeakValueDictionary()


@constant_when_compiled  # Dynamo in torch 2.10 cannot iterate over a module's attributes.
def _names_of_switches(token: str) -> tuple[tuple[str, str], ...]:
    """The path of each switch's module in the block, and the switch's name."""
    return tuple(
        (path, name)
        for path, module in _BY_TOKEN[token].module.named_modules()
        if layer_in(module) is None
        for name, value in vars(module).items()
        if not name.startswith("_") and (value is None or isinstance(value, (bool, str)))
    )


def _kinds(arguments: Arguments) -> _Case:
    """Which arguments are given, which need gradients, and the values of the switches."""

    def kind(x: object) -> object:
        if isinstance(x, Tensor):
            return "tensor", x.ndim, x.requires_grad
        return x if x is None or isinstance(x, (bool, str)) else "other"

    return tuple(arguments[1]), tuple([kind(x) for x in tree_leaves(arguments)])


class _Blank(NamedTuple):
    """Describes a tensor that has no values to try a block with, as under a compiler or vmap."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @staticmethod
    def like(x: Tensor) -> "_Blank":
        return _Blank(constant(tuple(x.shape)), x.dtype, x.device, x.requires_grad)

    def made_up(self) -> Tensor:
        """Random numbers, a mask that hides nothing, or indices of zero."""
        x = torch.randn(self.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        if not self.dtype.is_floating_point:
            x.fill_(self.dtype == torch.bool)
        return x.to(self.device, self.dtype).requires_grad_(self.requires_grad)


def _as_constant(x: Tensor | float) -> object:
    """Dynamo may have made a symbol of a number. A float's value is made up, as a tensor's are."""
    if isinstance(x, Tensor):
        return _Blank.like(x)
    return 0.5 if isinstance(x, float) else constant(x)


def _made_up(blanks: Arguments) -> Arguments:
    with unobserved():
        return tree_map_only(_Blank, _Blank.made_up, blanks, lambda x: isinstance(x, _Blank))


@constant_when_compiled
def _known_verdict(token: str, case: _Case) -> Verdict | None:
    return _BY_TOKEN[token].verdicts.get(case)


@constant_when_compiled
def _verdict_on_blanks(token: str, case: _Case, parts: Parts, blanks: Arguments) -> Verdict:
    return _BY_TOKEN[token].tried(case, parts, _made_up(blanks))
