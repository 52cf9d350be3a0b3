"""What the two kinds of staging share. A writer's hidden files are named `.tsckpt-<token>.<n>`."""

import abc
import contextlib
import os
import re
from typing import Protocol

from tsckpt._storage.base import FileSystem
from tsckpt._storage.paths import join
from tsckpt._storage.staging.file import StagedFile

STAGED_NAME = re.compile(r"(\.tsckpt-[0-9a-f]{16})\.(?:lock|[0-9]+)")


class Transaction(Protocol):
    """Changes to a folder's real names, each of which is one atomic step."""

    fs: FileSystem

    def put(self, staged: str, path: str) -> None:
        """Gives a staged file its real name, replacing any file of that name."""

    def remove(self, path: str) -> None:
        """Removes a file, if it is there."""

    def sync(self) -> None:
        """No later step can reach the disk before an earlier one."""


class Staging(abc.ABC):
    """One writer's hidden files in one folder. Nothing is touched until the first is needed."""

    def __init__(self, fs: FileSystem, folder: str, durable: bool) -> None:
        self.fs, self.folder, self._durable = fs, folder, durable
        self._stem = join(folder, f".tsckpt-{os.urandom(8).hex()}")
        self._process = os.getpid()
        self._paths: list[str] = []
        self._files: list[StagedFile] = []

    @abc.abstractmethod
    def create_spool(self) -> StagedFile:
        """A file to be read back and thrown away."""

    @abc.abstractmethod
    def duplicate(self, original: str) -> str:
        """A path that `put` can take, and that leaves the original where it is."""

    @abc.abstractmethod
    def adopt(self, original: str) -> str:
        """As `duplicate`, for another writer's file, which the commit might also overwrite."""

    @abc.abstractmethod
    def transaction(self) -> contextlib.AbstractContextManager[Transaction]:
        """If a step fails, the folder is left in one of the states that the steps led through."""

    @abc.abstractmethod
    def sweep(self) -> None:
        """Removes the hidden files of writers that have died."""

    def create(self, durable: bool = True) -> StagedFile:
        self._files.append(StagedFile(self.fs, self.new_path(), durable and self._durable))
        return self._files[-1]

    def create_with(self, content: bytes) -> str:
        """Gives the path of a finished file."""
        file = self.create(durable=bool(content))  # an empty one has no data to sync
        file.write_at(0, memoryview(content))
        file.finish()
        return file.path

    def new_path(self) -> str:
        if not self._paths:
            self._begin()
        self._paths.append(f"{self._stem}.{len(self._paths)}")
        return self._paths[-1]

    def publish(self, staged: str, path: str) -> None:
        """Gives one finished file its real name."""
        with self.transaction() as transaction:
            transaction.put(staged, path)
            transaction.sync()

    def close(self) -> None:
        """Removes whatever did not take a real name. A later writer sweeps what this cannot."""
        if os.getpid() != self._process:  # a forked child must leave its parent's files alone
            return
        try:
            self._clear_up()
        except KeyboardInterrupt:
            self.close()
            raise

    def _begin(self) -> None:
        self.sweep()

    def _clear_up(self) -> None:
        for file in self._files:
            with contextlib.suppress(OSError):
                file.abandon()
        for path in self._paths:
            with contextlib.suppress(OSError):
                self.fs.remove(path)
        self._files, self._paths = [], []
