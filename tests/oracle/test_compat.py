"""Each script runs against TensorFlow and against `compat`, for equal results and types."""

import itertools
import os
import re
from pathlib import Path

import numpy as np
import pytest

from tests.support import CORPUS, CORPUS_CASES, FIXTURES, bits
from tsckpt import compat
from tsckpt.compat import inspect_checkpoint

CHECKPOINTS = {case["name"]: str(CORPUS / case["open"]) for case in CORPUS_CASES} | {
    "objects": str(FIXTURES / "tensorflow/objects/ckpt-1"),
    "iterator": str(FIXTURES / "tensorflow/iterator/ckpt"),
}


@pytest.fixture(params=CHECKPOINTS)
def prefix(request):
    return CHECKPOINTS[request.param]


def typed(value):
    if isinstance(value, np.ndarray | np.generic):
        return type(value), bits(value)
    if isinstance(value, list | tuple):
        return type(value), list(map(typed, value))
    return type(value), value


@pytest.fixture
def assert_alike(tf, tmp_path, monkeypatch):
    def assert_alike(script):
        results = []
        for module in tf, compat:
            (tmp_path / module.__name__).mkdir()
            monkeypatch.chdir(tmp_path / module.__name__)
            results.append(list(map(typed, script(module))))
        assert results[1] == results[0] != []

    return assert_alike


def attempt(tf, function, *arguments, **options):
    """The result, or the first of these names by which a script could catch its error."""
    names = "NotFoundError", "DataLossError", "InvalidArgumentError", "InternalError"
    try:
        return function(*arguments, **options)
    except tf.errors.OpError as error:
        assert error.message
        return next(name for name in names if isinstance(error, getattr(tf.errors, name)))


def test_listing_and_loading(assert_alike, prefix):
    def script(tf):
        yield (variables := tf.train.list_variables(prefix))
        for name, _ in variables:
            yield attempt(tf, tf.train.load_variable, prefix, f"{name}:0")
        yield attempt(tf, tf.train.load_variable, prefix, "no such name")

    assert_alike(script)


def test_reader(assert_alike, prefix):
    def script(tf):
        for reader in (
            tf.train.load_checkpoint(prefix),
            tf.compat.v1.train.NewCheckpointReader(prefix),
        ):
            yield reader.get_variable_to_shape_map()
            yield reader.has_tensor("no such name")
            for name, dtype in sorted(reader.get_variable_to_dtype_map().items()):
                yield repr(dtype), str(dtype), dtype.as_datatype_enum, dtype.is_floating
                yield dtype == tf.float32, dtype.name != "variant" and dtype.as_numpy_dtype
                yield reader.has_tensor(name), attempt(tf, reader.get_tensor, name)

    assert_alike(script)


@pytest.mark.parametrize(
    "flags", [("", False), ("", True), ("", False, True, "kernel"), ("x", False)]
)
def test_inspect_checkpoint(tf, prefix, flags, capsys):
    from tensorflow.python.tools import inspect_checkpoint as theirs

    outputs = []
    for module in theirs, inspect_checkpoint:
        module.print_tensors_in_checkpoint_file(prefix, *flags)
        outputs.append(capsys.readouterr().out.splitlines())
    if flags == ("", False):  # TensorFlow shuffles V1, and lists V2's slices by their binary keys
        about_slices = re.compile(r"\0|slices$").search
        outputs = [sorted(itertools.filterfalse(about_slices, lines)) for lines in outputs]
    assert outputs[1] == outputs[0]


def save(tf, prefix):
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=["w"], shape_and_slices=[""], tensors=[1.5])


@pytest.mark.parametrize("is_absolute", [False, True])
def test_state_file(assert_alike, is_absolute):
    def script(tf):
        train, run = tf.compat.v1.train, os.path.abspath("run") if is_absolute else "run"

        def text(value):
            return str(value).replace(os.getcwd(), "")

        os.mkdir(run)
        yield train.latest_checkpoint(run), train.get_checkpoint_state(run)
        first, second = prefixes = [f"{run}/model-{step}" for step in (1, 2)]
        save(tf, first), save(tf, second)
        train.update_checkpoint_state(run, second, [first, second], None, [1.5, 2.5], 0.5)
        yield text(Path(run, "checkpoint").read_text()), text(train.get_checkpoint_state(run))
        yield train.latest_checkpoint(run) == second, train.load_variable(run, "w")
        yield [path == second for path in train.checkpoints_iterator(run, timeout=0)]
        train.update_checkpoint_state(run, first, latest_filename="best")
        yield text(train.latest_checkpoint(run, "best"))
        Path(f"{second}.meta").touch()
        train.remove_checkpoint(second)
        yield sorted(os.listdir(run)), list(map(train.checkpoint_exists, prefixes))
        yield train.latest_checkpoint(run)
        with pytest.raises(ValueError):
            train.list_variables(run)
        yield attempt(tf, train.list_variables, second)

    assert_alike(script)


