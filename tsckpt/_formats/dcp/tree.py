"""Rebuilds the tree spec of a distributed checkpoint: its plain values and its nesting."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from tsckpt._core.errors import CheckpointError, Subject, without_traceback
from tsckpt._formats.dcp.metadata import StorageInfo
from tsckpt._formats.pytorch.files import SavedFile
from tsckpt._formats.pytorch.payload import read_view
from tsckpt._formats.pytorch.tensors import TensorView
from tsckpt._formats.pytorch.tree import TreeBuilder
from tsckpt._formats.pytorch.unpickling import Budget, wrap_pickle_errors
from tsckpt._values import leaf_types
from tsckpt._values.tree_spec import Branch, Constant, TreeSpec, tensor_name


class PlainValues:
    """Reads all values that are not tensors. Each is stored as its own `torch.save` output.

    A tensor inside such a value, such as in a tuple, becomes a constant too.
    """

    def __init__(
        self,
        path: str,
        infos: Mapping[str, StorageInfo | None],
        read_saved: Callable[[StorageInfo | None, Subject], SavedFile],
    ) -> None:
        self.nodes: dict[str, TreeSpec] = {}
        self.problems: list[CheckpointError] = []  # of the values that are left as None in `nodes`
        self._budget = Budget(0)
        self._builder, counted = TreeBuilder(self._budget), set()
        for name, stored in infos.items():
            try:
                saved = read_saved(stored, Subject(tensor=name))
                if stored is not None and stored not in counted:
                    counted.add(stored)
                    self._budget.add(stored.size)
                with wrap_pickle_errors(path):
                    self._budget.spend(saved.pickle_bytes)
                    node = self._builder.node(saved.root, name, 1)
                    self.nodes[name] = self._read_tensors(node, saved)
            except CheckpointError as error:
                self.nodes[name] = Constant(None)
                self.problems.append(without_traceback(error))
        self.notes = self._builder.notes()

    def _read_tensors(self, node: TreeSpec, saved: SavedFile) -> TreeSpec:
        """Return the node with each tensor in it read into a constant."""
        if isinstance(node, Branch):
            children = {k: self._read_tensors(child, saved) for k, child in node.children.items()}
            return replace(node, children=children)
        if isinstance(node, Constant):
            return node
        view = self._builder.tensors[name := tensor_name(node, None)]
        if not isinstance(view, TensorView):
            return self._builder.drop(name, "it is a tensor of a kind that tsckpt does not read")
        self._budget.spend(math.prod(view.shape) * view.dtype.itemsize)
        return Constant(read_view(view, saved, Subject(tensor=name)), leaf_types.TORCH)


def unflatten(values: Iterable[tuple[str, tuple[str | int, ...], TreeSpec]]) -> Branch:
    """Undo DCP's flattening, which joins a state's keys with dots.

    Each item is a value's flat name, its path of keys and its node. If another value blocks that
    path, the flat name becomes the key.
    """
    root = Branch()
    made = {id(root): root}
    for name, keys, node in values:
        if not _insert(root, keys, node, made):
            _insert(root, (name,), node, made)
    for branch in made.values():  # DCP turns dict keys into strings, so ints are list indices
        positions = range(len(branch.children))
        if positions and all(position in branch.children for position in positions):
            branch.kind, branch.children = "list", {i: branch.children[i] for i in positions}
    return root


def _insert(
    root: Branch, keys: tuple[str | int, ...], node: TreeSpec, made: dict[int, Branch]
) -> bool:
    """Insert a node at a path of keys. Return False if another value is in the way.

    `made` holds the containers that have been created so far, by id.
    """
    parent = root
    for key in keys[:-1]:
        if key not in parent.children:
            parent.children[key] = new = Branch()
            made[id(new)] = new
        if id(parent.children[key]) not in made:
            return False
        parent = made[id(parent.children[key])]
    return parent.children.setdefault(keys[-1], node) is node
