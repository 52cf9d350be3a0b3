"""`rename`, `exclude`, `resize`, `cast` and `strict`, into NumPy arrays."""

import dataclasses
import json
import pickle
import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tsckpt
from tests.states import exactly, on_all
from tests.support import assert_same, flip_byte, random_tensor
from tsckpt import Piece, errors
from tsckpt._core import casts, dtypes
from tsckpt._restore import casting

W = np.arange(12, dtype=np.float32).reshape(3, 4)
FILES = ["model", "v1", "model.safetensors", "model.npz"]


@pytest.fixture(params=FILES)
def save(request, tmp_path):
    def save(state):
        path = tmp_path / request.param
        tsckpt.save(path, state, format="v1" if request.param == "v1" else None)
        return path

    return save


@dataclasses.dataclass
class Layers:
    body: object
    head: object


class Strict:
    """Takes only a state with its own keys and shapes."""

    def __init__(self, **arrays):
        self.arrays = arrays

    def state_dict(self):
        return self.arrays

    def load_state_dict(self, state):
        if [(k, np.shape(v)) for k, v in state.items()] != [
            (k, np.shape(v)) for k, v in self.arrays.items()
        ]:
            raise ValueError("no")
        self.arrays = state


def suggested(error):
    return eval(f"dict({re.search(r', pass (.*)', str(error))[1]})")


def test_all_options_in_one_call(save):
    path = save({"old": {"w": W, "emb": W}, "head": W, "step": 7})
    model = {"w": np.zeros((3, 4), "f2"), "emb": np.full((5, 3), -1, "f8")}
    state = {"new": model, "head": np.ones(2), "extra": np.ones(1), "step": 0}
    options = {"exclude": ["head", "extra"], "resize": "*/emb", "cast": True}
    tsckpt.load(path, into=state, rename=[("^old/", "new/")], **options)
    emb = np.concatenate([W[:, :3], np.full((2, 3), -1)]).astype("f8")
    assert_same(model, {"w": W.astype("f2"), "emb": emb})
    assert (state["head"].tolist(), state["extra"].tolist(), state["step"]) == ([1, 1], [1], 7)


def test_a_swap_of_names_and_errors_under_the_new_ones(save):
    path, swap = save({"a": W, "b": -W}), [("a", "c"), ("b", "a"), ("c", "b")]
    state = tsckpt.load(path, into={"a": W * 0, "b": W * 0}, rename=swap)
    assert_same(state, {"a": -W, "b": W})
    with pytest.raises(errors.TensorNotFoundError, match="no tensor 'a'; did you mean 'aa'"):
        tsckpt.load(path, into={"a": W * 0}, rename={"a": "aa"})


def test_what_is_excluded_is_not_read(path):
    tsckpt.save(path, {"m": {"bad": np.ones(1000), "ok": W}, "n": {"x": 1, "y": 2}})
    flip_byte(f"{path}.data-00000-of-00001", 100)
    state = tsckpt.load(path, into={"m": None, "n": {"x": 0, "y": 0}}, exclude=["m/bad", "n/y"])
    assert exactly(state) == exactly({"m": {"ok": W}, "n": {"x": 1, "y": 0}})


@pytest.mark.parametrize("glob", ["head", "head/*", "head.*", "h*"])
def test_a_container_is_excluded_whether_or_not_it_is_stored(save, glob):
    for head in {"head": {"old": W}}, {}:
        state = Layers(W * 0, {"new": W * 2})
        tsckpt.load(save({"body": W, **head}), into=state, exclude=glob)
        assert_same(vars(state), {"body": W, "head": {"new": W * 2}})


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=3), st.booleans())
def test_resize_copies_the_common_part(path, sizes, is_cast):
    old, new = (tuple(pair[i] for pair in sizes) for i in (0, 1))
    stored = np.arange(np.prod(old), dtype="f4").reshape(old)
    tsckpt.save(path, {"w": stored}, durable=False)
    target = np.full(new[::-1], -1, "f8" if is_cast else "f4").T
    expected, common = target.copy(), tuple(slice(min(pair)) for pair in sizes)
    expected[common] = stored[common]
    tsckpt.load(path, into={"w": target}, resize="w", cast=is_cast)
    assert_same(target, expected)


