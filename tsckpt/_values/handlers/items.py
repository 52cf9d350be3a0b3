"""Pairs the items of a live sequence or mapping with those of a saved one."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from tsckpt._values.building import is_simple_leaf
from tsckpt._values.handlers.plain import SIMPLE_TYPES
from tsckpt._values.handlers.pytorch import memory
from tsckpt._values.handlers.pytorch.memory import is_torch_tensor
from tsckpt._values.keys import name_of_key
from tsckpt._values.read_queue import Thunk
from tsckpt._values.restoring import Restore
from tsckpt._values.saved import Cursor


class ItemPlan:
    """Plans the items of one container.

    Call `match` or `build` for the live items, `take` for any of the `extra_keys`, and after the
    reads `values` for the result.
    """

    def __init__(self, restore: Restore, saved: Cursor, live: dict[Any, Any]) -> None:
        self._restore, self._saved, self._live = restore, saved, live
        self._children = children = saved.as_branch.children
        # A scalar that replaces a scalar needs no template, so these are read in bulk.
        self._simple = [
            key
            for key, value in live.items()
            if type(value) in SIMPLE_TYPES
            and type(key) in (int, str)
            and is_simple_leaf(children.get(key))
            and not (restore.rules.may_exclude and restore.rules.excludes(saved.child(key)))
        ]
        simple = set(self._simple)
        self._others = [key for key in live if key not in simple]
        own_keys = {name_of_key(key): key for key in self._others}
        self._own_keys = {}  # saved key -> the live key with the same name
        self.extra_keys = []  # the saved keys that match no live key
        for key in children if not simple else (key for key in children if key not in simple):
            if own_keys and (name := name_of_key(key)) in own_keys:
                self._own_keys[key] = own_keys[name]
            else:
                self.extra_keys.append(key)
        # Set if two keys have the same name, such as 1 and "1".
        self.has_ambiguous_keys = len(own_keys) < len(self._others) or (
            len(set(self._own_keys.values())) < len(self._own_keys)
        )
        # A module's state dict, in a job that may have split the layers in another way. Its keys
        # follow the layers, while those of any other container are each rank's own data.
        self.holds_layers = restore.is_distributed and any(
            isinstance(key, str) and "." in key and is_torch_tensor(live[key])
            for key in self._others
        )
        self.missing: list[Any] = []  # the live keys that `build` found nothing for
        self._planned: dict[Any, Thunk | None] = {}
        self._bulk_values: list[Thunk] = []

    def match(self) -> None:
        """Plan to restore the live items as values of a template."""
        self.take(self._simple)
        for key in self._others:
            self._planned[key] = self._restore.match(self._saved.child(key), self._live[key])

    def build(self) -> None:
        """Plan a new value like each live item that was saved."""
        self.take(self._simple)
        cursors = {key: self._saved.child(key) for key in self._others}
        if self.holds_layers:
            self._restore.record_layers(cursors.values())
        for key, cursor in cursors.items():
            like = self._live[key]
            is_missing = (cursor.is_of_other_ranks and not self.holds_layers) or (
                cursor.node is None and not _may_be_omitted(cursor, like)
            )
            if is_missing and not self._restore.rules.excludes(cursor):
                self.missing.append(key)
            else:
                self._planned[key] = self._restore.build(cursor, like)

    def take(self, keys: Collection[Any]) -> Collection[Any]:
        """Plan the saved items at `keys` with no template, and return `keys`."""
        if keys:
            self._bulk_values.append(self._restore.new_children(self._saved, keys))
        return keys

    def values(self) -> dict[Any, Any]:
        """Return the restored items, in the saved order if it is recorded: order can be state."""
        values = {key: new() if new else self._live[key] for key, new in self._planned.items()}
        for new in self._bulk_values:
            values.update(new())
        if self._saved.tree.is_recorded:
            own = self._own_keys
            order = [own.get(key, key) for key in self._children] if own else self._children
        else:
            order = self._live
        if list(order) != list(values):
            values = {key: values[key] for key in order if key in values} | values
        return self._restore.with_member_keys(values, self._saved)


def _may_be_omitted(saved: Cursor, value: Any) -> bool:
    """Return whether this checkpoint would have no record of the value, even if it was saved."""
    if value is None:
        return not saved.tree.is_recorded
    return isinstance(value, dict) and not value and not saved.tree.is_exact


def plan_ties(
    restore: Restore, live: dict[Any, Any], find: Callable[[Any], Cursor]
) -> dict[Any, Any]:
    """Map each key that the checkpoint lacks to a saved key that holds the same PyTorch tensor.

    Such a key needs no read. `find` returns the cursor for a key. A tied tensor may be resized if
    that is allowed under any of its names.
    """
    rules = restore.rules
    cursors = {key: find(key) for key, value in live.items() if is_torch_tensor(value)}
    absent = {key for key, at in cursors.items() if at.tensor is None and at.node is None}
    if not absent and not rules.options.resize:
        return {}
    ties = defaultdict(list)
    for key in cursors:
        ties[memory.local_shards(live[key]).identity].append(key)
    ties.pop(None, None)
    tied: dict[Any, Any] = {}
    for keys in ties.values():
        if present := [key for key in keys if key not in absent]:
            tied |= dict.fromkeys(absent.intersection(keys), present[-1])
        if [key for key in keys if rules.may_resize(cursors[key].path or "")]:
            rules.resizable.update(filter(None, (cursors[key].tensor for key in present)))
    for key, other in tied.items():
        if rules.excludes(cursors[key]) | rules.excludes(cursors[other]):
            rules.record_kept(cursors[key])
    return tied
