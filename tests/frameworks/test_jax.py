import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import equinox
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.core import freeze
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tsckpt
from tests.frameworks.support import JOBS, ON_LOOPBACK, assert_tensorflow_reads, free_port, since
from tests.support import assert_same
from tsckpt import errors
from tsckpt._restore.reads import BatchedReads
from tsckpt._save.digests import digests_of
from tsckpt._values.handlers import jax as handlers

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(6, 4)
W = np.arange(16 * 24, dtype=np.float32).reshape(16, 24)


def sharding(shape, *spec):
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    return NamedSharding(Mesh(devices, ("x", "y")), P(*spec))


def assert_equal(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for new, old in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert type(new) is type(old) and jnp.array_equal(new, old)
        assert jax.typeof(new).str_short() == jax.typeof(old).str_short()
        assert jax.typeof(new).weak_type == jax.typeof(old).weak_type


@jax.tree_util.register_pytree_node_class
class Unkeyed:
    def __init__(self, a, b):
        self.a, self.b = a, b

    def tree_flatten(self):
        return (self.a, self.b), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    w: jax.Array
    activation: object = dataclasses.field(default=jnp.tanh, metadata={"static": True})


def test_registered_trees_and_typed_keys(tf, path):
    def tree(n):
        keys = {"one": jax.random.key(n), "many": jax.random.split(jax.random.key(n, impl="rbg"))}
        frozen = freeze({"inner": {"half": jnp.full(2, n, jnp.bfloat16)}})
        return {"u": Unkeyed(Layer(jnp.full(2, n)), None), "frozen": frozen, **keys}

    tsckpt.save(path, tree(3))
    arrays = tsckpt.load(path)
    assert list(arrays) == ["frozen/inner/half", "many", "one", "u/0/w"]
    assert_same(arrays["frozen/inner/half"], np.full(2, 3, ml_dtypes.bfloat16))
    assert_same(tsckpt.load(path, nested=True)["one"], np.uint32([0, 3]))
    assert_same(tsckpt.load(path, like=tree(0))["u"].a.w, np.int32([3, 3]))
    for template in tree(0), jax.eval_shape(lambda: tree(0)):
        restored = tsckpt.load(path, into=template)
        assert jax.tree.all(jax.tree.map(jnp.array_equal, restored, tree(3)))
        assert restored["many"].dtype == tree(0)["many"].dtype and not restored["one"].committed
    assert_tensorflow_reads(tf, path)
    with pytest.raises(errors.InvalidArgumentError, match="key of 'rbg', but into has one of 'uns"):
        tsckpt.load(path, into={"many": jax.random.split(jax.random.key(0, impl="unsafe_rbg"))})


MODEL = linen.Dense(3)
TRANSFORMS = [
    optax.adamw(optax.cosine_decay_schedule(0.1, 9)),
    optax.MultiSteps(optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.9), 2),
    optax.chain(
        optax.add_noise(0.1, 0.5, 0),
        optax.masked(optax.adafactor(0.1), {"bias": False, "kernel": True}),
    ),
]


def advance(state):
    grads = jax.grad(lambda params: (MODEL.apply({"params": params}, X) ** 2).mean())(state.params)
    return state.apply_gradients(grads=grads)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("step", [advance, jax.jit(advance)], ids=["plain", "jit"])
def test_a_train_state_resumes_exactly(path, transform, step):
    def new(seed=1):
        params = MODEL.init(jax.random.key(seed), X)["params"]
        return TrainState.create(apply_fn=None, params=params, tx=transform)

    tsckpt.save(path, saved := step(step(step(new(0)))))
    assert_equal(tsckpt.load(path, into=new()), saved)
    restored = tsckpt.load(path, into=jax.eval_shape(new))
    assert restored.step == 3
    assert_equal(step(restored).params, step(saved).params)
    with pytest.raises(errors.InvalidArgumentError, match="'params/bias': it is left over"):
        tsckpt.load(path, into=saved.replace(params={"kernel": saved.params["kernel"]}))


