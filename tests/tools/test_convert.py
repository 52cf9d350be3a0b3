import itertools
import os

import ml_dtypes
import numpy as np
import pytest

import tsckpt
from tests.support import FIXTURES, assert_same, flip_byte, listing, pieces, random_tensor
from tsckpt import errors, tools

FORMATS = {"v1": "", "v2": "", "safetensors": ".safetensors", "npz": ".npz"}
MODEL = {
    "enc/w": random_tensor("float32", (3, 5)),
    "enc/b": random_tensor("float16", (5,)),
    "head/w": np.zeros((0, 2)),
    "step": np.array(7),
}


@pytest.fixture
def out(tmp_path):
    return str(tmp_path / "out" / "model")


@pytest.mark.parametrize(("first", "second"), list(itertools.product(FORMATS, repeat=2)))
def test_every_format_to_every_other(path, first, second):
    tensors = MODEL | {"large": random_tensor("int32", (3, 700, 601))}
    tsckpt.save(path, tensors, durable=False)
    tools.convert(path, a := f"{path}-a{FORMATS[first]}", format=first)
    done = tools.convert(a, b := f"{path}-b{FORMATS[second]}", format=second)
    assert (done.format, tools.ls(b).format, done.dropped) == (second, second, [])
    assert_same(tsckpt.load(b), tensors)


def test_slices_are_joined_and_shards_are_cut(path, out):
    w = random_tensor("float32", (40, 50))
    tsckpt.save(path, pieces("w", w, [np.s_[0:40, 0:7], np.s_[0:40, 7:50]]))
    tools.convert(path, out, max_shard_bytes=3000)
    assert [os.path.getsize(file) <= 3000 for file in tsckpt.open(out).files[1:]] == [True] * 3
    assert_same(tsckpt.load(out), {"w": w})


def test_variants_are_carried(out):
    tools.convert(FIXTURES / "tensorflow/iterator", out)
    assert tools.diff(FIXTURES / "tensorflow/iterator", out).same


@pytest.mark.parametrize(
    ("options", "written"),
    [
        ({"include": "enc/*"}, ["enc/b", "enc/w"]),
        ({"include": ["*/w", "step"], "exclude": "head*"}, ["enc/w", "step"]),
        (
            {"rename": [("^enc/", "body."), (r"\.(.)$", r"_\1")]},
            ["body_b", "body_w", "head/w", "step"],
        ),
    ],
)
def test_choosing_and_renaming(path, out, options, written):
    tsckpt.save(path, MODEL)
    done = tools.convert(path, out, **options)
    assert list(tsckpt.open(out)) == written
    assert_same(tsckpt.load(out), {new: MODEL[old] for old, new in done.written.items()})


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": ["step", "enc"]}, "no tensor matches 'enc'"),
        ({"exclude": "dec/*"}, "no tensor matches 'dec/"),
        ({"exclude": "*"}, "no tensor to write"),
        ({"rename": [("dec", "x")]}, "no name to rename matches 'dec'"),
        ({"rename": [(".*/", "")]}, "'enc/w' and 'head/w' would both become 'w'"),
        ({"rename": [("step", "")]}, "without a name"),
        ({"rename": [("(", "")]}, "cannot rename"),
        ({"rename": [("enc", r"\1")]}, "cannot rename"),
        ({"cast": "int8"}, "only floats"),
        ({"format": "npz"}, "ending does not suit"),
    ],
)
def test_mistakes_are_refused_before_writing(path, out, options, message, dry_run):
    tsckpt.save(path, MODEL)
    with pytest.raises(errors.InvalidArgumentError, match=message):
        tools.convert(path, out, dry_run=dry_run, **options)
    assert "out" not in listing(path)


def test_dry_run_reports_the_same_and_writes_nothing(path, out):
    tsckpt.save(path, MODEL)
    planned = tools.convert(path, out, exclude="step", dry_run=True)
    assert "out" not in listing(path)
    assert planned == tools.convert(path, out, exclude="step")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.posix
def test_replacing_needs_force_and_may_be_in_place(path, out, format):
    tsckpt.save(path, MODEL)
    tools.convert(path, out := out + FORMATS[format], format=format)
    with pytest.raises(FileExistsError):
        tools.convert(path, out)
    tools.convert(out, out, format=format, include="enc/w", force=True)
    assert_same(tsckpt.load(out), {"enc/w": MODEL["enc/w"]})


def test_cast_changes_only_floats(path, out):
    w = np.array([1.001, np.inf, np.nan, 1e-60, 3e38])
    tsckpt.save(path, {"w": w, "n": 3, "z": 1j, "s": "text"})
    tools.convert(path, out, cast="bfloat16")
    assert_same(tsckpt.load(out), tsckpt.load(path) | {"w": w.astype(ml_dtypes.bfloat16)})


@pytest.mark.parametrize("target", ["float16", "float8_e4m3fn"])
@pytest.mark.parametrize("others", [1, np.nan])
def test_cast_names_every_tensor_that_would_overflow(path, out, target, others):
    rows = {"a": [others, 1e5], "fine": [others], "c": [-1e5, others]}
    tsckpt.save(path, {name: np.array(values) for name, values in rows.items()})
    with pytest.raises(errors.InvalidArgumentError, match=r"overflow in 'a' [^']*, 'c' "):
        tools.convert(path, out, cast=target)


