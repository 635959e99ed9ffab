"""DistributedDataParallel round a sharded model."""

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .modules import Sharded


def check_data_parallel(ddp: DistributedDataParallel, model: nn.Module) -> None:
    """Ranks that divide a layer's work must not also divide the batch."""
    replicas = set(dist.get_process_group_ranks(ddp.process_group))
    for name, module in model.named_modules():
        ignored = f"{name}.weight".lstrip(".") in ddp.parameters_to_ignore
        members = module.layout.members if isinstance(module, Sharded) and not ignored else ()
        if len(both := sorted(replicas.intersection(members))) > 1:
            raise ValueError(
                f"ranks {both} hold different shards, so they cannot also be data parallel; "
                "nothing has changed. Use parallelize(model, mesh['tp']) with "
                "DistributedDataParallel(model, process_group=mesh['dp'].get_group())"
            )
