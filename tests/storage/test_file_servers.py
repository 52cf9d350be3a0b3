"""On FTP and SFTP an upload empties its file and then fills it, so it must not have a real name."""

import errno
import ftplib
import itertools
import os
import shutil
import stat
import types
from unittest.mock import Mock

import numpy as np
import pytest

import tsckpt
from tests.support import assert_same

fsspec = pytest.importorskip("fsspec")
local = pytest.importorskip("fsspec.implementations.local")

pytestmark = pytest.mark.posix


class FileServer(local.LocalFileSystem):
    """Local files that pass for an SFTP server's. It calls `opened` once it has emptied one."""

    protocol = "fileserver", "sftp"
    ftp = types.SimpleNamespace(stat=os.stat, chmod=os.chmod, get_channel=Mock())  # as paramiko's
    opened = staticmethod(lambda path: None)

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("fileserver://").rstrip("/")

    def _open(self, path, mode="rb", **options):
        file = super()._open(path, mode, **options)
        if "w" in mode:
            self.opened(path)
        return file


fsspec.register_implementation("fileserver", FileServer, clobber=True)


def state(version):
    return {"w": np.full(100, version), "v": np.array(version)}


@pytest.fixture(params=["held", "uploaded"])
def any_size(request):
    if request.param == "uploaded":
        request.getfixturevalue("all_files_are_large")


@pytest.mark.parametrize("name", ["model", "model.safetensors"])
def test_a_crash_in_any_upload_leaves_a_whole_checkpoint(tmp_path, monkeypatch, any_size, name):
    url, crashes = f"fileserver://{tmp_path}/run/{name}", []

    def keep_the_folder(_):
        crashes.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(crashes))))

    tsckpt.save(url, state(1))
    files = set(os.listdir(tmp_path / "run"))
    monkeypatch.setattr(FileServer, "opened", staticmethod(keep_the_folder))
    tsckpt.save(url, state(2))
    assert crashes and set(os.listdir(tmp_path / "run")) == files
    for folder in crashes:
        assert_same(loaded := tsckpt.load(folder / name), state(int(loaded["v"])))
    assert_same(tsckpt.load(url), state(2))


def test_a_full_disk_in_any_upload_leaves_a_step(tmp_path, monkeypatch):
    def fill_up(_):
        if next(uploads) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    for failing in itertools.count():
        manager = tsckpt.CheckpointManager(f"fileserver://{tmp_path}/{failing}", 1)
        manager.save(1, state(1))
        uploads = itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(FileServer, "opened", staticmethod(fill_up))
            try:
                manager.save(1, state(2))
                break
            except OSError:
                pass
        loaded = tsckpt.load(tmp_path / str(failing))
        assert_same(loaded, state(int(loaded["v"])))
    assert failing > 3


@pytest.fixture(params=["sftp", "ftp"])
def protocol(request, monkeypatch):
    def sendcmd(command):
        mode, path = command.removeprefix("SITE CHMOD ").split(" ", 1)
        os.chmod(path, int(mode, 8))

    def list_file(path, take_line):
        if not os.path.exists(path):
            raise ftplib.error_perm("550 No such file")
        take_line(f"{stat.filemode(os.stat(path).st_mode)} 1 ann ann 5 Jan 01 00:00 name")

    if request.param == "ftp":
        monkeypatch.setattr(FileServer, "protocol", ("fileserver", "ftp"))
        monkeypatch.setattr(
            FileServer, "ftp", types.SimpleNamespace(sendcmd=sendcmd, dir=list_file)
        )
    return request.param


def test_a_private_file_is_replaced_by_a_private_one(tmp_path, protocol):
    tsckpt.save(file := tmp_path / "model.safetensors", state(1))
    file.chmod(0o600)
    old = file.stat()
    tsckpt.save(f"fileserver://{file}", state(2))
    assert file.stat().st_ino != old.st_ino and file.stat().st_mode == old.st_mode


def test_a_server_that_refuses_to_rename_can_still_be_saved_to(tmp_path, monkeypatch, protocol):
    def refuse(*_):
        raise ftplib.error_perm("550 File exists") if protocol == "ftp" else OSError("Unsupported")

    monkeypatch.setattr(FileServer, "mv", refuse)
    for version in 1, 2:
        tsckpt.save(f"fileserver://{tmp_path}/model", state(version))
    assert_same(tsckpt.load(tmp_path / "model"), state(2))
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.framework
def test_lightnings_file_replaces_a_folder_of_its_name(tmp_path):
    pytest.importorskip("lightning")
    plugin, url = tsckpt.lightning.CheckpointIO(), f"fileserver://{tmp_path}/last.ckpt"
    tsckpt.save(f"{url}/state", {"epoch": 1})
    plugin.save_checkpoint({"epoch": 2}, url)
    assert (plugin.load_checkpoint(url), os.listdir(tmp_path)) == ({"epoch": 2}, ["last.ckpt"])
    assert (tmp_path / "last.ckpt").is_file()
