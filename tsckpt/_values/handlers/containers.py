"""Handlers for sequences and mappings, whose items may come and go."""

import abc
import contextlib
import copy
import enum
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from types import SimpleNamespace
from typing import Any

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.limits import MAX_NESTING
from tsckpt._values import forms
from tsckpt._values.adapters import pytorch_modules
from tsckpt._values.adapters.local import Local
from tsckpt._values.building import Builder
from tsckpt._values.handlers.base import Container, Flat, Handler, Streamed, Wrapper
from tsckpt._values.handlers.items import Items, tied_keys
from tsckpt._values.handlers.plain import SIMPLE_TYPES, in_class_of, member_for, read_untyped
from tsckpt._values.mismatches import LEFT_OVER
from tsckpt._values.reader import Later
from tsckpt._values.restoring import Restore
from tsckpt._values.saved import Saved
from tsckpt._values.scalars import is_one_tensor
from tsckpt._values.structure import MAPPING_KINDS, NAMESPACE_KINDS, SEQUENCE_KINDS, Branch


class ContainerHandler(Handler, abc.ABC):
    """A kind of value that holds others under keys."""

    @abc.abstractmethod
    def branch(self, value: Any) -> Branch:
        """Describe the container, without its children."""

    @abc.abstractmethod
    def children(self, value: Any) -> dict[Any, Any]:
        """Return its values by their keys. The caller does not change that dict."""

    @abc.abstractmethod
    def rebuild(self, old: Any, children: dict[Any, Any]) -> Any:
        """Make a new container like `old`, with just those children."""

    def assign(self, target: Any, children: dict[Any, Any]) -> bool:
        """Give the container just those children, and return False if it is immutable."""
        return False

    def find(self, template: Any, saved: Saved, key: Any) -> Saved:
        """Return the place of one of the template's keys in the saved container."""
        return saved.child(key)

    def open(self, value: Any) -> Container | Wrapper | None:
        return Container(
            self.branch(value),
            self.children(value),
            lambda children: self.rebuild(value, children),
            lambda saved, key: self.find(value, saved, key),
        )

    def each_child(
        self,
        step: Callable[[Saved, Any], Later | None],
        saved: Saved,
        template: Any,
        children: dict[Any, Any],
    ) -> Later:
        """Plan each child with `step`, and return what gives the dict of the results."""
        planned = [step(self.find(template, saved, key), child) for key, child in children.items()]
        pairs = zip(children.items(), planned, strict=True)
        replaced = {key: new for (key, _), new in pairs if new is not None}
        return lambda: children | {key: new() for key, new in replaced.items()}

    def update(self, restore: Restore, template: Any, new: Any) -> Any:
        if not self.can_take(template, new):
            return restore.copy_containers(new)
        restore.mark_updated(template)
        old, children = self.children(template), dict(self.children(new))
        for key, child in children.items():
            if type(child) not in SIMPLE_TYPES:
                is_paired = key in old and self.keeps_children(restore, template)
                children[key] = (
                    restore.update(old[key], child) if is_paired else restore.copy_containers(child)
                )
        return template if self.assign(template, children) else self.rebuild(new, children)

    def can_take(self, template: Any, new: Any) -> bool:
        """Whether the template can hold what the new container holds."""
        return type(new) is type(template)

    def keeps_children(self, restore: Restore, template: Any) -> bool:
        """Whether a child under the same key is the same thing after a restore."""
        return True

    def copy(self, value: Any, copy_child: Callable[[Any], Any]) -> Any:
        children = self.children(value)
        return self.rebuild(value, {key: copy_child(child) for key, child in children.items()})


