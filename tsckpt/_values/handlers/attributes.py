"""Reads and backs up the attributes of any Python object."""

import contextlib
import copy
from collections import OrderedDict, defaultdict, deque
from types import MemberDescriptorType
from typing import Any

from tsckpt._values.changes import Undo

_CONTAINERS = (dict, OrderedDict, defaultdict, set, list, deque)


def attributes_of(value: Any) -> dict[str, Any]:
    """Return what an object has in its `__dict__` and its slots. No code of its own is run."""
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
