import os
import shutil

import pytest

import tsckpt
from tsckpt import errors

LAYOUTS = {"v2": {}, "v1": {"format": "v1"}, "v1 shards": {"format": "v1", "max_shard_bytes": 8}}


def save(path, step=1, **options):
    tsckpt.save(path, {"step": step, "pad": 0.0}, durable=False, **options)


def step_at(path):
    loaded = tsckpt.load(path)
    assert sorted(loaded) == ["pad", "step"]
    return loaded["step"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["model", "g[1]", "ü b.ckpt-5", "checkpoint"])
def test_prefix_any_file_and_folder_all_open_it(tmp_path, layout, name):
    folder = tmp_path / "run [a]"
    save(folder / name, **LAYOUTS[layout])
    (folder / f"{name}.meta").write_bytes(b"graph")
    (folder / "notes.txt").write_text("hello")
    files = [file for file in folder.iterdir() if file.name != "notes.txt"]
    for path in folder / name, folder, f"{folder}/", os.fsencode(folder), *files:
        assert step_at(path) == 1


def test_v1_patterns(tmp_path):
    save(tmp_path / "m", **LAYOUTS["v1 shards"])
    for pattern in "m-?????-of-00002", "m-*", "m-0000[01]-of-00002":
        assert step_at(tmp_path / pattern) == 1


def test_missing_v1_shard_is_named(tmp_path):
    save(tmp_path / "m", **LAYOUTS["v1 shards"])
    (tmp_path / "m-00001-of-00002").unlink()
    for name in "m", "m-?????-of-00002", "m-00000-of-00002", "":
        with pytest.raises(errors.NotFoundError, match=r"missing: .*m-00001-of-00002"):
            tsckpt.open(tmp_path / name)


def test_missing_index_is_named(tmp_path):
    save(tmp_path / "m")
    (tmp_path / "m.index").unlink()
    for name in "m", "m.index", "m.data-00000-of-00001", "":
        with pytest.raises(errors.NotFoundError, match=r"m\.index: this file is missing"):
            tsckpt.open(tmp_path / name)


def test_saved_model(tmp_path):
    save(tmp_path / "variables/variables")
    (tmp_path / "saved_model.pb").write_bytes(b"graph")
    assert step_at(tmp_path) == step_at(tmp_path / "saved_model.pb") == 1


@pytest.mark.parametrize(
    "state",
    [
        b'model_checkpoint_path: "m\xc3\xa9-2"\n',
        b'model_checkpoint_path: "m\\303\\251-2"\r\nall_model_checkpoint_paths: "m-1"\r\n',
        b"\xef\xbb\xbf# note\nmodel_checkpoint_path: 'm\xc3\xa9' '-2'; novel_field: 3",
        b'model_checkpoint_path: "m-1"\nmodel_checkpoint_path: "m\xc3\xa9-2"',
        b'model_checkpoint_path: "/gone/run/m\xc3\xa9-2"',
        b'model_checkpoint_path: "../run/m\xc3\xa9-2"',
        b'model_checkpoint_path: "C:\\\\runs\\\\m\xc3\xa9-2"',
        b'model_checkpoint_path: "gs://bucket/m\xc3\xa9-2"',
    ],
)
def test_state_file_as_people_have_it(tmp_path, state):
    save(tmp_path / "m-1", 1)
    save(tmp_path / "mé-2", 2)
    (tmp_path / "checkpoint").write_bytes(state)
    assert step_at(tmp_path) == step_at(tmp_path / "checkpoint") == 2


def test_state_file_names_v1_shards_by_pattern(tmp_path):
    save(tmp_path / "m", **LAYOUTS["v1 shards"])
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "/gone/m-?????-of-00002"')
    assert step_at(tmp_path) == 1


def test_copied_run_reads_its_own_files_and_a_bare_state_file_the_originals(tmp_path):
    save(tmp_path / "a/m", 1)
    (tmp_path / "a/checkpoint").write_text(f'model_checkpoint_path: "{tmp_path.as_posix()}/a/m"')
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    save(tmp_path / "a/m", 2)
    assert step_at(tmp_path / "b") == 1
    (tmp_path / "b/m.index").unlink()
    (tmp_path / "b/m.data-00000-of-00001").unlink()
    assert step_at(tmp_path / "b") == 2


@pytest.mark.parametrize("state", [b"", b"\xff\xfe", b"what", b'model_checkpoint_path: "m-9"'])
def test_useless_state_file_is_reported_with_what_is_there(tmp_path, state):
    save(tmp_path / "m-1")
    (tmp_path / "checkpoint").write_bytes(state)
    with pytest.raises(errors.CheckpointError, match=r"checkpoint: .*the folder has '.*m-1'"):
        tsckpt.open(tmp_path)


def test_ambiguity_lists_the_candidates(tmp_path):
    save(tmp_path / "a")
    save(tmp_path / "b", format="v1")
    for path in tmp_path, tmp_path / "*":
        with pytest.raises(errors.InvalidArgumentError, match=r"choose one of '.*\Wa', '.*\Wb'"):
            tsckpt.open(path)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("run/modle", "the folder has"),
        ("x/m", "nor a folder"),
        pytest.param("run\\m", "backslash", marks=pytest.mark.posix),
        ("", "run"),
    ],
)
def test_wrong_path_gets_a_hint(tmp_path, name, hint):
    save(tmp_path / "run/model")
    with pytest.raises(FileNotFoundError, match=hint):
        tsckpt.open(tmp_path / name)


