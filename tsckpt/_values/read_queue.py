"""What the handlers need of an open checkpoint, and how they describe memory to it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from tsckpt._core.dtypes import DType
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import Box, Shape
from tsckpt._core.types import Array
from tsckpt._values.pieces import Piece, box_of_piece

Thunk: TypeAlias = Callable[[], Any]  # returns a value once the reads are done

HOST = "cpu"


class Memory(NamedTuple):
    """Where the elements of an array lie. Two tied weights have the same."""

    device: str
    address: int
    shape: Shape
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, array: Array) -> "Memory":
        return cls(HOST, array.ctypes.data, array.shape, array.strides, array.dtype)

    def bounds(self) -> tuple[int, int]:
        """Return the address of its first byte, and the one after its last."""
        reaches = [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(reach for reach in reaches if reach < 0)
        return low, low + sum(map(abs, reaches)) + self.dtype.itemsize


class DeviceArray(Protocol):
    """An array on an accelerator, which is filled through a buffer on the host."""

    shape: Shape
    itemsize: int
    can_pin: bool  # whether its `new_buffer` gives pinned memory

    def new_buffer(self, size: int) -> Any:
        """Allocate a host buffer, which other arrays may use too."""

    def stage(self, box: Box, buffer: Any, offset: int) -> tuple[Array, Callable[[], object]]:
        """Return a place in the buffer for a box, and the function that uploads it from there."""


class ReadQueue(Protocol):
    """Collects reads, to make them together later. A `box` of None is the whole tensor."""

    path: str

    def describe(self, name: str) -> tuple[Shape, DType]:
        """Return a tensor's shape and dtype, or raise `TensorNotFoundError`."""

    def canonical_name(self, name: str) -> str:
        """Return the first name under which the same bytes are stored."""

    def read(self, name: str, box: Box | None, take: Callable[[Array], object]) -> None:
        """Read into a new array, and pass that to `take`."""

    def array(self, name: str, convert: Callable[[Array], Any] | None = None) -> Thunk:
        """Read a whole tensor into a new array."""

    def scalars(self, names: list[str]) -> Thunk:
        """Read tensors of one element each, into a list of Python's numbers and bytes."""

    def fill(self, name: str, box: Box | None, out: Array) -> None:
        """Read into an array that exists."""

    def upload(self, name: str, box: Box | None, out: DeviceArray, memory: Memory | None) -> None:
        """Read into an array on an accelerator."""

    def expect_copy(self, name: str, box: Box | None, memory: Memory) -> None:
        """Note that other code will copy a tensor there, so that shared memory is checked."""

    def require_stored(self, name: str) -> None:
        """Raise unless the files are large enough for the tensor. Call it before allocating."""

    def run_now(self, plan: Callable[["ReadQueue"], Thunk]) -> Any:
        """Make the reads that `plan` asks a new reader for, and return its value."""


def require_match(
    reads: ReadQueue,
    name: str,
    shape: Shape,
    dtype: DType,
    piece: Piece | None,
    whose: str = "into",
) -> Box | None:
    """Check a template's shape and dtype against a stored tensor, and return a piece's box."""
    stored_shape, stored_dtype = reads.describe(name)
    box = None
    if piece is not None:
        box, shape = box_of_piece(piece, shape), piece.shape
    # An empty object array is of no type in particular.
    if shape != stored_shape or (
        dtype is not stored_dtype and not dtype.kind == stored_dtype.kind == "O"
    ):
        raise InvalidArgumentError(difference((stored_shape, stored_dtype), (shape, dtype), whose))
    return box


def difference(stored: tuple[Shape, DType], own: tuple[Shape, DType], whose: str = "into") -> str:
    """Say how a template differs from the stored tensor."""
    return (
        f"it is stored as {stored[1].name} {stored[0]}, but {whose} has {own[1].name} {own[0]}; "
        "nothing is cast"
    )
