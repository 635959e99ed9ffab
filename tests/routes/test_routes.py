"""One behaviour on every route: each test here runs every operation on each of them.

The answers come from one process's autograd over all ranks' inputs.
"""

import contextlib
import itertools
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import all_reduce_hbm as ar
from oracle import data
from support import device, direct_calls, shared, taking

WIDTH = 8


class Case(NamedTuple):
    kind: str  # Of the world.
    size: int
    route: str
    rows: int = 12  # Neuron tensors reach the kernels only with 128 for each rank.
    shares: bool = False  # Whether the inputs come from ar.empty.

    def route_of(self, call):
        lacking = {"staged": ("all_to_all", "broadcast"), "nki": ("avg", "max", "broadcast")}
        return "dist" if call in lacking.get(self.route, ()) else self.route

    def taking(self, call):
        return taking(self.route_of(call)) if call else taking()

    def inputs(self, *batch):
        """It also moves the weight, which a transform or a graph would wrap if it did so."""
        WEIGHTS[device().type] = WEIGHTS["cpu"].to(device())
        return [self.placed(data(peer, (*batch, self.rows, WIDTH))) for peer in range(self.size)]

    def placed(self, x):
        return shared(x) if self.shares else x


every_route = pytest.mark.parametrize(
    "case",
    [
        pytest.param(Case("shm", 3, "shm"), id="shm"),
        pytest.param(Case("tiny", 3, "shm", shares=True), id="shared"),
        pytest.param(Case("staged", 3, "staged"), id="staged"),
        pytest.param(Case("dist", 3, "dist"), id="dist"),
        pytest.param(Case("shm", 1, "local"), id="local"),
        pytest.param(Case("nki", 4, "nki", 512), id="nki", marks=pytest.mark.neuron),
        pytest.param(Case("nki", 2, "dist"), id="dist on neuron", marks=pytest.mark.neuron),
    ],
)


class Operation(NamedTuple):
    ours: object
    whole: object  # Every rank's result, from every rank's input.
    forward: str  # What it sends each way.
    backward: str | None = None
    alike: bool = False  # Whether all ranks go on alike, so that the loss counts once.
    takes_out: bool = False


WEIGHTS = {"cpu": torch.arange(WIDTH * 12.0).view(WIDTH, 12).sin()}


def weight(like):
    """It is the same on all ranks."""
    return WEIGHTS[like.device.type]


def to_all(function):
    return lambda xs: [function(xs)] * len(xs)


def normed(h):
    return h * (h * h).mean(-1, keepdim=True).add(1e-6).rsqrt() * weight(h)[:, 0]


def with_options(function, **given):
    return lambda x, **options: function(x, **given, **options)


