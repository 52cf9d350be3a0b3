"""A group's plan is reused while it fits, and what a rank does then does not grow with the job."""

import os
import pickle
import sys

import numpy as np
import pytest

import tsckpt
from tests.states import exactly, on_all
from tests.support import assert_same
from tsckpt import CheckpointManager, Piece
from tsckpt._core.collective import Collective
from tsckpt._save import assignment
from tsckpt._storage.local.filesystem import LocalFile

LARGE = np.arange(50_000.0)


def slices(group, count, fill=1):
    rows = np.full((1, 4), fill * (group.rank + 1))
    return {
        f"w{n}": Piece(rows.copy(), shape=(group.size, 4), start=(group.rank, 0))
        for n in range(count)
    }


@pytest.fixture
def plans(monkeypatch):
    """Has an item for each plan that rank 0 has made."""
    made, make = [], assignment.Assignment.__init__
    monkeypatch.setattr(assignment.Assignment, "__init__", lambda *call: made.append(make(*call)))
    return made


def save_each(tmp_path, size, states):
    """Saves `state(rank)` for each of the states as a step, and checks what comes back."""

    def work(group):
        with CheckpointManager(tmp_path, group=group) as manager:
            for step, state in enumerate(states):
                manager.save(step, state(group.rank), background=True)
            for step, state in enumerate(states):
                assert exactly(manager.restore(step, nested=True)) == exactly(state(group.rank))

    on_all(size, work)
    files = (tsckpt.open(tmp_path / f"ckpt-{step}").files[1:] for step in range(len(states)))
    return [sum(map(os.path.getsize, some)) // LARGE.nbytes for some in files]


def test_values_that_change_and_lists_that_grow_need_no_new_plan(tmp_path, plans):
    def at(step):
        return lambda rank: {
            "w": LARGE * step,
            "losses": [0.5] * (step + 1),
            "seed": (step + rank + 1) << 80,
            "position": step * rank + rank,
        }

    assert save_each(tmp_path, 3, list(map(at, range(4)))) == [1] * 4 and len(plans) == 1


def test_replicas_may_part_and_meet_again(tmp_path, plans):
    offsets = [(0, 0, 0), (0, 0, 0), (0, 0, 1), (0, 1, 2), (1, 0, 0), (0, 0, 0)]
    states = [lambda rank, o=o: {"a": LARGE + o[rank], "b": LARGE} for o in offsets]
    assert save_each(tmp_path, 3, states) == [2, 2, 3, 4, 3, 2] and len(plans) == 2


def test_a_change_of_layout_on_one_rank_makes_a_new_plan(tmp_path, plans):
    states = [
        lambda rank: {"a": LARGE},
        lambda rank: {"a": LARGE} | ({"b": -LARGE} if rank == 2 else {}),
        lambda rank: {"b": LARGE} if rank else {"a": LARGE},
    ]
    assert save_each(tmp_path, 3, states) == [1, 2, 2] and len(plans) == 3


def test_a_failed_plan_is_not_reused(path):
    def work(group):
        tsckpt.save(path, slices(group, 1), group=group)
        for _ in range(2):
            with pytest.raises(tsckpt.errors.InvalidArgumentError, match="has a gap"):
                tsckpt.save(path, slices(group, 2 - group.rank), group=group)
        tsckpt.save(path, slices(group, 1, fill=2), group=group)

    on_all(2, work)
    assert tsckpt.load(path)["w0"][:, 0].tolist() == [2, 4]


def test_a_repeated_save_blocks_for_a_few_bytes_a_rank(tmp_path, monkeypatch):
    def watched(ranks, message):
        if type(ranks) is Collective:  # and not a background save's
            sizes.append(len(pickle.dumps(message)))
        return send(ranks, message)

    def work(group):
        state = (
            slices(group, 200) | {f"same{n}": LARGE[:9] for n in range(200)} | {"own": group.rank}
        )
        with CheckpointManager(tmp_path, group=group) as manager:
            manager.save(1, state)
            group.allgather(sizes.clear())
            manager.save(2, state, background=True)

    sizes, send = [], Collective._send
    monkeypatch.setattr(Collective, "_send", watched)
    on_all(4, work)
    assert len(sizes) >= 3 * 4 and max(sizes) < 256


def test_a_group_with_gather_and_scatter_is_sent_nothing_by_allgather(path):
    class Rooted:
        def __init__(self, group):
            self.rank, self.size, self._exchange = group.rank, group.size, group.allgather

        def allgather(self, _):
            raise AssertionError

        def gather(self, message):
            everything = self._exchange(message)
            return None if self.rank else everything

        def scatter(self, messages):
            return self._exchange(messages)[0][self.rank]

    def work(group):
        tsckpt.save(path, {"own": group.rank}, group=(rooted := Rooted(group)))
        return tsckpt.load(path, nested=True, group=rooted)["own"]

    assert on_all(3, work) == [0, 1, 2]


def python_calls(call):
    calls = []
    sys.setprofile(lambda _, event, __: calls.append(1) if event == "call" else None)
    try:
        call()
    finally:
        sys.setprofile(None)
    return len(calls)


def test_a_restore_does_no_work_in_python_for_other_ranks_slices(tmp_path):
    def calls_for(count, size):
        def work(group):
            path, target = tmp_path / f"{count}-{size}", slices(group, count, fill=0)
            tsckpt.save(path, slices(group, count), group=group, durable=False)
            calls = python_calls(lambda: tsckpt.load(path, into=target, group=group))
            assert_same(target["w7"].array, slices(group, 8)["w7"].array)
            return calls

        return on_all(size, work)[1]

    few, many = (calls_for(60, size) - calls_for(10, size) for size in (2, 24))
    assert many < few + 2 * 50


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has direct I/O")
@pytest.mark.parametrize(
    ("parts", "is_direct"), [((0, 0), False), ((0, 1), True), ((None, None), False), (None, False)]
)
def test_what_several_ranks_read_goes_through_the_page_cache(path, monkeypatch, parts, is_direct):
    def load(group):
        if parts is None:
            return tsckpt.load(path, group=group)["w"].all()
        part, half = parts[group.rank], np.zeros((1, whole.shape[1]), np.uint8)
        into = 0 * whole if part is None else Piece(half, shape=whole.shape, start=(part, 0))
        tsckpt.load(path, into={"w": into}, group=group)
        return getattr(into, "array", into).all()

    tsckpt.save(path, {"w": (whole := np.ones((2, 17 << 20), np.uint8))}, durable=False)
    opened = []
    monkeypatch.setattr(LocalFile, "is_cached", lambda *_: False)
    monkeypatch.setattr(LocalFile, "direct", lambda file: opened.append(file))
    assert on_all(2, load) == [True] * 2 and len(opened) == 2 * is_direct