def test_pieces_of_a_resized_tensor_on_three_ranks(path):
    tsckpt.save(path, {"w": W})

    def load(group):
        piece = Piece(np.full((2, 4), -1.0), shape=(6, 4), start=(2 * group.rank, 0))
        tsckpt.load(path, into={"w": piece}, resize="w", cast=True, group=group)
        return piece.array

    assert_same(np.concatenate(on_all(3, load)), np.concatenate([W, np.full((3, 4), -1.0)]))


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (np.zeros(12, "f4"), {"resize": "w"}),
        (np.zeros((3, 4), "i4"), {"cast": True}),
        (np.zeros((3, 4), "c8"), {"cast": True}),
        (np.zeros((3, 5), "f2"), {"cast": True}),
        (np.zeros((3, 5), "f2"), {"resize": "w"}),
    ],
)
def test_each_option_allows_only_its_own_difference(path, target, options):
    tsckpt.save(path, {"w": W})
    with pytest.raises(errors.MismatchError) as raised:
        tsckpt.load(path, into={"w": target}, **options)
    assert raised.value.mismatched == ["w"] and not target.any()


@pytest.mark.parametrize("source", ["float64", "float32", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("target", ["float64", "float32", "float16", "bfloat16"])
def test_a_cast_in_many_blocks_gives_what_astype_does(path, monkeypatch, source, target):
    monkeypatch.setattr(casting, "BUFFER_BYTES", 1000)
    monkeypatch.setattr(casting, "_TASK_ELEMENTS", 50)
    values = np.random.default_rng(0).normal(size=(31, 37))
    values[0, :3] = np.nan, -0.0, np.inf
    stored = {"w": values.astype(source), "s": values[1, 1, ...].astype(source)}
    tsckpt.save(path, stored)
    state, reports = {name: np.zeros(one.shape, target) for name, one in stored.items()}, []
    tsckpt.load(path, into=state, cast=True, progress=lambda *report: reports.append(report))
    assert_same(state, {name: one.astype(target) for name, one in stored.items()})
    assert reports[-1] == (stored["w"].nbytes + stored["s"].nbytes,) * 2


@pytest.mark.parametrize("layout", ["whole", "rows", "columns", "unaligned"])
@pytest.mark.parametrize("rows", [range(700), range(301, 690)])
def test_the_engine_rounds_to_bfloat16_as_it_reads(path, layout, rows):
    stored = np.random.default_rng(0).normal(size=(700, 501)).astype("f4")
    stored[400, 7] = np.nan if rows.start else 1
    if layout == "unaligned":
        entry = {"dtype": "F32", "shape": stored.shape, "data_offsets": [0, stored.nbytes]}
        header = json.dumps({"w": entry}).encode().ljust(201)
        with open(path := f"{path}.safetensors", "wb") as file:
            file.write(len(header).to_bytes(8, "little") + header + stored.tobytes())
    else:
        cuts = {"rows": np.s_[:350, :], "columns": np.s_[:, :9]}.get(layout)
        rest = {"rows": np.s_[350:, 0:], "columns": np.s_[0:, 9:]}.get(layout)
        first = cuts and Piece(stored[cuts], shape=stored.shape, start=(0, 0))
        second = rest and Piece(stored[rest], shape=stored.shape, start=[s.start for s in rest])
        tsckpt.save(path, iter([("w", first), ("w", second)]) if cuts else {"w": stored})
    guarded = np.zeros((len(rows) + 2, 501), ml_dtypes.bfloat16)
    piece = Piece(guarded[1:-1], shape=stored.shape, start=(rows.start, 0))
    tsckpt.load(path, into={"w": piece}, cast=True)
    assert_same(guarded, np.pad(stored[rows], ((1, 1), (0, 0))).astype(ml_dtypes.bfloat16))


def test_the_kernel_rounds_every_kind_of_float32_as_ml_dtypes_does():
    high = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    values = (high | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view("f4").reshape(-1)
    with np.errstate(all="ignore"):
        expected = values.astype(ml_dtypes.bfloat16)
        is_finite = np.isfinite(expected)
    types, overflows = (dtypes.resolve("float32"), dtypes.resolve("bfloat16")), np.isfinite(values)
    for chosen in is_finite, is_finite | ~overflows:
        out = np.empty_like(expected[chosen])
        casts.cast_floats(values[chosen], types[0], out, types[1])
        assert_same(out, expected[chosen])
    for value in values[overflows & ~is_finite]:
        with pytest.raises(errors.InvalidArgumentError, match="cannot hold"):
            casts.cast_floats(np.array([value]), types[0], out[:1], types[1])


@pytest.mark.parametrize(("dtype", "value"), [("float16", 7e4), ("bfloat16", 3.4e38)])
@pytest.mark.parametrize("strict", [True, False])
def test_an_overflow_is_an_error_that_changes_nothing(save, dtype, value, strict):
    path = save({"a": W, "b": W, "w": np.float32([1, np.nan, -value])})
    state = {"a": W * 0, "b": np.zeros((3, 4), ml_dtypes.bfloat16), "w": np.zeros(3, dtype)}
    with pytest.raises(errors.InvalidArgumentError, match=f"'w': {dtype} cannot hold") as raised:
        tsckpt.load(path, into=state, cast=True, strict=strict)
    assert "overwritten" not in str(raised.value)
    assert not any(array.any() for array in state.values())


def test_numpy_scalars_and_an_objects_arrays_are_adapted(path):
    tsckpt.save(path, {"o": Strict(w=W, head=W), "best": np.float64(0.5)})
    state = {"o": Strict(w=np.ones((4, 4)), new=W), "best": np.float32(0)}
    tsckpt.load(path, into=state, cast=True, resize="o/w", exclude=["o/head", "o/new"])
    assert_same(state["o"].arrays, {"w": np.concatenate([W, np.ones((1, 4))]), "new": W})
    assert exactly(state["best"]) == exactly(np.float32(0.5))


def test_tied_targets_are_compared_after_the_cast(path):
    tsckpt.save(path, {"a": W, "b": W.copy(), "c": -W})
    shared = np.zeros((3, 4))
    tsckpt.load(path, into={"a": shared, "b": shared}, cast=True)
    assert_same(shared, W.astype("f8"))
    with pytest.raises(errors.MismatchError, match="shares memory"):
        tsckpt.load(path, into={"a": shared, "c": shared[::-1]}, cast=True)


def test_not_strict_loads_what_fits_and_warns_once(save):
    path = save({"m": {"body": W, "head": W, "old": W}, "step": 3, "kind": np.int32([1])})
    state = {"m": Layers(W * 0, np.ones(2)), "new": np.ones(1), "step": 0, "kind": np.ones(1)}
    with pytest.raises(errors.MismatchError) as raised:
        tsckpt.load(path, into=state)
    with pytest.warns(errors.MismatchWarning) as caught:
        tsckpt.load(path, into=state, strict=False)
    (warning,) = caught
    for found in warning.message, pickle.loads(pickle.dumps(raised.value)):
        assert (found.missing, found.unexpected) == (["new"], ["m/old"])
        assert found.mismatched == ["m/head", "kind"]
    assert warning.filename == __file__
    assert_same(vars(state["m"]), {"body": W, "head": np.ones(2)})
    assert (state["step"], state["kind"][0], state["new"][0]) == (3, 1, 1)


@pytest.mark.filterwarnings("error")
def test_not_strict_is_silent_if_all_fits_and_raises_if_nothing_does(save):
    path = save({"old": {"a": W, "b": W}})
    assert_same(tsckpt.load(path, into={"old": {"a": W * 0}}, strict=False), {"old": {"a": W}})
    with pytest.raises(errors.TensorNotFoundError, match=r"nothing fits.*rename=") as raised:
        tsckpt.load(path, into={"new": {"a": W * 0, "b": W * 0}}, strict=False)
    assert raised.value.missing == ["new/a", "new/b"]


def test_not_strict_gets_past_an_object_that_refuses(path):
    tsckpt.save(path, {"o": Strict(a=W, b=W, c=W)})
    target = Strict(a=W * 0, b=np.ones(1), d=np.ones(1))
    with pytest.warns(errors.MismatchWarning) as caught:
        tsckpt.load(path, into={"o": target}, strict=False)
    (warning,) = caught
    assert_same(target.arrays, {"a": W, "b": np.ones(1), "d": np.ones(1)})
    found = warning.message
    assert (found.missing, found.unexpected, found.mismatched) == (["o/d"], ["o/c"], ["o/b"])


def test_ranks_leave_out_the_same(path):
    tsckpt.save(path, {"a": W, "b": W, "c": W})

    def load(group):
        state = {"a": W * 0, "b": W * 0, "c": W * 0} | {"ab"[group.rank]: np.zeros(1)}
        return tsckpt.load(path, into=state, strict=False, group=group)

    with pytest.warns(errors.MismatchWarning):
        states = on_all(2, load)
    assert [[one.any() for one in state.values()] for state in states] == [[0, 0, 1]] * 2


def test_the_error_suggests_arguments_that_load(save):
    layers = {f"h.{n}.{kind}": W + n for n in range(12) for kind in ("w", "mask")}
    path = save({"net": {**layers, "emb": W, "out.w": W, "out.b": W}})
    fields = [f"body.h.{n}.w" for n in range(12)] + ["body.emb", "cls.w", "cls.b"]
    arrays = {name: np.zeros((3, 4)) for name in fields} | {"body.emb": np.zeros((4, 4))}
    with pytest.raises(errors.TensorNotFoundError) as raised:
        tsckpt.load(path, into=arrays)
    assert suggested(raised.value) == {
        "rename": [("^net/", "body.")],
        "exclude": ["cls.*"],
        "resize": ["body.emb"],
        "cast": True,
    }
    tsckpt.load(path, into=arrays, **suggested(raised.value))
    assert arrays["body.h.11.w"][0, 0] == 11


def layers(*scopes):
    return {f"{scope}.{kind}": W * 0 for scope in scopes for kind in ("weight", "bias")}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (
            layers("enc.0", "enc.1", "dec.0", "dec.1"),
            layers("encoder.0", "encoder.1", "decoder.0", "decoder.1"),
            {(r"^enc\.", "encoder."), (r"^dec\.", "decoder.")},
        ),
        (
            layers("h.0.attn", "h.1.attn", "h.1.mlp"),
            layers("h.0.attn.base_layer", "h.1.attn.base_layer", "h.1.mlp"),
            {(r"\.attn\.", ".attn.base_layer.")},
        ),
        (
            layers("a.old.0", "a.old.1", "a.head"),
            layers("new.0", "new.1", "head"),
            {(r"^a\.old\.", "new."), (r"^a\.", "")},
        ),
    ],
)
def test_suggested_renames_pair_the_likeliest_names(path, old, new, expected):
    tsckpt.save(path, old)
    with pytest.raises(errors.MismatchError) as raised:
        tsckpt.load(path, into=new)
    assert {key: set(rules) for key, rules in suggested(raised.value).items()} == {
        "rename": expected
    }


def test_a_transposed_tensor_is_not_to_be_resized(path):
    tsckpt.save(path, {"a": W, "b": W})
    with pytest.raises(errors.MismatchError, match=r"transposed.*without 1 of its 2") as raised:
        tsckpt.load(path, into={"a": W * 0, "b": W.T * 0})
    assert suggested(raised.value) == {"exclude": ["b"]}


def test_no_suggestion_would_load_only_scalars(path):
    tsckpt.save(path, {"a": W, "step": 7})
    with pytest.raises(errors.MismatchError) as raised:
        tsckpt.load(path, into={"b": W * 0, "step": 0})
    assert "pass" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"exclude": "head"}, "no tensor matches 'head'"),
        ({"resize": ["w", "emb*"]}, "no tensor matches 'emb"),
        ({"rename": {"^enc": ""}}, "no name to rename matches"),
        ({"rename": {"[wb]": "x"}}, "would both become 'x'"),
        ({"rename": ("w", "x")}, "rename must be a list"),
        ({"rename": 3}, "rename must be a list"),
        ({"exclude": [re.compile("w")]}, "exclude is a glob"),
        ({"cast": "bfloat16"}, "cast is True or False"),
        ({"into": None, "cast": True}, "into=, which is not given"),
    ],
)
def test_wrong_options(path, options, cause):
    tsckpt.save(path, {"w": W, "b": W})
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        tsckpt.load(path, **{"into": {"w": W * 0}} | options)


