"""Random numbers: equal where the ranks compute alike, and independent where they differ.

The CPU's generator is the *common stream*: all ranks draw the same numbers from it. Trainium's
generator can be seeded, but its state can be neither read nor restored. So an accelerator's
generator is only ever seeded anew, with numbers from the common stream.
"""

import contextlib
import types
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._torch.sharding import current_checkpoint
from ..collectives import all_gather
from ..core.compile import ordered_op
from ..core.group import Ranks
from .digests import checksum
from .exchange import differ, from_first, meet

_DROPOUTS = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout),
)
_last_seed = types.SimpleNamespace(checkpoint=None)


class Stream:
    """A rank's own random numbers, for dropout on its own heads or features in one block.

    The block's forward must end with `use_common`, even if it raises. Each seed is drawn from the
    common stream, so blocks get different masks, and a checkpoint that restores the CPU's state
    gets the same ones again.
    """

    def __init__(self, block: nn.Module, place: int) -> None:
        self.block, self.place, self.rate_names = block, place, rate_names(block)
        self.device: torch.device | None = None  # Where the rank's own numbers are in use.
        self.is_needless = False  # This forward has already found that the block has no dropout.

    def use_own(self, device: torch.device) -> None:
        if self.device is not None or self.is_needless:
            return
        if has_dropout(self.block, self.rate_names):
            (torch.compiler.disable(self._leave) if is_compiling() else self._leave)(device)
        elif not is_compiling():
            self.is_needless = True

    def use_common(self) -> None:
        if self.device is not None:
            (torch.compiler.disable(self._return) if is_compiling() else self._return)(self.device)
        elif self.is_needless:
            self.is_needless = False

    def _leave(self, device: torch.device) -> None:
        self.device = device
        if device.type != "cpu":
            return seed_device(device, self.place)
        self.common = torch.get_rng_state()
        torch.default_generator.manual_seed(_draw() + self.place)
        self.unused = torch.get_rng_state()
        return None

    def _return(self, device: torch.device) -> None:
        self.device = None
        if device.type != "cpu":
            return seed_device(device)
        drew = not torch.equal(torch.get_rng_state(), self.unused)
        torch.set_rng_state(self.common)
        if drew:  # Otherwise the dropout outside the block goes on as in the whole model.
            _draw()
        return None


def rate_names(model: nn.Module) -> tuple[str, ...]:
    """The names of the attributes that hold a dropout rate, in any of the model's modules."""
    found = (name for each in model.modules() for name in _own_rate_names(each))
    return tuple(sorted(set(found)))


def _own_rate_names(module: nn.Module) -> list[str]:
    return [name for name, x in vars(module).items() if "drop" in name and type(x) in (int, float)]


def has_dropout(model: nn.Module, names: tuple[str, ...] = ()) -> bool:
    """Whether a module in training mode has a dropout rate above zero.

    Dynamo 2.10 cannot list a module's attributes, so a compiled call needs the `rate_names`.
    """
    is_traced = torch.compiler.is_dynamo_compiling()
    for module in model.modules():
        if not module.training:
            continue
        if isinstance(module, _DROPOUTS) and module.p > 0:
            return True
        for name in names if is_traced else _own_rate_names(module):
            if isinstance(rate := getattr(module, name, None), float) and rate > 0:
                return True
    return False


def seed_device(device: torch.device, offset: int = 0) -> None:
    """Seed an accelerator with the common stream's next number, plus `offset`."""
    if device.type not in ("cpu", "meta"):
        seed = _draw() + offset
        with torch.random.fork_rng(devices=[]):  # Seeding Trainium may seed the CPU too.
            torch.get_device_module(device).manual_seed(seed)
        if device.type == "neuron":
            _last_seed.checkpoint = current_checkpoint()


def checkpoint_of_last_seed() -> object | None:
    """The activation checkpoint in which Trainium was last seeded."""
    return _last_seed.checkpoint


def state_checksum() -> int:
    return checksum(torch.get_rng_state())


@contextlib.contextmanager
def first_ranks_state(ranks: Ranks) -> Iterator[None]:
    """Lend the first rank's common stream to the ranks that were seeded otherwise."""
    own = torch.get_rng_state()
    (states,) = meet(ranks, "draw random numbers", checksum(own))
    if not differ(states) or torch.equal(own, first := from_first(own, ranks)):
        yield
        return
    torch.set_rng_state(first)
    try:
        yield
    finally:
        torch.set_rng_state(own)


@ordered_op
def random_state(after: Tensor) -> Tensor:
    """`state_checksum`, taken when a compiled graph runs and has made `after`."""
    return torch.tensor([state_checksum()], device="cpu")


@random_state.register_fake
def _(after: Tensor) -> Tensor:
    return torch.empty(1, dtype=torch.int64, device="cpu")


def drew_apart(before: Tensor, after: Tensor, surely_drew: bool, ranks: Ranks) -> Tensor:
    """Whether the ranks drew numbers between two `random_state`s, and from different states."""
    table = all_gather(torch.stack([before, after], 1), ranks)
    apart = (table[:, 1] != table[0, 1]).any()
    return apart if surely_drew else apart & (table[:, 0] != table[:, 1]).any()


def _draw() -> int:
    return int(torch.randint(2**31, (), device="cpu"))
