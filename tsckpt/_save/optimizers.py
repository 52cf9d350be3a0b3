"""Makes the ranks' shares of an optimizer fit together, so that they are saved as one optimizer.

Each pipeline stage counts its parameters and groups from 0, so the same tensor names would mean
other parameters on each rank. In the whole job's numbering, a parameter's names decide its number,
and each stage's groups follow those of the stages before it. Rank 0's numbers stay as they are.

A ZeRO optimizer has one numbering already, but all of its shares must be there. A rank that has
consolidated it has copies of the others', which may be stale, and so are used only if they must be.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._save.flatten import FlatState
from tsckpt._values import object_graph
from tsckpt._values.keys import Escape, child_name
from tsckpt._values.pieces import Tie
from tsckpt._values.tree_spec import Branch, Leaf, OptimizerShare, TreeSpec, tensor_name

_Names: TypeAlias = tuple[str, ...]  # of one parameter

_NUMBERED = re.compile(r"(state|param_groups)/([0-9]+)(?![^/])")


class _Stage(NamedTuple):
    """The parameters that one pipeline stage optimizes."""

    parameters: tuple[_Names, ...]
    group_count: int


class LocalOptimizer(NamedTuple):
    """An optimizer as one rank has it."""

    stage: _Stage
    share: OptimizerShare


class _Numbering(NamedTuple):
    """Where one stage's parameters and groups lie in the whole job's optimizer."""

    numbers: list[int]  # of its parameters
    first_group: int
    parameters: tuple[_Names, ...]  # of all stages, in the order of their groups
    group_counts: tuple[int, ...]  # of each stage


class Change(NamedTuple):
    """What a rank must do to one of its optimizers."""

    numbering: _Numbering | None
    dropped: tuple[int, ...]  # the parameters whose state another rank saves


def optimizers_in(state: FlatState, with_object_graph: bool) -> dict[str, LocalOptimizer]:
    """Return a state's optimizers, each under the text that its tensors' names begin with."""
    found = {}
    for prefix, branch in _branches_in(state.tree_spec, None, _escape(with_object_graph)):
        assert branch.share is not None
        group_count = len(_children(branch.children["param_groups"]))
        found[prefix] = LocalOptimizer(_Stage(branch.parameters or (), group_count), branch.share)
    return found


def plan_changes(by_rank: list[dict[str, LocalOptimizer]]) -> list[dict[str, Change]]:
    """Return the changes for each rank's optimizers. Raises if some share of one is missing."""
    changes: list[dict[str, Change]] = [{} for _ in by_rank]
    for prefix in dict.fromkeys(itertools.chain(*by_rank)):
        ranks_by_stage: dict[_Stage, dict[int, OptimizerShare]] = {}
        for rank, own in enumerate(by_rank):
            if prefix in own:
                ranks_by_stage.setdefault(own[prefix].stage, {})[rank] = own[prefix].share
        numberings = _number(list(ranks_by_stage))
        for stage, shares in ranks_by_stage.items():
            has_all = _has_all_shares(prefix, list(shares.values()))
            for rank, share in shares.items():
                change = Change(numberings.get(stage), (share.copies or ()) if has_all else ())
                if any(change):
                    changes[rank][prefix] = change
    return changes


def _number(stages: list[_Stage]) -> dict[_Stage, _Numbering]:
    """Number the stages' parameters, if there are several stages and every parameter has a name."""
    if len(stages) < 2 or not all(stage.parameters and all(stage.parameters) for stage in stages):
        return {}
    parameters = tuple(names for stage in stages for names in stage.parameters)
    numbers = {names: number for number, names in enumerate(dict.fromkeys(parameters))}
    counts = tuple(stage.group_count for stage in stages)
    return {
        stage: _Numbering([numbers[names] for names in stage.parameters], first, parameters, counts)
        for stage, first in zip(stages, itertools.accumulate(counts, initial=0), strict=False)
    }


def _has_all_shares(prefix: str, shares: list[OptimizerShare]) -> bool:
    """Return whether each share is saved by its own rank. Raise if no copies can stand in."""
    count = max(share.rank_count for share in shares)
    if len({share.rank for share in shares}) == count:
        return True
    if all(share.copies is None for share in shares):
        raise InvalidArgumentError(OptimizerShare.missing(count), tensor=prefix.removesuffix("/"))
    return False


