"""A plan: all that a read is to move, and where to, as data that is made before any of it moves."""

import abc
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from tsckpt._core.selection import Region
from tsckpt._core.types import Array
from tsckpt._kernels.engine._plan import Copy
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.workers import Task

# What a payload does: tasks, the progress of what it has done itself, and copies for the engine.
Work: TypeAlias = Iterator[Task | int | Copy]


class Payload(abc.ABC):
    """The elements of one stored slice. Making one reads nothing."""

    @abc.abstractmethod
    def read(self, region: Region, verify: bool) -> Work:
        """Fills the window. Its progress adds up to the window's bytes."""

    @abc.abstractmethod
    def verify(self) -> Work:
        """Reads it all, in bounded memory where it can, and raises if it is damaged."""

    def plain_bytes(self) -> ByteRange | None:
        """The elements, if the file holds them just as a little-endian array in C order would."""
        return None

    def stored_order(self, rank: int) -> list[int]:
        """Its axes, from the one whose steps are the longest in the file."""
        return list(range(rank))

    def as_copy(self, region: Region | None) -> Copy | None:
        """Reading the window, or with none, verifying, if that is known to need no decoding."""
        return None


class Extract(NamedTuple):
    """Elements to be looked up or decoded, or without a window, only to be checked."""

    tensor: str
    payload: Payload
    region: Region | None
    array_bytes: int


class Batch(abc.ABC):
    """Small tensors to be decoded whole, or checked, at far less cost than an extract for each."""

    @abc.abstractmethod
    def run(self, verify: bool) -> Iterator[int | Extract]:
        """Yields its progress, and an extract for each tensor that is damaged or unusual."""


class Plan(NamedTuple):
    """Running it fills the arrays, of which there is one for each request."""

    arrays: list[Array]
    copies: list[Copy]
    batches: list[Batch]
    extracts: list[Extract]
