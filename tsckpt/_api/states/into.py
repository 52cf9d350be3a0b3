"""Loads a checkpoint into the caller's own state. Nothing changes until all has been checked."""

import operator
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from tsckpt._api.handle import Handle
from tsckpt._api.states.filling import Later
from tsckpt._api.states.leaves import selection_for
from tsckpt._api.states.like import require_distinct
from tsckpt._api.states.matching import Matching
from tsckpt._api.states.objects import restore_object
from tsckpt._api.team import Team
from tsckpt._core.errors import InvalidArgumentError, note_overwritten
from tsckpt._transfer.workers import Progress
from tsckpt._values import forms
from tsckpt._values.adapters import jax_arrays
from tsckpt._values.arrays import SCALAR_TYPES, is_tensor
from tsckpt._values.containers import (
    SEQUENCES,
    Container,
    is_namespace,
    is_one_tensor,
    is_plain,
    is_stateful,
    open_container,
)
from tsckpt._values.nests import Nest
from tsckpt._values.structure import SEQUENCE_KINDS, Branch, Constant, Leaf, Structure, is_constant


def read_into(handle: Handle, team: Team, state: Any, progress: Progress | None) -> Any:
    matching, finishers = Matching(handle, team), []

    def match() -> list[str]:
        handle.catalog.require_whole()
        finishers.append(_Template(matching, state).match())
        return list(matching.left_over)

    def prepare() -> None:
        matching.raise_problems()
        matching.filling.read_new(progress)
        for check in matching.checks:
            matching.attempt(check)
        matching.raise_problems()

    matching.settle_left_over(team.gather("load: match", match))
    team.each("load: check", prepare)
    has_changed = bool(matching.filling.targets)
    try:
        team.each("load: read", matching.filling.read_in_place)
        has_changed = True
        return team.each("load: finish", finishers[0])
    except BaseException as error:
        if has_changed:
            note_overwritten(error)
        raise


class _Template:
    """Its dicts choose what is loaded. Any other container must take all that it has saved."""

    def __init__(self, matching: Matching, state: Any) -> None:
        self._matching, self._saved, self._state = matching, matching.saved, state
        self._nest = Nest(state, self._open, self._saved.escape)

    def match(self) -> Later:
        """Gives what puts the state together."""
        nest, saved = self._nest, self._saved
        if nest.has_unnamed_leaf:
            return self._match_root()
        paths, names = saved.paths_of(nest.names), saved.tensors_of(nest.names)
        require_distinct(saved.catalog, names, "into")
        self._matching.claimed.update(names)
        replacements = list(map(self._match_leaf, nest.leaves, paths, names))
        self._note_left_over()
        if not any(replacements):
            return lambda: self._state

        def finish() -> Any:
            values = [
                new() if new else old for new, old in zip(replacements, nest.leaves, strict=True)
            ]
            return (
                self._state if all(map(operator.is_, values, nest.leaves)) else nest.rebuild(values)
            )

        return finish

    def _open(self, value: Any) -> Container | None:
        if is_stateful(value) or (value is not self._state and self._is_replaced(value)):
            return None
        return open_container(value)

    def _is_replaced(self, value: Any) -> bool:
        """Whether it holds nothing to fill, and so gives way to whatever was saved in its place."""
        if isinstance(value, SCALAR_TYPES) or is_constant(value):
            return True
        if not isinstance(value, (*SEQUENCES, deque, Counter, defaultdict)):
            return _is_empty(value)
        if self._saved.is_recorded:
            return is_plain(value)
        return is_one_tensor(value) if isinstance(value, SEQUENCES) else _is_empty(value)

    def _match_root(self) -> Later:
        if not is_stateful(self._state):
            kind = type(self._state).__name__
            raise InvalidArgumentError(f"expected a mapping of tensors, got {kind}")
        return restore_object(self._matching, self._saved.root, None, self._state)

    def _match_leaf(self, leaf: Any, path: str, name: str) -> Later | None:
        """None if the leaf itself is to stay."""
        matching, new = self._matching, None
        if type(leaf) is not np.ndarray and (is_stateful(leaf) or self._is_replaced(leaf)):
            return self._match_saved(leaf, path, name)
        if name not in matching.catalog.entries:
            if isinstance(node := self._saved.find(path), Constant) and is_tensor(node.value):
                return matching.replacement(node, path, leaf)
            matching.note_missing(name)
        elif jax_arrays.is_template(leaf):
            form = node.form if isinstance(node := self._saved.find(path), Leaf) else forms.ARRAY
            new = matching.attempt(matching.leaves.new_like, name, leaf, form)
        else:
            matching.attempt(matching.leaves.fill, name, leaf)
        return new

    def _match_saved(self, leaf: Any, path: str, name: str) -> Later | None:
        matching, node = self._matching, self._saved.find(path)
        if name in matching.catalog.entries and not isinstance(node, Leaf):
            node = Leaf(tensor=name)  # beside TensorFlow's own object graph
        if node is None and not self._saved.is_recorded and _leaves_no_trace(leaf):
            return None
        if node is None:
            matching.note_missing(name)
            return None
        if is_stateful(leaf):
            return restore_object(matching, node, path, leaf)
        if isinstance(leaf, SCALAR_TYPES):
            self._check_scalar(leaf, node, name)
        return matching.replacement(node, path, leaf)

    def _check_scalar(self, leaf: Any, node: Structure, name: str) -> None:
        """A Python scalar has no dtype to keep: a loss may begin as 0, or a best one as None."""
        matching = self._matching
        if isinstance(node, Branch):
            matching.note(name, f"it is saved as a {node.kind}, but into has {leaf!r:.60}")
        elif isinstance(node, Leaf):
            has_dtype = isinstance(leaf, np.generic) and not isinstance(leaf, str | bytes)
            if has_dtype or matching.catalog.entry(name).shape:
                matching.attempt(selection_for, matching.catalog, name, leaf, "into")

    def _note_left_over(self) -> None:
        within = None  # the name of the last one that was checked, with all that it holds
        for name, _, container in reversed(self._nest.visits):
            is_whole = container.is_record or container.kind in SEQUENCE_KINDS
            if not is_whole or (within and name and name.startswith(within)):
                continue
            path = None if name is None else self._saved.paths_of([name])[0]
            if node := self._saved.find(path):
                self._matching.note_left_over(node, path)
            if name is None:
                return
            within = f"{name}/"


def _is_empty(value: Any) -> bool:
    """As the state of a fresh optimizer is, or a namespace that is to take the saved arguments."""
    if isinstance(value, Mapping):
        return isinstance(value, dict) and not value
    return is_namespace(value) and not vars(value)


def _leaves_no_trace(leaf: Any) -> bool:
    """In a checkpoint that records no structure."""
    return leaf is None or _is_empty(leaf.state_dict() if is_stateful(leaf) else leaf)
