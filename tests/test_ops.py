import numpy as np
import pytest

import tsckpt
from tests.support import assert_same, listing
from tsckpt import errors, ops


def counting(shape, dtype, function):
    values = function(np.arange(np.prod(shape))).reshape(shape)
    dtype = np.dtype(dtype)
    return values.astype(dtype[0]).view(dtype) if dtype.names else values.astype(dtype)


TENSORS = {
    "tensor_bool": counting((2,), bool, lambda x: x != 0),
    "tensor_int": counting((10,), np.int32, lambda x: x + 1),
    "tensor_float": counting((2, 4), np.float32, lambda x: x / 10),
    "tensor_double": counting((2, 4), np.float64, lambda x: x / 20),
    "tensor_qint8": counting((3, 2), tsckpt.qint8, lambda x: x),
    "tensor_qint32": counting((2, 3), tsckpt.qint32, lambda x: 2 * x),
    "tensor_uint8": counting((11,), np.uint8, lambda x: x + 1),
    "tensor_int8": counting((7,), np.int8, lambda x: x - 7),
    "tensor_int16": counting((7,), np.int16, lambda x: x - 8),
    "tensor_int64": counting((9,), np.int64, lambda x: x - 9),
    "tensor_string": np.array([b"no", b"yes"], object),
    "tensor_complex64": counting((2, 3), np.complex64, lambda x: 100 + x + (200 + x) * 1j),
    "tensor_complex128": counting((2, 3), np.complex128, lambda x: 100 + x + (200 + x) * 1j),
    "tensor_half": counting((2, 4), np.float16, lambda x: x / 2),
}
SLICE_SAVERS = [ops.SaveSlices, ops.SaveV2]
ONES = np.ones(2, np.float32)


@pytest.mark.parametrize("name", TENSORS)
def test_save_keeps_shape_type_and_values(path, name):
    ops.Save(path, list(TENSORS), list(TENSORS.values()))
    stored, expected = tsckpt.open(path)[name], TENSORS[name]
    assert (stored.shape, stored.dtype) == (expected.shape, expected.dtype)
    assert_same(stored[tsckpt.TensorSlice.parse(":".join("-" * expected.ndim))], expected)
    assert_same(ops.Restore(path, name, expected.dtype), expected)


def test_save_slices_lists_full_shapes_and_holds_only_the_slices(path):
    slices = {
        "tensor_int": ((10,), "-", counting((10,), np.int32, lambda x: x + 1)),
        "tensor_float": ((2, 4), "-:0,2", counting((2, 2), np.float32, lambda x: x / 10)),
        "tensor_double": ((2, 4), "0,1:2,2", counting((1, 2), np.float64, lambda x: x / 20)),
        "tensor_qint8": ((3, 2), "-:-", counting((3, 2), tsckpt.qint8, lambda x: x)),
        "tensor_qint32": ((2, 3), "1,1:2,1", counting((1, 1), tsckpt.qint32, lambda x: 2 * x)),
    }
    specs = [" ".join([*map(str, shape), spec]) for shape, spec, _ in slices.values()]
    ops.SaveSlices(path, list(slices), specs, [values for _, _, values in slices.values()])
    for name, (shape, spec, values) in slices.items():
        stored = tsckpt.open(path)[name]
        assert (stored.shape, stored.dtype) == (shape, values.dtype)
        assert_same(stored[tsckpt.TensorSlice.parse(spec)], values)
        assert stored.covers(...) == (values.shape == shape)
        if values.shape != shape:
            with pytest.raises(errors.InvalidArgumentError, match="only partly stored"):
                stored.read()


@pytest.mark.parametrize("save", SLICE_SAVERS)
def test_two_slices_of_one_tensor_join(path, save):
    top = counting((2, 16), np.int32, lambda x: x + 1)
    small = TENSORS["tensor_float"]
    names = ["four_by_sixteen", "four_by_sixteen", "small"]
    save(path, names, ["4 16 0,2:-", "4 16 2,2:-", ""], [top, 10 * top, small])
    assert_same(tsckpt.load(path), {"four_by_sixteen": np.vstack([top, 10 * top]), "small": small})
    assert_same(ops.RestoreV2(path, names[:1], ["4 16 2,2:-"], ["int32"])[0], 10 * top)