total = to_all(sum)
OPERATIONS = {
    "all_reduce": Operation(ar.all_reduce, total, "sum", None, True, True),
    "in place": Operation(
        lambda x: ar.all_reduce(y := x.contiguous() * 1, out=y), total, "sum", None, True
    ),
    "3-D": Operation(
        lambda x: ar.all_reduce(x[None]), to_all(lambda xs: sum(xs)[None]), "sum", None, True
    ),
    "NkiAllReduce": Operation(lambda x: ar.NkiAllReduce.apply(x), total, "sum", None, True),
    "avg": Operation(
        with_options(ar.all_reduce, op="avg"),
        to_all(lambda xs: sum(xs) / len(xs)),
        "avg",
        None,
        True,
        True,
    ),
    "gather_from_group": Operation(
        ar.gather_from_group, to_all(lambda xs: torch.cat(xs, -1)), "gather", None, True, True
    ),
    "all_gather": Operation(ar.all_gather, to_all(torch.cat), "gather", "sum", takes_out=True),
    "all_gather, dim 1": Operation(
        with_options(ar.all_gather, dim=1),
        to_all(lambda xs: torch.cat(xs, 1)),
        "gather",
        "sum",
        takes_out=True,
    ),
    "reduce_scatter": Operation(
        ar.reduce_scatter, lambda xs: sum(xs).chunk(len(xs)), "sum", "gather", takes_out=True
    ),
    "reduce_scatter avg": Operation(
        lambda x: ar.reduce_scatter(x @ weight(x), dim=-1, op="avg"),
        lambda xs: (sum(xs) @ weight(xs[0]) / len(xs)).chunk(len(xs), -1),
        "avg",
        "gather",
    ),
    "all_to_all": Operation(
        ar.all_to_all,
        lambda xs: [torch.cat([x.chunk(len(xs))[r] for x in xs]) for r in range(len(xs))],
        "all_to_all",
        "all_to_all",
        takes_out=True,
    ),
    "gathered product": Operation(
        lambda x: ar.all_gather_matmul(x, [weight(x)], return_a=False)[1][0],
        to_all(lambda xs: torch.cat(xs) @ weight(xs[0])),
        "gather",
        "sum",
    ),
    "gathered factor": Operation(
        lambda x: ar.all_gather_matmul(x, [weight(x)])[0], to_all(torch.cat), "gather", "sum"
    ),
    "scattered product": Operation(
        lambda x: ar.matmul_reduce_scatter(x, weight(x)),
        lambda xs: (sum(xs) @ weight(xs[0])).chunk(len(xs)),
        "sum",
        "gather",
    ),
    "rmsnorm": Operation(
        lambda x: ar.all_reduce_rmsnorm(x, None, weight(x)[:, 0])[0],
        to_all(lambda xs: normed(sum(xs))),
        "sum",
        alike=True,
    ),
    "rmsnorm's residual": Operation(
        lambda x: ar.all_reduce_rmsnorm(x, None, weight(x)[:, 0])[1], total, "sum", alike=True
    ),
}
WITHOUT_GRADIENT = {
    "max": Operation(
        with_options(ar.all_reduce, op="max"),
        to_all(lambda xs: torch.stack(xs).amax(0)),
        "max",
        takes_out=True,
    ),
    "broadcast": Operation(
        with_options(ar.broadcast, src=0), to_all(lambda xs: xs[0]), "broadcast", takes_out=True
    ),
}
ALL = {**OPERATIONS, **WITHOUT_GRADIENT}


def same(ours, expected, name):
    assert_close(
        ours.detach().cpu(),
        expected.detach(),
        atol=1e-4,
        rtol=1e-4,
        msg=lambda text: f"{name}: {text}",
    )


def expected_of(case, operation, after=lambda y: y):
    """This rank's input, result, upstream gradient and gradient, for after(operation(sin(x)))."""
    rank, xs = dist.get_rank(), [x.requires_grad_() for x in case.inputs()]
    ys = [after(y) for y in operation.whole([x.sin() for x in xs])]
    sources = [0] if operation.alike else range(case.size)
    upstreams = [
        data(peer, ys[0].shape[::-1], seed=1).permute(*reversed(range(ys[0].ndim)))
        for peer in sources
    ]
    torch.autograd.backward(ys[: len(upstreams)], upstreams)
    upstream = upstreams[0 if operation.alike else rank].to(device())
    return xs[rank].detach().to(device()), ys[rank], upstream, xs[rank].grad


def layouts(x):
    yield x
    yield x.T.contiguous().T
    yield x.new_empty((*x.shape, 2))[..., 1].copy_(x)
    yield x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
    yield torch.nn.Parameter(x)


def values(case):
    rank, xs = dist.get_rank(), case.inputs()
    for name, operation in ALL.items():
        for x in layouts(xs[rank].to(device())):
            with torch.no_grad(), case.taking(operation.forward):
                results = [operation.ours(x) for _ in range(2)]  # The second finds it bound.
            for y in results:
                same(y, operation.whole(xs)[rank], name)
                assert y.is_contiguous(), name
                assert y._base is None, name
                y.zero_()
            assert torch.equal(x.cpu(), xs[rank]), name


