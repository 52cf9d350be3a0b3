"""The commands on the training states of real PyTorch, optax and Flax."""

import argparse
import collections
import dataclasses
import itertools
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import torch.distributed.checkpoint as dcp
from flax import nnx
from flax.training.train_state import TrainState

import tsckpt
from tsckpt import errors, tools

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PARAMS = {"w": jnp.ones(3), "b": jnp.ones(2)}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(steps, rate=0.01):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model.parameters(), torch.tensor(rate))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.999)
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        scheduler.step()
    parts = {"model": model, "adam": optimizer, "decay": scheduler}
    return {key: part.state_dict() for key, part in parts.items()} | {"rate": rate, "step": steps}


def save_dcp(path, state):
    dcp.save(dict(state), checkpoint_id=path)


def save_safetensors(path, state):
    tsckpt.save(f"{path}-v2", state)
    tools.convert(f"{path}-v2", path, keep_text=True)


SAVERS = {
    ".pt": lambda path, state: torch.save(state, path),
    ".dcp": save_dcp,
    ".safetensors": save_safetensors,
    ".v2": tsckpt.save,
}


@pytest.mark.parametrize("ending", SAVERS)
def test_cast_changes_only_the_model(ending):
    SAVERS[ending](source := f"a{ending}", trained(301))
    tools.convert(source, "small", cast="bfloat16")
    changed = tools.diff(source, "small").changed
    assert [one.name.replace(".", "/") for one in changed] == ["model/0/bias", "model/0/weight"]
    assert float(next(iter(tsckpt.torch.load("small")["adam"]["state"].values()))["step"]) == 301


@pytest.mark.parametrize("ending", SAVERS)
def test_average_has_the_last_optimizer_and_scheduler(ending):
    first, last = trained(0), trained(5, 0.1)
    SAVERS[ending](f"a{ending}", first)
    SAVERS[ending](f"b{ending}", last)
    tools.average([f"a{ending}", f"b{ending}"], "mean")
    assert tools.diff(f"b{ending}", "mean", exclude="model*").same
    mean = (first["model"]["0.bias"] + last["model"]["0.bias"]) / 2
    assert tsckpt.torch.load("mean")["model"]["0.bias"].equal(mean)


def test_average_takes_a_pickles_small_arrays_for_weights():
    for name, x in ("a", 1.0), ("b", 3.0), ("short", 1.0):
        means = np.full(1 if name == "short" else 2, x)
        torch.save({"w": torch.ones(1), "means": means, "best": np.float64(x)}, name)
    tools.average(["a", "b"], "mean")
    mean = tsckpt.load("mean", nested=True)
    assert (mean["means"].tolist(), mean["best"]) == ([2, 2], 3)
    with pytest.raises(errors.InvalidArgumentError, match=r"'means' is float64 \(1,\)"):
        tools.average(["short", "b"], "other")


def test_a_cast_unties_a_weight_from_optimizer_state():
    w = torch.full((2,), 0.999)
    torch.save({"w": w, "adam": {"state": {0: {"start": w}}, "param_groups": [{"lr": 1}]}}, "a")
    tools.convert("a", "b", cast="float16")
    assert [tensor.dtype for tensor in tools.ls("b").tensors] == ["float32", "float16"]


PLAIN = {
    "betas": (0.9, 0.999),
    "grid": [[1, 2], [3, 4]],
    "ragged": [[1], [2, 3]],
    "mixed": [1, "a", None, 2**70],
    "losses": [np.float32(0.5), np.float32("nan")],
    "names": ["a", "b"],
    "empty": [],
    "nothing": {},
    "size": torch.Size([2, 3]),
    "by_number": {1: 0.5},
    "recent": collections.deque([0.5, 0.25], 4),
    "pair": (torch.ones(2), 1),
    "rng": np.random.RandomState(0).get_state(),
    "args": argparse.Namespace(out=Path("runs/1"), token=b"\xff", tags={"a"}, on=True),
}


def test_one_state_has_no_difference_between_any_two_formats():
    for ending, save in SAVERS.items():
        save(f"a{ending}", trained(2) | PLAIN)
    for one, other in itertools.product(SAVERS, repeat=2):
        found = tools.diff(f"a{one}", f"a{other}")
        assert (found.added, found.removed, found.changed) == ([], [], []), (one, other)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("betas", (0.9, 0.99)),
        ("betas", (0.9,)),
        ("grid", [[1, 2], [3, 5]]),
        ("grid", [[1, 2], [3, 4], [5, 6]]),
        ("ragged", [[1], [2, 4]]),
        ("mixed", [1, "a", None, 2**70 + 1]),
        ("mixed", [1, "a", None]),
        ("names", ["a", "c"]),
        ("empty", [1]),
        ("empty", None),
        ("by_number", {1: 0.5, 2: 0.5}),
        ("pair", (torch.zeros(2), 1)),
        ("rng", np.random.RandomState(1).get_state()),
    ],
)
def test_a_changed_plain_value_shows_between_any_two_formats(key, value):
    for ending, save in SAVERS.items():
        save(f"a{ending}", {"w": torch.ones(1), key: PLAIN[key]})
        save(f"b{ending}", {"w": torch.ones(1), key: value})
    for one, other in itertools.product(SAVERS, repeat=2):
        found = tools.diff(f"a{one}", f"b{other}")
        names = [*found.added, *found.removed, *(change.name for change in found.changed)]
        assert names and all(name.startswith(key) for name in names), (one, other)


