"""Looks up the values in a checkpoint by the keys of a template."""

import bisect
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tsckpt._values.keys import check_depth, name_of_key
from tsckpt._values.object_graph import GRAPH_KEY, VALUE_SUFFIX, escape
from tsckpt._values.renaming import moved_scopes, new_paths, update_tree_spec
from tsckpt._values.tree_spec import (
    Branch,
    Constant,
    Finder,
    Leaf,
    TreeSpec,
    constants_in,
    count_tensors,
    tensor_name,
    tensors_in,
    with_tensors,
)


class RankView(NamedTuple):
    """How a checkpoint that a group saved looks to the rank that reads it."""

    saved_by: int = 1  # the number of ranks
    is_own: bool = False  # the reader is one of as many ranks, and so gets its own values
    differing: frozenset[str] = frozenset()  # the values and containers that differed between ranks
    foreign: frozenset[str] = frozenset()  # those of them for which this reader gets another's
    joined: frozenset[str] = frozenset()  # the mappings in which the ranks had different keys
    # Where this rank's own state had another tree spec: that, and it with what only others had.
    own_tree: Branch | None = None
    tree_of_all: Branch | None = None


class SavedTree:
    """The saved state of one checkpoint: the names of its tensors, and its tree spec.

    The tree spec is read on first use. A template that holds only dicts of arrays finds its tensors
    by name, and so never reads it.

    `is_flattened` is set for a format whose tree spec omits empty dicts and module versions.
    `drops_versions` says whether a checkpoint with no tree spec may have lost module versions.

    A rank that reads its own state back sees the containers that it had, but can still ask by name
    for what only other ranks had, as when a layer has moved to another pipeline stage.
    """

    def __init__(
        self,
        tensors: Collection[str],
        read_tree_spec: Callable[[], Branch | None],
        is_flattened: bool,
        drops_versions: bool,
        ranks: RankView,
    ) -> None:
        self.ranks = ranks
        self._drops_versions = drops_versions
        self.tensors, self.has_graph = tensors, GRAPH_KEY in tensors
        self._read_tree_spec, self._is_flattened = read_tree_spec, is_flattened
        self.new_keys: dict[
            str, dict[str, None]
        ] = {}  # after `renamed`: a leaf's key -> its new ones

    def renamed(self, new_names: Mapping[str, str]) -> "SavedTree":
        """Return the same state with other names for its tensors, given by their old ones."""

        def updated(root: Branch | None) -> Branch | None:
            return root and update_tree_spec(root, new_names)

        paths, ranks = new_paths(self.finder_of_all_ranks.root, new_names), self.ranks
        moved = dict(pair for one in paths.items() for pair in (one, *moved_scopes(*one, "/")))

        def new_path(path: str) -> str:
            container, _, key = path.rpartition("/")  # a constant moves with its container
            inherited = f"{moved.get(container, container)}/{key}".removeprefix("/")
            return new_names.get(path) or moved.get(path, inherited)

        view = RankView(
            ranks.saved_by,
            ranks.is_own,
            frozenset(map(new_path, ranks.differing)),
            frozenset(map(new_path, ranks.foreign)),
            frozenset(map(new_path, ranks.joined)),
            updated(ranks.own_tree),
            updated(ranks.tree_of_all),
        )
        tensors, flags = (
            dict.fromkeys(new_names.values()),
            (self._is_flattened, self._drops_versions),
        )
        tree = SavedTree(tensors, lambda: updated(self._recorded), *flags, view)
        for old, new in paths.items():
            tree.new_keys.setdefault(old.rpartition("/")[2], {})[new.rpartition("/")[2]] = None
        return tree

    @property
    def is_recorded(self) -> bool:
        """Whether the checkpoint has a tree spec.

        If not, one is derived by splitting names at "/".
        """
        return self._recorded is not None

    @property
    def is_exact(self) -> bool:
        """Whether the tree spec records the whole saved state, empty containers included."""
        return self.is_recorded and not self._is_flattened

    @property
    def has_lost_versions(self) -> bool:
        """Whether modules may have had versions that the checkpoint does not keep."""
        return self._is_flattened if self.is_recorded else self._drops_versions

    @functools.cached_property
    def finder(self) -> Finder:
        """A `Finder` over every tensor, including any that the recorded tree spec lacks."""
        if self.ranks.own_tree:
            return Finder(self.ranks.own_tree)
        if self._recorded is None:
            return Finder(with_tensors(Branch(), self.tensors))
        if count_tensors(self._recorded) == len(self.tensors):  # so it has every tensor
            return Finder(self._recorded)
        names = set(self.tensors) - {GRAPH_KEY} if self.has_graph else self.tensors
        return Finder(with_tensors(self._recorded, names))

    @functools.cached_property
    def finder_of_all_ranks(self) -> Finder:
        """A `Finder` that also has the keys that only other ranks had."""
        return Finder(self.ranks.tree_of_all) if self.ranks.tree_of_all else self.finder

    @functools.cached_property
    def _recorded(self) -> Branch | None:
        return self.ranks.own_tree or self._read_tree_spec()