def from_ar_empty(case):
    rank, xs = dist.get_rank(), case.inputs()
    for name, operation in ALL.items():
        x, expected = shared(xs[rank].to(device())), operation.whole(xs)[rank]
        assert type(x) is type(torch.empty(1, device=device()))
        assert x.device.type == device().type
        before = case.shares and direct_calls()
        with case.taking(operation.forward):
            same(operation.ours(x), expected, name)
            if operation.takes_out:
                out = ar.empty(expected.shape, device=device())
                same(operation.ours(x, out=out), expected, name)
                assert not case.shares or direct_calls() > before, name
        assert torch.equal(x.cpu(), xs[rank]), name


@every_route
def test_tensors_from_ar_empty(on, case):
    on(case.kind, case.size, from_ar_empty, case)


@every_route
def test_values_from_any_strides_are_new_contiguous_tensors(on, case):
    on(case.kind, case.size, values, case)


def kinds_of_tensor(case):
    """All have one shape, so none may run as what was bound for another."""
    xs = case.inputs()
    x, expected = xs[dist.get_rank()].to(device()), sum(xs)
    with torch.inference_mode():
        inferred = x.clone()
    kinds = [(each, expected) for each in (*layouts(x), inferred, x.clone().requires_grad_())]
    kinds += [(x.sign().bfloat16(), sum(each.sign() for each in xs).bfloat16())]
    kinds += [(x[:1].expand_as(x), expected[:1].expand_as(expected))]
    kinds += [(x._neg_view(), -expected)]
    kinds += [(torch._efficientzerotensor(x.shape), expected * 0)] * x.is_cpu
    modes = torch.enable_grad, torch.no_grad, torch.inference_mode
    for mode, (given, answer) in itertools.product(modes * 2, kinds + kinds[::-1]):
        with mode(), case.taking("sum"):
            y = ar.all_reduce(given)
            assert y.requires_grad == (given.requires_grad and torch.is_grad_enabled())
        same(y, answer, f"{given.stride()}, {given.dtype}, {mode.__name__}")
    for other in (xs[0].to_sparse(), xs[0].to_sparse_csr(), xs[0].to_mkldnn()):
        with taking(), pytest.raises(TypeError, match="dense tensors only"):
            ar.all_reduce(other)
    with taking():
        assert ar.all_reduce(xs[0].to("meta")).is_meta


@every_route
def test_tensors_of_one_shape_are_told_apart(on, case):
    on(case.kind, case.size, kinds_of_tensor, case)


def gradients(case):
    for name, operation in OPERATIONS.items():
        x, expected, upstream, grad = expected_of(case, operation)

        def step(x, operation=operation):
            return operation.ours(x.sin())

        for reentrant in (None, False, True):
            leaf = x.detach().requires_grad_()
            with case.taking(operation.forward):
                y = (
                    step(leaf)
                    if reentrant is None
                    else checkpoint(step, leaf, use_reentrant=reentrant)
                )
            with case.taking(operation.backward) if reentrant is None else contextlib.nullcontext():
                y.backward(upstream)
            same(y, expected, name)
            same(leaf.grad, grad, name)


@every_route
def test_gradients_with_and_without_checkpointing(on, case):
    on(case.kind, case.size, gradients, case)


def edited(y):
    y += 1
    return y.mul_(3)


def edits(case):
    for name, operation in OPERATIONS.items():
        x, expected, upstream, grad = expected_of(case, operation, lambda y: edited(y.clone()))
        with case.taking(operation.forward):
            y = edited(operation.ours(x.requires_grad_().sin()))
        y.backward(upstream)
        same(y, expected, name)
        same(x.grad, grad, name)
    for name, operation in ALL.items():
        with torch.no_grad():
            y = operation.ours(x)
        residual = torch.ones_like(y, requires_grad=True)
        y += residual
        y.sum().backward()
        assert (residual.grad.cpu() == 1).all(), name


class Subclass(torch.Tensor):
    pass


def edits_of_a_subclass(case):
    for name, operation in OPERATIONS.items() if device().type == "cpu" else ():
        x, expected, upstream, grad = expected_of(case, operation, lambda y: edited(y.clone()))
        with case.taking(operation.forward):
            y = edited(operation.ours(x.requires_grad_().sin().as_subclass(Subclass)))
        assert type(y) is Subclass, name
        y.backward(upstream)
        same(y, expected, name)
        same(x.grad, grad, name)


