"""Stops `generate` on all ranks as soon as it stops on one. Importing this imports transformers."""

from torch import Tensor
from transformers import generation

from ...core.group import Ranks
from ...tp.digests import text_checksum
from ...tp.exchange import differ, gathered, meet

# These look only at the tokens and their scores, which all ranks share.
_BY_TOKENS = (
    generation.MaxLengthCriteria,
    generation.EosTokenCriteria,
    generation.StopStringCriteria,
    generation.ConfidenceCriteria,
)


class _OnAnyRank(generation.StoppingCriteriaList):
    ranks: Ranks

    def __call__(self, input_ids: Tensor, scores: object, **kwargs: object) -> Tensor:
        done = super().__call__(input_ids, scores, **kwargs)
        return gathered(done.float(), self.ranks, done.device).sum(0) > 0


def shared(criteria: generation.StoppingCriteriaList, ranks: Ranks) -> list[object]:
    """Criteria that all ranks obey. A step gains an exchange only if some rank's may differ."""
    may_differ = any(type(each) not in _BY_TOKENS for each in criteria)
    limits = [[getattr(x, name, None) for name in ("max_length", "stop_strings")] for x in criteria]
    flags, checksums = meet(ranks, "start generating", may_differ, text_checksum(limits))
    if not (any(flags) or differ(checksums)):
        return criteria
    joined = _OnAnyRank(criteria)
    joined.ranks = ranks
    return joined