@pytest.mark.parametrize("op", ["Save", "SaveSlices", "SaveV2"])
def test_restore_v2_reads_what_any_save_op_wrote(path, op):
    tensors = {**TENSORS, "tensor_half": counting((2, 4), np.float16, lambda x: x / 5)}
    specs = [] if op == "Save" else [[""] * len(tensors)]
    getattr(ops, op)(path, list(tensors), *specs, list(tensors.values()))
    for name, expected in tensors.items():
        assert_same(ops.RestoreV2(path, [name], [""], [expected.dtype])[0], expected)


def test_smallest_files_are_tensorflows_bytes(path):
    ops.SaveV2(path, ["w"], [""], [np.float32([1, 2])])
    with open(f"{path}.index", "rb") as index:
        assert index.read() == bytes.fromhex(
            "00 00 06 0801 1a020801  00 01 0f 77 0801 120412020802 2808 35593ce535"
            "00000000 01000000 00 0921adc3  00000000 01000000 00 c0f2a1b0"
            "00 01 02 78 0024 00000000 01000000 00 ab30707f"
            f"2908 360e {'00' * 36} 57fb808b247547db"
        )


def test_restore_slice_pools_the_files_of_a_pattern(path):
    for shard in 0, 1:
        ops.SaveSlices(f"{path}-{shard:05}-of-00002", ["w"], [f"4 {2 * shard},2"], [ONES * shard])
    for pattern in f"{path}-?????-of-00002", f"{path}*":
        assert_same(ops.RestoreSlice(pattern, "w", "4 1,2", np.float32), np.float32([0, 1]))
    assert_same(ops.RestoreSlice(f"{path}-00001-of-00002", "w", "4 2,2", np.float32), ONES)


def test_restore_v2_serves_what_it_can_from_some_v1_shards(path):
    ops.SaveSlices(f"{path}-00001-of-00002", ["w"], ["4 2,2"], [ONES])
    for pattern in f"{path}-?????-of-00002", f"{path}-00001-of-00002":
        assert_same(ops.RestoreV2(pattern, ["w"], ["4 2,2"], [np.float32])[0], ONES)


def test_v1_restore_ignores_v2_and_restore_v2_prefers_it(path):
    ops.SaveV2(path, ["w"], [""], [ONES * 2])
    with pytest.raises(errors.NotFoundError, match="only RestoreV2"):
        ops.Restore(path, "w", np.float32)
    ops.Save(path, ["w"], [ONES])
    assert_same(ops.Restore(path, "w", np.float32), ONES)
    assert_same(ops.RestoreV2(path, ["w"], [""], [np.float32])[0], ONES * 2)