class _Found(NamedTuple):
    """The result of looking up a cursor in the tree spec."""

    node: TreeSpec | None
    path: str | None  # as the tree spec spells it
    prefix: str  # what the paths of its children begin with


class Cursor:
    """A position in the saved state, at which there may or may not be a value.

    A restore moves a cursor down the saved state in step with the template. `path` is the
    template's keys that lead here, joined with "/". Lookups are lazy and cached.
    """

    __slots__ = ("_escaped", "_found", "_keys", "_name", "_parent", "depth", "path", "tree")

    def __init__(self, tree: SavedTree, parent: "Cursor | None" = None, name: str = "") -> None:
        self.tree, self._parent, self._name = tree, parent, name
        self._found: _Found | None = None
        self._keys: _Keys | None = None
        self.path: str | None = None
        self.depth: int = 0
        self._escaped: str = escape(name) if tree.has_graph else ""  # the path in an object graph
        if parent is not None:
            self.path, self.depth = name, parent.depth + 1
            if parent.path is not None:
                self.path = f"{parent.path}/{name}"
                if tree.has_graph:
                    self._escaped = f"{parent._escaped}/{self._escaped}"

    def with_root(self, node: Branch) -> "Cursor":
        """Return a root cursor for the same checkpoint, with `node` as its whole tree spec."""
        root = Cursor(self.tree)
        root._found = _Found(node, None, "")
        return root

    def child(self, key: Any) -> "Cursor":
        """Return the cursor for one of the template's keys, which is matched by name."""
        check_depth(self.path or "", self.depth)
        return Cursor(self.tree, self, key if type(key) is str else name_of_key(key))

    def exact_child(self, key: Any) -> "Cursor":
        """Return the cursor for one of the saved keys, even if another key has the same name."""
        child, (node, _, prefix) = Cursor(self.tree, self, name_of_key(key)), self._find()
        assert isinstance(node, Branch)
        path = prefix + child._name
        child._found = _Found(node.children[key], path, f"{path}/")
        return child

    @property
    def tensor(self) -> str | None:
        """The name of the tensor that is stored here, if there is one."""
        if self._found is None and (name := self._tensor_by_name()):
            return name
        node, path, _ = self._find()
        return tensor_name(node, path) if isinstance(node, Leaf) else None

    @property
    def node(self) -> TreeSpec | None:
        """The node of the tree spec at this position, or None if nothing is saved here."""
        return self._find().node

    @property
    def is_of_other_ranks(self) -> bool:
        """Whether only other ranks saved a value here, although this one saved its container."""
        if not self.tree.ranks.own_tree or self._parent is None:
            return False
        own, of_all, path = self.tree.finder, self.tree.finder_of_all_ranks, self.stored_path
        has_container = own.find(self._parent.stored_path) is not None
        return has_container and own.find(path) is None and of_all.find(path) is not None

    @property
    def branch(self) -> Branch | None:
        """The node if it is a container, and otherwise None."""
        return node if isinstance(node := self.node, Branch) else None

    @property
    def as_branch(self) -> Branch:
        """The node, which the caller knows to be a container."""
        node = self.node
        assert isinstance(node, Branch)
        return node

    @property
    def as_constant(self) -> Constant:
        """The node, which the caller knows to be a constant."""
        node = self.node
        assert isinstance(node, Constant)
        return node

    @property
    def stored_path(self) -> str | None:
        """The path as the checkpoint spells it, which may join some keys with dots."""
        return self._find().path

    @property
    def prefix(self) -> str:
        """The text that the stored paths of the children begin with."""
        return self._find().prefix

    def values(self, keys: Iterable[Any] | None = None) -> Iterator[str]:
        """Yield the names of the tensors and constants under this position, or under some keys.

        A constant that is None carries no data, and is left out.
        """
        node, path, prefix = self._find()
        if not isinstance(node, Branch):
            return _values_in(node, path)
        children = node.children
        return (
            name
            for key in (children if keys is None else keys)
            for name in _values_in(children[key], prefix + name_of_key(key))
        )

    def _tensor_by_name(self) -> str | None:
        """Return the name of the tensor at this path, if any, without reading the tree spec."""
        tensors = self.tree.tensors
        if self.tree.has_graph and (key := self._escaped + VALUE_SUFFIX) in tensors:
            return key
        return self.path if self.path in tensors else None

    def _find(self) -> _Found:
        if self._found is None:
            self._found = self._look_up()
        return self._found

    def _look_up(self) -> _Found:
        if self._parent is None:
            return _Found(self.tree.finder.root, None, "")
        keys, name = self._parent._saved_keys(), self._name
        node, path = keys.find(name)
        if node is None:  # the saved keys may split the path differently: "a/b" or "a", "b"
            node = self.tree.finder.find(path)
        if node is None and self.tree.ranks.own_tree:
            node = self.tree.finder_of_all_ranks.find(path)
        if not isinstance(node, Leaf) and (tensor := self._tensor_by_name()):
            node = Leaf(tensor=tensor)
        for separator in "/." if node is None else "":
            if scope := keys.scope(name + separator):
                return _Found(scope, path, path + separator)
        return _Found(node, path, f"{path}/")

    def _saved_keys(self) -> "_Keys":
        if self._keys is None:
            self._keys = _Keys(self.branch or Branch(), self.prefix)
        return self._keys


