"""Watches the storage interface, to inject faults and to list what a crash could leave."""

import itertools
import os
from collections import defaultdict

import pytest

from tests.support import through_python
from tsckpt._storage.local.filesystem import LocalFile, LocalFileSystem

OPERATIONS = {
    LocalFile: ["read_some", "write_some", "sync", "try_lock"],
    LocalFileSystem: [
        *["create", "touch", "open_lock", "link", "rename", "remove"],
        *["make_folder", "remove_folder", "sync_folder", "names_in", "open"],
    ],
}


def write_state(folder, state):
    folder.mkdir()
    for name, content in state:
        (folder / name).write_bytes(content)


class Watcher:
    """A state is a frozenset of (name, content).

    After a power loss, each name may have any file that it has had since the last folder sync,
    whatever the other names have. A file has its content as of its last sync, or none.
    """

    def __init__(self, folder, interfere=lambda number, name, operation: operation()):
        self.folder, self.interfere = folder, interfere
        self.calls, self.killed_states, self.power_loss_states = [], set(), set()
        self._files, self._synced = {}, {}  # by inode; holding them open stops inodes being reused
        self._had = defaultdict(set)
        self._patch, self._is_inside = pytest.MonkeyPatch(), False

    def __enter__(self):
        for name, inode in self._scan().items():
            self._synced[inode], self._had[name] = self._content(inode), {inode}
        for owner, names in OPERATIONS.items():
            for name in names:
                self._patch.setattr(owner, name, self._watched(name, getattr(owner, name)))
        through_python(self._patch)
        self._note_states()
        return self

    def __exit__(self, *_):
        self._patch.undo()
        self.final_power_loss_states = self._note_states()
        for descriptor in self._files.values():
            os.close(descriptor)

    def _watched(self, name, method):
        def call(target, *arguments, **options):
            def operation():
                self._is_inside = True
                try:
                    # The model does the syncing, which is far quicker.
                    result = (
                        self._sync(target)
                        if "sync" in name
                        else method(target, *arguments, **options)
                    )
                finally:
                    self._is_inside = False
                self._note_states()
                return result

            if self._is_inside:
                return method(target, *arguments, **options)
            self.calls.append(name)
            return self.interfere(len(self.calls) - 1, name, operation)

        return call

    def _sync(self, target):
        names = self._scan()
        if isinstance(target, LocalFile):
            self._synced[target.stat().inode] = self._content(target.stat().inode)
        else:
            self._had = defaultdict(set, {name: {inode} for name, inode in names.items()})

    def _scan(self):
        names = {entry.name: entry.inode() for entry in os.scandir(self.folder) if entry.is_file()}
        for name, inode in names.items():
            if inode not in self._files:
                self._files[inode] = os.open(self.folder / name, os.O_RDONLY)
        return names

    def _content(self, inode):
        return os.pread(self._files[inode], 1 << 20, 0)

    def _note_states(self):
        names = self._scan()
        self.killed_states.add(frozenset((name, self._content(i)) for name, i in names.items()))
        for name in {*names, *self._had}:
            self._had.setdefault(name, {None}).add(names.get(name))
        choices = [
            {None if inode is None else (name, self._synced.get(inode, b"")) for inode in inodes}
            for name, inodes in self._had.items()
            if not name.startswith(".tsckpt")  # no reader looks at staged files
        ]
        states = {frozenset(filter(None, files)) for files in itertools.product(*choices)}
        self.power_loss_states |= states
        return states
