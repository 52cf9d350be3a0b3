"""Every kind of save takes the same path, and its commit is a list of operations."""

import os
import pickle

import numpy as np
import pytest

import tsckpt
from tests.states import on_ranks
from tests.support import listing
from tsckpt import CheckpointManager, ops
from tsckpt._formats.tensorflow.v2.format import V2
from tsckpt._formats.writer import WriteOptions
from tsckpt._save.commit import commit
from tsckpt._save.flatten import flatten
from tsckpt._save.write import CheckpointWriter, Destination, write
from tsckpt._storage.connect import connect
from tsckpt._storage.staging.base import Transaction
from tsckpt._storage.staging.operations import Remove, Sync
from tsckpt._transfer.workers import ProgressTracker

STATE = {"a": np.arange(4.0), "b": np.ones(4)}


def printed(operations):
    """A line for each operation, with the name that it changes."""
    return [
        f"{type(one).__name__} {os.path.basename(getattr(one, 'path', ''))}".strip()
        for one in operations
    ]


def planned_at(path):
    """The operations that a save would apply. The write result takes a trip through pickle."""
    destination, planned = Destination(*connect(path), V2, WriteOptions()), []
    with destination.staging() as staging:
        result = write(staging, destination, flatten(STATE, path), ProgressTracker())
        results = pickle.loads(pickle.dumps([result]))
        commit(staging, destination, results, lambda _, operations: planned.extend(operations))
    return printed(planned)


def test_a_first_commit_puts_the_data_before_the_index_and_planning_changes_nothing(path):
    assert planned_at(path) == [
        *["Put model.data-00000-of-00001", "Sync"],
        *["Put model.index", "Sync"],
        *["Sync", "Remove .model.replacing"],
    ]
    assert listing(path) == []


def test_replacing_v2_goes_live_under_spare_names_first(path):
    tsckpt.save(path, STATE)
    assert planned_at(path) == [
        *["Link model.data-00000-of-00002", "Write model.data-00001-of-00002", "Sync"],
        *["Put model.index", "Sync"],
        *["Put model.data-00000-of-00001", "Sync"],
        *["Put model.index", "Sync"],
        *["Sync", "Remove .model.replacing"],
        *["Remove model.data-00000-of-00002", "Remove model.data-00001-of-00002"],
    ]


@pytest.fixture
def applied(monkeypatch):
    """The operations that a manager has applied, without those that found nothing to do."""
    operations, apply = [], Transaction.apply

    def watched(transaction, planned):
        for one in planned:
            is_idle = one == Sync() and operations[-1:] in ([], [Sync()])
            if not is_idle and (not isinstance(one, Remove) or os.path.exists(one.path)):
                operations.append(one)
            apply(transaction, [one])

    monkeypatch.setattr(Transaction, "apply", watched)
    return operations


def test_a_step_is_published_then_listed_and_only_then_is_the_old_one_pruned(tmp_path, applied):
    manager = CheckpointManager(tmp_path, max_to_keep=1)
    manager.save(1, STATE, metrics={"loss": 2})
    applied.clear()
    manager.save(2, STATE, metrics={"loss": 1})
    assert printed(applied) == [
        *["Write .ckpt-2.new", "Sync"],
        *["Write ckpt-2.metrics", "Sync"],
        *["Put ckpt-2.data-00000-of-00001", "Sync"],
        *["Put ckpt-2.index", "Sync"],
        *["Write checkpoint", "Sync"],
        *["Remove .ckpt-2.new", "Sync"],
        *["Remove ckpt-1.index", "Sync"],
        *["Remove ckpt-1.data-00000-of-00001", "Sync"],
        *["Remove ckpt-1.metrics", "Sync"],
        *["Write checkpoint", "Sync"],
    ]


def with_a_writer(path):
    with tsckpt.Writer(path) as writer:
        for name, value in STATE.items():
            writer.add(name, value)


def in_the_background(path):
    with CheckpointManager(path) as manager:
        manager.save(1, STATE, background=True)


def with_dask(path):
    arrays = pytest.importorskip("dask.array")
    tsckpt.dask.save(path, {name: arrays.from_array(value) for name, value in STATE.items()})


def by_converting(path):
    np.savez(f"{path}.npz", **STATE)
    tsckpt.tools.convert(f"{path}.npz", path)


SAVES = {
    "save": lambda path: tsckpt.save(path, STATE),
    "group": lambda path: on_ranks(2, lambda group: tsckpt.save(path, STATE, group=group)),
    "writer": with_a_writer,
    "op": lambda path: ops.SaveV2(path, list(STATE), ["", ""], list(STATE.values())),
    "manager": in_the_background,
    "parts": lambda path: tsckpt.commit_parts(path, [tsckpt.save_part(path, STATE)]),
    "dask": with_dask,
    "convert": by_converting,
}


@pytest.mark.parametrize("save", SAVES)
def test_every_save_commits_once_what_its_checkpoint_writers_returned(path, monkeypatch, save):
    written, committed = [], []
    finish, build_manifest = CheckpointWriter.finish, V2.build_manifest

    def watched_finish(*arguments):
        written.append((result := finish(*arguments)).index)
        return result

    def watched_build(staging, prefix, results, options):
        committed.append([result.index for result in results])
        return build_manifest(staging, prefix, results, options)

    monkeypatch.setattr(CheckpointWriter, "finish", watched_finish)
    monkeypatch.setattr(V2, "build_manifest", watched_build)
    SAVES[save](path)
    (indexes,) = committed
    for some in written, indexes:
        assert sorted(key for index in some for key in index.entries()) == [b"a", b"b"]
    assert tsckpt.load(path)["a"].tolist() == [0, 1, 2, 3]
