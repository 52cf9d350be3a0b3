from collections.abc import Iterable, Iterator
from typing import Any

from tsckpt._formats.ledger import Ledger
from tsckpt._formats.sink import Sink
from tsckpt._kernels._item import Item

class Intake(Iterator[Item]):
    def __init__(
        self, pairs: Iterable[tuple[str, Any]], path: str, sink: Sink, ledger: Ledger
    ) -> None: ...
    def __next__(self) -> Item: ...
