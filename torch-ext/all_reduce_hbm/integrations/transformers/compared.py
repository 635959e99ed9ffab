"""The source of transformers that the tests have compared the decoding kernels with.

The kernels repeat a decoder layer's arithmetic. If a release changed that, they would silently give
other tokens, so they run only for source whose hash is listed here. To admit a new release, add
the hashes that `all-reduce-hbm doctor` shows, and keep them if `pytest tests/decode` then passes.
"""

import ast
import functools
import hashlib
from pathlib import Path

# For each family: the hash of its source, and the releases of transformers that have it.
COMPARED: dict[str, dict[str, str]] = {
    "Llama": {"4827cf58c0f78aa2": "5.25.1 to 5.27.1"},
    "Mistral": {"1c0a156dd18c9646": "5.25.1 to 5.27.1"},
    "Qwen2": {"02e7148e8caccd0e": "5.25.1 to 5.27.1"},
    "Qwen3": {"9e29235e4cfda883": "5.25.1 to 5.27.1"},
}
_SHARED = {  # The definitions that every family's layer runs, by file.
    "activations.py": ["SiLUActivation.forward"],
    "integrations/sdpa_attention.py": [
        *("sdpa_attention_forward", "repeat_kv", "pack_gqa", "use_gqa_in_sdpa"),
    ],
    "modeling_layers.py": ["GradientCheckpointingLayer"],
    "utils/deprecation.py": ["deprecate_kwarg"],
}


@functools.cache
def source_hash(family: str, package: Path) -> str:
    """The hash of the code that a step of `family` runs, in the transformers folder `package`.

    It is taken from the text, since bytecode and syntax trees differ between versions of Python.
    """
    own = [f"{family}{part}.forward" for part in ("RMSNorm", "MLP", "Attention", "DecoderLayer")]
    own += ["rotate_half", "apply_rotary_pos_emb"]
    files = {"models/{0}/modeling_{0}.py".format(family.lower()): own, **_SHARED}
    try:
        text = "\n".join(_definitions(package / file, tuple(files[file])) for file in files)
    except OSError:
        return "missing"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@functools.cache
def _definitions(file: Path, paths: tuple[str, ...]) -> str:
    """Their lines with their decorators, but without docstrings, comment lines and empty lines."""
    lines = (text := file.read_text(encoding="utf-8")).split("\n")
    tree, numbers = ast.parse(text), set[int]()
    for path in paths:
        for found in _named(tree, path):
            first = min(node.lineno for node in (found, *found.decorator_list))
            numbers.update(range(first, (found.end_lineno or first) + 1))
            for node in ast.walk(found):
                if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                    numbers -= set(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    kept = (lines[number - 1] for number in sorted(numbers))
    return "\n".join(line for line in kept if line.strip() and not line.lstrip().startswith("#"))


def _named(tree: ast.Module, path: str) -> list[ast.FunctionDef | ast.ClassDef]:
    """Every definition of a path such as "LlamaMLP.forward", even one under an `if`."""
    outer, _, name = path.rpartition(".")
    scopes = _named(tree, outer) if outer else [tree]
    nodes = (node for scope in scopes for node in ast.walk(scope))
    return [n for n in nodes if isinstance(n, (ast.FunctionDef, ast.ClassDef)) and n.name == name]
