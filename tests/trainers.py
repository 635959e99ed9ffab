"""What the tests of Trainer and of trl's trainers share."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import all_reduce_hbm as ar
from all_reduce_hbm.tp.linear import Column
from families import tiny, tokens, with_lora
from support import taking

ROWS = [{"input_ids": row, "labels": row} for seed in range(7) for row in tokens(seed)][:13]


def model_for(sizes, lora=False, replicas=1):
    model = sharded(tiny("llama", **sizes), replicas)
    return with_lora(model) if lora else model


def sharded(model, replicas=1, **options):
    """Over `replicas` groups. In a process that runs alone, it stays whole."""
    if dist.is_initialized():
        shape = replicas, dist.get_world_size() // replicas
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
        ar.parallelize(model, mesh["tp"] if replicas > 1 else None, **options)
    return model


def route():
    return taking(*["shm"] * dist.is_initialized())


def files_of(folder):
    from safetensors.torch import load_file

    (weights,) = folder.glob("*.safetensors")
    optimiser = folder / "optimizer.pt"
    return load_file(weights), optimiser.exists() and torch.load(optimiser)["state"]


def arguments(folder, **changes):
    return {
        **{"output_dir": folder, "use_cpu": True, "report_to": [], "disable_tqdm": True},
        **{"max_steps": 4, "learning_rate": 1e-2, "adam_epsilon": 1e-3, "weight_decay": 0.1},
        **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "save_steps": 2},
        **{"logging_steps": 1, "per_device_eval_batch_size": 3, **changes},
    }


def logged(trainer, *names):
    history = trainer.state.log_history
    return [{name: float(entry[name]) for name in names if name in entry} for entry in history]


def assert_near(ours, expected):
    assert_close(ours, expected, atol=2e-4, rtol=2e-3)


@contextlib.contextmanager
def whole_logits():
    """Gives a list that grows each time that a sharded head builds logits for a backward."""
    calls, forward = [], Column.forward

    def counted(layer, input):
        calls.extend([layer] * (layer.gather_output and torch.is_grad_enabled()))
        return forward(layer, input)

    with mock.patch.object(Column, "forward", counted):
        yield calls
