"""A small residual model of plain modules, which is quicker to make than one of transformers'."""

import copy

import torch
from torch import nn

import all_reduce_hbm as ar
from oracle import data
from support import device

PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise", "head": "colwise_gather_output"}
ROUTES = ["shm", "dist", "nki"]


class Block(nn.Module):
    def __init__(self, width, inner, outer):
        super().__init__()
        self.up, self.inner = nn.Linear(8, width), nn.Dropout(inner)
        self.down, self.outer = nn.Linear(width, 8), nn.Dropout(outer)

    def forward(self, x):
        return self.outer(self.down(self.inner(self.up(x).tanh())))


class Small(nn.Module):
    def __init__(self, width=16, inner=0.0, outer=0.0):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, inner, outer) for _ in range(2))
        self.scale, self.head = nn.Parameter(1 + torch.rand(8)), nn.Linear(8, 6)
        self.call = lambda block, x: block(x)

    def forward(self, x):
        for block in self.blocks:
            x = x + self.call(block, x)
        return self.head(x * self.scale)


def small_pair(ranks=None, **options):
    """The whole model on the CPU, and the sharded one on the ranks' device."""
    torch.manual_seed(0)
    whole = Small(**options)
    return whole, ar.parallelize(copy.deepcopy(whole), ranks, plan=PLAN).to(device())


def batch(seed=0):
    return data(seed, (4, 8)).to(device())


def assert_equal_on_all_ranks(x):
    rows = ar.all_gather(x.detach().to(device())[None]).cpu()
    assert all(row.equal(rows[0]) for row in rows), rows
