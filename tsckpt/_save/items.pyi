from collections.abc import Iterable, Iterator
from typing import Any

from tsckpt._core.slices import Extents, Shape
from tsckpt._formats.writer import FormatWriter, Validator
from tsckpt._kernels.encoding._item import WriteItem

class VerbatimSlice:
    def __init__(self, array: Any, shape: Shape, extents: Extents) -> None: ...

class ItemConverter:
    def __init__(
        self, path: str, writer: FormatWriter, validator: Validator, borrow: bool
    ) -> None: ...
    def items(self, pairs: Iterable[tuple[str, Any]]) -> Iterator[WriteItem]: ...
    def try_buffer(self, name: Any, value: Any) -> bool: ...
    def take_buffered(self) -> list[WriteItem]: ...
