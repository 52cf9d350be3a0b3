"""Undoes the flattening of a state, whose keys a distributed checkpoint joins with dots."""

from collections.abc import Iterable

from tsckpt._values.tree_spec import Branch, TreeSpec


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
