"""Builds the tree spec of an Orbax checkpoint from its JSON files, and lists its arrays."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from tsckpt._core.errors import DataLossError, MissingFileError, Subject, UnimplementedError
from tsckpt._core.limits import MAX_JSON_BYTES, MAX_NESTING
from tsckpt._core.metadata import Metadata, checked_metadata
from tsckpt._formats.archive import wrap_missing_fields, wrap_parse_errors
from tsckpt._formats.orbax.names import DEFAULT_ITEM, STEP_METADATA, TREE_FILES, TREE_METADATA
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import join
from tsckpt._storage.source import SourceFile
from tsckpt._values import leaf_types
from tsckpt._values.tree_spec import Branch, Constant, Leaf, TreeSpec

SCALAR = "scalar"  # as a leaf type, until the array's dtype is known
_FILE = Subject("this file")
_COMMITTED = "commit_success.txt"
_LEAF_TYPES = {"jax.Array": leaf_types.JAX, "np.ndarray": leaf_types.ARRAY, "scalar": SCALAR}
_EMPTY_KINDS = {"Dict": "dict", "List": "list", "Tuple": "tuple", "NamedTuple": "tuple"}
_POSITION = 1  # the type of a key in a sequence
_ROOT_ARRAY = "tensor"


class ZarrArray(NamedTuple):
    """Where and how one array is stored."""

    tree: SourceFile  # the `_METADATA` file that lists it
    key: str  # its path within that file's folder, or within the database there
    is_ocdbt: bool
    is_zarr3: bool
    has_all_chunks: bool  # if not, a missing chunk may stand for zeros


class OrbaxTree:
    """The state in a folder, which is one tree or a step.

    A step's items are the keys of a dict, unless its only item has the default name.
    """

    def __init__(self, fs: ReadableFileSystem, folder: str) -> None:
        self.arrays: dict[str, ZarrArray] = {}
        self.metadata: Metadata = {}
        self.notes: list[str] = []
        self._fs = fs
        names, handlers = set(fs.names_in(folder)), None
        if STEP_METADATA in names:
            handlers = self._read_step_metadata(folder, _COMMITTED in names)
        if isinstance(handlers, str) or names & TREE_FILES:
            root = self._item(folder, None, str(handlers or ""))
        else:
            root = self._items(folder, names, handlers or {})
        self.root = root if isinstance(root, Branch) else Branch("dict", {_ROOT_ARRAY: root})

    def _read_step_metadata(self, folder: str, is_committed: bool) -> str | dict[str, str] | None:
        """Keep the user's metadata, and return the handler that saved the step or each item."""
        with _parsed(SourceFile(self._fs, join(folder, STEP_METADATA))) as step:
            if step.get("commit_timestamp_nsecs", 0) is None and not is_committed:
                raise DataLossError(
                    "Orbax did not finish this save; give another step", path=folder
                )
            self.metadata |= checked_metadata(step.get("custom_metadata"))
            handlers = step.get("item_handlers")
            if isinstance(handlers, dict):
                return {item: str(handler) for item, handler in handlers.items()}
            return handlers and str(handlers)

    def _items(self, folder: str, names: set[str], handlers: dict[str, str]) -> TreeSpec:
        items = [n for n in sorted(names) if n[0] != "." and self._fs.is_folder(join(folder, n))]
        items = [item for item in items if item in handlers or self._is_item(join(folder, item))]
        for item in sorted(handlers.keys() - set(items)):
            raise MissingFileError("this folder of an item is missing", path=join(folder, item))
        if not items:
            raise MissingFileError("this step of Orbax's has no item", path=folder)
        if "metrics" in items and self._fs.is_file(path := join(folder, "metrics", "metrics")):
            items.remove("metrics")  # by which the manager chose its best steps
            with _parsed(SourceFile(self._fs, path)) as metrics:
                self.metadata = checked_metadata({"metrics": metrics}) | self.metadata
        # Orbax's newer interface leaves this file, and has other default names.
        defaults = ("state", "pytree") if "orbax.checkpoint" in names else (DEFAULT_ITEM,)
        if len(items) == 1 and items[0] in defaults:
            return self._item(join(folder, items[0]), None, handlers.get(items[0], ""))
        return Branch(
            "dict", {n: self._item(join(folder, n), n, handlers.get(n, "")) for n in items}
        )

    def _is_item(self, folder: str) -> bool:
        """Return whether Orbax wrote a subfolder that the step's metadata does not list."""
        return not {*TREE_FILES, _COMMITTED, "metadata", "metrics"}.isdisjoint(
            self._fs.names_in(folder)
        )

    def _item(self, folder: str, path: str | None, handler: str) -> TreeSpec:
        """Return the tree spec of one item, which is at `path` in the state."""
        names = {name for name in self._fs.names_in(folder) if name[0] != "."}
        if names & TREE_FILES or any(kind in handler for kind in ("PyTree", "Standard", ".Array")):
            return self._tree(folder, path, names, is_bare=".Array" in handler)
        if "Json" in handler or (not handler and "metadata" in names):
            name = min(names - {_COMMITTED, STEP_METADATA}, default="metadata")
            with _parsed(SourceFile(self._fs, join(folder, name))) as value:
                return _plain(checked_metadata({"value": value})["value"])
        self.notes.append(f"{folder!r} is left out, since it is neither a tree nor JSON")
        return Constant(None, leaf_types.UNKNOWN)

    def _tree(self, folder: str, path: str | None, names: set[str], is_bare: bool) -> TreeSpec:
        """Return the tree spec of a PyTree. Orbax puts a bare array into one, under a fixed key."""
        if TREE_METADATA not in names and "checkpoint" in names:
            raise _aggregated_error(folder)
        source, strings = SourceFile(self._fs, join(folder, TREE_METADATA)), None
        key_kinds, holder = self._random_keys(folder), Branch()
        with _parsed(source) as metadata:
            layout = (
                bool(metadata.get("use_ocdbt", any("ocdbt" in name for name in names))),
                bool(metadata.get("use_zarr3")),
                bool(metadata.get("store_array_data_equal_to_fill_value")),
            )
            for entry in metadata["tree_metadata"].values():
                keys = [(str(one["key"]), one["key_type"]) for one in entry["key_metadata"]]
                key, value = ".".join(own for own, _ in keys), entry["value_metadata"]
                keys = [] if is_bare else keys
                name = "/".join([*filter(None, [path]), *(own for own, _ in keys)]) or _ROOT_ARRAY
                kind = value["value_type"]
                if kind == "None" or kind in _EMPTY_KINDS:
                    node: TreeSpec = (
                        Constant(None) if kind == "None" else Branch(_EMPTY_KINDS[kind])
                    )
                elif value.get("skip_deserialize"):
                    raise _aggregated_error(folder)
                elif kind == "string":
                    strings = strings or self._strings(folder)
                    node = Constant(strings[key])
                elif kind in _LEAF_TYPES:
                    if name in self.arrays or not key:
                        reason = "its keys give it no name of its own; rename one"
                        raise UnimplementedError(reason, path=source.path, tensor=name)
                    self.arrays[name] = ZarrArray(source, key, *layout)
                    node = Leaf(key_kinds.get(key, _LEAF_TYPES[kind]), name)
                else:
                    self.notes.append(f"{name!r:.200} is left out, since it is a {kind!r:.100}")
                    node = Constant(None, leaf_types.UNKNOWN)
                _insert(holder, keys, node)
            return _in_order(holder.children.get(None, Branch()))

    def _strings(self, folder: str) -> dict[str, str]:
        with _parsed(SourceFile(self._fs, join(folder, "_strings.json"))) as strings:
            return {key: str(text) for key, text in strings.items()}

    def _random_keys(self, folder: str) -> dict[str, str]:
        """Return the leaf type of each array that is a typed random key, by its Zarr path."""
        source = SourceFile(self._fs, join(folder, "array_metadatas", "process_0"))
        if not source.exists:  # before Orbax stored such keys
            return {}
        with _parsed(source) as listed:
            arrays = (one["array_metadata"] for one in listed["array_metadatas"])
            return {
                one["param_name"]: leaf_types.KEY + kind
                for one in arrays
                if (kind := (one.get("ext_metadata") or {}).get("random_key_impl"))
            }


