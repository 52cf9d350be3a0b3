"""The ops write exactly the files that TensorFlow's do."""

import numpy as np
import pytest

import tsckpt
from tests.support import V1_DTYPES, V2_DTYPES, random_boxes, random_tensor, to_tensorflow


def random_call(seed, dtypes, letters, max_inputs):
    """The names, specs and arrays of one call, in no particular order."""
    rng, inputs = np.random.default_rng(seed), []
    names = {
        b"".join(letters[i] for i in rng.integers(len(letters), size=rng.integers(1, 6)))
        for _ in range(9)
    }
    for name in sorted(names):
        shape = tuple(rng.choice([0, 1, 2, 3, 5, 70, 130], rng.integers(4), p=[0.04] + [0.16] * 6))
        shape = tuple(map(int, shape if np.prod(shape) < 50_000 else shape[:2]))
        array = random_tensor(rng.choice(dtypes), shape, rng.integers(1 << 30))
        if not shape or rng.random() < 0.5:
            inputs.append((name, "", array))
            continue
        for box in random_boxes(shape, rng, rng.integers(4)):
            axes = [
                "-"
                if s.stop - s.start == dim and (not dim or rng.random() < 0.5)
                else f"{s.start},{s.stop - s.start}"
                for s, dim in zip(box, shape, strict=True)
            ]
            inputs.append((name, " ".join([*map(str, shape), ":".join(axes)]), array[box]))
    return zip(*(inputs[i] for i in rng.permutation(len(inputs))[:max_inputs]), strict=True)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def check(tf, tmp_path):
    """Makes one call in each library, and compares all that it leaves in a folder."""
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    theirs.mkdir()

    def check(op, names, specs, arrays, prefix="model"):
        tensors = [to_tensorflow(tf, array) for array in arrays]
        if op == "SaveV2":
            arguments, data = {"shape_and_slices": list(specs)}, "tensors"
        else:
            arguments, data = {"shapes_and_slices": list(specs)} if specs else {}, "data"
        for library, folder, values in (tsckpt.ops, ours, arrays), (tf.raw_ops, theirs, tensors):
            place = {"prefix" if op == "SaveV2" else "filename": str(folder / prefix)}
            getattr(library, op)(tensor_names=list(names), **place, **arguments, **{data: values})
        same = contents(ours) == contents(theirs)
        assert same

    check.folders = ours, theirs
    return check


@pytest.mark.parametrize("seed", range(60))
def test_save_v2(check, seed):
    check("SaveV2", *random_call(seed, V2_DTYPES, [b"a", b"b", b"/", b"\0", b"\xff", b"\xfe"], 99))


@pytest.mark.parametrize("seed", range(60))
def test_save_slices(check, seed):
    # With more than 16 inputs, TensorFlow lists a tensor's slices in an order of its own.
    letters = [b"a", b"b", b"/", b"\0", "é".encode()]
    check("SaveSlices", *random_call(seed, V1_DTYPES, letters, 16))


@pytest.mark.parametrize("op", ["Save", "SaveV2"])
def test_index_of_many_blocks(check, op):
    order = np.random.default_rng(0).permutation(20_000)
    names = [f"layer_{i % 97}/unit_{i * 7919}/kernel" for i in order]
    arrays = [np.full(i % 5, i, np.float32) for i in order]
    check(op, names, [""] * len(names) if op == "SaveV2" else None, arrays)


@pytest.mark.parametrize("op", ["Save", "SaveV2"])
def test_values_around_the_block_limits(check, op):
    sizes = [*range(262_085, 262_125, 3), *range(524_245, 524_265), 3_000_000]
    arrays = [random_tensor("bool", (size,)) for size in sizes for size in (5, size)]
    arrays += [random_tensor(dtype, (300_000,)) for dtype in ("int64", "float16", "complex64")]
    arrays += [random_tensor("string", (20_000,)), np.array([bytes(700_000)], object)]
    names = [f"{i:03}" for i in range(len(arrays))]
    check(op, names, [""] * len(names) if op == "SaveV2" else None, arrays)


def test_merge(tf, check):
    w = random_tensor("float32", (6, 2))
    check("SaveV2", ["w", "z"], ["6 2 0,2:-", ""], [w[:2], w], "part0")
    check("SaveV2", ["a", "w"], ["", "6 2 4,2:-"], [w, w[4:]], "part1")
    check("SaveV2", ["w", "x"], ["6 2 2,2:0,2", "9 2 1,6:-"], [w[2:4], w], "part2")
    for library, folder in zip((tsckpt.ops, tf.raw_ops), check.folders, strict=True):
        for inputs, merged in (["part2", "part0"], "both"), (["part1", "both"], "all"):
            library.MergeV2Checkpoints(
                checkpoint_prefixes=[str(folder / name) for name in inputs],
                destination_prefix=str(folder / merged),
            )
    assert contents(check.folders[0]) == contents(check.folders[1])
