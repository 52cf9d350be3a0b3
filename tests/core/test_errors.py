import copy
import os
import pickle

import numpy as np
import pytest

import tsckpt
from tests.support import flip_byte
from tsckpt import Piece, errors, ops, tools

W = np.arange(4.0)
DATA = ".data-00000-of-00001"


def read_damaged(path):
    flip_byte(path + DATA, 0)
    tsckpt.load(path)


def read_without_the_data(path):
    os.remove(path + DATA)
    tsckpt.load(path)


@pytest.mark.parametrize(
    ("call", "ending", "tensor", "reason"),
    [
        (read_damaged, DATA, "w", "fails its checksum (bytes 0-32)"),
        (read_without_the_data, DATA, "w", "this file is missing"),
        (lambda path: tsckpt.load(path, "{zzz}"), "", "{zzz}", "there is no tensor '{zzz}'"),
        (lambda path: tsckpt.open(path)["w"][9], "", "w", "index 9 is out of range"),
        (lambda path: tsckpt.load(path, like={"w": 1}), "", "w", "it is stored as float64"),
        (lambda path: tsckpt.save(path, {"a: b": object()}), "", "a: b", "a value of type object"),
        (lambda p: tsckpt.save(p, {"g": Piece(W, shape=[5], start=[0])}), "", "g", "has a gap"),
        (lambda path: ops.RestoreV2(path, ["w"], [""], ["int8"]), "", "w", "is float64, not int8"),
        (lambda path: tools.show(path, "w", 9), "", "w", "index 9 is out of range"),
        (lambda path: tsckpt.open(f"{path}2"), "2", None, "there is no such checkpoint"),
    ],
)
def test_errors_carry_their_facts_also_when_copied(path, call, ending, tensor, reason):
    tsckpt.save(path, {"w": W})
    with pytest.raises(errors.CheckpointError) as caught:
        call(path)
    for error in caught.value, copy.copy(caught.value), pickle.loads(pickle.dumps(caught.value)):
        assert (type(error), error.path, error.tensor) == (caught.type, path + ending, tensor)
        assert error.reason.startswith(reason)
        assert str(error) == error.args[0]
        assert str(error).startswith(f"{error.path}: ") and error.reason in str(error)
        assert tensor is None or f"tensor {tensor!r}" in str(error)


def test_errors_can_be_raised_as_tensorflows_are():
    error = errors.CheckpointNotFoundError("gone")
    assert (str(error), error.path, error.tensor, error.reason) == ("gone", None, None, "gone")
    assert errors.DataLossError(None, None, "bad").args == (None, None, "bad")


def test_tools_speak_of_arguments_and_not_of_flags(path):
    tsckpt.save(path, {"w": W}, object_graph=True)
    with pytest.raises(FileExistsError, match="force=True"):
        tools.convert(path, path)
    assert "plain_names=True" in tools.convert(path, f"{path}.safetensors").notes[-1]
