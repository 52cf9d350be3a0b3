"""The commands that treat a folder as a run, on a disk and on S3."""

import filecmp
import json
import os
import shutil
import subprocess
import sys
import uuid

import numpy as np
import pytest

import tsckpt
from tests.storage.servers import S3_SERVERS, s3_server
from tests.support import FIXTURES, assert_same, die, flip_byte, in_child, on_rename, save_steps
from tsckpt import CheckpointManager, errors, tools
from tsckpt._storage.connect import connect
from tsckpt.cli import main
from tsckpt.tools._runs import cp


@pytest.fixture(params=["disk", *S3_SERVERS])
def root(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if request.param == "disk":
        yield str(tmp_path)
        return
    fsspec = pytest.importorskip("fsspec")
    with s3_server(request.param) as options:
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        yield f"s3://tests/{uuid.uuid4().hex}"


@pytest.fixture
def manager(root):
    manager = CheckpointManager(f"{root}/run", 4)
    for step in 100, 200, 300, 400:
        manager.save(step, {"w": np.full(4, float(step))}, metrics={"loss": 100 / step})
    return manager


@pytest.fixture
def run(capsys):
    def run(*words, status=0):
        assert main(list(map(str, words))) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in words else (out + err).splitlines()

    return run


def delete(path):
    fs, own = connect(path)
    fs.remove(own)


def test_steps_pin_and_rm(root, manager, run):
    folder = f"{root}/run"
    assert run("pin", folder, 300) == [f"pinned step 300 of {folder}"]
    listed = run("steps", folder, "--json")
    assert [(one["step"], one["pinned"]) for one in listed["steps"]] == [
        (step, step == 300) for step in (100, 200, 300, 400)
    ]
    first = listed["steps"][0]
    assert (first["metrics"], first["path"], listed["latest"]) == (
        {"loss": 1},
        manager.path(100),
        400,
    )
    assert first["nbytes"] == sum(tools.ls(first["path"]).files.values())
    heading, *rows, _, summary = (line.split() for line in run("steps", folder))
    assert heading == ["step", "saved", "size", "loss"] and summary == ["4", "steps", "in", folder]
    assert [row[-1] for row in rows] == ["1", "0.5", "pinned", "latest"]

    assert "step 300 is pinned" in run("rm", folder, "--after", 100, status=2)[0]
    assert "no step 150" in run("rm", folder, "--after", 150, status=2)[0]
    assert "no step 500" in run("rm", folder, 100, 500, status=2)[0]
    assert "give either" in run("rm", folder, status=2)[0]
    assert manager.steps() == [100, 200, 300, 400]
    assert not run("pin", folder, 300, "--undo", "--json")["steps"][2]["pinned"]
    assert run("rm", folder, "--after", 200) == [
        f"removed steps 300, 400 from {folder}; the latest is now 200"
    ]
    assert run("rm", folder, 100, "--json")["removed"] == [100]
    assert (manager.steps(), manager.restore()["w"][0]) == ([200], 200)
    assert tools.verify(folder).ok


def test_ls_says_which_step_it_shows(root, manager, run):
    assert (
        run("ls", f"{root}/run")[-1]
        == "this is step 400, the latest of 4; `tsckpt steps` lists them"
    )
    assert "step" not in run("ls", manager.path(200))[-1].replace(root, "")
    delete(f"{manager.path(400)}.index")
    listed = run("ls", f"{root}/run", "--json")
    assert (listed["step"], listed["steps"]) == (300, [100, 200, 300])
    assert listed["notes"] == ["step 400 was saved last, but its files are missing"]
    assert (
        run("steps", f"{root}/run")[-1] == "tsckpt: step 400 is listed, but its files are missing"
    )
    assert run("rm", f"{root}/run", 400, "--json")["notes"] == []


def test_average_takes_the_last_steps_that_are_not_abandoned(root, manager, run):
    manager.save(210, {"w": manager.restore(200)["w"] + 100})
    run("average", f"{root}/run", "--last", 2, "--out", f"{root}/mean", "--json")
    assert tsckpt.load(f"{root}/mean")["w"][0] == 250
    assert "has 3 steps" in run("average", f"{root}/run", "--last", 4, "--out", "x", status=2)[0]


def test_verify_names_the_first_step_with_a_nan(root, run):
    manager = CheckpointManager(f"{root}/run")
    for step, value in (9, 1.0), (50, np.inf), (100, np.nan), (1000, np.nan):
        manager.save(step, {"w": np.array([value])})
    assert run("verify", f"{root}/run", "--finite", status=1)[-1] == (
        "(step 100 is the first with a NaN, in 'w'; the last sound step before it is 9)"
    )
    assert run("verify", f"{root}/run", "--finite", "--json", status=1)["first_nan_step"] == 100


def test_cp_adds_a_step_with_its_metrics(root, manager, run, monkeypatch):
    monkeypatch.setattr(cp, "BLOCK_BYTES", 20)
    assert run("cp", f"{root}/run", "backup/", "--json")["step"] == 400
    assert run("cp", manager.path(100), "backup")[0].endswith("as step 100")
    backup = CheckpointManager("backup")
    assert (backup.steps(), backup.latest_step()) == ([100, 400], 400)
    assert (backup.metrics(100), backup.restore(100)["w"][0]) == ({"loss": 1}, 100)

    assert "--force" in run("cp", "backup/ckpt-100", f"{root}/run", status=2)[0]
    run("cp", "backup/ckpt-100", manager.path(200), "--force")
    assert (manager.metrics(200), manager.restore(200)["w"][0]) == ({"loss": 1}, 100)
    manager.pin(400)
    assert "pinned" in run("cp", "backup", f"{root}/run", "--force", status=2)[0]
    assert (manager.steps(), manager.latest_step()) == ([100, 200, 300, 400], 400)


@pytest.mark.parametrize(
    "source",
    [
        "tensorflow/objects",
        "tensorflow/saver-v1",
        "pytorch/zip.pt",
        "pytorch/legacy.pt",
        "pytorch/dcp",
        "states/shards",
        "released/0.2.0/states/ranks",
    ],
)
def test_cp_keeps_every_byte_there_and_back(root, run, source):
    there = run("cp", FIXTURES / source, f"{root}/there/", "--json")["path"]
    back = run("cp", there, "back/", "--json")["path"]
    with tsckpt.open(FIXTURES / source) as old, tsckpt.open(back) as new:
        assert old.format == new.format and len(old.files) == len(new.files)
        assert all(filecmp.cmp(*pair, False) for pair in zip(old.files, new.files, strict=True))
    run("cp", there, "back/", status=2)


@pytest.mark.parametrize("name", ["model", "model.safetensors", "model.npz"])
def test_cp_replaces_only_by_force(root, name):
    tsckpt.save(f"new/{name}", {"w": np.ones(3)})
    tsckpt.save(old := f"{root}/{name}", {"w": np.zeros(3)})
    with pytest.raises(FileExistsError):
        tools.cp(f"new/{name}", old)
    reports = []
    tools.cp(f"new/{name}", old, force=True, progress=lambda *report: reports.append(report))
    tools.cp(old, old, force=True)
    assert_same(tsckpt.load(old), {"w": np.ones(3)})
    assert reports == sorted(reports) and reports[-1][0] == reports[-1][1]


def test_cp_refuses_damage(tmp_path):
    save_steps(tmp_path / "run", [1])
    flip_byte(tmp_path / "run/ckpt-1.data-00000-of-00001", 0)
    for destination in "backup/", "copy/model":
        with pytest.raises(errors.DataLossError, match="'step' fails its checksum"):
            tools.cp(tmp_path / "run", f"{tmp_path}/{destination}")
    assert os.listdir(tmp_path) == ["run"]


def test_no_command_overwrites_a_pinned_step(tmp_path, run, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_steps("run", [1], checkpoint_name="model").pin(1)
    save_steps("run", [1], checkpoint_name="ema")
    for name in "other", "other.npz":
        tsckpt.save(name, {"step": 9})
        for command in "cp", "convert":
            run(command, name, "run/model-1", "--force", status=2)
    assert tsckpt.load("run/model-1")["step"] == 1
    assert run("cp", "other", "run/model-7", "--json")["step"] == 7
    assert "use convert" in run("cp", "other.npz", "a.safetensors", status=2)[0]
    assert "file name" in run("cp", "run", "to/", "--checkpoint-name", "../a", status=2)[0]


def test_a_folder_that_several_managers_share(tmp_path, run):
    save_steps(tmp_path / "run", [1, 2])
    save_steps(folder := tmp_path / "run", [2], checkpoint_name="ema")
    assert run("steps", folder)[-1].endswith("'ema' are not shown; --checkpoint-name chooses one")
    assert "several names" in run("rm", folder, 2, status=2)[0]
    run("cp", folder / "ckpt-1", f"{tmp_path}/other/")
    assert "--checkpoint-name" in run("cp", folder / "ema-2", tmp_path / "other", status=2)[0]
    run("rm", folder, 2, "--checkpoint-name", "ema")
    assert CheckpointManager(folder).steps() == [1, 2]


def test_what_is_no_run(tmp_path, run):
    tsckpt.save(tmp_path / "model", {"w": 1})
    assert "no steps" in run("steps", tmp_path, status=2)[0]
    assert "not a folder" in run("pin", tmp_path / "model", 1, status=2)[0]


def test_rm_after_resumes_from_an_abandoned_step(tmp_path):
    manager = save_steps(tmp_path, [100, 200, 300])
    manager.save(110, manager.restore(100))
    tools.rm(tmp_path, after=200)
    assert (manager.steps(), manager.restore()["step"]) == ([100, 110, 200], 200)


@pytest.mark.posix
@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_killed_rm_removes_all_of_its_steps_or_none(tmp_path, monkeypatch, moment):
    save_steps(tmp_path, [1, 2, 3])

    def remove():
        on_rename(monkeypatch, "checkpoint", **{moment: die})
        tools.rm(tmp_path, after=1)

    assert in_child(remove) < 0
    left = [1, 2, 3] if moment == "before" else [1]
    assert CheckpointManager(tmp_path).steps() == left
    assert save_steps(tmp_path, [4]).steps() == [*left, 4]
    assert len(os.listdir(tmp_path)) == 2 * len(left) + 3


@pytest.mark.posix
@pytest.mark.parametrize("file", ["ckpt-1.data-00000-of-00001", "ckpt-1.index", "checkpoint"])
def test_a_killed_cp_adds_no_step(tmp_path, monkeypatch, file):
    source, backup = save_steps(tmp_path / "run", [1]).path(1), save_steps(tmp_path / "to", [2])

    def copy():
        on_rename(monkeypatch, file, before=die)
        tools.cp(source, tmp_path / "to")

    assert in_child(copy) < 0 and backup.steps() == [2]
    tools.cp(source, tmp_path / "to")
    assert backup.steps() == [1, 2] and len(os.listdir(tmp_path / "to")) == 5


@pytest.mark.posix
@pytest.mark.skipif(not shutil.which("script"), reason="needs `script` for a terminal")
def test_steps_fits_a_narrow_terminal(tmp_path):
    metrics = {f"validation/metric_{n}": 1 / 3 for n in range(9)}
    CheckpointManager(tmp_path / "r").save(1, {"w": 1}, metrics=metrics)
    command = ["script", "-qc", f"{sys.executable} -m tsckpt steps r", os.devnull]
    env = os.environ | {"COLUMNS": "80"}
    lines = subprocess.check_output(command, cwd=tmp_path, env=env, text=True).splitlines()
    assert max(map(len, lines)) <= 80 and lines[-1].endswith("--json has 8 more metrics")
