"""PyTorch's tensors."""

from typing import Any

from tsckpt._core.types import Array
from tsckpt._values.adapters import generic


def owns(value: Any) -> bool:
    return hasattr(value, "resolve_conj")


def to_numpy(value: Any) -> Array:
    """PyTorch exports no gradients, and no sign flips that it has put off."""
    return generic.to_numpy(value.detach().resolve_conj().resolve_neg())
