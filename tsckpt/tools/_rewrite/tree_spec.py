"""Makes a state's structure agree with tensors that have been dropped or updated."""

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

# Says that a container did not move as a whole. It is compared by identity, so it is no real path.
_SCATTERED = "/ scattered /"


def following(root: Branch, new_names: Mapping[str, str]) -> Branch:
    """`new_names` lacks what is dropped. A container goes where all of its tensors have gone."""
    if all(new_names.get(name) == name for name in tensors_in(root)):
        return root
    mover = _Mover(new_names)
    finder = Finder(mover.unmoved_children(root, None))
    for path, node in mover.moves:
        if path is not None:
            finder.graft(path, node)
        elif isinstance(node, Branch):
            for key, child in node.children.items():
                finder.graft(child_name(None, key), child)
    return _rename_parameters(finder.root, mover.new_paths_in(root))


def _rename_parameters(branch: Branch, paths: Mapping[str, str]) -> Branch:
    """Make each optimizer call its parameters by their new paths."""
    children = {
        key: _rename_parameters(child, paths) if isinstance(child, Branch) else child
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
        self.moves: list[tuple[str | None, TreeSpec]] = []  # (new path, node); None is the root

    def new_paths_in(self, root: Branch) -> dict[str, str]:
        """Return the new path of each leaf that is kept, by its old one."""
        found = (self._new_paths(c, child_name(None, key)) for key, c in root.children.items())
        return {old: new for paths in found for old, new in (paths or {}).items()}

    def unmoved_children(self, branch: Branch, path: str | None) -> Branch:
        children = {}
        for key, child in branch.children.items():
            if (stays := self._unmoved_part(child, child_name(path, key))) is not None:
                children[key] = stays
        return with_children(branch, children)

    def _unmoved_part(self, node: TreeSpec, path: str) -> TreeSpec | None:
        paths = self._new_paths(node, path)
        if paths is None:
            return node  # it has no tensors that could move it
        if not paths:
            return None
        targets = {_new_container_path(path, old, new) for old, new in paths.items()}
        if len(targets) == 1 and (target := targets.pop()) is not _SCATTERED:
            if (updated := self._rename_leaves(node, path)) is None or target == path:
                return updated
            self.moves.append((target, updated))
            return None
        assert isinstance(node, Branch)
        rest = self.unmoved_children(node, path)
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

    def _rename_leaves(self, node: TreeSpec, path: str) -> TreeSpec | None:
        """Without what is dropped, and with the new name in each leaf."""
        if isinstance(node, Leaf):
            new = self._new_names.get(tensor_name(node, path))
            return None if new is None else Leaf(node.leaf_type, new)
        if isinstance(node, Constant):
            return node
        if self._new_paths(node, path) == {}:
            return None
        children = {
            k: self._rename_leaves(c, child_name(path, k)) for k, c in node.children.items()
        }
        return with_children(node, {k: c for k, c in children.items() if c is not None})


def _new_container_path(container: str, old: str, new: str) -> str | None:
    """Where a container has gone, for all that one leaf in it shows. None is the root."""
    rest = old.removeprefix(container)
    if new.endswith(rest):
        return new.removesuffix(rest)
    return None if f"/{new}" == rest else _SCATTERED
