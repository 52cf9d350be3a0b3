from typing import Any

from tsckpt._kernels.encoding._index import Entry
from tsckpt._kernels.types import Array, Buffer

def locate_scalars(entries: list[Entry]) -> Array: ...
def decode(
    data: Buffer, offset: int, entries: list[Entry], numbers: list[int], out: list[Any]
) -> None: ...
def numbered(prefix: str, count: int) -> list[str]: ...
