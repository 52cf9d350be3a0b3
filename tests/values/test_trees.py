import collections
import functools
import gc
import weakref

import numpy as np
import pytest

import tsckpt
from tests.support import assert_same
from tsckpt import errors
from tsckpt.data import TensorSliceDataset

A, B = np.arange(3), np.ones(3)


class SortedKeys(dict):
    def __iter__(self):
        return iter(sorted(super().keys()))


class Doubling(dict):
    def items(self):
        return [(key, 2 * value) for key, value in super().items()]


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        (SortedKeys(b=B, a=A), {"a": A, "b": B}),
        (Doubling(a=A), {"a": 2 * A}),
        (Attributes(values=A), {"values": A}),
        (collections.ChainMap({"a": A}, {"b": B}), {"a": A, "b": B}),
    ],
)
def test_a_mapping_is_what_its_items_say(path, tree, expected):
    tsckpt.save(path, tree)
    assert_same(tsckpt.load(path), expected)
    tsckpt.save(path, {"in": tree})
    assert_same(tsckpt.load(path), {f"in/{name}": array for name, array in expected.items()})
    assert next(iter(TensorSliceDataset(tree))) == {k: array[0] for k, array in expected.items()}


def test_items_that_are_made_on_demand_are_written_one_at_a_time(path, format):
    class Refilling(dict):
        def items(self):
            buffer = np.empty(3)
            for key, value in super().items():
                buffer[:] = value
                yield key, buffer

    for tree, prefix in (Refilling(a=A, b=B), ""), ({"in": Refilling(a=A, b=B)}, "in/"):
        tsckpt.save(path, tree, format=format)
        assert_same(tsckpt.load(path), {f"{prefix}a": A.astype(float), f"{prefix}b": B})


def nested(depth, kind):
    return functools.reduce(lambda inner, _: kind({"k": inner}), range(depth), A)


@pytest.mark.parametrize("kind", [dict, collections.UserDict])
def test_every_way_in_has_the_same_limit_on_nesting(path, kind):
    for save in tsckpt.save, lambda path, tree: tsckpt.save(path, iter(tree.items())):
        save(path, nested(102, kind))
        with pytest.raises(errors.InvalidArgumentError, match="nest more than 100 deep"):
            save(path, nested(103, kind))


def test_like_keeps_neither_the_template_nor_the_result_alive(path):
    tsckpt.save(path, {"a": {"w": A}})
    gc.disable()
    try:
        like = {"a": {"w": A.copy()}}
        loaded = tsckpt.load(path, like=like)
        references = [weakref.ref(tree["a"]["w"]) for tree in (like, loaded)]
        del like, loaded
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
