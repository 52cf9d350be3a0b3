"""Named tuples, dataclasses, enums, generators and other containers, in a changed program."""

import array
import collections
import copy
import dataclasses
import enum
import functools
import logging
import random
import sys
import threading
import types
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pytest

import tsckpt
from tests.states import Stateful, exactly, on_ranks
from tests.support import flip_byte
from tsckpt import errors

W = np.arange(4.0)
Old = collections.namedtuple("Old", "params ema step")
New = collections.namedtuple("New", "step ema params")
PLACES = {  # each gives a state around a value, and the value in such a state
    "template": (lambda value: {"x": value}, lambda state: state["x"]),
    "object": (lambda value: Stateful({"x": value}), lambda state: state.state["x"]),
}


@pytest.fixture(params=PLACES)
def restored(request, path):
    """Saves one value, and restores it in the place of another."""
    around, within = PLACES[request.param]

    def restore(saved, template):
        tsckpt.save(path, around(saved), durable=False)
        return within(tsckpt.load(path, into=around(template)))

    return restore


def test_a_named_tuple_goes_by_its_fields(path, restored):
    expected = New(3, -W, W)
    assert exactly(restored(Old(W, -W, 3), New(0, 0 * W, 0 * W))) == exactly(expected)
    assert list(tsckpt.load(path)) == ["x/0", "x/1", "x/2"]
    assert exactly(tsckpt.load(path, like={"x": expected})["x"][1:]) == exactly((-W, W))
    assert exactly(restored(Old(W, -W, 3)._asdict(), New(0, 0 * W, 0 * W))) == exactly(expected)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [("params mean step", "no tensor 'x/mean'"), ("ema params", "'x/2': it is left over")],
)
def test_a_named_tuple_with_other_fields_is_refused(restored, fields, cause):
    kind = collections.namedtuple("Other", fields)
    with pytest.raises(errors.CheckpointError, match=cause):
        restored(Old(W, W, W), kind(*(0 * W for _ in kind._fields)))


def test_the_records_that_an_objects_list_has_gained_have_its_class(path):
    tsckpt.save(path, Stateful({"log": [Old(W, n, n) for n in range(3)]}))
    log = tsckpt.load(path, into=Stateful({"log": [New(0, 0, W)]})).state["log"]
    assert exactly(log) == exactly([New(n, n, W) for n in range(3)])


class Positioned:
    position = 0

    def state_dict(self):
        return {"items": self.base(self), "position": self.position}

    def load_state_dict(self, state):
        self.__init__(state["items"])
        self.position = state["position"]


@pytest.mark.parametrize("base", [list, dict, collections.deque, collections.UserDict, set])
def test_an_object_is_saved_by_its_state_dict_whatever_its_base_class(path, restored, base):
    kind = type("Buffer", (Positioned, base), {"base": staticmethod(base)})
    (saved := kind({"a": 1})).position = 2
    found = restored([saved], [target := kind()])
    assert found[0] is target and (target, target.position) == (saved, 2)
    tsckpt.save(path, saved)
    assert tsckpt.load(path, into=kind()).position == 2


@dataclasses.dataclass
class Config:
    width: int

    def __post_init__(self):
        self.lock, self.log, self.act = threading.Lock(), logging.getLogger(), lambda x: x
        self.scale = 1 / self.width

    @functools.cached_property
    def area(self):
        return self.width**2


def test_a_dataclass_keeps_its_further_attributes_but_no_resources_or_caches(path, restored):
    (saved := Config(4)).experts = [7]
    template = Config(2)
    assert (saved.area, template.area) == (16, 4)
    config = restored(saved, template)
    assert (config.width, config.scale, config.experts, config.area) == (4, 0.25, [7], 16)
    assert config.lock is template.lock
    assert list(tsckpt.load(path)) == ["x/experts", "x/scale", "x/width"]
    saved.started = object()
    with pytest.raises(errors.InvalidArgumentError, match=r"'x/started': .*not a tensor"):
        restored(saved, template)


def test_a_dataclass_that_has_lost_a_field_is_refused(restored):
    wider = dataclasses.make_dataclass("Wider", ["depth"], bases=(Config,))
    with pytest.raises(errors.InvalidArgumentError, match="'x/depth': it is left over"):
        restored(wider(4, 2), Config(2))


def test_a_dict_of_plain_values_takes_the_keys_that_it_gained(path, restored):
    saved = {"acc": 0.5, "loss": 1.0, "inner": {"a": 1, "b": None, 3: W}, "log": [{"n": 1}]}
    assert exactly(restored(saved, {"loss": 0, "inner": {"a": 0}})) == exactly(saved)
    assert tsckpt.load(path, into={"x": {"log": []}})["x"].keys() == saved.keys()
    tsckpt.save(path, saved)
    assert tsckpt.load(path, into={"loss": 0}) == {"loss": 1.0}
    with pytest.raises(errors.TensorNotFoundError, match="'inner/c'"):
        tsckpt.load(path, into={"inner": {"c": 0}})


