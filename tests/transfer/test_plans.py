"""A plan is data that can be inspected, and making one reads no tensor bytes."""

import numpy as np
import pytest

import tsckpt
from tests.support import V2_DTYPES, assert_same, pieces, random_tensor, through_python
from tsckpt._api.checkpoint import reader_of
from tsckpt._core.selection import select
from tsckpt._kernels.engine._engine import Request, whole_requests
from tsckpt._storage.local.filesystem import LocalFile
from tsckpt._transfer import reading
from tsckpt._transfer.workers import ONE_THREAD

W = np.arange(24, dtype=np.float32).reshape(4, 6)


def reader_at(path):
    return reader_of(tsckpt.open(path))


def test_requests_become_ranges_and_destinations(path, monkeypatch):
    tsckpt.save(path, [("a", W), *pieces("b", W, [np.s_[0:1, 0:6], np.s_[1:4, 0:6]])])
    reader, out = reader_at(path), np.zeros_like(W)
    through_python(monkeypatch)
    monkeypatch.delattr(LocalFile, "read_some")
    plan = reader.plan([Request("a", None, out), Request("b", select(np.s_[:2], W.shape))])
    monkeypatch.undo()
    assert [(copy.tensor, copy.offset, copy.size) for copy in plan.copies] == [
        ("a", 0, 96),
        ("b", 96, 24),
        ("b", 120, 72),
    ]
    assert (plan.copies[2].region.ranges, plan.extracts) == ((range(1), range(6)), [])
    assert plan.arrays[0] is plan.copies[0].out is out
    assert "[0:96]" in repr(plan)
    reading.fill(plan, verify=True, threads=ONE_THREAD)
    assert_same(dict(zip("ab", plan.arrays, strict=True)), {"a": W, "b": W[:2]})


@pytest.mark.parametrize("suffix", ["", ".safetensors"])
def test_the_compiled_planner_agrees_with_the_python_one(path, suffix):
    kinds = V2_DTYPES if not suffix else ["bool", "bfloat16", "float64"]
    shapes = [(), (0, 3), (5,), (2, 3)]
    tensors = {f"{kind} {shape}": random_tensor(kind, shape) for kind in kinds for shape in shapes}
    tsckpt.save(path + suffix, tensors | {"large": np.zeros(99_999)})
    reader = reader_at(path + suffix)
    requests = whole_requests(reader.entries)

    def contents(plan):
        copies = [(c.tensor, c.source, c.offset, c.size, c.crc, c.region) for c in plan.copies]
        return sorted(copies), [extract.tensor for extract in plan.extracts]

    def plans():
        read = reader.plan(requests)
        arrays = [(array.dtype, array.shape) for array in read.arrays]
        return contents(read), arrays, contents(reader.plan_checks(reader.entries)[0])

    assert len(reader._entry_planner.plan(requests, None, [])) < len(requests) / 2
    compiled = plans()
    reader._entry_planner = None
    assert plans() == compiled
