"""Rules of the source that import-linter cannot see. Each check is also shown to fail."""

import ast
from pathlib import Path

import pytest
import torch
from torch.distributed import ProcessGroup, Work
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import all_reduce_hbm as ar
from all_reduce_hbm.routes.base import ROUTES

PACKAGE = Path(ar.__file__).parent
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


OBJECTS = [
    *(torch.Tensor, DTensor, ProcessGroup, Work, DeviceMesh),
    *(torch.nn.Linear(1, 1), torch.optim.SGD([torch.ones(1)])),
]
ON_TORCHS_OBJECTS = {name for each in OBJECTS for name in dir(each) if is_private(name)}


def private_uses(tree):
    """Private names that are imported from torch, or that one of torch's objects has.

    A name in a string counts too. A class's own attribute, on `self`, does not.
    """
    roots, own = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)) and not getattr(node, "level", 0):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if path[0] == "torch":
                    roots.add(alias.asname or alias.name.split(".")[0])
                    yield from filter(is_private, path)
        elif isinstance(node, ast.FunctionDef):
            own.add(f"self.{node.name}")
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            own.update([text] if (text := ast.unparse(node)).startswith("self.") else [])
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            text = ast.unparse(node)
            if text.split(".")[0] in roots or (node.attr in ON_TORCHS_OBJECTS and text not in own):
                yield node.attr
        elif isinstance(node, ast.Constant) and node.value in ON_TORCHS_OBJECTS:
            yield node.value


@pytest.mark.parametrize(
    "text",
    [
        "from torch._C import fork",
        "import torch.distributed as dist; dist.distributed_c10d._world",
        "x._base",
        "module._forward_hooks",
        "self._modules",
        "group._get_backend(device)",
        "getattr(module, '_parameters')",
    ],
)
def test_a_private_name_is_found(text):
    assert list(private_uses(ast.parse(text)))


def test_every_private_torch_name_is_in_one_folder():
    found = {str(path): names for path, tree in TREES.items() if (names := {*private_uses(tree)})}
    assert not {path: names for path, names in found.items() if not path.startswith("_torch/")}


def compared_routes(tree):
    """Comparisons with the name of a route."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.Compare, ast.MatchValue)):
            named = {item.value for item in ast.walk(node) if isinstance(item, ast.Constant)}
            if named & set(ROUTES):
                yield ast.unparse(node)


@pytest.mark.parametrize(
    "text", ["route.name == 'shm'", "backend.route in ('nki', 'dist')", "settings.x != 'staged'"]
)
def test_a_comparison_of_routes_is_found(text):
    assert list(compared_routes(ast.parse(text)))


def test_only_the_routes_and_their_reports_ask_which_route_they_hold():
    others = {path: tree for path, tree in TREES.items() if path.parts[0] not in ("routes", "cli")}
    assert not {path: found for path, tree in others.items() if (found := [*compared_routes(tree)])}


def test_the_trainium_route_is_literal():
    """In its code, and not just in a comment."""
    tree = TREES[Path("routes/neuron/route.py")]
    imports = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    calls = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    wanted = "from nkilib.experimental.collectives.collectives import all_reduce_hbm_kernel"
    assert wanted in imports
    assert "wrap_nki(all_reduce_hbm_kernel)" in calls
