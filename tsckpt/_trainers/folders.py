"""Publishes and removes a Trainer's `checkpoint-N` folders, each in one rename.

    output_dir/checkpoint-N/                        whole, synced, and with its checksums
    output_dir/_tsckpt-<token>/checkpoint-N/        being written
    output_dir/_tsckpt-<token>/replaced/            making way for a new one of the same step
    output_dir/_tsckpt-<token>/removed/             being deleted

The Trainer uploads no name that begins with "_" to the Hub.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from tsckpt._formats import folder_checksums
from tsckpt._formats.folder_checksums import STAGING_PREFIX
from tsckpt._storage.base import FileStat
from tsckpt._storage.connect import connect
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging import replace_file
from tsckpt._trainers.files import PendingFile

_CHECKPOINT = re.compile("checkpoint-([0-9]+)")
_REPLACED, _REMOVED = "replaced", "removed"


def steps_in(run: Path) -> dict[str, int]:
    """Return the step of each checkpoint in a run's folder, by its name."""
    found = (_CHECKPOINT.fullmatch(path.name) for path in run.glob("checkpoint-*") if path.is_dir())
    return {match[0]: int(match[1]) for match in found if match}


def files_in(folder: Path) -> dict[str, FileStat]:
    """Return the stat of each file under a folder, by its relative name."""
    fs, _ = connect(folder)
    stats = {one.relative_to(folder).as_posix(): fs.stat(str(one)) for one in folder.rglob("*")}
    return {name: stat for name, stat in stats.items() if stat and stat.is_file}


def staging_folders_in(run: Path) -> list["StagingFolder"]:
    paths = run.glob(f"{STAGING_PREFIX}*")
    return [StagingFolder(run, path.name.removeprefix(STAGING_PREFIX)) for path in paths]


class StagingFolder:
    """A folder within a run's, in which all ranks write one checkpoint before it is published."""

    def __init__(self, run: Path, token: str) -> None:
        self.run, self.path = run, run / f"{STAGING_PREFIX}{token}"
        self._fs, _ = connect(run)

    def try_create(self) -> bool:
        """Create the folder, and return False if a rank that shares this storage already has."""
        self.run.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self.path.mkdir()
            return True
        return False

    def publish(self, name: str) -> None:
        """Move a staged checkpoint into the run's folder durably, in place of any of that name."""
        if os.path.lexists(target := self.run / name):
            (aside := self.path / _REPLACED).mkdir()
            self._fs.sync_folder(str(self.path))
            self._fs.rename(str(target), str(aside / name))
        self._fs.rename(str(self.path / name), str(target))
        self._fs.sync_folder(str(self.run))
        self._fs.sync_folder(str(self.run.parent))  # the run's folder may be new

    def rotate(self, limit: int, newest: str, best: str | None, damaged: Collection[str]) -> None:
        """Remove checkpoints until `limit` are left, but never the newest or the best.

        The damaged go first, then any from beyond the newest step, and then the oldest.
        """
        steps = steps_in(self.run)
        others = sorted(
            steps.keys() - {newest, best},
            key=lambda name: (name not in damaged, steps[name] < steps[newest], steps[name]),
        )
        for name in others[: max(len(steps) - limit, 0)]:
            (self.path / _REMOVED).mkdir(exist_ok=True)
            self._fs.rename(str(self.run / name), str(self.path / _REMOVED / name))

    def close(self) -> None:
        """Remove the folder. A checkpoint that made way for one that never came is put back."""
        for name in steps_in(self.path / _REPLACED):
            if not os.path.lexists(self.run / name):
                self._fs.rename(str(self.path / _REPLACED / name), str(self.run / name))
        self._fs.sync_folder(str(self.run))  # so that no half-deleted checkpoint can come back
        shutil.rmtree(self.path, ignore_errors=True)

    def sweep(self) -> None:
        """Close the staging folders that killed jobs have left in the run's folder."""
        for other in staging_folders_in(self.run):
            if other.path != self.path:
                other.close()


class StagedCheckpoint:
    """One checkpoint in a staging folder. Create this before its files are written."""

    def __init__(self, staging: StagingFolder, name: str) -> None:
        self.staging, self.name = staging, name
        self.path, self._final = staging.path / name, staging.run / name
        self.deferred: dict[Path, PendingFile] = {}  # the files that `publish` is to write
        self._replaced = files_in(self._final)
        self._fs, _ = connect(self.path)
        self._entries: dict[str, dict[str, object]] = {}
        self._stats: dict[str, FileStat | None] = {}  # as of those entries

    def publish(self) -> None:
        """Complete the files, sync and checksum them, and give the folder its final name."""
        while self.deferred:
            self.deferred.popitem()[1].write()
        for name, stat in files_in(self._final).items():
            if stat != self._replaced.get(name):  # a subclass has added it under the final name
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (self._final / name).replace(self.path / name)
        self._record(self.path, files_in(self.path))
        self.staging.publish(self.name)

    def update_checksums(self) -> None:
        """Record what the program has done to the published files, unless it has removed all."""
        now = files_in(self._final)
        changed = {name for name, stat in self._stats.items() if now.get(name) != stat}
        if changed and now:
            for name in changed:
                del self._entries[name], self._stats[name]
            self._record(self._final, changed & now.keys())

    def _record(self, folder: Path, names: Iterable[str]) -> None:
        """Sync those files and checksum them, and then write the list of all recorded ones."""
        fs = self._fs
        for name in names:
            fs.sync_file(path := str(folder / name))
            self._entries[name] = folder_checksums.entry_for(SourceFile(fs, path))
            self._stats[name] = fs.stat(path)
        for inner in {parent for name in self._entries for parent in Path(name).parents}:
            fs.sync_folder(str(folder / inner))
        replace_file(
            fs, str(folder / folder_checksums.NAME), folder_checksums.encode(self._entries)
        )
