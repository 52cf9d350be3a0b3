"""One module for each framework whose tensors NumPy cannot simply take. None imports its framework.

An adapter has `owns(value)`, which goes by the value's attributes, and `to_numpy(value)`.
"""

from typing import Any

from tsckpt._core.types import Array
from tsckpt._values.adapters import generic, pytorch, tensorflow

_ADAPTERS = (pytorch, tensorflow)


def to_numpy(value: Any) -> Array:
    """Without a copy where the memory allows it. Raises whatever the framework does."""
    adapter = next((adapter for adapter in _ADAPTERS if adapter.owns(value)), generic)
    array: Array = adapter.to_numpy(value)
    return array
