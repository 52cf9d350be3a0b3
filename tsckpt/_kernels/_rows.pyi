from collections.abc import Iterator

from tsckpt._kernels._entry import Entry

class Rows:
    def add(self, key: bytes, entry: Entry) -> int: ...
    def in_key_order(self) -> Iterator[tuple[bytes, bytes]]: ...
