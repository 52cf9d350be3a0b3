"""The fuzzer would find nothing if its inputs never got past the first check."""

from pathlib import Path

import pytest

import tsckpt
from fuzz import targets
from tests.support import flip_byte


def test_starting_inputs_are_sound(tmp_path, monkeypatch):
    inputs = list(targets.starting_inputs(tmp_path))
    targets.disable_checksums(monkeypatch.setattr)
    assert {data[0] for data in inputs} == set(range(len(targets.TARGETS)))
    for data in inputs:
        targets.TARGETS[data[0]](tmp_path, data[1:])


def test_altered_files_get_past_the_checksums(path, monkeypatch):
    tsckpt.save(path, {"w": [b"a"]})
    flip_byte(index := Path(f"{path}.index"), index.read_bytes().rindex(b"w\x08"))  # the name
    flip_byte(f"{path}.data-00000-of-00001", 1)  # the checksum of the lengths
    with pytest.raises(tsckpt.errors.DataLossError):
        tsckpt.load(path, verify=False)
    targets.disable_checksums(monkeypatch.setattr)
    assert [array.tolist() for array in tsckpt.load(path).values()] == [[b"a"]]