def test_nnx_by_its_state_and_by_its_objects(path):
    def new(seed):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(nnx.Linear(4, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    def train(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: (model(X) ** 2).mean())(model))
        return nnx.state((model, optimizer))

    train(*(saved := new(0)))
    tsckpt.save(path, {"state": nnx.state(saved), "objects": saved})
    assert {"state/0/layers/0/kernel", "objects/0/layers/0/kernel"} < set(tsckpt.open(path))
    updated = new(1)
    restored = tsckpt.load(path, into={"state": nnx.state(updated), "objects": new(2)})
    nnx.update(updated, restored["state"])
    expected = train(*saved)
    assert_equal(train(*updated), expected)
    assert_equal(train(*restored["objects"]), expected)
    abstract = tsckpt.load(path, into={"objects": nnx.eval_shape(lambda: new(3))})
    assert_equal(train(*abstract["objects"]), expected)


def test_a_tied_nnx_variable_must_have_been_saved_with_one_value(path):
    tsckpt.save(path, {"a": jnp.ones(2), "b": jnp.ones(2), "c": jnp.zeros(2)})
    state = tsckpt.load(path, into=dict.fromkeys("ab", tied := nnx.Param(jnp.zeros(2))))
    assert state["a"] is state["b"] and state["a"][...].all()
    with pytest.raises(errors.InvalidArgumentError, match="saved with different values"):
        tsckpt.load(path, into=dict.fromkeys("ac", tied))


def test_an_nnx_variable_has_one_name_whatever_it_holds(path):
    tsckpt.save(path, {"count": nnx.Variable(jnp.asarray(3)), "frozen": freeze({"w": W})})
    assert tsckpt.load(path, into={"count": nnx.Variable(0)})["count"][...] == 3
    like = tsckpt.load(path, like={"count": nnx.Param(jnp.asarray(0)), "frozen": freeze({"w": W})})
    assert list(map(type, like.values())) == [np.ndarray, dict]


@pytest.mark.parametrize("before", [("x", "y"), ("y",), (), (None, ("x", "y"))])
@pytest.mark.parametrize(
    "after", [((8, 1), None, "x"), ((2, 3), "x", "y"), ((2, 2), "y"), ((1, 1),)]
)
def test_a_sharded_array_restores_onto_another_mesh(monkeypatch, tf, path, before, after):
    tsckpt.save(path, {"w": (array := jax.device_put(W, sharding((2, 4), *before)))})
    stored = tsckpt.open(path)
    assert len(stored["w"].slices) == len({str(shard.index) for shard in array.addressable_shards})
    assert os.path.getsize(stored.files[1]) == W.nbytes
    assert_tensorflow_reads(tf, path)

    def watched(reads, name, box, take):
        shapes.append(tuple(map(len, box)))
        read(reads, name, box, take)

    shapes, read, wanted = [], BatchedReads.read, sharding(*after)
    monkeypatch.setattr(BatchedReads, "read", watched)
    for template in (
        jax.device_put(0 * W, wanted),
        jax.ShapeDtypeStruct(W.shape, W.dtype, sharding=wanted),
    ):
        restored = tsckpt.load(path, into={"w": template})["w"]
        assert restored.sharding == wanted and restored.committed
        assert_same(np.asarray(restored), W)
    assert set(shapes) == {wanted.shard_shape(W.shape)}
    assert sum(map(np.prod, shapes)) == 2 * W.size


def test_sharded_keys_and_dtypes_whose_slices_tensorflow_cannot_join(tf, tmp_path):
    def state(seed, place):
        values = {"keys": jax.random.split(jax.random.key(seed), 8), "w": seed * W.astype("f2")}
        return jax.device_put(values, place)

    with tsckpt.CheckpointManager(tmp_path, group=tsckpt.jax.group()) as manager:
        manager.save(1, state(1, sharding((8, 1), "x")), background=True)
        restored = manager.restore(into=state(0, wanted := sharding((2, 2), "y")))
    assert_equal(restored, state(1, wanted))
    assert all(array.sharding.is_equivalent_to(wanted, array.ndim) for array in restored.values())
    assert_tensorflow_reads(tf, tmp_path)


@since(jax, "0.8")
def test_a_template_that_was_traced_under_a_mesh(path):
    tsckpt.save(path, {"w": W})
    with jax.set_mesh(jax.make_mesh((4, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2)):
        template = jax.eval_shape(lambda: jnp.zeros(W.shape, out_sharding=P("x")))
        restored = tsckpt.load(path, into={"w": template})["w"]
    assert restored.addressable_shards[0].data.shape == (4, 24)
    assert_same(np.asarray(restored), W)


def test_a_donated_array_is_a_good_template_but_cannot_be_saved(path):
    tsckpt.save(path, {"w": (array := jnp.asarray(W) + 0)})
    array.delete()
    assert_same(np.asarray(tsckpt.load(path, into={"w": array})["w"]), W)
    with pytest.raises(errors.InvalidArgumentError, match=r"model: .*'w': it has been deleted"):
        tsckpt.save(path, {"w": array})


def test_nothing_is_cast(path):
    tsckpt.save(path, {"w": W.astype(float), "step": 2**40})
    for template, cause in [
        ({"w": jnp.asarray(W)}, "into has float32"),
        ({"w": jax.ShapeDtypeStruct(W.shape, np.float64)}, "jax_enable_x64"),
        ({"step": jnp.int32(0)}, "cannot hold 1099511627776"),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=cause):
            tsckpt.load(path, into=template)


@pytest.mark.parametrize("ending", ["", ".safetensors", ".npz"])
def test_weak_types_survive(path, ending):
    def tree(n):
        weak = jnp.full((8, 2), n / 2)
        return {"weak": weak, "sharded": jax.device_put(weak, sharding((4, 1), "x")), "w": n * W}

    tsckpt.save(path := path + ending, jax.tree.map(jnp.asarray, tree(1)))
    restored = tsckpt.load(path, into=jax.tree.map(jnp.asarray, tree(0)))
    assert [restored[key].weak_type for key in tree(1)] == [True, True, False]
    assert restored["sharded"].sharding == sharding((4, 1), "x")
    assert_equal(restored, jax.tree.map(jnp.asarray, tree(1)))
    if ending != ".npz":
        assert tsckpt.load(path, into={"weak": None})["weak"].weak_type


def test_a_template_of_jax_values_is_left_alone_unless_something_is_filled_in_place(path):
    def state(n):
        train = TrainState.create(apply_fn=None, params={"w": jnp.full(2, n)}, tx=TRANSFORMS[0])
        return {"train": train, "key": jax.random.key(n), "step": n}

    tsckpt.save(path, state(1) | {"buffer": W})
    given = state(0)
    assert tsckpt.load(path, into=given)["step"] == 1
    assert given["step"] == 0 and not given["train"].params["w"].any()
    old = given["train"]
    tsckpt.load(path, into=(given := given | {"buffer": 0 * W}))
    assert (given["step"], given["train"].params["w"][0], old.params["w"][0]) == (1, 1, 0)


def test_functions_in_a_tree_come_from_the_template(path):
    def new(seed, activation=jax.nn.relu):
        model = equinox.nn.MLP(2, 1, 2, 1, activation, key=jax.random.key(seed))
        return {"model": model, "loss": optax.l2_loss, "dtype": jnp.bfloat16}

    tsckpt.save(path, new(0))
    assert equinox.tree_equal(tsckpt.load(path, into=new(1)), new(0))
    assert tsckpt.load(path, into=new(1, jnp.tanh))["model"].activation is jnp.tanh
    assert tsckpt.load(path, into={"dtype": jnp.float32})["dtype"] is jnp.bfloat16
    assert tsckpt.load(path, like=new(1))["model"].activation is jax.nn.relu
    assert tsckpt.load(path, nested=True)["loss"] is None
    assert b"relu" not in Path(f"{path}.index").read_bytes()
    with pytest.raises(errors.InvalidArgumentError, match="'loss': it is a function"):
        tsckpt.load(path, into={"loss": None})


@pytest.mark.parametrize("transform", [optax.adamw(0.1), optax.sgd(0.1)], ids=["adamw", "sgd"])
def test_an_nnx_optimizer_and_its_state_restore_into_each_other(path, transform):
    def new(steps):
        model = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, transform, wrt=nnx.Param)
        for _ in range(steps):
            optimizer.update(model, nnx.grad(lambda model: (model(X) ** 2).mean())(model))
        return optimizer

    tsckpt.save(path, {"state": nnx.state(new(2)), "object": new(2)})
    restored = tsckpt.load(path, into={"state": new(0), "object": nnx.state(new(0))})
    assert_equal(nnx.state(restored["state"]), nnx.state(new(2)))
    assert_equal(restored["object"], nnx.state(new(2)))


def test_two_processes_save_one_array_together(tf, tmp_path):
    command = [sys.executable, JOBS / "jax_processes.py", tmp_path, str(free_port())]
    jobs = [subprocess.Popen([*command, rank], env=os.environ | ON_LOOPBACK) for rank in "01"]
    try:
        assert [job.wait(300) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.kill()
    listing = tsckpt.tools.ls(tmp_path, slices=True)
    assert len(set(listing.tensors[-1].slices.values())) == 2
    assert sum(list(listing.files.values())[1:]) == sum(tensor.nbytes for tensor in listing.tensors)
    assert_same(tsckpt.load(tmp_path)["w"], W + 3)
    assert_tensorflow_reads(tf, tmp_path)


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.bfloat16, jnp.float32])
def test_replicas_on_an_accelerator_are_compared_whole_and_there(monkeypatch, dtype):
    def digest(array):
        return digests_of([("w", jax.device_put(array, sharding((2, 2))))], "", 1)

    monkeypatch.setattr(handlers, "_is_on_accelerator", lambda _: True)
    monkeypatch.setattr(handlers.JaxArrays, "to_numpy", None)
    array = (np.arange(1100 * 1001).reshape(1100, 1001) % 5).astype(dtype)
    others = [array.copy(), np.roll(array, 1), array[::-1], array.reshape(1001, 1100)]
    for position in 0, 77_777, array.size - 1:
        others.append(other := array.copy())
        other.reshape(-1).view(np.uint8)[(position + 1) * array.itemsize - 1] ^= 0x80
    assert [digest(one) == digest(array) for one in others] == [True] + [False] * 6
