"""How long it takes to refuse a file whose checksums are right but whose lengths lie."""

import timeit

import pytest

import tsckpt
from bench.conftest import RESULTS
from bench.report import Result
from tests.safety.lies import LIES

MAX_SECONDS = 1


def refuse(path):
    with pytest.raises(tsckpt.errors.CheckpointError):
        tsckpt.load(path)


def test_slowest_refusal(benchmark, path):
    paths = [f"{path}{number}" for number in range(len(LIES))]
    for each, write in zip(paths, LIES.values(), strict=True):
        write(each)
    slowest = max(paths, key=lambda each: timeit.timeit(lambda: refuse(each), number=1))
    benchmark.pedantic(refuse, [slowest], rounds=5)
    work = f"Refuse the slowest of {len(LIES)} lying files"
    RESULTS.append(Result(work, benchmark.stats["median"], [("the limit", MAX_SECONDS, 1)], None))
