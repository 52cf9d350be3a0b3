"""The keys of containers, and the names of tensors that they join into."""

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

Escape: TypeAlias = Callable[[str], str]  # is applied to each key before they are joined

_MAX_EQUAL_HASHES = 100  # among a container's keys; Python takes quadratic time for those
_MAX_DECIMAL_BITS = 2048  # Python refuses to print much longer numbers in decimal


class TooDeepError(InvalidArgumentError):
    """Containers nest beyond the limit. A walk must stop at once, as they may form a cycle."""


class EnumName(str):
    """The name of an enum's member, as a checkpoint holds it, with the name of its class."""

    class_name: str
    value: Any = None  # of a member that is also a number or a string

    @classmethod
    def parse(cls, qualified: str, value: Any = None) -> "EnumName":
        """Make one from "Class.MEMBER"."""
        class_name, _, member = qualified.partition(".")
        name = cls(member)
        name.class_name, name.value = class_name, value
        return name

    @classmethod
    def of(cls, member: enum.Enum) -> "EnumName":
        """Make one from a member. The name of combined flags has "|" between theirs."""
        return cls.parse(f"{type(member).__name__}.{member.name or ''}")

    @property
    def qualified(self) -> str:
        return f"{self.class_name}.{self}"

    def __eq__(self, other: object) -> bool:
        """Members of two classes may have one name, and lie in one set."""
        return isinstance(other, EnumName) and self.qualified == other.qualified

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def stands_for(self, member: enum.Enum) -> bool:
        """Whether the name gives that member back. Flags may have bits that no name stands for."""
        with contextlib.suppress(InvalidArgumentError):
            return bool(self.member_of(type(member)) == member)
        return False

    def member_of(self, kind: type[enum.Enum]) -> Any:
        """Return the member of that class which has this name."""
        members, name = kind.__members__, str(self)
        if name in members:
            return members[name]
        if issubclass(kind, enum.Flag) and members.keys() >= (flags := set(name.split("|")) - {""}):
            return functools.reduce(operator.or_, (members[flag] for flag in flags), kind(0))
        raise InvalidArgumentError(f"{kind.__name__} has no member {name!r:.100}")


def child_name(parent: str | None, key: Any, escape: Escape = str) -> str:
    own = escape(key if type(key) is str else name_of_key(key, parent or ""))
    return own if parent is None else f"{parent}/{own}"


def child_names(prefix: str, keys: Collection[Any]) -> list[str]:
    """Return the prefix joined with the name of each key. A container may have 100,000."""
    kinds = {int} if type(keys) is range else set(map(type, keys))
    if kinds == {int} and (
        keys == range(len(keys)) or all(map(operator.eq, keys, itertools.count()))
    ):
        return _scalars.numbered(prefix, len(keys))
    if kinds == {str} or (kinds == {int} and max(map(abs, keys)) < 2**64):
        return [f"{prefix}{key}" for key in keys]
    return [prefix + name_of_key(key, prefix[:-1]) for key in keys]


def name_of_key(key: Any, parent: str = "") -> str:
    """What a container's key adds to a name. It is the same in every process."""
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


def with_distinct_hashes(items: Any) -> Any:
    """Raises ValueError if a set or a dict of them would take too long to make."""
    if len(items) > _MAX_EQUAL_HASHES < max(Counter(map(hash, items)).values(), default=0):
        raise ValueError(f"more than {_MAX_EQUAL_HASHES} keys of a container have the same hash")
    return items


def is_name(value: Any) -> bool:
    return isinstance(value, str | bytes | int | np.integer) and not isinstance(value, bool)


def to_name(name: Any) -> str:
    """For an argument that names a tensor, where anything unusual is a mistake."""
    if not is_name(name):
        raise InvalidArgumentError(f"the key {name!r:.200} cannot be a name; use str, bytes or int")
    return name_of_key(name)


def to_names(names: Any) -> list[str]:
    """The distinct names among one or several."""
    is_one = not isinstance(names, Iterable) or isinstance(names, str | bytes)
    return list(dict.fromkeys(map(to_name, [names] if is_one else names)))


def check_depth(name: str, depth: int) -> None:
    """Refuse a container that lies within too many others. The outermost does not count."""
    if depth - 1 > MAX_NESTING:
        raise TooDeepError(
            f"containers nest more than {MAX_NESTING} deep at {name[:60]!r}; does one hold itself?"
        )
