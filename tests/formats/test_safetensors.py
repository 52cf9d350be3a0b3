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
def test_a_malformed_header_is_damage(file, header):
    write(file, header)
    with pytest.raises(errors.DataLossError, match=r"model\.safetensors"):
        tsckpt.load(file)


@pytest.mark.parametrize(("dtype", "shape"), [("F6_E2M3", [2, 4]), ("F3_NOVEL", [4, 4])])
def test_unknown_dtype_verifies_and_is_copied_only_to_safetensors(path, file, dtype, shape):
    odd = entry(dtype=dtype, shape=shape, data_offsets=[0, 6])
    write(file, {"odd": odd, "w": entry(data_offsets=[6, 14])}, b"abcdef" + bytes(8))
    assert tools.ls(file).tensors[0].dtype == dtype
    assert tools.verify(file, finite=True).ok
    with pytest.raises(errors.UnimplementedError, match=f"'odd'.*{dtype}.*exclude"):
        tools.convert(file, path)
    for way in {"exclude": "odd"}, {"salvage": True}:
        assert tools.convert(file, path, force=True, **way).dropped == ["odd"]
    tools.convert(file, copy := file.with_stem("copy"), rename={"odd": "new"}, cast="float16")
    assert copy.read_bytes().endswith(b"abcdef")
    assert [(t.dtype, list(t.shape)) for t in tools.ls(copy, include="new").tensors] == [
        (dtype, shape)
    ]
    assert tools.diff(file, copy, rename={"odd": "new"}, include="new").same
    copy.write_bytes(copy.read_bytes()[:-1] + b"F")
    assert not tools.diff(file, copy, rename={"odd": "new"}, include="new").same
    copy.write_bytes(copy.read_bytes()[:-1])
    assert tools.verify(copy).damaged == ["new"]


def test_microscaling_dtypes(path, file):
    values = entry(dtype="F4", shape=[2, 3], data_offsets=[0, 3])
    scale = entry(dtype="F8_E8M0", shape=[3], data_offsets=[3, 6])
    write(file, {"scale": scale, "values": values}, bytes([0x21, 0x43, 0xF7, 126, 128, 255]))
    loaded = tsckpt.load(file)
    assert loaded["values"].astype("f4").tolist() == [[0.5, 1, 1.5], [2, 6, -6]]
    assert loaded["scale"].astype("f4").tolist()[:2] == [0.5, 2]
    assert tools.verify(file, finite=True).damaged == ["scale"]
    tools.convert(file, copy := file.with_stem("copy"))
    assert copy.read_bytes().endswith(bytes([126, 128, 255, 0x21, 0x43, 0xF7]))
    with pytest.raises(errors.UnimplementedError, match="V2 cannot hold float8_e8m0fnu"):
        tools.convert(file, path)
    assert len(tools.convert(file, path, cast="float32").written) == 2


@pytest.mark.parametrize("shape", [(6, 7, 3), (1201, 1002)])
def test_parts_of_float4(file, shape):
    tsckpt.save(file, iter([("w", array := random_tensor("float4_e2m1fn", shape))]))
    for index in np.s_[..., 1, -1], np.s_[1::2, ::-3], np.s_[...], np.s_[3]:
        assert_same(tsckpt.open(file)["w"][index], array[index])
    with pytest.raises(errors.UnimplementedError, match="an odd number"):
        tsckpt.save(file, {"w": array.reshape(-1)[:3]})


VALID = json.dumps({"w": entry()})


@pytest.mark.parametrize(
    "header",
    [
        VALID,
        f" {VALID}\n",
        "\ufeff" + VALID,
        VALID + "\0",
        VALID.replace('"w"', '"\\ud800"'),
        VALID.replace("[0, 8]", "[-0, 8]"),
        *(
            pytest.param(VALID.replace('"F32"', f'"F32", "x": {extra}'), id=extra[:9])
            for extra in [
                "1",
                "NaN",
                "1e999",
                "9" * 400,
                "[" * 125 + "]" * 125,
                "[" * 126 + "]" * 126,
            ]
        ),
        *(
            {"w": entry(), "__metadata__": one}
            for one in [None, {}, {"a": 3}, {"a": None}, [], "a"]
        ),
        {"w": entry(shape=[True, 2])},
        {"w": entry(dtype="f32")},
        {"w": entry(dtype="F6_E2M3")},
        {"w": entry(data_offsets=[False, 8])},
        {"w": entry(shape="", dtype="F64")},
        {"w": entry(shape={}, dtype="F64")},
        {"w": entry(shape=[1], data_offsets=[0, 4])},
        {"w": entry(shape=[1], data_offsets=[4, 8])},
        {},
    ],
    ids=ascii,
)
def test_verify_agrees_with_the_library(file, header):
    write(file, header)
    try:
        safetensors.safe_open(file, "np")
    except safetensors.SafetensorError:
        assert not tools.verify(file).ok
    else:
        assert tools.verify(file).ok


def test_a_header_says_the_format_and_no_more_than_it_must(file):
    tsckpt.save(file, {"enc": {"w": np.ones(2)}}, metadata={"format": "mlx"})
    assert safetensors.safe_open(file, "np").metadata() == {"format": "mlx"}
    tsckpt.save(file, {"w": np.ones(2)}, metadata={"epoch": 3})
    assert safetensors.safe_open(file, "np").metadata().items() > {("format", "pt"), ("epoch", "3")}
    assert tsckpt.open(file).metadata == {"epoch": 3}
    with pytest.raises(errors.UnimplementedError, match="the metadata 'tsckpt'"):
        tsckpt.save(file, {}, metadata={"tsckpt": "mine"})


def test_a_tree_spec_that_another_program_has_outdated_is_ignored(file):
    tsckpt.save(file, {"layers": [np.ones(2)], "best": None})
    metadata = safetensors.safe_open(file, "np").metadata()
    safetensors.numpy.save_file({"other": np.ones(2)}, file, metadata)
    with pytest.warns(RuntimeWarning, match="does not fit its tensors"):
        assert list(tsckpt.load(file, nested=True)) == ["other"]
    assert tools.verify(file).ok
