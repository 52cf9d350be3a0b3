"""The plan of one restore into a template: its reads, its changes and its mismatches.

The handlers fill in the plan, and `_restore/into.py` carries it out.
"""

from __future__ import annotations

import enum
import functools
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from tsckpt._core.dtypes import DType
from tsckpt._core.errors import InvalidArgumentError, MismatchError, TensorNotFoundError
from tsckpt._core.slices import Shape
from tsckpt._values import leaf_types
from tsckpt._values.adaptation import Fit, MatchRules
from tsckpt._values.building import Builder, as_numpy
from tsckpt._values.keys import EnumName, TooDeepError, name_of_key
from tsckpt._values.mismatches import LEFT_OVER, Mismatch, Mismatches
from tsckpt._values.pieces import Piece
from tsckpt._values.read_queue import Memory, ReadQueue, Thunk
from tsckpt._values.saved import Cursor
from tsckpt._values.tree_spec import Constant, Leaf

if TYPE_CHECKING:
    from tsckpt._values.handlers.base import Registry, TensorHandler


Undo: TypeAlias = Callable[[], object]
_Take: TypeAlias = Callable[[list[Any]], object]


class PendingLoad(NamedTuple):
    """A planned call that gives an object its state, such as `load_state_dict`."""

    path: str | None
    run: Callable[[], object]
    back_up: Callable[[], Undo]  # copies what `run` will replace
    may_raise: bool  # whether `run` can raise even though all checks have passed


class Changes:
    """The planned changes to the caller's values: tensors to fill in place, and then loads."""

    def __init__(self) -> None:
        self.filled: list[tuple[TensorHandler, Any]] = []
        self.loads: list[PendingLoad] = []
        self.started: list[PendingLoad] = []
        # Arrays that a load may replace but not write to: name -> function that checksums it.
        self.guarded: dict[str, Callable[[], int]] = {}
        self._undo_fills: list[Undo] | None = None
        self._undo_loads: list[Undo] = []

    def __bool__(self) -> bool:
        return bool(self.filled or self.loads)

    @property
    def may_raise(self) -> bool:
        return any(load.may_raise for load in self.loads)

    def back_up(self) -> None:
        """Copy everything that is about to change, for `undo`."""
        self._undo_loads = [load.back_up() for load in self.loads]
        self._undo_fills = [handler.back_up(tensor) for handler, tensor in self.filled]

    def announce_fills(self) -> None:
        for handler, tensor in self.filled:
            handler.announce_fill(tensor)

    def run_loads(self) -> set[str]:
        """Run the loads, and return the names in `guarded` whose arrays they have changed."""
        before = {name: checksum() for name, checksum in self.guarded.items()}
        for load in self.loads:
            self.started.append(load)
            load.run()
        return {name for name, checksum in self.guarded.items() if checksum() != before[name]}

    def undo(self) -> bool:
        """Roll back the changes, and return whether everything is as it was before."""
        if self._undo_fills is None:
            return not self.filled and not self.started
        try:
            for undo in (*self._undo_fills, *self._undo_loads[: len(self.started)]):
                undo()
        except Exception:  # an object's own code may raise anything; the first error is reported
            return False
        return True


