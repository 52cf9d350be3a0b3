"""Picks the one checkpoint that a path means, and lists the candidates when that fails."""

from collections.abc import Sequence

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.text import listing
from tsckpt._formats.base import Format
from tsckpt._formats.reader import Location
from tsckpt._storage.base import FileSystem


def recognised(fs: FileSystem, path: str, formats: Sequence[Format]) -> Location | None:
    """A refusal counts only if nothing is found, as a store may refuse to say what is not there."""
    refusals = []
    for ask in *(one.recognise for one in formats), *(one.recognise_by_listing for one in formats):
        try:
            if location := ask(fs, path):
                return location
        except PermissionError as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]
    return None


def only(path: str, found: list[Location]) -> Location | None:
    """Raises if several have the lowest precedence."""
    lowest = min((location.precedence for location in found), default=0)
    found = [location for location in found if location.precedence == lowest]
    if len(found) > 1:
        # One that is known by this very pattern needs a name that tells it from the others.
        found = [at._replace(prefix=at.files[0]) if at.prefix == path else at for at in found]
        raise InvalidArgumentError(
            f"{len(found)} checkpoints could be meant; choose one of {names_of(found)}", path=path
        )
    return found[0] if found else None


def names_of(found: list[Location]) -> str:
    prefixes = [location.prefix for location in found]
    is_unique = len(set(prefixes)) == len(prefixes)
    return listing(prefixes if is_unique else [location.files[0] for location in found])
