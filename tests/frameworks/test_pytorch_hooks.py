"""`into=` takes the states that a module's own strict `load_state_dict` takes, and no others."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.ao import quantization

import tsckpt
from tests.frameworks.support import assert_equal
from tsckpt import errors

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")

X = torch.linspace(-1, 1, 24).reshape(6, 4)
SAVERS = {
    "": tsckpt.save,
    ".pt": lambda path, state: torch.save(state, path),
    ".safetensors": lambda path, state: safetensors.torch.save_file(state, path),
}


@pytest.fixture(params=SAVERS)
def save(request, path):
    def save(state):
        SAVERS[request.param](path + request.param, state)
        return path + request.param

    return save


def network(seed, *layers):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), *layers, nn.Linear(4, 4))


def check_like_pytorch(save, state, new, wrap=lambda model: model):
    (expected := new()).load_state_dict(copy.deepcopy(state))
    tsckpt.load(save(state), into=wrap(model := new()))
    assert_equal(model.state_dict(), expected.state_dict())


def test_batch_norm_without_its_counter(save):
    (old := network(0, nn.BatchNorm1d(4)))(X)
    state = {key: value for key, value in old.state_dict().items() if "batches" not in key}
    check_like_pytorch(save, state, lambda: network(1, nn.BatchNorm1d(4)))


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_the_old_names_of_weight_norm(save, wrap):
    state = network(0, nn.utils.weight_norm(nn.Linear(4, 4))).state_dict()
    check_like_pytorch(
        save,
        state,
        lambda: network(1, nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))),
        wrap,
    )


def test_quantization_aware_training(save):
    def new(seed=1):
        (model := network(seed)).qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model)

    (old := new(0))(X)
    check_like_pytorch(save, old.state_dict(), new)


def blending_hook(model):
    def blend(module, state, prefix, *_):
        state[f"{prefix}weight"] = (state[f"{prefix}weight"] + module.weight) / 2

    model[0].register_load_state_dict_pre_hook(blend)


def keeping_subclass(model):
    class Keeping(nn.Sequential):
        def load_state_dict(self, state):
            return super().load_state_dict(state | {"1.bias": self[1].bias.detach().clone()})

    model.__class__ = Keeping


def converting_subclass(model):
    class Converting(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata.get("version", 1) < 2:
                state[f"{prefix}weight"] = state[f"{prefix}weight"].T
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    model[0].__class__ = Converting


@pytest.mark.parametrize("change", [blending_hook, keeping_subclass, converting_subclass])
def test_a_hook_sees_the_old_module_beside_the_saved_state(save, change):
    def new():
        change(model := network(1))
        return model

    check_like_pytorch(save, network(0).state_dict(), new)


@pytest.mark.parametrize("ending", ["", ".safetensors"])
@pytest.mark.parametrize("is_current", [False, True])
def test_a_hook_is_told_the_version_in_safetensors_too(path, ending, is_current):
    old, new = network(0), network(1)
    for model in [new, old] if is_current else [new]:
        converting_subclass(model)
    tsckpt.save(path + ending, old)
    tsckpt.load(path + ending, into=new)
    assert_equal(new[0].weight.data, old[0].weight.data if is_current else old[0].weight.data.T)


def tied(seed):
    model = network(seed)
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("dropped", ["0.weight", "1.weight"])
@pytest.mark.parametrize("template", [lambda model: model, nn.Module.state_dict])
def test_a_tied_weight_that_is_stored_under_one_name(save, dropped, template):
    state = tied(0).state_dict()
    del state[dropped]
    tsckpt.load(path := save(state), into=template(model := tied(1)))
    assert_equal(model.state_dict(), tied(0).state_dict())
    with pytest.raises(errors.TensorNotFoundError, match=dropped):
        tsckpt.load(path, into=template(network(1)))


@pytest.mark.parametrize("change", [lambda model: None, blending_hook])
def test_weights_that_were_not_tied_when_they_were_saved_are_refused(save, change):
    change(model := tied(1))
    with pytest.raises(errors.InvalidArgumentError, match="shares memory"):
        tsckpt.load(save(network(0).state_dict()), into=model)
    assert_equal(model.state_dict(), tied(1).state_dict())


def test_a_dotted_scope_fills_a_submodule(save):
    path = save((old := nn.ModuleDict({"body": network(0), "head": network(2)})).state_dict())
    tsckpt.load(path, into={"body": (body := network(1))})
    assert_equal(body.state_dict(), old["body"].state_dict())
    with pytest.raises(errors.InvalidArgumentError, match=r"'body\.1\.bias': it is left over"):
        tsckpt.load(path, into={"body": body[:1]})


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"1.running_mean": None}, "no tensor '1.running_mean'"),
        ({"1.running_mean": torch.ones(5)}, r"stored as float32 \(5,\)"),
        ({"1.other": torch.ones(4)}, "'1.other': it is left over"),
    ],
)
def test_what_no_hook_mends_is_refused_with_nothing_changed(save, changed, cause):
    def new(seed):
        blending_hook(model := network(seed, nn.BatchNorm1d(4), nn.LazyLinear(4)))
        return model

    (old := new(0))(X)
    state = {key: value for key, value in (old.state_dict() | changed).items() if value is not None}
    with pytest.raises(errors.CheckpointError, match=cause) as caught:
        tsckpt.load(save(state), into=(model := new(1)))
    assert "overwritten" not in str(caught.value) and model[2].has_uninitialized_params()
    del model[2], (expected := new(1))[2]
    assert_equal(model.state_dict(), expected.state_dict())


def test_copies_in_a_state_dict_and_a_hooks_attributes_are_put_back(path):
    def halve(module, state, *_):
        state.update((key, value.half()) for key, value in state.items())

    def new(seed):
        model = network(seed, nn.BatchNorm1d(4))
        model[0].register_load_state_dict_pre_hook(lambda own, *_: setattr(own, "loaded", True))
        model.register_state_dict_post_hook(halve)
        return model

    tsckpt.save(path, new(0).state_dict() | {"1.other": torch.ones(1)})
    with pytest.raises(errors.InvalidArgumentError, match="left over"):
        tsckpt.load(path, into=(model := new(1)))
    assert_equal(list(model.parameters()), list(new(1).parameters()))
    assert not hasattr(model[0], "loaded")


def test_an_optimizers_state_goes_to_the_new_names_of_weight_norm(path):
    def new(norm, order):
        model = nn.ModuleDict({name: norm(nn.Linear(4, 4)) for name in order})
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def moments(state):
        own = (one for name in "ab" for one in state["model"][name].parameters())
        return [state["optimizer"].state[one]["exp_avg"] for one in own]

    saved = new(nn.utils.weight_norm, "ab")
    saved["model"]["a"](saved["model"]["b"](X)).square().sum().backward()
    saved["optimizer"].step()
    tsckpt.save(path, saved)
    state = tsckpt.load(path, into=new(nn.utils.parametrizations.weight_norm, "ba"))
    assert_equal(moments(state), moments(saved))


def test_a_sparse_buffer(path):
    old, new = network(0), network(1)
    old.register_buffer("edges", torch.ones(4, 4).triu().to_sparse())
    new.register_buffer("edges", torch.eye(4).to_sparse())
    tsckpt.save(path, old)
    assert torch.equal(tsckpt.load(path, into=new).edges.to_dense(), old.edges.to_dense())
