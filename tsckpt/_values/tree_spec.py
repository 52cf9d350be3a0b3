"""The tree spec: what a checkpoint records of a state beside its tensors, to rebuild it.

A tree spec is a tree of `Branch`, `Leaf` and `Constant` nodes. A node's path is the names of the
keys that lead to it, joined with "/". The root's path is None.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tsckpt._core.limits import MAX_NESTING
from tsckpt._core.text import is_unicode
from tsckpt._values import leaf_types
from tsckpt._values.keys import child_name, child_names, name_of_key
from tsckpt._values.leaf_types import LeafType

SEQUENCE_KINDS = ("list", "tuple", "deque")  # whose keys are their positions
NAMESPACE_KINDS = ("namespace", "simple namespace")
MAPPING_KINDS = ("dict", "ordered dict", "counter")
_BY_ROWS = ("crow_indices", "col_indices", "values", "size")
_BY_COLUMNS = ("ccol_indices", "row_indices", "values", "size")
SPARSE_PARTS = {  # the keys of each kind of PyTorch's sparse tensors
    "sparse_coo": ("indices", "values", "size", "is_coalesced"),
    **{"sparse_csr": _BY_ROWS, "sparse_csc": _BY_COLUMNS},
    **{"sparse_bsr": _BY_ROWS, "sparse_bsc": _BY_COLUMNS},
}
SPARSE_KINDS = tuple(SPARSE_PARTS)
KINDS = (*MAPPING_KINDS, *SEQUENCE_KINDS, *NAMESPACE_KINDS, *SPARSE_KINDS)


class Leaf(NamedTuple):
    """A value that is stored as a tensor."""

    leaf_type: LeafType = leaf_types.ARRAY
    tensor: str | None = None  # the tensor's name, if it differs from the leaf's path


@dataclass(frozen=True, slots=True)
class Constant:
    """A value stored in the tree spec itself, since no tensor can hold it or a pickle held it."""

    value: Any
    leaf_type: str = leaf_types.ARRAY  # the array's framework, or what the value stands for


class OptimizerShare(NamedTuple):
    """Which share of an optimizer's state a rank holds. By default, it holds all."""

    rank: int = 0
    rank_count: int = 1
    # The parameters of other ranks whose state it has a copy of, or None if not consolidated.
    copies: tuple[int, ...] | None = None

    @staticmethod
    def missing(rank_count: int) -> str:
        """Return the reason for refusing to save only some of that many shares."""
        return (
            f"this optimizer's state is spread over {rank_count} ranks; have all of them save it, "
            "with group=, or call its consolidate_state_dict() first"
        )


@dataclass
class Branch:
    """A container, with its children by key."""

    kind: str = "dict"
    children: dict[Any, "TreeSpec"] = field(default_factory=dict)
    maxlen: int | None = None  # of a deque
    versions: dict[str, Any] | None = None  # the `_metadata` of a PyTorch module's state dict
    fields: tuple[str, ...] | None = None  # a named tuple's field names
    attributes: tuple[str, ...] | None = None  # the keys of a dataclass that are not its fields
    # For a PyTorch optimizer's state: all names of each parameter, in the order of the groups.
    parameters: tuple[tuple[str, ...], ...] | None = None
    # Set if the state is spread over ranks, by ZeRO or by a pipeline: the number of groups of each
    # pipeline stage. Without a pipeline, there is one stage.
    group_counts: tuple[int, ...] | None = None
    share: OptimizerShare | None = field(default=None, compare=False)  # only set during a save
    # For a pickled `defaultdict`: the built-in class of its new values. It is never stored.
    default_factory: type | None = field(default=None, compare=False)
    is_state_dict: bool = False  # set for a list or a mapping that was saved by its `state_dict()`


TreeSpec: TypeAlias = Leaf | Constant | Branch

OnConflict: TypeAlias = Callable[[str, TreeSpec, TreeSpec], object]  # (path, node, node)

ARRAY = Leaf()

NONE = Constant(None)

# One shared leaf for each of Python's common scalar types.
SIMPLE_LEAVES: dict[type, Leaf] = {
    kind: Leaf(kind.__name__) for kind in (bool, int, float, str, bytes)
}

SIMPLE_LEAF_SET = frozenset(SIMPLE_LEAVES.values())


def is_constant(value: Any) -> bool:
    """Return whether a value must be saved as a `Constant`, since no tensor can hold it."""
    if isinstance(value, int):
        return not -(2**63) <= value < 2**64
    if isinstance(value, str):  # a file name can have lone surrogates, which UTF-8 cannot encode
        return not is_unicode(value)
    return value is None or isinstance(value, PurePath | set | frozenset | range)


def tensor_name(leaf: Leaf, path: str | None) -> str:
    """Return the name of the tensor for the leaf at `path`."""
    return (path or "") if leaf.tensor is None else leaf.tensor


