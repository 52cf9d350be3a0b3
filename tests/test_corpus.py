"""Real checkpoints from public projects, kept outside this repository."""

import hashlib
from pathlib import Path

import pytest

import tsckpt
from tests.support import CORPUS, CORPUS_CASES, HAS_CORPUS
from tsckpt import errors, tools

pytestmark = pytest.mark.skipif(
    not HAS_CORPUS, reason="TSCKPT_CORPUS names no folder of checkpoints"
)


def describe(tensor):
    array, digest = tensor.read(), None
    if tensor.dtype_name == "string":
        digest = hashlib.sha256(b"".join(len(s).to_bytes(8, "little") + s for s in array.flat))
    elif tensor.dtype_name != "variant":
        digest = hashlib.sha256(array.tobytes())
    sha256 = digest and digest.hexdigest()
    return {"dtype": tensor.dtype_name, "shape": list(array.shape), "sha256": sha256}


@pytest.mark.parametrize("case", CORPUS_CASES, ids=lambda case: case["name"])
def test_matches_by_prefix_by_any_file_and_by_folder(case):
    prefix, folder = CORPUS / case["open"], CORPUS / case["name"]
    beside = [*prefix.parent.glob(f"{prefix.name}.*"), *folder.glob("*.meta")]
    pointers = [*folder.glob("checkpoint"), *folder.glob("saved_model.pb")]
    for path in {prefix, prefix.parent, folder, *beside, *pointers}:
        with tsckpt.open(path) as checkpoint:
            assert checkpoint.format == case["format"].lower()
            assert {name: describe(t) for name, t in checkpoint.items()} == case["tensors"]
            assert checkpoint.verify() == []


@pytest.mark.parametrize("case", CORPUS_CASES, ids=lambda case: case["name"])
def test_survives_being_saved_again(case, path):
    with tsckpt.open(CORPUS / case["open"]) as original:
        tsckpt.save(path, original, durable=False)
    assert {name: describe(t) for name, t in tsckpt.open(path).items()} == case["tensors"]


@pytest.mark.parametrize("case", CORPUS_CASES, ids=lambda case: case["name"])
def test_stripping_and_renaming_keep_the_values(case, path):
    done = tools.convert(CORPUS / case["open"], path, strip_optimizer=True, rename=[("^", "net/")])
    found = {name: describe(tensor) for name, tensor in tsckpt.open(path).items()}
    renamed = {old: new for old, new in done.written.items() if old != new}
    assert len(renamed) >= len(found) - 1 >= 0  # all but the object graph
    assert all(found[new] == case["tensors"][old] for old, new in renamed.items())


@pytest.mark.parametrize("name", ["", "variables/variables", "saved_model.pb"])
def test_git_lfs_pointer_is_named(name):
    with pytest.raises(errors.DataLossError, match=r"Git LFS pointer.*git lfs pull"):
        tsckpt.open(CORPUS / "broken/lfs-pointer" / name)


def test_state_file_from_windows_is_followed():
    checkpoint = tsckpt.open(CORPUS / "broken/state-from-windows")
    assert Path(checkpoint.files[0]).name == "model.index"
    assert checkpoint.verify() == []


def test_state_file_without_its_checkpoint_names_it():
    with pytest.raises(FileNotFoundError, match=r"state file names 'model\.ckpt'.*not there"):
        tsckpt.open(CORPUS / "broken/state-without-checkpoint")


@pytest.mark.parametrize(
    ("folder", "missing"),
    [
        ("missing-shard", "model.ckpt-0.data-00001-of-00002"),
        ("index-without-data", "convolutional.ckpt.data-00000-of-00001"),
    ],
)
def test_missing_data_file_is_listed_around_and_named_on_reading(folder, missing):
    assert len(tsckpt.open(CORPUS / "broken" / folder)) > 0
    with pytest.raises(errors.NotFoundError, match=f"{missing}: this file is missing"):
        tsckpt.load(CORPUS / "broken" / folder)
