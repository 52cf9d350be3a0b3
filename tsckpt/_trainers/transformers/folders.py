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
from tsckpt._formats.scan import TRAINER_STAGING
from tsckpt._storage.base import FileStat
from tsckpt._storage.connect import connect
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging import replace_file
from tsckpt._trainers.transformers.verifying import belongs_to_one_save, files_in

_CHECKPOINT = re.compile("checkpoint-([0-9]+)")
_REPLACED, _REMOVED = "replaced", "removed"


def steps_in(run: Path) -> dict[str, int]:
    """Return the step of each checkpoint in a run's folder, by its name."""
    found = (_CHECKPOINT.fullmatch(path.name) for path in run.glob("checkpoint-*") if path.is_dir())
    return {match[0]: int(match[1]) for match in found if match}


def staging_folders_in(run: Path) -> list["StagingFolder"]:
    paths = run.glob(f"{TRAINER_STAGING}*")
    return [StagingFolder(run, path.name.removeprefix(TRAINER_STAGING)) for path in paths]


class StagingFolder:
    """A folder within a run's, in which all ranks write one checkpoint before it is published."""

    def __init__(self, run: Path, token: str) -> None:
        self.run, self.path = run, run / f"{TRAINER_STAGING}{token}"
        self.is_owner = False  # this rank has created it
        self.is_shared = True  # all ranks see this very folder
        self._fs, _ = connect(run)

    def try_create(self) -> bool:
        """Create the folder unless it exists, and return whether this rank has ever done so."""
        self.run.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self.path.mkdir()
            self.is_owner = True
        return self.is_owner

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
        """Remove the folder, if this rank owns it."""
        if self.is_owner:
            self._remove()

    def sweep(self) -> list[str]:
        """Remove the staging folders of killed jobs. Return the checkpoints that were put back."""
        others = (other for other in staging_folders_in(self.run) if other.path != self.path)
        return [name for other in others for name in other._remove()]

    def _remove(self) -> list[str]:
        """Remove the folder, but first put back and return any checkpoint that nothing replaced."""
        aside = self.path / _REPLACED
        names = [name for name in steps_in(aside) if not os.path.lexists(self.run / name)]
        for name in names:
            self._fs.rename(str(aside / name), str(self.run / name))
        self._fs.sync_folder(str(self.run))  # so that no half-deleted checkpoint can come back
        shutil.rmtree(self.path, ignore_errors=True)
        return names


class StagedCheckpoint:
    """One checkpoint in a staging folder. Create this before its files are written."""

    def __init__(self, staging: StagingFolder, name: str) -> None:
        self.staging, self.name = staging, name
        self.path, self.final_path = staging.path / name, staging.run / name
        self._earlier = files_in(self.final_path) if staging.is_owner else {}
        self._fs, _ = connect(self.path)
        self._entries: dict[str, dict[str, object]] = {}
        self._published: dict[str, FileStat] = {}

    def publish(self) -> None:
        """Sync and checksum the files, and give the folder its final name.

        A folder of that name may exist. Its files are kept, except for those of its own save.
        """
        found = files_in(self.final_path)
        self._keep([name for name, stat in found.items() if stat != self._earlier.get(name)])
        self._record(self.path, written := files_in(self.path))
        # These are the user's, who may go on changing them. So they get no checksums.
        self._keep([name for name in found.keys() - written if not belongs_to_one_save(name)])
        self._published = files_in(self.path)
        self.staging.publish(self.name)

    def update_checksums(self) -> None:
        """Record the files that have been added, changed or removed, unless all are gone."""
        now, then = files_in(self.final_path), self._published
        changed = {name for name in now.keys() | then.keys() if now.get(name) != then.get(name)}
        if now and (changed := changed - {folder_checksums.NAME}):
            self._entries = {name: self._entries[name] for name in self._entries.keys() - changed}
            self._record(self.final_path, changed & now.keys())

    def _keep(self, names: Iterable[str]) -> None:
        """Link or copy files from the folder that has the final name into the staged one."""
        for name in names:
            source, target = self.final_path / name, self.path / name
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            if not self._fs.link(str(source), str(target)):
                self._fs.sync_file(str(shutil.copy2(source, target)))
            self._fs.sync_folder(str(target.parent))

    def _record(self, folder: Path, names: Iterable[str]) -> None:
        """Sync those files and checksum them, and then write the list of all recorded ones."""
        fs = self._fs
        for name in names:
            fs.sync_file(path := str(folder / name))
            self._entries[name] = folder_checksums.entry_for(SourceFile(fs, path))
        for inner in {parent for name in self._entries for parent in Path(name).parents}:
            fs.sync_folder(str(folder / inner))
        replace_file(
            fs, str(folder / folder_checksums.NAME), folder_checksums.encode(self._entries)
        )
