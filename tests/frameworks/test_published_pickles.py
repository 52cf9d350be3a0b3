"""Models as people pickle and publish them, with PyTorch as the oracle."""

import functools
import pickle

import dill
import pytest
import torch
from torch import nn

import tsckpt
from tests import forge
from tests.frameworks.support import assert_equal
from tsckpt import errors

pytestmark = pytest.mark.filterwarnings("ignore:.*is read as")


def dump(module, protocol, value, path):
    with open(path, "wb") as file:
        module.dump(value, file, protocol)


SAVERS = {
    "torch.save": torch.save,
    "torch.save with dill": functools.partial(torch.save, pickle_module=dill),
    **{f"pickle {n}": functools.partial(dump, pickle, n) for n in (2, 3, 4, 5)},
    **{f"dill {n}": functools.partial(dump, dill, n) for n in (2, 4)},
}


class Learner:
    def __init__(self, model):
        self.model, self.classes = model, ["cat", "dog"]
        self.recorder = Recorder(self)


class Recorder:
    def __init__(self, learner):
        self.learner = learner


class Rebuilt(Learner):
    def __reduce__(self):
        return Rebuilt, (None,), {"model": self.model}


class Activation(nn.Module):
    def __reduce__(self):
        return Activation, ()


class Hidden(nn.Module):
    def __getstate__(self):
        return {"table": torch.ones(2)}


def network():
    model = nn.Sequential(nn.Linear(200, 200), Activation(), nn.BatchNorm1d(2).bfloat16())
    model.register_module("absent", None)
    model.register_buffer("cache", torch.ones(2), persistent=False)
    model.register_buffer("turned", torch.rand(3, 2).T[1:])
    return model


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
class TestEverySaver:
    def test_a_state_dict(self, path, save):
        save(state := {"model": network().state_dict(), "none": torch.ones(0), "step": 3}, path)
        assert_equal(tsckpt.torch.load(path), state)

    @pytest.mark.filterwarnings("ignore:.*left out")
    @pytest.mark.parametrize("holder", [Learner, Rebuilt])
    def test_a_module_within_an_object(self, path, save, holder):
        save(holder(model := network()), path)
        assert_equal(tsckpt.torch.load(path)["model"], model.state_dict())
        assert_equal(
            tsckpt.load(path, into={"model": network()})["model"].state_dict(), model.state_dict()
        )

    def test_a_child_that_hides_its_weights_is_refused(self, path, save):
        save(nn.Sequential(nn.Linear(1, 1), Hidden()), path)
        with pytest.raises(errors.UnimplementedError, match="'1' cannot be read: the module"):
            tsckpt.load(path)


@pytest.mark.parametrize("name", [name for name in SAVERS if "dill" in name])
def test_a_class_that_dill_pickles_by_value(path, name):
    class Local(nn.Linear):
        def forward(self, x):
            return x

    SAVERS[name](model := nn.Sequential(Local(2, 3)), path)
    assert_equal(tsckpt.torch.load(path), model.state_dict())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pytorch_agrees_on_the_files_that_other_tests_forge(tmp_path):
    members = forge.first_pytorch_members()
    (file := tmp_path / "resnet.pth").write_bytes(forge.tar(members))
    theirs, ours = torch.load(file, weights_only=False), tsckpt.torch.load(file)
    assert ours.pop("none").numel() == 0 == theirs.pop("none").dim()  # which 0.1 meant as empty
    assert_equal(ours, theirs)
    arrays = {"w": torch.rand(2, 3).numpy()}
    assert_equal(pickle.loads(forge.plain_pickle(arrays, 4))["w"], torch.from_numpy(arrays["w"]))
