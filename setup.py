"""Compiles rig/sparse/kernel.c. Everything else is in pyproject.toml."""

import hashlib
import platform
from pathlib import Path

from setuptools import Extension, setup

SOURCE = "rig/sparse/kernel.c"
INSTRUCTION_SETS = {"portable": []} | (
    {"avx2": ["-mavx2", "-mfma", "-mf16c"]} if platform.machine() == "x86_64" else {}
)

setup(
    # They are plain libraries for ctypes, so one wheel serves every Python. Without them the rig reads through torch.
    ext_modules=[
        Extension(
            f"rig.sparse._kernel_{name}",
            [SOURCE],
            define_macros=[("SOURCE_DIGEST", "sha256_" + hashlib.sha256(Path(SOURCE).read_bytes()).hexdigest())],
            extra_compile_args=[
                "-std=gnu11",
                "-O3",
                "-g0",
                "-fno-fast-math",
                "-fno-math-errno",
                "-ffp-contract=fast",
                *flags,
            ],
            libraries=["m"],
            optional=True,
            py_limited_api=True,
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}, "build_ext": {"force": True}},
)
