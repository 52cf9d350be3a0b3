"""The patterns that select and rename tensors, in the commands and in `load`."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._values.object_graph import GRAPH_KEY, split_key

Patterns: TypeAlias = Iterable[str] | str
RenameRules: TypeAlias = Mapping[str, str] | Iterable[tuple[str, str]]


class Globs:
    """Glob patterns that match whole names, with a record of which have not matched yet.

    A pattern also matches its own text, so a name with brackets needs no escaping.
    """

    def __init__(self, globs: Patterns) -> None:
        self.unmatched = dict.fromkeys([globs] if isinstance(globs, str) else globs)
        self._patterns = {
            glob: re.compile(f"{re.escape(glob)}\\Z|{fnmatch.translate(glob)}")
            for glob in self.unmatched
        }

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def match(self, *names: str) -> bool:
        """Return whether any glob matches any of the names, and mark those globs as matched."""
        matching = [glob for glob, regex in self._patterns.items() if any(map(regex.match, names))]
        for glob in matching:
            self.unmatched.pop(glob, None)
        return bool(matching)

    def require_all_matched(self, path: str) -> None:
        """Raise if a glob has never matched, which is probably a typo."""
        if self.unmatched:
            raise no_match_error(path, next(iter(self.unmatched)))


def no_match_error(path: str, glob: str) -> InvalidArgumentError:
    reason = f"no tensor matches {glob!r}; a pattern must match a whole name"
    return InvalidArgumentError(reason, path=path)


def checked_rules(rename: RenameRules) -> tuple[tuple[str, str], ...]:
    """Return a `rename` argument as pairs of a pattern and its replacement."""
    given = rename.items() if isinstance(rename, Mapping) else rename
    rules: list[Any] = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(rule, tuple | list) and len(rule) == 2 for rule in rules):
        raise InvalidArgumentError("rename must be a list of (pattern, replacement), or a mapping")
    return tuple((pattern, replacement) for pattern, replacement in rules)


def apply_renames(path: str, names: dict[str, str], rename: RenameRules) -> dict[str, str]:
    """Apply the rules in turn to the values of `names`, which maps old names to new ones.

    Returns a new mapping, in which the object graph keeps its name. Raises if a rule is malformed
    or matches nothing, or if a new name is empty or not unique.
    """
    new_names = {old: new for old, new in names.items() if old != GRAPH_KEY}
    for pattern, replacement in checked_rules(rename):
        try:
            changed = _substitute(new_names, re.compile(pattern), replacement)
        except (re.error, TypeError, IndexError, OverflowError, RecursionError) as error:
            raise InvalidArgumentError(
                f"cannot rename {pattern!r} to {replacement!r}: {error}"
            ) from None
        if changed is None:
            raise InvalidArgumentError(f"no name to rename matches {pattern!r}", path=path)
        new_names = changed
    new_names = {name: new_names.get(name, name) for name in names}
    if "" not in (distinct := set(new_names.values())) and len(distinct) == len(names):
        return new_names
    old_names: dict[str, str] = {}
    for old, new in new_names.items():
        if (other := old_names.setdefault(new, old)) != old:
            raise InvalidArgumentError(
                f"{other!r} and {old!r} would both become {new!r}", path=path
            )
        if old and not new:
            raise InvalidArgumentError(f"{old!r} would be left without a name", path=path)
    return new_names


def _substitute(
    names: dict[str, str], pattern: re.Pattern[str], replacement: str
) -> dict[str, str] | None:
    """Substitute the pattern in each new name. Return None if it matches none of them.

    TensorFlow 2's "/.ATTRIBUTES/..." suffix is left alone, unless the pattern matches only there.
    """
    split = {old: split_key(name) for old, name in names.items()}
    if any(pattern.search(path) for path, _ in split.values()):
        return {old: pattern.sub(replacement, path) + tail for old, (path, tail) in split.items()}
    if any(map(pattern.search, names.values())):
        return {old: pattern.sub(replacement, name) for old, name in names.items()}
    return None
