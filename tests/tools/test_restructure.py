"""`convert` and `average` carry a state's structure and metadata along."""

import numpy as np
import pytest

import tsckpt
from tests.states import exactly
from tsckpt import tools

W = np.arange(3.0)
MODEL = {"enc.w": W, "layers": [W + 1, W + 2]}
OPTIMIZER = {"state": {0: {"m": W}}, "groups": [{"betas": (0.5, 0.25), "fused": None}]}
STATE = {"model": MODEL, "optimizer": OPTIMIZER, "seed": 2**99}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, STATE),
        ({"cast": "float64", "max_shard_bytes": 8}, STATE),
        ({"include": "model/*"}, {"model": MODEL, "seed": 2**99}),
        ({"exclude": "*/layers/0"}, STATE | {"model": {"enc.w": W, "layers": {1: W + 2}}}),
        ({"rename": {"^optimizer": "a/b"}}, {"model": MODEL, "seed": 2**99, "a": {"b": OPTIMIZER}}),
        ({"rename": {"^model/": ""}}, {"optimizer": OPTIMIZER, "seed": 2**99, **MODEL}),
        ({"rename": {"enc": "in"}}, STATE | {"model": {"layers": MODEL["layers"], "in.w": W}}),
    ],
)
@pytest.mark.parametrize("object_graph", [False, True])
def test_convert(path, options, expected, object_graph):
    tsckpt.save(old := f"{path}0", STATE, metadata={"n": [1]}, object_graph=object_graph)
    assert tools.convert(old, path, **options).notes == []
    assert exactly(tsckpt.load(path, nested=True)) == exactly(expected)
    assert tsckpt.open(path).metadata == {"n": [1]}


def test_notes_say_what_another_format_loses(path):
    tsckpt.save(path, STATE, metadata={"n": [1], "text": "kept"})
    metadata, values = tools.convert(path, file := f"{path}.safetensors").notes
    assert metadata.endswith("{'n': [1]}") and "['optimizer/groups/0/fused', 'seed']" in values
    assert tsckpt.open(file).metadata == {"text": "kept"}


def test_average_has_the_last_ones(path):
    for n in 1, 2:
        tsckpt.save(
            f"{path}{n}", {"w": W * n, "mixed": [n, 0.5], "seed": n << 99}, metadata={"n": n}
        )
    tools.average([f"{path}1", f"{path}2"], path)
    expected = {"w": W * 1.5, "mixed": [1.5, 0.5], "seed": 2 << 99}
    assert exactly(tsckpt.load(path, nested=True)) == exactly(expected)
    assert tsckpt.open(path).metadata == {"n": 2}
