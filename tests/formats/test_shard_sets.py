import json
import os

import numpy as np
import pytest
import safetensors.numpy

import tsckpt
from tests.safety.crashes import Watcher, write_state
from tests.support import assert_same
from tsckpt import errors, tools

TENSORS = {name: np.full(2, i, np.float32) for i, name in enumerate("abc")}
USUAL = "model-{:05}-of-00003.safetensors"
INDEX = "model.safetensors.index.json"


def publish(folder, pattern=USUAL, index_name=INDEX, first=1, **more):
    """Write a shard set with the safetensors library, and return each tensor's file."""
    files = {name: pattern.format(i) for i, name in enumerate(TENSORS, first)}
    for name, file in files.items():
        (folder / file).parent.mkdir(exist_ok=True, parents=True)
        safetensors.numpy.save_file({name: TENSORS[name]}, folder / file)
    if index_name:
        (folder / index_name).write_text(json.dumps({"weight_map": files | more}), "utf-8-sig")
    return {name: folder / file for name, file in files.items()}


@pytest.mark.parametrize(
    ("pattern", "index_name", "first"),
    [
        (USUAL, INDEX, 1),
        (USUAL, None, 1),
        (USUAL, None, 0),
        (USUAL, "weights.index.json", 1),
        ("model-{:05}-of-00002.safetensors", None, 0),
        ("model-{:05}-of-000003.safetensors", None, 1),
        ("model-{}-of-3.safetensors", None, 1),
        ("model.safetensors-{:05}-of-00003.safetensors", None, 1),
        ("model.fp16-{:05}-of-00003.safetensors", "model.safetensors.index.fp16.json", 1),
        ("model-{:05}-of-00003.fp16.safetensors", "model.safetensors.fp16.index.json", 1),
        ("model-{:05}-of-00003.fp16.safetensors", None, 1),
        ("layers-{}.safetensors", INDEX, 1),
        (f"weights/{USUAL}", INDEX, 1),
        (f"weights/{USUAL}", None, 1),
        ("part{}/model.safetensors", INDEX, 1),
    ],
)
def test_it_opens_by_its_folder_its_index_or_any_shard(tmp_path, pattern, index_name, first):
    files = publish(folder := tmp_path / "m [1]", pattern, index_name, first)
    (folder / "model_index.json").write_text("{}")
    for path in folder, folder / (index_name or ""), *files.values():
        assert_same(tsckpt.load(path), TENSORS)
        assert_same(tsckpt.load(tsckpt.open(path).path), TENSORS)
        assert tools.verify(path).ok


def test_the_index_decides(tmp_path):
    files = publish(tmp_path)
    safetensors.numpy.save_file(
        {"a": TENSORS["a"], "b": np.zeros(9), "more": np.ones(1)}, files["a"]
    )
    safetensors.numpy.save_file({"other": np.ones(1)}, tmp_path / "consolidated.safetensors")
    with pytest.warns(RuntimeWarning, match="the index lacks 'more'"):
        assert_same(tsckpt.load(tmp_path), TENSORS | {"more": np.ones(1)})
    assert list(tsckpt.load(tmp_path / "consolidated.safetensors")) == ["other"]


def test_variants_side_by_side_are_told_apart(tmp_path):
    publish(tmp_path)
    half = publish(
        tmp_path, "model.fp16-{:05}-of-00003.safetensors", "model.safetensors.index.fp16.json"
    )
    assert all("fp16" in os.path.basename(file) for file in tsckpt.open(half["b"]).files)
    assert tsckpt.open(tmp_path).path == str(tmp_path / INDEX)
    for file in [*tmp_path.glob("model*-of-*"), tmp_path / INDEX]:
        file.unlink()
    safetensors.numpy.save_file(TENSORS, tmp_path / "model.safetensors")
    assert_same(tsckpt.load(tmp_path), TENSORS)


