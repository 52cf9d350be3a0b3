"""The other names that TensorFlow 2's tensors go by.

Which tensors a command takes.

The new names that a command gives to tensors.
"""

import contextlib
import fnmatch
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import TypeAlias

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._api.stored import StoredTensor
from tsckpt._core.errors import CheckpointError, DataLossError, InvalidArgumentError
from tsckpt._core.names import decode_name
from tsckpt._values.object_graph import GRAPH_KEY, VALUE_SUFFIX, Graph, split_key

Patterns: TypeAlias = Iterable[str] | str
RenameRules: TypeAlias = Mapping[str, str] | Iterable[tuple[str, str]]


def read_graph(checkpoint: Checkpoint) -> Graph:
    tensor = checkpoint[GRAPH_KEY]
    try:
        if (tensor.dtype_name, tensor.shape) != ("string", ()):
            raise ValueError("it is not one string")
        return Graph(tensor[()])
    except CheckpointError:
        raise
    except ValueError as error:
        raise DataLossError(
            f"its object graph is malformed: {error}", path=checkpoint.path
        ) from None


def read_graph_if_present(checkpoint: Checkpoint) -> Graph | None:
    return read_graph(checkpoint) if GRAPH_KEY in checkpoint else None


class Aliases:
    """A tensor has a key, a short name without the key's ending, and perhaps a variable's name."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    def short_name(self, key: str) -> str:
        short = key.removesuffix(VALUE_SUFFIX)
        return key if not short or short in self.checkpoint else short

    @functools.cached_property
    def variables(self) -> dict[str, str]:
        """By key, the names that the variables had, if those can be read."""
        with contextlib.suppress(CheckpointError):
            if GRAPH_KEY in self.checkpoint:
                return read_graph(self.checkpoint).variables()
        return {}

    def names_of(self, key: str) -> tuple[str, str, str]:
        return key, self.short_name(key), self.variables.get(key, key)

    def find(self, name: str) -> StoredTensor:
        """A tensor, given by any name that `ls` shows for it."""
        for key in name, name + VALUE_SUFFIX:
            if key in self.checkpoint:
                return self.checkpoint[key]
        keys = [key for key, variable in self.variables.items() if variable == name]
        if len(keys) > 1:
            choices = ", ".join(repr(self.short_name(key)) for key in keys[:10])
            raise InvalidArgumentError(
                f"{len(keys)} variables are called {name!r}; choose one of {choices}",
                path=self.checkpoint.path,
            )
        return self.checkpoint[keys[0] if keys else name]


class Globs:
    """Each matches a whole name. They remember which of them have matched any."""

    def __init__(self, globs: Patterns) -> None:
        self._unmatched = dict.fromkeys([globs] if isinstance(globs, str) else globs)
        self._patterns = {
            glob: re.compile(f"{re.escape(glob)}\\Z|{fnmatch.translate(glob)}")
            for glob in self._unmatched
        }

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def match(self, *names: str) -> bool:
        """Whether any matches one of the names that something goes by."""
        matching = [
            glob for glob, pattern in self._patterns.items() if any(map(pattern.match, names))
        ]
        for glob in matching:
            self._unmatched.pop(glob, None)
        return bool(matching)

    def require_all_matched(self, path: str) -> None:
        for glob in self._unmatched:
            reason = f"no tensor matches {glob!r}; a pattern must match a whole name"
            raise InvalidArgumentError(reason, path=path)


class NameFilter:
    """What `include` and `exclude` say."""

    def __init__(self, include: Patterns, exclude: Patterns) -> None:
        self._include, self.exclude = Globs(include), Globs(exclude)

    def __bool__(self) -> bool:
        return bool(self._include or self.exclude)

    def accepts(self, *names: str) -> bool:
        is_included = not self._include or self._include.match(*names)
        return not self.exclude.match(*names) and is_included

    def select(self, aliases: Aliases) -> list[str]:
        names = aliases.checkpoint
        return (
            [name for name in names if self.accepts(*aliases.names_of(name))]
            if self
            else list(names)
        )

    def missing_errors(self, aliases: Aliases) -> list[CheckpointError]:
        """Of the tensors that it would take, or might, if they were not missing."""
        missing = reader_of(aliases.checkpoint).missing
        return [error for error in missing if error.tensor is None or self.accepts(error.tensor)]

    def require_all_matched(self, path: str) -> None:
        self._include.require_all_matched(path)
        self.exclude.require_all_matched(path)


def to_plain_names(aliases: Aliases, names: list[str]) -> dict[str, str]:
    """What each variable was called if that is unique, or else its key without the ending."""
    short_names = {name: aliases.short_name(name) for name in names if name != GRAPH_KEY}
    wanted = {name: aliases.variables.get(name, short) for name, short in short_names.items()}
    counts = Counter(wanted.values())
    return {name: new if counts[new] == 1 else short_names[name] for name, new in wanted.items()}


def apply_renames(path: str, names: dict[str, str], rename: RenameRules) -> dict[str, str]:
    """`names` has the name so far for each old one, and so has the result."""
    rules = list(rename.items() if isinstance(rename, Mapping) else rename)
    if not all(isinstance(rule, tuple | list) and len(rule) == 2 for rule in rules):
        raise InvalidArgumentError("rename must be a list of (pattern, replacement), or a mapping")
    new_names = {old: new for old, new in names.items() if old != GRAPH_KEY}
    for pattern, replacement in rules:
        try:
            changed = _substitute(new_names, re.compile(pattern), replacement)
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


def _substitute(
    names: dict[str, str], pattern: re.Pattern[str], replacement: str
) -> dict[str, str] | None:
    """Spares TensorFlow 2's "/.ATTRIBUTES/...", unless the pattern can match nothing else."""
    split_keys = {old: split_key(name) for old, name in names.items()}
    if any(pattern.search(path) for path, _ in split_keys.values()):
        return {
            old: pattern.sub(replacement, path) + suffix
            for old, (path, suffix) in split_keys.items()
        }
    if any(map(pattern.search, names.values())):
        return {old: pattern.sub(replacement, name) for old, name in names.items()}
    return None


def tensors_by_attribute(graph: Graph, names: Collection[str]) -> dict[tuple[int, str], list[str]]:
    """By node and key. A table's key T stands for T-keys and T-values, and there are others."""
    by_path = defaultdict(list)
    for name in names:
        by_path[split_key(name)[0]].append(name)
    found = {}
    for number, node in enumerate(graph.nodes):
        for key in (decode_name(attribute.key) for attribute in node.attributes):
            near = [key] if key in names else by_path[split_key(key)[0]]
            found[number, key] = [name for name in near if name.startswith(key)]
    return found
