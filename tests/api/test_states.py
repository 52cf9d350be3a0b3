"""Any state comes back as it was: with `nested=True`, `into=` and `like=`."""

import argparse
import collections
import dataclasses
import datetime
import enum
import types
import warnings
from pathlib import PurePosixPath

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tsckpt
from tests.states import Stateful, every_kind_of_state, exactly
from tests.support import FIXTURES, V2_DTYPES, assert_same, flip_byte, random_tensor
from tsckpt import CheckpointManager, errors
from tsckpt._values.keys import name_of_key
from tsckpt.data import TensorSliceDataset

W = np.arange(12, dtype=np.float32).reshape(3, 4)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    first: object
    second: object = None


texts = st.text(st.characters(exclude_categories=()), max_size=4)  # with lone surrogates
numbers = st.booleans() | st.integers() | st.integers(-(2**200), 2**200) | st.floats()
keys = st.recursive(
    st.none() | numbers | st.text(max_size=3) | st.binary(max_size=2), st.tuples, max_leaves=2
)
arrays = st.builds(
    random_tensor, st.sampled_from(V2_DTYPES), st.sampled_from([(), (0,), (3,), (2, 2)])
)
leaves = st.one_of(
    *[st.none(), numbers, st.complex_numbers(), texts, st.binary(max_size=3), arrays],
    st.sampled_from([np.float32(0.1), np.uint64(2**63), np.int8(-1), np.True_]),
    st.builds(PurePosixPath, st.text("a./é", max_size=4)),
    st.sets(st.integers() | texts, max_size=3),
)


def dicts(values):
    """Of keys that give different names, also when joined with those of inner containers."""

    def name(pair):
        return name_of_key(pair[0]).partition("/")[0]

    return st.lists(st.tuples(keys, values), max_size=4, unique_by=name).map(dict)


def containers(values):
    lists, attributes = st.lists(values, max_size=4), st.dictionaries(st.sampled_from("ab"), values)
    return st.one_of(
        *[lists, lists.map(tuple), dicts(values), dicts(values).map(collections.OrderedDict)],
        lists.map(lambda items: collections.deque(items, 5)),
        attributes.map(lambda items: argparse.Namespace(**items)),
    )


def records(values):
    return containers(values) | st.builds(Record, values, values) | st.builds(Pair, values, values)


def blank(value):
    """The state that a program would have before it restores that one."""
    if isinstance(value, np.ndarray):
        return np.zeros_like(value)
    if isinstance(value, Record | argparse.Namespace):
        return type(value)(**blank(vars(value)))
    if isinstance(value, dict):
        return type(value)((key, blank(item)) for key, item in value.items())
    if isinstance(value, collections.deque):
        return collections.deque(map(blank, value), value.maxlen)
    if isinstance(value, list | tuple):
        return (
            Pair(*map(blank, value)) if isinstance(value, Pair) else type(value)(map(blank, value))
        )
    return None if value is None else type(value)()


@settings(max_examples=300)
@given(st.recursive(leaves, containers, max_leaves=12), st.booleans())
def test_a_generated_state_comes_back_with_no_template(path, value, object_graph):
    tsckpt.save(path, {"state": value}, durable=False, object_graph=object_graph)
    assert exactly(tsckpt.load(path, nested=True)) == exactly({"state": value})


@settings(max_examples=300)
@example(random_tensor("string", (2,)), False)
@given(st.recursive(leaves, records, max_leaves=12), st.booleans())
def test_a_generated_state_comes_back_into_a_blank_one(path, value, object_graph):
    state = {"plain": value, "object": Stateful({"inner": value})}
    tsckpt.save(path, state, durable=False, object_graph=object_graph)
    target = Stateful({"inner": blank(value)})
    restored = tsckpt.load(path, into={"plain": blank(value), "object": target})
    assert restored["object"] is target
    assert exactly(restored["plain"]) == exactly(target.state["inner"]) == exactly(value)


def by_writer(path, state):
    with tsckpt.Writer(path) as writer:
        for key, value in state.items():
            writer.add(key, value)


def in_the_background(path, state):
    with CheckpointManager(f"{path}-run") as manager:
        manager.save(1, state, background=True)
        state["constants"][4].add("later")
    tsckpt.tools.convert(f"{path}-run", path)


