"""Handlers for objects that load their state through a call: stateful objects and generators."""

import contextlib
import copy
import functools
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from types import MemberDescriptorType
from typing import Any

import numpy as np

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._values.handlers.base import Container, Handler, Wrapper
from tsckpt._values.keys import name_of_key
from tsckpt._values.mismatches import LEFT_OVER, Mismatch
from tsckpt._values.read_queue import Thunk
from tsckpt._values.restoring import PendingLoad, Restore, Undo
from tsckpt._values.saved import Cursor

# The method with which tsckpt's own stateful objects validate a state without loading it.
STATE_CHECK = "_tsckpt_check_state"

_MAX_POOL_SIZE = 1024  # of a seed sequence; the default is 4, and the cost is quadratic
_CONTAINERS = (dict, OrderedDict, defaultdict, set, list, deque)


def is_stateful(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")


class Objects(Handler):
    """Handles any object with `state_dict()` and `load_state_dict()`, whatever its base class.

    Its state is read into new values, since `state_dict()` need not return the object's own memory.
    Its `load_state_dict` decides whether they fit.
    """

    shares_memory = False  # if set, a repeated object is checked through its tensors' memory

    def accepts(self, value: Any) -> bool:
        return is_stateful(value)

    def state_of(self, target: Any) -> Any:
        return target.state_dict()

    def load(self, target: Any, state: Any) -> None:
        target.load_state_dict(state)

    def check(self, target: Any, state: Any) -> None:
        """Raise for a state that `load` would reject, as far as that can be known beforehand."""
        if check := getattr(target, STATE_CHECK, None):
            check(state)

    def may_raise(self, target: Any) -> bool:
        """Return whether `load` can raise for a state that has passed `check`."""
        return not hasattr(target, STATE_CHECK)

    def unpack(self, value: Any) -> Container | Wrapper | None:
        return Wrapper(self.state_of(value), is_state_dict=_is_collection(value))

    def match(self, restore: Restore, saved: Cursor, template: Any) -> Thunk | None:
        if self._was_saved_by_its_items(saved, template):
            return restore.handlers.after(self, template).match(restore, saved, template)
        if saved.node is None:
            if saved.tree.is_exact or self.state_of(template) != {}:  # else it may be omitted
                restore.mismatches.add_missing(saved.path)
        elif self.shares_memory or not restore.earlier_occurrence(saved, template):
            self.plan_load(restore, saved, template)
        return None

    def build(self, restore: Restore, saved: Cursor, like: Any) -> Thunk:
        if self._was_saved_by_its_items(saved, like):
            return restore.handlers.after(self, like).build(restore, saved, like)
        self.match(restore, saved, like)
        return lambda: like

    def plan_load(self, restore: Restore, saved: Cursor, target: Any) -> None:
        """Plan to read an object's state, to check it before anything changes, and to load it."""
        live = self.state_of(target)
        self.compare_keys(restore, saved, target, live)
        new = restore.build(saved, live)

        def checked() -> Any:
            self.check(target, state := new())
            return state

        def run() -> None:
            self.load(target, state())

        state = restore.checked(saved, checked)
        back_up = functools.partial(self.back_up, restore, target)
        restore.changes.loads.append(PendingLoad(saved.path, run, back_up, self.may_raise(target)))

    def compare_keys(self, restore: Restore, saved: Cursor, target: Any, live: Any) -> None:
        """Record a soft mismatch for each key that only the live or only the saved state has."""
        if saved.branch and isinstance(live, Mapping) and live:
            own, names = set(map(name_of_key, live)), set(map(name_of_key, saved.branch.children))
            for name in *sorted(own - names), *sorted(names - own):
                if not restore.rules.excludes(cursor := saved.child(name)):
                    reason = None if name in own else LEFT_OVER
                    restore.soft_mismatches.found.append(Mismatch(cursor.path, reason))

    def back_up(self, restore: Restore, target: Any) -> Undo:
        """Copy an object's state and attributes, and return the function that restores them."""
        old, put_back = restore.copy(self.state_of(target)), back_up_attributes(target)

        def is_as_before() -> bool:
            return restore.are_equal(restore.copy(self.state_of(target)), old)

        def undo() -> None:
            put_back()  # first, since a load may merge into the existing state
            if not is_as_before():
                self.load(target, restore.copy(old))
                if not is_as_before():
                    raise InvalidArgumentError("its old state did not bring it back")

        return undo

    def _was_saved_by_its_items(self, saved: Cursor, target: Any) -> bool:
        """Return whether a stateful list or mapping was saved as its items, as before 0.2.0."""
        if not _is_collection(target) or saved.node is None:
            return False
        if saved.branch and saved.branch.is_state_dict:
            return False
        state = self.state_of(target)
        return isinstance(state, Mapping) and any(saved.child(key).node is None for key in state)


def _is_collection(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple)


class GeneratorHandler(Objects):
    """The base class for random generators. A state is checked by loading it into a cheap copy."""

    def check(self, target: Any, state: Any) -> None:
        try:
            self.load(self.spare(target), state)
        except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
            reason = f"it is no state for this {type(target).__name__}: {error}"
            raise InvalidArgumentError(reason) from None

    def spare(self, target: Any) -> Any:
        """Return a throwaway generator that accepts the same states."""
        return copy.deepcopy(target)

    def may_raise(self, target: Any) -> bool:
        return False

    def compare_keys(self, restore: Restore, saved: Cursor, target: Any, live: Any) -> None:
        """Do nothing, since `check` validates the state."""


class PythonGenerators(GeneratorHandler):
    def accepts(self, value: Any) -> bool:
        return isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)

    def state_of(self, target: Any) -> Any:
        return target.getstate()

    def load(self, target: Any, state: Any) -> None:
        version, tags, gauss = state
        target.setstate((version, tuple(tags), gauss))


