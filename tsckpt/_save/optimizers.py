"""Numbers the parameters of pipeline stages' optimizers, so that they are saved as one optimizer.

Each stage's state dict counts its parameters and groups from 0, so the same tensor names would mean
other parameters on each rank. In the whole job's numbering, a parameter's names decide its number,
and each stage's groups follow those of the stages before it. Rank 0's numbers stay as they are.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from tsckpt._save.flatten import FlatState
from tsckpt._values import object_graph
from tsckpt._values.keys import Escape, child_name
from tsckpt._values.pieces import Tie
from tsckpt._values.tree_spec import Branch, Leaf, TreeSpec, tensor_name

_Names: TypeAlias = tuple[str, ...]  # of one parameter

_NUMBERED = re.compile(r"(state|param_groups)/([0-9]+)(?![^/])")


class Stage(NamedTuple):
    """One rank's optimizer, in which every parameter has a name."""

    parameters: tuple[_Names, ...]
    group_count: int


class Numbering(NamedTuple):
    """Where one stage's parameters and groups lie in the whole job's optimizer."""

    numbers: list[int]  # of its parameters
    first_group: int
    parameters: tuple[_Names, ...]  # of all stages, in the order of their groups
    group_counts: tuple[int, ...]  # of each stage


def stages_in(state: FlatState, with_object_graph: bool) -> dict[str, Stage]:
    """Return a state's optimizers, each under the text that its tensors' names begin with."""
    return {
        prefix: Stage(branch.parameters, len(groups.children))
        for prefix, branch in _optimizers_in(state.tree_spec, None, _escape(with_object_graph))
        if branch.parameters and all(branch.parameters)
        if isinstance(groups := branch.children.get("param_groups"), Branch)
    }


def number_parameters(by_rank: list[dict[str, Stage]]) -> list[dict[str, Numbering]]:
    """Return each rank's numbering, for those optimizers that have different stages."""
    numberings: dict[str, dict[Stage, Numbering]] = {}
    for prefix in dict.fromkeys(prefix for own in by_rank for prefix in own):
        stages = list(dict.fromkeys(own[prefix] for own in by_rank if prefix in own))
        if len(stages) > 1:
            parameters = tuple(names for stage in stages for names in stage.parameters)
            numbers = {names: n for n, names in enumerate(dict.fromkeys(parameters))}
            counts = tuple(stage.group_count for stage in stages)
            numberings[prefix] = {
                stage: Numbering(
                    [numbers[names] for names in stage.parameters],
                    sum(counts[:i]),
                    parameters,
                    counts,
                )
                for i, stage in enumerate(stages)
            }
    return [
        {prefix: numberings[prefix][own[prefix]] for prefix in own.keys() & numberings.keys()}
        for own in by_rank
    ]


def renumbered(
    state: FlatState, numberings: dict[str, Numbering], with_object_graph: bool
) -> FlatState:
    """Return a copy of a state in which those optimizers have the whole job's numbers."""
    values = dict(state)
    escape = _escape(with_object_graph)
    found = dict(_optimizers_in(state.tree_spec, None, escape))
    plans = [_Renumbering(at, found[at], one, values) for at, one in numberings.items()]

    def rename(name: str) -> str:
        return next((plan.rename(name) for plan in plans if name.startswith(plan.prefix)), name)

    def with_new_branches(node: TreeSpec) -> TreeSpec:
        if isinstance(node, Leaf) and node.tensor is not None:
            return node._replace(tensor=rename(node.tensor))
        if not isinstance(node, Branch):
            return node
        new = replace(node, children={k: with_new_branches(c) for k, c in node.children.items()})
        return next((plan.rearranged(new) for plan in plans if plan.branch is node), new)

    new_values = {name: keys for plan in plans for name, keys in plan.new_keys_by_name().items()}
    tree_spec = with_new_branches(state.tree_spec or Branch())
    assert isinstance(tree_spec, Branch)
    return FlatState(
        list(map(rename, state.names)),
        [_with_first(new_values.get(name, value), rename) for name, value in state],
        tree_spec,
    )


class _Renumbering:
    """Applies a numbering to one optimizer's tensor names, tree spec and lists of parameters."""

    def __init__(
        self, prefix: str, branch: Branch, numbering: Numbering, values: dict[str, Any]
    ) -> None:
        self.prefix, self.branch, self._numbering = prefix, branch, numbering
        names = [
            tensor_name(leaf, f"{prefix}param_groups/{number}/params")
            for number, group in _children(branch.children["param_groups"]).items()
            if isinstance(leaf := _children(group).get("params"), Leaf)
        ]
        self._lists = {name: values[name] for name in names}
        keys = (key for some in self._lists.values() for key in some)
        # DCP's `get_state_dict` has names for keys, which need no change.
        pairs = zip(keys, numbering.numbers, strict=False)
        self._keys = {key: number for key, number in pairs if isinstance(key, int)}

    def rename(self, name: str) -> str:
        if not (match := _NUMBERED.match(name, len(self.prefix))):
            return name
        old = int(match[2])
        new = self._keys.get(old, old) if match[1] == "state" else self._numbering.first_group + old
        return f"{name[: match.start(2)]}{new}{name[match.end() :]}"

    def new_keys_by_name(self) -> dict[str, list[Any]]:
        """Return each group's new `params`, by its old tensor name."""
        return {name: [self._keys.get(k, k) for k in keys] for name, keys in self._lists.items()}

    def rearranged(self, branch: Branch) -> Branch:
        """Return the optimizer's branch with the new keys. Other stages' groups are left empty."""
        _, first, parameters, counts = self._numbering
        groups: dict[Any, TreeSpec] = {number: Branch() for number in range(sum(counts))}
        groups |= {first + n: one for n, one in _children(branch.children["param_groups"]).items()}
        slots = {
            self._keys.get(k, k): one for k, one in _children(branch.children["state"]).items()
        }
        children = {"state": Branch("dict", slots), "param_groups": Branch("list", groups)}
        return replace(
            branch, children=branch.children | children, parameters=parameters, group_counts=counts
        )


def _optimizers_in(
    branch: Branch | None, path: str | None, escape: Escape
) -> Iterator[tuple[str, Branch]]:
    if branch and branch.parameters:
        yield ("" if path is None else f"{path}/"), branch
    elif branch and Branch in map(type, branch.children.values()):
        for key, child in branch.children.items():
            if isinstance(child, Branch):
                yield from _optimizers_in(child, child_name(path, key, escape), escape)


def _children(node: TreeSpec) -> dict[Any, TreeSpec]:
    return node.children if isinstance(node, Branch) else {}


def _escape(with_object_graph: bool) -> Escape:
    return object_graph.escape if with_object_graph else str


def _with_first(value: Any, rename: Callable[[str], str]) -> Any:
    return Tie(rename(value.first), value.value) if isinstance(value, Tie) else value
