"""`verify` checks all that a folder holds."""

import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest

import tsckpt
from tests import forge
from tests.support import FIXTURES, flip_byte
from tsckpt import cli, errors, tools

W = {"w": np.ones(100, np.float32)}
TRAINERS = ["optimizer.pt", "scheduler.pt", "rng_state_1.pth", "training_args.bin", "scaler.pt"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_run(folder="run", steps=(1, 2, 3), **options):
    with tsckpt.CheckpointManager(folder, durable=False, **options) as manager:
        for step in steps:
            manager.save(step, W, metrics={"loss": 1 / step})


def make_trainers_folder(folder="out/checkpoint-4"):
    tsckpt.save(f"{folder}/model.safetensors", W | {"b": W["w"]}, max_shard_bytes=400)
    for name in TRAINERS:
        shutil.copy(FIXTURES / "pytorch/zip.pt", f"{folder}/{name}")
    for name in "trainer_state.json", "config.json", "tokenizer.bin":
        write(f"{folder}/{name}", b'{"global_step": 4}')
    return folder


def write(path, content):
    with open(path, "wb") as file:
        file.write(content)


def paths_in(verdict):
    return [one.path.replace(os.sep, "/") for one in verdict.checkpoints]


@pytest.mark.parametrize("max_shard_bytes", [None, 200])
def test_every_step_is_checked_once(format, max_shard_bytes):
    make_run(format=format, max_shard_bytes=max_shard_bytes)
    calls = []
    verdict = tools.verify("run", progress=lambda *call: calls.append(call))
    assert (verdict.ok, verdict.path, verdict.format) == (True, "run", format)
    assert paths_in(verdict) == ["run/ckpt-1", "run/ckpt-2", "run/ckpt-3"]
    assert (verdict.tensor_count, calls[-1]) == (3, (1200, 1200))


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize("endings", [[".index"], [".data"], [".index", ".data", ".metrics"]])
def test_a_listed_step_that_lost_files_is_damage(step, endings):
    make_run()
    for name in os.listdir("run"):
        if name.startswith(tuple(f"ckpt-{step}{ending}" for ending in endings)):
            os.remove(f"run/{name}")
    (problem,) = tools.verify("run").problems
    assert f"ckpt-{step}" in problem and "missing" in problem


@pytest.mark.parametrize("name", ["ckpt-1.index", "ckpt-1.data-00000-of-00001", "ckpt-2.metrics"])
def test_damage_in_an_old_step_is_found(name):
    make_run()
    flip_byte(f"run/{name}", 0)
    (problem,) = tools.verify("run").problems
    assert name in problem
    assert tools.verify("run/ckpt-3").ok


def test_steps_of_every_name_count_and_so_does_the_state_file():
    make_run(checkpoint_name="a")
    make_run(checkpoint_name="b")
    tsckpt.save("run/unlisted.npz", W)
    assert len(tools.verify("run").checkpoints) == 7
    write("run/checkpoint", b"model_checkpoint_pa")
    verdict = tools.verify("run")
    assert len(verdict.checkpoints) == 7
    assert ["state file" in problem for problem in verdict.problems] == [True]


def test_data_with_no_index_is_damage_unless_a_run_is_saving_it():
    make_run()
    tsckpt.save("models/whole", W)
    for folder in "run", "models":
        shutil.copy("run/ckpt-1.data-00000-of-00001", f"{folder}/ckpt-4.data-00000-of-00001")
    verdict = tools.verify("run")
    assert verdict.ok and "ckpt-4" in verdict.notes[0]
    assert "ckpt-4.index: this file is missing" in tools.verify("models").problems[0]


def test_a_step_that_is_pruned_meanwhile_is_no_damage():
    make_run()

    def prune(*_):
        if os.path.exists("run/ckpt-2.index"):
            make_run(steps=[4], max_to_keep=2)

    verdict = tools.verify("run", progress=prune)
    assert verdict.ok and paths_in(verdict) == ["run/ckpt-3"]


def test_a_sound_trainers_folder():
    verdict = tools.verify(folder := make_trainers_folder())
    assert (verdict.ok, verdict.format) == (True, "safetensors")
    names = ["model.safetensors.index.json", *sorted(TRAINERS)]
    assert paths_in(verdict) == [f"{folder}/{name}" for name in names]


@pytest.mark.parametrize("name", [*TRAINERS, "trainer_state.json"])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data[:3],
        lambda _: b"",
        lambda d: bytes(len(d)),
    ],
    ids=["halved", "cut", "empty", "zeroed"],
)
def test_any_spoilt_file_of_a_trainer_is_damage(name, spoil):
    folder = make_trainers_folder()
    with open(path := f"{folder}/{name}", "rb") as file:
        data = file.read()
    write(path, spoil(data))
    for above in folder, "out":
        (problem,) = tools.verify(above).problems
        assert name in problem