class _Keys:
    """An index of a branch's children by the names of their keys."""

    def __init__(self, branch: Branch, prefix: str) -> None:
        self._branch, self._prefix = branch, prefix
        self._keys = {name_of_key(key): key for key in branch.children}
        self._keys.update(zip(branch.fields or (), branch.children, strict=False))

    def find(self, name: str) -> tuple[TreeSpec | None, str]:
        """Return the child with that key or field, if any, and its path."""
        if name not in self._keys:
            return None, self._prefix + name
        key = self._keys[name]
        return self._branch.children[key], self._prefix + name_of_key(key)

    def scope(self, start: str) -> Branch | None:
        """Return a branch of the children whose names begin with `start`, with that removed."""
        names, cut = self._sorted, len(start)
        first = bisect.bisect_left(names, start)
        last = bisect.bisect_right(names, start, key=lambda name: name[:cut])
        if first == last:
            return None
        children = {n[cut:]: self._branch.children[self._keys[n]] for n in names[first:last]}
        versions = {
            f"{module}."[cut:].removesuffix("."): version
            for module, version in (self._branch.versions or {}).items()
            if f"{module}.".startswith(start)
        }
        return Branch("dict", children, versions=versions or None)

    @functools.cached_property
    def _sorted(self) -> list[str]:
        return sorted(self._keys)


def _values_in(node: TreeSpec | None, path: str | None) -> Iterator[str]:
    if isinstance(node, Branch):
        yield from tensors_in(node, path)
        yield from (name for name, one in constants_in(node, path) if one.value is not None)
    elif isinstance(node, Leaf):
        yield tensor_name(node, path)
    elif isinstance(node, Constant) and node.value is not None:
        yield path or ""
