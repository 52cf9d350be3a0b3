from collections.abc import Iterable, Iterator
from typing import Any

from tsckpt._formats.ledger import Ledger
from tsckpt._formats.sink import Sink
from tsckpt._kernels._item import Item

class Intake:
    def __init__(self, path: str, sink: Sink, ledger: Ledger, borrow: bool) -> None: ...
    def items(self, pairs: Iterable[tuple[str, Any]]) -> Iterator[Item]: ...
    def take(self, name: str, value: Any) -> Item | list[Item]: ...