@pytest.mark.parametrize(
    "save",
    [
        tsckpt.save,
        by_writer,
        in_the_background,
        lambda path, state: tsckpt.save(path, iter(state.items())),
        lambda path, state: tsckpt.save(path, types.MappingProxyType(state), max_shard_bytes=8),
        lambda path, state: tsckpt.save(path, Stateful(state)),
        lambda path, state: tsckpt.commit_parts(
            path, [tsckpt.save_part(path, [pair]) for pair in state.items()]
        ),
    ],
)
def test_every_way_of_saving_records_the_structure(path, save):
    save(path, every_kind_of_state())
    assert exactly(tsckpt.load(path, nested=True)) == exactly(every_kind_of_state())
    assert tsckpt.open(path).verify() == []


def test_the_structure_does_not_show_among_the_tensors(path):
    tsckpt.save(path, {"a": {"w": W, "none": None, "big": 2**99, "empty": {}}}, metadata={"x": 1})
    assert_same(tsckpt.load(path), {"a/w": W})


def test_classes_of_the_program_come_back_as_plain_containers(path):
    tsckpt.save(path, Record(Pair(W, 1), collections.defaultdict(list, a=[1])))
    assert list(tsckpt.load(path)) == ["first/0", "first/1", "second/a"]
    assert exactly(tsckpt.load(path, nested=True)) == exactly(
        {"first": (W, 1), "second": {"a": [1]}}
    )


@pytest.mark.parametrize(
    "root", [[(W, W), (W, W)], ({"w": W}, 1), Pair(W, W), Pair((2, 2), (3, 3)), (Record(W), (3, 9))]
)
def test_a_sequence_of_containers_can_be_the_root(path, root):
    tsckpt.save(path, root)
    assert exactly(tsckpt.load(path, into=blank(root))) == exactly(root)


def test_any_other_iterable_is_still_a_stream_of_pairs(path):
    @dataclasses.dataclass
    class Source:
        def __iter__(self):
            yield "w", W

    for pairs in Source(), collections.deque([("w", W)]):
        tsckpt.save(path, pairs)
        assert_same(tsckpt.load(path), {"w": W})


def test_a_checkpoint_with_no_structure_is_nested_at_slashes(path):
    tsckpt.save(path, {"a/b": W, "a": {"c": [W]}, "d": 1, "d/e": W}, format="v1")
    expected = {"a": {"b": W, "c": {"0": W}}, "d": np.array(1), "d/e": W}
    assert exactly(tsckpt.load(path, nested=True)) == exactly(expected)
    tsckpt.save(path, {"/".join("x" * 5000): W}, format="v1")
    assert "x" in tsckpt.load(path, nested=True)


def test_names_choose_containers_too(path):
    tsckpt.save(path, {"a": {"w": W, "n": None}, "ab": W, "b": [W, W], "c/d": 1})
    loaded = tsckpt.load(path, ["a", "b/1", "c"], nested=True)
    assert exactly(loaded) == exactly({"a": {"w": W, "n": None}, "b": {1: W}, "c/d": 1})
    with pytest.raises(errors.TensorNotFoundError, match="did you mean 'ab'"):
        tsckpt.load(path, "abb", nested=True)


@pytest.mark.parametrize("value", [object(), len, datetime.date.min, Record])
def test_anything_else_is_refused_by_name_with_the_way_out(path, value):
    with pytest.raises(errors.InvalidArgumentError, match=r"'a/0/second': .*state_dict") as caught:
        tsckpt.save(path, {"a": [Record(1, value)]})
    assert caught.value.path == path


def test_a_set_of_anything_else_is_refused_too(path):
    with pytest.raises(errors.InvalidArgumentError, match=r"model: .*'a': a set .* date"):
        tsckpt.save(path, {"a": {datetime.date.min}})


@pytest.mark.parametrize("format", ["v1", "npz"])
@pytest.mark.parametrize("given", [dict, lambda state: iter(state.items())])
def test_a_format_with_no_structure_refuses_what_it_would_lose(tmp_path, format, given):
    with pytest.raises(errors.InvalidArgumentError, match=r"'a/b': .*only tensors.*use V2"):
        tsckpt.save(tmp_path / f"m.{format}", given({"w": W, "a": {"b": None}}), format=format)
    assert not list(tmp_path.iterdir())