def test_a_file_that_an_index_hides_is_named(tmp_path):
    publish(tmp_path)
    safetensors.numpy.save_file({}, tmp_path / "model.safetensors")
    with pytest.warns(
        RuntimeWarning, match=r"not the other checkpoint .*model\.safetensors beside"
    ):
        assert_same(tsckpt.load(tmp_path), TENSORS)


def test_shard_to_shard_means_just_those_files(tmp_path):
    files = publish(tmp_path / "old")
    for file in files.values():
        tools.convert(file, tmp_path / "new" / file.name, cast="float16")
    assert_same(tsckpt.load(tmp_path / "new"), {n: a.astype("f2") for n, a in TENSORS.items()})
    difference = tools.diff(files["a"], files["b"])
    assert (difference.removed, difference.added) == (["a"], ["b"])
    assert len(tools.convert(files["a"], tmp_path / "whole").written) == 3


@pytest.mark.parametrize("entry", ["../{}", "/etc/{}", "C:\\model\\{}", "./{}", "gone/{}"])
def test_an_index_leads_only_into_its_folder(tmp_path, entry):
    publish(tmp_path, index_name=None)
    files = publish(tmp_path / "m", b=entry.format(USUAL.format(2)))
    assert str(files["b"]) in tsckpt.open(tmp_path / "m").files


@pytest.mark.parametrize("index_name", [INDEX, None])
@pytest.mark.parametrize("content", [None, b"", b"version https://git-lfs.github.com/spec/v1"])
def test_what_is_there_is_listed_and_salvaged_but_never_taken_for_all(
    tmp_path, index_name, content
):
    files = publish(folder := tmp_path / "m", index_name=index_name)
    files["b"].unlink() if content is None else files["b"].write_bytes(content)
    with pytest.warns(RuntimeWarning, match=files["b"].name):
        assert list(tsckpt.open(folder)) == ["a", "c"]
    listing, verdict = tools.ls(files["a"]), tools.verify(folder)
    assert listing.missing == verdict.damaged == (["b"] if index_name else [])
    assert listing.notes == verdict.problems and files["b"].name in verdict.problems[0]
    assert_same(tsckpt.load(folder, "c"), {"c": TENSORS["c"]})
    for call in (
        lambda: tsckpt.load(folder),
        lambda: tsckpt.load(folder, "b"),
        lambda: tsckpt.load(folder / "model-*"),
        lambda: tsckpt.load(folder, nested=True),
        lambda: tsckpt.load(folder, into={}),
        lambda: tools.diff(folder, folder),
        lambda: tools.average([folder], tmp_path / "out"),
        lambda: tools.convert(folder, tmp_path / "out"),
    ):
        with pytest.raises(errors.CheckpointError, match=files["b"].name):
            call()
    done = tools.convert(folder, tmp_path / "out", salvage=True)
    assert (list(done.written), done.problems) == (["a", "c"], verdict.problems)
    assert tools.verify(folder, include="a").ok == bool(index_name)


def test_a_tensor_that_only_the_index_has_is_named(tmp_path):
    publish(tmp_path, head=USUAL.format(3))
    assert tools.verify(tmp_path).damaged == ["head"]
    assert tools.convert(tmp_path, tmp_path / "out/model", exclude="head").problems == []


def test_files_that_only_look_like_a_set(tmp_path):
    for rank in 1, 2:
        tsckpt.save(tmp_path / f"rank-0000{rank}-of-00002.safetensors", {"w": rank})
    with pytest.warns(RuntimeWarning, match="other checkpoints"):
        assert tsckpt.load(tmp_path / "rank-00002-of-00002.safetensors") == {"w": 2}
    with pytest.raises(errors.DataLossError, match="several checkpoints"):
        tsckpt.open(tmp_path)


def test_an_index_that_was_left_behind_gives_way(tmp_path):
    safetensors.numpy.save_file(TENSORS, tmp_path / "model.safetensors")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": USUAL.format(1)}}))
    assert_same(tsckpt.load(tmp_path), TENSORS)


