"""Values from PyTorch and JAX."""

import ml_dtypes
import numpy as np
import pytest

import tsckpt
from tests.support import assert_same
from tsckpt.data import TensorSliceDataset


def test_pytorch_parameters_and_bfloat16(path):
    torch = pytest.importorskip("torch")
    values = {"w": torch.nn.Parameter(torch.eye(2, 3).T), "h": torch.tensor([1.5]).bfloat16()}
    tsckpt.save(path, values)
    expected = {"w": np.eye(3, 2, dtype=np.float32), "h": np.array([1.5], ml_dtypes.bfloat16)}
    assert_same(tsckpt.load(path, like=values), expected)


def test_jax_tree_and_bfloat16(path):
    jnp = pytest.importorskip("jax.numpy")
    tsckpt.save(path, {"layers": [jnp.ones(2, jnp.bfloat16)]})
    assert_same(tsckpt.load(path), {"layers/0": np.ones(2, ml_dtypes.bfloat16)})


@pytest.mark.parametrize(
    "dtype", ["float32", "bfloat16", "float8_e5m2", "int64", "bool", "complex128"]
)
def test_pytorch_tensors_are_filled_in_place(path, dtype):
    torch = pytest.importorskip("torch")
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
    torch = pytest.importorskip("torch")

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
    torch = pytest.importorskip("torch")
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
    torch = pytest.importorskip("torch")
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
    torch = pytest.importorskip("torch")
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


def test_a_dataset_keeps_a_pytorch_tensors_memory_from_being_freed():
    torch = pytest.importorskip("torch")
    dataset = TensorSliceDataset({"x": (tensor := torch.ones(9, dtype=torch.bfloat16))})
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    assert next(iter(dataset))["x"] == 1
