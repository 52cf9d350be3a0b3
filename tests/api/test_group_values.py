"""Values in which the ranks of a group differ: each rank gets its own back."""

import collections
import copy
import os
import random
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tsckpt
from tests.states import Stateful, W, every_kind_of_state, exactly, on_all, on_ranks, rows
from tests.support import assert_same, flip_byte
from tsckpt import CheckpointManager, Piece, errors, ops
from tsckpt._formats.tensorflow.v2 import ranks
from tsckpt._kernels.encoding._crc32c import crc32c

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
LARGE = np.arange(300_000.0)
DIFFERING = ["best", "big", "items", "kind", "log", "recent", "seed", "small", "text"]


def state_of(rank):
    big = LARGE.copy()
    big[123_456] += rank
    return {
        "same": LARGE,
        "small": W + rank,
        "big": big,
        "log": [1] * rank,
        "seed": (rank + 1) << 99,
        "best": rank or None,
        "kind": [1.0, 1, True][rank % 3],
        "text": "ab"[: rank + 1],
        "items": [W + 1] * (3 - rank),
        "recent": collections.deque([W] * (rank + 1), 5),
    }


def save(path, size, state=state_of, **options):
    on_all(size, lambda group: tsckpt.save(path, state(group.rank), group=group, **options))


def data_bytes(path):
    return sum(map(os.path.getsize, tsckpt.open(path).files[1:]))


@pytest.mark.parametrize("object_graph", [False, True])
def test_each_rank_gets_its_own_and_a_lone_reader_rank_0s(path, object_graph):
    save(path, 3, object_graph=object_graph)
    tsckpt.save(f"{path}-alone", state_of(0), object_graph=object_graph)
    for rank, state in enumerate(on_all(3, lambda g: tsckpt.load(path, nested=True, group=g))):
        assert exactly(state) == exactly(state_of(rank))
    assert exactly(tsckpt.load(path, nested=True)) == exactly(state_of(0))
    assert_same(tsckpt.load(path), tsckpt.load(f"{path}-alone"))
    assert tsckpt.tools.verify(path).ok


def test_every_kind_of_load_gives_a_rank_its_own(path):
    def load(group):
        own = state_of(group.rank)
        tsckpt.save(f"{path}{group.rank}", own)
        assert_same(tsckpt.load(path, group=group), tsckpt.load(f"{path}{group.rank}"))
        assert_same(tsckpt.load(path, "big", group=group)["big"], own["big"])
        assert_same(tsckpt.load(path, like={"small": W}, group=group)["small"], own["small"])
        blank = copy.deepcopy(own) | {
            "big": 0 * LARGE,
            "small": 0 * W,
            "log": [],
            "seed": 0,
            "best": 7,
        }
        assert exactly(tsckpt.load(path, into=blank, group=group)) == exactly(own)

    save(path, 3)
    on_all(3, load)


plain = st.none() | st.integers(-1, 1) | st.just(2**70) | st.booleans() | st.sampled_from("ab")
leaves = plain | st.lists(st.integers(0, 1), max_size=2).map(np.array)
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.tuples(inner)
        | st.dictionaries(st.sampled_from(["a", "b", 3]), inner)
    ),
    max_leaves=6,
)


@settings(max_examples=150)
@given(st.lists(st.dictionaries(st.sampled_from("xy"), trees), min_size=2, max_size=4))
def test_any_states_come_back_exactly(tmp_path_factory, states):
    def work(group):
        tsckpt.save(path, states[group.rank], group=group, durable=False)
        return tsckpt.load(path, nested=True, group=group)

    path = tmp_path_factory.getbasetemp() / "generated" / "model"
    assert exactly(on_all(len(states), work)) == exactly(states)
    assert tsckpt.tools.verify(path).ok


def test_every_kind_of_value_may_be_on_one_rank_only(path):
    states = [{"x": None}, {"x": every_kind_of_state()}]
    save(path, 2, states.__getitem__)
    assert exactly(on_all(2, lambda g: tsckpt.load(path, nested=True, group=g))) == exactly(states)
    assert tsckpt.load(path) == {}


def test_generators_go_on_where_each_rank_left_them(tmp_path):
    def generators(seed):
        return {"python": random.Random(seed), "numpy": np.random.default_rng(seed)}

    def work(group):
        with CheckpointManager(tmp_path, 1, group=group) as manager:
            state = generators(group.rank)
            for step in range(3):
                expected = [one.random() for one in state.values()]
                manager.save(step, state, background=True)
            expected = [one.random() for one in state.values()]
            return [
                one.random() for one in manager.restore(into=generators(9)).values()
            ] == expected

    assert on_all(3, work) == [True] * 3


