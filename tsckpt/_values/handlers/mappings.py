"""The handler for dicts and other mappings."""

import contextlib
import copy
import dataclasses
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping, MutableMapping
from typing import Any

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._values import leaf_types
from tsckpt._values.adapters import pytorch_modules
from tsckpt._values.building import Builder
from tsckpt._values.handlers.base import Flat, Streamed
from tsckpt._values.handlers.containers import (
    READ_ONLY_ERRORS,
    CollectionHandler,
    container_of,
    copy_around,
)
from tsckpt._values.handlers.items import Items, tied_keys
from tsckpt._values.reader import Later
from tsckpt._values.restoring import Restore
from tsckpt._values.saved import Saved
from tsckpt._values.tree_spec import MAPPING_KINDS, NAMESPACE_KINDS, Branch


class Mappings(CollectionHandler):
    """Dicts and any other `Mapping`. A template that holds arrays chooses what is loaded."""

    types = (dict, OrderedDict)
    words = (*MAPPING_KINDS, *NAMESPACE_KINDS)

    def accepts(self, value: Any) -> bool:
        return isinstance(value, Mapping)

    def branch(self, value: Any) -> Branch:
        if isinstance(value, OrderedDict):
            return Branch("ordered dict", versions=pytorch_modules.versions_in(value))
        return Branch("counter" if isinstance(value, Counter) else "dict")

    def children(self, value: Any) -> dict[Any, Any]:
        # A subclass may order or make its keys and values in any way.
        return value.copy() if type(value) is dict else dict(list(value.items()))

    def flatten(self, value: Any) -> Flat:
        if hasattr(type(value), "__dataclass_fields__"):
            fields = (field.name for field in dataclasses.fields(value))
            if lost := [
                n for n in fields if n not in value and getattr(value, n, None) is not None
            ]:
                raise InvalidArgumentError(
                    f"its fields {lost} are not among its items, and would be lost; give its "
                    "class state_dict() and load_state_dict()"
                )
        is_held = isinstance(value, dict) and type(value).items in (dict.items, OrderedDict.items)
        return super().flatten(value) if is_held else Streamed(self.branch(value), value)

    def rebuild(self, old: Any, children: dict[Any, Any]) -> Any:
        if type(old) is dict or not isinstance(old, MutableMapping):
            return _immutable_like(old, children)
        # A copy keeps a subclass's own state, such as a default factory.
        try:
            new = copy.copy(old) if isinstance(old, dict) else copy_around(old, old.values())
        except READ_ONLY_ERRORS:  # copying sets the items too
            return _immutable_like(old, children)
        if getattr(old, "__dict__", None) is old:  # its items are its attributes
            object.__setattr__(new, "__dict__", new)
        return new if self.assign(new, children) else _immutable_like(old, children)

    def assign(self, target: Any, children: dict[Any, Any]) -> bool:
        if isinstance(target, MutableMapping):
            with contextlib.suppress(*READ_ONLY_ERRORS):
                if list(target) != list(children):
                    target.clear()
                for key, value in children.items():  # a Counter's `update` would add
                    target[key] = value
                return True
        return False

    def can_take(self, template: Any, new: Any) -> bool:
        return type(new) is type(template) or (isinstance(template, dict) and isinstance(new, dict))

    def match(self, restore: Restore, saved: Saved, template: Any) -> Later | None:
        children = self.children(template)
        is_plain = saved.path is not None and self.is_plain(restore, template)
        is_tally = isinstance(template, Counter | defaultdict)  # whose keys only come with use
        if is_plain and (not children or (is_tally and saved.tree.is_recorded)):
            return restore.replace(saved, template)
        if is_plain and saved.branch:
            return self._match_plain(restore, saved, template, children)
        tied = tied_keys(children, saved.child)
        own = (
            {key: child for key, child in children.items() if key not in tied} if tied else children
        )
        values = self.each_child(restore.match, saved, template, own)
        return lambda: self.rebuild(template, children | values())

    def new(self, builder: Builder, saved: Saved, leaf_type: leaf_types.LeafType) -> Later:
        branch = saved.branch
        assert branch is not None
        children = builder.new_children(saved, branch.children)
        return lambda: container_of(branch, builder.with_member_keys(children(), saved))

    def _match_plain(
        self, restore: Restore, saved: Saved, template: Any, children: dict[Any, Any]
    ) -> Later:
        """Plan a dict of plain values, which also takes the keys that it has gained."""
        items = Items(restore, saved, children)
        items.match()
        restore.take_unclaimed(saved, items.surplus, items.take)
        restore.has_new_values = True
        return restore.checked(saved, lambda: self.rebuild(template, items.values()))

    def keeps_its_class(self, saved: Saved, like: Any) -> bool:
        assert saved.branch is not None
        kind = saved.branch.kind
        return kind == "dict" or (kind in MAPPING_KINDS and type(like) is not dict)

    def rebuild_as_saved(self, like: Any, children: dict[Any, Any], saved: Saved) -> Any:
        new = self.rebuild(like, children)
        assert saved.branch is not None
        if isinstance(new, OrderedDict) and (saved.branch.versions or saved.tree.is_exact):
            pytorch_modules.set_versions(new, saved.branch.versions)
        return new


def _immutable_like(old: Any, children: dict[Any, Any]) -> Any:
    """Make a mapping of the same class if its constructor takes a dict, and otherwise a dict."""
    if type(old) is not dict:
        with contextlib.suppress(TypeError):
            if list(new := type(old)(children)) == list(children):
                return new
    return children
