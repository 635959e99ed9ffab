"""A real `neuron` device type, whose tensors each wrap a CPU tensor."""

import contextlib
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

from .arithmetic import check_cast, compute
from .generator import Generator

aten = torch.ops.aten
_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ALLOCATING = aten.empty_like.default, aten.new_empty.default


class Runtime(Generator, _DummyBackendModule):
    """`torch.neuron`. Like the real one it has no `_initialized`, so a checkpoint does not even try
    to restore its random state, and recomputes dropout with another mask.
    """

    dispatching = False  # While set, CPU tensors stand for neuron ones.

    def __init__(self):
        super().__init__()
        self.stream, self.queued = ThreadPoolExecutor(1), deque()
        self.waits = []  # What would have held the host until the device had caught up.

    def enqueue(self, work):
        """Run `work`, which may touch only CPU tensors, after all that was queued before it."""
        self.queued.append(self.stream.submit(torch.inference_mode()(work)))

    def is_initialized(self):
        return self.started

    def is_available(self):
        self.started = True
        return True

    def device_count(self):
        self.started = True
        return 1

    def synchronize(self):
        self.waits.append("synchronize")
        self.drain()

    def drain(self):
        while self.queued:
            self.queued.popleft().result()

    def set_device(self, index):
        pass

    def empty_cache(self):
        pass

    def is_bf16_supported(self):
        return True

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


runtime = Runtime()
_setup_privateuseone_for_python_backend("neuron", runtime)


class NeuronTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            host.shape,
            host.stride(),
            host.storage_offset(),
            dtype=host.dtype,
            device="neuron:0",
        )
        tensor.host = host
        torch._C._set_neg(tensor, host.is_neg())
        return tensor

    def __repr__(self):
        runtime.drain()
        return f"NeuronTensor({self.host})"

    def tolist(self):
        runtime.synchronize()
        return self.host.tolist()

    @property
    def data(self):
        return super().data

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    def storage(self):
        """safetensors tells by its address which weights are tied."""
        return self.host.untyped_storage()

    def __reduce_ex__(self, protocol):
        """A file holds the values and the device's name, and nothing of this class."""
        arguments = self.detach().cpu(), self.dtype, str(self.device), self.requires_grad
        return torch._utils._rebuild_device_tensor_from_cpu_tensor, arguments

    def __tensor_flatten__(self):
        runtime.drain()  # A compiled graph works on the CPU tensor itself.
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return NeuronTensor(inner["host"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(FakeTensor, _adopted, (args, dict(kwargs or {})))
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        mixes = func in (aten.copy_.default, aten.index.Tensor)
        if not mixes and any(not isinstance(x, cls) and x.ndim for x in tensors):
            raise RuntimeError(f"{func} was given tensors on both neuron and the CPU")
        leaves = (kwargs.get("device") or torch.device("neuron")).type != "neuron"
        if kwargs.get("device") and not leaves:
            kwargs["device"] = torch.device("cpu")
        host_args, host_kwargs = tree_map_only(cls, lambda x: x.host, (args, kwargs))
        fetches = leaves or (func is aten.copy_.default and not isinstance(args[0], cls))
        if fetches or _READING & set(func.tags):
            runtime.waits.append(str(func))
        if leaves or not (func.is_view or func in _ALLOCATING):
            runtime.drain()
        if func is aten._to_copy.default and not leaves:
            check_cast(args[0].dtype, kwargs.get("dtype"))
        if func is aten.copy_.default and all(isinstance(x, cls) for x in args[:2]):
            check_cast(args[1].dtype, args[0].dtype)
        draws = torch.Tag.nondeterministic_seeded in func.tags and not is_fake(tensors[0])
        before, runtime.dispatching = runtime.dispatching, True
        try:
            with runtime.drawing() if draws else contextlib.nullcontext():
                result = compute(func, host_args, host_kwargs)
        finally:
            runtime.dispatching = before
        if func is aten.copy_.default:
            return args[0]
        if leaves:
            return result
        as_its_base = func.is_view and not args[0].is_inference()
        with torch.inference_mode(False) if as_its_base else contextlib.nullcontext():
            wrapped = tree_map_only(torch.Tensor, cls, result)
        return return_and_correct_aliasing(func, args, kwargs, wrapped)


# A real device's operators are C++, in which Dynamo starts no graph.
_frames = torch._C._dynamo.eval_frame
_frames.set_code_exec_strategy(
    NeuronTensor.__torch_dispatch__.__code__,
    _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP),
)


def _adopted(fake):
    """While Dynamo traces, a factory makes a bare fake tensor on this device."""
    return NeuronTensor(fake.cpu()) if fake.device.type == "neuron" else fake


def _factory(op):
    def make(*args, **kwargs):
        runtime.started = True
        return NeuronTensor(op(*args, **{**kwargs, "device": torch.device("cpu")}))

    return make


def _copy(source, target, non_blocking=False):
    runtime.drain()
    getattr(target, "host", target).copy_(getattr(source, "host", source))
    return target


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, *rest, **options):
    """Outside a compiled graph, the backward of attention forgets the forward's dropout."""

    def attend(p):
        composite = aten.scaled_dot_product_attention.default.decompose
        return composite(query, key, value, attn_mask, p, *rest, **options)

    dropped = attend(dropout_p)
    if not dropout_p or not dropped.requires_grad or is_fake(query):
        return dropped
    whole = attend(0.0)
    return dropped.detach() + (whole - whole.detach())


_library = torch.library.Library("aten", "IMPL")
_library.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
_library.impl("_copy_from", _copy, "PrivateUse1")
for _op in (
    *(aten.empty.memory_format, aten.empty_strided.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
):
    _library.impl(_op, _factory(_op), "PrivateUse1")

# A device that is written in Python has no allocator, which a DataLoader would use.
torch.Tensor.pin_memory = lambda x, device=None: x.clone()
# Nor can it hold a storage. So what was saved from the CPU stays there when a file is mapped to it.
torch.serialization.register_package(
    0, lambda storage: None, lambda storage, place: storage if place.startswith("neuron") else None
)
