"""What `torch.save` and `torch.distributed.checkpoint` write, with PyTorch as the oracle."""

import collections
import functools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import tsckpt
from tests.fixtures.make_pytorch import InColumns
from tests.frameworks.support import assert_equal, since
from tests.states import exactly
from tests.support import assert_same
from tsckpt import errors, tools

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DTYPES = [
    *["float64", "float32", "float16", "bfloat16", "complex64", "complex128", "bool"],
    *["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"],
    *["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"],
]
if torch.__version__ < "2.7":  # which lacks the last, and cannot save the wide unsigned ones
    DTYPES = [name for name in DTYPES[:-1] if name not in ("uint16", "uint32", "uint64")]
SAVERS = {
    "zip": torch.save,
    "legacy": functools.partial(torch.save, _use_new_zipfile_serialization=False),
}
SCALARS = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=3), st.binary(max_size=3)
)


@st.composite
def views(draw):
    """Some tensors that share one storage, with any offsets and strides."""
    dtype, rng = getattr(torch, draw(st.sampled_from(DTYPES))), np.random.default_rng(0)
    bits = rng.integers(0, 2 if dtype is torch.bool else 256, 200 * dtype.itemsize, np.uint8)
    storage, tensors = torch.from_numpy(bits).view(dtype), []
    for shape in draw(st.lists(array_shapes(min_dims=0, min_side=0, max_side=4), max_size=3)):
        strides = [draw(st.integers(0, 20)) for _ in shape]
        tensors.append(storage.as_strided(shape, strides, draw(st.integers(0, 19))))
    return [storage.reshape(10, 20), *tensors]


def states(keys):
    def containers(inner):
        pairs = st.dictionaries(keys, inner, min_size=1, max_size=3)
        return st.one_of(pairs, pairs.map(collections.OrderedDict), st.tuples(inner, inner))

    values = st.recursive(
        views() | SCALARS | st.lists(SCALARS, max_size=3), containers, max_leaves=6
    )
    return st.dictionaries(keys, values, min_size=1, max_size=3)


def as_arrays(value):
    if isinstance(value, torch.Tensor):
        data = value.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        flat = data.detach().flatten().as_strided((data.numel(),), (1,)).view(torch.uint8).numpy()
        return flat.view(tsckpt._core.dtypes.resolve(value.dtype).numpy).reshape(value.shape)
    if isinstance(value, dict):
        return type(value)((key, as_arrays(item)) for key, item in value.items())
    return type(value)(map(as_arrays, value)) if isinstance(value, list | tuple) else value


def tensors_in(value, name=None):
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors_in(item, str(key) if name is None else f"{name}/{key}")


@settings(max_examples=100)
@given(
    states(st.text("ab.é", min_size=1, max_size=2) | st.integers(0, 9) | st.just((1, "a"))),
    st.sampled_from(sorted(SAVERS)),
    st.integers(1, 5),
    st.data(),
)
def test_generated_states(path, state, saver, protocol, data):
    SAVERS[saver](state, path, pickle_protocol=protocol)
    expected = as_arrays(dict(tensors_in(state)))
    assert_same(tsckpt.load(path), expected)
    assert exactly(tsckpt.load(path, nested=True)) == exactly(as_arrays(state))
    with tsckpt.open(path) as checkpoint:
        assert checkpoint.verify() == []
        for name, array in expected.items():
            index = data.draw(basic_indices(array.shape))
            assert_same(checkpoint[name][index], array[index])


@settings(max_examples=60)
@given(states(st.text("abé", min_size=1, max_size=2)))
def test_generated_states_in_a_distributed_checkpoint(path, state):
    def with_plain_dicts(value):
        is_dict = isinstance(value, dict)
        return {key: with_plain_dicts(item) for key, item in value.items()} if is_dict else value

    shutil.rmtree(path, ignore_errors=True)
    dcp.save(state, checkpoint_id=path)
    expected = with_plain_dicts(as_arrays(state))
    assert exactly(tsckpt.load(path, nested=True)) == exactly(expected)
    listed = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    assert set(tsckpt.load(path)) == {
        name for name, one in listed.items() if hasattr(one, "chunks")
    }
    assert tools.verify(path).ok


@pytest.fixture(params=SAVERS)
def save(request):
    return SAVERS[request.param]


class Tagged(torch.Tensor):
    pass


class Options(dict):
    pass


