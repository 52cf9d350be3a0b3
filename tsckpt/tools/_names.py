"""The new names that a command gives to tensors."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._values.object_graph import GRAPH_KEY, split_key
from tsckpt.tools._aliases import Aliases

Rules: TypeAlias = Mapping[str, str] | Iterable[tuple[str, str]]


def plain(aliases: Aliases, names: list[str]) -> dict[str, str]:
    """What each variable was called if that is unique, or else its key without the ending."""
    short_names = {name: aliases.short_name(name) for name in names if name != GRAPH_KEY}
    wanted = {name: aliases.variables.get(name, short) for name, short in short_names.items()}
    counts = Counter(wanted.values())
    return {name: new if counts[new] == 1 else short_names[name] for name, new in wanted.items()}


def renamed(path: str, names: dict[str, str], rename: Rules) -> dict[str, str]:
    """`names` has the name so far for each old one, and so has the result."""
    rules = list(rename.items() if isinstance(rename, Mapping) else rename)
    if not all(isinstance(rule, tuple | list) and len(rule) == 2 for rule in rules):
        raise InvalidArgumentError("rename must be a list of (pattern, replacement), or a mapping")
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
