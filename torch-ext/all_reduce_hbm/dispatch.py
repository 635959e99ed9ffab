"""The raw collective, below autograd: run a checked call now, or record it in a traced graph."""

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from .calls import Call
from .groups import Members
from .registry import communicator_of
from .replay import Options, remember
from .tensors import plain, writable


def is_traced(x: Tensor) -> bool:
    """Whether torch is watching the operators that run, or `x` has no data."""
    return (
        torch.compiler.is_compiling()
        or x.is_meta
        or isinstance(x, FakeTensor)
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
        or torch._C._is_tracing()
    )


def run(
    x: Tensor,
    members: Members,
    call: Call,
    out: Tensor | None = None,
    options: Options | None = None,
) -> Tensor:
    """Return the result, in `out` if given. With `options`, later calls can be replayed."""
    if not is_traced(x):
        return run_now(x, members, call, out, options)
    from . import tracing

    result = tracing.run(x, members, call)
    return result if out is None else out.copy_(result)


def run_now(
    x: Tensor,
    members: Members,
    call: Call,
    out: Tensor | None = None,
    options: Options | None = None,
) -> Tensor:
    communicator = communicator_of(members)
    source = plain(x)
    if out is None:
        result = communicator.run(call, source)
    elif writable(out):
        communicator.run(call, source, out.data)
        torch.autograd.graph.increment_version(result := out)
    else:
        result = out.copy_(communicator.run(call, source))
    if options is not None:
        remember(options, communicator, call, x, out, bumps=out is not None)
    return result
