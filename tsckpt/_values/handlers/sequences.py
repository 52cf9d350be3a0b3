"""The handler for lists, tuples, deques and other sequences."""

import contextlib
import copy
import enum
from collections import UserString, deque
from collections.abc import MutableSequence, Sequence
from typing import Any

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._values import leaf_types
from tsckpt._values.adapters.local import Local
from tsckpt._values.building import Builder
from tsckpt._values.handlers.base import Container, Flat, Wrapper
from tsckpt._values.handlers.containers import (
    READ_ONLY_ERRORS,
    CollectionHandler,
    copy_around,
    sequence_of,
)
from tsckpt._values.handlers.plain import SIMPLE_TYPES, in_class_of, member_for, read_untyped
from tsckpt._values.reader import Later
from tsckpt._values.restoring import Restore
from tsckpt._values.saved import Saved
from tsckpt._values.scalars import is_one_tensor
from tsckpt._values.tree_spec import SEQUENCE_KINDS, Branch


class Sequences(CollectionHandler):
    """Lists, tuples, deques and any other `Sequence`. A list of scalars is stored as one tensor."""

    types = (list, tuple, deque)
    words = SEQUENCE_KINDS

    def accepts(self, value: Any) -> bool:
        return isinstance(value, Sequence) and not isinstance(value, UserString)

    def branch(self, value: Any) -> Branch:
        if isinstance(value, deque):
            return Branch("deque", maxlen=value.maxlen)
        return Branch("tuple" if isinstance(value, tuple) else "list")

    def children(self, value: Any) -> dict[Any, Any]:
        return dict(enumerate(value))

    def open(self, value: Any) -> Container | Wrapper | None:
        return None if _as_one_tensor(value) is not None else self.container(value)

    def flatten(self, value: Any) -> Flat:
        if (items := _as_one_tensor(value)) is not None:
            return Local([(None, items)], leaf_type=leaf_types.leaf_type_of(items))
        return self.container(value)

    def rebuild(self, old: Any, children: dict[Any, Any]) -> Any:
        if isinstance(old, MutableSequence):
            new = copy.copy(old) if isinstance(old, list | deque) else copy_around(old, old)
            if self.assign(new, children):
                return new
        kind: Any = type(old)
        try:
            if len(new := kind(list(children.values()))) == len(children):
                return new
            cause = "it comes out with another length"
        except TypeError as error:
            cause = str(error)
        raise InvalidArgumentError(
            f"a {type(old).__name__} cannot be made from a list of its items: {cause}"
        )

    def assign(self, target: Any, children: dict[Any, Any]) -> bool:
        if isinstance(target, MutableSequence):
            with contextlib.suppress(*READ_ONLY_ERRORS):
                getattr(type(target), "clear", MutableSequence.clear)(target)  # an array has none
                target.extend(children.values())
                return True
        return False

    def can_take(self, template: Any, new: Any) -> bool:
        return type(new) is type(template) and self.branch(new) == self.branch(template)

    def keeps_children(self, restore: Restore, template: Any) -> bool:
        return not isinstance(template, MutableSequence) or not self.is_plain(restore, template)

    def match(self, restore: Restore, saved: Saved, template: Any) -> Later | None:
        if saved.path is not None and self._is_replaced_whole(restore, saved, template):
            return restore.replace(saved, template)
        children = self.children(template)
        if not isinstance(template, MutableSequence):
            self.rebuild(template, children)  # fails now if it would later
        restore.require_whole(saved)
        values = self.each_child(restore.match, saved, template, children)
        return lambda: self.rebuild(template, values())

    def new(self, builder: Builder, saved: Saved, leaf_type: leaf_types.LeafType) -> Later:
        branch = saved.branch
        assert branch is not None
        items = builder.new_values(saved, branch.children)
        return lambda: sequence_of(branch, items())

    def _is_replaced_whole(self, restore: Restore, saved: Saved, template: Any) -> bool:
        if saved.tree.is_recorded:
            return self.is_plain(restore, template)
        return _as_one_tensor(template) is not None

    def keeps_its_class(self, saved: Saved, like: Any) -> bool:
        assert saved.branch is not None
        if saved.tree.is_recorded:
            return saved.branch.kind == self.branch(like).kind
        return saved.branch.children.keys() == set(map(str, range(len(saved.branch.children))))

    def examples(self, saved: Saved, like: Any) -> dict[Any, Any]:
        """Items that it has gained are built like its last, if all are of one class."""
        children, kinds = self.children(like), set(map(type, like))
        if (
            len(kinds) == 1
            and not kinds <= SIMPLE_TYPES
            and saved.branch
            and self.keeps_its_class(saved, like)
        ):
            gained = range(len(children), len(saved.branch.children))
            children |= dict.fromkeys(gained, like[len(children) - 1])
        return children

    def build_from_leaf(self, restore: Restore, saved: Saved, like: Any) -> Later:
        is_untyped = not saved.tree.is_recorded and not isinstance(like, deque)
        new = is_untyped and read_untyped(restore, saved, _builtin(like), is_listed=True)
        new = new or super().build_from_leaf(restore, saved, like)
        kinds = set(map(type, like))
        kind = kinds.pop() if len(kinds) == 1 else object

        def convert() -> Any:
            items = new()
            if type(items) in (list, tuple) and issubclass(kind, enum.Enum):
                items = type(items)(member_for(kind, item) for item in items)
            is_other_class = type(items) is list and not isinstance(like, list | tuple | deque)
            return self.rebuild(like, self.children(items)) if is_other_class else items

        return in_class_of(like, convert)

    def rebuild_as_saved(self, like: Any, children: dict[Any, Any], saved: Saved) -> Any:
        assert saved.branch is not None
        if saved.branch.kind not in SEQUENCE_KINDS:  # its keys are sorted as text
            children = dict(sorted(children.items(), key=lambda item: int(item[0])))
        elif isinstance(like, deque) and like.maxlen != saved.branch.maxlen:
            return deque(children.values(), saved.branch.maxlen)
        return self.rebuild(like, children)


def _builtin(sequence: Any) -> list[Any] | tuple[Any, ...]:
    return sequence if isinstance(sequence, list | tuple) else list(sequence)


def _as_one_tensor(sequence: Any) -> list[Any] | tuple[Any, ...] | None:
    """Return a sequence's items, if they are stored as one tensor. A deque's never are."""
    if isinstance(sequence, deque):
        return None
    return items if is_one_tensor(items := _builtin(sequence)) else None
