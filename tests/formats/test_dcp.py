"""Reading DCP folders without PyTorch. tests/frameworks compares with PyTorch itself."""

import shutil

import numpy as np
import pytest

import tsckpt
from tests.states import exactly
from tests.support import FIXTURES, assert_same, flip_byte
from tsckpt import errors, tools

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
TENSORS = {"list.0": GRID[0], "model.enc.w": GRID}
STATE = {"model": {"enc.w": GRID}, "list": [GRID[0]], "pair": (GRID[1], 2), "step": 7}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / "pytorch/dcp", tmp_path / "run [1]")


def file_with(folder, data):
    (file,) = (file for file in folder.glob("*.distcp") if data in file.read_bytes())
    return file


def test_it_opens_by_its_folder_or_any_file_as_sliced_tensors(folder):
    for path in folder, *folder.iterdir():
        assert_same(tsckpt.load(path), TENSORS)
    with tsckpt.open(folder) as checkpoint:
        assert (checkpoint.format, checkpoint.verify()) == ("dcp", [])
        assert list(map(str, checkpoint["model.enc.w"].slices)) == ["0,4:0,1", "0,4:1,5"]
        assert_same(checkpoint["model.enc.w"][1::2, :3], GRID[1::2, :3])


def test_the_state_is_nested_again(folder):
    assert exactly(tsckpt.load(folder, nested=True)) == exactly(STATE)
    for scope in "model", "model.enc", "model/enc.w":
        assert_same(tsckpt.load(folder, scope, nested=True), {"model": STATE["model"]})
    blank = {"model": {"enc.w": np.zeros_like(GRID)}, "step": 0}
    assert tsckpt.load(folder, into=blank)["step"] == 7
    assert_same(blank["model"], STATE["model"])


@pytest.mark.parametrize("suffix", ["", ".safetensors"])
def test_conversion_joins_it_and_keeps_the_state(folder, path, suffix):
    tools.convert(folder, path + suffix, exclude="list.*")
    assert len(tsckpt.open(path + suffix)["model.enc.w"].slices) == 1
    expected = {key: value for key, value in STATE.items() if key != "list"}
    assert exactly(tsckpt.load(path + suffix, nested=True)) == exactly(expected)


def test_a_damaged_chunk_affects_only_its_tensor(folder, path):
    file = file_with(folder, column := GRID[:, 0].tobytes())
    flip_byte(file, file.read_bytes().index(column))
    (problem,) = tsckpt.open(folder).verify()
    assert (problem.path, problem.tensor) == (str(file), "model.enc.w")
    assert_same(tsckpt.open(folder)["model.enc.w"][:, 1:], GRID[:, 1:])
    assert tools.convert(folder, path, salvage=True).dropped == ["model.enc.w"]


def test_a_damaged_plain_value_affects_only_itself(folder, path):
    file = file_with(folder, seven := b"\x80\2K\7.")
    flip_byte(file, file.read_bytes().index(seven) + 3)
    assert tools.verify(folder).damaged == ["step"]
    assert_same(tsckpt.load(folder), TENSORS)
    for read in lambda: tsckpt.load(folder, nested=True), lambda: tools.convert(folder, path):
        with pytest.raises(errors.DataLossError, match="'step' fails its checksum"):
            read()
    assert len(tools.convert(folder, path, salvage=True).problems) == 1


def test_missing_files_are_named(folder):
    (file := file_with(folder, GRID[:, 0].tobytes())).unlink()
    assert len(tsckpt.open(folder)) == 2
    with pytest.raises(errors.NotFoundError, match=f"{file.name}: this file is missing"):
        tsckpt.load(folder)
    (folder / ".metadata").unlink()
    with pytest.raises(errors.NotFoundError, match=r"\.metadata: this file is missing"):
        tsckpt.open(folder)


def test_it_is_never_led_out_of_its_folder(folder):
    metadata = folder / ".metadata"
    metadata.write_bytes(metadata.read_bytes().replace(b"__0_0.distcp", b"../_0.distcp"))
    with pytest.raises(errors.DataLossError, match="not within its folder"):
        tsckpt.open(folder)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_any_changed_byte_of_the_metadata_gives_sound_values_or_an_error(folder):
    """The metadata has no checksum, so a name may change."""
    metadata, refused = folder / ".metadata", 0
    for offset in range(metadata.stat().st_size):
        flip_byte(metadata, offset)
        try:
            for array in tsckpt.load(folder).values():
                assert_same(array, GRID if array.ndim == 2 else GRID[0])
        except errors.CheckpointError:
            refused += 1
        flip_byte(metadata, offset)
    assert refused > 500


def test_metadata_whose_keys_contradict_a_name_is_damage(folder):
    metadata = folder / ".metadata"
    metadata.write_bytes(metadata.read_bytes().replace(b"\x05model", b"\x05modem"))
    with pytest.raises(errors.DataLossError, match=r"the keys of 'model\.enc\.w' are \('modem'"):
        tsckpt.open(folder)
