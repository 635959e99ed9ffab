"""Trains a small byte-level language model with FSDP2 on the "shm" backend, and survives restarts.

    torchrun --nproc-per-node 2 --max-restarts 3 examples/train.py --checkpoints run1

Run it again, on any number of ranks that divides the batch, and it goes on from its last save.
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import hub

BATCH, CONTEXT, WIDTH, LAYERS = 12, 64, 128, 2


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, text: Tensor) -> Tensor:
        x = self.tokens(text) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(self.norm(x)).flatten(0, 1).clone()  # FSDP2 warns about a view.


def batch_of(step: int, text: Tensor) -> Tensor:
    """This rank's rows. The whole batch depends on the step alone, so resuming repeats it."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(text) - CONTEXT, (BATCH, 1), generator=generator)
    return text[starts + torch.arange(CONTEXT + 1)].chunk(dist.get_world_size())[dist.get_rank()]


def state_of(model: nn.Module, optimiser: torch.optim.Optimizer) -> dict:
    return dict(zip(("model", "optimiser"), get_state_dict(model, optimiser), strict=True))


def resume(folder: Path, model: nn.Module, optimiser: torch.optim.Optimizer) -> int:
    """Return the last saved step. A save writes .metadata last, so a broken one has none."""
    step = max((int(path.parent.name) for path in folder.glob("[0-9]*/.metadata")), default=0)
    if step:
        state = state_of(model, optimiser)
        dcp.load(state, checkpoint_id=folder / str(step))
        set_state_dict(
            model, optimiser, model_state_dict=state["model"], optim_state_dict=state["optimiser"]
        )
    return step


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--checkpoints", type=Path, required=True, help="a folder that all ranks see"
    )
    parser.add_argument("--text", type=Path, default=Path(__file__).parent.parent / "LICENSE")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--repo", help=hub.REPO_HELP)
    return parser.parse_args()


def main() -> None:
    options = parse()
    text = torch.tensor(list(options.text.read_bytes()))
    if len(text) <= CONTEXT:
        sys.exit(f"{options.text} has {len(text)} bytes; it needs more than {CONTEXT}")
    ar, device = hub.load(options.repo)
    first, size = dist.get_rank() == 0, dist.get_world_size()
    if BATCH % size:
        sys.exit(f"{size} ranks do not divide the batch of {BATCH}")

    torch.manual_seed(0)
    model, mesh = LanguageModel(), init_device_mesh(device.type, (size,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    done = resume(options.checkpoints, model, optimiser)
    if first:
        print(f"starting after step {done}, on {size} ranks", flush=True)

    for step in range(done + 1, options.steps + 1):
        batch = batch_of(step, text).to(device)
        loss = F.cross_entropy(model(batch[:, :-1]), batch[:, 1:].flatten())
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        if step % options.save_every == 0 or step == options.steps:
            dcp.save(state_of(model, optimiser), checkpoint_id=options.checkpoints / str(step))
            mean = ar.all_reduce(loss.detach(), op="avg").item()
            if first:
                print(f"step {step}: loss {mean:.3f}, saved", flush=True)
    if first:
        print(f"calls by route: {ar.stats()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