class NumpyGenerators(GeneratorHandler):
    """Handles `Generator`s and bit generators, with the seed sequence that `spawn()` uses."""

    def accepts(self, value: Any) -> bool:
        module = sys.modules.get("numpy.random")
        return module is not None and isinstance(value, module.Generator | module.BitGenerator)

    def state_of(self, target: Any) -> Any:
        bits = getattr(target, "bit_generator", target)
        if not isinstance(bits.seed_seq, np.random.SeedSequence):
            return bits.state
        return bits.state | {"seed_sequence": bits.seed_seq.state}

    def load(self, target: Any, state: Any) -> None:
        bits, sequence = getattr(target, "bit_generator", target), state.get("seed_sequence")
        if sequence and sequence["pool_size"] > _MAX_POOL_SIZE:
            raise ValueError("its seed sequence has an impossible size")
        seeds = np.random.SeedSequence(**sequence) if sequence else bits.seed_seq
        bits.__setstate__((state, seeds))  # the only way to set the seed sequence


class NumpyRandomStates(GeneratorHandler):
    def accepts(self, value: Any) -> bool:
        return isinstance(value, getattr(sys.modules.get("numpy.random"), "RandomState", ()))

    def state_of(self, target: Any) -> Any:
        return target.get_state(legacy=False)

    def load(self, target: Any, state: Any) -> None:
        target.set_state(state)


def attributes_of(value: Any) -> dict[str, Any]:
    """Return the contents of an object's `__dict__` and slots, without running its own code."""
    found = {}
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return found


def back_up_attributes(target: Any) -> Undo:
    """Back up an object's attributes, and the items of those that are containers, but no deeper."""
    attributes = getattr(target, "__dict__", {})
    containers = [attributes]
    containers += (one for one in attributes.values() if type(one) in _CONTAINERS)
    pairs = [(container, copy.copy(container)) for container in containers]

    def undo() -> None:
        for container, old in pairs:
            container.clear()
            (container.extend if isinstance(container, list | deque) else container.update)(old)

    return undo
