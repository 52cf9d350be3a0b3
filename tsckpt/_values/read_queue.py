"""The interface through which handlers queue reads from a checkpoint.

A handler reads nothing itself. It queues reads and returns a thunk, a function that produces the
value once all reads are done. `_restore/reads.py` implements the queue.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from tsckpt._core.dtypes import DType
from tsckpt._core.slices import Box, Shape
from tsckpt._core.types import Array

Thunk: TypeAlias = Callable[[], Any]  # call it only after the queued reads are done

HOST = "cpu"


class Memory(NamedTuple):
    """The location and layout of an array's elements. It is equal for two tied weights."""

    device: str
    address: int
    shape: Shape
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, array: Array) -> "Memory":
        return cls(HOST, array.ctypes.data, array.shape, array.strides, array.dtype)

    def bounds(self) -> tuple[int, int]:
        """Return the address of the first byte, and the address after the last."""
        reaches = [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(reach for reach in reaches if reach < 0)
        return low, low + sum(map(abs, reaches)) + self.dtype.itemsize


class DeviceArray(Protocol):
    """An array on an accelerator, which is filled through a buffer on the host."""

    shape: Shape
    itemsize: int
    can_pin: bool  # whether `new_buffer` returns pinned memory

    def new_buffer(self, size: int) -> Any:
        """Allocate a host buffer, which other arrays may use too."""

    def stage(self, box: Box, buffer: Any, offset: int) -> tuple[Array, Callable[[], object]]:
        """Return a view of the buffer to read `box` into, and the function that uploads it."""


class ReadQueue(Protocol):
    """Collects reads, to run them together later. A `box` of None means the whole tensor."""

    path: str

    def has(self, name: str) -> bool:
        """Return whether there is a tensor of that name."""

    def describe(self, name: str) -> tuple[Shape, DType]:
        """Return a tensor's shape and dtype, or raise `TensorNotFoundError`."""

    def canonical_name(self, name: str) -> str:
        """Return the first of the names that share this tensor's stored bytes."""

    def read(self, name: str, box: Box | None, take: Callable[[Array], object]) -> None:
        """Queue a read into a new array, which is then passed to `take`."""

    def array(self, name: str, convert: Callable[[Array], Any] | None = None) -> Thunk:
        """Queue a read of a whole tensor into a new array, to which `convert` is applied."""

    def scalars(self, names: list[str]) -> Thunk:
        """Queue reads of scalar tensors. The thunk returns a list of Python numbers and bytes."""

    def fill(self, name: str, box: Box | None, out: Array) -> None:
        """Queue a read into an existing array. If that is of another float type, it casts."""

    def upload(self, name: str, box: Box | None, out: DeviceArray, memory: Memory | None) -> None:
        """Queue a read into an array on an accelerator, which casts as `fill` does."""

    def expect_copy(self, name: str, box: Box | None, memory: Memory) -> None:
        """Declare that other code will copy a tensor to `memory`, so that overlaps are checked."""

    def require_stored(self, name: str) -> None:
        """Raise unless the files are large enough for the tensor. Call it before allocating."""

    def run_now(self, plan: Callable[["ReadQueue"], Thunk]) -> Any:
        """Call `plan` with a new queue, run its reads at once, and return its thunk's value."""