def test_an_objects_keys_are_its_own_even_if_it_now_has_another_ranks(path):
    def load(group):
        buffer, empty = Stateful({"seen": {0: 0 * W, 1: 0 * W}}), {}
        state = tsckpt.load(path, into={"buffer": buffer, "plain": empty}, group=group)
        return buffer.state, state["plain"]

    save(path, 2, lambda r: {"buffer": Stateful({"seen": {r: W + r}}), "plain": {r: "x"}})
    assert exactly(on_all(2, load)) == exactly([({"seen": {r: W + r}}, {r: "x"}) for r in (0, 1)])


def test_on_another_number_of_ranks_a_dict_that_gets_the_keys_of_all_is_named(path):
    save(path, 2, lambda r: {"buffer": Stateful({"seen": {r: r}}), "layers": {r: W + r}})
    tsckpt.load(path, into={"layers": {0: 0 * W, 1: 0 * W}})
    with pytest.warns(RuntimeWarning, match="values for 'buffer/seen', and"):
        state = tsckpt.load(path, into={"buffer": Stateful({"seen": {}})})
    assert state["buffer"].state == {"seen": {0: 0, 1: 1}}
    with pytest.warns(RuntimeWarning, match="values for 'buffer/seen', 'layers', and"):
        on_all(3, lambda group: tsckpt.load(path, nested=True, group=group))


def test_a_rank_may_ask_by_name_for_what_only_others_had(path):
    def load(group):
        other = f"layer{2 - group.rank}"
        return tsckpt.load(path, into={other: 0 * W, "big": 0}, group=group)

    save(path, 3, lambda rank: {f"layer{rank}": W + rank, **({} if rank else {"big": 2**70})})
    for rank, state in enumerate(on_all(3, load)):
        assert exactly(state) == exactly({f"layer{2 - rank}": W + 2 - rank, "big": 2**70})


def test_a_rank_that_had_none_of_the_versions_is_warned(path):
    save(path, 3, lambda rank: {"w": W + rank} if rank < 2 else {"other": 1})
    with pytest.warns(
        RuntimeWarning, match="'w', and since this rank now has other parts"
    ) as caught:
        states = on_all(3, lambda group: tsckpt.load(path, into={"w": 0 * W}, group=group))
    assert len(caught) == 1 and [state["w"][0, 0] for state in states] == [0, 1, 0]


def test_a_list_that_was_shorter_is_not_filled_from_another_rank(path):
    save(path, 2)
    for error in on_ranks(2, lambda g: tsckpt.load(path, into={"items": [0 * W] * 3}, group=g)):
        assert isinstance(error, errors.TensorNotFoundError) and "'items/2'" in str(error)


def test_ranks_that_agree_with_each_other_share_one_copy(path):
    save(path, 6, lambda rank: {"w": LARGE + rank % 2})
    assert data_bytes(path) == 2 * LARGE.nbytes
    for rank, state in enumerate(on_all(6, lambda group: tsckpt.load(path, group=group))):
        assert_same(state["w"], LARGE + rank % 2)


@pytest.mark.parametrize(
    "other",
    [
        -np.zeros(50_000),
        np.zeros(50_000, np.int64),
        np.zeros((2, 25_000)),
        np.eye(1, 100_000, 77_778)[0, ::2],
    ],
)
def test_replicas_differ_by_any_bit_and_by_dtype_and_shape(path, other):
    save(path, 2, lambda rank: {"w": other if rank else np.zeros(50_000)})
    assert_same(on_all(2, lambda group: tsckpt.load(path, group=group))[1]["w"], other)


def test_the_layout_in_memory_makes_no_difference(path):
    grid = np.arange(1_200_000.0).reshape(1000, -1)
    save(path, 2, lambda rank: {"w": np.asfortranarray(grid) if rank else grid})
    assert data_bytes(path) == grid.nbytes


def test_replicas_with_one_crc_are_told_apart(path):
    polynomial = np.frombuffer((0x105EC76F1).to_bytes(8, "little"), np.uint8)
    versions = [np.zeros(8, np.uint8), polynomial]
    assert crc32c(versions[0].tobytes()) == crc32c(versions[1].tobytes())
    save(path, 2, lambda rank: {"w": versions[rank]})
    assert_same(on_all(2, lambda group: tsckpt.load(path, group=group))[1]["w"], polynomial)


def test_replicas_of_a_piece_that_differ_are_never_mixed(path):
    def piece(rank, array):
        return {
            "w": Piece(array[rank % 2 * 3 :][:3].copy(), shape=W.shape, start=(rank % 2 * 3, 0))
        }

    def load(group):
        return tsckpt.load(path, into=piece(group.rank, 0 * W), group=group)["w"].array

    save(path, 4, lambda rank: piece(rank, W + 100 * (rank == 3)))
    assert [array[0, 0] for array in on_all(4, load)] == [0, 18, 0, 118]
    assert_same(tsckpt.load(path)["w"], W)
    assert tsckpt.tools.verify(path).ok
    assert "replicas of its slices differed" in str(
        on_ranks(4, lambda g: tsckpt.load(path, group=g))[0]
    )


