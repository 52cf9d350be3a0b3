import collections
import copy
import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tsckpt
from tests.forge import field
from tests.support import assert_same, flip_byte
from tsckpt import Variant, errors
from tsckpt.data import TensorSliceDataset
from tsckpt.tensor_util import create_tensor_proto

PLAIN = (
    np.int64([1, 2]),
    np.int64([[1, 2], [3, 4]]),
    np.uint32([2, 3]),
    np.uint32([[2, 3], [4, 5]]),
    np.uint64([3, 4]),
    np.uint64([[3, 4], [5, 6]]),
    np.float64([[37], [38]]),
    np.array([[b"a"], [b"b"]], object),
)
NESTED = (
    np.array([[Variant([[1.0, 2], [3, 4]])], [Variant([[5.0, 6], [7, 8]])]]),
    np.array([[Variant([["a", "b"]])], [Variant([["c", "d"]])]]),
    np.int64([[1, 2, 3], [4, 5, 6]]),
)


def numbers(count):
    return TensorSliceDataset(np.arange(count))


def listed(elements, limit=None):
    return [element.tolist() for element in itertools.islice(elements, limit)]


def assert_is_row(element, components, row):
    for actual, component in zip(element, components, strict=True):
        assert_same(actual, component[row])


@pytest.mark.parametrize("components", [PLAIN, NESTED])
def test_elements_and_properties(components):
    dataset = TensorSliceDataset(components, name="tensor_slice_dataset")
    iterator = iter(dataset)
    assert (dataset.node_name, dataset.type_string) == (
        "tensor_slice_dataset",
        "TensorSliceDataset",
    )
    assert iterator.prefix == "Iterator::TensorSlice"
    assert dataset.cardinality() == len(dataset) == len(list(dataset)) == 2
    assert dataset.output_dtypes == iterator.output_dtypes == tuple(c.dtype for c in components)
    assert dataset.output_shapes == iterator.output_shapes == tuple(c.shape[1:] for c in components)
    for row, element in enumerate(pickle.loads(pickle.dumps(dataset))):
        assert_is_row(element, components, row)


@pytest.mark.parametrize(("components", "breakpoints"), [(PLAIN, [0, 1, 3]), (NESTED, [0, 1, 2])])
def test_iterator_is_restored_at_each_breakpoint(path, components, breakpoints):
    dataset, taken = TensorSliceDataset(components), 0
    iterator = iter(dataset)
    for breakpoint in breakpoints:
        for row in range(taken, breakpoint):
            if row < 2:
                assert_is_row(next(iterator), components, row)
            else:
                assert next(iterator, None) is None
        taken = breakpoint
        tsckpt.save(path, iterator.state_dict())
        iterator = iter(dataset)
        iterator.load_state_dict(tsckpt.load(path))
    assert next(iterator, None) is None


def test_elements_keep_their_containers_and_are_copies():
    Pair, x = collections.namedtuple("Pair", "a b"), np.zeros((2, 3))
    dataset = TensorSliceDataset({"x": x, "pair": Pair([1, 2], ["a", "b"]), "t": ([3, 4], [5, 6])})
    first = next(iter(dataset))
    assert (first["pair"].b, first["t"]) == (b"a", (3, 5))
    next(iter(dataset))["x"][:] = 1
    assert not x.any()
    assert dataset.batch(2).batch(4, True).output_shapes["x"] == (4, None, 3)


steps = st.one_of(
    st.tuples(st.just("shuffle"), st.integers(-5, 5)),
    st.integers(1, 3).flatmap(
        lambda n: st.tuples(st.just("shard"), st.just(n), st.integers(0, n - 1))
    ),
    st.tuples(st.just("batch"), st.integers(1, 5), st.booleans()),
    st.tuples(st.just("repeat"), st.sampled_from([0, 1, 2, 3, 3, None])),
)


def build(dataset, pipeline):
    try:
        for method, *arguments in pipeline:
            dataset = getattr(dataset, method)(*arguments)
    except errors.InvalidArgumentError as error:
        is_endless_shuffle = method == "shuffle" and dataset.cardinality() == -1
        assert is_endless_shuffle or (method == "batch" and "different sizes" in str(error))
        assume(False)
    return dataset


@settings(max_examples=300)
@given(st.integers(0, 20), st.lists(steps.filter(lambda step: step[0] != "shuffle"), max_size=4))
def test_pipelines_agree_with_plain_lists(count, pipeline):
    dataset, expected = build(numbers(count), pipeline), list(range(count))
    for method, n, *rest in pipeline:
        if method == "shard":
            expected = expected[rest[0] :: n]
        elif method == "repeat":
            expected = (expected * (3000 if n is None else n))[:9000]
        else:
            expected = [expected[i : i + n] for i in range(0, len(expected) - rest[0] * (n - 1), n)]
    limit = 10 if dataset.cardinality() == -1 else None
    assert listed(dataset, limit) == expected[:limit]
    assert limit or len(dataset) == len(expected)


@settings(max_examples=300)
@given(st.integers(0, 30), st.lists(steps, max_size=5), st.data())
def test_resuming_from_a_file_gives_exactly_the_rest(path, format, count, pipeline, data):
    everything = listed(build(numbers(count), pipeline), 200)
    stop = data.draw(st.integers(0, len(everything)) | st.just(len(everything)))
    first, second = (iter(build(numbers(count), pipeline)) for _ in range(2))
    assert listed(first, stop) == everything[:stop]
    tsckpt.save(path, {"w": 1.0, "data": first.state_dict()}, format=format, durable=False)
    second.load_state_dict(tsckpt.load(path, like={"data": second.state_dict()})["data"])
    assert listed(second, 200 - stop) == everything[stop:]


