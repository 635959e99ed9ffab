"""Rules of the source that import-linter cannot see."""

import ast
from pathlib import Path

import all_reduce_hbm as ar
from all_reduce_hbm.routes.base import ROUTES

PACKAGE = Path(ar.__file__).parent
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(tree):
    """Private names that are reached from `torch` or from something imported from it."""
    roots = set()
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)) and not getattr(node, "level", 0):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if path[0] == "torch":
                    roots.add(alias.asname or alias.name.split(".")[0])
                    yield from filter(is_private, path)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            on_torch = ast.unparse(node).split(".")[0] in roots
            if on_torch or hasattr(ar.collectives.Tensor, node.attr):
                yield node.attr


def test_every_private_torch_name_is_in_one_folder():
    found = {str(path): names for path, tree in TREES.items() if (names := [*private_uses(tree)])}
    assert {name.split("/")[0] for name in found} == {"_torch"}, found


def test_nothing_outside_the_routes_compares_route_names():
    """ "dist" is also a setting's value, and "shm" a backend's name. The CLI prints routes."""
    for path, tree in TREES.items():
        for node in ast.walk(tree) if path.parts[0] not in ("routes", "cli") else ():
            if isinstance(node, ast.Compare) and "backend" not in (text := ast.unparse(node)):
                named = {item.value for item in ast.walk(node) if isinstance(item, ast.Constant)}
                assert not named & set(ROUTES) or "settings" in text, f"{path}: {text}"


def test_the_trainium_route_is_literal():
    text = (PACKAGE / "routes" / "neuron" / "route.py").read_text()
    assert "nkilib.experimental.collectives.collectives import all_reduce_hbm_kernel" in text
    assert "wrap_nki(all_reduce_hbm_kernel)" in text
