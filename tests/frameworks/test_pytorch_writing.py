"""`format="pytorch"`, read back by PyTorch itself."""

import argparse
import collections
import enum
import pathlib
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tsckpt
from tests.frameworks.support import assert_equal, since
from tests.frameworks.test_pytorch_files import new_state
from tests.support import HOLDS, random_tensor, run_python
from tsckpt import errors, tools
from tsckpt._formats import archive_writer
from tsckpt._formats.pytorch.pickling import encode_constant
from tsckpt._values.handlers.pytorch.memory import from_numpy
from tsckpt._values.tree_spec import Constant

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
# PyTorch 2.5 reads these with `weights_only` from no file, not even from its own.
LATER_DTYPES = {"uint16", "uint32", "uint64"}
DTYPES = [n for n in HOLDS["pytorch"] if n not in LATER_DTYPES or torch.__version__ >= "2.7"]


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "state.pt")


def round_trip(path, state, **options):
    tsckpt.save(path, state, format="pytorch", durable=False)
    return torch.load(path, weights_only=True, **options)


def comparable(value):
    """Tensors by their bits and floats by their text, so that a NaN equals itself."""
    if isinstance(value, torch.Tensor):
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.reshape(-1))
        return value.dtype, value.shape, flat.numel() and flat.view(torch.uint8).tolist()
    if isinstance(value, dict):
        return type(value), [(repr(key), comparable(one)) for key, one in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(comparable, value))
    return repr(value)


@st.composite
def tensors(draw):
    shape = tuple(draw(st.lists(st.integers(0, 4), max_size=3)))
    tensor = from_numpy(
        random_tensor(draw(st.sampled_from(DTYPES)), shape, draw(st.integers(0, 9)))
    )
    return tensor.permute(draw(st.permutations(range(len(shape)))))


SCALARS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.integers(-(2**300), 2**300), st.floats()),
    *(st.text(), st.binary(), st.binary().map(bytearray), st.just("\udc80")),
    st.sampled_from([torch.bfloat16, torch.device("cuda", 1)]),
)
KEYS = (
    st.text("ab.é ", min_size=1) | st.integers(-3, 2**40) | st.tuples(st.integers(0, 3), st.none())
)
STATES = st.recursive(
    SCALARS | tensors(),
    lambda inner: st.one_of(
        *(st.lists(inner), st.lists(inner).map(tuple), st.dictionaries(KEYS, inner)),
        st.dictionaries(KEYS, inner).map(collections.OrderedDict),
        st.dictionaries(KEYS, st.integers(0, 9)).map(collections.Counter),
    ),
    max_leaves=12,
)


@settings(max_examples=200)
@given(st.dictionaries(KEYS, STATES, max_size=4))
def test_generated_states_come_back_equal(path, state):
    expected = comparable(state)
    assert comparable(round_trip(path, state)) == expected
    assert comparable(torch.load(path, weights_only=True, mmap=True)) == expected
    assert comparable(tsckpt.torch.load(path)) == expected


@since(torch, "2.7")
def test_sets_and_complex_numbers(path):
    state = {"set": {1, "a", (2, 3)}, "empty": set(), "z": 1 - 2j}
    assert round_trip(path, state) == state == tsckpt.load(path, nested=True)


@since(torch, "2.6")  # before that, it reads such offsets only in a file that is large enough
@pytest.mark.parametrize("mmap", [False, True])
def test_zip64(path, monkeypatch, mmap):
    monkeypatch.setattr(archive_writer, "_ZIP64_SIZE", 1000)
    state = {"large": torch.arange(1000.0), "after": torch.ones(2)}
    assert_equal(round_trip(path, state, mmap=mmap), state)


@pytest.mark.large
def test_a_storage_of_over_4_gib(path):
    state = {"large": torch.arange(2**29 + 5), "after": torch.ones(2)}
    assert_equal(round_trip(path, state, mmap=True), state)


def test_a_training_state_is_what_torch_save_would_hold(path):
    state, fresh = new_state(3), new_state(0)
    loaded = round_trip(path, state, mmap=True)
    for key in "model", "optimizer", "scheduler":
        assert_equal(loaded[key], state[key].state_dict())
    model = loaded["model"]
    assert model._metadata == state["model"].state_dict()._metadata
    assert model["0.weight"].data_ptr() == model["2.weight"].data_ptr()
    assert all(tensor.data_ptr() % 64 == 0 for tensor in model.values())
    tsckpt.load(path, into=fresh)
    assert_equal(fresh["optimizer"].state_dict(), state["optimizer"].state_dict())


def test_it_needs_no_pytorch(path):
    script = """
import sys, numpy as np, tsckpt
sys.modules["torch"] = None
with tsckpt.Writer(sys.argv[1], format="pytorch") as writer:
    writer.add("w", np.eye(2, dtype=np.float32))
    writer.add("rates", rates := [0.1, 1])
    rates.clear()
"""
    run_python(script, path)
    assert_equal(torch.load(path, weights_only=True), {"w": torch.eye(2), "rates": [0.1, 1]})


