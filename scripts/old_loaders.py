"""Old versions of `kernels` import this folder, named after the repo, in place of the variant."""

import importlib.util
import json
import sys
from pathlib import Path

_variant = Path(__file__).parent.parent
_name = json.loads((_variant / "metadata.json").read_text())["id"] + "_old_loader"

if _name not in sys.modules:
    _spec = importlib.util.spec_from_file_location(_name, _variant / "__init__.py")
    assert _spec is not None
    assert _spec.loader is not None
    sys.modules[_name] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[_name])

__all__ = sys.modules[_name].__all__
globals().update({name: getattr(sys.modules[_name], name) for name in __all__})
