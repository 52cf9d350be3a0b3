"""Whatever stops a writer, and whenever, one whole generation is left."""

import errno
import itertools
import os
import shutil

import numpy as np
import pytest

import tsckpt
from tests.safety.crashes import OPERATIONS, Watcher, write_state
from tsckpt import errors, ops
from tsckpt._formats.tensorflow import files
from tsckpt._storage.local.filesystem import LocalFileSystem

OLD, NEW, NEWER = 1, 2, 3
NAMES = ["a", "b", "c"]


def tensors(generation):
    return {name: np.full(4, generation, np.float32) for name in NAMES}


def saver(**options):
    return lambda path, generation: tsckpt.save(path, tensors(generation), threads=1, **options)


def stream_v1(path, generation):
    tsckpt.save(path, iter(tensors(generation).items()), format="v1", threads=1)


def rewrite(path, generation):
    with tsckpt.open(path) as source:
        tsckpt.save(path, ((name, t[...] * 0 + generation) for name, t in source.items()))


def merge(path, generation):
    parts = [path.parent.with_name("parts") / name for name in ("ab", "c")]
    with pytest.MonkeyPatch.context() as unwatched:
        for (owner, name), method in UNWATCHED.items():
            unwatched.setattr(owner, name, method)
        for part in parts:
            tsckpt.save(
                part, {name: tensors(generation)[name] for name in part.name}, durable=False
            )
    ops.MergeV2Checkpoints(parts, path)


WRITERS = {
    "v2": saver(),
    "v2x2": saver(max_shard_bytes=32),
    "v1": saver(format="v1"),
    "v1x2": saver(format="v1", max_shard_bytes=32),
    "v1x3": saver(format="v1", max_shard_bytes=16),
    "merge": merge,
    "stream_v1": stream_v1,
    "rewrite": rewrite,
}
LAYOUTS = ["v2", "v2x2", "v1", "v1x2"]
CHANGES = [
    *itertools.product([None, *LAYOUTS], [*LAYOUTS, "merge"]),
    *[("v1x2", "v1x3"), ("v1x3", "v1x2"), ("v1", "stream_v1"), ("v2", "rewrite")],
]
UNWATCHED = {
    (owner, name): getattr(owner, name) for owner in OPERATIONS for name in OPERATIONS[owner]
}


def generation_at(path):
    """None if there is no checkpoint. A mixed or damaged one fails."""
    if not files.find(LocalFileSystem("/"), str(path)):
        return None
    loaded = tsckpt.load(path)
    assert list(loaded) == NAMES
    generations = set(np.concatenate(list(loaded.values())).tolist())
    assert len(generations) == 1
    return generations.pop()


def generations_for_tensorflow(tf, path):
    """TensorFlow finds V1 shards only by a pattern with their count."""
    found = set()
    for prefix in str(path), *(f"{path}-?????-of-{count:05}" for count in (2, 3, 4)):
        try:
            restored = tf.raw_ops.RestoreV2(
                prefix=prefix,
                tensor_names=NAMES,
                shape_and_slices=[""] * 3,
                dtypes=[tf.float32] * 3,
            )
        except tf.errors.NotFoundError:
            continue
        (generation,) = set(np.concatenate(restored).tolist())
        found.add(generation)
    return found or {None}


@pytest.fixture
def each(tmp_path):
    """Puts states on disk one at a time, and gives the prefix in each."""

    def each(states):
        for state in sorted(states, key=sorted):
            shutil.rmtree(tmp_path / "state", ignore_errors=True)
            write_state(tmp_path / "state", state)
            yield tmp_path / "state/model"

    return each


@pytest.fixture
def start(tmp_path):
    """Makes a folder with the old generation in it, and gives the prefix."""

    def start(old):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        (tmp_path / "run").mkdir()
        if old:
            WRITERS[old](tmp_path / "run/model", OLD)
        return tmp_path / "run/model"

    return start


def watch(path, new, generation=NEW, **options):
    with Watcher(path.parent, **options) as watcher:
        WRITERS[new](path, generation)
    return watcher


def check_crashes(each, watcher, old):
    states = watcher.killed_states | watcher.power_loss_states
    assert set(map(generation_at, each(states))) == {old and OLD, NEW}
    assert set(map(generation_at, each(watcher.final_power_loss_states))) == {NEW}


@pytest.mark.parametrize(("old", "new"), CHANGES)
def test_kill_or_power_loss_at_any_step(start, each, old, new):
    check_crashes(each, watch(start(old), new), old)


@pytest.mark.parametrize(("old", "new"), CHANGES)
def test_tensorflow_reads_what_a_crash_leaves(tf, start, each, old, new):
    watcher = watch(start(old), new)
    states = watcher.killed_states | watcher.power_loss_states
    found = set().union(*(generations_for_tensorflow(tf, path) for path in each(states)))
    assert found == {old and OLD, NEW}


@pytest.mark.parametrize(("old", "new"), [("v2", "v2"), ("v2x2", "merge"), ("v1", "v1")])
def test_every_sync_is_needed(start, each, old, new):
    syncs = [i for i, name in enumerate(watch(start(old), new).calls) if "sync" in name]
    assert len(syncs) >= 2
    for skipped in syncs:
        watcher = watch(start(old), new, interfere=lambda i, _, do, n=skipped: i == n or do())
        with pytest.raises((AssertionError, errors.CheckpointError)):
            check_crashes(each, watcher, old)


