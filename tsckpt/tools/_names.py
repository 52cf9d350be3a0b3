"""Which tensors a conversion takes, and what it calls them."""

import fnmatch
import re
from collections import Counter
from collections.abc import Iterable

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._formats.tensorflow.object_graph import GRAPH_KEY, split_key
from tsckpt.tools._aliases import Aliases


def choose(aliases: Aliases, include: list[str], exclude: list[str]) -> list[str]:
    """The object graph comes along unless it is excluded."""
    source = aliases.checkpoint
    included = _matching(aliases, include) | {GRAPH_KEY} if include else source
    excluded = _matching(aliases, exclude)
    return [name for name in source if name in included and name not in excluded]


def _matching(aliases: Aliases, globs: list[str]) -> set[str]:
    found: set[str] = set()
    for glob in globs:
        matches = re.compile(f"{re.escape(glob)}\\Z|{fnmatch.translate(glob)}").match
        names = [
            name
            for name in aliases.checkpoint
            if matches(name)
            or matches(aliases.short_name(name))
            or matches(aliases.variables.get(name, name))
        ]
        if not names:
            raise InvalidArgumentError(
                f"no tensor matches {glob!r}; a pattern must match a whole name",
                path=aliases.checkpoint.path,
            )
        found.update(names)
    return found


def plain(aliases: Aliases, names: list[str]) -> dict[str, str]:
    """What each variable was called if that is unique, or else its key without the ending."""
    short_names = {name: aliases.short_name(name) for name in names if name != GRAPH_KEY}
    wanted = {name: aliases.variables.get(name, short) for name, short in short_names.items()}
    counts = Counter(wanted.values())
    return {name: new if counts[new] == 1 else short_names[name] for name, new in wanted.items()}


def renamed(path: str, names: dict[str, str], rules: Iterable[tuple[str, str]]) -> dict[str, str]:
    """`names` has the name so far for each old one, and so has the result."""
    new_names = {old: new for old, new in names.items() if old != GRAPH_KEY}
    for pattern, replacement in rules:
        try:
            changed = _substituted(new_names, re.compile(pattern), replacement)
        except (re.error, IndexError, OverflowError, RecursionError) as error:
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


def _substituted(
    names: dict[str, str], pattern: re.Pattern[str], replacement: str
) -> dict[str, str] | None:
    """Spares TensorFlow 2's "/.ATTRIBUTES/...", unless the pattern can match nothing else."""
    halves = {old: split_key(name) for old, name in names.items()}
    if any(pattern.search(path) for path, _ in halves.values()):
        return {old: pattern.sub(replacement, path) + tail for old, (path, tail) in halves.items()}
    if any(map(pattern.search, names.values())):
        return {old: pattern.sub(replacement, name) for old, name in names.items()}
    return None
