"""Loads a transformers model sharded: over the caller's group, or over ranks that it starts."""

import functools
import sys
from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any, Literal

import torch

from .core.group import Ranks
from .followers import cores
from .followers.caller import Followers
from .integrations.transformers import loading
from .integrations.transformers.loading import Loaded
from .models import parallelize
from .routes.neuron.setup import warn_of_xla_build
from .tp.exchange import device_of, equalise
from .tp.lockstep import replicated

_BACKENDS = {"cpu": "gloo", "neuron": "neuron"}


def from_pretrained(
    name: str | PathLike[str] | None,
    ranks: Ranks = None,
    *,
    processes: int | Literal["auto"] | None = None,
    auto_class: type | None = None,
    retile: bool = True,
    plan: Mapping[str, str] | None = None,
    sequence_parallel: bool = False,
    sharded_loss: bool = False,
    **options: object,
) -> Any:
    """Load a transformers model sharded, each rank reading only its own slices.

    All ranks of the group call, unless `processes` is given.

    Args:
        name: A model's or an adapter's name on the Hub, or its folder.
        ranks: The group that shares the model. The default is the world.
        processes: How many ranks to start, for a program that has no launcher; "auto" is one for
            each NUMA node. They follow this process's calls, and serve inference only.
        auto_class: The class that loads it: `AutoModelForCausalLM`, unless given.
        retile: As in `parallelize`.
        plan: As in `parallelize`.
        sequence_parallel: As in `parallelize`; not with `processes`.
        sharded_loss: As in `parallelize`; not with `processes`.
        options: They go to transformers' `from_pretrained`. `device_map` may name one device.

    Returns:
        What transformers returns: the model, or with `output_loading_info` also its report.
    """
    device = loading.check(options)
    shard = functools.partial(
        parallelize,
        ranks=ranks,
        retile=retile,
        plan=plan,
        sequence_parallel=sequence_parallel,
        sharded_loss=sharded_loss,
    )
    read = functools.partial(_read, name, ranks, auto_class, options, shard, device)
    if processes is None:
        model, report = read()
    elif ranks is not None:
        raise ValueError("processes= starts ranks of its own, so leave out ranks")
    elif sequence_parallel or sharded_loss:
        raise ValueError(
            "sequence_parallel and sharded_loss are for training, which the ranks of processes= "
            "cannot follow; leave them out, or start the program with torchrun"
        )
    else:
        model, report = _in_followers(
            processes, device, read, bool(options.get("trust_remote_code"))
        )
    return model if report is None else (model, report)


def _read(
    name: str | PathLike[str] | None,
    ranks: Ranks,
    auto_class: type | None,
    options: Mapping[str, object],
    shard: Callable[[torch.nn.Module], object],
    device: torch.device | None,
) -> Loaded:
    loaded = loading.load(auto_class, name, options, shard)
    if len({parameter.device for parameter in loaded.model.parameters()}) > 1:
        # transformers puts the slices on the group's device, wherever it puts the other weights.
        loaded.model.to(device or device_of(ranks))
    equalise(replicated([*loaded.model.parameters()]), ranks)  # Each rank draws a new head.
    return loaded


def _in_followers(
    count: int | Literal["auto"],
    device: torch.device | None,
    read: Callable[[], Loaded],
    remote_code: bool,
) -> Loaded:
    from .integrations.transformers.followed import model  # It imports transformers.

    kind = device.type if device else "neuron" if hasattr(torch, "neuron") else "cpu"
    if count != "auto" and (type(count) is not int or count < 1):
        raise ValueError(f"processes must be a positive integer or 'auto', not {count!r}")
    if sys.platform != "linux" or kind not in _BACKENDS:
        raise ValueError(
            "processes= needs Linux, and CPUs or Trainium; leave it out, and start the program "
            "with torchrun"
        )
    if kind == "neuron" and count == "auto":
        raise ValueError(
            "on Trainium, say how many logical cores the model is to take, as in processes=4 on a "
            "trn2.3xlarge; to count them would start the Neuron runtime in this process"
        )
    if device is None and kind == "cpu":
        warn_of_xla_build()
    followers = Followers(cores.shares(count), _BACKENDS[kind])
    try:
        return model.load(followers, read, remote_code)
    except BaseException:
        followers.close()  # A notebook keeps the traceback, and with it the followers.
        raise
