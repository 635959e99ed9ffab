"""PyTorch's and transformers' own parallelism, unchanged, on the "shm" backend."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

from oracle import data
from support import taking
from tp.test_models import tiny, tokens


def models():
    torch.manual_seed(0)
    whole = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
    return whole, copy.deepcopy(whole)


def trains_alike(whole, parallel, own=lambda batch: batch):
    optimisers = [torch.optim.SGD(m.parameters(), 0.1, foreach=False) for m in (whole, parallel)]
    for step in range(3):
        batch = data(0, (4, 6, 8), seed=step)
        whole(batch).square().mean().backward()
        with taking("shm"):
            parallel(own(batch)).square().mean().backward()
            for optimiser in optimisers:
                optimiser.step()
                optimiser.zero_grad()
    for ours, theirs in zip(parallel.parameters(), whole.parameters(), strict=True):
        assert_close(ours.full_tensor() if hasattr(ours, "full_tensor") else ours, theirs)


def own_rows(batch):
    return batch.chunk(2)[dist.get_rank()]


def ddp():
    whole, model = models()
    with taking("shm"):
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    trains_alike(whole, model, own_rows)


def test_ddp(on):
    on("backend", 2, ddp)


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    (whole, model), mesh = models(), init_device_mesh("cpu", (2,))
    for module in (model[1], model[3], model):
        fully_shard(module, mesh=mesh)
    trains_alike(whole, model, own_rows)


def test_fsdp2(on):
    on("backend", 2, fsdp2)


def tensor_and_sequence():
    from torch.distributed.tensor import Replicate, Shard, parallel

    (whole, model), mesh = models(), init_device_mesh("cpu", (2,))
    plan = {
        "0": parallel.SequenceParallel(),
        "1": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "3": parallel.RowwiseParallel(output_layouts=Replicate()),
    }
    parallel.parallelize_module(model, mesh, plan)
    trains_alike(whole, model, lambda batch: batch.chunk(2, 1)[dist.get_rank()])


def test_dtensor_tensor_and_sequence_parallelism(on):
    on("backend", 2, tensor_and_sequence)


def data_by_tensor():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    (whole, model), mesh = models(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    fully_shard(parallel.parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
    trains_alike(whole, model, lambda batch: batch.chunk(2)[mesh["dp"].get_local_rank()])


def test_a_2_by_2_mesh(on):
    on("backend", 4, data_by_tensor)


def pipeline():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    (whole, model), rank = models(), dist.get_rank()
    own = slice(2 * rank, 2 * rank + 2)
    batch, target = data(0, (4, 8)), data(1, (4, 8))
    nn.functional.mse_loss(whole(batch), target).backward()
    stage = PipelineStage(model[own], rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, nn.functional.mse_loss)
    with taking("shm"):
        schedule.step(batch) if rank == 0 else schedule.step(target=target)
    with taking("shm"):
        square = sum(p.grad.square().sum() for p in model[own].parameters())
        dist.all_reduce(square)
    assert_close(
        [p.grad for p in model[own].parameters()], [p.grad for p in whole[own].parameters()]
    )
    assert_close(square, sum(p.grad.square().sum() for p in whole.parameters()))


def test_pipelining(on):
    on("backend", 2, pipeline)


def transformers_tp(folder):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 64}
    whole = tiny("mistral", **sizes, vocab_size=102).eval()
    whole.save_pretrained(folder)
    dist.barrier()
    model = AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=DistributedConfig(tp_size=2)
    )
    with taking("shm"), torch.no_grad():
        assert_close(model(tokens(0)).logits, whole(tokens(0)).logits, atol=1e-4, rtol=1e-4)
        generated = model.generate(tokens(0), max_new_tokens=8)
    assert torch.equal(generated, whole.generate(tokens(0), max_new_tokens=8))


@pytest.mark.slow
def test_transformers_tensor_parallelism(on, tmp_path):
    on("backend", 2, transformers_tp, tmp_path)
