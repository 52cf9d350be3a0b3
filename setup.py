"""Compiles the kernels. Everything else about the package is in pyproject.toml."""

import os
from pathlib import Path

from Cython.Build import cythonize
from Cython.Compiler import Options
from setuptools import Extension, setup

# Python binds every symbol as it loads a module, and nothing throws through a kernel. So stubs for
# lazy binding, and tables for unwinding, would only take room.
LEAN = ["-g0", "-fno-plt", "-fno-asynchronous-unwind-tables"]
# Most of a kernel's code calls Python, and gains nothing from being inlined, aligned or reordered.
LEAN += ["-DCYTHON_INLINE=", "-fno-align-functions", "-fno-align-jumps", "-fno-schedule-insns2"]
# These loop over bytes. For the others, -O3 would only be larger, and -Os slower.
VECTORIZED = {"_copy", "_crc32c", "_floats", "_shuffle", "_wire"}
Options.docstrings = False  # the kernels are private, so theirs are read only in the source


def flags_for(source: Path) -> list[str]:
    if "-fsanitize" in os.getenv("CFLAGS", ""):
        return []
    return ["-O3" if source.stem in VECTORIZED else "-O2", *LEAN]


kernels = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [source.as_posix()],
        include_dirs=["tsckpt/_kernels"],
        depends=[header.as_posix() for header in Path("tsckpt").rglob("*.h")],
        define_macros=[
            ("Py_LIMITED_API", "0x030B0000"),
            ("CYTHON_COMPRESS_STRINGS", "0"),  # the wheel is compressed as a whole
            ("CYTHON_PEP489_MULTI_PHASE_INIT", "0"),  # NumPy allows only one interpreter anyway
        ],
        extra_compile_args=flags_for(source),
        py_limited_api=True,
    )
    for source in sorted(Path("tsckpt").rglob("*.pyx"))
]

setup(
    ext_modules=cythonize(
        kernels,
        build_dir="build",
        compiler_directives={
            "language_level": 3,
            "cdivision": True,
            "auto_pickle": False,
            "binding": False,  # or every module would carry its own type of function
        },
    ),
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