def test_a_rank_does_not_gain_the_keys_of_the_others(path):
    def work(group):
        own = {"position": {group.rank: group.rank or None, "epoch": 1}}
        tsckpt.save(path, own, group=group)
        return tsckpt.load(path, into={"position": {group.rank: None}}, group=group) == own

    assert on_ranks(3, work) == [True] * 3


@pytest.mark.parametrize("make", [collections.deque, lambda items: dict(enumerate(items))])
@pytest.mark.parametrize(
    "items", [[0.5, -0.0], [1, True, 2.5, 2**63], ["é", "", b"\xff"], [2**70, 1]]
)
def test_plain_values_in_bulk_keep_their_types_and_their_names(path, restored, make, items):
    assert exactly(restored(make(items * 500), make(items[:1]))) == exactly(make(items * 500))
    assert "x/1" in tsckpt.open(path)


@pytest.mark.parametrize("value", [0.5, 7, True, "é", "x" * 200, b""])
@pytest.mark.parametrize("max_shard_bytes", [None, 3000])
def test_many_scalars_are_stored_as_any_tensor_is_and_checked(path, value, max_shard_bytes):
    def files(state, prefix):
        tsckpt.save(prefix, state, max_shard_bytes=max_shard_bytes, durable=False)
        return [Path(file).read_bytes() for file in tsckpt.open(prefix).files[1:]]

    log = collections.deque([value] * 1000)
    arrays = [np.array(value, object if isinstance(value, str | bytes) else None) for _ in log]
    assert files({"log": log}, path) == files({"log": arrays}, f"{path}-arrays")
    assert exactly(tsckpt.load(path, nested=True)["log"]) == exactly(log)
    assert tsckpt.open(path).verify() == []
    for offset in range(500, 506):
        flip_byte(file := tsckpt.open(path).files[1], offset)
        with pytest.raises(errors.DataLossError, match="'log/"):
            tsckpt.load(path, into={"log": None})
        flip_byte(file, offset)


Phase = enum.Enum("Phase", "WARM MAIN")
Rights = enum.Flag("Rights", "READ WRITE")
Level = enum.IntEnum("Level", "LOW HIGH")


@pytest.mark.parametrize(
    ("saved", "template"),
    [
        (Phase.MAIN, Phase.WARM),
        (Rights.READ | Rights.WRITE, Rights(0)),
        (Rights(0), Rights.READ),
        ([Phase.MAIN, None, Phase.WARM], [Phase.WARM]),
        ([Level.HIGH, Level.LOW], [Level.LOW]),
        ({Phase.WARM: 1, Phase.MAIN: 2}, {Phase.WARM: 0}),
        ({Phase.MAIN, "MAIN"}, {Phase.WARM}),
        ({"best": Phase.MAIN, "now": Phase.WARM}, {"best": None, "now": Phase.MAIN}),
        (np.dtype("float16"), np.dtype("int8")),
        (np.float16, np.int8),
    ],
    ids=lambda value: type(value).__name__,
)
def test_enums_and_dtypes_come_back(restored, saved, template):
    assert exactly(restored(saved, template)) == exactly(saved)


@pytest.mark.parametrize("base", [enum.Enum, enum.IntEnum])
def test_an_enum_goes_by_name_when_its_members_are_renumbered(restored, base):
    old, new = base("Kind", "A B C"), base("Kind", "C A")
    assert restored(old.C, new.A) is new.C
    for kind in list, set:
        assert exactly(restored(kind([old.C, old.A]), kind([new.A]))) == exactly(
            kind([new.C, new.A])
        )
    with pytest.raises(errors.InvalidArgumentError, match="'x': Kind has no member 'B'"):
        restored(old.B, new.A)


def test_an_enums_class_comes_only_from_the_template(path):
    tsckpt.save(path, {"phase": Phase.MAIN, "level": Level.HIGH, "keys": {Phase.WARM: 1}})
    plain = {"phase": "MAIN", "level": 2, "keys": {"WARM": 1}}
    assert exactly(tsckpt.load(path, nested=True)) == exactly(plain)
    assert __name__.encode() not in Path(f"{path}.index").read_bytes()
    assert tsckpt.load(path, into={"level": None}) == {"level": 2}
    with pytest.raises(errors.InvalidArgumentError, match=r"'Phase.MAIN'.* must come from into"):
        tsckpt.load(path, into={"phase": None})


GENERATORS = {
    "python": (random.Random, lambda rng: (rng.gauss(), rng.random())),
    "numpy": (np.random.default_rng, lambda rng: (rng.random(), rng.spawn(1)[0].random())),
    "legacy": (np.random.RandomState, lambda rng: rng.normal()),
    "bits": (np.random.Philox, lambda rng: rng.random_raw()),
}


