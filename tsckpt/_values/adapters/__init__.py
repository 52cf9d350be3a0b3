"""What is particular to each framework. No adapter imports its framework: the user's program has.

One for tensors has `owns(value)`, which goes by the value's attributes, and `to_numpy(value)`.
"""

from typing import Any

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.types import Array
from tsckpt._values.adapters import generic, jax_arrays, pytorch, pytorch_shards, tensorflow
from tsckpt._values.adapters.local import Local


def to_numpy(value: Any) -> Array:
    """Without a copy where the memory allows it. Raises whatever the framework does."""
    adapter = pytorch if pytorch.owns(value) else tensorflow if tensorflow.owns(value) else generic
    array: Array = adapter.to_numpy(value)
    return array


def localise(value: Any) -> Local:
    """What this process holds of a tensor."""
    if pytorch.is_tensor(value):
        return pytorch_shards.localise(value)
    if jax_arrays.is_array(value):
        return jax_arrays.localise(value)
    return Local([(None, value)])


def pin(value: Any) -> None:
    """For a caller that keeps what `to_numpy` gave, after it has returned to the user."""
    if pytorch.owns(value):
        pytorch.pin(value)


def writable_view(value: Any) -> Array:
    """The tensor's own memory."""
    if not pytorch.owns(value):
        raise InvalidArgumentError(
            f"a value of type {type(value).__name__} cannot be filled in place; "
            "give a NumPy array, a PyTorch tensor or a JAX array, or use like="
        )
    return pytorch.writable_view(value)


def note_change(value: Any) -> None:
    """Tells the value's framework that it is being filled through `writable_view`."""
    if pytorch.owns(value):
        pytorch.note_change(value)
