import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support import random_boxes
from tsckpt._core.boxes import BoxTree, cut, find_gap, volume
from tsckpt._core.slices import view, whole_box

shapes = st.lists(st.integers(1, 12), min_size=1, max_size=4).map(tuple)
rngs = st.integers(0, 2**32).map(np.random.default_rng)


def tiling(shape, rng):
    return [tuple(range(s.start, s.stop) for s in box) for box in random_boxes(shape, rng, 150)]


def coverage(shape, boxes):
    counts = np.zeros(shape, int)
    for box in boxes:
        view(counts, box)[...] += 1
    return counts


@given(shapes, rngs)
def test_tree_finds_exactly_the_touching_boxes_and_any_overlap(shape, rng):
    boxes, extra = tiling(shape, rng), tiling(shape, rng)[0]
    touching = [i for i, box in enumerate(boxes) if coverage(shape, [box, extra]).max() == 2]
    assert BoxTree.of(boxes).touching(extra) == touching
    assert BoxTree.of(boxes).find_overlap() is None
    first, second = BoxTree.of([*boxes, extra]).find_overlap()
    assert (first in touching, second) == (True, len(boxes))


@given(shapes, rngs)
def test_gap_is_found_and_is_really_empty(shape, rng):
    boxes = tiling(shape, rng)
    assert find_gap(boxes, whole_box(shape)) is None
    del boxes[rng.integers(len(boxes))]
    gap = view(coverage(shape, boxes), find_gap(boxes, whole_box(shape)))
    assert gap.size and not gap.any()


@given(shapes, st.integers(1, 200))
def test_cut_tiles_within_the_limit(shape, limit):
    boxes = list(cut(whole_box(shape), limit))
    assert max(map(volume, boxes)) <= limit
    assert (coverage(shape, boxes) == 1).all()
