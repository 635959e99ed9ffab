"""The "neuron" backend of torch.distributed, over gloo."""

import os

import torch
import torch.distributed as dist

from .device import NeuronTensor, runtime

_NARROWED = {torch.float64: torch.float32, torch.int64: torch.int32}


def _host(x):
    if not isinstance(x, NeuronTensor) and not runtime.dispatching:
        raise RuntimeError("the neuron backend takes neuron tensors")
    if x.numel() == 0 or not x.is_contiguous():
        raise RuntimeError("the neuron backend takes no empty or strided tensor")
    return getattr(x, "host", x)


def _narrowed(x):
    host = _host(x)
    return host.to(_NARROWED[x.dtype]).to(x.dtype) if x.dtype in _NARROWED else host


def _finished(work):
    work.wait()
    return work


class NeuronGroup(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        if not dist.is_initialized():
            assert not runtime.started, "the Neuron runtime was started before init_process_group"
            assert "LOCAL_RANK" in os.environ, "LOCAL_RANK chooses the NeuronCore"
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._register_backend(torch.device("neuron"), self.BackendType.CUSTOM, self.gloo)

    def getBackendName(self):
        return "neuron"

    def allreduce(self, tensors, opts):
        return _finished(self.gloo.allreduce([_host(x).copy_(_narrowed(x)) for x in tensors], opts))

    def broadcast(self, tensors, opts):
        return _finished(self.gloo.broadcast([_host(x) for x in tensors], opts))

    def all_gather_single(self, out, x, opts):
        return _finished(self.gloo._allgather_base(_host(out), _narrowed(x), opts))

    def reduce_scatter_single(self, out, x, opts):
        return _finished(self.gloo._reduce_scatter_base(_host(out), _narrowed(x), opts))

    def all_gather_single_coalesced(self, outs, xs, opts):
        return self.all_gather_single(*outs, *xs, opts)

    def reduce_scatter_single_coalesced(self, outs, xs, opts):
        return self.reduce_scatter_single(*outs, *xs, opts)

    def all_to_all_single(self, out, x, out_splits, splits, opts):
        return _finished(
            self.gloo.alltoall_base(_host(out), _narrowed(x), out_splits, splits, opts)
        )

    def barrier(self, opts):
        if self.size() != dist.get_world_size():
            raise RuntimeError("the neuron backend has no barrier on a subgroup")
        return _finished(self.gloo.barrier())


dist.Backend.register_backend("neuron", NeuronGroup, devices=["neuron"])
