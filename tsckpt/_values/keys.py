"""Converts the keys of containers to the names of tensors."""

import contextlib
import enum
import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from pathlib import PurePath
from typing import Any, TypeAlias

import numpy as np

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.limits import MAX_NESTING
from tsckpt._kernels.encoding import _scalars

Escape: TypeAlias = Callable[[str], str]  # applied to each key's name before joining

_MAX_EQUAL_HASHES = 100  # among a container's keys; collisions take quadratic time
_MAX_DECIMAL_BITS = 2048  # Python refuses to print much longer numbers in decimal


class TooDeepError(InvalidArgumentError):
    """Containers nest beyond the limit. A traversal must stop at once, as they may form a cycle."""


class EnumName(str):
    """An enum member as a checkpoint stores it: its name, with the name of its class."""

    class_name: str
    value: Any = None  # set if the member is also a number or a string

    @classmethod
    def parse(cls, qualified: str, value: Any = None) -> "EnumName":
        """Create an instance from "Class.MEMBER"."""
        class_name, _, member = qualified.partition(".")
        name = cls(member)
        name.class_name, name.value = class_name, value
        return name

    @classmethod
    def of(cls, member: enum.Enum) -> "EnumName":
        """Create an instance from a member. The names of combined flags are joined with "|"."""
        return cls.parse(f"{type(member).__name__}.{member.name or ''}")

    @property
    def qualified(self) -> str:
        return f"{self.class_name}.{self}"

    def __eq__(self, other: object) -> bool:
        """Compare the class name too, since a set may hold same-named members of two enums."""
        return isinstance(other, EnumName) and self.qualified == other.qualified

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def stands_for(self, member: enum.Enum) -> bool:
        """Return whether this name converts back to `member`. A flag may have unnamed bits."""
        with contextlib.suppress(InvalidArgumentError):
            return bool(self.member_of(type(member)) == member)
        return False

    def member_of(self, kind: type[enum.Enum]) -> Any:
        """Return the member of `kind` that has this name."""
        members, name = kind.__members__, str(self)
        if name in members:
            return members[name]
        if issubclass(kind, enum.Flag) and members.keys() >= (flags := set(name.split("|")) - {""}):
            return functools.reduce(operator.or_, (members[flag] for flag in flags), kind(0))
        raise InvalidArgumentError(f"{kind.__name__} has no member {name!r:.100}")


def child_name(parent: str | None, key: Any, escape: Escape = str) -> str:
    """Return the path of the child at `key`. The root's path, as `parent`, is None."""
    own = escape(key if type(key) is str else name_of_key(key, parent or ""))
    return own if parent is None else f"{parent}/{own}"


def child_names(prefix: str, keys: Collection[Any]) -> list[str]:
    """Return `prefix` plus the name of each key, quickly enough for 100,000 keys."""
    kinds = {int} if type(keys) is range else set(map(type, keys))
    if kinds == {int} and (
        keys == range(len(keys)) or all(map(operator.eq, keys, itertools.count()))
    ):
        return _scalars.numbered(prefix, len(keys))
    if kinds == {str} or (kinds == {int} and max(map(abs, keys)) < 2**64):
        return [f"{prefix}{key}" for key in keys]
    return [prefix + name_of_key(key, prefix[:-1]) for key in keys]


def name_of_key(key: Any, parent: str = "") -> str:
    """Return the text that a key adds to a path, which is the same in every process.

    `parent` is only used in the error for an unsupported key.
    """
    if type(key) is str:
        return key
    if isinstance(key, str):
        return str.__str__(key)  # the text itself, also of an enum member
    if isinstance(key, bytes):
        return key.decode("utf-8", "surrogateescape")
    if type(key) is int and key.bit_length() <= _MAX_DECIMAL_BITS:  # a position, most often
        return str(key)
    if key is None or isinstance(key, bool | np.bool):
        return str(key)
    if isinstance(key, int | np.integer):
        return str(int(key)) if int(key).bit_length() <= _MAX_DECIMAL_BITS else hex(key)
    if isinstance(key, float | np.floating):
        return str(float(key))
    if isinstance(key, complex):
        return str(complex(key))
    if isinstance(key, PurePath):
        return key.as_posix()
    if isinstance(key, tuple):
        return f"({','.join(name_of_key(item, parent) for item in key)})"
    if isinstance(key, frozenset):
        return f"{{{','.join(sorted(name_of_key(item, parent) for item in key))}}}"
    if isinstance(key, enum.Enum):
        return str(EnumName.of(key))
    where = f" in {parent!r}" if parent else ""
    raise InvalidArgumentError(
        f"the key {key!r:.200}{where} cannot be a name; use a string, a number or a tuple of those"
    )


def check_hash_collisions(items: Any) -> Any:
    """Return `items`, or raise ValueError if hash collisions would make a set of them too slow."""
    if len(items) > _MAX_EQUAL_HASHES < max(Counter(map(hash, items)).values(), default=0):
        raise ValueError(f"more than {_MAX_EQUAL_HASHES} keys of a container have the same hash")
    return items


def is_name(value: Any) -> bool:
    return isinstance(value, str | bytes | int | np.integer) and not isinstance(value, bool)


def to_name(name: Any) -> str:
    """Convert an argument that names a tensor to a string. Only str, bytes and int are allowed."""
    if not is_name(name):
        raise InvalidArgumentError(f"the key {name!r:.200} cannot be a name; use str, bytes or int")
    return name_of_key(name)


def to_names(names: Any) -> list[str]:
    """Convert one name, or an iterable of names, to a list of distinct strings."""
    is_one = not isinstance(names, Iterable) or isinstance(names, str | bytes)
    return list(dict.fromkeys(map(to_name, [names] if is_one else names)))


def check_depth(name: str, depth: int) -> None:
    """Raise `TooDeepError` if a container is nested too deep. The root does not count."""
    if depth - 1 > MAX_NESTING:
        raise TooDeepError(
            f"containers nest more than {MAX_NESTING} deep at {name[:60]!r}; does one hold itself?"
        )
