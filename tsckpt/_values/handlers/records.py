"""Handlers for named tuples, dataclasses and namespaces, whose keys the program defines."""

import copy
import dataclasses
import functools
import sys
from collections.abc import Callable
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from tsckpt._values.handlers.containers import CollectionHandler, ContainerHandler
from tsckpt._values.handlers.objects import attributes_of
from tsckpt._values.handlers.plain import is_function
from tsckpt._values.mismatches import NO_CONTAINER
from tsckpt._values.read_queue import Thunk
from tsckpt._values.restoring import Restore
from tsckpt._values.saved import Cursor
from tsckpt._values.tree_spec import NAMESPACE_KINDS, Branch

_Step = Callable[[Cursor, Any], Thunk | None]

# Objects from these modules, such as loggers, locks and files, belong to a process: not saved.
_MODULES_OF_RESOURCES = (
    *("_io.", "_thread.", "concurrent.", "logging.", "re.", "threading.", "weakref."),
    "accelerate.state.",
)


class RecordHandler(ContainerHandler):
    """The base class for containers with fixed fields.

    Every saved field must be in the template.
    """

    def match(self, restore: Restore, saved: Cursor, template: Any) -> Thunk | None:
        return self.plan(restore, restore.match, saved, template)

    def build(self, restore: Restore, saved: Cursor, like: Any) -> Thunk:
        if saved.node is not None and saved.branch is None and self.children(like):
            restore.soft_mismatches.add(saved.path, NO_CONTAINER)
            return restore.new(saved)
        return self.plan(restore, restore.build, saved, like)

    def plan(self, restore: Restore, step: _Step, saved: Cursor, record: Any) -> Thunk:
        """Plan each field with `step`, which is `Restore.match` or `Restore.build`."""
        restore.require_all_consumed(saved)
        values = self.each_child(step, saved, record, self.children(record))
        return lambda: self.rebuild(record, values())


class NamedTuples(RecordHandler):
    """Handles named tuples, which are stored by position but matched by field where possible."""

    def accepts(self, value: Any) -> bool:
        return isinstance(value, tuple) and hasattr(value, "_fields")

    def branch(self, value: Any) -> Branch:
        return Branch("tuple", fields=tuple(value._fields))

    def children(self, value: Any) -> dict[Any, Any]:
        return dict(enumerate(value))

    def rebuild(self, old: Any, children: dict[Any, Any]) -> Any:
        return tuple.__new__(type(old), children.values())  # its own `__new__` may change values

    def find(self, template: Any, saved: Cursor, key: Any) -> Cursor:
        field, branch = template._fields[key], saved.branch or Branch()
        if branch.fields and field in branch.fields:
            return saved.child(branch.fields.index(field))
        has_names = branch.fields or not branch.children.keys().isdisjoint(template._fields)
        return saved.child(field if has_names else key)


class Dataclasses(RecordHandler):
    """Handles dataclasses. Attributes that were set beside the fields are saved too."""

    def accepts(self, value: Any) -> bool:
        return dataclasses.is_dataclass(value) and not isinstance(value, type)

    def branch(self, value: Any) -> Branch:
        return Branch(attributes=tuple(_extra_attributes(value)) or None)

    def children(self, value: Any) -> dict[Any, Any]:
        names = (field.name for field in dataclasses.fields(value))
        fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
        return fields | _extra_attributes(value)

    def rebuild(self, old: Any, children: dict[Any, Any]) -> Any:
        # Its `__init__` may want other arguments, or change the values.
        _set_attributes(new := copy.copy(old), children)
        return new

    def assign(self, target: Any, children: dict[Any, Any]) -> bool:
        if is_mutable := not target.__dataclass_params__.frozen:
            _set_attributes(target, children)
        return is_mutable

    def plan(self, restore: Restore, step: _Step, saved: Cursor, record: Any) -> Thunk:
        restore.require_all_consumed(saved)
        children, branch = self.children(record), saved.branch or Branch()
        absent = {name for name in _extra_attributes(record) if saved.child(name).node is None}
        present = {name: child for name, child in children.items() if name not in absent}
        values, gained = self.each_child(step, saved, record, present), []
        if hasattr(record, "__dict__"):
            names = (name for name in branch.attributes or () if name in branch.children)
            gained = [name for name in names if name not in children and not _is_special(name)]
        more = restore.checked(saved, restore.new_children(saved, gained)) if gained else dict
        restore.has_new_values |= bool(gained)
        return lambda: self.rebuild(record, values() | more())


def _extra_attributes(record: Any) -> dict[str, Any]:
    """Return the attributes that are not fields, except for caches, code and resources."""
    fields = {field.name for field in dataclasses.fields(record)}
    return {
        name: value
        for name, value in attributes_of(record).items()
        if name not in fields
        and not _is_special(name)
        and not _is_cached(record, name)
        and not (is_function(value) or isinstance(value, ModuleType))
        and not f"{type(value).__module__}.".startswith(_MODULES_OF_RESOURCES)
    }


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_cached(record: Any, name: str) -> bool:
    return isinstance(getattr(type(record), name, None), functools.cached_property)


def _set_attributes(record: Any, values: dict[str, Any]) -> None:
    """Set fields and attributes, even on a frozen dataclass, and clear its cached properties."""
    fields = {field.name for field in dataclasses.fields(record)}
    for name in [name for name in getattr(record, "__dict__", ()) if _is_cached(record, name)]:
        del vars(record)[name]  # it was computed from the old values
    for name, value in values.items():
        if name in fields or isinstance(getattr(type(record), name, None), MemberDescriptorType):
            object.__setattr__(record, name, value)  # even if it is frozen
        else:
            vars(record)[name] = value  # the name may come from a file, so no setter is run


class Namespaces(RecordHandler, CollectionHandler):
    """Handles `argparse.Namespace` and `SimpleNamespace`. An empty one receives all saved keys."""

    def accepts(self, value: Any) -> bool:
        of_arguments = getattr(sys.modules.get("argparse"), "Namespace", SimpleNamespace)
        return isinstance(value, SimpleNamespace | of_arguments)

    def branch(self, value: Any) -> Branch:
        return Branch("simple namespace" if isinstance(value, SimpleNamespace) else "namespace")

    def children(self, value: Any) -> dict[Any, Any]:
        return dict(vars(value))

    def rebuild(self, old: Any, children: dict[Any, Any]) -> Any:
        self.assign(new := copy.copy(old), children)
        return new

    def assign(self, target: Any, children: dict[Any, Any]) -> bool:
        vars(target).clear()
        vars(target).update(children)
        return True

    def is_plain(self, restore: Restore, value: Any, depth: int = 0) -> bool:
        return False

    def keeps_its_class(self, saved: Cursor, like: Any) -> bool:
        return saved.as_branch.kind in NAMESPACE_KINDS and bool(vars(like))

    def match(self, restore: Restore, saved: Cursor, template: Any) -> Thunk | None:
        if saved.path is not None and not vars(template):
            return restore.replace(saved, template)
        return super().match(restore, saved, template)

    def build(self, restore: Restore, saved: Cursor, like: Any) -> Thunk:
        return CollectionHandler.build(self, restore, saved, like)
