"""Loading that adapts, into JAX's trees and optax's states."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tsckpt
from tests.support import assert_same
from tsckpt import errors

W = np.arange(12, dtype=np.float32).reshape(3, 4)


def test_a_sharded_array_is_cast_and_resized(path):
    tsckpt.save(path, {"old": W})
    sharding = NamedSharding(Mesh(jax.devices()[:4], "x"), PartitionSpec("x"))
    template = jax.device_put(jnp.full((8, 3), -1, jnp.bfloat16), sharding)
    options = {"rename": {"old": "w"}, "resize": "w", "cast": True}
    loaded = tsckpt.load(path, into={"w": template}, **options)["w"]
    assert_same(loaded, np.concatenate([W[:, :3], np.full((5, 3), -1)]).astype(jnp.bfloat16))
    assert loaded.sharding == sharding and (template == -1).all()


def test_an_abstract_array_may_shrink_but_not_grow(path):
    tsckpt.save(path, {"w": W})

    def load(*shape):
        template = {"w": jax.ShapeDtypeStruct(shape, jnp.float16)}
        return tsckpt.load(path, into=template, resize="w", cast=True)["w"]

    assert_same(load(2, 4), W[:2].astype("f2"))
    with pytest.raises(errors.MismatchError, match="beyond the stored shape"):
        load(4, 4)


def test_an_overflow_is_an_error(path):
    tsckpt.save(path, {"w": W * 1e4})
    with pytest.raises(errors.InvalidArgumentError, match="'w': float16 cannot hold"):
        tsckpt.load(path, into={"w": jnp.zeros((3, 4), jnp.float16)}, cast=True)


@pytest.mark.parametrize("head", ["head", "classifier"])
def test_optaxs_moments_follow_their_parameters(path, head):
    optimizer = optax.MultiSteps(optax.chain(optax.clip(1.0), optax.adam(0.1)), 1)

    def new_state(head, words):
        params = {"emb": jnp.ones((words, 2)), "fc": jnp.ones(2), head: {"w": jnp.ones(2)}}
        return {"ema": params, "params": params, "opt": optimizer.init(params)}

    old = new_state("head", 3)
    old["opt"] = optimizer.update(old["params"], old["opt"], old["params"])[1]
    tsckpt.save(path, old)
    exclude = ["params/head/*", f"params/{head}/*", "ema/emb", "ema/classifier*" * (head != "head")]
    state = tsckpt.load(
        path, into=new_state(head, 4), exclude=filter(None, exclude), resize="params/emb"
    )
    saved, loaded = (optax.tree_utils.tree_get(one["opt"], "mu") for one in (old, state))
    assert saved["head"]["w"].all() and not loaded[head]["w"].any()
    assert_same(loaded["fc"], saved["fc"])
    assert_same(loaded["emb"], jnp.pad(saved["emb"], ((0, 1), (0, 0))))


def test_an_nnx_model_and_its_optimizer(path):
    def job():
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Linear(2, 2, rngs=rngs))
        return {"model": model, "opt": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)}

    old, new = job(), job()
    old["opt"].update(old["model"], nnx.grad(lambda m: m(jnp.ones(2)).sum())(old["model"]))
    tsckpt.save(path, {key: nnx.state(one) for key, one in old.items()})
    template = {key: nnx.state(one) for key, one in new.items()}
    state = tsckpt.load(path, into=template, exclude="model/layers/1/*")
    moments = state["opt"]["opt_state"][0]["mu"]["layers"]
    assert moments[0]["bias"][...].any() and not moments[1]["bias"][...].any()
