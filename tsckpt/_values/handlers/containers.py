"""The base classes for container handlers, and the handlers for mappings and sequences."""

import abc
import contextlib
import copy
import dataclasses
import enum
from collections import Counter, OrderedDict, UserString, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping, MutableSequence, Sequence
from types import SimpleNamespace
from typing import Any

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.limits import MAX_NESTING
from tsckpt._core.metadata import checked_metadata
from tsckpt._values import leaf_types
from tsckpt._values.building import Builder
from tsckpt._values.handlers.base import Container, Flat, Handler, LocalShards, Streamed, Wrapper
from tsckpt._values.handlers.items import ItemPlan, plan_ties
from tsckpt._values.handlers.plain import SIMPLE_TYPES, cast_like, member_for, read_untyped
from tsckpt._values.handlers.pytorch import meta
from tsckpt._values.leaf_types import LeafType, is_one_tensor
from tsckpt._values.mismatches import LEFT_OVER, NO_CONTAINER
from tsckpt._values.read_queue import Thunk
from tsckpt._values.restoring import Restore
from tsckpt._values.saved import Cursor
from tsckpt._values.tree_spec import MAPPING_KINDS, NAMESPACE_KINDS, SEQUENCE_KINDS, Branch

_READ_ONLY_ERRORS = (TypeError, NotImplementedError)  # from a frozen subclass of dict or list


class ContainerHandler(Handler, abc.ABC):
    """The base class for values that hold others under keys."""

    @abc.abstractmethod
    def branch(self, value: Any) -> Branch:
        """Return the container's node for the tree spec, without its children."""

    @abc.abstractmethod
    def children(self, value: Any) -> dict[Any, Any]:
        """Return the children by key. The caller must not change the dict."""

    @abc.abstractmethod
    def rebuild(self, old: Any, children: dict[Any, Any]) -> Any:
        """Return a new container like `old`, with exactly these children."""

    def assign(self, target: Any, children: dict[Any, Any]) -> bool:
        """Replace the container's children in place, and return False if it is immutable."""
        return False

    def find(self, template: Any, saved: Cursor, key: Any) -> Cursor:
        """Return the cursor for one of the template's keys in the saved container."""
        return saved.child(key)

    def unpack(self, value: Any) -> Container | Wrapper | None:
        return self.container(value)

    def container(self, value: Any) -> Container:
        """Return the value unpacked into a `Container`."""
        return Container(
            self.branch(value),
            self.children(value),
            lambda children: self.rebuild(value, children),
            lambda saved, key: self.find(value, saved, key),
        )

    def each_child(
        self,
        step: Callable[[Cursor, Any], Thunk | None],
        saved: Cursor,
        template: Any,
        children: dict[Any, Any],
    ) -> Thunk:
        """Plan each child with `step`, and return a thunk for the dict of the results."""
        planned = [step(self.find(template, saved, key), child) for key, child in children.items()]
        pairs = zip(children.items(), planned, strict=True)
        replaced = {key: new for (key, _), new in pairs if new is not None}
        return lambda: children | {key: new() for key, new in replaced.items()}

    def require_memory(self, restore: Restore, saved: Cursor, template: Any) -> None:
        for key, child in self.children(template).items():
            cursor = self.find(template, saved, key)
            restore.handlers.for_value(child).require_memory(restore, cursor, child)

    def update(self, restore: Restore, template: Any, new: Any) -> Any:
        if not self.can_take(template, new):
            return restore.copy_containers(new)
        restore.mark_updated(template)
        old = self.children(template) if self.keeps_children(restore, template) else {}
        children = dict(self.children(new))
        for key, child in children.items():
            if type(child) not in SIMPLE_TYPES:
                is_new = key not in old
                children[key] = (
                    restore.copy_containers(child) if is_new else restore.update(old[key], child)
                )
        return template if self.assign(template, children) else self.rebuild(new, children)

    def can_take(self, template: Any, new: Any) -> bool:
        """Return whether `update` can move the children of `new` into the template."""
        return type(new) is type(template)

    def keeps_children(self, restore: Restore, template: Any) -> bool:
        """Return whether `update` should update the old children, rather than replace them."""
        return True

    def copy(self, value: Any, copy_child: Callable[[Any], Any]) -> Any:
        children = self.children(value)
        return self.rebuild(value, {key: copy_child(child) for key, child in children.items()})


