"""The read plan: data that says which bytes go into which arrays. Making one reads no tensors."""

import abc
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from tsckpt._core.selection import Region
from tsckpt._core.types import Array
from tsckpt._kernels.engine._engine import Copy
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.workers import Task

# The steps of reading a payload. Each is a task for a thread, the progress of work that the
# iterator did itself, or a copy for the engine.
Work: TypeAlias = Iterator[Task | int | Copy]


class Payload(abc.ABC):
    """The stored elements of one tensor or slice. Constructing a payload reads nothing."""

    @abc.abstractmethod
    def read(self, region: Region, verify: bool) -> Work:
        """Yield the work that fills `region`. Its progress adds up to the region's bytes."""

    @abc.abstractmethod
    def verify(self) -> Work:
        """Yield the work that reads the whole payload, and raises if it is damaged.

        Memory use is bounded where the encoding allows.
        """

    def plain_bytes(self) -> ByteRange | None:
        """Return the payload's range if it is a little-endian array in C order, or else None."""
        return None

    def stored_order(self, rank: int) -> list[int]:
        """Return the axes in storage order, from the longest stride to the shortest."""
        return list(range(rank))

    def as_copy(self, region: Region | None) -> Copy | None:
        """Return a `Copy` that reads `region`, or None if decoding may be needed.

        With no region, the copy only verifies.
        """
        return None


class Extract(NamedTuple):
    """A region of a payload that needs a lookup or decoding. With no region, only a check."""

    tensor: str
    payload: Payload
    region: Region | None
    array_bytes: int


class Batch(abc.ABC):
    """Small tensors that are decoded whole, or verified, more cheaply than by an extract each."""

    @abc.abstractmethod
    def run(self, verify: bool) -> Iterator[int | Extract]:
        """Process the tensors. Yield progress, and an extract for each damaged or unusual one."""


class Plan(NamedTuple):
    """All the work of one read. Running it fills `arrays`, which has an array for each request."""

    arrays: list[Array]
    copies: list[Copy]
    batches: list[Batch]
    extracts: list[Extract]
