"""Tensor operations on a sharded weight, against the same on the whole one."""

import copy
import math
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.testing import assert_close

import all_reduce_hbm as ar
from families import full
from oracle import data
from support import device, taking


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(6, 2 * width), nn.Linear(width, 6)
        self.head = nn.Linear(6, width)

    def forward(self, x):
        return self.head(self.down(F.glu(self.up(x))))


def trained(width):
    """A whole model and a sharded one, with gradients. Its weights have every placement."""
    torch.manual_seed(0)
    whole = Gated(width)
    plan = {"up": "packed_colwise", "down": "rowwise", "head": "colwise_gather_output"}
    sharded = ar.parallelize(copy.deepcopy(whole), plan=plan)
    for model, where in [(whole, "cpu"), (sharded, device())]:
        model.to(where)(data(0, (5, 6)).to(where)).square().sum().backward()
    return whole, sharded


def like(x, seed=1):
    return data(seed, tuple(x.shape)).to(x.device)


def assign(x, index, value):
    x[index] = value
    return x


# Each takes a tensor and another that may have the same shape.
OPERATIONS = [
    lambda x, y: x + y,
    lambda x, y: x * like(x),
    lambda x, y: like(x) - x,
    lambda x, y: x.abs(),
    lambda x, y: x.double().float(),
    lambda x, y: x.clone(),
    lambda x, y: x.detach(),
    lambda x, y: x.data,
    lambda x, y: x * x[0],
    lambda x, y: x / (1 + x.norm(dim=-1, keepdim=True)),
    lambda x, y: torch.where(x > 0, x, y),
    lambda x, y: torch.zeros_like(x) + y.sum(),
    lambda x, y: x.norm(),
    lambda x, y: x.norm(1),
    lambda x, y: x.norm(math.inf),
    lambda x, y: x.norm(3),
    lambda x, y: x.sum(),
    lambda x, y: x.mean(0),
    lambda x, y: x.std(),
    lambda x, y: x.amax(-1),
    lambda x, y: x.flatten().argmax(),
    lambda x, y: x.flatten().topk(3).values,
    lambda x, y: x.cumsum(0),
    lambda x, y: x.softmax(0),
    lambda x, y: x.flip(0),
    lambda x, y: x.roll(1, 0),
    lambda x, y: x.tril(),
    lambda x, y: x @ x.mT,
    lambda x, y: torch.cat([x, y]),
    lambda x, y: torch.stack([x, x]),
    lambda x, y: x.t(),
    lambda x, y: x[1:],
    lambda x, y: x[-1],
    lambda x, y: x[..., ::2],
    lambda x, y: x.reshape(-1),
    lambda x, y: x[None],
    lambda x, y: x.chunk(2)[-1],
    lambda x, y: x.unbind()[1],
    lambda x, y: x[[0, -1]],
    lambda x, y: x[x > 0],
    lambda x, y: x.diagonal(),
    lambda x, y: x.mul_(0.5),
    lambda x, y: x.add_(y),
    lambda x, y: x.copy_(like(x, 2)),
    lambda x, y: x.zero_().add_(1),
    lambda x, y: x.clamp_(-0.2, 0.2),
    lambda x, y: x.lerp_(y, 0.3),
    lambda x, y: x.normal_(),
    lambda x, y: x.masked_fill_(x > 0, 2),
    lambda x, y: x.tril_(),
    lambda x, y: assign(x, -1, 3),
    lambda x, y: assign(x, x < 0, 1),
    lambda x, y: assign(x, [0, -1], 2),
    lambda x, y: x.fill_diagonal_(7),
    lambda x, y: like(x).add_(x),
    lambda x, y: x.addcmul_(y, y),
    lambda x, y: torch.add(like(x), 1, out=x),
    lambda x, y: torch.cumsum(like(x), 0, out=x),
    lambda x, y: torch._foreach_mul([x, y], 2)[0],
    lambda x, y: torch._foreach_norm([x, y])[1],
    lambda x, y: torch._foreach_add_([x], [like(x)])[0],
    lambda x, y: torch._foreach_add_([like(x)], [x])[0],
    lambda x, y: torch.tensor(x.tolist()),
    lambda x, y: torch.tensor(float(x.sum())),
    lambda x, y: copy.deepcopy(x.detach()),
    lambda x, y: x.new_ones(2) * len(x) + x.numel(),
    lambda x, y: torch.tensor(torch.equal(x, y)),
    lambda x, y: x.t_(),
]