class CollectionHandler(ContainerHandler):
    """The base class for containers whose keys are data, so the saved keys may differ."""

    def is_plain(self, restore: Restore, value: Any, depth: int = 0) -> bool:
        children = self.children(value).values()
        return SIMPLE_TYPES.issuperset(map(type, children)) or (
            depth <= MAX_NESTING
            and all(
                restore.handlers.for_value(one).is_plain(restore, one, depth + 1)
                for one in children
            )
        )

    @abc.abstractmethod
    def keeps_its_class(self, saved: Cursor, like: Any) -> bool:
        """Return whether the new container can have the class of `like`, even with other keys."""

    def examples(self, saved: Cursor, like: Any) -> dict[Any, Any]:
        """Return, by key, the live value that each saved child should be built like."""
        return self.children(like)

    def build(self, restore: Restore, saved: Cursor, like: Any) -> Thunk:
        children, branch = self.children(like), saved.branch
        if branch is None:
            return self.build_from_leaf(restore, saved, like)
        items = ItemPlan(restore, saved, self.examples(saved, like))
        if items.has_ambiguous_keys:
            return restore.new(saved)
        items.build()
        is_plain, gained = self.is_plain(restore, like), list[Any]()

        def take(keys: list[Any]) -> None:
            gained.extend(items.take(keys))
            if not is_plain and branch.kind != "deque":
                for key in items.missing:
                    restore.soft_mismatches.add_missing(saved.child(key).path)
                for key in gained:
                    restore.soft_mismatches.add(saved.exact_child(key).path, LEFT_OVER)

        def assemble() -> Any:
            has_same_keys = bool(children) and not gained and not items.missing
            if keeps_class or (has_same_keys and not (is_plain and saved.tree.is_exact)):
                return self.rebuild_as_saved(like, items.values(), saved)
            return container_of(branch, items.values())

        if items.holds_layers and items.extra_keys:  # other ranks may take those
            restore.on_unconsumed(saved, items.extra_keys, take)
        else:
            take(restore.unconsumed(saved, items.extra_keys))
        keeps_class = self.keeps_its_class(saved, like)
        return assemble

    def build_from_leaf(self, restore: Restore, saved: Cursor, like: Any) -> Thunk:
        """Plan a new value where the checkpoint has something other than a container."""
        if saved.node is None and not self.children(like) and not saved.tree.is_exact:
            return lambda: self.rebuild(like, {})  # such a checkpoint omits empty containers
        if not self.is_plain(restore, like):
            restore.soft_mismatches.add(saved.path, NO_CONTAINER)
        return restore.new(saved)

    def rebuild_as_saved(self, like: Any, children: dict[Any, Any], saved: Cursor) -> Any:
        """Call `rebuild`, and apply what else the tree spec records, such as a deque's `maxlen`."""
        return self.rebuild(like, children)


def _copy_shell(container: Any, children: Any) -> Any:
    """Deep-copy a container except for its children.

    A shallow copy might share the inner list or dict that holds them.
    """
    try:
        return copy.deepcopy(container, {id(child): child for child in children})
    except TypeError as error:
        raise InvalidArgumentError(
            f"this {type(container).__name__} cannot be copied: {error}"
        ) from None


def _sequence_of(branch: Branch, items: Iterable[Any]) -> Any:
    if branch.kind == "deque":
        return deque(items, branch.maxlen)
    return list(items) if branch.kind == "list" else tuple(items)


