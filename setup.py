"""Builds the native core. It needs no torch, and the package installs without it."""

import sys
from glob import glob

from setuptools import Extension, setup

core = Extension(
    "all_reduce_hbm._core",
    sources=sorted(glob("all_reduce_hbm_cpu/*.cpp")),
    depends=sorted(glob("all_reduce_hbm_cpu/*.h")),
    extra_compile_args=[
        "-std=c++17",
        "-O3",
        "-g0",
        "-ffp-contract=off",  # A fused multiply-add rounds differently.
        "-fno-math-errno",
        "-fno-exceptions",
        "-fvisibility=hidden",
    ],
    language="c++",
    py_limited_api=True,
    optional=True,
)

setup(
    ext_modules=[core] if sys.platform == "linux" else [],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
