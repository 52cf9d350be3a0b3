"""What the handlers of all containers have in common."""

import abc
import copy
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.limits import MAX_NESTING
from tsckpt._values.adapters import pytorch_modules
from tsckpt._values.handlers.base import Container, Handler, Wrapper
from tsckpt._values.handlers.items import Items
from tsckpt._values.handlers.plain import SIMPLE_TYPES
from tsckpt._values.mismatches import LEFT_OVER, NO_CONTAINER
from tsckpt._values.reader import Later
from tsckpt._values.restoring import Restore
from tsckpt._values.saved import Saved
from tsckpt._values.tree_spec import NAMESPACE_KINDS, SEQUENCE_KINDS, Branch

READ_ONLY_ERRORS = (TypeError, NotImplementedError)  # from a frozen subclass of dict or list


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
        return self.container(value)

    def container(self, value: Any) -> Container:
        """Take the value apart into its children."""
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
    def keeps_its_class(self, saved: Saved, like: Any) -> bool:
        """Whether the new container can have the class of `like`, even with other keys."""

    def examples(self, saved: Saved, like: Any) -> dict[Any, Any]:
        """Return the live value that each saved child is to be built like."""
        return self.children(like)

    def build(self, restore: Restore, saved: Saved, like: Any) -> Later:
        children, branch = self.children(like), saved.branch
        if branch is None:
            return self.build_from_leaf(restore, saved, like)
        items = Items(restore, saved, self.examples(saved, like))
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
        if self.keeps_its_class(saved, like) or (
            has_same_keys and not (is_plain and saved.tree.is_exact)
        ):
            return lambda: self.rebuild_as_saved(like, items.values(), saved)
        return lambda: container_of(branch, items.values())

    def build_from_leaf(self, restore: Restore, saved: Saved, like: Any) -> Later:
        """Plan a new value where something other than a container is saved."""
        if saved.node is None and not self.children(like) and not saved.tree.is_exact:
            return lambda: self.rebuild(like, {})  # it leaves no trace in such a checkpoint
        if not self.is_plain(restore, like):
            restore.doubts.add(saved.path, NO_CONTAINER)
        return restore.new(saved)

    def rebuild_as_saved(self, like: Any, children: dict[Any, Any], saved: Saved) -> Any:
        """As `rebuild`, with whatever else the checkpoint says of the container."""
        return self.rebuild(like, children)


def copy_around(container: Any, children: Any) -> Any:
    """Copy a container but not its children. A shallow copy may share the list that holds them."""
    try:
        return copy.deepcopy(container, {id(child): child for child in children})
    except TypeError as error:
        raise InvalidArgumentError(
            f"this {type(container).__name__} cannot be copied: {error}"
        ) from None


def sequence_of(branch: Branch, items: Iterable[Any]) -> Any:
    if branch.kind == "deque":
        return deque(items, branch.maxlen)
    return list(items) if branch.kind == "list" else tuple(items)


def container_of(branch: Branch, children: dict[Any, Any]) -> Any:
    """Make the builtin container that a branch describes."""
    if branch.kind in SEQUENCE_KINDS:
        return sequence_of(branch, children.values())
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