def container_of(branch: Branch, children: dict[Any, Any]) -> Any:
    """Return the builtin container that a branch describes, with these children."""
    if branch.kind in SEQUENCE_KINDS:
        return _sequence_of(branch, children.values())
    if branch.kind in NAMESPACE_KINDS:
        from argparse import Namespace  # slow to import, and seldom needed

        namespace = Namespace() if branch.kind == "namespace" else SimpleNamespace()
        vars(namespace).update(children)
        return namespace
    if branch.default_factory:
        return defaultdict(branch.default_factory, children)
    if branch.kind != "ordered dict":
        return Counter(children) if branch.kind == "counter" else children
    ordered = OrderedDict(children)
    set_versions(ordered, branch.versions)
    return ordered


class Mappings(CollectionHandler):
    """Handles dicts and other mappings. A template with arrays selects the keys to load."""

    types = (dict, OrderedDict)
    tags = (*MAPPING_KINDS, *NAMESPACE_KINDS)

    def accepts(self, value: Any) -> bool:
        return isinstance(value, Mapping)

    def branch(self, value: Any) -> Branch:
        if isinstance(value, OrderedDict):
            return Branch("ordered dict", versions=versions_in(value))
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
        if isinstance(value, dict) and type(value).items in (dict.items, OrderedDict.items):
            return super().flatten(value)
        return Streamed(self.branch(value), value)

    def rebuild(self, old: Any, children: dict[Any, Any]) -> Any:
        if type(old) is dict or not isinstance(old, MutableMapping):
            return _immutable_like(old, children)
        # A copy keeps a subclass's own state, such as a default factory.
        try:
            new = copy.copy(old) if isinstance(old, dict) else _copy_shell(old, old.values())
        except _READ_ONLY_ERRORS:  # copying sets the items too
            return _immutable_like(old, children)
        if getattr(old, "__dict__", None) is old:  # its items are its attributes
            object.__setattr__(new, "__dict__", new)
        return new if self.assign(new, children) else _immutable_like(old, children)

    def assign(self, target: Any, children: dict[Any, Any]) -> bool:
        if isinstance(target, MutableMapping):
            with contextlib.suppress(*_READ_ONLY_ERRORS):
                if list(target) != list(children):
                    target.clear()
                for key, value in children.items():  # a Counter's `update` would add
                    target[key] = value
                return True
        return False

    def can_take(self, template: Any, new: Any) -> bool:
        return type(new) is type(template) or (isinstance(template, dict) and isinstance(new, dict))

    def match(self, restore: Restore, saved: Cursor, template: Any) -> Thunk | None:
        children = self.children(template)
        is_plain = saved.path is not None and self.is_plain(restore, template)
        is_accumulator = isinstance(template, Counter | defaultdict)  # keys appear with use
        if is_plain and (not children or (is_accumulator and saved.tree.is_recorded)):
            return restore.replace(saved, template)
        if is_plain and saved.branch:
            return self._match_plain(restore, saved, template, children)
        tied = plan_ties(restore, children, saved.child)
        own = (
            {key: child for key, child in children.items() if key not in tied} if tied else children
        )
        values = self.each_child(restore.match, saved, template, own)
        meta.plan_swaps(restore, saved.path, (children[key] for key in tied))
        return lambda: self.rebuild(template, children | values())

    def new(self, builder: Builder, saved: Cursor, leaf_type: LeafType) -> Thunk:
        branch = saved.as_branch
        children = builder.new_children(saved, branch.children)
        return lambda: container_of(branch, builder.with_member_keys(children(), saved))

    def _match_plain(
        self, restore: Restore, saved: Cursor, template: Any, children: dict[Any, Any]
    ) -> Thunk:
        """Plan a dict of plain values, which also receives any saved keys that it lacks."""
        items = ItemPlan(restore, saved, children)
        items.match()
        restore.on_unconsumed(saved, items.extra_keys, items.take)
        restore.has_new_values = True
        return restore.checked(saved, lambda: self.rebuild(template, items.values()))

    def keeps_its_class(self, saved: Cursor, like: Any) -> bool:
        kind = saved.as_branch.kind
        return kind == "dict" or (kind in MAPPING_KINDS and type(like) is not dict)

    def rebuild_as_saved(self, like: Any, children: dict[Any, Any], saved: Cursor) -> Any:
        new = self.rebuild(like, children)
        if isinstance(new, OrderedDict) and (saved.as_branch.versions or saved.tree.is_exact):
            set_versions(new, saved.as_branch.versions)
        return new


