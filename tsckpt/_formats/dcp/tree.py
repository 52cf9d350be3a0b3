"""The values in a distributed checkpoint that are no tensors. Each is a `torch.save` of its own.

Undoes the flattening of a state, whose keys a distributed checkpoint joins with dots.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from tsckpt._core.errors import CheckpointError, Subject, without_frames
from tsckpt._core.selection import Region
from tsckpt._formats.dcp.metadata import Place
from tsckpt._formats.pytorch.files import Saved
from tsckpt._formats.pytorch.payload import ViewPayload
from tsckpt._formats.pytorch.tensors import View
from tsckpt._formats.pytorch.tree import Walk
from tsckpt._formats.pytorch.unpickling import Allowance, refusing
from tsckpt._transfer import reading
from tsckpt._transfer.workers import ONE_THREAD
from tsckpt._values import leaf_types
from tsckpt._values.tree_spec import Branch, Constant, TreeSpec, tensor_name


class Values:
    """Reads them all. A tensor within one, as in a tuple, becomes a constant too."""

    def __init__(
        self,
        path: str,
        places: Mapping[str, Place | None],
        read_saved: Callable[[Place | None, Subject], Saved],
    ) -> None:
        self.nodes: dict[str, TreeSpec] = {}
        self.problems: list[CheckpointError] = []  # of those that are None in `nodes`
        self._path, self._allowance = path, Allowance(0)
        self._walk, counted = Walk(self._allowance), set()
        for name, place in places.items():
            try:
                saved = read_saved(place, Subject(tensor=name))
                if place is not None and place not in counted:
                    counted.add(place)
                    self._allowance.add(place.size)
                with refusing(path):
                    self._allowance.spend(saved.pickle_bytes)
                    self.nodes[name] = self._read(self._walk.node(saved.root, name, 1), saved)
            except CheckpointError as error:
                self.nodes[name] = Constant(None)
                self.problems.append(without_frames(error))

    def notes(self) -> list[str]:
        return self._walk.notes()

    def _read(self, node: TreeSpec, saved: Saved) -> TreeSpec:
        if isinstance(node, Branch):
            return replace(
                node, children={k: self._read(c, saved) for k, c in node.children.items()}
            )
        if isinstance(node, Constant):
            return node
        view = self._walk.tensors[name := tensor_name(node, None)]
        if not isinstance(view, View):
            return self._walk.lost(name, "it is a tensor of a kind that tsckpt does not read")
        payload = ViewPayload(view, saved, Subject(tensor=name), self._path)
        self._allowance.spend(math.prod(view.shape) * view.dtype.itemsize)
        array = np.empty(view.shape, view.dtype.numpy)
        if array.size:
            reading.run(payload.read(Region.whole(array), True), True, ONE_THREAD)
        return Constant(array, leaf_types.TORCH)


def nested(values: Iterable[tuple[str, tuple[str | int, ...], TreeSpec]]) -> Branch:
    """Takes each value's flat name, the keys on the way to it, and its node."""
    root = Branch()
    made = {id(root): root}
    for name, keys, node in values:
        if not _put(root, keys, node, made):
            _put(root, (name,), node, made)
    for branch in made.values():  # a dict's keys were made strings, so numbers are positions
        positions = range(len(branch.children))
        if positions and all(position in branch.children for position in positions):
            branch.kind, branch.children = "list", {i: branch.children[i] for i in positions}
    return root


def _put(
    root: Branch, keys: tuple[str | int, ...], node: TreeSpec, made: dict[int, Branch]
) -> bool:
    """Not if another value is in the way. `made` has the containers made so far, by their ids."""
    parent = root
    for key in keys[:-1]:
        if key not in parent.children:
            parent.children[key] = new = Branch()
            made[id(new)] = new
        if id(parent.children[key]) not in made:
            return False
        parent = made[id(parent.children[key])]
    return parent.children.setdefault(keys[-1], node) is node
