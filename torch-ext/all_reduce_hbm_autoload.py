"""The entry points. Every `import torch`, vLLM and SGLang loads them, so they are outside the
package, and import it only when a program asks for it.
"""

import os


def load() -> None:
    if _is_set("ALL_REDUCE_HBM_REPLACE_GLOO"):
        from all_reduce_hbm.backend import replace_gloo

        replace_gloo()


def register_backend() -> None:
    """torch calls this when a program names the backend "shm" without importing the package."""
    import all_reduce_hbm  # noqa: F401  (Importing it registers the name.)


def load_in_vllm() -> None:
    _serve("vllm", "0.32 and 0.36")


def load_in_sglang() -> None:
    try:
        _serve("sglang", "1.0")
    except Exception as error:  # SGLang would only log it, and start without the plugin.
        raise SystemExit(str(error)) from error


def _serve(server: str, tested: str) -> None:
    if _is_set("ALL_REDUCE_HBM_SERVING"):
        from all_reduce_hbm.integrations.serving import plug_into

        plug_into(server, tested)


def _is_set(variable: str) -> bool:
    value = os.environ.get(variable, "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"{variable} is {value!r}; set it to 1 or 0")
    return value == "1"
