"""The "neuron" backend of torch.distributed, over gloo."""

import os

import torch
import torch.distributed as dist

from .device import NeuronTensor, runtime

_KEPT = torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.bool, torch.complex64
_SUMMING = "allreduce", "reduce_scatter", "broadcast"

calls = []  # (collective, asyncOp)
sent = []  # The bytes of each call's input, once it is cast.


def _host(x):
    if not isinstance(x, NeuronTensor) and not runtime.dispatching:
        raise RuntimeError("the neuron backend takes neuron tensors")
    if x.numel() == 0:
        raise RuntimeError("tensors cannot be empty")
    return getattr(x, "host", x)


def _narrowed(x):
    """Other dtypes are cast by value: fp64 to fp32, and all the rest to int32."""
    target = torch.float32 if x.dtype == torch.float64 else torch.int32
    return x.contiguous().to(x.dtype if x.dtype in _KEPT else target, copy=True)


def _land(out, result):
    """Writing to a strided view shifts all of its storage by the view's offset."""
    out.copy_(result)
    if (offset := out.storage_offset()) and not out.is_contiguous():
        storage = out.new_empty(0).set_(out.untyped_storage())
        storage[offset:] = storage[:-offset].clone()


def _run(name, start, out, x):
    """The chip has no integer arithmetic for collectives, so it computes in fp32."""
    x = _narrowed(x)
    in_floats = name in _SUMMING and not (x.is_floating_point() or x.is_complex())
    result = out.new_empty(out.shape, dtype=torch.float32 if in_floats else x.dtype)
    start(result, x.to(result.dtype)).wait()
    out.copy_(result.double().clamp(-(2**31), 2**31 - 1).int() if in_floats else result)


class _Work(dist.Work):
    """`wait` orders the stream, and does not hold the host."""

    def __init__(self, landing=None):
        super().__init__()
        self.landing = landing

    def wait(self, timeout=None):
        if self.landing:
            runtime.enqueue(self.landing)
        self.landing = None
        return True


class NeuronGroup(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        if not dist.is_initialized():
            assert not runtime.started, "the Neuron runtime was started before init_process_group"
            assert "LOCAL_RANK" in os.environ, "LOCAL_RANK chooses the NeuronCore"
        runtime.started = True
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._register_backend(torch.device("neuron"), self.BackendType.CUSTOM, self.gloo)
        self._set_default_backend(self.BackendType.CUSTOM)

    def getBackendName(self):
        return "neuron"

    def allreduce(self, tensors, opts):
        def start(result, x):
            return self.gloo.allreduce([result.copy_(x)], opts)

        return self._submit("allreduce", start, *tensors, *tensors, opts)

    def broadcast(self, tensors, opts):
        def start(result, x):  # The real one also sums with zeros, which turns -0.0 into 0.0.
            return self.gloo.allreduce([result.copy_(x) if root else result.zero_()])

        root = self.rank() == opts.rootRank
        return self._submit("broadcast", start, *tensors, *tensors, opts)

    def all_gather_single(self, out, x, opts):
        return self._submit("allgather", self.gloo._allgather_base, out, x, opts)

    def allgather(self, outs, xs, opts):
        (parts,), (x,) = outs, xs
        whole = x.new_empty(self.size() * x.numel())
        self.all_gather_single(whole, x.flatten(), opts).wait()
        for part, gathered in zip(parts, whole.chunk(self.size()), strict=True):
            part.copy_(gathered.view(x.shape))
        return _Work()

    def reduce_scatter_single(self, out, x, opts):
        def start(result, x):
            return self.gloo._reduce_scatter_base(result, x, opts)

        return self._submit("reduce_scatter", start, out, x, opts)

    def all_gather_single_coalesced(self, outs, xs, opts):
        return self.all_gather_single(*outs, *xs, opts)

    def reduce_scatter_single_coalesced(self, outs, xs, opts):
        return self.reduce_scatter_single(*outs, *xs, opts)

    def all_to_all_single(self, out, x, out_splits, splits, opts):
        def start(result, x):
            return self.gloo.alltoall_base(result, x, out_splits, splits)

        size, ours = self.size(), dist.get_process_group_ranks(self)
        if size not in (2, 4, 8, 16) and size % 32:
            raise RuntimeError(f"unsupported world size {size}")
        others = [rank for rank in range(dist.get_world_size()) if rank not in ours]
        if any(first % size for first in (ours[0], *others[::size])):
            raise RuntimeError("replica group start ranks must be multiples of world size")
        return self._submit("alltoall", start, out, x, opts)

    # Their names before torch 2.13.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts):
        if self.size() != dist.get_world_size():
            raise RuntimeError("the neuron backend has no barrier on a subgroup")
        runtime.drain()
        self.gloo.barrier().wait()
        return _Work()

    def _submit(self, name, start, out, x, opts):
        """With asyncOp, nothing promises a result before `wait`, so there is none."""
        if dist.get_world_size() % self.size():
            raise RuntimeError("Cannot create global replica groups: world_size not divisible")
        calls.append((name, opts.asyncOp))
        in_a_graph = not isinstance(x, NeuronTensor)
        out, x = _host(out), _host(x)
        result = torch.empty_like(out)
        sent.append(x.numel() * (x.element_size() if x.dtype in _KEPT else 4))
        runtime.enqueue(lambda: _run(name, start, result, x))
        work = _Work(lambda: _land(out, result))
        if in_a_graph or not opts.asyncOp:
            work.wait()
        if in_a_graph:  # What follows reads CPU tensors, which do not wait for the stream.
            runtime.drain()
        return work


dist.Backend.register_backend("neuron", NeuronGroup, devices=["neuron"])