def test_subfolders_count_but_hidden_ones_do_not():
    for name in "unet/model.safetensors", "vae/deep/model.npz", ".cache/model.npz":
        tsckpt.save(f"pipeline/{name}", W)
    shutil.copytree(FIXTURES / "pytorch/dcp", "pipeline/optimizer_0")
    assert [one.format for one in tools.verify("pipeline").checkpoints] == [
        "dcp",
        "safetensors",
        "npz",
    ]


@pytest.mark.posix
def test_links_neither_loop_nor_hide_a_missing_file():
    tsckpt.save("a/b/model.npz", W)
    os.symlink("..", "a/b/up")
    os.symlink(".", "a/here")
    assert paths_in(tools.verify("a")) == ["a/b/model.npz"]
    os.symlink("gone", "a/optimizer.pt")
    assert "optimizer.pt: this file is missing" in tools.verify("a").problems[0]


def test_files_of_other_kinds_are_noted_and_are_no_damage():
    tsckpt.save("m/model.ckpt", W)
    forge.pytorch("m/traced.pt", b"", **{"constants.pkl": b""})
    write("m/plain.pkl", pickle.dumps({"a": 1}))
    write("m/model.ckpt", b"")
    write("m/train-00000-of-00002", b"records")
    write("m/vectors.index", b"of another program")
    verdict = tools.verify("m")
    assert verdict.ok and paths_in(verdict) == ["m/model.ckpt"]
    assert "a Python pickle" in verdict.notes[0] and "TorchScript" in verdict.notes[1]


def test_files_that_only_look_like_a_set_are_each_checked():
    for rank in 1, 2, 3:
        tsckpt.save(f"m/rank-0000{rank}-of-00003.safetensors", W)
    assert len(tools.verify("m").checkpoints) == 3
    os.truncate("m/rank-00003-of-00003.safetensors", 200)
    assert ["rank-00003" in problem for problem in tools.verify("m").problems] == [True]


def test_a_prefix_that_is_also_a_folder_means_the_checkpoint():
    tsckpt.save("model", W)
    os.mkdir("model")
    write("model/optimizer.pt", b"")
    assert tools.verify("model").ok and not tools.verify("model/").ok


def test_a_pattern_need_only_match_in_one_checkpoint():
    folder = make_trainers_folder()
    assert tools.verify(folder, include="w").tensor_count == 1
    with pytest.raises(errors.InvalidArgumentError, match="no tensor matches 'x'"):
        tools.verify(folder, include="x")


def test_a_folder_with_no_checkpoint_is_refused():
    os.makedirs("empty/below")
    with pytest.raises(errors.NotFoundError, match="no checkpoint in this folder"):
        tools.verify("empty")


def test_on_a_store(mock_store):
    make_run("mock://bucket/run")
    assert paths_in(tools.verify("mock://bucket/run"))[0] == "mock://bucket/run/ckpt-1"
    del mock_store.objects[next(key for key in mock_store.objects if key.endswith("1.index"))]
    assert "'ckpt-1'" in tools.verify("mock://bucket/run").problems[0]


def test_the_command_has_a_line_for_each_checkpoint(capsys):
    make_run(steps=[1, 2])
    flip_byte("run/ckpt-1.data-00000-of-00001", 0)
    assert cli.main(["verify", "run"]) == 1
    assert capsys.readouterr().out.replace(os.sep, "/").splitlines()[1:] == [
        "run/ckpt-1: 1 problem, in 1 of 1 tensor",
        "run/ckpt-2: OK, 1 tensor",
        "run: 1 problem, 2 checkpoints",
    ]


@pytest.mark.parametrize("member", ["data/7", "version"])
def test_a_member_that_no_tensor_uses_is_checked(member):
    forge.pytorch("a.pt", pickle.dumps({}), **{member: b"some bytes"})
    np.savez("a.npz", **W)
    with zipfile.ZipFile("a.npz", "a") as archive:
        archive.writestr(member, b"some bytes" * 10_000)
    for path in "a.pt", "a.npz":
        assert tools.verify(path).ok
        with open(path, "rb") as file:
            flip_byte(path, file.read().rindex(b"some bytes"))
        (problem,) = tools.verify(path).problems
        assert member.removeprefix("data/") in problem.removeprefix(path)
