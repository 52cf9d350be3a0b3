"""Tracks which `checkpoint_name`s the open managers of this process use in each folder."""

import os
import weakref

from tsckpt._storage.base import FileSystem
from tsckpt._storage.paths import URL

_open: "weakref.WeakValueDictionary[int, OpenManager]" = weakref.WeakValueDictionary()


class OpenManager:
    """A manager. `other_names` were given to managers that were open in its folder with it."""

    def __init__(self, fs: FileSystem, folder: str, name: str | None) -> None:
        address = fs.address(folder)
        self._folder = address.rstrip("/") if URL.match(address) else os.path.realpath(address)
        self._name = name
        self.other_names: set[str | None] = set()
        _open[id(self)] = self
        for reference in _open.valuerefs():  # a copy, as other threads may be making managers
            other = reference()
            if other and other is not self and other._folder == self._folder:
                self.other_names.add(other._name)
                other.other_names.add(name)

    def close(self) -> None:
        _open.pop(id(self), None)
