"""PyTorch's tensors on the CPU."""

import os

import ml_dtypes
import numpy as np
import pytest
import torch

import tsckpt
from tests.frameworks.support import assert_equal
from tests.support import V2_DTYPES, assert_same, random_tensor
from tsckpt.data import TensorSliceDataset


def test_pytorch_parameters_and_bfloat16(path):
    values = {"w": torch.nn.Parameter(torch.eye(2, 3).T), "h": torch.tensor([1.5]).bfloat16()}
    tsckpt.save(path, values)
    expected = {"w": np.eye(3, 2, dtype=np.float32), "h": np.array([1.5], ml_dtypes.bfloat16)}
    assert_same(tsckpt.load(path, like=values), expected)


DTYPES = [name for name in V2_DTYPES if hasattr(torch, name) and not name.startswith("q")]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2)])
def test_every_dtype_keeps_its_bits(path, dtype, shape):
    tsckpt.save(path, {"w": (array := random_tensor(dtype, shape))})
    tensor = tsckpt.torch.load(path)["w"]
    assert (tensor.dtype, tensor.shape) == (getattr(torch, dtype), shape)
    tsckpt.load(path, into={"w": (other := torch.empty(shape, dtype=tensor.dtype))})
    tsckpt.save(path, {"new": tensor, "filled": other})
    assert_same(tsckpt.load(path), {"new": array, "filled": array})


def test_load_gives_tensors_in_the_saved_containers(path):
    tsckpt.save(
        path, {"a": [torch.ones(2), {"n": 1}], "words": np.array([b"x"], object), "b": None}
    )
    state = tsckpt.torch.load(path)
    assert state["a"][0].tolist() == [1, 1] and state["a"][1:] == [{"n": 1}]
    assert isinstance(state["words"], np.ndarray)
    assert tsckpt.torch.load(path, "b") == {"b": None}


def size_of(path):
    return sum(map(os.path.getsize, tsckpt.open(path).files[1:]))


def in_the_background(path, state):
    with tsckpt.CheckpointManager(f"{path}-run") as manager:
        manager.save(1, state, background=True)
    tsckpt.tools.convert(f"{path}-run", path)


@pytest.mark.parametrize("count", [10, 100_000])
@pytest.mark.parametrize(
    "save",
    [
        tsckpt.save,
        in_the_background,
        lambda path, state: tsckpt.save(path, state, max_shard_bytes=30_000),
        lambda path, state: tsckpt.commit_parts(path, [tsckpt.save_part(path, state)]),
    ],
)
def test_tied_weights_are_stored_once_under_both_names(tf, path, save, count):
    weight = torch.rand(count, 2)
    save(path, {"head": weight, "body": {"emb": weight.detach()}, "transposed": weight.T})
    assert 0 <= size_of(path) - 2 * weight.nbytes < 64 * 30
    for name in "head", "body/emb":
        assert_same(tf.train.load_variable(path, name), weight.numpy())
    state = tsckpt.torch.load(path)
    assert state["head"] is state["body"]["emb"] and torch.equal(state["transposed"], weight.T)
    assert tsckpt.open(path).verify() == []


@pytest.mark.parametrize("format", ["v1", "safetensors", "npz"])
def test_other_formats_store_tied_weights_twice(tmp_path, format):
    weight, path = torch.rand(3), tmp_path / f"m.{format}"
    tsckpt.save(path, {"a": weight, "b": weight}, format=format)
    assert_same(tsckpt.load(path), dict.fromkeys("ab", weight.numpy()))


def test_tools_keep_a_tie_only_where_it_holds(path):
    weight = torch.ones(100_000)
    tsckpt.save(f"{path}1", {"a": weight, "b": weight, "c": weight})
    tsckpt.tools.convert(f"{path}1", path, exclude="a", cast="float16")
    assert size_of(path) == weight.nbytes // 2 and list(tsckpt.load(path)) == ["b", "c"]
    tsckpt.save(f"{path}2", {"a": weight, "b": 3 * weight, "c": weight})
    tsckpt.tools.average([f"{path}2", f"{path}1"], path, force=True)
    assert [array[0] for array in tsckpt.load(path).values()] == [1, 2, 1]
    assert size_of(path) == 2 * weight.nbytes


