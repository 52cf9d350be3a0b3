"""Reads many small tensors of a format whose index does not simply point at their elements."""

import functools
from collections.abc import Callable, Iterator
from typing import TypeAlias

from tsckpt._core.errors import CheckpointError
from tsckpt._core.selection import Region
from tsckpt._core.types import Array
from tsckpt._transfer.plan import Batch, Extract, Payload, Work
from tsckpt._transfer.workers import SEGMENT_BYTES

# From a name and `verify`, all of a tensor's elements in C order, or None if it is unusual.
Decoder: TypeAlias = Callable[[str, bool], Array | None]


class SmallTensors(Batch):
    """Each has a name, a size and perhaps an array to fill. Any that fails goes the usual way."""

    def __init__(
        self,
        tensors: list[tuple[str, int, Array | None]],
        decode: Decoder,
        open_payload: Callable[[str], Payload],
    ) -> None:
        self._tensors, self._decode, self._open_payload = tensors, decode, open_payload

    def run(self, verify: bool) -> Iterator[int | Extract]:
        unreported = 0
        for name, size, out in self._tensors:
            try:
                elements = self._decode(name, verify)
            except (CheckpointError, ValueError):
                elements = None
            if elements is None:
                payload = _Unopened(functools.partial(self._open_payload, name))
                yield Extract(name, payload, None if out is None else Region.whole(out), size)
                continue
            if out is not None:
                out[...] = elements.reshape(out.shape)
            unreported += size
            if unreported >= SEGMENT_BYTES:
                yield unreported
                unreported = 0
        yield unreported


class _Unopened(Payload):
    """Raises only when it is used, where an error is put down to its tensor."""

    def __init__(self, open_payload: Callable[[], Payload]) -> None:
        self._open = open_payload

    def read(self, region: Region, verify: bool) -> Work:
        return self._open().read(region, verify)

    def verify(self) -> Work:
        return self._open().verify()
