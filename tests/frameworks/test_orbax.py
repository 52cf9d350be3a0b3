"""Checkpoints that the real Orbax saved. Running this module writes the stored samples."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding, PartitionSpec

import tsckpt
from tests.frameworks.support import since
from tests.states import exactly, orbax_sample
from tests.support import FIXTURES, assert_same
from tsckpt import errors, tools

LAYOUTS = {
    f"{'ocdbt' if is_ocdbt else 'plain'}-zarr{2 + is_3}": {"use_ocdbt": is_ocdbt, "use_zarr3": is_3}
    for is_ocdbt in (True, False)
    for is_3 in (False, True)
}


def sharded(array, *axes):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("x", "y"))
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))


def save_sample(folder, layout):
    state = orbax_sample()
    state["params"]["w"] = sharded(state["params"]["w"], "x", "y")
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**LAYOUTS[layout])).save(folder, state)


def bits(tree):
    def of(leaf):
        is_key = jnp.issubdtype(getattr(leaf, "dtype", int), jax.dtypes.prng_key)
        return (
            (str(leaf.dtype), of(jax.random.key_data(leaf))) if is_key else exactly(np.array(leaf))
        )

    return [(jax.tree_util.keystr(at), of(leaf)) for at, leaf in jax.tree.leaves_with_path(tree)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tree_comes_back(tmp_path, layout):
    save_sample(folder := tmp_path / "a b%20é#?", layout)
    assert exactly(tsckpt.load(folder, nested=True)) == exactly(orbax_sample())


@pytest.mark.parametrize(
    "dtype", ["bool", "int4", "uint16", "float8_e4m3fn", "float16", "bfloat16", "complex64"]
)
def test_dtypes(tmp_path, dtype):
    array = jnp.arange(8).astype(dtype)
    ocp.PyTreeCheckpointer().save(tmp_path / "tree", {"w": array})
    assert_same(tsckpt.load(tmp_path / "tree")["w"], np.asarray(array))


@since(jax, "0.7.1")  # with 0.7.0, Orbax itself cannot save a partly replicated array
def test_a_flax_run_moves_over_from_its_latest_step(tmp_path):
    def new_state(seed):
        params = linen.Dense(4).init(jax.random.key(seed), jnp.ones(6))["params"]
        params["kernel"] = sharded(params["kernel"], *["x", "y"][:: seed * 2 - 1])
        state = TrainState.create(apply_fn=None, params=params, tx=optax.adamw(0.1))
        return {"train": state, "key": jax.random.key(seed, impl="rbg")}

    state, options = new_state(0), ocp.CheckpointManagerOptions(best_fn=lambda one: one["loss"])
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in 9, 10:
            state["train"] = state["train"].apply_gradients(grads=state["train"].params)
            manager.save(step, args=ocp.args.StandardSave(state), metrics={"loss": step})
    (tmp_path / "11.orbax-checkpoint-tmp-1").mkdir()
    restored = tsckpt.load(tmp_path, into=(template := new_state(1)))
    assert bits(restored) == bits(state)
    kernels = (one["train"].params["kernel"] for one in (restored, template))
    assert len({kernel.sharding for kernel in kernels}) == 1
    assert tsckpt.load(tmp_path / "9", into=new_state(1))["train"].step == 1
    assert tsckpt.open(tmp_path).metadata == {"metrics": {"loss": 10}}
    verdict = tools.verify(tmp_path)
    assert verdict.ok and len(verdict.checkpoints) == 2

    template["key"] = jax.random.key(0, impl="unsafe_rbg")
    with pytest.raises(errors.MismatchError, match="a key of 'rbg'"):
        tsckpt.load(tmp_path, into=template)


def test_nnx_and_the_other_items_of_a_step(tmp_path):
    def new_parts(seed):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    model, optimizer = new_parts(0)
    optimizer.update(model, nnx.state(model, nnx.Param))
    items = {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
    arguments = {name: ocp.args.StandardSave(item) for name, item in items.items()}
    arguments["config"] = ocp.args.JsonSave(config := {"sizes": [2, 3], "name": "net"})
    arguments["count"] = ocp.args.ArraySave(np.arange(2))
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(1, args=ocp.args.Composite(**arguments))
    tools.convert(tmp_path / "run", tmp_path / "own")
    for path in "run", "own":
        template = dict(zip(items, new_parts(1), strict=True)) | {"config": {}}
        restored = tsckpt.load(tmp_path / path, into=template)
        assert bits({name: nnx.state(restored[name]) for name in items}) == bits(items)
        assert restored["config"] == config
        assert tsckpt.load(tmp_path / path, into={"count": np.zeros(2, int)})["count"][1] == 1


def test_the_newer_interface(tmp_path):
    from orbax.checkpoint import v1

    save = getattr(v1, "save", None) or v1.save_pytree
    save(tmp_path / "tree", state := {"n": 1, "w": np.arange(3)})
    assert exactly(tsckpt.load(tmp_path / "tree", nested=True)) == exactly(state)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    for layout in LAYOUTS:
        save_sample(FIXTURES.absolute() / "orbax" / layout, layout)
        (FIXTURES / "orbax" / layout / "commit_success.txt").write_text("")  # it has the path