def operands(model):
    return [x for parameter in model.parameters() for x in (parameter, parameter.grad)]


def agrees(width, route, count):
    done = 0
    for seed in range(count):
        with taking(route):
            draw, pools = random.Random(seed), [operands(model) for model in trained(width)]
        with torch.inference_mode() if seed % 5 == 4 else torch.no_grad():
            for _ in range(12):
                operation, size = draw.choice(OPERATIONS), len(pools[0])
                first = size - 1 if draw.random() < 0.5 else draw.randrange(size)
                alike = [i for i, x in enumerate(pools[0]) if x.shape == pools[0][first].shape]
                second = draw.choice([i for i in alike if i == first or i < 12])
                done += applied(operation, pools, first, second, seed)
            for index, (expected, ours) in enumerate(zip(*pools, strict=True)):
                ours = full(ours).clone().cpu()
                assert_close(
                    ours, expected, atol=1e-4, rtol=1e-3, equal_nan=True, msg=f"{seed}: {index}"
                )
    assert done > 9 * count


def applied(operation, pools, first, second, seed):
    """Returns whether it ran. Ours may refuse only to change a shape in place."""
    whole, ours = pools
    try:
        torch.manual_seed(seed)
        operation(whole[first].clone(), whole[second].clone())
    except (RuntimeError, IndexError, TypeError, ValueError):
        return False
    if whole[first].untyped_storage().data_ptr() == whole[second].untyped_storage().data_ptr():
        second = None  # torch leaves the result of an overlap open.
    results = []
    for pool in (ours, whole):
        torch.manual_seed(seed)
        try:
            results.append(
                operation(pool[first], pool[first].clone() if second is None else pool[second])
            )
        except RuntimeError as error:
            if pool is ours and "before sharding" in str(error):
                return False
            raise
    if results[1].is_floating_point():
        ours.append(results[0])
        whole.append(results[1])
    else:
        assert torch.equal(results[0].cpu(), results[1])
    return True


@pytest.mark.parametrize(
    ("route", "size", "width", "count"),
    [
        ("shm", 2, 8, 20),
        ("shm", 3, 7, 20),
        ("shm", 4, 5, 20),  # torch.chunk would leave a rank with nothing, so these stay whole.
        ("dist", 2, 7, 10),
        pytest.param("shm", 2, 8, 60, marks=pytest.mark.slow),
        pytest.param("shm", 3, 7, 40, marks=pytest.mark.slow),
        pytest.param("shm", 3, 8, 150, marks=pytest.mark.slow),
    ],
)
def test_random_sequences_of_operations_give_the_whole_tensors_results(
    on, route, size, width, count
):
    on(route, size, agrees, width, route, count)


def spellings(width):
    whole, sharded = trained(width)
    for measure in [
        lambda m: nn.utils.get_total_norm(m.parameters()).item(),
        lambda m: nn.utils.get_total_norm([p.grad for p in m.parameters()], 1, foreach=True).item(),
        lambda m: sum(p.grad.data.norm().item() ** 2 for p in m.parameters()),
        lambda m: float(sum((p**2).sum() for p in m.parameters()).detach()),
        lambda m: torch.cat([p.grad.view(-1) for p in m.parameters()]).norm().item(),
        lambda m: nn.utils.parameters_to_vector(m.parameters()).abs().max().item(),
        lambda m: float(m.down.weight.detach().numpy().sum()),
        lambda m: sum(p.numel() for p in m.parameters()),
    ]:
        assert measure(sharded) == pytest.approx(measure(whole), rel=1e-4)
    for model in (whole, sharded):
        x = data(1, (5, 6))
        grads = torch.autograd.grad(model(x).square().sum(), model.head.weight, create_graph=True)
        model.zero_grad()
        (grads[0].square().sum() + model.up.weight.norm()).backward(inputs=[model.up.weight])
    assert_close(full(sharded.up.weight.grad), whole.up.weight.grad)
    assert_close(*(torch.func.grad(lambda x, m=m: m(x).sum())(x) for m in (whole, sharded)))