def changed(state: FlatState, changes: dict[str, Change], with_object_graph: bool) -> FlatState:
    """Return a state with those changes to its optimizers. The original stays as it is."""
    if not changes:
        return state
    branches = dict(_branches_in(state.tree_spec, None, _escape(with_object_graph)))
    values = dict(state)
    edits = [_Edit(prefix, branches[prefix], one, values) for prefix, one in changes.items()]

    def rename(name: str) -> str | None:
        return next((edit.rename(name) for edit in edits if name.startswith(edit.prefix)), name)

    def with_new_branches(node: TreeSpec) -> TreeSpec:
        if isinstance(node, Leaf) and node.tensor is not None:
            return node._replace(tensor=rename(node.tensor))
        if not isinstance(node, Branch):
            return node
        new = replace(node, children={k: with_new_branches(c) for k, c in node.children.items()})
        return next((edit.rearranged(new) for edit in edits if edit.branch is node), new)

    tree_spec = with_new_branches(state.tree_spec or Branch())
    assert isinstance(tree_spec, Branch)
    new_values = {name: keys for edit in edits for name, keys in edit.new_keys_by_name().items()}
    result = FlatState([], [], tree_spec)
    for name, value in state:
        if isinstance(value, Tie):
            value = Tie(first, value.value) if (first := rename(value.first)) else value.value
        if (new_name := rename(name)) is not None:
            result.names.append(new_name)
            result.values.append(new_values.get(name, value))
    return result


class _Edit:
    """Applies a change to one optimizer's tensor names, tree spec and lists of parameters."""

    def __init__(self, prefix: str, branch: Branch, change: Change, values: dict[str, Any]) -> None:
        self.prefix, self.branch = prefix, branch
        self._numbering, self._dropped = change.numbering, set(change.dropped)
        names = [
            tensor_name(leaf, f"{prefix}param_groups/{number}/params")
            for number, group in _children(branch.children["param_groups"]).items()
            if isinstance(leaf := _children(group).get("params"), Leaf)
        ]
        self._lists = {name: values[name] for name in names}
        keys = (key for some in self._lists.values() for key in some)
        # DCP's `get_state_dict` has names for keys, which need no change.
        pairs = zip(keys, change.numbering.numbers if change.numbering else (), strict=False)
        self._keys = {key: number for key, number in pairs if isinstance(key, int)}

    def rename(self, name: str) -> str | None:
        """Return a tensor's new name, or None if it is dropped."""
        if not (match := _NUMBERED.match(name, len(self.prefix))):
            return name
        number = int(match[2])
        if match[1] == "param_groups":
            number += self._numbering.first_group if self._numbering else 0
        elif number in self._dropped:
            return None
        else:
            number = self._keys.get(number, number)
        return f"{name[: match.start(2)]}{number}{name[match.end() :]}"

    def new_keys_by_name(self) -> dict[str, list[Any]]:
        """Return each group's new `params`, by its old tensor name."""
        return {name: [self._keys.get(k, k) for k in keys] for name, keys in self._lists.items()}

    def rearranged(self, branch: Branch) -> Branch:
        """Return the optimizer's branch with the new keys. Other stages' groups are left empty."""
        old = _children(branch.children["state"])
        slots = {self._keys.get(key, key): old[key] for key in old if key not in self._dropped}
        branch = replace(branch, children=branch.children | {"state": Branch("dict", slots)})
        if self._numbering is None:
            return branch
        _, first, branch.parameters, branch.group_counts = self._numbering
        groups: dict[Any, TreeSpec] = {n: Branch() for n in range(sum(branch.group_counts))}
        groups |= {first + n: one for n, one in _children(branch.children["param_groups"]).items()}
        branch.children["param_groups"] = Branch("list", groups)
        return branch


def _branches_in(
    branch: Branch | None, path: str | None, escape: Escape
) -> Iterator[tuple[str, Branch]]:
    """Yield the branch of each optimizer, with the text that its tensors' names begin with."""
    if branch and branch.share:
        yield ("" if path is None else f"{path}/"), branch
    elif branch and Branch in map(type, branch.children.values()):
        for key, child in branch.children.items():
            if isinstance(child, Branch):
                yield from _branches_in(child, child_name(path, key, escape), escape)


def _children(node: TreeSpec) -> dict[Any, TreeSpec]:
    return node.children if isinstance(node, Branch) else {}


def _escape(with_object_graph: bool) -> Escape:
    return object_graph.escape if with_object_graph else str
