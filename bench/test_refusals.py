"""How long it takes to refuse a file whose checksums are right but whose lengths lie."""

import timeit

import pytest

import tsckpt
from bench.race import record
from bench.report import Result
from tests import forge
from tests.safety.lies import LIES
from tests.safety.pickles import HOSTILE_PICKLES

MAX_SECONDS = 1


def refuse(path):
    with pytest.raises(tsckpt.errors.CheckpointError):
        tsckpt.load(path)


def best_seconds(path):
    """Of three, since one pause could make a quick file look the slowest."""
    return min(timeit.repeat(lambda: refuse(path), number=1, repeat=3))


def test_slowest_refusal(path):
    paths = [f"{path}{number}" for number in range(len(LIES))]
    for each, write in zip(paths, LIES.values(), strict=True):
        write(each)
    work = f"Refuse the slowest of {len(LIES)} lying files"
    record(Result(work, max(map(best_seconds, paths)), [("the limit", MAX_SECONDS)], None))


def test_slowest_refusal_of_a_pickle(path):
    paths = [f"{path}{number}" for number in range(len(HOSTILE_PICKLES))]
    for each, (opcodes, _) in zip(paths, HOSTILE_PICKLES.values(), strict=True):
        forge.pytorch(each, opcodes)
    work = f"Refuse the slowest of {len(paths)} hostile pickles"
    record(Result(work, max(map(best_seconds, paths)), [("the limit", MAX_SECONDS)], None))
