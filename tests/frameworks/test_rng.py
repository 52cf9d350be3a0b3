"""`tsckpt.torch.RNG`."""

import random
import types

import numpy as np
import pytest
import torch

import tsckpt
from tests.frameworks.support import Trainer, torchrun
from tsckpt import errors
from tsckpt.torch import RNG

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def draw():
    return random.gauss(0, 1), np.random.randn(), torch.rand(1).item()


@pytest.mark.parametrize("wrap", [lambda rng: {"rng": rng}, lambda rng: Trainer(rng=rng)])
def test_all_generators_go_on_as_they_would_have(path, wrap):
    draw()  # so that each holds half of a pair of normal numbers
    tsckpt.save(path, wrap(RNG()))
    expected = [draw(), draw()]
    tsckpt.load(path, into=wrap(RNG()))
    assert [draw(), draw()] == expected


def test_a_refused_restore_changes_no_generator(path):
    state = {"rng": RNG().state_dict(), "other": {"rank 0": {"python": 1}}, "list": [1]}
    state["rng"]["rank 0"]["cpu"] = torch.zeros(3, dtype=torch.uint8)
    tsckpt.save(path, state)
    draw()
    before = random.getstate()
    for key in *state, "absent":
        with pytest.raises(errors.MismatchError, match=key):
            tsckpt.load(path, into={key: RNG()})
    assert random.getstate() == before


def test_the_current_accelerator_is_included_once_it_is_in_use(path, monkeypatch):
    states, module = [], types.ModuleType("torch.cuda")
    module.is_available, module.is_initialized = lambda: True, lambda: bool(states)
    module.get_rng_state, module.set_rng_state = lambda: states[-1], states.append
    with monkeypatch.context() as patch:
        patch.setattr(torch, "get_device_module", lambda: module)
        assert "cuda" not in RNG().state_dict()["rank 0"]
        states.append(torch.arange(16, dtype=torch.uint8))
        tsckpt.save(path, {"rng": RNG()})
        saved = states.pop()
        tsckpt.load(path, into={"rng": RNG()})
        assert torch.equal(states.pop(), saved)
    tsckpt.load(path, into={"rng": RNG()})  # and on a machine without one


def test_each_rank_gets_its_own_and_a_new_rank_keeps_its_seeds(tmp_path):
    two, three = (torchrun("runs.py", "generators", tmp_path, size) for size in (2, 3))
    assert two[0][1] != two[1][1]
    assert three[:2] == [(False, number) for _, number in two] and three[2][0]
    tsckpt.load(tmp_path / "run", into={"rng": RNG()})
    assert torch.rand(1).item() == two[0][1]