def test_parameters_subclasses_and_put_off_signs(path, save):
    marked, complex_ = torch.nn.Parameter(torch.ones(2)), torch.tensor([1 + 2j, 3 - 4j])
    marked.group = "decay"
    state = {
        "parameter": torch.nn.Parameter(torch.rand(2, 3)),
        "marked": marked,
        "tagged": torch.rand(3).as_subclass(Tagged),
        "conjugated": complex_.conj(),
        "negated": torch._neg_view(complex_),
        "channels_last": torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    }
    save(state, path)
    assert_same(tsckpt.load(path), as_arrays(state))


def test_large_views(path, save):
    base = torch.rand(40, 300, 500)
    state = {
        "all": base,
        "turned": base.permute(2, 0, 1),
        "sparse": base[::13, 5, ::7],
        "run": base[3:],
    }
    save(state, path)
    assert_same(tsckpt.load(path), as_arrays(state))
    tools.convert(path, f"{path}.safetensors")
    assert_same(tsckpt.load(f"{path}.safetensors"), as_arrays(state))


ODD_TENSORS = {
    "quantized": (
        lambda: torch.quantize_per_tensor(torch.eye(3), 0.1, 2, torch.qint8),
        "quantized",
    ),
    "meta": (lambda: torch.eye(3, device="meta"), "meta"),
    "bits": (lambda: torch.eye(3, dtype=torch.uint8).view(torch.bits8), "bits8"),
}


@pytest.mark.parametrize(("make", "kind"), ODD_TENSORS.values(), ids=ODD_TENSORS)
def test_a_tensor_that_we_cannot_read_is_refused_by_name(path, save, make, kind):
    save({"odd": make(), "w": torch.ones(2)}, path)
    assert [(t.dtype, t.shape) for t in tools.ls(path).tensors] == [
        (kind, (3, 3)),
        ("float32", (2,)),
    ]
    assert tools.verify(path).ok
    for read in lambda: tsckpt.load(path), lambda: tools.convert(path, f"{path}2"):
        with pytest.raises(errors.UnimplementedError, match=f"tensor 'odd' cannot be read.*{kind}"):
            read()
    assert tsckpt.load(path, "w")["w"].tolist() == [1, 1]
    assert tools.convert(path, f"{path}2", salvage=True).dropped == ["odd"]


def new_model():
    model = torch.nn.Sequential(
        torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
    )
    model[2].weight = model[0].weight
    model.register_buffer("cache", torch.ones(1), persistent=False)
    return model


def new_state(steps):
    optimizer = torch.optim.AdamW((model := new_model()).parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])
    for _ in range(steps):
        model(torch.rand(4, 3)).square().sum().backward()
        optimizer.step(), scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def test_a_run_is_carried_over(path, save):
    saved = {name: one.state_dict() for name, one in new_state(2).items()}
    save(saved | {"step": 2}, path)
    tools.convert(path, converted := f"{path}2")
    for source in path, converted:
        state = tsckpt.load(source, into=new_state(0) | {"step": 0})
        assert state.pop("step") == 2
        assert_equal({name: one.state_dict() for name, one in state.items()}, saved)
        model = tsckpt.torch.load(source)["model"]
        assert (
            model["0.weight"] is model["2.weight"] and model._metadata == saved["model"]._metadata
        )


def test_a_pickled_module_gives_its_state_dict_and_a_dicts_subclass_its_items(path, save):
    save(
        {"model": (model := new_model()), "options": Options(w=torch.ones(1)), "to": torch.half},
        path,
    )
    with pytest.warns(RuntimeWarning) as warned:
        state = tsckpt.torch.load(path)
    assert_equal(
        state, {"model": model.state_dict(), "options": {"w": torch.ones(1)}, "to": torch.half}
    )
    assert len(warned) == 2


@pytest.mark.parametrize("protocol", [2, 5])
def test_numpys_values(path, protocol):
    grid = np.arange(6).reshape(2, 3)
    state = {"c": grid, "f": grid.T, "best": np.float32(0.5), "rng": np.random.get_state()}
    torch.save(state | {np.int64(3): grid.astype(">f4")}, path, pickle_protocol=protocol)
    assert exactly(tsckpt.load(path, nested=True)) == exactly(state | {3: grid.astype("f4")})
    assert list(tsckpt.open(path)) == ["3", "c", "f", "rng/1"]


