"""Malformed tree specs, which tsckpt itself never writes."""

import json
import random
import sys

import numpy as np
import pytest

import tsckpt
from fuzz import targets
from tests.states import every_kind_of_state
from tsckpt import errors
from tsckpt._save.flatten import flatten
from tsckpt._values import tree_spec_json


def holding(node):
    return {"kind": "dict", "keys": ["w"], "children": [node]}


def save_with(monkeypatch, path, tree_spec, array):
    data = tree_spec if isinstance(tree_spec, bytes) else json.dumps(tree_spec).encode()
    monkeypatch.setattr(tree_spec_json, "encode", lambda _: data)
    tsckpt.save(path, {"w": array})


@pytest.mark.parametrize(
    "tree_spec",
    [
        b"{",
        b"\xff",
        pytest.param(b"[" * 100_000, id="deep"),
        {"value": 1},
        {"kind": "os.system", "keys": []},
        {"kind": "dict", "keys": ["absent"]},
        {"kind": "dict", "keys": ["w", "w"]},
        {"kind": "dict", "keys": [["set"]], "children": [{"value": 1}]},
        {"kind": "list", "children": [{"tensor": "w", "form": "array"}] * 2},
        {"kind": "deque", "children": [{"value": 1}], "maxlen": 0},
        {"kind": "namespace", "keys": [1], "children": [{"value": 1}]},
        {
            "kind": "dict",
            "keys": ["x" * 10**6],
            "children": [{"kind": "list", "children": [{"value": 1}] * 1000}],
        },
        {"kind": "list", "each": "int", "length": 10**12},
        {"kind": "dict", "keys": ["w"], "each": ["list", "int"]},
        {"kind": "dict", "keys": ["w"], "fields": ["w"]},
        {"kind": "dict", "keys": ["w"], "parameters": [[1]]},
        holding({"kind": "tuple", "children": [], "fields": ["a"]}),
        holding({"value": 1, "form": "torch.dtype"}),
        holding("torch:os.system"),
        holding("eval"),
        holding(["list", "torch"]),
        holding({"value": ["module", "os"]}),
        holding({"value": ["range", 1, 2, 0]}),
        holding({"value": ["set", *(i * sys.hash_info.modulus for i in range(200))]}),
    ],
)
def test_a_malformed_one_is_damage_that_spares_the_tensors(monkeypatch, path, tree_spec):
    save_with(monkeypatch, path, tree_spec, 1)
    with pytest.raises(errors.DataLossError, match=r"model\.index: its structure is malformed"):
        tsckpt.load(path, nested=True)
    assert len(tsckpt.open(path).verify()) == 1
    assert tsckpt.load(path) == {"w": 1}


@pytest.mark.parametrize(
    ("leaf_type", "array"),
    [
        ("str", np.array(2**40)),
        ("bytearray", np.array(2**40)),
        ("int", np.ones(2)),
        (["list", "int", "int"], np.ones(3)),
        (["list", ["list"]], np.empty((2**40, 0))),
    ],
)
def test_a_leaf_type_that_its_tensor_does_not_have_is_damage(monkeypatch, path, leaf_type, array):
    save_with(monkeypatch, path, holding(leaf_type), array)
    with pytest.raises(errors.DataLossError, match="'w': it is not what the structure says"):
        tsckpt.load(path, nested=True)


@pytest.mark.parametrize("node", [{"value": 1}, {"kind": "list", "children": [{"value": 1}]}])
def test_no_tensor_is_hidden_by_it(monkeypatch, path, node):
    save_with(monkeypatch, path, holding(node), np.array(7))
    assert tsckpt.load(path, nested=True)["w"] == 7


def test_swapped_parts_never_raise_anything_else(tmp_path):
    sound, rng = (
        tree_spec_json.encode(flatten(every_kind_of_state(), "").tree_spec),
        random.Random(0),
    )

    def places(value):
        keys = value if isinstance(value, dict) else range(len(value))
        for key in keys:
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    for _ in range(400):
        tree = json.loads(sound.decode("utf-8", "surrogatepass"))
        (one, key), (other, other_key) = rng.sample(list(places(tree)), 2)
        one[key] = json.loads(json.dumps(other[other_key]))
        with targets.allow_errors():
            targets.tree_spec(tmp_path, json.dumps(tree).encode())
