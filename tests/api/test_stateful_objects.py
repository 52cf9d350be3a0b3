"""An object's `load_state_dict` decides what fits, and a refusal leaves nothing changed."""

import random

import numpy as np
import pytest

import tsckpt
from tests.states import Stateful, exactly, on_ranks
from tsckpt import errors

W = np.arange(4.0)


class Strict(Stateful):
    """Takes an older state, and refuses one only after it has changed."""

    def load_state_dict(self, state):
        self.state = {"mean": state["mean"], "count": state.get("count", 1)}
        if len(state["mean"]) > 5 or self.state["count"] < 0:
            raise ValueError("it cannot be")


def test_an_object_takes_whatever_its_load_state_dict_does(path):
    tsckpt.save(path, {"x": Stateful({"mean": np.ones(5, np.int8), "old": 0})})
    target = tsckpt.load(path, into={"x": Strict({"mean": W, "count": 0})})["x"]
    assert exactly(target.state) == exactly({"mean": np.ones(5, np.int8), "count": 1})


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ({"count": 1}, r"no tensor 'x/mean'.*raised KeyError"),
        ({"mean": np.ones(6), "count": 1}, r"stored as float64 \(6,\).*ValueError: it cannot be"),
        ({"mean": W, "count": -1}, "match: tensor 'x': its load_state_dict raised ValueError"),
    ],
)
def test_nothing_stays_changed_when_an_object_refuses(path, saved, cause):
    def state():
        strict = Strict({"mean": np.zeros(4), "count": 0})
        return {"w": 0 * W, "rng": random.Random(0), "first": Stateful([0]), "x": strict, "n": 0}

    others = {"w": W, "rng": random.Random(1), "first": Stateful([1]), "n": 1}
    tsckpt.save(path, others | {"x": Stateful(saved)})
    with pytest.raises(errors.CheckpointError, match=cause) as caught:
        tsckpt.load(path, into=(given := state()))
    assert "overwritten" not in str(caught.value) and not given["w"].any() and given["n"] == 0
    assert given["rng"].random() == random.Random(0).random() and given["first"].state == [0]
    assert exactly(given["x"].state) == exactly(state()["x"].state)


class Merging(Stateful):
    def load_state_dict(self, state):
        for key, value in state.items():
            if isinstance(self.state.get(key), np.ndarray):
                self.state[key][...] = value
            else:
                self.state[key] = value


def test_an_object_that_only_adds_to_its_state_is_put_back_too(path):
    tsckpt.save(path, {"a": {"w": W, "new": 1}, "b": {"count": 1}})
    with pytest.raises(errors.CheckpointError, match="KeyError") as caught:
        tsckpt.load(path, into={"a": (first := Merging({"w": 0 * W})), "b": Strict({})})
    assert exactly(first.state) == exactly({"w": 0 * W}) and "overwritten" not in str(caught.value)


@pytest.mark.parametrize(
    ("saved", "cause"),
    [({"a": W, "b": -W}, "shares memory"), ({"a": W, "b": W.astype("f4")}, "stored as float32")],
)
def test_an_object_may_not_copy_two_values_into_one_array_nor_cast(path, saved, cause):
    tsckpt.save(path, {"x": saved})
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        tsckpt.load(path, into={"x": Merging(dict.fromkeys("ab", shared := 0 * W))})
    assert not shared.any()


def test_one_generator_in_two_places_must_have_one_state(path):
    tsckpt.save(path, {"a": random.Random(1), "b": random.Random(1), "c": random.Random(2)})
    tsckpt.load(path, into=dict.fromkeys("ab", rng := random.Random()))
    with pytest.raises(errors.InvalidArgumentError, match="'c': into has the same object at 'a'"):
        tsckpt.load(path, into=dict.fromkeys("ac", rng))
    assert rng.random() == random.Random(1).random()


def test_a_refusal_on_one_rank_changes_nothing_on_any(path):
    def work(group):
        own = {"w": 0 * W, group.rank: Strict({"mean": W})}
        with pytest.raises(errors.InvalidArgumentError, match="it cannot be"):
            tsckpt.load(path, into=own, group=group)
        return own["w"].any(), len(own[group.rank].state["mean"])

    tsckpt.save(path, {"w": W, 0: {"mean": W[:3]}, 1: {"mean": np.ones(6)}})
    assert on_ranks(2, work) == [(False, 4)] * 2