def test_a_plain_number_is_reported_alike_in_any_format():
    for ending, save in SAVERS.items():
        for name, rate in ("a", 0.25), ("b", 0.75):
            save(name + ending, {"w": torch.ones(1), "lr": rate})
    change = tools.Change("lr", ("float64", "float64"), ((), ()), 1, 0.5)
    for one, other in itertools.product(SAVERS, repeat=2):
        assert tools.diff(f"a{one}", f"b{other}") == tools.Difference([], [], [change], 1)
        assert tools.diff(f"a{one}", f"b{other}", atol=0.5).same


@pytest.mark.parametrize("ending", [".pt", ".dcp"])
def test_a_pickles_text_is_not_published(ending):
    arguments = argparse.Namespace(
        token="made-up-token", rate=0.1, all=np.array([b"made-up-token"])
    )
    SAVERS[ending](f"a{ending}", trained(1) | {"args": arguments})
    tools.convert(f"a{ending}", "out/model.safetensors")
    tools.convert(f"a{ending}", "out/weights", strip_optimizer=True)
    for out in "out/model.safetensors", "out/weights":
        assert tsckpt.load(out, nested=True)["args"] == argparse.Namespace(rate=0.1)
    assert not any(b"made-up-token" in file.read_bytes() for file in Path("out").iterdir())


OPTIMIZERS = {
    "adam": optax.adam(0.1),
    "scheduled": optax.chain(optax.clip(1), optax.adamw(optax.linear_schedule(1, 0, 9))),
    "momentum": optax.sgd(0.1, 0.9),
    "adafactor": optax.adafactor(0.1),
    "injected": optax.inject_hyperparams(optax.adam)(0.1),
    "accumulating": optax.MultiSteps(optax.adam(0.1), 2),
}


def left_by_stripping(state):
    tsckpt.save("a", state)
    tools.convert("a", "b.safetensors", strip_optimizer=True, force=True)
    return sorted(tsckpt.load("b.safetensors"))


@pytest.mark.parametrize("tx", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_optax_state_is_stripped_and_never_cast(tx):
    state = TrainState.create(apply_fn=None, params=PARAMS, tx=tx)
    for saved in state, flax.serialization.to_state_dict(state):
        assert left_by_stripping(saved) == ["params/b", "params/w", "step"]
        tools.convert("a", "small", cast="bfloat16", force=True)
        assert [one.name for one in tools.diff("a", "small").changed] == ["params/b", "params/w"]
    for key in "opt", "optimizer", "d_opt_state":
        assert left_by_stripping({"p": PARAMS, key: state.opt_state}) == ["p/b", "p/w"]


@pytest.mark.parametrize("name", ["adam", "scheduled", "adafactor"])
def test_optax_state_is_known_under_any_key(name):
    assert left_by_stripping((PARAMS, OPTIMIZERS[name].init(PARAMS))) == ["0/b", "0/w"]


def test_a_moving_average_of_the_weights_is_no_optimizer():
    left = left_by_stripping({"p": PARAMS, "ema": optax.ema(0.9).init(PARAMS)})
    assert len(left) == 3 + len(PARAMS)


def test_an_nnx_optimizer_is_stripped_whole():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    for saved in optimizer, nnx.state(optimizer):
        assert left_by_stripping({"m": model, "o": saved}) == ["m/bias", "m/kernel"]


def test_average_has_the_last_optax_state():
    state = TrainState.create(apply_fn=None, params=PARAMS, tx=optax.adam(0.1))
    tsckpt.save("a", state)
    tsckpt.save("b", state.apply_gradients(grads=jax.tree.map(jnp.ones_like, PARAMS)))
    tools.average(["a", "b"], "mean")
    assert [one.name for one in tools.diff("b", "mean").changed] == ["params/b", "params/w"]


@dataclasses.dataclass
class Record:
    weights: torch.Tensor
    rate: float
    others: tuple = ()


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float


@pytest.mark.filterwarnings("ignore:.*dict of its attributes")
def test_what_a_pickled_object_holds_is_converted_and_compared():
    for name, rate in ("a.pt", 0.5), ("b.pt", 0.25):
        torch.save({"record": Record(torch.ones(2), rate, (Slotted(rate),))}, name)
    tools.convert("a.pt", "out")
    assert tsckpt.load("out")["record/weights"].tolist() == [1, 1]
    changed = tools.diff("out", "b.pt").changed
    assert [one.name for one in changed] == ["record/rate", "record/others/0/rate"]


def test_a_web_of_pickled_objects_does_not_keep_a_file_from_opening():
    record = Slotted(1)
    for _ in range(80):
        record = Record(None, 1, (record, record))
    torch.save({"w": torch.ones(1), "web": record}, "a.pt")
    assert [tensor.name for tensor in tools.ls("a.pt").tensors] == ["w"]
