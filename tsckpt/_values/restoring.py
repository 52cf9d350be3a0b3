"""One restore into a template: what it will read, what it will change, and what does not match."""

from __future__ import annotations

import enum
import functools
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tsckpt._core.errors import InvalidArgumentError, TensorNotFoundError
from tsckpt._values import leaf_types
from tsckpt._values.building import Builder
from tsckpt._values.changes import Changes
from tsckpt._values.keys import EnumName, TooDeepError, name_of_key
from tsckpt._values.mismatches import LEFT_OVER, Mismatches
from tsckpt._values.reader import Later, Memory, Reader
from tsckpt._values.saved import Saved
from tsckpt._values.tree_spec import Constant, Leaf

if TYPE_CHECKING:
    from tsckpt._values.handlers.base import Registry


class Restore(Builder):
    """The state that the handlers share while they match a template with a checkpoint.

    Matching changes nothing. It asks the `reader` for reads, and adds to these:

    - `mismatches`, any of which refuses the restore;
    - `doubts`, which are mismatches within an object, whose `load_state_dict` may accept them;
    - `changes`, which are made only after all new values have been read and checked.
    """

    def __init__(self, reader: Reader, handlers: Registry, is_distributed: bool) -> None:
        super().__init__(reader, handlers, None)
        self.mismatches, self.doubts, self.changes = Mismatches(), Mismatches(), Changes()
        self.has_new_values = False  # if not, the template itself is the result
        self.visited: list[tuple[Saved, Any]] = []  # the values of the template and of its objects
        self.group_orders: dict[int, Any] = {}  # by the id of each optimizer, for its schedulers
        self._claimed: set[str] = set()
        self._new_claims: list[str] = []
        self._is_distributed = is_distributed
        self._places: set[str | None] = set()
        self._deferred: list[Callable[[], object]] = []
        self._surplus: list[tuple[Saved, Collection[Any], Callable[[list[Any]], object]]] = []
        self._wholes: list[Saved] = []
        self._checks: list[tuple[Saved, Later]] = []
        self._updated: set[int] = set()
        self._first_places: dict[int, tuple[Saved, Any]] = {}  # by the id of an object
        self._checksums: dict[str, Callable[[], int]] = {}
        self._memory_counts: Counter[Memory] = Counter()

    # What the handlers call for the values within a container.

    def match(self, saved: Saved, template: Any) -> Later | None:
        """Plan to restore a value of the template. Returns None if that value itself stays."""
        self.note(saved, template)
        return self.attempt(saved, self.handlers.for_value(template).match, self, saved, template)

    def build(self, saved: Saved, like: Any) -> Later:
        """Plan a new value, with the class, device and layout of one that is left alone."""
        self.note(saved, like)
        new = self.attempt(saved, self.handlers.for_value(like).build, self, saved, like)
        return new or _nothing

    def replace(self, saved: Saved, template: Any) -> Later:
        """Plan to replace a value of the template with whatever was saved in its place."""
        self.require_own_path(saved)
        self.has_new_values = True
        new = self.checked(saved, self.build(saved, template))
        self.claim([saved.stored_path or ""])
        return new

    def new(self, saved: Saved) -> Later:
        if (node := saved.node) is None:
            self.mismatches.add_missing(saved.path)
            return _nothing
        if (
            isinstance(node, Leaf)
            and node.leaf_type == leaf_types.SHARDED_TORCH
            and self._is_distributed
        ):
            self.mismatches.add(  # a whole tensor in its place would only fail later
                saved.path,
                "DTensors are saved there, but into has none to show how to shard them; for an "
                "optimizer, give the optimizer itself",
            )
        if isinstance(node, Leaf | Constant):
            self.claim(list(saved.values()))
        return super().new(saved)

    def update(self, template: Any, new: Any) -> Any:
        """Write a result's values into the template, and return what its parent is to hold."""
        if new is template:
            return template
        if id(template) in self._updated:  # one container in two places, with one value or two
            return template if self.are_equal(template, new) else self.copy_containers(new)
        return self.handlers.for_value(template).update(self, template, new)

    def mark_updated(self, container: Any) -> None:
        self._updated.add(id(container))

    def are_equal(self, one: Any, other: Any) -> bool:
        """Whether two states have the same values, down to their classes and bits."""
        if one is other or type(one) is not type(other):
            return one is other
        return self.handlers.for_value(one).are_equal(one, other, self.are_equal)

    def copy(self, value: Any) -> Any:
        """Copy a state's containers and tensors. Objects within it are not copied."""
        return self.handlers.for_value(value).copy(value, self.copy)

    def copy_containers(self, value: Any) -> Any:
        handler = self.handlers.for_value(value)
        return value if handler.holds_elements else handler.copy(value, self.copy_containers)

    # What the handlers report.

    def attempt(
        self, saved: Saved, call: Callable[..., Later | None], *arguments: Any
    ) -> Later | None:
        """Make a call, and note its error as a mismatch, so that the others are found too."""
        try:
            return call(*arguments)
        except TooDeepError:
            raise
        except TensorNotFoundError:
            self.mismatches.add_missing(saved.path)
        except InvalidArgumentError as error:
            self.mismatches.add(error.tensor or saved.tensor or saved.path, error.reason)
            self.claim([saved.tensor] if saved.tensor else list(saved.values()))
        return None

    def note(self, saved: Saved, value: Any) -> None:
        """Add a value to `visited`, unless it is one of the many that tell nothing about others."""
        if type(value) is not np.ndarray:
            self.visited.append((saved, value))

    def note_memory(self, name: str, memory: Memory, checksum: Callable[[], int]) -> None:
        """Note an array in an object's state. Its load may copy into that, or replace it."""
        if self._memory_counts[memory] < 2:  # an array may be the example for any number of others
            self._memory_counts[memory] += 1
            self._checksums[name] = checksum
            self.reader.will_copy(name, None, memory)

    def note_conflict(self, name: str, reason: str, group: list[str]) -> None:
        """Note that arrays which share memory were saved with different values."""
        replaceable = {one: self._checksums[one] for one in group if one in self._checksums}
        if len(group) - len(replaceable) > 1:
            self.mismatches.add(name, reason)
        else:  # all is well if the objects replace their arrays
            self.doubts.add(name, reason)
            self.changes.guarded |= replaceable

    def first_place_of(self, saved: Saved, target: Any) -> Saved | None:
        """Return where the template has had this very object already, if it has.

        The restore is then refused unless the two places were saved with the same values.
        """
        first, _ = self._first_places.setdefault(id(target), (saved, target))
        if first is saved or first.node is None:
            return None
        self.claim(list(saved.values()))
        self.checked(saved, lambda: self._require_same_values(first, saved))
        return first

    def _require_same_values(self, first: Saved, second: Saved) -> None:
        if not self.are_equal(self.read_now(first), self.read_now(second)):
            raise InvalidArgumentError(
                f"into has the same object at {first.path!r}, but the two were saved with "
                "different values"
            )

    def read_now(self, saved: Saved) -> Any:
        """Read what is saved at a place at once, with NumPy arrays."""
        return self.reader.at_once(
            lambda reader: Builder(reader, self.handlers, lambda leaf_type: leaf_types.ARRAY).new(
                saved
            )
        )

    def require_own_path(self, saved: Saved) -> None:
        """Refuse a leaf of the template whose keys join into the same path as another's."""
        if saved.path in self._places:
            raise InvalidArgumentError(f"into has {saved.path!r} twice")
        self._places.add(saved.path)

    def claim(self, names: Collection[str]) -> None:
        self._new_claims += names  # most restores never ask for the set

    @property
    def claimed(self) -> set[str]:
        """The saved values that some rank has a place for."""
        if self._new_claims:
            self._claimed.update(self._new_claims)
            self._new_claims.clear()
        return self._claimed

    def require_whole(self, saved: Saved) -> None:
        """Refuse the restore if no rank has a place for one of the values saved here."""
        outer = self._wholes[-1].path if self._wholes else ""
        if outer is not None and not (outer and (saved.path or "").startswith(f"{outer}/")):
            self._wholes.append(saved)

    def take_unclaimed(
        self, saved: Saved, keys: Collection[Any], take: Callable[[list[Any]], object]
    ) -> None:
        """Call `take` with those of the saved keys that no rank turns out to have a place for."""
        if keys:
            self._surplus.append((saved, keys, take))

    def unclaimed(self, saved: Saved, keys: Collection[Any]) -> list[Any]:
        """Return the saved keys under which nothing has been claimed."""
        assert saved.branch is not None
        claimed, prefix, children = self.claimed, saved.prefix, saved.branch.children
        return [
            key
            for key in keys
            if prefix + name_of_key(key) not in claimed
            and (
                (type(child := children[key]) is Leaf and child.tensor is None)
                or claimed.isdisjoint(saved.values([key]))
            )
        ]

    def defer(self, saved: Saved, plan: Callable[[], Later]) -> Later:
        """Call `plan` once the whole template has been visited."""
        planned: list[Later | None] = []
        self._deferred.append(lambda: planned.append(self.attempt(saved, plan)))
        return lambda: (planned[0] or _nothing)()

    def checked(self, saved: Saved, new: Later) -> Later:
        """Have a new value put together before anything changes, since that may fail."""
        self._checks.append((saved, new := functools.cache(new)))
        return new

    # What a value with no template needs a template for.

    def member(self, name: EnumName, saved: Saved, value: Any = None) -> Any:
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

    def placeholder(self, constant: Constant, saved: Saved) -> Any:
        reason = "it is a pickled object that only its own code could rebuild"
        if constant.leaf_type == leaf_types.FUNCTION:
            reason = "it is a function, and must come from into, which has none there"
        raise InvalidArgumentError(reason, tensor=saved.path)

    @functools.cached_property
    def _enums(self) -> set[type[enum.Enum]]:
        return {kind for _, value in self.visited for kind in _enums_in(value)}

    # The stages, in order.

    def finish_matching(self) -> set[str]:
        """Return the names that this rank has no place for, though it would have to take them."""
        while self._deferred:
            self._deferred.pop(0)()
        if not self._is_distributed:
            return set()
        names = {name for saved in self._wholes for name in saved.values()}
        for saved, keys, _ in self._surplus:
            names.update(saved.values(keys), (saved.prefix + name_of_key(key) for key in keys))
        return names - self.claimed

    def settle_surplus(self) -> None:
        """Hand out or refuse the values that are left, once `claimed` has all ranks' claims."""
        for saved, keys, take in self._surplus:
            take(self.unclaimed(saved, keys))
        for saved in self._wholes:
            for name in saved.values():
                if name not in self.claimed:
                    self.claimed.add(name)
                    self.mismatches.add(name, LEFT_OVER)

    def run_checks(self) -> None:
        for saved, check in self._checks:
            self.attempt(saved, check)

    def raise_mismatches(self) -> None:
        if self.mismatches:
            raise self.mismatches.error(self.reader, also=self.doubts)

    def close(self) -> None:
        """Drop the plan, whose closures would keep the template alive in a reference cycle."""
        vars(self).clear()


def _nothing() -> None:
    """Stands for a value that has a mismatch, and so is never asked for."""


def _enums_in(value: Any, depth: int = 3) -> Iterator[type[enum.Enum]]:
    """Yield the classes of the enums among a value's items and keys, which are not all visited."""
    if isinstance(value, enum.Enum):
        yield type(value)
    elif depth and isinstance(value, list | tuple | deque | set | frozenset | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _enums_in(item, depth - 1)
