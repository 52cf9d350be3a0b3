"""The commands tell weights from the rest of a training state, without any framework."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tsckpt
from tests.states import every_kind_of_state, exactly, pytorch_sample
from tests.support import FIXTURES, assert_same
from tsckpt import cli, errors, tools

SECRET = "made-up-token"
SAMPLE = FIXTURES / "pytorch/zip.pt"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def full(value):
    return np.full(2, value, np.float32)


def nested(path):
    return exactly(tsckpt.load(path, nested=True))


def non_weights(x):
    """Return a part of a state for each kind of non-weight, with `x` as its values."""
    adam = {"state": {0: {"step": full(x), "exp_avg": full(x)}}, "param_groups": [{"lr": full(x)}]}
    return {
        "pytorch": {"disc": adam},
        "pytorch, flattened": {
            "optim.state.w.exp_avg": full(x),
            "optim.param_groups.w.lr": full(x),
        },
        "scheduler": {"warmup": {"last_epoch": 3, "base_lrs": [full(x)], "_last_lr": [full(x)]}},
        "optax": {"train": {"opt_state": ((full(x), {"w": full(x)}),)}},
        "optax, as dicts": {"tx": {"0": {"count": 1, "mu": full(x), "nu": full(x)}}},
        "by its key": {"optimizer": {"m": full(x), "v": full(x)}},
        "tensorflow 1": {"w/Adam_1": full(x), "beta2_power": full(x)},
        "python": {"args": {"decay": x, "betas": (x, x), "z": [[x]], "best": np.float64(x)}},
    }


@pytest.mark.parametrize("kind", non_weights(0))
@pytest.mark.parametrize("ending", ["", ".safetensors"])
def test_cast_and_average_change_only_weights(kind, ending):
    for name, x in ("a", 0.5), ("b", 0.999):
        tsckpt.save(name + ending, {"w": full(x), **non_weights(x)[kind]})
    rest = {key: value for key, value in tsckpt.load("b" + ending).items() if key != "w"}
    tools.convert("b" + ending, "cast", cast="bfloat16")
    assert_same(tsckpt.load("cast"), rest | {"w": full(0.999).astype(ml_dtypes.bfloat16)})
    tools.average(["a" + ending, "b" + ending], "mean")
    assert_same(tsckpt.load("mean"), rest | {"w": full((0.5 + float(full(0.999)[0])) / 2)})


@pytest.mark.parametrize(
    "weights",
    [
        {"opt": {"w": full(1)}, "opt_proj": (full(1), full(1)), "noise_scheduler": {"b": full(1)}},
        {"optimizer": {"target": {"w": full(1)}}},
        {"params": {"optimizer": {"w": full(1)}, "prior": {"mu": full(1), "nu": full(1)}}},
        {"pair": (np.array(1, np.int32), {"w": full(1)}, {"w": full(1)})},
    ],
)
def test_weights_that_only_look_like_optimizer_state(weights):
    tsckpt.save("a", weights)
    done = tools.convert("a", "b", strip_optimizer=True, cast="float16")
    assert (done.dropped, done.notes) == ([], ["found no optimizer state to strip"])
    assert "float32" not in {tensor.dtype for tensor in tools.ls("b").tensors}


def test_what_is_not_cast_cannot_overflow_and_a_note_says_if_nothing_is():
    tsckpt.save("a", {"scale": 65536.0 * 4, **non_weights(1e30)["pytorch"]})
    assert "nothing is cast" in tools.convert("a", "b", cast="float16").notes[0]
    assert nested("b") == nested("a")


def test_a_chosen_part_of_an_optimizer_is_still_known_as_one():
    tsckpt.save("a", {"w": full(1), **non_weights(1)["pytorch"]})
    tools.convert("a", "b", exclude="*/param_groups/*", strip_optimizer=True)
    assert list(tsckpt.load("b")) == ["w"]


def test_average_takes_an_optimizer_and_a_log_that_have_grown():
    empty = {"state": {}, "param_groups": [{"lr": 1}]}
    tsckpt.save("a", {"w": full(1), "disc": empty, "best": None, "log": {"loss": [0.5]}})
    last = {
        "w": full(3),
        **non_weights(2)["pytorch"],
        "best": 0.1,
        "log": {"loss": [0.5, 0.1], 7: 1.0},
    }
    tsckpt.save("b", last)
    tools.average(["a", "b"], "mean")
    assert nested("mean") == exactly(last | {"w": full(2)})


def test_average_knows_a_number_by_any_source():
    tsckpt.save("a", {"w": full(1), "rate": 0.5})
    tsckpt.save("b.npz", {"w": full(3), "rate": 0.25})
    tools.average(["a", "b.npz"], "mean")
    assert_same(tsckpt.load("mean"), {"w": full(2), "rate": 0.25})


TEXTS = {
    "string": SECRET,
    "bytes": SECRET.encode(),
    "bytearray": bytearray(SECRET.encode()),
    "path": Path("/home", SECRET),
    "list": ["a", SECRET],
    "mixed": [None, SECRET],
    "set": {(1, SECRET)},
    "surrogate": SECRET + "\udcff",
}
PUBLISHING = [
    ("out/m.safetensors", {}),
    ("out/m.safetensors", {"max_shard_bytes": 8}),
    ("out/m", {"strip_optimizer": True}),
    ("out/m.npz", {"strip_optimizer": True}),
]


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
@pytest.mark.parametrize(("out", "options"), PUBLISHING)
def test_text_stays_out_of_what_is_published(text, out, options):
    tsckpt.save("a", {"w": full(1), "args": {"token": text, "rate": 0.5}})
    notes = " ".join(tools.convert("a", out, **options).notes)
    assert "paths are left out: 'args/token" in notes and SECRET not in notes
    assert tsckpt.load(out, nested=True)["args"]["rate"] == 0.5
    content = b"".join(file.read_bytes() for file in Path("out").iterdir())
    assert SECRET.encode() not in content and SECRET.encode().hex().encode() not in content


@pytest.mark.parametrize(("out", "options"), PUBLISHING[:3])
def test_text_is_kept_on_request(out, options):
    tsckpt.save("a", state := {"w": full(1), "args": TEXTS})
    assert tools.convert("a", out, keep_text=True, **options).dropped == []
    assert nested(out) == exactly(state)
    assert tools.diff("a", out).same


def test_text_stays_in_a_plain_copy_and_a_vocabulary_is_no_text():
    tsckpt.save("a", {"words": np.array([b"a", b"b"], object), "name": "run", "none": None})
    assert tools.convert("a", "copy").notes == []
    assert nested("copy") == nested("a")
    assert tools.convert("a", "stripped", strip_optimizer=True).dropped == ["name"]
    assert list(tsckpt.load("stripped", nested=True)) == ["words", "none"]


def test_text_that_was_not_chosen_is_not_named():
    tsckpt.save("a", {"w": full(1), "name": "run", "out": Path("a")})
    assert tools.convert("a", "b.safetensors", include="w").notes == []
    tools.convert("a", "c.safetensors", include="w", keep_text=True)
    assert list(tsckpt.load("c.safetensors", nested=True)) == ["w"]


@pytest.mark.parametrize("words", ["convert a", "average a a --out"])
def test_the_commands_have_a_flag_for_text(words, capsys):
    tsckpt.save("a", {"w": full(1), "name": SECRET})
    assert cli.main([*words.split(), "bare.safetensors"]) == 0
    assert "'name'; --keep-text would keep them" in capsys.readouterr().err
    assert cli.main([*words.split(), "all.safetensors", "--keep-text"]) == 0
    has_it = [SECRET.encode() in Path(f"{n}.safetensors").read_bytes() for n in ("bare", "all")]
    assert has_it == [False, True]


def test_dropping_a_tensor_keeps_the_plain_values_beside_it():
    tsckpt.save("a", {"w": full(1), "ema": {"w": full(1), "seed": 2**99}})
    tools.convert("a", "b", exclude="ema/w")
    assert tsckpt.load("b", nested=True)["ema"] == {"seed": 2**99}


@pytest.mark.parametrize("keep_text", [False, True])
def test_a_pickles_plain_values_become_tensors_where_there_is_no_structure(keep_text):
    done = tools.convert(SAMPLE, "a.npz", keep_text=keep_text)
    loaded = tsckpt.load("a.npz")
    assert_same(loaded["arrays/numbers"], pytorch_sample()["arrays"]["numbers"])
    assert_same(loaded["optimizer/param_groups/0/betas"], np.array([0.5, 0.25]))
    assert ("arrays/words" in loaded) == keep_text and set(done.written) == set(loaded)
    difference = tools.diff(SAMPLE, "a.npz")
    assert (difference.added, difference.changed) == ([], [])
    assert "'plain/0'" in done.notes[-2] and "plain/0" in difference.removed


def test_one_state_has_no_difference_between_formats():
    tsckpt.save("a", pytorch_sample())
    tools.convert(SAMPLE, "a.safetensors", keep_text=True)
    for other in "a", "a.safetensors":
        assert tools.diff(SAMPLE, other).same and tools.diff(other, SAMPLE).same
    tsckpt.save("every", every_kind_of_state())
    assert tools.diff("every", "every").same


@pytest.mark.parametrize(
    ("a", "b", "dtypes"),
    [
        (None, 1, ("None", "int64")),
        (2**99, 2**99 + 1, ("int", "int")),
        (Path("a"), Path("b"), ("path", "path")),
        (Path("a"), "a", ("path", "string")),
        ({1}, {2}, ("set", "set")),
        (None, full(1), ("None", "float32")),
    ],
)
def test_diff_compares_values_that_are_no_tensors(a, b, dtypes):
    for name, value in ("a", a), ("b", b):
        tsckpt.save(name, {"w": full(1), "args": {"x": value}})
    (change,) = tools.diff("a", "b").changed
    assert (change.name, change.dtypes) == ("args/x", dtypes)
    assert tools.diff("a", "b", exclude="args/*").same
    assert not tools.diff("a", "b", include="args/x").same


def test_diff_adds_removes_and_renames_plain_values():
    tsckpt.save("a", {"w": full(1), "old": None})
    tsckpt.save("b", {"w": full(1), "new": None})
    assert tools.diff("a", "b") == tools.Difference(["new"], ["old"], [], 1)
    assert tools.diff("a", "b", rename={"old": "new"}).same
    with pytest.raises(errors.InvalidArgumentError, match="no tensor matches"):
        tools.diff("a", "b", include="other")


def test_diff_still_sees_other_names():
    tsckpt.save("a", {"enc": {"w": full(1)}})
    tsckpt.save("b", {"enc.w": full(1)})
    assert tools.diff("a", "b") == tools.Difference(["enc.w"], ["enc/w"], [], 0)
