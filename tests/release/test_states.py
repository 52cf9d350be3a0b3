"""States of Python's own classes, as each release saved them, restore to the same values.

The functions in `SAMPLES` say what the stored files hold, so they must stay as they are.
"""

import collections
import dataclasses
import enum
import shutil
from typing import NamedTuple

import numpy as np
import pytest

import tsckpt
from tests.release.samples import each_release, format_of, saving
from tests.states import exactly, on_all
from tests.support import assert_same, save_steps

W = np.arange(6, dtype=np.float32).reshape(2, 3)


class Train(NamedTuple):
    params: np.ndarray
    ema: np.ndarray
    step: int


class Size(NamedTuple):
    width: int
    scale: float


class Averages(dict):
    updates = 0

    def state_dict(self):
        return {"items": dict(self), "updates": self.updates}

    def load_state_dict(self, state):
        self.update(state["items"])
        self.updates = state["updates"]


class Buffer(list):
    position = 0

    def state_dict(self):
        return {"items": list(self), "position": self.position}

    def load_state_dict(self, state):
        self[:], self.position = state["items"], state["position"]


@dataclasses.dataclass
class Config:
    w: np.ndarray
    rate: float

    def __post_init__(self):
        self.experts = 7  # no field


class Phase(enum.IntEnum):
    WARMUP = 1
    DECAY = 2


class Split(enum.StrEnum):
    TRAIN = "train"
    TEST = "test"


class Mode(str, enum.Enum):  # noqa: UP042 (its `str` is not its value)
    MIN = "min"
    MAX = "max"


class Colour(enum.Enum):
    RED = (1, 0)
    BLUE = (0, 1)


def zeros():
    return np.zeros_like(W)


def named_tuples():
    return {"train": Train(W, W + 10, 3), "size": Size(4, 0.5)}


def plain_values():
    return {
        "recent": collections.deque([0.5, 2, "é", None, (1, 2)], 8),
        "losses": collections.deque([0.5, 0.25, 0.125]),
        "stats": {"seen": 7, "rate": 0.1, "name": "a", "best": None, 3: True, "in": {"x": [1, 2]}},
    }


def subclasses():
    return {"averages": Averages(w=W, n=2), "ids": Buffer([1, 2, 3]), "rows": Buffer([W, W + 10])}


def enums():
    return {"phase": Phase.DECAY, "split": Split.TEST, "mode": Mode.MAX, "by": {Phase.DECAY: 0.5}}


def exported():
    return {"train": Train(W, W + 10, 3), "layers": [{"w": W}], "rate": 0.1, "best": None, 1: ()}


def by_name():
    (generator := np.random.default_rng(1)).spawn(1)
    plain = {"colour": Colour.BLUE, "by": {Colour.RED: 1}, "dtype": np.dtype("float16")}
    plain |= {"phases": [Phase.DECAY], "seen": {Phase.DECAY}}
    return plain | {"phase": Phase.DECAY, "size": Size(4, 0.5), "rng": generator}


def long_history():
    return {"losses": collections.deque(n / 2 for n in range(1000))}


def state_of_rank(rank):
    piece = tsckpt.Piece(W[rank % 2 :][:1] + (rank == 2), shape=W.shape, start=(rank % 2, 0))
    differing = {"own": W + rank % 2, "seed": (rank + 1) << 70, "log": [W] * rank}
    return {"same": W, "sliced": piece, "by_rank": {rank: rank}, **differing}


def save_by_three_ranks(folder):
    on_all(3, lambda group: tsckpt.save(folder / "state", state_of_rank(group.rank), group=group))


def save_a_run_that_went_back(folder):
    manager = save_steps(folder, [100, 200, 300])
    manager.pin(100)
    manager.restore(100)
    manager.save(110, {"step": 110})


PICKLED = {"w": W, 7: (None, b"\xff", "é", 2**70), "rates": [0.5, 1]}
SAMPLES = {
    "run_that_went_back": save_a_run_that_went_back,
    "ranks": save_by_three_ranks,
    "by_name": saving(by_name),
    "long_history": saving(long_history),
    "named_tuples": saving(named_tuples),
    "plain_values": saving(plain_values),
    "subclasses": saving(subclasses),
    "dataclass": saving(lambda: {"config": Config(W, 0.5)}),
    "enums": saving(enums),
    "pytorch_file": saving(lambda: PICKLED, "state.pt", format="pytorch"),
    "safetensors": saving(exported, "state.safetensors", metadata={"note": "é", "epoch": 3}),
}


def assert_nested(sample, expected):
    assert exactly(tsckpt.load(sample, nested=True)) == exactly(expected)


@each_release("ranks")
def test_each_ranks_own_values(sample):
    def load(group):
        expected = state_of_rank(group.rank)
        piece = expected.pop("sliced")
        blank = tsckpt.Piece(0 * piece.array, shape=piece.shape, start=piece.start)
        into = {
            "same": zeros(),
            "sliced": blank,
            "by_rank": {},
            "own": zeros(),
            "seed": 0,
            "log": [],
        }
        state = tsckpt.load(sample, into=into, group=group)
        assert_same(state.pop("sliced").array, piece.array)
        assert exactly(state) == exactly(expected)

    on_all(3, load)
    assert_nested(sample, state_of_rank(0) | {"sliced": W, "by_rank": {0: 0, 1: 1, 2: 2}})
    assert tsckpt.tools.verify(sample).ok