def _immutable_like(old: Any, children: dict[Any, Any]) -> Any:
    """Return a mapping of the same class if its constructor takes a dict, and otherwise a dict."""
    if type(old) is not dict:
        with contextlib.suppress(TypeError):
            if list(new := type(old)(children)) == list(children):
                return new
    return children


def versions_in(state: Any) -> dict[str, Any] | None:
    """Return a copy of the `_metadata` of a PyTorch state dict, or None if it has no valid one.

    It holds each submodule's version, by which `load_state_dict` recognises an older layout.
    """
    if isinstance(state, OrderedDict) and hasattr(state, "_metadata"):
        if isinstance(own := state._metadata, dict) and all(map(_is_usual, own, own.values())):
            return {path: dict(version) for path, version in own.items()}
        with contextlib.suppress(InvalidArgumentError):
            versions = checked_metadata(state._metadata)
            return versions if all(isinstance(one, dict) for one in versions.values()) else None
    return None


def _is_usual(path: Any, version: Any) -> bool:
    """Return whether a `_metadata` entry is as PyTorch makes it, and so needs no further check."""
    return type(path) is str and path.isascii() and version in ({"version": 1}, {"version": 2})


def set_versions(state: Any, versions: dict[str, Any] | None) -> None:
    """Set the `_metadata` of a PyTorch state dict, or remove it if there are no versions."""
    if versions:
        state._metadata = OrderedDict(versions)
    else:
        vars(state).pop("_metadata", None)


