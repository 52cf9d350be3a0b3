"""Which tensors a command takes."""

import fnmatch
import re
from collections.abc import Iterable
from typing import TypeAlias

from tsckpt._api.checkpoint import reader_of
from tsckpt._core.errors import CheckpointError, InvalidArgumentError
from tsckpt.tools._aliases import Aliases

Patterns: TypeAlias = Iterable[str] | str


class Globs:
    """Each matches a whole name. They remember which of them have matched any."""

    def __init__(self, globs: Patterns) -> None:
        self._unused = dict.fromkeys([globs] if isinstance(globs, str) else globs)
        self._patterns = {
            glob: re.compile(f"{re.escape(glob)}\\Z|{fnmatch.translate(glob)}")
            for glob in self._unused
        }

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def match(self, *names: str) -> bool:
        """Whether any matches one of the names that something goes by."""
        matching = [glob for glob, one in self._patterns.items() if any(map(one.match, names))]
        for glob in matching:
            self._unused.pop(glob, None)
        return bool(matching)

    def require_used(self, path: str) -> None:
        for glob in self._unused:
            reason = f"no tensor matches {glob!r}; a pattern must match a whole name"
            raise InvalidArgumentError(reason, path=path)


class Choice:
    """What `include` and `exclude` say."""

    def __init__(self, include: Patterns, exclude: Patterns) -> None:
        self._include, self.exclude = Globs(include), Globs(exclude)

    def __bool__(self) -> bool:
        return bool(self._include or self.exclude)

    def takes(self, *names: str) -> bool:
        is_included = not self._include or self._include.match(*names)
        return not self.exclude.match(*names) and is_included

    def tensors(self, aliases: Aliases) -> list[str]:
        names = aliases.checkpoint
        return [name for name in names if self.takes(*aliases.of(name))] if self else list(names)

    def missing(self, aliases: Aliases) -> list[CheckpointError]:
        """Of the tensors that it would take, or might, if they were not missing."""
        missing = reader_of(aliases.checkpoint).missing
        return [loss for loss in missing if loss.tensor is None or self.takes(loss.tensor)]

    def require_used(self, path: str) -> None:
        self._include.require_used(path)
        self.exclude.require_used(path)
