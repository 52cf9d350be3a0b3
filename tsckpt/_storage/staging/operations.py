"""The operations that a commit consists of. Each changes at most one name, atomically.

A format plans a list of them, and a `Transaction` applies it while holding the commit lock.
"""

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Put:
    """Move a staged file to `path`, replacing any file there."""

    staged: str
    path: str


@dataclass(frozen=True)
class Link:
    """Make a staged file appear at `path` and keep it staged: by a hard link, or else a copy."""

    staged: str
    path: str


@dataclass(frozen=True)
class Write:
    """Stage a small file with this content, and move it to `path`."""

    content: bytes
    path: str


@dataclass(frozen=True)
class Remove:
    """Remove the file at `path`, if there is one."""

    path: str


@dataclass(frozen=True)
class Sync:
    """A barrier: no later operation reaches the disk before the earlier ones have."""


Operation: TypeAlias = Put | Link | Write | Remove | Sync
