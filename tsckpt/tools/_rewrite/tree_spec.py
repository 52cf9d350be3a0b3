"""Makes a state's structure agree with tensors that have been dropped or renamed."""

from collections.abc import Mapping
from dataclasses import replace

from tsckpt._values.keys import child_name
from tsckpt._values.object_graph import GRAPH_KEY, VALUE_SUFFIX, unescape
from tsckpt._values.tree_spec import (
    Branch,
    Constant,
    Finder,
    Leaf,
    TreeSpec,
    tensor_name,
    tensors_in,
    with_children,
)

_SCATTERED = "/ scattered /"  # compared by identity, so no real path can be it


def following(root: Branch, new_names: Mapping[str, str]) -> Branch:
    """`new_names` lacks what is dropped. A container goes where all of its tensors have gone."""
    if all(new_names.get(name) == name for name in tensors_in(root)):
        return root
    mover = _Mover(new_names)
    finder = Finder(mover.children_that_stay(root, None))
    for path, node in mover.moves:
        if path is not None:
            finder.graft(path, node)
        elif isinstance(node, Branch):
            for key, child in node.children.items():
                finder.graft(child_name(None, key), child)
    return _with_parameters_renamed(finder.root, mover.new_paths_in(root))


def _with_parameters_renamed(branch: Branch, paths: Mapping[str, str]) -> Branch:
    """Make each optimizer call its parameters by their new paths."""
    children = {
        key: _with_parameters_renamed(child, paths) if isinstance(child, Branch) else child
        for key, child in branch.children.items()
    }
    parameters = branch.parameters and tuple(
        tuple(paths.get(name, name) for name in names) for names in branch.parameters
    )
    return replace(branch, children=children, parameters=parameters)


class _Mover:
    """Takes out of a structure what is dropped or has moved, and notes where the latter went."""

    def __init__(self, new_names: Mapping[str, str]) -> None:
        self._new_names = new_names
        self.moves: list[tuple[str | None, TreeSpec]] = []

    def new_paths_in(self, root: Branch) -> dict[str, str]:
        """Return the new path of each leaf that is kept, by its old one."""
        found = (self._new_paths(c, child_name(None, key)) for key, c in root.children.items())
        return {old: new for paths in found for old, new in (paths or {}).items()}

    def children_that_stay(self, branch: Branch, path: str | None) -> Branch:
        children = {}
        for key, child in branch.children.items():
            if (stays := self._what_stays(child, child_name(path, key))) is not None:
                children[key] = stays
        return with_children(branch, children)

    def _what_stays(self, node: TreeSpec, path: str) -> TreeSpec | None:
        paths = self._new_paths(node, path)
        if paths is None:
            return node  # it has no tensors to go by
        if not paths:
            return None
        places = {_place_of(path, old, new) for old, new in paths.items()}
        if len(places) == 1 and (place := places.pop()) is not _SCATTERED:
            if (renamed := self._renamed(node, path)) is None or place == path:
                return renamed
            self.moves.append((place, renamed))
            return None
        assert isinstance(node, Branch)
        rest = self.children_that_stay(node, path)
        return rest if rest.children else None

    def _new_paths(self, node: TreeSpec, path: str) -> dict[str, str] | None:
        """By the path of each leaf that is kept. None if there was no leaf."""
        if isinstance(node, Constant):
            return None
        if isinstance(node, Leaf):
            if (new := self._new_names.get(old := tensor_name(node, path))) is None:
                return {}
            return {path: path if new == old else self._path_of(new)}
        found = [self._new_paths(c, child_name(path, key)) for key, c in node.children.items()]
        known = [paths for paths in found if paths is not None]
        return {old: new for paths in known for old, new in paths.items()} if known else None

    def _path_of(self, name: str) -> str:
        is_key = GRAPH_KEY in self._new_names and name.endswith(VALUE_SUFFIX)
        return unescape(name.removesuffix(VALUE_SUFFIX)) if is_key else name

    def _renamed(self, node: TreeSpec, path: str) -> TreeSpec | None:
        """Without what is dropped, and with the new name in each leaf."""
        if isinstance(node, Leaf):
            new = self._new_names.get(tensor_name(node, path))
            return None if new is None else Leaf(node.leaf_type, new)
        if isinstance(node, Constant):
            return node
        if self._new_paths(node, path) == {}:
            return None
        children = {k: self._renamed(c, child_name(path, k)) for k, c in node.children.items()}
        return with_children(node, {k: c for k, c in children.items() if c is not None})


def _place_of(container: str, old: str, new: str) -> str | None:
    """Where a container has gone, for all that one leaf in it shows. None is the root."""
    rest = old.removeprefix(container)
    if new.endswith(rest):
        return new.removesuffix(rest)
    return None if f"/{new}" == rest else _SCATTERED
