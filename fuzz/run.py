"""Runs the fuzz targets under atheris, which tracks coverage in Python and in the kernels."""

import importlib
import pkgutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tsckpt"]):
    from fuzz import targets

    # Modules that are imported lazily would otherwise not be instrumented.
    for package in map(
        importlib.import_module,
        ["tsckpt._api", "tsckpt._restore", "tsckpt._formats", "tsckpt.tools"],
    ):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)

if __name__ == "__main__":
    corpus = Path("corpus")
    corpus.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        for number, data in enumerate(targets.starting_inputs(Path(folder))):
            (corpus / f"start-{number}").write_bytes(data)
        targets.disable_checksums(setattr)
        limits = ["-max_len=16384", "-timeout=10", "-malloc_limit_mb=256"]
        arguments = [sys.argv[0], str(corpus), *limits, *sys.argv[1:]]
        atheris.Setup(arguments, partial(targets.try_input, Path(folder)))
        atheris.Fuzz()
