"""Where a checkpoint is to be written, and in which format."""

import contextlib

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._formats import registry
from tsckpt._formats.base import Format
from tsckpt._formats.tensorflow import files
from tsckpt._storage.base import FileSystem
from tsckpt._storage.paths import join, name_of


class _Unspecified(str):
    """The default of `format`, which leaves the choice to the path's ending.

    It is not None because the released signatures say "v2", and programs may read that from them.
    """


UNSPECIFIED: str = _Unspecified(registry.DEFAULT.name)


def choose_format(fs: FileSystem, path: str, name: str | None) -> Format:
    """The format to write there, once the path has been found to suit it."""
    _require_usable(fs, path)
    by_ending = registry.chosen_by_ending(path)
    if name is None or name is UNSPECIFIED:
        return by_ending or registry.DEFAULT
    format = registry.writable(name)
    if by_ending is not (format if format.ending else None):
        way_out = f"end the name with {format.ending}" if format.ending else "choose another prefix"
        raise InvalidArgumentError(f"this ending does not suit {name}; {way_out}", path=path)
    return format


def _require_usable(fs: FileSystem, path: str) -> None:
    """A checkpoint with a folder's name would hide those in the folder from `open`."""
    is_folder = name_of(path) in ("", ".", "..")
    with contextlib.suppress(PermissionError):  # one may save to a store that one may not list
        is_folder = is_folder or (fs.is_folder(path) and not files.find(fs, path))
    if is_folder:
        raise InvalidArgumentError(
            f"this names a folder; add a prefix for the files, as in {join(path, 'model')!r}",
            path=path,
        )
    if suffix := files.V2_SUFFIX.search(path):
        raise InvalidArgumentError(
            f"this names one file of a checkpoint; save to its prefix, {path[: suffix.start()]!r}",
            path=path,
        )
