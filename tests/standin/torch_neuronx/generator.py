"""The chip's random numbers: a stream that can be seeded anew, but never saved and resumed."""

import contextlib

import torch


class Generator:
    """The random functions of `torch.neuron`.

    Operators draw from `chip`. The state that a program can read is the host's record of a seed
    and an offset, which no draw moves.
    """

    started = False

    def __init__(self):
        self.chip = torch.Generator().manual_seed(0)
        self.recorded, self.last_set = (0, 0), None
        self.reseeds = []  # Each of these seeds would have launched a kernel.

    def manual_seed(self, seed):
        self.recorded = int(seed), 0
        self._reseed(int(seed))

    manual_seed_all = manual_seed

    def initial_seed(self):
        return self.recorded[0]

    def get_rng_state(self, device=None):
        return torch.tensor(self.recorded, dtype=torch.uint64, device="cpu").view(torch.uint8)

    def set_rng_state(self, state, device=None):
        """Go back to the start of a seed, on the CPU too, unless this was the last state set."""
        seed, offset = self.recorded = tuple(state.clone().view(torch.uint64).tolist())
        if self.recorded != self.last_set:
            self.last_set = self.recorded
            torch.default_generator.manual_seed(seed ^ offset)
            self._reseed(seed ^ offset)

    def _reseed(self, seed):
        if self.started:  # A seed that is given before the runtime starts is lost.
            self.reseeds.append(seed)
            self.chip.manual_seed(seed & 0xFFFFFFFF)

    @contextlib.contextmanager
    def drawing(self):
        """CPU operators in this block draw from the chip's stream, and leave the CPU's alone."""
        cpu = torch.default_generator
        own = cpu.get_state()
        cpu.set_state(self.chip.get_state())
        try:
            yield
        finally:
            self.chip.set_state(cpu.get_state())
            cpu.set_state(own)