def edits_beside_a_saved_use(case):
    """A fused operation's backward needs the very tensor that it also returns."""
    x = case.inputs()[dist.get_rank()].to(device())
    w = weight(x)
    for pair in (
        lambda x, w: ar.all_reduce_rmsnorm(x, x, w[:, 0])[::-1],
        lambda x, w: (lambda a, products: (a, products[0]))(*ar.all_gather_matmul(x, [w])),
    ):
        grads = []
        for edit in (edited, lambda y: edited(y.clone())):
            leaves = x.detach().requires_grad_(), w.detach().requires_grad_()
            returned, other = pair(*leaves)
            grads.append(torch.autograd.grad(edit(returned).sum() + other.square().sum(), leaves))
        for ours, expected in zip(*grads, strict=True):
            same(ours, expected.cpu(), "a saved result")


@every_route
def test_results_can_be_edited_in_place(on, case):
    on(case.kind, case.size, edits, case)
    on(case.kind, case.size, edits_of_a_subclass, case)
    on(case.kind, case.size, edits_beside_a_saved_use, case)


def outputs(case):
    rank, xs = dist.get_rank(), case.inputs()
    for name, operation in [item for item in ALL.items() if item[1].takes_out] * 2:
        x, expected = case.placed(xs[rank].to(device(), copy=True)), operation.whole(xs)[rank]
        wide = torch.full((*expected.shape, 2), 99.0).to(device())
        with case.taking(operation.forward):
            first = operation.ours(x)
            for out in (case.placed(torch.empty_like(first)), wide[..., 0]):
                version = out._version
                assert operation.ours(x * 2, out=out) is out
                assert out._version > version, name
                same(out, expected * 2, name)
            for place in (0, rank):  # The smaller of the two lies in the larger.
                both = case.placed(x.new_empty(max(x.numel(), first.numel())))
                parts = [both.chunk(len(both) // y.numel()) for y in (x, first)]
                source, out = (chunks[place % len(chunks)] for chunks in parts)
                operation.ours(source.view(x.shape).copy_(x), out=out.view(first.shape))
                same(out.view(first.shape), expected, name)
            if first.shape == x.shape:
                assert operation.ours(x, out=x) is x
                same(x, expected, name)
        same(first, expected, name)
        assert (wide.cpu()[..., 1] == 99).all(), name
        if name in OPERATIONS:
            x, expected, upstream, grad = expected_of(case, operation)
            operation.ours(x.requires_grad_().sin(), out=torch.empty_like(first)).backward(upstream)
            same(x.grad, grad, name)


@every_route
def test_out_may_be_strided_or_share_memory_with_the_input(on, case):
    on(case.kind, case.size, outputs, case)


def transforms(case):
    rank, batches = dist.get_rank(), case.inputs(2)
    for name, operation in OPERATIONS.items():
        x, expected, upstream, grad = expected_of(case, operation)

        def loss(x, operation=operation, upstream=upstream):
            return ((y := operation.ours(x.sin())) * upstream).sum(), y

        with taking(
            *{case.route_of(call) for call in (operation.forward, operation.backward) if call}
        ):
            ours, y = torch.func.grad(loss, has_aux=True)(x)
        same(y, expected, name)
        same(ours, grad, name)
        per_sample, _ = torch.vmap(torch.func.grad(loss, has_aux=True))(torch.stack([x, x]))
        same(per_sample, torch.stack([grad, grad]), name)
    for name, operation in ALL.items():
        expected = torch.stack(
            [operation.whole(list(xs))[rank] for xs in zip(*batches, strict=True)]
        )
        same(torch.vmap(operation.ours)(batches[rank].to(device())), expected, name)
    escaped = []
    torch.func.grad(lambda x: escaped.append(x * 1) or x.sum())(x)
    for function in (ar.all_reduce, ar.NkiAllReduce.apply):
        same(function(escaped[0]), sum(case.inputs()), "a tensor that outlived its transform")
    grad = torch.func.grad(lambda x: ar.copy_to_group(x).sum() * (rank + 1))(x)
    assert (grad.cpu() == sum(range(case.size + 1))).all()


def gradients_outside_vmap(case):
    """Inside vmap, no tensor says that it requires grad."""
    for name, operation in OPERATIONS.items():
        x, expected, upstream, grad = expected_of(case, operation, lambda y: edited(y.clone()))
        batch = torch.stack([x, x]).requires_grad_()
        with case.taking(operation.forward):
            y = torch.vmap(lambda x, operation=operation: edited(operation.ours(x.sin())))(batch)
        y.backward(torch.stack([upstream, upstream]))
        same(y[1], expected, name)
        same(batch.grad[1], grad, name)
    for operation in WITHOUT_GRADIENT.values():
        with pytest.raises(RuntimeError, match="no gradient rule"):
            torch.vmap(operation.ours)(batch).sum().backward()
    normed, hidden = torch.vmap(lambda x: ar.all_reduce_rmsnorm(x, None, weight(x)[:, 0]))(batch)
    (edited(hidden) + normed).sum().backward()

    torch.manual_seed(0)
    whole, leaf = torch.nn.Sequential(torch.nn.Linear(WIDTH, 12), torch.nn.Linear(12, 2)), batch
    layers = torch.nn.Sequential(
        ar.ColumnParallelLinear.from_linear(whole[0]), ar.RowParallelLinear.from_linear(whole[1])
    ).to(device())
    summed = (whole[1].weight @ whole[0].weight).sum(0).expand(leaf.shape)
    same(torch.autograd.grad(torch.vmap(layers)(leaf).sum(), leaf)[0], summed, "layers")
    same(torch.func.grad(lambda x: torch.vmap(layers)(x).sum())(leaf), summed, "layers")


@pytest.mark.slow
@every_route
def test_torch_func(on, case):
    on(case.kind, case.size, transforms, case)
    on(case.kind, case.size, gradients_outside_vmap, case)


def launches():
    """What the Neuron stand-in has run; nothing counts the calls of a graph on that device."""
    from torch_neuronx import nki_hop

    return len(getattr(nki_hop, "launches", ()))


@contextlib.contextmanager
def in_graphs():
    """A compiled graph hands the Neuron stand-in the CPU tensors that its own tensors wrap."""
    stand_in = getattr(torch, "neuron", None)
    with mock.patch.object(stand_in or mock.Mock(), "dispatching", True, create=True):
        yield


@in_graphs()
def compiled(case):
    rank, xs = dist.get_rank(), case.inputs()
    cases = [
        expected_of(case, operation, lambda y: edited(y.clone()))
        for operation in OPERATIONS.values()
    ]

    def step(leaves, x):
        results = [edited(o.ours(leaf.sin())) for o, leaf in zip(OPERATIONS.values(), leaves)]  # noqa: B905
        return results, [operation.ours(x) for operation in WITHOUT_GRADIENT.values()]

    torch.compiler.reset()
    leaves, on_cpu = [x.requires_grad_() for x, *_ in cases], device().type == "cpu"
    before = None if on_cpu else launches()
    with taking(*{case.route_of(o.forward) for o in ALL.values() if on_cpu}):
        graph = torch.compile(step, fullgraph=True, backend="aot_eager")
        results, others = graph(leaves, xs[rank].to(device()))
    if before:
        assert (launches() > before) == (case.route == "nki")
    torch.autograd.backward(results, [upstream for _, _, upstream, _ in cases])
    for name, y, (leaf, expected, _, grad) in zip(OPERATIONS, results, cases, strict=True):
        same(y, expected, name)
        same(leaf.grad, grad, name)
    for (name, operation), y in zip(WITHOUT_GRADIENT.items(), others, strict=True):
        same(y, operation.whole(xs)[rank], name)


@every_route
@pytest.mark.slow
def test_compile(on, case):
    on(case.kind, case.size, compiled, case)


class SumsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return ar.all_reduce(grad)


# Its backward is the one that must not be lost, and the identity would pass for all_reduce's.
COPIES = {"copy_to_group": ar.copy_to_group, "a user's Function": SumsItsGradient.apply}


@in_graphs()
def compiled_with_wrappers(case):
    """torch.compile round checkpoints, torch.func and a user's Function."""
    names = "all_reduce", "all_gather", "scattered product", "rmsnorm"
    names += ("NkiAllReduce",) * (torch.__version__ >= "2.12")  # Before, Dynamo fails on it.
    operations = {name: OPERATIONS[name] for name in names}
    for name, copy in COPIES.items():
        operations[name] = Operation(lambda x, copy=copy: copy(x) * 1, None, None)
    on_cpu = device().type == "cpu"

    def steps(xs):
        return [o.ours(x.sin()).sin() for o, x in zip(operations.values(), xs, strict=False)]

    def outcome(function, count):
        xs = [case.inputs(2)[dist.get_rank()].to(device()).requires_grad_() for _ in range(count)]
        ys = function(xs)
        return *ys, *torch.autograd.grad(sum(y.sum() for y in ys), xs)

    def own_gradients(xs):
        return torch.func.grad(lambda xs: sum(y.sum() for y in steps(xs)))([x[0] for x in xs])

    for wrapped, count, whole in [
        (
            lambda xs: checkpoint(steps, [x[0] for x in xs], use_reentrant=False),
            len(operations),
            True,
        ),
        (torch.vmap(steps), len(operations) - 1, on_cpu),  # The last has no setup_context.
        (own_gradients, len(operations) - 1, on_cpu),
    ]:
        torch.compiler.reset()
        graph = torch.compile(wrapped, backend="aot_eager", fullgraph=whole)
        for ours, eager in zip(outcome(graph, count), outcome(wrapped, count), strict=True):
            same(ours, eager.cpu(), wrapped.__name__)
        if not whole:
            torch.compiler.reset()
            with pytest.raises(RuntimeError, match="drop fullgraph=True"):
                outcome(torch.compile(wrapped, backend="aot_eager", fullgraph=True), count)


@in_graphs()
def one_graph_for_two_layers(case):
    def block(x):
        y = ar.all_gather(SumsItsGradient.apply(ar.copy_to_group(x)).sin())
        return ar.all_reduce(ar.reduce_scatter(y.sin()))

    for layer in (block, lambda x: checkpoint(block, x, use_reentrant=False)):
        torch.compiler.reset()
        x, grads = case.inputs()[dist.get_rank()].to(device()).requires_grad_(), []
        for run in (torch.compile(layer, backend="aot_eager", fullgraph=True), layer):
            grads += torch.autograd.grad(run(run(x * 1) / 16).sum() / 4**4, x)
        same(grads[0], grads[1].cpu(), "two layers")


@every_route
@pytest.mark.slow
def test_a_compiled_block_may_run_twice_before_its_backward(on, case):
    on(case.kind, case.size, one_graph_for_two_layers, case)


@every_route
@pytest.mark.slow
def test_compile_with_checkpoints_and_transforms_gives_the_eager_answer(on, case):
    on(case.kind, case.size, compiled_with_wrappers, case)


class IgnoresItsResult(torch.nn.Module):
    def forward(self, x):
        ar.all_reduce(x + 1)
        return x * 2


@in_graphs()
def exported(case):
    x = case.inputs()[dist.get_rank()].to(device())
    for strict in (False, True):
        program = torch.export.export(IgnoresItsResult(), (x,), strict=strict)
        assert "all_reduce_hbm.collective" in program.run_decompositions({}).graph_module.code


@every_route
@pytest.mark.slow
def test_export_keeps_a_call_whose_result_is_unused(on, case):
    on(case.kind, case.size, exported, case)


@in_graphs()
def unused_results(case):
    """A rank that dropped a call would pair its later ones with the wrong ones, or hang."""
    rank, xs, names = dist.get_rank(), case.inputs(), ["NkiAllReduce", "all_gather", "avg"]

    def step(x):
        results = [ALL[name].ours(x + index) for index, name in enumerate(names)]
        return ar.all_reduce(x * 7), results if rank else []

    for needs_grad in (False, True):
        torch.compiler.reset()
        x = xs[rank].detach().to(device()).requires_grad_(needs_grad)
        last, results = torch.compile(step, fullgraph=True, backend="aot_eager")(x)
        same(last, 7 * sum(xs), "the last call")
        for index, y in enumerate(results):
            same(y, ALL[names[index]].whole([x + index for x in xs])[rank], names[index])


@in_graphs()
def unused_in_a_checkpoint(case):
    """Only rank 0's backward needs the results. It must not send again for them."""
    rank, xs = dist.get_rank(), case.inputs()

    def block(x):
        results = [ALL[name].ours(x.sin()) for name in ("all_reduce", "NkiAllReduce", "avg")]
        return x.cos() if rank else sum(y.sin() for y in results)

    torch.compiler.reset()
    x = xs[rank].to(device()).requires_grad_()
    graph = torch.compile(
        lambda x: checkpoint(block, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    (grad,) = torch.autograd.grad(graph(x).sum(), x)
    same(ar.all_reduce(x.detach() * 7), 7 * sum(xs), "the next call")
    total = sum(x.sin() for x in xs)
    slope = 2 * total.cos() + (total / case.size).cos() / case.size
    same(grad, -xs[rank].sin() if rank else slope * xs[0].cos(), "the gradient")


@every_route
@pytest.mark.slow
def test_a_compiled_checkpoint_sends_once_though_one_rank_ignores_its_result(on, case):
    on(case.kind, case.size, unused_in_a_checkpoint, case)


@every_route
@pytest.mark.slow
def test_a_compiled_call_runs_though_one_rank_ignores_its_result(on, case):
    on(case.kind, case.size, unused_results, case)


def errors(case):
    """Only rank 0 makes the bad calls, each after a good one like it. So nothing may be sent."""
    xs = case.inputs()
    x = xs[dist.get_rank()].to(device())
    leaf, pair = x.detach().requires_grad_(), list(range(case.size))
    for options in ({}, {"ranks": pair}, {"op": "max"}):
        ar.all_reduce(x, **options)
    ar.all_gather(x, dim=1), ar.broadcast(x, 0)
    for error, message, call in [
        (TypeError, "must be a torch.Tensor", lambda: ar.all_reduce([1.0])),
        (TypeError, "integers", lambda: ar.all_reduce(x, [float(rank) for rank in pair])),
        (ValueError, "out of range", lambda: ar.all_reduce(x, [0, 9])),
        (ValueError, "op must be", lambda: ar.all_reduce(x, op=["sum"])),
        (ValueError, "lnc must be", lambda: ar.all_reduce(x, lnc=3)),
        (ValueError, "dim=True", lambda: ar.all_gather(x, dim=True)),
        (ValueError, "src=0.0", lambda: ar.broadcast(x, 0.0)),
        (ValueError, "out has shape", lambda: ar.all_gather(x, out=x[0])),
        (ValueError, "out has dtype", lambda: ar.all_to_all(x, out=x.int())),
        (ValueError, "partly overlaps", lambda: ar.broadcast(x[1:], 0, out=x[:-1])),
        (RuntimeError, "no gradient rule", lambda: ar.all_reduce(leaf, op="max")),
        (RuntimeError, "no gradient rule", lambda: ar.broadcast(leaf, 0)),
        (NotImplementedError, "forward-mode", lambda: torch.func.jvp(ar.all_reduce, (x,), (x,))),
    ]:
        if "overlaps" in message:
            ar.broadcast(x[1:], 0)
        if dist.get_rank() == 0:
            with taking(), pytest.raises(error, match=message):
                call()
    with case.taking("sum"):
        same(ar.all_reduce(x), sum(xs), "the next call")


@every_route
def test_bad_calls_are_refused_and_the_group_goes_on(on, case):
    on(case.kind, case.size, errors, case)