def test_what_is_written(tmp_path):
    tensors = TENSORS | {"large": np.ones(9), "last": np.ones(1)}
    tsckpt.save(tmp_path / "model.safetensors", tensors, max_shard_bytes=24)
    index = json.loads((tmp_path / INDEX).read_text())
    assert index["metadata"] == {"total_size": 104}
    numbers = {"a": 1, "b": 1, "c": 1, "large": 2, "last": 3}
    assert index["weight_map"] == {name: USUAL.format(n) for name, n in numbers.items()}
    for name, file in index["weight_map"].items():
        with safetensors.safe_open(tmp_path / file, "np") as shard:
            assert shard.metadata()["format"] == "pt"
            assert_same(shard.get_tensor(name), tensors[name])
    with pytest.raises(FileExistsError):
        tools.convert(tmp_path, tmp_path / "model.safetensors")


def save(path, version, count):
    tensors = dict.fromkeys("abcdef", np.full(1, version))
    tsckpt.save(path, tensors, max_shard_bytes=48 // count, threads=1)


def version_at(path):
    loaded = tsckpt.load(path)
    (version,) = {int(loaded[name][0]) for name in "abcdef"}
    return version


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*not the other checkpoint")
@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1), (2, 2), (2, 3), (3, 2)])
def test_a_crash_at_any_step_leaves_one_whole_version(tmp_path_factory, tmp_path, before, after):
    def versions(states):
        for state in states:
            write_state(folder := tmp_path_factory.mktemp("crash") / "state", state)
            yield from map(version_at, (folder, folder / "model.safetensors"))

    save(tmp_path / "model.safetensors", 1, before)
    with Watcher(tmp_path) as watcher:
        save(tmp_path / "model.safetensors", 2, after)
    assert set(versions(watcher.killed_states | watcher.power_loss_states)) == {1, 2}
    assert set(versions(watcher.final_power_loss_states)) == {2}
    assert sorted(map(str, tmp_path.iterdir())) == sorted(tsckpt.open(tmp_path).files)


def test_on_a_store(mock_store, all_files_are_large):
    for version, count in enumerate([2, 2, 1, 3]):
        save("mock://bucket/model.safetensors", version, count)
        assert version_at("mock://bucket") == version
        assert len(mock_store.objects) == count + (count > 1)


@pytest.mark.parametrize("variant", ["fp16", "v1.5"])
def test_a_variants_index_is_named_as_transformers_names_it(tmp_path, variant):
    save(base := tmp_path / f"model.{variant}.safetensors", 1, 2)
    shards = [f"model.{variant}-0000{n}-of-00002.safetensors" for n in (1, 2)]
    assert set(os.listdir(tmp_path)) == {*shards, f"model.safetensors.index.{variant}.json"}
    assert [version_at(path) for path in (base, tmp_path, tmp_path / shards[1])] == [1, 1, 1]
    with pytest.raises(FileExistsError):
        tools.convert(tmp_path, base)
    save(base, 2, 1)
    assert os.listdir(tmp_path) == [base.name]


def test_a_dot_in_another_name_is_no_variant(tmp_path):
    save(tmp_path / "llama-3.1.safetensors", 1, 2)
    assert (tmp_path / "llama-3.1.safetensors.index.json").exists()


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_variants_index_under_the_plain_name_is_read_and_replaced(tmp_path, count):
    save(base := tmp_path / "model.fp16.safetensors", 1, 2)
    (tmp_path / "model.safetensors.index.fp16.json").rename(f"{base}.index.json")
    assert version_at(base) == 1
    save(base, 2, count)
    assert version_at(base) == version_at(tmp_path) == 2
    assert sorted(map(str, tmp_path.iterdir())) == sorted(tsckpt.open(base).files)


def test_a_variant_does_not_hide_the_model_itself(tmp_path):
    save(tmp_path / "model.safetensors", 1, 1)
    save(tmp_path / "model.fp16.safetensors", 2, 2)
    assert version_at(tmp_path) == 1