@pytest.mark.parametrize(
    ("format", "value", "cause"),
    [
        ("safetensors", np.array(["text"]), "string"),
        ("safetensors", 1j, "complex128"),
        ("npz", np.ones(2, ml_dtypes.bfloat16), "bfloat16"),
        ("npz", b"ends\0", "zero byte"),
        ("v1", np.uint64(1), "uint64"),
    ],
)
def test_what_the_destination_cannot_hold_is_named(path, out, format, value, cause):
    tsckpt.save(path, {"fine": 1.0, "odd": value, "odd too": value})
    with pytest.raises(
        errors.UnimplementedError, match=f"'odd' .*{cause}.*'odd too' .*use exclude"
    ):
        tools.convert(path, out + FORMATS[format], format=format)
    assert "out" not in listing(path)


def test_object_graph_is_left_out_of_safetensors_with_a_note(path, out):
    tsckpt.save(path, {"w": 1.0}, object_graph=True)
    assert "object graph" in tools.convert(path, f"{out}.safetensors").notes[0]
    assert tools.diff(path, f"{out}.safetensors").same


def test_damage_stops_a_conversion_unless_salvaged(path, out):
    tsckpt.save(path, {"a": np.ones(4), "b": np.ones(4), "c": np.ones(4)})
    flip_byte(f"{path}.data-00000-of-00001", 40)
    with pytest.raises(errors.DataLossError, match="'b' fails its checksum"):
        tools.convert(path, out)
    assert "out" not in listing(path)
    done = tools.convert(path, out, salvage=True)
    assert (done.dropped, list(tsckpt.load(out))) == (["b"], ["a", "c"])
    assert "'b' fails its checksum" in done.problems[0]


def test_salvage_keeps_the_shards_that_are_there(path, out):
    tsckpt.save(path, {"a": np.ones(4), "b": np.ones(4), "c": np.ones(4)}, max_shard_bytes=64)
    os.remove(f"{path}.data-00000-of-00002")
    done = tools.convert(path, out, salvage=True)
    assert (list(done.written), len(done.problems)) == (["c"], 1)
    assert done.problems[0].endswith("missing; it holds tensor 'a' and 1 more")


def test_damaged_graph_is_salvaged_around(path, out):
    tsckpt.save(path, {"w": 1.0}, object_graph=True)
    flip_byte(f"{path}.data-00000-of-00001", 30)
    assert len(tools.convert(path, out, salvage=True, strip_optimizer=True).written) == 1


def test_saved_model_is_not_broken_in_place(tmp_path):
    tsckpt.save(prefix := tmp_path / "variables/variables", MODEL)
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(errors.InvalidArgumentError, match="would no longer load"):
        tools.convert(tmp_path, prefix, exclude="step", force=True)


def test_tensorflow_1_slots_go_by_name(path, out):
    model = ["dense/kernel", "global_step", "Adam_layer/kernel", "bn/moving_mean", "momentum"]
    slots = ["Adam", "Adam_1", "adam_m", "adam_v", "Momentum", "RMSProp_1", "Adagrad"]
    state = [*(f"dense/kernel/{slot}" for slot in slots), "beta1_power", "training/Adam/iter"]
    state += ["w/.OPTIMIZER_SLOT/opt/m", "optimizer/iter"]
    tsckpt.save(path, dict.fromkeys(model + state, 1.0))
    assert tools.convert(path, out, strip_optimizer=True).dropped == sorted(state)
    again = tools.convert(out, path, strip_optimizer=True, force=True)
    assert (again.dropped, again.notes) == ([], ["found no optimizer state to strip"])


def test_progress_ends_at_its_total(path, out):
    tsckpt.save(path, MODEL | {"s": ["a", "b"]})
    calls = []
    tools.convert(path, out, progress=lambda *call: calls.append(call))
    assert calls[-1][0] == calls[-1][1] > 0


def test_rename_takes_a_mapping_but_no_bare_pair(tmp_path):
    tsckpt.save(source := tmp_path / "a", {"w1": 1})
    with pytest.raises(errors.InvalidArgumentError, match="rename must be"):
        tools.convert(source, tmp_path / "b", rename=("w1", "w2"))
    tools.convert(source, tmp_path / "b", rename={"w1": "kernel"})
    assert tsckpt.load(tmp_path / "b") == {"kernel": 1}


@pytest.mark.parametrize("format", ["v1", "v2", "npz"])
@pytest.mark.parametrize("dtype", ["float32", "string"])
def test_the_highest_rank(path, format, dtype):
    tensor = np.arange(6, dtype=np.float32)
    tensor = tensor.astype(bytes).astype(object) if dtype == "string" else tensor
    tensor = tensor.reshape(2, 3, *[1] * 62)
    tsckpt.save(path, {"w": tensor.T})
    tools.convert(path, between := f"{path}2{FORMATS[format]}", format=format)
    tools.convert(between, f"{path}3")
    assert_same(tsckpt.load(f"{path}3")["w"], tensor.T)
