"""New files wait under hidden names, and then take their real names one step at a time."""

import contextlib
import os

from tsckpt._storage.base import FileSystem
from tsckpt._storage.staging.base import Staging
from tsckpt._storage.staging.copying import CopyingStaging
from tsckpt._storage.staging.renaming import RenamingStaging


def new_staging(fs: FileSystem, folder: str, durable: bool = True) -> Staging:
    """The safest kind that the file system has the abilities for."""
    can_undo = fs.abilities.rename and fs.abilities.lock
    return (RenamingStaging if can_undo else CopyingStaging)(fs, folder, durable)


def replace_file(fs: FileSystem, path: str, content: bytes, durable: bool = True) -> None:
    """Writes a small file, which replaces any of that name in one step."""
    with contextlib.closing(new_staging(fs, os.path.dirname(path), durable)) as staging:
        staging.publish(staging.create_with(content), path)
