"""The `torch.backends` entry point. Every `import torch` loads it, so it is outside the package."""

import os

VARIABLE = "ALL_REDUCE_HBM_REPLACE_GLOO"


def load() -> None:
    value = os.environ.get(VARIABLE, "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"{VARIABLE} is {value!r}; set it to 1 or 0")
    if value == "1":
        from all_reduce_hbm.backend import replace_gloo

        replace_gloo()