@pytest.mark.parametrize(
    "dtype", ["float32", "bfloat16", "float8_e5m2", "int64", "bool", "complex128"]
)
def test_pytorch_tensors_are_filled_in_place(path, dtype):
    source = torch.arange(600_000).reshape(600, 1000).remainder(3).to(getattr(torch, dtype))
    tsckpt.save(path, {"plain": source, "view": source, "scalar": source[0, 1], "none": source[:0]})
    state = {
        "plain": torch.zeros_like(source),
        "view": torch.zeros(1001, 1200, dtype=source.dtype)[1:, ::2].T,
        "scalar": torch.zeros_like(source[0, 1]),
        "none": torch.zeros_like(source[:0]),
    }
    assert tsckpt.load(path, into=state) is state
    assert state["plain"].tolist() == state["view"].tolist() == source.tolist()
    assert state["scalar"].item() == 1
    state["plain"].untyped_storage().resize_(0)  # as sharded training does


def test_a_live_model_with_tied_weights_is_restored(path):
    def new_model():
        model = torch.nn.Sequential(
            torch.nn.Linear(9, 9), torch.nn.Linear(9, 9), torch.nn.BatchNorm1d(9)
        )
        model[1].weight = model[0].weight
        return model

    trained, fresh, x = new_model(), new_model(), torch.rand(4, 9)
    tsckpt.save(path, {"model": trained.state_dict()})
    stale_loss = fresh(x).sum()
    tsckpt.load(path, into={"model": fresh.state_dict(keep_vars=True)})
    assert torch.equal(fresh.eval()(x), trained.eval()(x))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale_loss.backward()


def test_pytorch_tensors_that_cannot_be_filled_are_refused(path):
    tsckpt.save(path, {"w": torch.ones(4, 4)})
    freed = torch.zeros(4, 4)
    freed.untyped_storage().resize_(0)
    refused = {
        "lost its storage": freed,
        "device meta": torch.zeros(4, 4, device="meta"),
        "sparse": torch.zeros(4, 4).to_sparse(),
        "share memory": torch.zeros(4).expand(4, 4),
        "elements share": torch.zeros(7).unfold(0, 4, 1),
        "conjugated": torch.zeros(4, 4, dtype=torch.complex64).conj(),
        "initialised": torch.nn.UninitializedParameter(),
        "into has float16": torch.zeros(4, 4).half(),
    }
    for cause, tensor in refused.items():
        with pytest.raises(tsckpt.errors.InvalidArgumentError, match=f"tensor 'w': .*{cause}"):
            tsckpt.load(path, into={"w": tensor})


@pytest.mark.parametrize("kept_bytes", [0, 12])
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.conj(), lambda t: t[1:]])
def test_a_pytorch_tensor_whose_storage_was_freed_is_refused(tmp_path, kept_bytes, view):
    tensor = view(torch.ones(100_000, dtype=torch.complex64))
    tensor.untyped_storage().resize_(kept_bytes)
    manager = tsckpt.CheckpointManager(tmp_path)
    for background in False, True:
        with pytest.raises(tsckpt.errors.InvalidArgumentError, match=r"'w': .*lost its storage"):
            manager.save(1, {"w": tensor}, background=background)
    with pytest.raises(tsckpt.errors.InvalidArgumentError, match="lost its storage"):
        manager.save(1, {"w": tsckpt.Piece([tensor], shape=(1, len(tensor)), start=(0, 0))})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_saving_leaves_a_pytorch_tensors_storage_resizable(tmp_path, dtype):
    tensor = torch.nn.Parameter(torch.ones(100_000, dtype=getattr(torch, dtype)))
    state = {"w": tensor, "p": tsckpt.Piece(tensor, shape=tensor.shape, start=[0])}
    tsckpt.save(tmp_path / "m", state, format="v2", progress=lambda *_: None)
    with (
        tsckpt.CheckpointManager(tmp_path) as manager,
        tsckpt.Writer(tmp_path / "m.safetensors") as writer,
    ):
        manager.save(1, state, background=True)
        writer.add("w", tensor)
        tensor.untyped_storage().resize_(0)
    assert (manager.restore(like=state)["p"] == 1).all()
    assert (tsckpt.load(tmp_path / "m.safetensors")["w"] == 1).all()


@pytest.mark.parametrize("ending", ["", ".safetensors"])
def test_a_storage_may_be_freed_during_its_save_and_is_usable_afterwards(path, ending):
    def free(*_):
        if tensor.untyped_storage().nbytes():
            tensor.untyped_storage().resize_(0)
            litter.append(torch.zeros(8 << 20))

    tensor, litter = torch.ones(8 << 20), []
    tsckpt.save(path + ending, {"w": tensor}, progress=free, threads=1, durable=False)
    assert litter and (tsckpt.load(path + ending)["w"] == 1).all()
    tensor.untyped_storage().resize_(32 << 20)
    assert tensor.fill_(2).mean() == 2


def test_a_save_leaves_a_tensor_at_its_address_and_writable(path):
    tensor = torch.ones(4, 100_000)
    address, shared = tensor.data_ptr(), torch.ones(100_000).share_memory_()
    tsckpt.save(path, {"a": tensor[:2], "b": tensor[1:], "c": tensor.T, "shared": shared})
    assert not torch._C._is_cow_tensor(tensor) and tensor.data_ptr() == address
    assert all(array.all() for array in tsckpt.load(path).values())


