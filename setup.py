"""Compiles the kernels. Everything else about the package is in pyproject.toml."""

import os
from pathlib import Path

from Cython.Build import cythonize
from Cython.Compiler import Options
from setuptools import Extension, setup

# Python binds every symbol as it loads a module, so stubs for lazy binding would only take room.
OPTIMIZE = ["-O3", "-g0", "-fno-plt"]
Options.docstrings = False  # the kernels are private, so theirs are read only in the source

kernels = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [source.as_posix()],
        include_dirs=["tsckpt/_kernels"],
        depends=[header.as_posix() for header in Path("tsckpt").rglob("*.h")],
        # The wheel is compressed as a whole, so no module needs code to decompress its strings.
        define_macros=[("Py_LIMITED_API", "0x030B0000"), ("CYTHON_COMPRESS_STRINGS", "0")],
        extra_compile_args=[] if "-fsanitize" in os.getenv("CFLAGS", "") else OPTIMIZE,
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