@contextlib.contextmanager
def _parsed(source: SourceFile) -> Iterator[Any]:
    """Yield the value in a JSON file. An error in the block is taken for that file's fault."""
    if not source.exists:
        reason = "this file is missing, and the checkpoint cannot be read without it"
        raise MissingFileError(reason, path=source.path)
    source.checked_head()
    with wrap_parse_errors(source.path, "is not as Orbax saves it", _FILE):
        if source.size > MAX_JSON_BYTES:
            raise ValueError(f"it is over the limit of {MAX_JSON_BYTES:,} bytes")
        with wrap_missing_fields():
            yield json.loads(source.read(0, source.size, _FILE))


def _aggregated_error(folder: str) -> UnimplementedError:
    reason = (
        "it has values in MessagePack, as early versions wrote; save it again with today's Orbax"
    )
    return UnimplementedError(reason, path=folder)


def _insert(holder: Branch, keys: list[tuple[str, Any]], node: TreeSpec) -> None:
    """Add a node at a path of keys and their types. The root is `holder`'s child at None."""
    if len(keys) >= MAX_NESTING:
        raise ValueError(f"its containers nest over the limit of {MAX_NESTING} deep")
    parent: TreeSpec = holder
    own: Any = None
    for key, key_type in keys:
        kind = "list" if key_type == _POSITION else "dict"
        assert isinstance(parent, Branch)
        parent = parent.children.setdefault(own, Branch(kind))
        if not isinstance(parent, Branch) or parent.kind != kind:
            raise ValueError(f"it has two values that hold {key!r}")
        own = int(key) if key_type == _POSITION else key
    assert isinstance(parent, Branch)
    if parent.children.setdefault(own, node) is not node:
        raise ValueError(f"it has {own!r} twice")


def _in_order(node: TreeSpec) -> TreeSpec:
    """Sort the items of each list by position. Raise KeyError if one is missing."""
    if isinstance(node, Branch):
        keys = range(len(node.children)) if node.kind == "list" else node.children
        node.children = {key: _in_order(node.children[key]) for key in keys}
    return node


def _plain(value: Any) -> TreeSpec:
    """Return the tree spec of a JSON value."""
    if isinstance(value, dict):
        return Branch("dict", {key: _plain(child) for key, child in value.items()})
    if isinstance(value, list):
        return Branch("list", dict(enumerate(map(_plain, value))))
    return Constant(value)