@pytest.mark.parametrize("count", [10, 10_000])
def test_numpys_arrays_beside_tensors_are_listed_unless_they_are_small(path, count):
    torch.save(state := {"array": np.arange(count, dtype="f8"), "w": torch.ones(1)}, path)
    listing = tools.ls(path)
    assert (len(listing.tensors), len(listing.notes)) == ((1, 1) if count == 10 else (2, 0))
    tools.convert(path, file := f"{path}.safetensors")
    assert exactly(tsckpt.load(file, nested=True)) == exactly(as_arrays(state))
    assert tools.diff(path, file).same


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::RuntimeWarning")
def test_a_named_tuple_keeps_its_tensors_and_a_quantized_module_is_refused(path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2))
    torch.save(
        {"m": torch.ao.quantization.quantize_dynamic(model), "p": Pair(torch.ones(1), 2)}, path
    )
    assert_equal(tsckpt.torch.load(path, "p"), {"p": (torch.ones(1), 2)})
    with pytest.raises(errors.UnimplementedError, match=r"'m/0\._packed_params' cannot be read"):
        tsckpt.load(path)


@since(torch, "2.6")
def test_a_file_that_was_saved_without_checksums(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.ones(2), path)
    finally:
        torch.serialization.set_crc32_options(True)
    verdict = tools.verify(path)
    assert verdict.ok and "no checksums" in verdict.notes[0]
    assert tsckpt.load(path)["tensor"].tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@since(torch, "2.8")
def test_programs_are_named(tmp_path):
    torch.jit.script(model := torch.nn.Linear(2, 2)).save(tmp_path / "m.pt")
    torch.export.save(torch.export.export(model, (torch.ones(2),)), tmp_path / "m.pt2")
    for name, kind in ("m.pt", "TorchScript"), ("m.pt2", "torch.export"):
        with pytest.raises(errors.DataLossError, match=f"{kind}.*does not read"):
            tsckpt.open(tmp_path / name)


@pytest.mark.parametrize(
    "options",
    [{"planner": InColumns()}, pytest.param({"use_collectives": False}, marks=since(torch, "2.9"))],
)
def test_a_distributed_checkpoint_of_a_run(path, options):
    state = new_state(2)
    dcp.save(
        {"model": state["model"], "optimizer": state["optimizer"]}, checkpoint_id=path, **options
    )
    tsckpt.load(path, into={"model": (model := new_model())})
    assert_equal(model.state_dict(), state["model"].state_dict())
    done = tools.convert(path, f"{path}2", strip_optimizer=True, rename={r"^model\.": ""})
    assert (
        set(done.written.values())
        == set(tsckpt.load(f"{path}2", nested=True))
        == set(model.state_dict())
    )


def test_verify_checks_a_storage_that_no_listed_tensor_uses(path):
    model = torch.nn.Linear(2, 2)
    model.grid = torch.full((16,), 1.25)  # neither a parameter nor a buffer
    torch.save(model, path)
    assert tools.verify(path).ok
    sound = Path(path).read_bytes()
    Path(path).write_bytes(sound.replace(model.grid.numpy().tobytes(), bytes(64)))
    assert "the storage '2' fails its checksum" in tools.verify(path).problems[0]
    Path(path).write_bytes(sound.replace(b"/data/2", b"/data/9"))
    assert "the storage '2' is missing" in tools.verify(path).problems[0]


def test_verify_finds_an_unlisted_storage_cut_off_in_a_legacy_file(path):
    model = torch.nn.Identity()
    model.grid = torch.ones(16)
    torch.save(model, path, _use_new_zipfile_serialization=False)
    assert tools.verify(path).ok
    Path(path).write_bytes(Path(path).read_bytes()[:-4])
    assert "the storage" in tools.verify(path).problems[0]


@pytest.mark.parametrize("is_part", [False, True])
def test_what_a_compiled_module_saved_fills_one_that_is_not_compiled(path, is_part):
    saved, plain = new_state(2)["model"], new_model()
    if is_part:
        compiled = torch.nn.Sequential(saved[0], torch.compile(saved[1], backend="eager"), saved[2])
    else:
        compiled = torch.compile(saved, backend="eager")
    torch.save(compiled.state_dict(), path)
    tsckpt.load(path, into=plain)
    assert_equal(plain.state_dict(), saved.state_dict())
