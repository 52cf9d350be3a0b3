"""Chooses the one checkpoint that a path means, and lists the candidates if it is ambiguous."""

import contextlib
from collections.abc import Sequence

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.text import listing
from tsckpt._formats.base import Format
from tsckpt._formats.reader import Location
from tsckpt._storage.base import ReadableFileSystem


def find_at(fs: ReadableFileSystem, path: str, formats: Sequence[Format]) -> Location | None:
    """Return the checkpoint that the first of the formats recognises at a path, or None.

    A `PermissionError` is raised only if no format finds anything, because some stores answer
    "forbidden" for paths that do not exist.
    """
    denials = []
    for ask in *(one.recognise for one in formats), *(one.recognise_by_listing for one in formats):
        try:
            if location := ask(fs, path):
                return location
        except PermissionError as error:
            denials.append(error)
    if denials:
        raise denials[0]
    return None


def find_sharded(
    fs: ReadableFileSystem, paths: list[str], formats: Sequence[Format]
) -> list[Location]:
    """Return the checkpoints that several of these paths make up together, in any format."""
    found = []
    for format in formats:
        with contextlib.suppress(PermissionError):
            found += format.find_sharded(fs, paths)
    return found


def find_latest(
    fs: ReadableFileSystem, folder: str, names: list[str], formats: Sequence[Format]
) -> list[Location]:
    """Return the latest step of each run of another tool's that the folder is, in any format."""
    return [step for format in formats for step in format.find_latest(fs, folder, names)]


def choose_one(path: str, found: list[Location]) -> Location | None:
    """Return the location with the lowest precedence, or None if there is none. Raise on a tie."""
    lowest = min((location.precedence for location in found), default=0)
    found = [location for location in found if location.precedence == lowest]
    if len(found) > 1:
        # A candidate whose prefix is the pattern itself is listed by its first file instead.
        found = [one._replace(prefix=one.files[0]) if one.prefix == path else one for one in found]
        raise InvalidArgumentError(
            f"{len(found)} checkpoints could be meant; choose one of {list_candidates(found)}",
            path=path,
        )
    return found[0] if found else None


def list_candidates(found: list[Location]) -> str:
    """List the checkpoints for an error message: by prefix, or by file if prefixes repeat."""
    prefixes = [location.prefix for location in found]
    is_unique = len(set(prefixes)) == len(prefixes)
    return listing(prefixes if is_unique else [location.files[0] for location in found])
