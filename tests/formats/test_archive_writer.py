import struct
import zipfile

import numpy as np
import pytest

import tsckpt
from tests.support import assert_same, random_tensor
from tsckpt._formats import archive_writer

TENSORS = {
    "empty": np.zeros((0, 3)),
    "é": random_tensor("int8", (7,)),
    "large": random_tensor("float32", (1500, 1001)).T,
    "after": random_tensor("float64", (300,)),
}


@pytest.fixture(params=["zip", "zip64"])
def limits(request, monkeypatch):
    if request.param == "zip64":
        monkeypatch.setattr(archive_writer, "_ZIP64_SIZE", 1000)


@pytest.mark.parametrize(("name", "format"), [("a.npz", None), ("a.pt", "pytorch")])
def test_members_are_aligned_and_followed_by_their_crcs(tmp_path, limits, name, format):
    tsckpt.save(path := tmp_path / name, TENSORS, format=format)
    content = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        for info in archive.infolist():
            sizes = struct.unpack_from("<HH", content, info.header_offset + 26)
            start = info.header_offset + 30 + sum(sizes)
            assert start % 64 == 0
            layout = "<4sIQQ" if info.file_size >= archive_writer._ZIP64_SIZE else "<4sIII"
            descriptor = struct.unpack_from(layout, content, start + info.file_size)
            assert descriptor == (b"PK\x07\x08", info.CRC, info.file_size, info.file_size)
    assert_same(tsckpt.load(path), TENSORS)


def test_more_members_than_16_bits_can_count(tmp_path):
    tensors = {str(i): np.int32([i]) for i in range(66_000)}
    tsckpt.save(tmp_path / "a.npz", tensors, durable=False)
    with np.load(tmp_path / "a.npz") as archive:
        assert (len(archive), archive["65999"][0]) == (66_000, 65_999)
