"""An FSDP2 step of examples/train.py's model on the "shm" backend and on gloo, and its memory."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from harness import join, medians, say

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))
import train


def sharded(group: Any) -> nn.Module:
    model, mesh = train.LanguageModel(), DeviceMesh.from_group(group, "cpu")
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def trainer(model: nn.Module, rows: int) -> tuple[Callable[[], None], Callable[[], int]]:
    """A step, and the bytes of parameters, gradients and optimiser state that this rank holds."""
    optimiser = torch.optim.AdamW(model.parameters())
    batch = torch.randint(256, (rows, train.CONTEXT + 1))

    def step() -> None:
        optimiser.zero_grad()
        F.cross_entropy(model(batch[:, :-1]), batch[:, 1:].flatten()).backward()
        optimiser.step()

    def held() -> int:
        tensors: list[Any] = [
            x for p in model.parameters() for x in (p, p.grad, *optimiser.state[p].values())
        ]
        storages = [getattr(x, "_local_tensor", x).untyped_storage() for x in tensors]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    return step, held


if __name__ == "__main__":
    gloo = join()
    # The example as it is, and then wider with one sequence a rank, where parameters dominate.
    for shape in ((train.WIDTH, train.LAYERS, train.BATCH // 2), (512, 4, 1)):
        train.WIDTH, train.LAYERS, count = shape
        (on_shm, fsdp_bytes), (on_gloo, _) = (
            trainer(sharded(g), count) for g in (dist.group.WORLD, gloo)
        )
        times = medians({"shm": on_shm, "gloo": on_gloo}, 31, gloo)
        gain = times["gloo"] / times["shm"]
        say(
            f"width {train.WIDTH}, {train.LAYERS} layers, {count * train.CONTEXT} tokens a rank: "
            f"{times['shm'] * 1e3:.1f} ms a step, {gain:.2f}x gloo"
        )
    ddp_step, ddp_bytes = trainer(nn.parallel.DistributedDataParallel(train.LanguageModel()), 1)
    ddp_step()
    saving = 1 - fsdp_bytes() / ddp_bytes()
    text = f"state a rank: FSDP2 {fsdp_bytes() >> 20} MiB, DDP {ddp_bytes() >> 20} MiB"
    say(f"{text}, {saving:.0%} less")
    dist.destroy_process_group()
