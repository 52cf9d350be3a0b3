"""Replaces and removes those of Lightning's checkpoints that are folders.

The sharded strategies write folders. So did tsckpt 0.1.0 for every `.ckpt`, with a checkpoint named
`state` inside. A file cannot be renamed over a folder, so that is first moved aside, to a name
by which Lightning's own searches for "last" and "hpc" still find it.
"""

import contextlib
import errno
import os
import re

from tsckpt._storage.base import FileSystem
from tsckpt._storage.paths import folder_of, join
from tsckpt._storage.staging.base import Transaction
from tsckpt._storage.staging.operations import Operation

# It lacks the old name, since Lightning counts any with "hpc_ckpt_" in it as a checkpoint.
_REMOVED = ".tsckpt-removed-"
_OWN_FILE = re.compile(r"state\.(index|data-[0-9]+-of-[0-9]+)|\..*")


def live_path(fs: FileSystem, path: str) -> str:
    """Return where the checkpoint of that name is: aside, if a save over it was cut short."""
    return _aside(path) if not fs.stat(path) and fs.is_folder(_aside(path)) else path


def apply_over_folder(
    fs: FileSystem, path: str, transaction: Transaction, operations: list[Operation]
) -> None:
    """Apply the operations that publish a file, where a folder may have its name."""
    if not fs.is_folder(path):
        transaction.apply(operations)
    elif not _is_own(fs, path):
        raise IsADirectoryError(
            errno.EISDIR, "A folder with files that tsckpt did not write is in the way", path
        )
    elif _can_move_folders(fs):
        sweep(fs, path)
        _rename(fs, path, _aside(path))
        try:
            transaction.apply(operations)
        except OSError:
            if not fs.stat(path):
                _rename(fs, _aside(path), path)
            raise
    else:  # on an object store, a file and a folder can have one name
        transaction.apply(operations)
        _remove_contents(fs, path)


def sweep(fs: FileSystem, path: str) -> None:
    """Remove the folder that a save to this path has moved aside, and any half-removed ones."""
    if _can_move_folders(fs):
        if fs.is_folder(aside := _aside(path)) and _is_own(fs, aside):
            remove(fs, aside)
        for name in fs.names_in(folder_of(path), (_REMOVED,)):
            _remove_tree(fs, join(folder_of(path), name))


def remove(fs: FileSystem, path: str) -> None:
    """Remove a file, a link or a folder. Lightning never finds a half-removed one."""
    if fs.abilities.rename and _is_folder_and_no_link(fs, path):
        fs.rename(path, hidden := join(folder_of(path), _REMOVED + os.urandom(8).hex()))
        path = hidden
    _remove_tree(fs, path)


def _remove_tree(fs: FileSystem, path: str) -> None:
    if _is_folder_and_no_link(fs, path):
        _remove_contents(fs, path)
        with contextlib.suppress(FileNotFoundError):
            fs.remove_folder(path)
    else:
        fs.remove(path)


def _remove_contents(fs: FileSystem, folder: str) -> None:
    for name in fs.names_in(folder):
        _remove_tree(fs, join(folder, name))


def _is_own(fs: FileSystem, folder: str) -> bool:
    """Return whether a folder holds nothing but hidden files, and a checkpoint of tsckpt 0.1.0."""
    return all(
        _OWN_FILE.fullmatch(name) and not fs.is_folder(join(folder, name))
        for name in fs.names_in(folder)
    )


def _is_folder_and_no_link(fs: FileSystem, path: str) -> bool:
    return fs.is_folder(path) and not os.path.islink(path)


def _can_move_folders(fs: FileSystem) -> bool:
    return fs.abilities.rename or fs.abilities.publish_by_rename


def _rename(fs: FileSystem, source: str, target: str) -> None:
    if fs.abilities.rename:
        fs.rename(source, target)
    elif not fs.try_rename(source, target):
        raise PermissionError(errno.EACCES, "The server refuses to rename this folder", source)


def _aside(path: str) -> str:
    stem, suffix = os.path.splitext(path)
    return f"{stem}.replaced{suffix}"
