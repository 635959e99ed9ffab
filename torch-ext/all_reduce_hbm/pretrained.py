"""Loads a transformers model sharded."""

from collections.abc import Mapping
from typing import Any

from .core.group import Ranks
from .integrations.transformers import loading
from .models import parallelize
from .tp.exchange import equalise
from .tp.lockstep import replicated


def from_pretrained(
    name: Any,
    ranks: Ranks = None,
    *,
    auto_class: Any = None,
    retile: bool = True,
    plan: Mapping[str, str] | None = None,
    **options: Any,
) -> Any:
    """Load a transformers model sharded, each rank reading only its own slices. All ranks call.

    `auto_class` is `AutoModelForCausalLM` unless given, and `options` go to its `from_pretrained`.
    The others are those of `parallelize`.
    """
    loaded = loading.load(
        auto_class, name, options, lambda model: parallelize(model, ranks, retile=retile, plan=plan)
    )
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    equalise(replicated(list(model.parameters())), ranks)  # A new head is drawn by each rank.
    return loaded
