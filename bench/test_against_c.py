"""One tensor of 1 GiB, against a C loop that does only the I/O and the CRC."""

import numpy as np
import pytest

import tsckpt
from bench.limit import aligned_empty
from bench.peers import are_equal, data_file, tsckpt_saver
from bench.race import Peer, evict, race, warm

SHAPE = (16384, 16384)
OPTIONS = {"touched": 1100 << 20, "memory": True}


@pytest.fixture(scope="module")
def array():
    return np.random.default_rng(0).random(dtype=np.float32, out=aligned_empty(SHAPE, np.float32))


@pytest.fixture
def check(array):
    def check(result):
        assert are_equal(tsckpt.open(result)["w"] if isinstance(result, str) else result, array)

    return check


@pytest.mark.parametrize("durable", [True, False])
def test_save(limit, path, empty_folder, array, check, durable):
    peers = [Peer("the C loop", save) for save in limit.savers(path, array, durable)]
    work = f"1 GiB, {'durable' if durable else 'unsynced'} save"
    ours = tsckpt_saver(path, {"w": array}, durable)
    race(work, ours, peers, check, empty_folder, **OPTIONS)


@pytest.mark.parametrize("is_cached", [True, False])
def test_load(limit, path, array, check, is_cached):
    tsckpt.save(path, {"w": array})
    loaders = limit.loaders(data_file(path), SHAPE, np.float32, is_cached)
    race(
        f"1 GiB, {'warm' if is_cached else 'cold'} load",
        lambda: tsckpt.load(path)["w"],
        [Peer("the C loop", load) for load in loaders],
        check,
        lambda: (warm if is_cached else evict)(data_file(path)),
        **OPTIONS,
    )