class Restore(Builder):
    """The state that the handlers share while they match a template with a checkpoint.

    Matching changes nothing. It queues reads, and adds to these:

    - `mismatches`, any of which fails the restore;
    - `soft_mismatches`, which lie in an object's state, and which its `load_state_dict` may accept;
    - `changes`, which are made only after all new values have been read and checked;
    - `consumed`, the saved values that the template uses, so that leftovers can be found.

    What the `rules` excludes is consumed but not read, and the template keeps its own value.
    """

    def __init__(
        self,
        reads: ReadQueue,
        handlers: Registry,
        root: Cursor,
        rules: MatchRules,
        is_distributed: bool,
    ) -> None:
        super().__init__(reads, handlers, None)
        self.root, self.rules = root, rules
        self.tolerated = Mismatches()  # those that a handler has got past, under `strict=False`
        self.materialised: dict[Hashable, Any] = {}  # new tensors for those on PyTorch's `meta`
        self.leaves_meta = False  # whether `strict=False` leaves any of those there
        self.mismatches, self.soft_mismatches, self.changes = Mismatches(), Mismatches(), Changes()
        self.is_distributed = is_distributed
        self.has_new_values = False  # if not, the template itself is the result
        self.visited: list[tuple[Cursor, Any]] = []  # the values in the template and its objects
        self.has_moved_layers = False  # this rank takes layers that only other ranks saved
        self.took_saved_keys: set[str] = set()  # containers that get items with no template
        self.group_orders: dict[int, Any] = {}  # id of an optimizer -> its `GroupOrder`
        self._consumed: set[str] = set()
        self._newly_consumed = list(rules.excluded)
        self._leaf_paths: set[str | None] = set()
        self._deferred: list[Callable[[], object]] = []
        self._leftover_callbacks: list[tuple[Cursor, Collection[Any], _Take]] = []
        self._strict_subtrees: list[Cursor] = []
        self._checks: list[tuple[Cursor, Thunk]] = []
        self._updated: set[int] = set()
        self._first_occurrences: dict[int, tuple[Cursor, Any]] = {}  # by the id of an object
        self._checksums: dict[str, Callable[[], int]] = {}
        self._memory_counts: Counter[Memory] = Counter()

    # Dispatch: handlers call these for the values within a container.

    def match(self, saved: Cursor, template: Any) -> Thunk | None:
        """Plan to restore a value of the template.

        Returns None if the template keeps that object.
        """
        self.record_visit(saved, template)
        handler = self.handlers.for_value(template)
        if self.rules.may_exclude and self.leaves_out(saved):
            if self.rules.options.device is not None:
                handler.require_memory(self, saved, template)
            return None
        return self.attempt(saved, handler.match, self, saved, template)

    def build(self, saved: Cursor, like: Any) -> Thunk:
        """Plan a new value with the class, device and layout of `like`, which is not changed."""
        self.record_visit(saved, like)
        if self.leaves_out(saved):
            return lambda: self.copy_containers(like)
        new = self.attempt(saved, self.handlers.for_value(like).build, self, saved, like)
        return new or _mismatched_value

    def replace(self, saved: Cursor, template: Any) -> Thunk:
        """Plan to replace a value of the template with whatever was saved at its path."""
        self.require_unique_path(saved)
        self.has_new_values = True
        new = self.checked(saved, self.build(saved, template))
        self.consume([saved.stored_path or ""])
        return new

    def new(self, saved: Cursor) -> Thunk:
        """Plan a value that has no template, or record a mismatch if none is saved."""
        if (node := saved.node) is None:
            self.mismatches.add_missing(saved.path)
            return _mismatched_value
        is_sharded = isinstance(node, Leaf) and node.leaf_type == leaf_types.SHARDED_TORCH
        if is_sharded and self.is_distributed:
            self.mismatches.add(  # an unsharded tensor would only fail later
                saved.path,
                "DTensors are saved there, but into has none to show how to shard them; for an "
                "optimizer, give the optimizer itself",
            )
        if isinstance(node, Leaf | Constant):
            self.consume(saved.values())
        return super().new(saved)

    def new_children(self, saved: Cursor, keys: Collection[Any]) -> Thunk:
        return super().new_children(saved, self._included(saved, keys))

    def new_values(self, saved: Cursor, keys: Collection[Any]) -> Thunk:
        if keys:
            self.took_saved_keys.add(saved.stored_path or "")
        if len(included := self._included(saved, keys)) == len(keys):
            return super().new_values(saved, keys)
        children = self.new_children(saved, included)  # the others stay in place, as None
        return lambda: list(map(children().get, keys))

    def _included(self, saved: Cursor, keys: Collection[Any]) -> Collection[Any]:
        if not self.rules.may_exclude:
            return keys
        return [key for key in keys if not self.rules.excludes(saved.exact_child(key))]

    def leaves_out(self, saved: Cursor) -> bool:
        """Return whether the template keeps its value at a cursor, and if so, record that."""
        if not self.rules.excludes(saved):
            return False
        self.rules.record_kept(saved)
        self.rules.excluded.update(names := list(saved.values()))
        self.consume(names)
        return True

    def fit(self, name: str, shape: Shape, dtype: DType, piece: Piece | None = None) -> Fit:
        """Return how a stored tensor fits a target of that shape and dtype, or raise."""
        return self.rules.fit(name, self.reads.describe(name), (shape, dtype), piece)

    def update(self, template: Any, new: Any) -> Any:
        """Write a restored value into the template, and return what the parent should hold."""
        if new is template:
            return template
        if id(template) in self._updated:  # the template holds this container twice
            return template if self.are_equal(template, new) else self.copy_containers(new)
        return self.handlers.for_value(template).update(self, template, new)

    def mark_updated(self, container: Any) -> None:
        self._updated.add(id(container))

    def are_equal(self, one: Any, other: Any) -> bool:
        """Return whether two states have the same values, down to their classes and bits."""
        if one is other or type(one) is not type(other):
            return one is other
        return self.handlers.for_value(one).are_equal(one, other, self.are_equal)

    def copy(self, value: Any) -> Any:
        """Copy a state's containers and tensors. Objects within it are not copied."""
        return self.handlers.for_value(value).copy(value, self.copy)

    def copy_containers(self, value: Any) -> Any:
        """Copy a state's containers, but share its tensors."""
        handler = self.handlers.for_value(value)
        return value if handler.holds_elements else handler.copy(value, self.copy_containers)

    # Bookkeeping: handlers record what they find and plan.

    def attempt(
        self, saved: Cursor, call: Callable[..., Thunk | None], *arguments: Any
    ) -> Thunk | None:
        """Return `call(*arguments)`, or record its error as a mismatch and return None.

        Matching thus continues, and finds the other mismatches too.
        """
        try:
            return call(*arguments)
        except TooDeepError:
            raise
        except TensorNotFoundError:
            self.mismatches.add_missing(saved.path)
        except InvalidArgumentError as error:
            path = error.tensor or saved.tensor or saved.path
            self.mismatches.add(path, error.reason, getattr(error, "options", ()))
            self.consume([saved.tensor] if saved.tensor else saved.values())
        return None

    def record_visit(self, saved: Cursor, value: Any) -> None:
        """Add a value to `visited`, which is searched for enum classes and parameter names.

        NumPy arrays supply neither and can be very many, so they are skipped.
        """
        if type(value) is not np.ndarray:
            self.visited.append((saved, value))

    def record_object_memory(self, name: str, memory: Memory, checksum: Callable[[], int]) -> None:
        """Record an array in an object's state, which its load may copy into or replace."""
        if self._memory_counts[memory] < 2:  # one array may be the example for many saved ones
            self._memory_counts[memory] += 1
            self._checksums[name] = checksum
            self.reads.expect_copy(name, None, memory)

    def record_conflict(self, name: str, reason: str, group: list[str]) -> None:
        """Record that the arrays in `group` share memory but were saved with different values."""
        replaceable = {one: self._checksums[one] for one in group if one in self._checksums}
        if len(group) - len(replaceable) > 1:
            self.mismatches.add(name, reason)
        else:  # harmless if the objects replace their arrays instead of copying into them
            self.soft_mismatches.add(name, reason)
            self.changes.guarded |= replaceable

    def earlier_occurrence(self, saved: Cursor, target: Any) -> Cursor | None:
        """Return the cursor at which the template already had this same object, or None.

        If there is one, the restore fails unless both paths were saved with the same values.
        """
        first, _ = self._first_occurrences.setdefault(id(target), (saved, target))
        if first is saved or first.node is None:
            return None
        self.consume(saved.values())
        self.checked(saved, lambda: self._require_same_values(first, saved))
        return first

    def _require_same_values(self, first: Cursor, second: Cursor) -> None:
        if not self.are_equal(self.read_now(first), self.read_now(second)):
            raise InvalidArgumentError(
                f"into has the same object at {first.path!r}, but the two were saved with "
                "different values"
            )

    def read_now(self, saved: Cursor) -> Any:
        """Read the value at a cursor immediately, with its tensors as NumPy arrays."""
        return self.reads.run_now(lambda reads: Builder(reads, self.handlers, as_numpy).new(saved))

    def record_layers(self, cursors: Collection[Cursor]) -> None:
        """Record whether some of a state dict's tensors come from other ranks, which must be safe.

        If ranks had different weights under one name, the names do not tell which layer is which.
        """
        if not any(cursor.is_of_other_ranks for cursor in cursors):
            return
        self.has_moved_layers = True
        for cursor in cursors:
            is_weight = (cursor.path or "").endswith(("weight", "bias"))
            if is_weight and cursor.tensor in cursor.tree.ranks.differing:
                self.mismatches.add(
                    cursor.path,
                    "the ranks saved different layers under this name, so they cannot be split in "
                    "another way; name each layer as in the whole model",
                )
                return

    def require_unique_path(self, saved: Cursor) -> None:
        """Raise if the keys of an earlier leaf of the template join into the same path."""
        if saved.path in self._leaf_paths:
            raise InvalidArgumentError(f"into has {saved.path!r} twice")
        self._leaf_paths.add(saved.path)

    def consume(self, names: Iterable[str]) -> None:
        """Mark saved values as used by the template."""
        self._newly_consumed += names  # most restores never ask for the set

    @property
    def consumed(self) -> set[str]:
        """The names of the saved values that are used: by this rank, and after matching by any."""
        if self._newly_consumed:
            self._consumed.update(self._newly_consumed)
            self._newly_consumed.clear()
        return self._consumed

    def used_paths(self) -> set[str]:
        """Return the names of the values that are used, and the paths of their containers."""
        paths = self.consumed | {saved.path or "" for saved, _ in self.visited}
        paths -= self.rules.excluded
        return paths | {path[: end.start()] for path in paths for end in re.finditer("/", path)}

    def require_all_consumed(self, saved: Cursor) -> None:
        """Fail the restore later if a value under this cursor is used by no rank."""
        outer = self._strict_subtrees[-1].path if self._strict_subtrees else ""
        if outer is not None and not (outer and (saved.path or "").startswith(f"{outer}/")):
            self._strict_subtrees.append(saved)

    def on_unconsumed(self, saved: Cursor, keys: Collection[Any], take: _Take) -> None:
        """Call `take` after matching, with those of the saved keys that no rank has used."""
        if keys:
            self._leftover_callbacks.append((saved, keys, take))

    def unconsumed(self, saved: Cursor, keys: Collection[Any]) -> list[Any]:
        """Return those of the saved keys under which nothing has been used."""
        consumed, prefix, children = self.consumed, saved.prefix, saved.as_branch.children
        return [
            key
            for key in keys
            if prefix + name_of_key(key) not in consumed
            and (
                (type(child := children[key]) is Leaf and child.tensor is None)
                or consumed.isdisjoint(saved.values([key]))
            )
        ]

    def defer(self, saved: Cursor, plan: Callable[[], Thunk]) -> Thunk:
        """Postpone `plan` until the whole template has been visited, and return its thunk."""
        planned: list[Thunk | None] = []
        self._deferred.append(lambda: planned.append(self.attempt(saved, plan)))
        return lambda: (planned[0] or _mismatched_value)()

    def checked(self, saved: Cursor, new: Thunk) -> Thunk:
        """Have a thunk evaluated before anything changes, as it may fail. Returns it memoised."""
        self._checks.append((saved, new := functools.cache(new)))
        return new

    # Overrides of `Builder`: enums and code can only come from the template.

    def member(self, name: EnumName, saved: Cursor, value: Any = None) -> Any:
        """Resolve a saved enum member with the class of that name in the template."""
        kinds = [kind for kind in self._enums if kind.__name__ == name.class_name]
        if len(kinds) == 1:
            return name.member_of(kinds[0])
        if value is None:
            raise InvalidArgumentError(
                f"it holds the enum {name.qualified!r:.100}, whose class must come from into; "
                "put any of its members there",
                tensor=saved.path,
            )
        return value

    def placeholder(self, constant: Constant, saved: Cursor) -> Any:
        reason = "it is a pickled object that only its own code could rebuild"
        if constant.leaf_type == leaf_types.FUNCTION:
            reason = "it is a function, and must come from into, which has none there"
        raise InvalidArgumentError(reason, tensor=saved.path)

    @functools.cached_property
    def _enums(self) -> set[type[enum.Enum]]:
        return {kind for _, value in self.visited for kind in _enums_in(value)}

    # The stages after matching, in order.

    def finish_matching(self) -> set[str]:
        """Run the deferred plans, and return the names that are left over on this rank.

        The caller asks the other ranks whether they use those. With one rank, the set is empty.
        """
        while self._deferred:
            self._deferred.pop(0)()
        if not self.is_distributed:
            return set()
        names = {name for saved in self._strict_subtrees for name in saved.values()}
        for saved, keys, _ in self._leftover_callbacks:
            names.update(saved.values(keys), (saved.prefix + name_of_key(key) for key in keys))
        return names - self.consumed

    def resolve_leftovers(self) -> None:
        """Pass unused values to their `on_unconsumed` callbacks, or record them as mismatches.

        `consumed` must by now include what the other ranks use.
        """
        for saved, keys, take in self._leftover_callbacks:
            take(self.unconsumed(saved, keys))
        for saved in self._strict_subtrees:
            for name in saved.values():
                if name not in self.consumed:
                    self.consumed.add(name)
                    self.mismatches.add(name, LEFT_OVER)

    def run_checks(self) -> None:
        """Evaluate the thunks given to `checked`, and record their errors as mismatches."""
        for saved, check in self._checks:
            self.attempt(saved, check)

    def raise_mismatches(self) -> None:
        if self.mismatches:
            causes = self.mismatches.found
            raise self.error_for([*causes, *self.soft_mismatches.found], causes)

    def error_for(self, listed: list[Mismatch], causes: list[Mismatch]) -> MismatchError:
        """Return the error that lists some mismatches, of which `causes` must go for a next try."""
        left_over = {one.path for one in listed if one.reason == LEFT_OVER}
        tensors = self.root.tree.tensors
        unused = [name for name in tensors if name in left_over or name not in self.consumed]
        return Mismatches(listed).error(self.reads, causes, unused)

    def close(self) -> None:
        """Drop the plan, whose closures would keep the template alive in a reference cycle."""
        vars(self).clear()


def _mismatched_value() -> None:
    """Stand in for the thunk of a value with a mismatch, whose result is never used."""


def _enums_in(value: Any, depth: int = 3) -> Iterator[type[enum.Enum]]:
    """Yield the enum classes among a value's items and keys, which `visited` does not all have."""
    if isinstance(value, enum.Enum):
        yield type(value)
    elif depth and isinstance(value, list | tuple | deque | set | frozenset | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _enums_in(item, depth - 1)
