"""`convert` and `average` keep a state's tree spec and metadata."""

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
        ({"include": "model/*"}, {"model": MODEL}),
        ({"include": ["model/*", "seed"]}, {"model": MODEL, "seed": 2**99}),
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
    metadata, values = tools.convert(path, f"{path}.npz").notes
    assert metadata.endswith("{'n': [1], 'text': 'kept'}")
    assert values.endswith("left out: 'optimizer/groups/0/fused', 'seed'")
    (note,) = tools.convert(path, f"{path}1.npz", include="model/*").notes[1:]
    assert "holds no structure" in note


@pytest.mark.parametrize("max_shard_bytes", [None, 24])
def test_safetensors_keeps_all_of_it(path, max_shard_bytes):
    tsckpt.save(path, STATE, metadata={"n": [1], "text": "kept"})
    file = f"{path}.safetensors"
    (note,) = tools.convert(path, file, max_shard_bytes=max_shard_bytes).notes
    assert note.endswith("kept in the header, for all to read: 'seed'")
    assert exactly(tsckpt.load(file, nested=True)) == exactly(STATE)
    assert tsckpt.open(file).metadata == {"n": [1], "text": "kept"}


@pytest.mark.parametrize("format", ["v2", "npz"])
def test_a_pytorch_optimizer_is_stripped_with_its_settings(path, format):
    adam = {"state": {0: {"exp_avg": W}}, "param_groups": [{"lr": 0.1, "params": [0]}]}
    state = {"model": {"opt.state.w": W}, "optimizer_states": [adam], "disc": adam}
    if format == "v2":
        state["optimizer"] = {"inner": adam, "master_weights": [W]}
    tsckpt.save(old := f"{path}0.{format}", state)
    tools.convert(old, path, strip_optimizer=True)
    assert exactly(tsckpt.load(path, nested=True)) == exactly({"model": state["model"]})


def test_average_has_the_last_ones(path):
    for n in 1, 2:
        tsckpt.save(
            f"{path}{n}", {"w": W * n, "mixed": [n, 0.5], "seed": n << 99}, metadata={"n": n}
        )
    tools.average([f"{path}1", f"{path}2"], path)
    expected = {"w": W * 1.5, "mixed": [2, 0.5], "seed": 2 << 99}
    assert exactly(tsckpt.load(path, nested=True)) == exactly(expected)
    assert tsckpt.open(path).metadata == {"n": 2}
