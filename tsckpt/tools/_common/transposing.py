"""Provides a view of an open checkpoint in which some tensors have their axes reversed."""

from collections.abc import Mapping

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._core.dtypes import DType
from tsckpt._core.selection import Region
from tsckpt._core.slices import Box
from tsckpt._formats.reader import FormatReader, OpaqueTensor, ReadOptions
from tsckpt._kernels.encoding._index import Entry
from tsckpt._kernels.engine._engine import Copy
from tsckpt._transfer.plan import Payload, Work
from tsckpt._values.patterns import Globs, Patterns
from tsckpt.tools._common.names import Aliases


def transposed_view(
    aliases: Aliases, patterns: Patterns, new_names: Mapping[str, str]
) -> Checkpoint:
    """Return a view that transposes the tensors whose old or new name matches a pattern.

    Only the tensors in `new_names` are considered. With no patterns, this returns the checkpoint
    itself. The view is valid as long as the original is open.
    """
    if not (globs := Globs(patterns)):
        return aliases.checkpoint
    names = {old for old, new in new_names.items() if globs.match(*aliases.names_of(old), new)}
    globs.require_all_matched(aliases.checkpoint.path)
    return Checkpoint(_TransposedReader(reader_of(aliases.checkpoint), names))


class _TransposedReader(FormatReader):
    """A format reader that wraps another, and reverses the axes of the tensors in `names`."""

    def __init__(self, original: FormatReader, names: set[str]) -> None:
        options = ReadOptions(original.verify, original.threads)
        super().__init__(original.fs, original.location, options)
        self._original, self._names, self.sources = original, names, original.sources
        self.read_index()

    def read_index(self) -> None:
        self.entries = dict(self._original.entries)
        for name in self._names:
            entry, code = self.entries[name], self._original.dtype(name).code
            slices = tuple(extents[::-1] for extents in entry.slices)
            self.entries[name] = Entry(code, entry.shape[::-1], slices=slices)

    def fingerprint(self) -> list[int]:
        return self._original.fingerprint()

    def stored_bytes(self, name: str) -> int:
        return self._original.stored_bytes(name)

    def file_of(self, name: str, number: int) -> str:
        return self._original.file_of(name, number)

    def dtype(self, name: str) -> DType:
        return self._original.dtype(name)

    def dtype_name(self, name: str) -> str:
        return self._original.dtype_name(name)

    def opaque(self, name: str) -> OpaqueTensor | None:
        return self._original.opaque(name)

    def ties(self) -> dict[str, str]:
        """Return the original's ties, except those in which just one tensor is transposed."""
        ties = self._original.ties().items()
        return {a: b for a, b in ties if (a in self._names) == (b in self._names)}

    def _can_hold(self, count: int, dtype: DType) -> bool:
        return self._original._can_hold(count, dtype)

    def _open_payload(self, name: str, dtype: DType, number: int, box: Box) -> Payload:
        if name not in self._names:
            return self._original._open_payload(name, dtype, number, box)
        return _TransposedPayload(self._original._open_payload(name, dtype, number, box[::-1]))


class _TransposedPayload(Payload):
    """A stored slice that is read with its axes reversed."""

    def __init__(self, original: Payload) -> None:
        self._original = original

    def read(self, region: Region, verify: bool) -> Work:
        return self._original.read(region.transposed(), verify)

    def verify(self) -> Work:
        return self._original.verify()

    def as_copy(self, region: Region | None) -> Copy | None:
        return self._original.as_copy(region and region.transposed())

    def stored_order(self, rank: int) -> list[int]:
        return [rank - 1 - axis for axis in self._original.stored_order(rank)]