def tensors_in(node: TreeSpec, path: str | None = None) -> Iterator[str]:
    """Yield the names of all tensors under the node at `path`."""
    if isinstance(node, Leaf):
        yield tensor_name(node, path)
    elif isinstance(node, Branch):
        leaves = distinct_leaves(list(node.children.values()))
        if leaves and all(leaf.tensor is None for leaf in leaves):  # each is named by its key
            yield from child_names("" if path is None else f"{path}/", node.children)
            return
        for key, child in node.children.items():
            if not isinstance(child, Constant):
                yield from tensors_in(child, child_name(path, key))


def distinct_leaves(nodes: list[Any]) -> set[Leaf]:
    """Return the set of the nodes if all of them are leaves, and otherwise an empty set."""
    if not nodes or type(nodes[0]) is not Leaf:
        return set()
    if nodes.count(nodes[0]) == len(nodes):  # far quicker than hashing them
        return {nodes[0]}
    return set(nodes) if set(map(type, nodes)) == {Leaf} else set()


def count_tensors(node: TreeSpec) -> int:
    if not isinstance(node, Branch):
        return isinstance(node, Leaf)
    if set(map(type, node.children.values())) == {Leaf}:
        return len(node.children)
    return sum(map(count_tensors, node.children.values()))


def leaf_types_in(node: TreeSpec) -> Iterator[LeafType]:
    if isinstance(node, Leaf):
        yield node.leaf_type
    elif isinstance(node, Branch):
        for child in node.children.values():
            yield from leaf_types_in(child)


def constants_in(branch: Branch, path: str | None = None) -> Iterator[tuple[str, Constant]]:
    """Yield the path and node of each constant under the branch at `path`."""
    if set(map(type, branch.children.values())) != {Leaf}:
        for key, child in branch.children.items():
            if isinstance(child, Constant):
                yield child_name(path, key), child
            elif isinstance(child, Branch):
                yield from constants_in(child, child_name(path, key))


def is_nested_at_slashes(branch: Branch, path: str | None = None) -> bool:
    """Return whether splitting the tensors' names at "/" rebuilds this tree, key order aside."""
    if branch.kind not in ("dict", "ordered dict") or not (branch.children or path is None):
        return False
    if branch.attributes or branch.is_state_dict:
        return False
    for key, child in branch.children.items():
        if not isinstance(key, str) or isinstance(child, Constant):
            return False
        if isinstance(child, Branch):
            if not is_nested_at_slashes(child, child_name(path, key)):
                return False
        elif child.tensor is not None and child.tensor != child_name(path, key):
            return False
    return True


def copy_tree(branch: Branch) -> Branch:
    """Return a copy of a branch that shares no mutable part with it."""
    children = {
        key: copy_tree(child) if isinstance(child, Branch) else _copied_leaf(child)
        for key, child in branch.children.items()
    }
    return replace(branch, children=children, versions=copy.deepcopy(branch.versions))


def _copied_leaf(node: Leaf | Constant) -> Leaf | Constant:
    return node if isinstance(node, Leaf) else Constant(copy.copy(node.value), node.leaf_type)


def merge_trees(first: Branch, other: Branch, path: str | None, on_conflict: OnConflict) -> Branch:
    """Return a branch with the keys of both.

    Where they disagree, call `on_conflict` and keep the node of `first`.
    """
    has_positions = first.kind in SEQUENCE_KINDS or other.kind in SEQUENCE_KINDS
    are_aligned = first.children.keys() == other.children.keys() and first.fields == other.fields
    if has_positions and not are_aligned:
        on_conflict(path or "", first, other)
        return first
    children = dict(first.children)
    for key, child in other.children.items():
        if (own := children.setdefault(key, child)) is child:
            continue
        if isinstance(own, Branch) and isinstance(child, Branch):
            children[key] = merge_trees(own, child, child_name(path, key), on_conflict)
        elif not _are_alike(own, child):
            on_conflict(child_name(path, key), own, child)
    kind = first.kind if first.kind == other.kind or has_positions else "dict"
    versions = first.versions and (other.versions or {}) | first.versions
    return replace(first, kind=kind, children=children, versions=versions)


def _are_alike(first: TreeSpec, other: TreeSpec) -> bool:
    """Return whether two nodes differ at most in a NaN or a device (each rank has its own)."""
    values: list[Any] = [getattr(node, "value", None) for node in (first, other)]
    if any(isinstance(value, np.ndarray) for value in values):  # as a pickle may hold
        one, two = (
            value if isinstance(value, np.ndarray) else np.empty(0, object) for value in values
        )
        return (one.dtype, one.shape, one.tobytes()) == (two.dtype, two.shape, two.tobytes())
    if first == other:
        return True
    if isinstance(first, Leaf) and isinstance(other, Leaf):
        both = first.leaf_type, other.leaf_type
        are_torch = all(map(leaf_types.is_torch_leaf_type, both))
        return are_torch and leaf_types.SHARDED_TORCH not in both and first.tensor == other.tensor
    if isinstance(first, Constant) and isinstance(other, Constant):
        are_devices = first.leaf_type == other.leaf_type == leaf_types.TORCH_DEVICE
        return are_devices or repr(first) == repr(other)
    return False


