"""An embedding whose vocabulary is divided over a group."""

from torch import Tensor, nn

from . import pages
from .modules import Sharded, sum_of_own


class Embedding(Sharded, nn.Embedding):
    """Each rank looks up the tokens in its span of the vocabulary, and gives zeros for the rest."""

    def forward(self, input: Tensor) -> Tensor:
        start, stop, padding = self.start, self.stop, self.padding_idx
        padding = padding - start if padding is not None and start <= padding < stop else None
        # A token outside the vocabulary is nobody else's, so its look-up raises on every rank.
        theirs = ((input >= 0) & (input < start)) | ((input >= stop) & (input < self.layout.length))
        found = pages.embedding((input - start).masked_fill(theirs, 0), self.own("weight"), padding)
        return sum_of_own(found.masked_fill(theirs[..., None], 0), self.ranks, self.retile)
