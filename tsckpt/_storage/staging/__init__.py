"""New files wait under hidden names, and then take their real names one step at a time."""

import contextlib

from tsckpt._storage.base import FileSystem
from tsckpt._storage.staging.base import Staging, Transaction
from tsckpt._storage.staging.copying import CopyingStaging
from tsckpt._storage.staging.renaming import RenamingStaging


def new_staging(fs: FileSystem, prefix: str, durable: bool = True) -> Staging:
    """The safest kind that the file system has the abilities for."""
    return (RenamingStaging if fs.abilities.rename else CopyingStaging)(fs, prefix, durable)


def replace_file(fs: FileSystem, path: str, content: bytes) -> None:
    """Writes a small file, which replaces any of that name in one step."""

    def publish(transaction: Transaction) -> None:
        transaction.put(staged, path)
        transaction.sync()

    with contextlib.closing(new_staging(fs, path)) as staging:
        staged = staging.create_with(content)
        staging.commit(publish)