SPARSE = {
    "coo": lambda dense: dense.to_sparse(),
    "uncoalesced": lambda dense: dense.to_sparse() + dense.flip(0).to_sparse(),
    "hybrid": lambda dense: dense.to_sparse(1),
    "csr": lambda dense: dense.to_sparse_csr(),
    "bsc": lambda dense: dense.to_sparse_bsc(2),
}


@pytest.mark.filterwarnings("ignore:Sparse .* is in beta")
@pytest.mark.parametrize("sparse", SPARSE.values(), ids=SPARSE)
@pytest.mark.parametrize("ending", ["", ".npz"])
def test_sparse_tensors(path, sparse, ending):
    tsckpt.save(path := path + ending, {"w": (saved := sparse(torch.ones(4, 4).triu()))})
    for pattern in torch.eye(4), torch.ones(4, 4).tril():
        tsckpt.load(path, into={"w": (target := sparse(pattern))})
        assert torch.equal(target.to_dense(), saved.to_dense())
    with pytest.raises(tsckpt.errors.InvalidArgumentError, match=r"\(4, 4\), but into has"):
        tsckpt.load(path, into={"w": sparse(torch.eye(6))})
    if not ending:
        for new in tsckpt.torch.load(path)["w"], tsckpt.load(path, into={"w": None})["w"]:
            assert new.layout == saved.layout and torch.equal(new.to_dense(), saved.to_dense())
        assert tsckpt.load(path, nested=True)["w"]["size"] == (4, 4)


def test_sparse_tensors_are_averaged_only_if_they_have_the_same_indices(path):
    for name, dense in {"a": torch.eye(2), "b": 3 * torch.eye(2), "c": 1 - torch.eye(2)}.items():
        tsckpt.save(path + name, {"w": dense.to_sparse()})
    tsckpt.tools.average([f"{path}a", f"{path}b"], path)
    assert torch.equal(tsckpt.torch.load(path)["w"].to_dense(), 2 * torch.eye(2))
    with pytest.raises(tsckpt.errors.InvalidArgumentError, match="cannot be averaged"):
        tsckpt.tools.average([f"{path}a", f"{path}c"], path, force=True)


def test_a_sparse_tensor_whose_indices_are_out_of_range_is_damage(path):
    wrong = torch.sparse_coo_tensor([[9]], [1.0], (2,), check_invariants=False)
    tsckpt.save(path, {"w": wrong})
    with pytest.raises(tsckpt.errors.DataLossError, match="'w': it is no valid sparse tensor"):
        tsckpt.torch.load(path)


@pytest.mark.parametrize("save", [tsckpt.save, lambda path, state: torch.save(state, path)])
def test_dtypes_and_devices(path, save):
    saved = {"dtypes": [torch.bfloat16, torch.bool], "device": torch.device("cuda", 1)}
    save(path, saved | {"w": torch.ones(1)})
    assert tsckpt.load(path, into={"dtypes": [torch.half], "device": torch.device("cpu")}) == saved
    assert tsckpt.torch.load(path, ["dtypes", "device"]) == saved


def test_a_generator_goes_on_in_place_or_is_refused(path):
    (saved := torch.Generator()).manual_seed(1)
    tsckpt.save(path, {"rng": saved, "global": saved.get_state(), "other": torch.ones(3)})
    expected = torch.rand(3, generator=saved)
    for key in "rng", "global":
        tsckpt.load(path, into={key: (generator := torch.Generator())})
        assert torch.equal(torch.rand(3, generator=generator), expected)
    with pytest.raises(tsckpt.errors.InvalidArgumentError, match="no state for this Generator"):
        tsckpt.load(path, into={"other": torch.Generator()})


def test_a_dataset_keeps_a_pytorch_tensors_memory_from_being_freed():
    dataset = TensorSliceDataset({"x": (tensor := torch.ones(9, dtype=torch.bfloat16))})
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    assert next(iter(dataset))["x"] == 1


def test_incremental_steps_keep_ties_and_do_not_tie_equal_tensors(tmp_path):
    manager, weight = tsckpt.CheckpointManager(tmp_path, incremental=True), torch.rand(5000)
    for step in range(7):
        manager.save(step, {"a": weight, "b": weight if step < 3 else weight.clone()})
        loaded = tsckpt.torch.load(tmp_path)
        assert_equal(loaded, {"a": weight, "b": weight})
        assert (loaded["a"].data_ptr() == loaded["b"].data_ptr()) == (step < 3)
