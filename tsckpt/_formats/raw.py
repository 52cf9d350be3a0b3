"""Elements as they lie in memory, in C order: how most formats hold numbers."""

from tsckpt._core.selection import Region
from tsckpt._kernels.engine._plan import Copy
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.plan import Payload, Work


class RawPayload(Payload):
    """Numbers in C order. `swap_unit` is the size of each, if their bytes must be reversed."""

    def __init__(self, byte_range: ByteRange, swap_unit: int = 1) -> None:
        self._range, self._swap_unit = byte_range, swap_unit

    def read(self, region: Region, verify: bool) -> Work:
        yield self.as_copy(region)

    def verify(self) -> Work:
        yield self.as_copy(None)

    def plain_bytes(self) -> ByteRange | None:
        return self._range if self._swap_unit == 1 else None

    def as_copy(self, region: Region | None) -> Copy:
        return self._range.copy_to(region, self._swap_unit)
