import os
import pickle
import re
import time

import numpy as np
import pytest

import tsckpt
from tests.support import assert_same, listing
from tsckpt import Piece, commit_parts, errors, save_part

W = np.arange(12.0).reshape(4, 3)


def rows(start, stop, array=W):
    return Piece(array[start:stop], shape=array.shape, start=(start, 0))


def test_commit_links_the_data_and_keeps_replicas_once(path):
    shared = {"step": 5, "replica": np.ones(50_000), "name": "run"}
    parts = [save_part(path, {"w": rows(i, i + 2), **shared}) for i in (0, 2, 2)]
    assert listing(path) == [".model.parts"]
    staged = {
        os.stat(f"{at}/{name}").st_ino
        for at, _, names in os.walk(os.path.dirname(path))
        for name in names
    }
    commit_parts(path, [*pickle.loads(pickle.dumps(parts)), parts[0], save_part(path, {})])

    assert_same(tsckpt.load(path), {"w": W, **shared, "name": np.array(b"run", object)})
    data = tsckpt.open(path).files[1:]
    assert {os.stat(file).st_ino for file in data} <= staged
    assert sum(map(os.path.getsize, data)) < 401_000
    assert len(listing(path)) == len(data) + 1
    assert len(pickle.dumps(parts[0])) < 1000  # index entries, but none of the 400 kB of data


def test_a_part_has_no_index_of_its_own_and_is_found_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    part = save_part("run/model", {"w": W})
    assert [file.name for file in tmp_path.rglob("*") if file.is_file()] == [
        "small.data-00000-of-00001"
    ]
    commit_parts((tmp_path / "run").rename(tmp_path / "moved") / "model", [part])
    assert_same(tsckpt.load("moved"), {"w": W})


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (rows(3, 4), r"'w' has a gap: no slice covers '2,1:-'"),
        (rows(1, 4), r"'w' has slices that overlap: '0,2:-' and '1,3:-'"),
        (rows(0, 2, W + 1), r"'w' \(slice 0,2:-\): two parts hold different values"),
        (rows(2, 4, W.astype("f4")), r"'w': this slice is of float32 \(4, 3\), but an earlier"),
        (rows(2, 5, np.ones((5, 3))), r"'w': this slice is of float64 \(5, 3\)"),
        (W, "'w': that name is taken"),
    ],
)
def test_unsound_parts_are_refused_and_the_old_checkpoint_stays(path, other, cause):
    tsckpt.save(path, {"old": 1})
    first = save_part(path, {"w": rows(0, 2)})
    with pytest.raises(errors.InvalidArgumentError, match=f"^{re.escape(path)}: .*{cause}"):
        commit_parts(path, [first, save_part(path, {"w": other})])
    assert tsckpt.load(path) == {"old": 1}
    commit_parts(path, [first, save_part(path, {"w": rows(2, 4)})])
    assert_same(tsckpt.load(path), {"w": W})


@pytest.mark.parametrize(("other", "cause"), [(6, "different values"), (5.0, "int64 .. in one")])
def test_ranks_that_disagree_on_a_whole_tensor_are_refused(path, other, cause):
    with pytest.raises(errors.InvalidArgumentError, match=f"'step': .*{cause}"):
        commit_parts(path, [save_part(path, {"step": 5}), save_part(path, {"step": other})])


def test_earlier_attempts_are_swept_and_later_parts_are_left(path):
    stale = save_part(path, {"stale": 0})
    for at, _, names in os.walk(os.path.dirname(path)):
        for name in names:
            os.utime(f"{at}/{name}", (1, 1))
    current, following = save_part(path, {"current": 1}), save_part(path, {"following": 2})
    commit_parts(path, [current])
    assert tsckpt.load(path) == {"current": 1}
    for used in stale, current:
        with pytest.raises(errors.NotFoundError, match="part 1 is not there"):
            commit_parts(path, [following, used])
    commit_parts(path, [following])
    assert listing(path) == ["model.data-00000-of-00001", "model.index"]


def test_a_missing_part_is_named_by_its_position_and_a_missing_file_by_its_tensor(path, tmp_path):
    first, elsewhere = (
        save_part(path, {"w": rows(0, 4), "step": 1}),
        save_part(f"{path}2", {"a": 1}),
    )
    with pytest.raises(errors.NotFoundError, match="part 3 is not there"):
        commit_parts(path, [first, save_part(path, {}), first, elsewhere])
    next(tmp_path.rglob("pieces.*")).unlink()
    with pytest.raises(errors.NotFoundError, match=r"pieces\.data.* missing; it holds tensor 'w'"):
        commit_parts(path, [first])


def test_failed_part_leaves_nothing(path):
    with pytest.raises(
        errors.InvalidArgumentError, match=f"^{re.escape(path)}: cannot save tensor 'bad'"
    ):
        save_part(path, {"w": rows(0, 2), "step": 1, "bad": object()})
    assert listing(path) == []


@pytest.mark.parametrize("parts", [[], [None]])
def test_commit_needs_receipts(path, parts):
    with pytest.raises(errors.InvalidArgumentError, match="receipts"):
        commit_parts(path, parts)


def test_part_that_is_still_being_written_is_spared(path):
    def slow():
        yield "w", np.ones(100_000)
        time.sleep(0.02)
        tsckpt.commit_parts(path, [tsckpt.save_part(path, {"w": 0})])

    tsckpt.commit_parts(path, [tsckpt.save_part(path, slow())])
    assert tsckpt.load(path)["w"].sum() == 100_000


def test_replicated_weights_are_kept_once_beside_each_ranks_own_state(path):
    weights = np.ones(100_000)
    tsckpt.commit_parts(path, [tsckpt.save_part(path, {"w": weights, r: r}) for r in range(4)])
    assert sum(map(os.path.getsize, tsckpt.open(path).files)) < 1.01 * weights.nbytes