@pytest.mark.parametrize("size", [1, 2, 4])
def test_on_another_number_of_ranks_all_get_rank_0s_and_one_warning(path, size):
    def load(group):
        blank = copy.deepcopy(state_of(0)) | {
            "big": 0 * LARGE,
            "small": 0 * W,
            "log": [7],
            "best": 7,
        }
        return tsckpt.load(path, into=blank, group=group)

    save(path, 3)
    with pytest.warns(RuntimeWarning, match="number of ranks has changed") as caught:
        states = on_all(size, load)
    assert exactly(states) == exactly([state_of(0)] * size)
    (text,) = {str(warning.message) for warning in caught}
    assert len(caught) == size and ", ".join(map(repr, DIFFERING)) + ", and" in text


def test_the_warning_names_only_what_is_loaded(path):
    save(path, 3)
    on_all(2, lambda group: tsckpt.load(path, into={"same": 0 * LARGE}, group=group))
    on_all(2, lambda group: tsckpt.load(path, "same", group=group))
    for options in {"names": "big"}, {"like": {"big": LARGE}}, {"into": {"big": 0 * LARGE}}:
        with pytest.warns(RuntimeWarning, match="values for 'big', and"):
            on_all(2, lambda group, options=options: tsckpt.load(path, group=group, **options))
    with pytest.warns(RuntimeWarning, match="'best', 'big'"):
        on_all(2, lambda group: tsckpt.load(path, nested=True, group=group))


def test_many_values_of_one_object_do_not_crowd_others_out_of_the_warning(path):
    save(path, 2, lambda rank: {"model": dict.fromkeys(range(50), rank), "rng": rank})
    with pytest.warns(RuntimeWarning, match="'model/0', .*'rng' and 41 more"):
        tsckpt.load(path, into={"model": {}, "rng": 0})


def test_damage_to_one_ranks_copy_is_found_and_all_fall_back(tmp_path):
    def train(group):
        manager = CheckpointManager(tmp_path, group=group)
        for step in 1, 2:
            manager.save(step, {"own": W + 10 * step + group.rank})

    on_all(2, train)
    flip_byte(tmp_path / "ckpt-2.data-00001-of-00002", 5)
    (problem,) = tsckpt.tools.verify(tmp_path).problems
    assert "'own' fails its checksum" in problem and "the copy of rank 1" in problem
    with warnings.catch_warnings(action="ignore"):
        states = on_all(2, lambda group: CheckpointManager(tmp_path, group=group).restore())
    assert [state["own"][0, 0] for state in states] == [10, 11]


def test_a_malformed_record_of_the_ranks_is_damage(path, monkeypatch):
    def load(group):
        return tsckpt.load(path, nested=True, group=group, threads=1)

    def state(rank):
        return {"w": Piece(W[:1] + rank, shape=(1, 6), start=(0, 0)), "seed": [None] * rank}

    save(path, 2, state)
    field, refusals = tsckpt._api.checkpoint.reader_of(tsckpt.open(path)).header.ranks, 0
    for position in range(len(field)):
        forged = field[:position] + bytes([field[position] ^ 0x41]) + field[position + 1 :]
        monkeypatch.setattr(ranks, "_encode", lambda *_, forged=forged: forged)
        save(path, 2, state, durable=False)
        with warnings.catch_warnings(action="ignore"):
            results = on_ranks(2, load)
        assert all(isinstance(one, dict | errors.CheckpointError) for one in results), results
        if isinstance(results[0], errors.DataLossError):
            refusals += 1
            assert not tsckpt.tools.verify(path).ok
        assert_same(tsckpt.load(path)["w"], W[:1])
    assert refusals > len(field) // 2


def test_the_commands_say_that_they_use_only_rank_0s(path):
    save(path, 2, lambda rank: {"w": W + rank})
    notes = [
        *tsckpt.tools.ls(path).notes,
        *tsckpt.tools.convert(path, f"{path}-copy").notes,
        *tsckpt.tools.diff(path, f"{path}-copy").notes,
    ]
    assert len(notes) == 3 and all("2 ranks saved different values for 'w'" in n for n in notes)


def test_a_merge_refuses_to_drop_other_ranks_values(path):
    save(path, 2, lambda rank: {"w": W + rank})
    with pytest.raises(errors.InvalidArgumentError, match="would keep only one"):
        ops.MergeV2Checkpoints([path], f"{path}-merged")
    on_all(2, lambda group: tsckpt.save(path, {"w": rows(group)}, group=group))
    ops.MergeV2Checkpoints([path], f"{path}-merged")
    assert_same(tsckpt.load(f"{path}-merged")["w"], W)