def test_resuming_far_ahead_replays_nothing():
    iterator = iter(numbers(7).repeat().batch(2))
    iterator.load_state_dict({**iterator.state_dict(), "position": 7 * 10**14})
    assert listed(iterator, 1) == [[0, 1]]


@pytest.mark.parametrize("count", [1, 2, 17, 1000, 40_001])
def test_each_epoch_is_a_new_permutation_that_shards_divide(count):
    shuffled = numbers(count).shuffle(1)
    epochs = np.concatenate(list(shuffled.repeat(3).batch(999))).reshape(3, count)
    assert (np.sort(epochs) == np.arange(count)).all()
    assert count < 17 or len({epoch.tobytes() for epoch in epochs}) == 3
    assert listed(shuffled.shard(3, 1).repeat(3)) == epochs[:, 1::3].ravel().tolist()


def test_order_for_a_seed_is_fixed():
    assert listed(numbers(10).shuffle(42).repeat(2).batch(10)) == [
        [0, 1, 2, 4, 6, 3, 8, 5, 7, 9],
        [0, 4, 2, 3, 9, 6, 1, 5, 8, 7],
    ]
    assert listed(numbers(100_000).shuffle(-1), 3) == [63657, 44166, 77492]


def test_all_orders_are_about_equally_likely():
    counts = collections.Counter(map(bytes, numbers(4).shuffle(0).repeat(24_000).batch(4)))
    assert len(counts) == 24
    assert 850 < min(counts.values()) < max(counts.values()) < 1150


@pytest.mark.parametrize(
    "other",
    [
        numbers(9).shuffle(1),
        numbers(8).shuffle(2),
        numbers(8).shuffle(1).batch(1),
        TensorSliceDataset(np.arange(8.0)).shuffle(1),
        TensorSliceDataset([0, 1, 2, 3, 4, 5, 0, 7]).shuffle(1),
        TensorSliceDataset({"x": np.arange(8)}).shuffle(1),
    ],
)
def test_state_from_elsewhere_is_refused(other):
    with pytest.raises(errors.InvalidArgumentError, match="different dataset"):
        iter(numbers(8).shuffle(1)).load_state_dict(iter(other).state_dict())


@pytest.mark.parametrize("change", [{"position": 9}, {"position": -1}, {"position": 1.5}, None])
def test_unsound_state_is_refused(change):
    iterator = iter(numbers(8))
    with pytest.raises(errors.InvalidArgumentError, match="position"):
        iterator.load_state_dict({**iterator.state_dict(), **change} if change else {})


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: TensorSliceDataset({"x": [1, 2], "y": [1]}), "'y' has 1 rows, but component 'x'"),
        (lambda: TensorSliceDataset(([1], {"a": 5})), "'1/a' is a scalar"),
        (lambda: TensorSliceDataset({"x": None}), "'x': a value of type NoneType"),
        (lambda: TensorSliceDataset([np.ones(2), np.ones(3)]), "use a tuple"),
        (lambda: TensorSliceDataset({}), "at least one"),
        (lambda: numbers(3).batch(0), "size must be"),
        (lambda: numbers(3).shard(2, 2), "no shard 2"),
        (lambda: numbers(3).shuffle(None), "seed must be"),
        (lambda: numbers(3).repeat().shuffle(0), "endless"),
        (lambda: numbers(3).batch(2).batch(2), "drop_remainder"),
    ],
)
def test_bad_datasets_are_refused(call, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        call()


def test_stored_tensors_stream_in_bounded_memory_and_share_state_with_arrays(path):
    arrays = {"x": np.arange(8_000_000).reshape(2000, -1), "s": np.arange(2000).astype("S")}
    tsckpt.save(path, arrays, durable=False)
    stored, held = (
        iter(TensorSliceDataset(components).shuffle(3).batch(7))
        for components in (tsckpt.open(path), arrays)
    )
    next(held)
    tracemalloc.start()
    try:
        stored.load_state_dict(held.state_dict())
        for actual, expected in zip(stored, held, strict=True):
            assert_same(actual, expected)
        assert tracemalloc.get_traced_memory()[1] < arrays["x"].nbytes / 5
    finally:
        tracemalloc.stop()


def test_failed_read_skips_no_element(path):
    tsckpt.save(path, {"x": np.arange(100_000)})
    iterator, seen = iter(TensorSliceDataset(tsckpt.open(path)["x"])), []
    flip_byte(f"{path}.data-00000-of-00001", 700_000)
    with pytest.raises(errors.DataLossError):
        seen.extend(iterator)
    flip_byte(f"{path}.data-00000-of-00001", 700_000)
    assert seen + list(iterator) == list(range(100_000))


def test_list_of_arrays_is_one_tensor():
    assert listed(TensorSliceDataset([np.arange(3), np.arange(3) + 10])) == [
        [0, 1, 2],
        [10, 11, 12],
    ]


def test_copied_iterator_goes_its_own_way():
    next(iterator := iter(numbers(4)))
    assert listed(copy.copy(iterator)) == listed(pickle.loads(pickle.dumps(iterator))) == [1, 2, 3]
    assert next(iterator) == 1


def test_state_of_long_strings_takes_little_memory():
    iterator = iter(TensorSliceDataset(np.array([bytes(100_000)] * 1000, object)))
    tracemalloc.start()
    try:
        iterator.state_dict()
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_state_does_not_depend_on_how_a_variant_is_encoded():
    in_a_field = field(1, b"tensorflow::Tensor") + field(
        3, create_tensor_proto([1]).SerializeToString()
    )
    one, other = (
        iter(TensorSliceDataset([v])) for v in (Variant.from_bytes(in_a_field), Variant([1]))
    )
    assert_same(one.state_dict(), other.state_dict())