def test_plain_values_give_way_to_whatever_was_saved(path):
    saved = {
        **{"best": 0.5, "loss": 0.25, "limit": None, "phase": Phase.SECOND, "mean": W},
        **{"history": [{"loss": 1.0}], "losses": [1.0, 2.0], "state": {0: {"m": W}}},
        "counts": collections.defaultdict(int, a=1),
        "arguments": argparse.Namespace(rate=1),
        "seen": collections.Counter(a=1, b=2),
    }
    fresh = {
        **{"best": None, "loss": 0, "limit": 5, "phase": Phase.FIRST, "mean": None},
        **{"history": [], "losses": [9.0], "state": {}},
        "counts": collections.defaultdict(int),
        "arguments": argparse.Namespace(),
        "seen": collections.Counter(a=0, c=0),
    }
    tsckpt.save(path, saved)
    assert exactly(tsckpt.load(path, into=fresh)) == exactly(saved)


def test_a_template_gives_the_types_where_none_are_recorded(path):
    def state(n):
        plain = {"step": n, "name": "x" * n, "betas": (n / 2, n / 4), "log": [{"n": n}]}
        return {**plain, "object": Stateful({"count": n, "w": W * n})}

    tsckpt.save(path, state(3), format="v1")
    restored = tsckpt.load(path, into=state(0) | {"none": None, "empty": {}})
    assert (restored.pop("none"), restored.pop("empty")) == (None, {})
    assert exactly(restored.pop("object").state) == exactly({"count": 3, "w": W * 3})
    assert exactly(restored) == exactly({k: v for k, v in state(3).items() if k != "object"})


def test_tensorflows_own_object_checkpoint_fills_a_number():
    assert tsckpt.load(FIXTURES / "tensorflow/objects", into={"save_counter": 0}) == {
        "save_counter": 1
    }


def test_one_error_lists_all_mismatches_before_anything_changes(path):
    saved = {"w": W, "record": Record(W, {"a": W, "b": W}), "layers": [W, W], "step": [1, 2]}
    tsckpt.save(path, saved | {"object": Stateful({"shape": W, "extra": 1}), "ignored": W})
    target = Stateful({"shape": np.zeros(3, np.float32), "lacking": 0})
    state = {
        **{"w": np.zeros_like(W), "record": Record(W.copy(), {"a": W.copy()}), "step": 0},
        **{"layers": [W.copy()], "object": target, "absent": None},
    }
    with pytest.raises(errors.CheckpointError) as caught:
        tsckpt.load(path, into=state)
    for cause in [
        *[f"{name!r}: it is left over" for name in ("record/second/b", "layers/1", "object/extra")],
        *[f"no tensor {name!r}" for name in ("object/lacking", "absent")],
        "'object/shape': it is stored as float32 (3, 4)",
        "'step': it is stored as int64 (2,)",
    ]:
        assert cause in str(caught.value)
    assert "ignored" not in str(caught.value) and "overwritten" not in str(caught.value)
    assert not state["w"].any() and not target.loads


class Phase(enum.IntEnum):
    FIRST, SECOND = 1, 2


@pytest.mark.parametrize(
    ("saved", "live", "cause"),
    [
        (Stateful([Stateful(1), Stateful(2)]), Stateful([Stateful(0)]), "'x/1': .*same object"),
        (Stateful([argparse.Namespace(first=1)]), Stateful([Record(1)]), "no tensor 'x/0/second'"),
        (argparse.Namespace(a=1, b={1}), argparse.Namespace(a=0), "'x/b': it is left over"),
        (3, Phase.FIRST, "'x': 3 is not a valid Phase"),
        ({1: {1}, "1": {2}}, {1: set(), "1": set()}, "into has 'x/1' twice"),
    ],
)
def test_what_would_be_lost_or_stale_is_refused(path, saved, live, cause):
    tsckpt.save(path, {"w": W, "x": saved})
    with pytest.raises(errors.CheckpointError, match=cause):
        tsckpt.load(path, into={"w": (target := np.zeros_like(W)), "x": live})
    assert not target.any()


