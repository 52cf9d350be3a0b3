"""Atomic replacement of files: they are written under hidden names, and a commit publishes them.

operations.py    the steps of a commit, as data
base.py          `Staging` holds one writer's new files; `Transaction` applies operations
renaming.py      staging on a file system that can rename
copying.py       staging on an object store, which cannot
reserved.py      staging on a rank of a group, in files that rank 0 will commit
locks.py         leases, by which writers tell that another is alive, and the commit lock
"""

import contextlib

from tsckpt._storage.base import FileSystem
from tsckpt._storage.staging.base import Staging
from tsckpt._storage.staging.copying import CopyingStaging
from tsckpt._storage.staging.operations import Operation, Put, Sync
from tsckpt._storage.staging.renaming import RenamingStaging


def new_staging(fs: FileSystem, prefix: str, durable: bool = True) -> Staging:
    """Return the safest kind of staging that the file system supports."""
    return (RenamingStaging if fs.abilities.rename else CopyingStaging)(fs, prefix, durable)


def replace_file(fs: FileSystem, path: str, content: bytes) -> None:
    """Write a small file, replacing any file of that name atomically."""
    with contextlib.closing(new_staging(fs, path)) as staging:
        operations: list[Operation] = [Put(staging.create_with(content), path), Sync()]
        staging.transact(lambda transaction: transaction.apply(operations))