def test_state_file_is_not_misled_by_checkpoints_of_the_same_name(tmp_path):
    run = tmp_path / "run"
    save(run / "model", 1)
    save(run / "run/model", 2)
    (run / "checkpoint").write_text(f'model_checkpoint_path: "{run.as_posix()}/model"')
    assert step_at(run) == 1
    (run / "checkpoint").write_text('model_checkpoint_path: "/gone/run/model"')
    with pytest.raises(errors.InvalidArgumentError, match="2 checkpoints could be meant"):
        tsckpt.open(run)
    (run / "best").mkdir()
    (run / "checkpoint").write_text('model_checkpoint_path: "best/model"')
    with pytest.raises(errors.NotFoundError, match="names 'best/model'"):
        tsckpt.open(run)


def test_other_programs_index_files_are_no_checkpoints(tmp_path):
    save(tmp_path / "m")
    for name in "._m.index", "._m.data-00000-of-00001", "faiss.index":
        (tmp_path / name).write_bytes(bytes(99))
    assert step_at(tmp_path) == 1


def test_pattern_over_several_v1_checkpoints_says_so(tmp_path):
    save(tmp_path / "m-1", format="v1")
    save(tmp_path / "m-2", format="v1")
    with pytest.raises(errors.InvalidArgumentError, match=r"m-1' and .*m-2' both hold.*choose one"):
        tsckpt.open(tmp_path / "m-*")


def test_path_through_a_missing_folder_still_leads_there(tmp_path):
    save(tmp_path / "a/../b/m")
    assert step_at(tmp_path / "a/../b/m") == 1


@pytest.mark.parametrize(
    ("format", "spoil", "cause"),
    [
        ("v2", lambda path: os.remove(f"{path}.index"), "index: this file is missing"),
        ("v2", lambda path: os.truncate(f"{path}.index", 9), "cut off"),
        ("v1", lambda path: os.truncate(path, 9), "cut off"),
    ],
)
def test_an_export_never_stands_in_for_a_damaged_checkpoint(tmp_path, format, spoil, cause):
    tsckpt.save(tmp_path / "model.ckpt", {"w": 1}, format=format)
    tsckpt.save(tmp_path / "stats.npz", {"mean": 0})
    assert tsckpt.load(tmp_path) == tsckpt.load(tmp_path / "*") == {"w": 1}
    spoil(tmp_path / "model.ckpt")
    with pytest.raises(errors.CheckpointError, match=cause):
        tsckpt.load(tmp_path)
    with pytest.raises(errors.CheckpointError):
        tsckpt.load(tmp_path / "*")
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "gone"')
    with pytest.raises(errors.NotFoundError, match="state file names 'gone'"):
        tsckpt.load(tmp_path)


def test_variables_folder_goes_before_an_export(tmp_path):
    tsckpt.save(tmp_path / "variables/model", {"w": 1})
    for name in "stats.npz", "other.safetensors":
        tsckpt.save(tmp_path / name, {"mean": 0})
    assert tsckpt.load(tmp_path) == {"w": 1}


def test_export_is_found_among_other_frameworks_files_and_despite_a_stale_state_file(tmp_path):
    tsckpt.save(tmp_path / "model.safetensors", {"w": 1})
    for name in "tf_model.h5", "faiss.index", "lightning.ckpt":
        (tmp_path / name).write_bytes(b"PK\3\4 and so on")
    assert tsckpt.load(tmp_path) == {"w": 1}
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "model.safetensors"')
    assert tsckpt.load(tmp_path) == {"w": 1}
    for stale in 'model_checkpoint_path: "gone"', "no state file":
        (tmp_path / "checkpoint").write_text(stale)
        with pytest.warns(RuntimeWarning, match=r"model\.safetensors'; opening that instead"):
            assert tsckpt.load(tmp_path) == {"w": 1}


@pytest.mark.parametrize("format", ["v1", "safetensors", "npz"])
@pytest.mark.parametrize(
    "name",
    ["0123abcd", "m.sft", "m.bin", "m.safetensors", "m.NPZ", "m.index", "m.data-00000-of-00001"],
)
def test_a_file_is_known_by_its_content(tmp_path, format, name):
    save(tmp_path / f"old.{format}", format=format)
    (tmp_path / f"old.{format}").rename(tmp_path / name)
    assert (tsckpt.open(tmp_path / name).format, step_at(tmp_path / name)) == (format, 1)
    if not name.startswith(("m.index", "m.data")):  # which a folder takes for parts of V2
        assert step_at(tmp_path) == step_at(tmp_path / "*") == 1


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        ({".zgroup": b"{}", "checkpoint": b"\x81\xa1w"}, "this folder is a Zarr store"),
        ({"100/zarr.json": b"{}"}, "'100' in this folder is a Zarr store"),
        ({"config.json": b"{}", "model.weights.h5": b"\x89HDF"}, "Keras"),
        ({"README.md": b"#", "q4.gguf": b"GGUF\3"}, "'q4.gguf' in this folder is a GGUF model"),
        ({"model.onnx": b"\x08\x07"}, "ONNX"),
        ({"flax_model.msgpack": b"\x81\xa1w"}, "Flax"),
    ],
)
def test_a_folder_of_another_kind_is_named(tmp_path, files, kind):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with pytest.raises(errors.CheckpointError, match=f"{kind}.*which tsckpt does not read"):
        tsckpt.open(tmp_path)
