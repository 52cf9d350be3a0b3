import zipfile
from pathlib import Path

import numpy as np
import pytest

import tsckpt
from tests.support import assert_same, flip_byte, random_tensor
from tsckpt import errors, tools
from tsckpt._formats.archive import Member

LARGE = random_tensor("int32", (1100, 1000)) >> 28


@pytest.fixture
def file(path):
    return Path(f"{path}.npz")


def test_numpy_reads_ours(file):
    tensors = {"a/b é": random_tensor("complex64", (2, 3)), "n": np.array(3), "large": LARGE}
    tsckpt.save(file, tensors | {"s": [b"a\0b", b""]})
    assert_same(dict(np.load(file)), tensors | {"s": np.array([b"a\0b", b""])})


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_we_read_numpys_whole_and_in_part(file, savez):
    expected = {"large": LARGE, "swapped": LARGE, "fortran": LARGE.T, "small": LARGE[:9].T}
    savez(file, **expected | {"swapped": LARGE.astype(">i4"), "text": np.array([["é"], ["a"]])})
    expected["text"] = np.array([["é".encode()], [b"a"]], object)
    for verify in True, False:
        assert_same(tsckpt.load(file, verify=verify), expected)
        for name, tensor in tsckpt.open(file, verify=verify).items():
            assert_same(tensor[1::2, ::-3], expected[name][1::2, ::-3])


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_reading_members_alternately_scans_each_once(file, savez, monkeypatch):
    savez(file, a=LARGE, b=LARGE, c=LARGE[:99])
    checkpoint, segments, passes = tsckpt.open(file), Member.segments, []
    monkeypatch.setattr(Member, "segments", lambda *given: passes.append(1) or segments(*given))
    for row in range(5):
        assert_same([tensor[row] for tensor in checkpoint.values()], LARGE[[row] * 3])
    assert len(passes) == 3


@pytest.mark.parametrize("array", [LARGE.T, LARGE.astype(">i4"), np.array(["a"])])
def test_mmap_refuses_an_array_that_is_not_stored_as_in_memory(file, array):
    np.savez(file, w=array)
    np.savez_compressed(compressed := file.with_stem("compressed"), w=LARGE[0])
    for path in file, compressed:
        with pytest.raises(errors.UnimplementedError, match="cannot be mapped"):
            tsckpt.open(path)["w"].mmap()


def test_nothing_is_unpickled(path, file):
    np.savez(file, objects=np.array([{}]), w=[1])
    with pytest.raises(errors.UnimplementedError, match=r"'objects'.*pickle"):
        tools.convert(file, path)
    assert tools.convert(file, path, salvage=True).dropped == ["objects"]
    assert "pickle" in repr(tsckpt.open(file))


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_any_changed_byte_gives_the_right_values_or_an_error(file, savez):
    savez(file, v=np.arange(2), w=np.arange(3))
    for offset in range(file.stat().st_size):
        flip_byte(file, offset)
        try:
            assert_same(tsckpt.load(file), {"v": np.arange(2), "w": np.arange(3)})
        except errors.CheckpointError as error:
            assert file.name in str(error)
        flip_byte(file, offset)


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_damage_to_a_small_member_spares_the_others(file, savez):
    savez(file, a=np.arange(10.0), b=LARGE[0], empty=np.zeros((0, 3)))
    with zipfile.ZipFile(file) as archive:
        end = archive.getinfo("b.npy").header_offset
    for offset in range(end - 40, end - 2):
        flip_byte(file, offset)
        checkpoint = tsckpt.open(file)
        assert_same(checkpoint["b"], LARGE[0])
        assert [(type(p), p.tensor) for p in checkpoint.verify()] == [(errors.DataLossError, "a")]
        flip_byte(file, offset)


def test_changed_shape_of_an_empty_member_is_found(file):
    np.savez(file, empty=np.zeros((0, 3)))
    file.write_bytes(file.read_bytes().replace(b"(0, 3)", b"(0, 2)"))
    with pytest.raises(errors.DataLossError, match="tensor 'empty' is damaged"):
        tsckpt.load(file)


def test_other_members_and_a_header_in_utf_8(file):
    np.savez(file, a=[1])
    with zipfile.ZipFile(file, "a") as archive:
        with archive.open("b.npy", "w") as member:
            np.lib.format.write_array(member, np.arange(2), version=(3, 0))
        for name in "config.json", "folder/", "__MACOSX/._a.npy":
            archive.writestr(name, "")
    with pytest.warns(RuntimeWarning, match="no arrays are left out: 'config.json'"):
        assert_same(tsckpt.load(file), {"a": np.array([1]), "b": np.arange(2)})
    assert tools.verify(file).ok


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_a_dtype_that_we_lack_verifies_and_is_copied_to_another_npz(file, savez):
    odd = {"days": np.arange(6).reshape(2, 3).astype("M8[D]").T, "rows": np.ones(2, [("名", "f4")])}
    savez(file, **odd)
    assert tools.verify(file).ok
    tools.convert(file, copy := file.with_stem("copy"))
    assert_same(dict(np.load(copy)), odd)
    assert tools.diff(file, copy).same
    copy.write_bytes(copy.read_bytes().replace(odd["rows"].tobytes(), bytes(8)))
    assert tools.verify(copy).damaged == ["rows"]


def test_text_that_is_not_unicode_is_damage(file):
    np.savez(file, text=np.uint32([0x110000]).view("U1"))
    with pytest.raises(errors.DataLossError, match=r"'text' is damaged.*not Unicode"):
        tsckpt.load(file)