class CollectionHandler(ContainerHandler):
    """A container whose keys are data, so that the saved one may have others than the live one."""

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
    def suits(self, saved: Saved, like: Any) -> bool:
        """Whether the class of `like` is right for the saved container, whatever its keys."""

    def guides(self, saved: Saved, like: Any) -> dict[Any, Any]:
        """Return the live value that each saved child is to be built like."""
        return self.children(like)

    def build(self, restore: Restore, saved: Saved, like: Any) -> Later:
        children, branch = self.children(like), saved.branch
        if branch is None:
            return self.build_from_leaf(restore, saved, like)
        items = Items(restore, saved, self.guides(saved, like))
        if items.has_ambiguous_keys:
            return restore.new(saved)
        items.build()
        is_plain = self.is_plain(restore, like)
        gained = items.take(restore.unclaimed(saved, items.surplus))
        if not is_plain and branch.kind != "deque":
            for key in items.missing:
                restore.doubts.add_missing(saved.child(key).path)
            for key in gained:
                restore.doubts.add(saved.exact_child(key).path, LEFT_OVER)
        has_same_keys = bool(children) and not gained and not items.missing
        if self.suits(saved, like) or (has_same_keys and not (is_plain and saved.tree.is_exact)):
            return lambda: self.rebuild_as_saved(like, items.values(), saved)
        return lambda: container_of(branch, items.values())

    def build_from_leaf(self, restore: Restore, saved: Saved, like: Any) -> Later:
        """Plan a new value where something other than a container is saved."""
        if saved.node is None and not self.children(like) and not saved.tree.is_exact:
            return lambda: self.rebuild(like, {})  # it leaves no trace in such a checkpoint
        if not self.is_plain(restore, like):
            restore.doubts.add(saved.path, "it is one value, but into has a container there")
        return restore.new(saved)

    def rebuild_as_saved(self, like: Any, children: dict[Any, Any], saved: Saved) -> Any:
        """As `rebuild`, with whatever else the checkpoint says of the container."""
        return self.rebuild(like, children)

    def new(self, builder: Builder, saved: Saved, form: forms.Form) -> Later:
        branch = saved.branch
        assert branch is not None
        children = builder.new_children(saved, branch.children)
        return lambda: container_of(branch, builder.with_member_keys(children(), saved))