def test_other_kinds_become_the_nearest_that_weights_only_allows_and_restore_into_their_own(path):
    Pair, Mode = collections.namedtuple("Pair", "a b"), enum.Enum("Mode", "SLOW FAST")

    def make(n, mode):
        containers = collections.deque([n], 3), Pair(n, None), argparse.Namespace(rate=n)
        return dict(zip("dpn", containers, strict=True)) | {"mode": mode, "f": np.float32(n)}

    loaded = round_trip(path, make(1, Mode.FAST))
    assert_equal(
        loaded, {"d": [1], "p": {"a": 1, "b": None}, "n": {"rate": 1}, "mode": "FAST", "f": 1.0}
    )
    assert tsckpt.load(path, into=make(0, Mode.SLOW)) == make(1, Mode.FAST)


@pytest.mark.parametrize("item", [1, torch.ones(1)])
def test_a_deque_keeps_the_templates_limit_and_loses_no_item(path, item):
    tsckpt.save(path, {"d": collections.deque([item] * 2, 2)}, format="pytorch")
    assert tsckpt.load(path, into={"d": collections.deque(maxlen=2)})["d"].maxlen == 2
    with pytest.raises(errors.InvalidArgumentError, match="a deque of at most 1"):
        tsckpt.load(path, into={"d": collections.deque(maxlen=1)})


@pytest.mark.parametrize(
    "value", [pathlib.Path("a"), range(3), frozenset({1}), 1 << 3000, np.dtype("int8")], ids=type
)
def test_what_weights_only_could_not_read_is_refused_by_name(tmp_path, path, value):
    with pytest.raises(errors.UnimplementedError, match=r"'inner/odd'.*weights_only"):
        tsckpt.save(path, {"w": np.ones(2), "inner": {"odd": value}}, format="pytorch")
    assert not list(tmp_path.iterdir())


def test_a_dtypes_name_from_a_file_cannot_become_code():
    with pytest.raises(errors.UnimplementedError):
        encode_constant(Constant("float32\ncos\nsystem", "torch.dtype"))


@pytest.mark.parametrize("layout", ["to_sparse", "to_sparse_csr", "to_sparse_csc"])
def test_sparse_tensors_pass_between_all_writers_and_readers(tmp_path, path, layout):
    sparse = getattr(torch.eye(3) * 2, layout)()
    torch.save({"s": sparse}, stock := tmp_path / "stock.pt")
    tools.convert(stock, tmp_path / "v2")
    tools.convert(tmp_path / "v2", back := tmp_path / "back.pt")
    into = {"s": getattr(torch.eye(3).flip(0), layout)()}
    found = [round_trip(path, {"s": sparse}), torch.load(back, weights_only=True)]
    found += *map(tsckpt.torch.load, (path, stock, tmp_path / "v2")), tsckpt.load(stock, into=into)
    for one in found:
        assert one["s"].layout == sparse.layout
        assert_equal(one["s"].to_dense(), sparse.to_dense())


@pytest.mark.parametrize("name", ["out.pt", "out.PTH", "pytorch_model.bin"])
def test_convert_chooses_it_by_the_ending_and_keeps_the_whole_state(tmp_path, name):
    state = new_state(3) | {"note": "text", "home": pathlib.Path("a/b"), "span": range(3)}
    tsckpt.save(tmp_path / "v2", state)
    result = tools.convert(tmp_path / "v2", out := tmp_path / name)
    assert (result.format, result.dropped) == ("pytorch", [])
    assert [note.rpartition("become ")[2] for note in result.notes] == [
        "strings: 'home'",
        "None: 'span'",
    ]
    loaded = torch.load(out, weights_only=True)
    assert (loaded["note"], loaded["home"], loaded["span"]) == ("text", "a/b", None)
    for key in "model", "optimizer", "scheduler":
        assert_equal(loaded[key], state[key].state_dict())
    assert loaded["model"]["0.weight"].data_ptr() == loaded["model"]["2.weight"].data_ptr()


@pytest.mark.parametrize("source", ["flat.npz", "flat.safetensors"])
def test_convert_of_a_flat_source_gives_a_flat_dict(tmp_path, path, source):
    tsckpt.save(tmp_path / source, {"a.w": np.ones(2), "b.w": np.zeros(1)})
    tools.convert(tmp_path / source, path, rename={"^a": "c"}, cast="bfloat16")
    loaded = dict(sorted(torch.load(path, weights_only=True).items()))
    assert_equal(loaded, {"b.w": torch.zeros(1).bfloat16(), "c.w": torch.ones(2).bfloat16()})


def test_an_ending_alone_still_means_v2_and_a_manager_refuses_the_format(tmp_path, path):
    tsckpt.save(path, {"w": np.ones(2)})
    assert tsckpt.open(path).format == "v2"
    tsckpt.save(path, {"w": np.ones(2)}, format="pytorch")
    assert [zipfile.is_zipfile(one) for one in tmp_path.iterdir()] == [True]
    with pytest.raises(errors.InvalidArgumentError, match="a manager's format"):
        tsckpt.CheckpointManager(tmp_path / "run", format="pytorch")