def add_child(branch: Branch, key: Any, child: TreeSpec) -> None:
    """Add a child, merging it into any that the key already has.

    A stream of (name, value) pairs can repeat a key, with further pieces or tensors.
    """
    first = branch.children.setdefault(key, child)
    if first is child:
        return
    if isinstance(first, Branch) and isinstance(child, Branch) and first.kind == child.kind:
        for inner_key, inner in child.children.items():
            add_child(first, inner_key, inner)
    elif isinstance(first, Constant) and first != child:
        branch.children[key] = child


class Finder:
    """Finds and adds nodes by path. A key may contain "/", so a path can be split in many ways."""

    def __init__(self, root: Branch) -> None:
        self.root = root
        self._keys: dict[int, dict[str, Any]] = {}  # id of a branch -> key's name -> key

    def find(self, path: str | None) -> TreeSpec | None:
        return self.root if path is None else self._find_in(self.root, path)

    def graft(self, path: str, node: TreeSpec) -> None:
        """Add a node at a path, creating a branch at each "/".

        Where a leaf is in the way, the rest of the path stays one key.
        """
        branch, names = self.root, path.split("/", MAX_NESTING)
        while len(names) > 1:
            if names[0] not in (keys := self._keys_of(branch)):
                self._add(branch, names[0], Branch())
            if not isinstance(child := branch.children[keys[names[0]]], Branch):
                break
            branch, names = child, names[1:]
        name = "/".join(names)
        if name not in self._keys_of(branch):
            self._add(branch, name, node)
        elif isinstance(node, Branch):
            for key, child in node.children.items():
                self.graft(child_name(path, key), child)
        elif isinstance(node, Leaf):
            self._displace(branch, name, node)

    def _displace(self, branch: Branch, name: str, leaf: Leaf) -> None:
        """Replace a node with a leaf, moving its children up a level so that none is hidden."""
        key = self._keys_of(branch)[name]
        old, branch.children[key] = branch.children[key], leaf
        if isinstance(old, Branch):
            for inner_key, inner in old.children.items():
                self._add(branch, child_name(name, inner_key), inner)

    def _add(self, branch: Branch, name: str, node: TreeSpec) -> None:
        if branch.kind in (*SEQUENCE_KINDS, *SPARSE_KINDS):
            branch.kind, branch.maxlen, branch.fields = "dict", None, None
        branch.children[name], self._keys_of(branch)[name] = node, name

    def _find_in(self, branch: Branch, path: str) -> TreeSpec | None:
        keys = self._keys_of(branch)
        if path in keys:
            return branch.children[keys[path]]
        end = -1
        while (end := path.find("/", end + 1)) >= 0:
            child = branch.children[keys[path[:end]]] if path[:end] in keys else None
            if isinstance(child, Branch) and (found := self._find_in(child, path[end + 1 :])):
                return found
        return None

    def _keys_of(self, branch: Branch) -> dict[str, Any]:
        if id(branch) not in self._keys:
            self._keys[id(branch)] = {name_of_key(key): key for key in branch.children}
        return self._keys[id(branch)]


def with_tensors(root: Branch, names: Iterable[str]) -> Branch:
    """Add a leaf for each tensor that `root` lacks, nested at "/", and return `root`."""
    finder, known = Finder(root), set(tensors_in(root))
    for name in sorted(name for name in names if name not in known):
        finder.graft(name, Leaf(tensor=name))
    return root


def select_paths(root: Branch, paths: list[str], tensors: Collection[str]) -> Branch:
    """Return a tree with only the given tensors and the nodes under the given paths."""
    exact, scopes = set(paths), tuple(f"{path}/" for path in paths)

    def within(branch: Branch, parent: str | None) -> Branch:
        children = {}
        for key, child in branch.children.items():
            path = child_name(parent, key)
            is_wanted = isinstance(child, Leaf) and tensor_name(child, path) in tensors
            if is_wanted or path in exact or path.startswith(scopes):
                children[key] = child
            elif isinstance(child, Branch) and (inner := within(child, path)).children:
                children[key] = inner
        return with_children(branch, children)

    return within(root, None)


def drop_nodes(
    branch: Branch, is_dropped: Callable[[TreeSpec, str], bool], parent: str | None = None
) -> Branch:
    """Return a tree without the nodes for which `is_dropped(node, path)` is true.

    A container that loses all its children is dropped too.
    """
    children = {}
    for key, child in branch.children.items():
        if is_dropped(child, path := child_name(parent, key)):
            continue
        if not isinstance(child, Branch) or not child.children:
            children[key] = child
        elif (rest := drop_nodes(child, is_dropped, path)).children:
            children[key] = rest
    return with_children(branch, children)


def with_children(branch: Branch, children: dict[Any, TreeSpec]) -> Branch:
    """Return a copy of a branch with a subset of its children.

    The children must keep their keys, so a sequence that loses any becomes a dict.
    """
    needs_all = branch.kind in (*SEQUENCE_KINDS, *SPARSE_KINDS)
    has_gaps = needs_all and len(children) < len(branch.children)
    return Branch("dict", children) if has_gaps else replace(branch, children=children)
