"""The state that a checkpoint holds, looked up by the paths that a template has."""

import functools

from tsckpt._core.errors import warn
from tsckpt._formats.catalog import Catalog
from tsckpt._formats.tensorflow.object_graph import GRAPH_KEY, VALUE_SUFFIX, escape, unescape
from tsckpt._values.structure import Branch, Finder, Leaf, Structure, with_tensors


class Saved:
    """Reads the structure only when it is asked about, which a template of arrays never does."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._has_graph = GRAPH_KEY in catalog.entries
        self.escape = escape if self._has_graph else str  # for the walk of a template

    @property
    def is_recorded(self) -> bool:
        return self._recorded is not None

    @property
    def root(self) -> Branch:
        """It has every tensor, even one that the recorded structure lacks."""
        return self._finder.root

    def find(self, path: str | None) -> Structure | None:
        """Also what was saved under a flat key, so `{"a/b": x}` has a branch at "a"."""
        found = self._finder.find(path)
        return self._by_slashes.find(path) if found is None and self.is_recorded else found

    def paths_of(self, names: list[str]) -> list[str]:
        """For the names that a walk with `escape` gave."""
        return list(map(unescape, names)) if self._has_graph else names

    def tensors_of(self, names: list[str]) -> list[str]:
        """Likewise, what their tensors are called, if there are such."""
        entries = self.catalog.entries
        if self._has_graph:
            return [n + VALUE_SUFFIX if n + VALUE_SUFFIX in entries else unescape(n) for n in names]
        return [name if name in entries else self._tensor_at(name) for name in names]

    def _tensor_at(self, path: str) -> str:
        """A distributed checkpoint, for one, joins the keys with dots."""
        node = self.find(path)
        return node.tensor or path if isinstance(node, Leaf) else path

    @functools.cached_property
    def _recorded(self) -> Branch | None:
        structure = self.catalog.read_structure()
        for note in self.catalog.notes():
            warn(f"{self.catalog.prefix}: {note}")
        return structure

    @functools.cached_property
    def _finder(self) -> Finder:
        if self._recorded is None:
            return self._by_slashes
        return Finder(with_tensors(self._recorded, self.catalog.entries.keys() - {GRAPH_KEY}))

    @functools.cached_property
    def _by_slashes(self) -> Finder:
        return Finder(with_tensors(Branch(), self.catalog.entries))