def test_only_what_the_template_names_is_read(path):
    tsckpt.save(path, {"optimizer": W, "model": Stateful({"w": W})})
    flip_byte(f"{path}.data-00000-of-00001", 0)
    assert_same(tsckpt.load(path, into={"model": Stateful({})})["model"].state, {"w": W})


def test_an_objects_own_arrays_are_left_alone_and_its_plain_values_may_grow(path):
    def state(a, b, size, **counts):
        grown = {
            "recent": collections.deque([a] * (size + 1)),
            "buffer": W[:size],
            "log": [{}] * size,
        }
        return {"a": a, "b": b, "counts": collections.defaultdict(int, counts), **grown}

    tsckpt.save(path, Stateful(saved := state(W, W + 1, 2, x=1, y=2)))
    shared = np.zeros_like(W)
    target = Stateful(state(shared, shared, 0, x=0, z=0))
    assert tsckpt.load(path, into=target) is target and not shared.any()
    assert exactly(target.state) == exactly(saved)


def test_the_order_of_keys_within_an_objects_state_is_the_saved_one(path):
    tsckpt.save(path, Stateful({"cache": collections.OrderedDict(b=W, a=W)}))
    target = tsckpt.load(path, into=Stateful({"cache": collections.OrderedDict(a=W, b=W)}))
    assert list(target.state["cache"]) == ["b", "a"]


def test_an_object_within_an_objects_state_is_restored_too(path):
    tsckpt.save(path, {"outer": Stateful({"inner": Stateful([1, 2])})})
    outer = Stateful({"inner": (inner := Stateful([]))})
    tsckpt.load(path, into={"outer": outer})
    assert (outer.state, inner.state) == ({"inner": inner}, [1, 2])


def test_an_iterator_resumes_and_one_of_other_data_changes_nothing(path):
    def batches(seed):
        return iter(TensorSliceDataset(np.arange(20)).shuffle(seed).batch(2))

    next(saved := batches(0))
    tsckpt.save(path, {"w": W, "batches": saved})
    state = {"w": np.zeros_like(W), "batches": batches(1)}
    with pytest.raises(errors.InvalidArgumentError, match="different dataset"):
        tsckpt.load(path, into=state)
    assert not state["w"].any()
    assert_same(next(tsckpt.load(path, into={"batches": batches(0)})["batches"]), next(saved))


def test_no_value_of_a_damaged_step_reaches_an_object(tmp_path):
    manager = CheckpointManager(tmp_path)
    manager.save(1, {"object": Stateful({"state": {}}), "w": W})
    manager.save(2, {"object": Stateful({"state": {"new": 2}}), "w": W + 1})
    flip_byte(tsckpt.open(manager.path(2)).files[1], 20)
    state = {"object": Stateful({"state": {}}), "w": np.zeros_like(W)}
    with pytest.warns(RuntimeWarning, match="step 2 is not intact"):
        manager.restore(into=state)
    assert (state["object"].state, state["object"].loads) == ({"state": {}}, 1)
    assert_same(state["w"], W)


@pytest.mark.parametrize("empty", [{}, [], None, Stateful({})])
def test_an_empty_container_in_like_hides_nothing(path, empty):
    tsckpt.save(path, {"w": W, "state": {0: {"m": W, "v": W}}, "none": None, "big": 2**70})
    state = tsckpt.load(path, like={"w": W, "state": empty})["state"]
    assert exactly(state) == exactly({0: {"m": W, "v": W}})
    with warnings.catch_warnings(action="error"):
        like = {"none": None, "big": 0, "other": {}}
        assert tsckpt.load(path, like=like) == like | {"big": 2**70}


def test_like_takes_any_description_of_a_tensor_but_no_misspelt_none(path):
    tsckpt.save(path, {"w": W})
    spec = types.SimpleNamespace(shape=W.shape, dtype=W.dtype)
    assert_same(tsckpt.load(path, like={"w": spec}), {"w": W})
    with pytest.raises(errors.TensorNotFoundError):
        tsckpt.load(path, like={"typo": None})


def test_progress_counts_all_stages(path):
    tsckpt.save(path, {"w": W, "object": Stateful({"w": W}), "step": 1})
    calls, state = [], {"w": W.copy(), "object": Stateful({}), "step": 0}
    tsckpt.load(path, into=state, progress=lambda *call: calls.append(call))
    assert calls == [(56, 104), (104, 104)]