@pytest.mark.parametrize(("new", "draw"), GENERATORS.values(), ids=GENERATORS)
def test_a_generator_goes_on_where_it_was(restored, new, draw):
    draw(saved := new(1))
    assert restored(saved, target := new(2)) is target
    assert draw(target) == draw(saved)


def test_a_generator_takes_its_own_kind_of_state_and_no_other(restored):
    python, numpy = random.Random(1), np.random.default_rng(1)
    assert restored(python.getstate(), random.Random()).random() == python.random()
    assert restored(numpy.bit_generator.state, np.random.default_rng()).random() == numpy.random()
    with pytest.raises(errors.InvalidArgumentError, match="no state for this Generator"):
        restored(np.random.Generator(np.random.MT19937()), numpy)


class Frozen(Sequence):
    def __init__(self, items):
        self.items = tuple(items)

    def __getitem__(self, index):
        return self.items[index]

    def __len__(self):
        return len(self.items)


@pytest.mark.parametrize("kind", [Frozen, collections.UserList])
@pytest.mark.parametrize(("saved", "live"), [([1, 2], []), ([W, 1], [0 * W, 0]), ([1, "a"], [0])])
def test_any_sequence_comes_back_in_its_class(restored, kind, saved, live):
    found = restored(kind(saved), kind(copy.deepcopy(live)))
    assert type(found) is kind and exactly(list(found)) == exactly(saved)


def test_an_array_of_the_standard_library(restored):
    assert restored(array.array("i", [1, 2]), array.array("i")) == array.array("i", [1, 2])


@pytest.mark.parametrize(
    "kind", [types.MappingProxyType, collections.UserDict, collections.ChainMap]
)
def test_any_mapping_comes_back_in_its_class(restored, kind):
    template = kind({"a": 0})
    found = restored(kind({"a": 1, "b": [2]}), template)
    assert isinstance(found, Mapping) and type(found) is kind and dict(found) == {"a": 1, "b": [2]}


@pytest.mark.parametrize("separator", "./")
def test_a_scope_of_flat_names_fills_a_container(path, separator):
    flat = {f"body{separator}{key}": value for key, value in {"w": W, "inner.n": 1}.items()}
    tsckpt.save(path, flat | {"bodyguard": W})
    body = tsckpt.load(path, into={"body": {"w": 0 * W, "inner": {"n": 0}}})["body"]
    assert exactly(body) == exactly({"w": W, "inner": {"n": 1}})
    assert exactly(tsckpt.load(path, into={"body": {}})) == exactly(
        {"body": {"inner.n": 1, "w": W}}
    )


class ReadOnly(dict):
    def __setitem__(self, *_):
        raise TypeError("it is read-only")

    clear = __setitem__


class Dotted(dict):
    def __init__(self, items):
        super().__init__(items)
        self.__dict__ = self


def test_subclasses_of_dict_that_are_read_only_or_have_their_items_as_attributes(path):
    tsckpt.save(path, {"w": W, "a": {"n": 1}, "b": {"n": 2}})
    state = tsckpt.load(path, into={"w": 0 * W, "a": ReadOnly(n=0), "b": Dotted({"n": 0})})
    assert (type(state["a"]), state["a"], state["b"].n) == (ReadOnly, {"n": 1}, 2)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (dataclasses.make_dataclass("Both", ["rate"], bases=(dict,))(1), "would be lost"),
        (functools.partial(np.dot, W), "partial is not a tensor"),
        (collections.UserString("a"), "UserString is not a tensor"),
    ],
)
def test_a_value_that_would_lose_something_is_refused(path, value, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        tsckpt.save(path, {"x": value})


def test_the_commands_go_by_a_named_tuples_fields(path):
    for name, value in {"a": Old(W, -W, 3), "b": New(3, -W, W), "c": New(W, -W, 3)}.items():
        tsckpt.save(path + name, {"x": value})
    assert tsckpt.tools.diff(f"{path}a", f"{path}b").same
    assert not tsckpt.tools.diff(f"{path}a", f"{path}c").same
    with pytest.raises(errors.InvalidArgumentError, match="another field"):
        tsckpt.tools.average([f"{path}a", f"{path}c"], path)


def test_a_framework_whose_import_is_blocked_counts_as_absent(path, monkeypatch):
    for name in [*sys.modules, "torch", "jax", "omegaconf"]:
        if name.partition(".")[0] in ("torch", "jax", "flax", "omegaconf"):
            monkeypatch.setitem(sys.modules, name, None)
    tsckpt.save(path, {"x": Stateful({"w": W}), "config": Config(2), "rates": [1.5]})
    state = tsckpt.load(path, into={"x": Stateful({}), "config": Config(1), "rates": []})
    assert exactly(state["x"].state) == exactly({"w": W})
