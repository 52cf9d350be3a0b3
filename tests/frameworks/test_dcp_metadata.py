"""Distributed checkpoints whose `.metadata` contradicts itself or their chunks."""

import contextlib
import dataclasses
import pickle

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.distributed.checkpoint as dcp

import tsckpt
from tests.frameworks.support import since
from tsckpt import errors, tools

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

STATE = {"w0": torch.zeros(4, 2), "w1": torch.ones(4, 2), "n0": 5, "n1": 6}


@pytest.fixture
def folder(tmp_path):
    dcp.save(dict(STATE), checkpoint_id=tmp_path)
    return tmp_path


def index_of(metadata, name):
    return next(index for index in metadata.storage_data if index.fqn == name)


def sharing_a_place(name, other):
    def edit(metadata):
        places = metadata.storage_data
        places[index_of(metadata, name)] = places[index_of(metadata, other)]

    return edit


def with_size(size, chunk_size):
    def edit(metadata):
        tensor = metadata.state_dict_metadata["w0"]
        tensor.size, tensor.chunks[0].sizes = torch.Size(size), torch.Size(chunk_size)

    return edit


def with_a_dtype_that_tsckpt_lacks(metadata):
    tensor = metadata.state_dict_metadata["w0"]
    tensor.properties = dataclasses.replace(tensor.properties, dtype=torch.complex32)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (sharing_a_place("w0", "w1"), "'w0' and 'w1' in the same bytes"),
        (sharing_a_place("n0", "n1"), "'n0' and 'n1' in the same bytes"),
        (lambda metadata: metadata.state_dict_metadata.pop("w1"), "'w1' that it does not describe"),
        (lambda metadata: metadata.storage_data.pop(index_of(metadata, "w1")), "has no place"),
        (with_size((5, 2), (4, 2)), "'w0' is only partly stored"),
        (with_size((3, 2), (4, 2)), "'w0' is malformed"),
        (with_size((0, 2), (0, 2)), "not of the dtype and shape"),
    ],
)
def test_a_contradiction_is_damage(folder, edit, message):
    edit(metadata := pickle.loads((folder / ".metadata").read_bytes()))
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert message in tools.verify(folder).problems[0]
    with pytest.raises(errors.DataLossError, match=message):
        tsckpt.load(folder, nested=True)


def test_an_unknown_dtype_does_not_pass_if_the_chunk_has_a_known_one(folder):
    with_a_dtype_that_tsckpt_lacks(metadata := pickle.loads((folder / ".metadata").read_bytes()))
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert tools.verify(folder).damaged == ["w0"]


def test_empty_and_tied_tensors_are_no_contradiction(tmp_path):
    state = {"a": STATE["w1"], "tied": STATE["w1"], "empty": torch.ones(0, 3)}
    dcp.save(state, checkpoint_id=tmp_path)
    assert tools.verify(tmp_path).ok
    assert tsckpt.load(tmp_path)["empty"].shape == (0, 3)


def test_no_flipped_bit_changes_or_drops_a_value(folder):
    """A name that is pickled only once may change, as nothing contradicts that."""
    sound, loads = (folder / ".metadata").read_bytes(), 0
    for offset in range(len(sound)):
        for bit in 1, 4:
            damaged = sound[:offset] + bytes([sound[offset] ^ bit]) + sound[offset + 1 :]
            (folder / ".metadata").write_bytes(damaged)
            with contextlib.suppress(errors.CheckpointError):
                loaded = tsckpt.load(folder, nested=True)
                loads += 1
                assert len(loaded) == len(STATE)
                assert all(np.array_equal(loaded[n], STATE[n]) for n in loaded.keys() & STATE)
    assert 0 < loads < len(sound)


def test_verify_checks_the_other_members_of_a_chunk(folder):
    data = (file := folder / "__0_0.distcp").read_bytes()
    at = data.rindex(b"3\nPK")  # the version in the last archive
    file.write_bytes(data[:at] + b"7" + data[at + 1 :])
    assert tools.verify(folder).damaged == ["w1"]


@since(torch, "2.8")
def test_one_ranks_safetensors_do_not_pass_for_whole_tensors(tmp_path):
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True)
    dcp.save({"w": torch.ones(2)}, storage_writer=writer)
    (first,) = tmp_path.rglob("shard-00001-*")
    assert tsckpt.load(first)["w"].tolist() == [1, 1]
    second = first.with_name(first.name.replace("shard-00001", "shard-00002"))
    offsets = {"DCP_SHARDING_INFO": '{"w": {"saved_offsets": [2]}}'}
    safetensors.numpy.save_file({"w": np.ones(2, np.float32)}, second, offsets)
    assert len(tools.verify(tmp_path).checkpoints) == 2
    for file in first, second:
        assert tools.verify(file).ok
        with pytest.raises(errors.UnimplementedError, match="only one rank's pieces"):
            tsckpt.load(file)
        with pytest.raises(errors.UnimplementedError, match="only one rank's pieces"):
            tools.convert(file, tmp_path / "joined.safetensors")