class Sequences(CollectionHandler):
    """Handles lists, tuples, deques and other sequences.

    A list of scalars is saved as one tensor.
    """

    types = (list, tuple, deque)
    tags = SEQUENCE_KINDS

    def accepts(self, value: Any) -> bool:
        return isinstance(value, Sequence) and not isinstance(value, UserString)

    def branch(self, value: Any) -> Branch:
        if isinstance(value, deque):
            return Branch("deque", maxlen=value.maxlen)
        return Branch("tuple" if isinstance(value, tuple) else "list")

    def children(self, value: Any) -> dict[Any, Any]:
        return dict(enumerate(value))

    def unpack(self, value: Any) -> Container | Wrapper | None:
        return None if _as_one_tensor(value) is not None else self.container(value)

    def flatten(self, value: Any) -> Flat:
        if (items := _as_one_tensor(value)) is not None:
            return LocalShards([(None, items)], leaf_type=leaf_types.leaf_type_of(items))
        return self.container(value)

    def rebuild(self, old: Any, children: dict[Any, Any]) -> Any:
        if isinstance(old, deque) and old.maxlen is not None and len(children) > old.maxlen:
            reason = f"it has {len(children)} items, but into has a deque of at most {old.maxlen}"
            raise InvalidArgumentError(reason)
        if isinstance(old, MutableSequence):
            new = copy.copy(old) if isinstance(old, list | deque) else _copy_shell(old, old)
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
            with contextlib.suppress(*_READ_ONLY_ERRORS):
                # `array.array` has no `clear` of its own.
                getattr(type(target), "clear", MutableSequence.clear)(target)
                target.extend(children.values())
                return True
        return False

    def can_take(self, template: Any, new: Any) -> bool:
        return type(new) is type(template) and self.branch(new) == self.branch(template)

    def keeps_children(self, restore: Restore, template: Any) -> bool:
        return not isinstance(template, MutableSequence) or not self.is_plain(restore, template)

    def match(self, restore: Restore, saved: Cursor, template: Any) -> Thunk | None:
        if saved.path is not None and self._is_replaced_whole(restore, saved, template):
            return restore.replace(saved, template)
        children = self.children(template)
        if not isinstance(template, MutableSequence):
            self.rebuild(template, children)  # raises now if it would raise later
        restore.require_all_consumed(saved)
        values = self.each_child(restore.match, saved, template, children)
        return lambda: self.rebuild(template, values())

    def new(self, builder: Builder, saved: Cursor, leaf_type: LeafType) -> Thunk:
        branch = saved.as_branch
        items = builder.new_values(saved, branch.children)
        return lambda: _sequence_of(branch, items())

    def _is_replaced_whole(self, restore: Restore, saved: Cursor, template: Any) -> bool:
        """Return whether a sequence is plain data, and so is not matched item by item."""
        if saved.tree.is_recorded:  # an excluded item keeps the template's value
            return self.is_plain(restore, template) and not restore.rules.excludes_within(saved)
        return _as_one_tensor(template) is not None

    def keeps_its_class(self, saved: Cursor, like: Any) -> bool:
        if saved.tree.is_recorded:
            kind = saved.as_branch.kind
            return kind == self.branch(like).kind or (kind == "list" and isinstance(like, deque))
        keys = saved.as_branch.children.keys()
        return keys == set(map(str, range(len(keys))))

    def examples(self, saved: Cursor, like: Any) -> dict[Any, Any]:
        """Return the live items.

        If all have one class, the last is the example for any extra ones.
        """
        children, kinds = self.children(like), set(map(type, like))
        is_uniform = len(kinds) == 1 and not kinds <= SIMPLE_TYPES
        if is_uniform and saved.branch and self.keeps_its_class(saved, like):
            gained = range(len(children), len(saved.branch.children))
            children |= dict.fromkeys(gained, like[len(children) - 1])
        return children

    def build_from_leaf(self, restore: Restore, saved: Cursor, like: Any) -> Thunk:
        is_untyped = not saved.tree.is_recorded and not isinstance(like, deque)
        new = is_untyped and read_untyped(restore, saved, _builtin(like), is_listed=True)
        new = new or super().build_from_leaf(restore, saved, like)
        kinds = set(map(type, like))
        kind = kinds.pop() if len(kinds) == 1 else object

        def convert() -> Any:
            items = new()
            if type(items) in (list, tuple) and issubclass(kind, enum.Enum):
                items = type(items)(member_for(kind, item) for item in items)
            is_other_class = type(items) is list and not isinstance(like, list | tuple)
            return self.rebuild(like, self.children(items)) if is_other_class else items

        return cast_like(like, convert)

    def rebuild_as_saved(self, like: Any, children: dict[Any, Any], saved: Cursor) -> Any:
        if saved.as_branch.kind not in SEQUENCE_KINDS:  # a dict with positions sorted as text
            children = dict(sorted(children.items(), key=lambda item: int(item[0])))
        elif (
            saved.as_branch.kind == "deque"
            and isinstance(like, deque)
            and like.maxlen != saved.as_branch.maxlen
        ):
            return deque(children.values(), saved.as_branch.maxlen)
        return self.rebuild(like, children)


def _builtin(sequence: Any) -> list[Any] | tuple[Any, ...]:
    return sequence if isinstance(sequence, list | tuple) else list(sequence)


def _as_one_tensor(sequence: Any) -> list[Any] | tuple[Any, ...] | None:
    """Return a sequence's items if they are saved as one tensor, or None. A deque's never are."""
    if isinstance(sequence, deque):
        return None
    return items if is_one_tensor(items := _builtin(sequence)) else None
