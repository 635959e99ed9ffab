"""Dynamo and the tracers."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import checkpoint

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def no_entry_point(function: _Function) -> _Function:
    """Dynamo may trace through `function`, but starts no graph in it or in what it calls."""
    try:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(function.__code__, skip)
    except AttributeError:  # The public way is slower, and stops Dynamo from tracing through.
        return torch.compiler.disable(function)
    return function


def opaque(function: _Function) -> _Function:
    """`torch.compiler.disable`, without its import of Dynamo or its cost for each call."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return no_entry_point(function)


def never_compiled(cls: _Class) -> _Class:
    """Make a class's public methods `opaque`. C++ may call them between two compiled graphs."""
    for name, method in vars(cls).items():
        if inspect.isfunction(method) and not name.startswith("_"):
            opaque(method)
    return cls


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


@constant_when_compiled
def is_dynamo_in_a_backward() -> bool:
    root = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return root.output.current_tx.strict_checks_fn is not None


@constant_when_compiled
def is_dynamo_in_a_checkpoint() -> bool:
    """It also lets `saved_copy` into the graph. A decorator would import Dynamo for every user."""
    root = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    tracer: Any = root.output.current_tracer
    while tracer and "checkpoint" not in str(tracer.source_target):
        tracer = tracer.parent
    torch.compiler.allow_in_graph(saved_copy)
    return tracer is not None


def saved_copy(y: Tensor) -> Tensor:
    """A copy that a compiled checkpoint must save, so the backward never computes `y` again."""
    tracing: Any = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    copy = y.clone()
    if tracing and torch._C._current_graph_task_id() == -1:
        nodes = reversed(tracing.tracer.graph.nodes)
        clone = next(node for node in nodes if node.target is torch.ops.aten.clone.default)
        clone.meta["recompute"] = checkpoint.CheckpointPolicy.MUST_SAVE
    return copy


def keep_in_its_pass(op: Any) -> None:
    """Have a compiled graph run each call of an ordered operator once, in the pass that made it."""

    def marked(mode: Any, *arguments: Any) -> Any:
        """torch 2.10 takes a call in a Function's backward for part of the forward."""
        if torch._C._current_graph_task_id() != -1:
            torch.fx.traceback.get_current_meta().setdefault("partitioner_tag", "is_backward")
        return mode.__torch_dispatch__(*arguments)

    def saved(mode: Any, *arguments: Any) -> Any:
        """A checkpoint would repeat the call in the backward, without its place in the order."""
        policy = mode.policy_fn
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
            mode.policy_fn = lambda *_, **__: checkpoint.CheckpointPolicy.MUST_SAVE
        try:
            return mode.__torch_dispatch__(*arguments)
        finally:
            mode.policy_fn = policy

    op.register_torch_dispatch(checkpoint._CachingTorchDispatchMode, saved)
    if torch.__version__ < "2.12":
        op.register_torch_dispatch(torch._subclasses.functional_tensor.FunctionalTensorMode, marked)
