"""The oldest supported release of each framework. .ci/oldest-frameworks tests with these."""

import functools
import re
import sys

from tsckpt._core.errors import UnimplementedError

OLDEST = {  # by package: its usual name, and the release
    "torch": ("PyTorch", (2, 5)),
    "jax": ("JAX", (0, 7)),
    "flax": ("Flax", (0, 11)),
    "lightning": ("Lightning", (2, 4)),
    "lightning_fabric": ("Lightning", (2, 4)),
    "transformers": ("transformers", (4, 57)),
}


def require_supported(package: str) -> None:
    """Raise if the program has imported a release of that package that is too old."""
    if version := getattr(sys.modules.get(package), "__version__", None):
        _require_from_oldest(package, str(version))


@functools.cache
def _require_from_oldest(package: str, version: str) -> None:
    name, oldest = OLDEST[package]
    if tuple(map(int, re.findall("[0-9]+", version)[:2])) < oldest:
        needed = f"{name} {oldest[0]}.{oldest[1]} or later"
        raise UnimplementedError(f"tsckpt needs {needed}, but this is {version}; upgrade it")
