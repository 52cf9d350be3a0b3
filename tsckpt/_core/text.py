"""Helpers for the text of messages."""

import itertools
import operator
from collections.abc import Iterable

_MAX_LISTED = 10


def printable(text: str) -> str:
    """Escape control characters, and the surrogates that stand for bytes that were not UTF-8."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 tensor" or "2,000 tensors"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listing(names: list[str]) -> str:
    """Quote and join the first few names, and say how many more there are."""
    more = f" and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(map(repr, names[:_MAX_LISTED])) + more


def varied_listing(paths: Iterable[str]) -> str:
    """Do as `listing` does, but quote some paths of every top-level key if there are too many."""
    by_key = itertools.groupby(sorted(paths), lambda path: path.partition("/")[0])
    turns = sorted((turn, path) for _, some in by_key for turn, path in enumerate(some))
    in_turns = [path for _, path in turns]
    return listing(sorted(in_turns[:_MAX_LISTED]) + in_turns[_MAX_LISTED:])


def common_start(first: Iterable[object], second: Iterable[object]) -> int:
    """Return how many characters, or other items, two sequences begin with in common."""
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def is_unicode(text: str) -> bool:
    """Return whether text can be encoded as UTF-8, that is, whether it has no lone surrogates."""
    return text.isascii() or text.encode(errors="replace").decode() == text