@pytest.mark.parametrize(("size", "width"), [(2, 8), (3, 7)])
def test_a_norm_or_sum_is_the_whole_one_however_it_is_spelt(on, size, width):
    on("shm", size, spellings, width)


def leaves_the_dispatcher():
    whole, sharded = trained(8)
    weight = sharded.share_memory().head.weight.data
    assert weight.to_local().is_shared()
    for x in (weight, weight[1]):
        with pytest.raises(RuntimeError, match="no one rank holds its memory"):
            torch.from_dlpack(x)
        with pytest.raises(RuntimeError, match="Have every rank load"):
            dist.broadcast(x, 0)
        with pytest.raises(ValueError, match="read-only"):
            x.numpy()[0] = 0
    torch.manual_seed(dist.get_rank())
    drawn = torch.randn_like(weight)
    torch.manual_seed(0)
    assert torch.equal(drawn, torch.randn(weight.shape))
    dist.all_reduce(weight)
    assert_close(weight.full_tensor(), 2 * whole.head.weight.data)


def test_what_would_take_a_part_for_the_whole_outside_torchs_operators_is_refused(on):
    on("shm", 2, leaves_the_dispatcher)


def in_compiled_code():
    def reads(x, weight):
        return (x @ weight.T).logsumexp(-1).sum() + F.linear(x, weight).sum() + weight.norm()

    def edits(weight):
        weight[-1].zero_()
        weight.mul_(2)

    found = []
    for model in trained(8):
        torch.compiler.reset()
        weight = model.head.weight
        torch.compile(reads, backend="aot_eager")(data(1, (5, 6)), weight).backward()
        with torch.no_grad():
            torch.compile(edits, backend="aot_eager")(weight)
        found.append((full(weight), full(weight.grad)))
    assert_close(*found)


@pytest.mark.slow
def test_compiled_code_reads_and_edits_the_whole_weight(on):
    on("shm", 2, in_compiled_code)


def stock_and_ours():
    """Where the first of a pair starts to hold, DTensor no longer needs that part of our class."""
    mesh, ones = DeviceMesh.from_group(dist.group.WORLD, "cpu"), torch.ones(8, 8)
    layer = ar.ColumnParallelLinear(8, 8)
    found = []
    for x in (distribute_tensor(ones.clone(), mesh, [Shard(0)]), layer.weight.detach().copy_(ones)):
        assert isinstance(x, DTensor)
        assert (x.shape, x.placements, x.to_local().shape) == ((8, 8), (Shard(0),), (4, 8))
        sums = x.norm().item() == pytest.approx(8)
        x.data[5].zero_()
        writes = not x.full_tensor()[5].any()
        torch.manual_seed(0)
        draws = len(nn.init.normal_(x).full_tensor().unique(dim=0)) == 8
        x.data = x.double()
        converts = x.to_local().dtype == torch.float64
        try:
            mixes = torch.equal(full(x * ones), x.full_tensor())
        except RuntimeError:
            mixes = False
        found.append((sums, writes, draws, converts, mixes))
    assert found == [(False,) * 5, (True,) * 5], found


def test_what_dtensor_itself_gets_wrong(on):
    on("shm", 2, stock_and_ours)


def stock_packed_shard():
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    ours = trained(8)[1].up.weight
    holder, expected = nn.Module(), ours.full_tensor().detach()
    holder.weight = nn.Parameter(
        distribute_tensor(expected.clone(), ours.device_mesh, ours.placements)
    )
    assert torch.equal(holder.weight.to_local(), ours.to_local())
    assert len(holder.weight.__create_chunk_list__()) == 1 < len(ours.__create_chunk_list__())
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(holder, {"weight": expected.clone()}, options=options)
    assert not torch.equal(holder.weight.to_local(), ours.to_local())


def test_what_dtensor_itself_gets_wrong_of_a_packed_shard(on):
    on("shm", 2, stock_packed_shard)