class Sequences(CollectionHandler):
    """Lists, tuples, deques and any other `Sequence`. A list of scalars is stored as one tensor."""

    types = (list, tuple, deque)
    words = SEQUENCE_KINDS

    def accepts(self, value: Any) -> bool:
        return isinstance(value, Sequence)

    def branch(self, value: Any) -> Branch:
        if isinstance(value, deque):
            return Branch("deque", maxlen=value.maxlen)
        return Branch("tuple" if isinstance(value, tuple) else "list")

    def children(self, value: Any) -> dict[Any, Any]:
        return dict(enumerate(value))

    def open(self, value: Any) -> Container | Wrapper | None:
        return None if _as_one_tensor(value) is not None else super().open(value)

    def flatten(self, value: Any) -> Flat:
        if (items := _as_one_tensor(value)) is not None:
            return Local([(None, items)], form=forms.form_of(items))
        return super().open(value) or Local([])

    def rebuild(self, old: Any, children: dict[Any, Any]) -> Any:
        items = list(children.values())
        if isinstance(old, list | deque):
            self.assign(new := copy.copy(old), children)
        elif isinstance(old, MutableSequence):
            self.assign(new := _copy_around(old, old), children)
        else:
            try:
                new = type(old)(items)
                if len(new) != len(items):
                    raise TypeError("it comes out with another length")
            except TypeError as error:
                reason = f"a {type(old).__name__} cannot be made from a list of its items: {error}"
                raise InvalidArgumentError(reason) from None
        return new

    def assign(self, target: Any, children: dict[Any, Any]) -> bool:
        if is_mutable := isinstance(target, MutableSequence):
            getattr(type(target), "clear", MutableSequence.clear)(target)  # array.array has none
            target.extend(children.values())
        return is_mutable

    def can_take(self, template: Any, new: Any) -> bool:
        return type(new) is type(template) and self.branch(new) == self.branch(template)

    def keeps_children(self, restore: Restore, template: Any) -> bool:
        return not isinstance(template, MutableSequence) or not self.is_plain(restore, template)

    def match(self, restore: Restore, saved: Saved, template: Any) -> Later | None:
        if saved.path is not None and self._gives_way(restore, saved, template):
            return restore.replace(saved, template)
        children = self.children(template)
        if not isinstance(template, MutableSequence):
            self.rebuild(template, children)  # fails now if it would later
        restore.require_whole(saved)
        values = self.each_child(restore.match, saved, template, children)
        return lambda: self.rebuild(template, values())

    def _gives_way(self, restore: Restore, saved: Saved, template: Any) -> bool:
        if saved.tree.is_recorded:
            return self.is_plain(restore, template)
        return _as_one_tensor(template) is not None

    def suits(self, saved: Saved, like: Any) -> bool:
        assert saved.branch is not None
        if saved.tree.is_recorded:
            return saved.branch.kind == self.branch(like).kind
        return saved.branch.children.keys() == set(map(str, range(len(saved.branch.children))))

    def guides(self, saved: Saved, like: Any) -> dict[Any, Any]:
        """Items that it has gained are built like its last, if all are of one class."""
        children, kinds = self.children(like), set(map(type, like))
        if (
            len(kinds) == 1
            and not kinds <= SIMPLE_TYPES
            and saved.branch
            and self.suits(saved, like)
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
        is_held = isinstance(value, dict) and type(value).items in (dict.items, OrderedDict.items)
        return super().flatten(value) if is_held else Streamed(self.branch(value), value)

    def rebuild(self, old: Any, children: dict[Any, Any]) -> Any:
        if type(old) is dict or not isinstance(old, MutableMapping):
            return _immutable_like(old, children)
        # A copy keeps a subclass's own state, such as a default factory.
        new = copy.copy(old) if isinstance(old, dict) else _copy_around(old, old.values())
        self.assign(new, children)
        return new

    def assign(self, target: Any, children: dict[Any, Any]) -> bool:
        if is_mutable := isinstance(target, MutableMapping):
            if list(target) != list(children):
                target.clear()
            for key, value in children.items():  # a Counter's `update` would add
                target[key] = value
        return is_mutable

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

    def _match_plain(
        self, restore: Restore, saved: Saved, template: Any, children: dict[Any, Any]
    ) -> Later:
        """Plan a dict of plain values, which also takes the keys that it has gained."""
        items = Items(restore, saved, children)
        items.match()
        restore.offer(saved, items.surplus, items.take)
        restore.has_new_values = True
        return restore.checked(saved, lambda: self.rebuild(template, items.values()))

    def suits(self, saved: Saved, like: Any) -> bool:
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


def _copy_around(container: Any, children: Any) -> Any:
    """Copy a container but not its children. A shallow copy may share the list that holds them."""
    try:
        return copy.deepcopy(container, {id(child): child for child in children})
    except TypeError as error:
        raise InvalidArgumentError(
            f"this {type(container).__name__} cannot be copied: {error}"
        ) from None


def container_of(branch: Branch, children: dict[Any, Any]) -> Any:
    """Make the builtin container that a branch describes."""
    if branch.kind == "deque":
        return deque(children.values(), branch.maxlen)
    if branch.kind in SEQUENCE_KINDS:
        return (list if branch.kind == "list" else tuple)(children.values())
    if branch.kind in NAMESPACE_KINDS:
        from argparse import Namespace  # slow to import, and seldom needed

        namespace = Namespace() if branch.kind == "namespace" else SimpleNamespace()
        vars(namespace).update(children)
        return namespace
    if branch.kind != "ordered dict":
        return Counter(children) if branch.kind == "counter" else children
    ordered = OrderedDict(children)
    pytorch_modules.set_versions(ordered, branch.versions)
    return ordered