def test_tensorflows_keys_go_by_their_short_names(path):
    tsckpt.save(path, {"net": {"w": W, "head": W}}, object_graph=True)
    state = {"body": Layers(np.zeros((3, 4)), np.ones(1))}
    rules = {"^net": "body", "/w$": "/body"}
    tsckpt.load(path, into=state, rename=rules, exclude="body/head", cast=True)
    assert_same(state["body"].body, W.astype("f8"))


def test_falling_back_leaves_nothing_of_a_damaged_step(tmp_path):
    manager = tsckpt.CheckpointManager(tmp_path)
    manager.save(1, {"w": np.ones(500)})
    manager.save(2, {"w": random_tensor("float64", (1000,))})
    flip_byte(f"{manager.path(2)}.data-00000-of-00001", 7000)
    with pytest.warns(RuntimeWarning), pytest.raises(errors.MismatchError, match="overwritten"):
        manager.restore(into={"w": np.zeros(1000)}, resize="w")
    assert manager.restore(1, into={"w": np.zeros(1000)}, resize="w")["w"].sum() == 500


def test_an_excluded_item_of_a_plain_list_keeps_the_templates_value(path):
    tsckpt.save(path, {"stages": [{"lr": 1.0, "epochs": 2}, "saved", None]})
    template = {"stages": [{"lr": 0.5, "epochs": 0}, "own", None]}
    restored = tsckpt.load(path, into=template, exclude=["stages/0/lr", "stages/1"])
    assert restored == {"stages": [{"lr": 0.5, "epochs": 2}, "own", None]}