@pytest.mark.parametrize(
    ("pattern", "version"),
    [
        *[("m-*", 2), ("m-?", 2), ("m-1", 2), ("m", 2), ("*/m-1", 2), ("none/m", 2), ("m-1", 1)],
        *[("s-?????-of-00002", 1), ("s-00000-of-00002", 1), ("s-*", 1), ("s", 1), ("one", 1)],
    ],
)
def test_remove_checkpoint_takes_patterns(assert_alike, pattern, version):
    def script(tf):
        for prefix in "m-1", "m-2", "m-10", "below/m-1":
            save(tf, prefix)
        shards = "s-00000-of-00002", "s-00001-of-00002", "s-00000-of-00003"
        for name in *shards, "one":
            tf.raw_ops.Save(filename=name, tensor_names=["w"], data=[1.5])
        for name in "m-1", "m-10", "s", "one":
            Path(f"{name}.meta").touch()
        tf.compat.v1.train.remove_checkpoint(pattern, version)
        yield sorted(map(str, Path().rglob("*")))

    assert_alike(script)


def test_error_codes(assert_alike):
    def script(tf):
        def code_of(function, *arguments):
            with pytest.raises(tf.errors.OpError) as failure:
                function(*arguments)
            return failure.value.error_code

        def restore(name, dtype):
            tf.raw_ops.RestoreV2(
                prefix="m", tensor_names=[name], shape_and_slices=[""], dtypes=[dtype]
            )

        save(tf, "m")
        yield code_of(tf.train.load_checkpoint, "none"), tf.errors.NOT_FOUND
        yield code_of(restore, "none", tf.float32), code_of(restore, "w", tf.int8)
        for content in b"four", b"":
            Path("m.data-00000-of-00001").write_bytes(content)
            yield code_of(restore, "w", tf.float32)
        names = "UNKNOWN INVALID_ARGUMENT OUT_OF_RANGE UNIMPLEMENTED INTERNAL DATA_LOSS"
        yield [getattr(tf.errors, name) for name in names.split()]

    assert_alike(script)


def test_cast_and_device(assert_alike):
    def script(tf):
        with tf.device("/cpu:0"):
            for value in [1.75, -2.5, 0], np.int32([300, 0]), np.complex64([1 + 2j]), True:
                for dtype in tf.int32, tf.bfloat16, tf.float64, tf.bool, "int8":
                    result = tf.dtypes.cast(value, dtype)
                    yield result.numpy(), result.dtype.name

    assert_alike(script)


def test_raw_ops(assert_alike):
    def script(tf):
        ops, names = tf.raw_ops, ["ints", "floats", "words", "w"]
        data = [tf.constant([1, 2]), [0.5], tf.constant("é"), np.ones((2, 3), np.int64)]
        specs, dtypes = ["", "", "", "4 3 0,2:-"], [tf.int32, tf.float32, tf.string, tf.int64]
        ops.SaveV2(prefix="part", tensor_names=names, shape_and_slices=specs, tensors=data)
        ops.MergeV2Checkpoints(checkpoint_prefixes=["part"], destination_prefix="v2")
        ops.SaveSlices(filename="v1", tensor_names=names, shapes_and_slices=specs, data=data)
        ops.Save(filename=tf.constant("whole"), tensor_names=tf.constant(names), data=data)
        yield {name: Path(name).read_bytes() for name in os.listdir()}
        wanted = {"tensor_names": names, "shape_and_slices": specs}
        for tensor in [
            *ops.RestoreV2(prefix="v2", dtypes=dtypes, **wanted),
            ops.Restore(file_pattern="whole", tensor_name="w", dt=tf.int64),
            ops.RestoreSlice(
                file_pattern="v1", tensor_name="w", shape_and_slice=specs[3], dt=tf.int64
            ),
        ]:
            yield tensor.numpy(), np.asarray(tensor), tensor.shape.as_list(), tensor.dtype.name
        yield int(tensor[0, 1]), len(tensor), tensor.shape.rank, (tensor != 1).numpy()
        yield bool(tf.constant(0)), bool(tf.constant("a") == "a"), tf.dtypes.int8.name
        yield attempt(tf, ops.RestoreV2, prefix="v2", dtypes=[tf.bool] * 4, **wanted)
        yield attempt(tf, ops.RestoreV2, prefix="none", dtypes=dtypes, **wanted)

    assert_alike(script)