@pytest.mark.parametrize("layout", ["v2", "v1x2"])
def test_next_save_after_a_kill_is_as_safe_and_sweeps_up(tmp_path, start, each, layout):
    clean = sorted(os.listdir(start(layout).parent))
    for state in sorted(watch(start(layout), layout).killed_states, key=sorted):
        shutil.rmtree(tmp_path / "run")
        write_state(tmp_path / "run", state)
        path = tmp_path / "run/model"
        left, watcher = generation_at(path), watch(path, layout, NEWER)
        assert sorted(os.listdir(path.parent)) == clean
        visible = {frozenset(f for f in s if ".tsckpt" not in f[0]) for s in watcher.killed_states}
        assert set(map(generation_at, each(visible))) == {left, NEWER}


def disk_full(operation):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def ctrl_c(operation):
    operation()
    raise KeyboardInterrupt


@pytest.mark.parametrize("fault", [disk_full, ctrl_c])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        *[(None, "v2"), ("v2", "v2"), ("v2", "v1"), ("v1", "v2x2"), ("v2x2", "merge")],
        *[("v1", "stream_v1"), ("v1x2", "v1x2")],
    ],
)
def test_failure_of_any_step_leaves_the_old_checkpoint_and_no_debris(start, each, old, new, fault):
    before, calls = sorted(os.listdir(start(old).parent)), watch(start(old), new).calls
    last_step = max(i for i, name in enumerate(calls) if name in ("rename", "sync_folder"))
    states = set()
    for failing in range(len(calls)):
        path, raised = start(old), False
        with Watcher(
            path.parent, lambda i, _, do, n=failing: fault(do) if i == n else do()
        ) as watcher:
            try:
                WRITERS[new](path, NEW)
            except (OSError, KeyboardInterrupt):
                raised = True
        states |= watcher.power_loss_states
        if raised and (fault is disk_full or failing <= last_step):
            assert (generation_at(path), sorted(os.listdir(path.parent))) == (
                old and OLD,
                before,
            ), calls[failing]
        else:  # only the clearing up was hit, or the lock, which a save can do without
            assert failing > last_step or calls[failing] in ("open_lock", "try_lock")
            assert generation_at(path) in ({NEW} if not raised else {old and OLD, NEW})
            assert fault is disk_full or not any(
                ".tsckpt" in name for name in os.listdir(path.parent)
            )
    assert set(map(generation_at, each(states))) == {old and OLD, NEW}


def test_file_system_without_hard_links_or_locks(start, each, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EOPNOTSUPP, "not supported")

    monkeypatch.setattr(os, "link", unsupported)
    monkeypatch.setattr("fcntl.flock", unsupported)
    path = start("v2")
    check_crashes(each, watch(path, "v2"), "v2")
    assert sorted(os.listdir(path.parent)) == ["model.data-00000-of-00001", "model.index"]


@pytest.mark.parametrize("new", LAYOUTS)
def test_nothing_else_is_removed(start, new):
    path = start("v2x2")
    others = [
        "model.meta",
        "model.data-1",
        "model-00000-of-00007",
        "model-1.index",
        ".tsckpt-x",
        "model.data-00000-of-00002.bak",
    ]
    for name in others:
        (path.parent / name).write_text("mine")
    WRITERS[new](path, NEW)
    left = set(os.listdir(path.parent)) - set(map(os.path.basename, tsckpt.open(path).files))
    assert left == set(others)


def add_other_programs_files(path, *endings):
    for ending in endings:
        path.with_name(path.name + ending).write_text("not a checkpoint")
    return {path.name + ending for ending in endings}


def test_other_programs_shards_are_neither_taken_for_the_old_ones_nor_overwritten(start, each):
    path = start("v1x2")
    others = add_other_programs_files(path, "-00000-of-00001", "-00001-of-00003")
    check_crashes(each, watch(path, "v1x2"), "v1x2")
    assert {(path.parent / name).read_text() for name in others} == {"not a checkpoint"}


def test_other_programs_index_is_not_removed(start):
    others = add_other_programs_files(path := start(None), ".index")
    with pytest.raises(errors.InvalidArgumentError, match=r"model\.index: .* move it"):
        WRITERS["v1"](path, NEW)
    assert set(os.listdir(path.parent)) == others


@pytest.mark.parametrize(
    ("old", "new"), [("model.data", "model"), ("model", "model-00000-of-00002")]
)
def test_shards_of_a_checkpoint_with_a_similar_name_stay(tmp_path, old, new):
    WRITERS["v1x2"](tmp_path / old, OLD)
    WRITERS["v2"](tmp_path / new, NEW)
    assert (generation_at(tmp_path / old), generation_at(tmp_path / new)) == (OLD, NEW)


def test_save_does_not_choose_between_two_sets_of_v1_shards(start, tmp_path):
    path = start("v1x2")
    WRITERS["v1x3"](tmp_path / "other/model", OLD)
    shutil.copytree(tmp_path / "other", path.parent, dirs_exist_ok=True)
    with pytest.raises(errors.InvalidArgumentError, match="remove the stale shards"):
        WRITERS["v1x2"](path, NEW)
    assert len(os.listdir(path.parent)) == 5


@pytest.mark.parametrize("cut", [1, 2])
@pytest.mark.parametrize("new", ["v1x2", "v1x3"])
def test_shards_that_were_cut_off_can_be_replaced(start, cut, new):
    for file in tsckpt.open(path := start("v1x2")).files[:cut]:
        os.truncate(file, 10)
    WRITERS[new](path, NEW)
    assert generation_at(path) == NEW


@pytest.mark.parametrize("old", [None, "v1x2"])
def test_glob_never_gives_part_of_a_generation(start, each, old):
    for path in each(watch(start(old), "v1x2").killed_states):
        if generation_at(path):
            assert list(tsckpt.load(f"{path}-*")) == NAMES
        else:
            with pytest.raises(errors.NotFoundError):
                tsckpt.load(f"{path}-*")