@each_release("named_tuples")
def test_named_tuples(sample):
    template = {"train": Train(zeros(), zeros(), 0), "size": Size(0, 0.0)}
    assert exactly(tsckpt.load(sample, into=template)) == exactly(named_tuples())
    assert_nested(sample, {"train": (W, W + 10, 3), "size": (4, 0.5)})
    assert list(tsckpt.open(sample)) == ["size/0", "size/1", "train/0", "train/1", "train/2"]


@each_release("plain_values")
@pytest.mark.parametrize("items", [[], [9.0]])
def test_deques_and_dicts_of_plain_values(sample, items):
    stats = {"seen": 0, "rate": 0.0, "name": "", "best": None, 3: False, "in": {"x": []}}
    template = {"recent": collections.deque(items, 8), "losses": collections.deque(items)}
    assert exactly(tsckpt.load(sample, into=template | {"stats": stats})) == exactly(plain_values())
    assert_nested(sample, plain_values())


@each_release("subclasses")
def test_subclasses_of_dict_and_list_with_a_state_dict(sample):
    template = {"averages": Averages(w=zeros(), n=0), "ids": Buffer()}
    restored = tsckpt.load(sample, into=template | {"rows": Buffer([zeros(), zeros()])})
    assert exactly(restored) == exactly(subclasses())
    items = {"averages": {"w": W, "n": 2}, "ids": [1, 2, 3], "rows": [W, W + 10]}
    if format_of(sample) >= 3:  # by their `state_dict()`
        counts = {"averages": "updates", "ids": "position", "rows": "position"}
        items = {key: {"items": items[key], count: 0} for key, count in counts.items()}
    assert_nested(sample, items)


@each_release("dataclass")
def test_a_dataclass_with_a_further_attribute(sample):
    restored = tsckpt.load(sample, into={"config": Config(zeros(), 0.0)})
    assert exactly(restored) == exactly({"config": Config(W, 0.5)})
    further = {"experts": 7} if format_of(sample) >= 3 else {}
    assert_nested(sample, {"config": {"w": W, "rate": 0.5} | further})


@each_release("enums")
def test_enums_of_integers_and_strings(sample):
    template = {"phase": Phase.WARMUP, "split": Split.TRAIN, "mode": Mode.MIN}
    restored = tsckpt.load(sample, into=template | {"by": {Phase.DECAY: 0.0}})
    assert exactly(restored) == exactly(enums())
    assert_nested(sample, {"phase": 2, "split": "test", "mode": "max", "by": {2: 0.5}})


@each_release("safetensors")
def test_a_safetensors_file_with_a_structure(sample):
    template = {"train": Train(zeros(), zeros(), 0), "layers": [{"w": (w := zeros())}]}
    restored = tsckpt.load(sample, into=template | {"rate": 0.0, "best": None, 1: ()})
    assert exactly(restored) == exactly(exported())
    assert_same(w, W)
    assert_nested(sample, exported() | {"train": (W, W + 10, 3)})
    assert tsckpt.open(sample).metadata == {"note": "é", "epoch": 3}


@each_release("by_name")
def test_enums_fields_and_a_generator_after_the_program_has_changed(sample):
    phase = enum.IntEnum("Phase", "DECAY WARMUP")
    size = collections.namedtuple("Size", "scale width")
    template = {"colour": Colour.RED, "by": {}, "dtype": None, "phase": phase.WARMUP}
    template |= {"phases": [], "seen": set(), "size": size(0, 0), "rng": np.random.default_rng()}
    restored, expected = tsckpt.load(sample, into=template), by_name()
    assert len({state.pop("rng").spawn(1)[0].random() for state in (restored, expected)}) == 1
    expected |= {"phase": phase.DECAY, "phases": [phase.DECAY], "seen": {phase.DECAY}}
    assert {key: exactly(restored[key]) for key in expected} == {
        key: exactly(value) for key, value in (expected | {"size": size(0.5, 4)}).items()
    }


@each_release("long_history")
def test_a_long_history(sample):
    assert_nested(sample, long_history())


@each_release("run_that_went_back")
def test_pins_and_abandoned_steps(sample, tmp_path):
    flags = [(one.step, one.pinned, one.abandoned) for one in tsckpt.tools.steps(sample).steps]
    assert flags == [
        (100, True, False),
        (110, False, False),
        (200, False, True),
        (300, False, True),
    ]
    shutil.copytree(sample, tmp_path / "run")
    assert save_steps(tmp_path / "run", [120], max_to_keep=2).steps() == [100, 110, 120]


@each_release("pytorch_file")
def test_a_state_in_pytorchs_format(sample):
    assert exactly(tsckpt.load(sample / "state.pt", nested=True)) == exactly(PICKLED)
