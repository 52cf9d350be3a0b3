"""Merges the tree specs of a job's ranks into one, and keeps each rank's own as edits to that.

An edit is JSON text, `[path, value]`. It replaces what lies at that path of keys and positions in
the merged tree spec's JSON. So a rank whose generator has another seed costs a few bytes.
"""

import functools
import json
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from tsckpt._core.types import Ranks
from tsckpt._values import tree_spec_json
from tsckpt._values.keys import child_name
from tsckpt._values.tree_spec import Branch, Finder, merge_trees, tensors_in


class RankTrees(NamedTuple):
    """The tree specs of all ranks."""

    merged: bytes  # has the keys of all, and where they conflict, what the lowest rank has
    conflicts: list[str]  # the paths at which they do
    joined: list[str]  # the paths of the mappings that have more keys than some rank's had
    tensors: set[str]  # those in `merged`
    unmerged: dict[str, Ranks]  # the tensors that a conflict has kept out of it, and who has each
    edits: dict[bytes, Ranks]


def merge(by_rank: list[bytes], names: Collection[str]) -> RankTrees:
    """Merge the ranks' encoded tree specs. `names` are those of all their tensors."""
    ranks_by_tree: dict[bytes, list[int]] = defaultdict(list)
    for rank, encoded in enumerate(by_rank):
        ranks_by_tree[encoded].append(rank)
    if len(ranks_by_tree) == 1:
        return RankTrees(by_rank[0], [], [], set(names), {}, {})

    conflicts: dict[str, None] = {}
    trees = [tree_spec_json.decode(encoded, names) for encoded in ranks_by_tree]
    root = trees[0]
    for other in trees[1:]:
        root = merge_trees(root, other, None, lambda path, *_: conflicts.setdefault(path))
    merged, tensors = tree_spec_json.encode(root), set(tensors_in(root))
    parsed = _parse(merged)
    unmerged: dict[str, list[int]] = defaultdict(list)
    edits: dict[bytes, list[int]] = defaultdict(list)
    trees = [_with_whole_optimizers(tree, root) for tree in trees]
    for tree, ranks in zip(trees, ranks_by_tree.values(), strict=True):
        own = _parse(tree_spec_json.encode(tree))
        for edit in _edits(parsed, own, []):
            edits[json.dumps(edit, separators=(",", ":")).encode()] += ranks
        if len(tensors) < len(names):
            for name in sorted(set(tensors_in(tree)) - tensors):
                unmerged[name] += ranks
    joined = {path for tree in trees for path in _with_fewer_keys(tree, root, None)}
    return RankTrees(
        merged,
        list(conflicts),
        sorted(joined - conflicts.keys()),
        tensors,
        _sorted(unmerged),
        _sorted(edits),
    )


def edited(merged: bytes, edits: Iterable[bytes]) -> bytes:
    """Return a rank's own encoded tree spec. Raises ValueError if an edit is malformed."""
    try:
        holder = [_parse(merged)]
        for edit in edits:
            path, value = json.loads(edit)
            keys: list[Any] = [0, *path]
            functools.reduce(operator.getitem, keys[:-1], holder)[keys[-1]] = value
        return json.dumps(holder[0]).encode()
    except (TypeError, LookupError, RecursionError) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from None


def lacking(tree: Branch, paths: frozenset[str]) -> frozenset[str]:
    """Return those of the paths and tensor names at which a tree has nothing."""
    find = Finder(tree).find
    return frozenset(path for path in paths.difference(tensors_in(tree)) if find(path) is None)


def _with_fewer_keys(own: Branch, merged: Branch, path: str | None) -> Iterator[str]:
    if path is not None and len(own.children) < len(merged.children):
        yield path
    for key, child in own.children.items():
        if isinstance(child, Branch) and isinstance(other := merged.children.get(key), Branch):
            yield from _with_fewer_keys(child, other, child_name(path, key))


def _with_whole_optimizers(own: Branch, merged: Branch) -> Branch:
    """Give a rank's tree the other ranks' shares of each optimizer that is spread over them.

    Which parameters a rank has may change, even if the number of ranks does not.
    """
    if own.group_counts:
        conflicts: list[str] = []
        whole = merge_trees(own, merged, None, lambda path, *_: conflicts.append(path))
        return whole if conflicts else merged  # the same but for the order, and it needs no edits
    children = {
        key: _with_whole_optimizers(child, other)
        for key, child in own.children.items()
        if isinstance(child, Branch) and isinstance(other := merged.children.get(key), Branch)
    }
    return replace(own, children=own.children | children) if children else own


def _edits(old: Any, new: Any, path: list[Any]) -> Iterator[tuple[list[Any], Any]]:
    if old == new and repr(old) == repr(new):  # as 1 == True
        return
    if type(old) is type(new) is dict and old.keys() == new.keys():
        keys: Iterable[Any] = old
    elif type(old) is type(new) is list and len(old) == len(new):
        keys = range(len(old))
    else:
        yield path, new
        return
    for key in keys:
        yield from _edits(old[key], new[key], [*path, key])


def _parse(encoded: bytes) -> Any:
    return json.loads(encoded.decode("utf-8", "surrogatepass"))


def _sorted(ranks_by_key: dict[Any, list[int]]) -> dict[Any, Ranks]:
    return {key: tuple(sorted(ranks)) for key, ranks in ranks_by_key.items()}
