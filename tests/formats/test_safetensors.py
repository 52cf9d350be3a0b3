import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import tsckpt
from tests.support import assert_same, random_tensor
from tsckpt import errors, tools

DTYPES = ["bool", "uint8", "int16", "uint64", "float16", "bfloat16", "float32", "float64"]
TENSORS = {
    f"{dtype} é {shape}": random_tensor(dtype, shape)
    for dtype in DTYPES
    for shape in [(), (3,), (0, 2), (5, 3)]
}


@pytest.fixture
def file(path):
    return Path(f"{path}.safetensors")


def test_the_library_reads_ours(file):
    tsckpt.save(file, TENSORS)
    assert_same(safetensors.numpy.load_file(file), TENSORS)


def test_we_read_the_librarys(file):
    safetensors.numpy.save_file(TENSORS, file)
    assert_same(tsckpt.load(file), TENSORS)


@pytest.mark.posix
def test_metadata_is_kept_or_noted(path, file):
    safetensors.numpy.save_file(TENSORS, file, {"format": "pt"})
    assert "'format': 'pt'" in tools.convert(file, f"{path}.npz", include="bool*").notes[0]
    assert tools.convert(file, path).notes == []
    assert tsckpt.open(path).metadata == tsckpt.open(file).metadata == {"format": "pt"}
    tools.convert(file, file, include="bool*", force=True)
    assert safetensors.safe_open(file, "np").metadata() == {"format": "pt"}


@pytest.mark.parametrize("name", ["", "model.safetensors.index.json", "model-*.safetensors"])
def test_shards_are_read_as_one(tmp_path, name):
    files = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    for tensor, file in files.items():
        safetensors.numpy.save_file({tensor: np.ones(2)}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    np.savez(tmp_path / "filters.npz", other=1)
    assert list(tsckpt.load(tmp_path / name)) == ["a", "b"]
    (tmp_path / files["b"]).unlink()
    for path in tmp_path, tmp_path / "*":
        with pytest.raises(errors.NotFoundError, match=files["b"]):
            tsckpt.load(path)


def write(file, header, data=bytes(8)):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data)


def entry(**changes):
    return {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes


@pytest.mark.parametrize(
    "header",
    [
        "[]",
        "{",
        pytest.param("[" * 100_000, id="deep"),
        '{"w": %s, "w": %s}' % ((json.dumps(entry()),) * 2),
        {"w": entry(), "overlap": entry()},
        {"w": entry(shape=[3])},
        {"w": entry(shape=[-1, -2])},
        {"w": entry(shape=[2**40], data_offsets=[0, 2**42])},
        {"w": entry(data_offsets=[0.0, 8.0])},
        {"w": entry(dtype=[])},
        {"w": None},
    ],
)
def test_lies_are_damage(file, header):
    write(file, header)
    with pytest.raises(errors.DataLossError, match=r"model\.safetensors"):
        tsckpt.load(file)


def test_unknown_dtype_is_listed_and_can_be_left_out(path, file):
    write(file, {"odd": entry(dtype="F6_E2M3"), "w": entry(data_offsets=[8, 16])}, bytes(16))
    assert tools.ls(file).tensors[0].dtype == "F6_E2M3"
    with pytest.raises(errors.UnimplementedError, match=r"'odd'.*F6_E2M3"):
        tools.convert(file, path)
    assert tools.convert(file, path, exclude="odd").dropped == ["odd"]