@pytest.mark.parametrize("save", SLICE_SAVERS)
@pytest.mark.parametrize(
    ("specs", "values", "message"),
    [
        (["", ""], [ONES, ONES], "taken already"),
        (["", "2 0,1"], [ONES, ONES[:1]], "taken already"),
        (["4 0,2", "4 0,2"], [ONES, ONES], "given twice"),
        (["4 0,2", "4 1,2"], [ONES, ONES], "overlap: '0,2' and '1,2'"),
        (["4 0,2", "5 2,2"], [ONES, ONES], r"float32 \(5,\).*float32 \(4,\)"),
        (["4 0,2", "4 2,2"], [ONES, np.ones(2)], "float64"),
        (["4 0,3", "4 3,1"], [ONES, ONES[:1]], r"has shape \(2,\), but its slice has \(3,\)"),
        (["4 3,2", ""], [ONES, ONES], "does not fit"),
        ([""], [ONES, ONES], "2 names and 1 slices"),
    ],
)
def test_what_could_not_be_read_back_is_refused(path, save, specs, values, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        save(path, ["w", "w"], specs, values)
    assert listing(path) == []


def test_names_and_types_that_a_format_cannot_hold_are_refused(path):
    with pytest.raises(errors.InvalidArgumentError, match="not empty"):
        ops.SaveV2(path, [""], [""], [ONES])
    with pytest.raises(errors.InvalidArgumentError, match="UTF-8"):
        ops.Save(path, [b"\xff"], [ONES])
    with pytest.raises(errors.UnimplementedError, match="'w': V1 cannot hold uint32"):
        ops.Save(path, ["w"], [np.uint32(1)])


def test_slice_over_the_v1_limit_is_refused_before_writing(path):
    with pytest.raises(errors.InvalidArgumentError, match="limit of 2 GiB"):
        ops.Save(path, ["first", "a"], [ONES, np.broadcast_to(np.int8(0), 214_748_262)])
    assert listing(path) == []


@pytest.mark.large
def test_slice_at_the_v1_limit_is_saved(path):
    ops.Save(path, ["a"], [np.broadcast_to(np.int8(0), 214_748_261)])
    assert len(tsckpt.open(path)["a"].slices) == 1


@pytest.mark.parametrize(
    ("name", "spec", "dtype", "error", "message"),
    [
        ("v", "", np.float32, KeyError, "no tensor 'v'"),
        ("w", "", np.float64, ValueError, "is float32, not float64"),
        ("w", "5 0,2", np.float32, ValueError, r"shape \(4,\), not \(5,\)"),
        ("w", "4 1,2", np.float32, ValueError, "no slice covers '2,1'"),
    ],
)
@pytest.mark.parametrize("save", SLICE_SAVERS)
def test_restore_refuses_a_mismatch(path, save, name, spec, dtype, error, message):
    save(path, ["w"], ["4 0,2"], [ONES])
    with pytest.raises(error, match=message):
        ops.RestoreV2(path, [name], [spec], [dtype])


class TestMerge:
    @pytest.fixture
    def parts(self, tmp_path):
        parts = [str(tmp_path / "temp" / f"part{i}") for i in range(2)]
        for i, part in enumerate(parts):
            ops.SaveV2(part, ["w", f"b{i}"], [f"4 {2 * i},2", ""], [ONES * i, ONES])
        return parts

    def test_joins_slices_and_removes_the_inputs(self, path, parts):
        ops.MergeV2Checkpoints(parts, path)
        assert_same(tsckpt.load(path), {"w": np.float32([0, 0, 1, 1]), "b0": ONES, "b1": ONES})
        assert listing(path) == [f"model.data-0000{i}-of-00002" for i in (0, 1)] + ["model.index"]

    def test_can_keep_the_old_folders(self, path, parts):
        ops.MergeV2Checkpoints(parts, path, delete_old_dirs=False)
        assert listing(parts[0]) == []

    def test_onto_one_of_its_inputs(self, parts):
        ops.MergeV2Checkpoints(parts[:1], parts[0])
        ops.MergeV2Checkpoints(parts, parts[0].replace("part0", "./part0"))
        assert list(tsckpt.load(parts[0])) == ["b0", "b1", "w"]
        assert len(listing(parts[0])) == 3

    def test_input_without_entries_adds_no_shard(self, path, parts):
        ops.SaveV2(f"{path}-empty", [], [], [])
        ops.MergeV2Checkpoints([f"{path}-empty", *parts], path)
        assert len(tsckpt.open(path).files) == 3
        assert tsckpt.open(path).verify() == []

    def test_missing_input_is_skipped_only_if_allowed(self, path, parts):
        with pytest.raises(errors.NotFoundError, match=r"absent\.index"):
            ops.MergeV2Checkpoints([*parts, "absent"], path)
        with pytest.raises(errors.InvalidArgumentError, match="no input"):
            ops.MergeV2Checkpoints(["absent"], path, allow_missing_files=True)
        ops.MergeV2Checkpoints([*parts, "absent"], path, allow_missing_files=True)
        assert len(tsckpt.open(path)) == 3

    @pytest.mark.parametrize(
        ("name", "spec", "message"),
        [("b0", "", "taken"), ("w", "", "taken"), ("w", "4 1,2", "overlap"), ("w", "6 4,2", "6")],
    )
    def test_conflict_leaves_the_inputs(self, path, parts, name, spec, message):
        ops.SaveV2(f"{parts[0]}x", [name], [spec], [ONES])
        before = listing(parts[0])
        with pytest.raises(errors.InvalidArgumentError, match=message):
            ops.MergeV2Checkpoints([*parts, f"{parts[0]}x"], path)
        assert (listing(parts[0]), listing(path)) == (before, ["temp"])


def test_one_tensor_can_be_asked_for_twice(path):
    ops.SaveV2(path, ["w"], [""], [np.arange(4, dtype=np.int32)])
    first, part, second = ops.RestoreV2(path, ["w"] * 3, ["", "4 1,2", ""], [np.int32] * 3)
    assert (first.tolist(), part.tolist(), second.tolist()) == ([0, 1, 2, 3], [1, 2], [0, 1, 2, 3])
    assert not np.shares_memory(first, second)
