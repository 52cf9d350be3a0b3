"""States of PyTorch, JAX and Lightning, as each release saved them, restore to the same values.

The functions in `SAMPLES` say what the stored files hold, so they must stay as they are. They set
each value outright, since another version of a framework may draw or round differently.
"""

import random
from unittest import mock

import jax
import jax.numpy as jnp
import lightning
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from flax.training.train_state import TrainState

import tsckpt
from tests.frameworks.support import assert_equal, since
from tests.release.samples import each_release, format_of, saving
from tests.states import on_all
from tests.support import assert_same
from tsckpt._values.handlers.pytorch import memory
from tsckpt.lightning import CheckpointIO

ADAM = optax.adam(0.1)


def numbered(tree):
    """The tree with 1 in all of its first leaf, 2 in its second, and so on."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        jax.random.key(i)
        if jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)
        else leaf * 0 + i
        for i, leaf in enumerate(leaves, 1)
    )


def assert_same_tree(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert type(pair[0]) is type(pair[1])
        assert jnp.result_type(pair[0]) == jnp.result_type(pair[1])
        assert jnp.shape(pair[0]) == jnp.shape(pair[1]) and jnp.all(pair[0] == pair[1])


def train_state():
    params = {"dense": {"kernel": jnp.zeros((2, 3)), "bias": jnp.zeros(3)}}
    return {"train": TrainState.create(apply_fn=None, params=params, tx=ADAM)}


def nnx_objects():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    return {"model": model, "optimizer": nnx.Optimizer(model, ADAM, wrt=nnx.Param)}


def saved_nnx_objects():
    nnx.update(objects := nnx_objects(), numbered(nnx.state(objects)))
    return objects


def weak_and_strong(value):
    return {"weak": jnp.full(4, value), "strong": jnp.full(4, value, jnp.float32)}


def pytorch_objects():
    nn = torch.nn
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2, bias=False))
    model[2].weight = model[0].weight
    groups = [
        {"params": [model[1].bias, model[0].bias, model[1].weight], "weight_decay": 0.0},
        {"params": [model[0].weight], "lr": 0.25},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.5)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5], gamma=0.5),
        "scaler": torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2),
    }


def saved_pytorch_objects():
    model, optimizer, scheduler, scaler = (objects := pytorch_objects()).values()
    for _ in range(3):
        scaler.scale(model(torch.eye(2)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
    moments = [optimizer.state[p][k] for p in model.parameters() for k in ("exp_avg", "exp_avg_sq")]
    for i, tensor in enumerate([*model.parameters(), *model.buffers(), *moments], 1):
        tensor.detach().fill_(i)
    return objects


class Regression(lightning.LightningModule):
    """Each step has the gradient 1, so that all of its numbers are exact."""

    def __init__(self, rate=0.5):
        super().__init__()
        self.save_hyperparameters()
        self.weight, self.epochs = torch.nn.Parameter(torch.zeros(2)), []

    def training_step(self, _):
        self.epochs.append(self.current_epoch)
        return self.weight.sum()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.rate, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]


def fit(epochs, resume=None):
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, plugins=CheckpointIO(), barebones=True
    )
    trainer.fit(Regression(), torch.utils.data.DataLoader(range(1)), ckpt_path=resume)
    return trainer


def pytorch_values():
    edges = torch.tensor([[0.0, 1], [2, 0]]).to_sparse()
    return {"edges": edges, "dtype": torch.bfloat16, "device": torch.device("cuda", 1)}


def save_from_a_gpu(folder):
    with mock.patch.object(memory, "leaf_type_of", lambda _: "torch:cuda:99"):
        tsckpt.save(folder / "state", pytorch_values() | {"w": torch.ones(2)})


def linear():
    torch.nn.init.constant_((layer := torch.nn.Linear(1, 1, bias=False)).weight, 2)
    return layer


def pipeline_stage(layers):
    model = torch.nn.ModuleDict({f"layer{n}": torch.nn.Linear(1, 1, bias=False) for n in layers})
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)}


def save_two_stages(folder):
    def save(group):
        state = pipeline_stage([2 * group.rank, 2 * group.rank + 1])
        for number, weight in enumerate(state["model"].parameters(), 2 * group.rank):
            torch.nn.init.ones_(weight).grad = torch.full((1, 1), float(number))
        state["optimizer"].step()
        tsckpt.save(folder / "state", state, group=group)

    on_all(2, save)


def save_seeded_generators(folder):
    random.seed(1), np.random.seed(2), torch.manual_seed(3)
    tsckpt.save(folder / "state", {"rng": tsckpt.torch.RNG()})


SAMPLES = {
    "rng": save_seeded_generators,
    "pipeline": save_two_stages,
    "pytorch_values": save_from_a_gpu,
    "module_versions": saving(linear, "model.safetensors"),
    "function": saving(lambda: {"w": jnp.ones(1), "activation": jnp.tanh}),
    "flax_train_state": saving(lambda: numbered(train_state())),
    "nnx": saving(saved_nnx_objects),
    "weak_type": saving(lambda: weak_and_strong(0.5)),
    "pytorch": saving(saved_pytorch_objects),
    "lightning": lambda folder: fit(2).save_checkpoint(folder / "last.ckpt", weights_only=False),
}


@each_release("pipeline")
def test_the_optimizers_of_two_pipeline_stages(sample):
    model, optimizer = tsckpt.load(sample, into=pipeline_stage([3, 0, 2, 1])).values()
    momenta = [optimizer.state[weight]["momentum_buffer"].item() for weight in model.parameters()]
    assert momenta == [3, 0, 2, 1] and len(optimizer.param_groups) == 1


@each_release("flax_train_state")
def test_a_flax_train_state(sample):
    assert_same_tree(tsckpt.load(sample, into=train_state()), numbered(train_state()))
    nested = tsckpt.load(sample, nested=True)["train"]
    (count, mu, nu), empty = nested["opt_state"]
    assert (list(nested), nested["step"], count, empty) == (
        ["step", "params", "opt_state"],
        1,
        4,
        (),
    )
    for tree, value in (nested["params"], 3), (mu, 6), (nu, 8):
        assert_same(tree["dense"]["kernel"], np.full((2, 3), value, np.float32))


@each_release("nnx")
def test_an_nnx_model_and_its_optimizer(sample):
    expected = saved_nnx_objects()
    assert_same_tree(nnx.state(tsckpt.load(sample, into=nnx_objects())), nnx.state(expected))
    nested = tsckpt.load(sample, nested=True)
    assert_same(nested["model"]["layers"][0]["kernel"], expected["model"].layers[0].kernel[...])
    assert_same(nested["optimizer"]["step"], expected["optimizer"].step[...])


@each_release("weak_type")
def test_a_weakly_typed_array(sample):
    restored = tsckpt.load(sample, into=weak_and_strong(0.0))
    assert_same_tree(restored, weak_and_strong(0.5))
    assert not restored["strong"].weak_type
    assert restored["weak"].weak_type == (format_of(sample) >= 3)
    expected = dict.fromkeys(restored, np.full(4, 0.5, np.float32))
    assert_same(tsckpt.load(sample, nested=True), expected)


@each_release("pytorch")
@since(torch, "2.13")  # the samples have its settings for AdamW
def test_a_pytorch_model_with_its_optimizer_scheduler_and_scaler(sample):
    expected = {name: one.state_dict() for name, one in saved_pytorch_objects().items()}
    tsckpt.load(sample, into=(objects := pytorch_objects()))
    assert_equal({name: one.state_dict() for name, one in objects.items()}, expected)
    assert objects["model"][2].weight is objects["model"][0].weight
    assert [group["lr"] for group in objects["optimizer"].param_groups] == [0.25, 0.125]
    assert (objects["scheduler"].last_epoch, objects["scaler"].get_scale()) == (3, 8.0)
    assert_equal(tsckpt.torch.load(sample), expected)
    moments = tsckpt.load(sample, nested=True)["optimizer"]["state"]
    assert [moments[index]["exp_avg"].flat[0] for index in range(4)] == [14, 10, 12, 8]


@each_release("pytorch")
def test_an_optimizers_groups_in_another_order(sample):
    objects, expected = pytorch_objects(), saved_pytorch_objects()
    objects["optimizer"].param_groups.reverse()
    if format_of(sample) < 3:  # with no names, only the groups' sizes tell
        with pytest.raises(tsckpt.errors.InvalidArgumentError, match="its groups have"):
            tsckpt.load(sample, into=objects)
    else:
        tsckpt.load(sample, into=objects)
        slots = [one["optimizer"].state[one["model"][0].weight] for one in (objects, expected)]
        assert_equal(*slots)


@each_release("pytorch_values")
def test_a_sparse_tensor_a_dtype_and_devices(sample):
    expected = pytorch_values() | {"w": torch.ones(2)}
    restored = tsckpt.load(sample, into=dict.fromkeys(expected))
    assert_equal(restored.pop("edges").to_dense(), expected.pop("edges").to_dense())
    assert_equal(restored, expected)


@each_release("module_versions")
def test_safetensors_of_modules_in_their_first_version(sample):
    told, module = [], torch.nn.Linear(1, 1, bias=False)
    module._version = 2
    module.register_load_state_dict_pre_hook(lambda *call: told.append(call[3].get("version", 1)))
    assert (tsckpt.load(sample, into=module).weight.item(), told) == (2, [1])


@each_release("function")
def test_a_function_in_a_tree(sample):
    restored = tsckpt.load(sample, into={"w": jnp.zeros(1), "activation": jnp.tanh})
    assert restored == {"w": 1, "activation": jnp.tanh}


@each_release("lightning")
@pytest.mark.filterwarnings("ignore")
def test_a_lightning_checkpoint(sample):
    module = fit(3, resume=sample / "last.ckpt").lightning_module
    assert (module.epochs, module.weight.tolist()) == ([2], [-1.09375] * 2)
    tsckpt.load(sample / "last.ckpt", into={"state_dict": module})
    assert module.weight.tolist() == [-0.875] * 2
    nested = tsckpt.load(sample / "last.ckpt", nested=True)
    assert (nested["global_step"], nested["hyper_parameters"]) == (2, {"rate": 0.5})


@each_release("rng")
def test_the_global_generators(sample):
    tsckpt.load(sample, into={"rng": tsckpt.torch.RNG()})
    assert random.random() == random.Random(1).random()
    assert np.random.rand() == np.random.RandomState(2).rand()
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(3))
