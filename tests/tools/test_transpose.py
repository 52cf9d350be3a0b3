import numpy as np
import pytest

import tsckpt
from tests.support import assert_same, pieces, random_boxes, random_tensor, storable, through_python
from tsckpt import tools
from tsckpt._storage.local.filesystem import LocalFile


@pytest.mark.parametrize("format", ["v1", "v2", "npz"])
@pytest.mark.parametrize("dtype", ["int16", "string"])
@pytest.mark.parametrize("shape", [(), (3,), (0, 2), (4, 5), (2, 3, 4), (300, 400)])
def test_the_axes_are_reversed(path, format, dtype, shape):
    array = storable(dtype, shape, format)
    boxes = random_boxes(shape, np.random.default_rng(0))
    tsckpt.save(
        old := f"{path}0.{format}", [*pieces("w", array, boxes), ("b", array)], format=format
    )
    tools.convert(old, path, transpose="w")
    assert_same(tsckpt.load(path), {"w": array.T, "b": array})
    assert tools.diff(old, path, transpose="w").same


def test_a_large_tensor_is_not_read_again_for_each_block(path, monkeypatch):
    tsckpt.save(
        old := f"{path}0", {"w": (array := random_tensor("int32", (6000, 2000)))}, durable=False
    )
    sizes, read = [], LocalFile.read_some
    through_python(monkeypatch)
    monkeypatch.setattr(LocalFile, "read_some", lambda *a: sizes.append(n := read(*a)) or n)
    tools.convert(old, path, transpose="w")
    assert sum(sizes) < 3 * array.nbytes
    assert_same(tsckpt.load(path)["w"], array.T)
