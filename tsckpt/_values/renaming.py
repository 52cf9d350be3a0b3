"""Updates a tree spec after tensors have been dropped or renamed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from tsckpt._core.text import common_start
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


def update_tree_spec(root: Branch, new_names: Mapping[str, str]) -> Branch:
    """Return the tree spec for `new_names`, which maps old names to new and omits dropped ones.

    If all tensors of a container moved to one place, the container moves there too, with its kind
    and its constants.
    """
    if all(new_names.get(name) == name for name in tensors_in(root)):
        return root
    mover = _Mover(root, new_names)
    finder = Finder(mover.unmoved_children(root, None))
    for path, node in mover.moves:
        if path is not None:
            finder.graft(path, node)
        elif isinstance(node, Branch):
            for key, child in node.children.items():
                finder.graft(child_name(None, key), child)
    paths = mover.new_paths_in(root)
    updated = _rename_parameters(finder.root, paths)
    _rename_versions(root, Finder(updated), paths)
    return updated


def new_paths(root: Branch, new_names: Mapping[str, str]) -> dict[str, str]:
    """Return the path that `update_tree_spec` gives each leaf, by its old one."""
    return _Mover(root, new_names).new_paths_in(root)


def moved_scopes(old: str, new: str, separator: str) -> Iterator[tuple[str, str]]:
    """Yield the old and new names of the scopes that a renamed leaf lies in, from the innermost.

    It ends with the scope whose own name has changed. The outermost scope is "".
    """
    while old and new:
        (old, _, _), (new, _, _) = old.rpartition(separator), new.rpartition(separator)
        yield old, new
        if old.rpartition(separator)[2] != new.rpartition(separator)[2]:
            return


def _rename_versions(root: Branch, updated: Finder, paths: Mapping[str, str]) -> None:
    """Record the versions of PyTorch's modules under their new names.

    A module that finds no version of its own may convert its weights as if they were old.
    """
    versions: dict[str, dict[str, object]] = defaultdict(dict)
    for path, branch in _branches(root):
        for key in branch.children if branch.versions else ():
            if isinstance(key, str) and (new := paths.get(child_name(path, key))):
                container, _, new_key = new.rpartition("/")
                for module, new_module in moved_scopes(key, new_key, "."):
                    if module in (branch.versions or ()):
                        versions[container][new_module] = (branch.versions or {})[module]
    for container, moved in versions.items():
        if isinstance(found := updated.find(container or None), Branch):
            found.versions = (found.versions or {}) | moved
            found.kind = "ordered dict" if found.kind == "dict" else found.kind


def _branches(branch: Branch, path: str | None = None) -> Iterable[tuple[str | None, Branch]]:
    yield path, branch
    for key, child in branch.children.items():
        if isinstance(child, Branch):
            yield from _branches(child, child_name(path, key))


def _rename_parameters(branch: Branch, paths: Mapping[str, str]) -> Branch:
    """Update the parameter names that PyTorch optimizers record, given new paths by old ones."""
    children = {
        key: _rename_parameters(child, paths) if isinstance(child, Branch) else child
        for key, child in branch.children.items()
    }
    parameters = branch.parameters and tuple(
        tuple(paths.get(name, name) for name in names) for names in branch.parameters
    )
    return replace(branch, children=children, parameters=parameters)


class _Mover:
    """Removes dropped and moved nodes from a tree spec, and lists the moved ones in `moves`."""

    def __init__(self, root: Branch, new_names: Mapping[str, str]) -> None:
        self._new_names = new_names
        self._optimizer_states = {
            child_name(path, "state")
            for path, branch in _branches(root)
            if branch.children.keys() >= {"state", "param_groups"}
        }
        self.moves: list[tuple[str | None, TreeSpec]] = []  # (new path, node); None is the root

    def new_paths_in(self, root: Branch) -> dict[str, str]:
        """Return the new path of each leaf that is kept, by its old one."""
        found = (self._new_paths(c, child_name(None, key)) for key, c in root.children.items())
        return {old: new for paths in found for old, new in (paths or {}).items()}

    def unmoved_children(self, branch: Branch, path: str | None) -> Branch:
        """Return the branch without what is dropped or moved."""
        children = {}
        for key, child in branch.children.items():
            if (stays := self._unmoved_part(child, child_name(path, key))) is not None:
                children[key] = stays
        return with_children(branch, children)

    def _unmoved_part(self, node: TreeSpec, path: str) -> TreeSpec | None:
        """Return the part of a node that stays at its path, or None. Record what moves."""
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
        """Map the old path of each kept leaf under a node to its new one.

        Returns None if the node never had a leaf, and an empty dict if all of them are dropped.
        """
        if isinstance(node, Constant):
            return None
        if isinstance(node, Leaf):
            if (new := self._new_names.get(old := tensor_name(node, path))) is None:
                return {}
            return {
                path: path
                if new == old
                else self._keep_slot_key(path, self._path_of(path, old, new))
            }
        found = [self._new_paths(c, child_name(path, key)) for key, c in node.children.items()]
        known = [paths for paths in found if paths is not None]
        return {old: new for paths in known for old, new in paths.items()} if known else None

    def _path_of(self, path: str, old: str, new: str) -> str:
        """Return the new path of the leaf at `path`, whose tensor gets a new name."""
        if GRAPH_KEY in self._new_names and new.endswith(VALUE_SUFFIX):
            return unescape(new.removesuffix(VALUE_SUFFIX))
        if old == path or old != path.replace("/", "."):
            return new
        # DCP joins keys with dots, so the unchanged ends of the name show where its keys part.
        start = common_start(old, new)
        end = common_start(reversed(old[start:]), reversed(new[start:]))
        return path[:start] + new[start : len(new) - end] + path[len(path) - end :]

    def _keep_slot_key(self, old: str, new: str) -> str:
        """Undo the renaming of a parameter in an optimizer's state, as its groups list that key."""
        before, after = old.rsplit("/", 2), new.rsplit("/", 2)
        is_slot = len(before) == len(after) == 3 and before[0] in self._optimizer_states
        return f"{after[0]}/{before[1]}/{after[2]}" if is_slot and not before[1].isdigit() else new

    def _rename_leaves(self, node: TreeSpec, path: str) -> TreeSpec | None:
        """Return the node without its dropped leaves, and with the new name in each other leaf."""
        if isinstance(node, Leaf):
            new = self._new_names.get(tensor_name(node, path))
            return None if new is None else Leaf(node.leaf_type, new)
        if isinstance(node, Constant):
            return node
        if self._new_paths(node, path) == {}:
            return None
        pairs = ((k, self._rename_leaves(c, child_name(path, k))) for k, c in node.children.items())
        return with_children(node, {k: c for k, c in pairs if c is not None})


def _new_container_path(container: str, old: str, new: str) -> str | None:
    """Return where a container has moved, judging by one leaf's old and new path.

    Returns None for the root, and `_SCATTERED` if the leaf's path within the container changed.
    """
    rest = old.removeprefix(container)
    if new.endswith(rest):
        return new.removesuffix(rest)
    return None if f"/{new}" == rest else _SCATTERED
