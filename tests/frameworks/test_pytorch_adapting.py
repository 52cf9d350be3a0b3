"""Loading that adapts, into PyTorch's modules and optimizers."""

import copy
import weakref

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import tsckpt
from tests.api.test_adapting import suggested
from tests.frameworks.support import Trainer, assert_equal
from tests.support import flip_byte
from tsckpt import errors, tools

ADAPT = {"rename": {r"\bold\.": "body."}, "resize": "*emb.weight", "cast": True}


def network(body="old", words=5, head=("out", 3), tied=False):
    layers = {"emb": nn.Embedding(words, 4), "fc": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4)}
    model = nn.Sequential()
    model.add_module(body, nn.Sequential())
    for name, layer in layers.items():
        model[0].add_module(name, layer)
    model.add_module(head[0], nn.Linear(4, head[1], bias=not tied))
    if tied:
        model[1].weight = model[0].emb.weight
    return model


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(4)).float().square().sum().backward()
    optimizer.step()


def trained(make_optimizer=torch.optim.AdamW, **options):
    optimizer = make_optimizer((model := network(**options)).parameters())
    train(model, optimizer)
    return model, optimizer


@pytest.fixture(params=["model", "model.safetensors", "model.pt", "dcp"])
def save(request, tmp_path):
    """Saves a model and an optimizer, each as that format's own users would."""

    def save(model, optimizer=None):
        path, state = tmp_path / request.param, {"model": model.state_dict()}
        if request.param == "dcp":
            state |= {"opt": get_optimizer_state_dict(model, optimizer)} if optimizer else {}
            dcp.save(state, checkpoint_id=path)
        elif request.param == "model.pt":
            torch.save(state | ({"opt": optimizer.state_dict()} if optimizer else {}), path)
        else:
            tsckpt.save(path, {"model": model} | ({"opt": optimizer} if optimizer else {}))
        return path

    return save


def assert_body_is(model, old):
    for name, tensor in old[0].state_dict().items():
        loaded = model.body.state_dict()[name]
        assert_equal(loaded[:5] if "emb" in name else loaded, tensor.to(loaded.dtype))


@pytest.mark.parametrize("wrap", [lambda m: m, torch.compile, nn.DataParallel])
def test_a_new_prefix_dtype_vocabulary_and_head(save, wrap):
    old, _ = trained()
    model = network("body", 7, ("cls", 2)).bfloat16()
    before, parameters = copy.deepcopy(model), list(model.parameters())
    tsckpt.load(save(old), into={"model": wrap(model)}, exclude=["*cls.*", "*out.*"], **ADAPT)
    assert_body_is(model, old)
    assert_equal(model.cls.state_dict(), before.cls.state_dict())
    assert_equal(model.body.emb.weight[5:], before.body.emb.weight[5:])
    assert list(map(id, model.parameters())) == list(map(id, parameters))


def test_the_suggestion_loads_and_not_strict_does_too(save):
    old, _ = trained()
    path, model = save(old), network("body", 7, ("cls", 2)).bfloat16()
    with pytest.raises(errors.MismatchError) as raised:
        tsckpt.load(path, into={"model": model})
    tsckpt.load(path, into={"model": model}, **suggested(raised.value))
    assert_body_is(model, old)
    model = torch.compile(network("body", 5, ("cls", 2)))
    with pytest.warns(errors.MismatchWarning) as caught:
        tsckpt.load(path, into={"model": model}, rename=ADAPT["rename"], strict=False)
    (warning,) = caught
    assert warning.message.missing == ["model/cls.weight", "model/cls.bias"]
    assert len(warning.message.unexpected) == 2 and not warning.message.mismatched
    assert_body_is(model, old)


def test_not_strict_lets_hooks_try_first(path):
    old = nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 2)), nn.BatchNorm1d(2))
    tsckpt.save(path, old)
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    model = nn.Sequential(layer, nn.BatchNorm1d(3))
    with pytest.warns(errors.MismatchWarning) as caught:
        tsckpt.load(path, into=model, strict=False)
    (warning,) = caught
    assert_equal(layer.parametrizations.weight.original1.data, old[0].weight_v.data)
    assert len(warning.message.mismatched) == 4 and not warning.message.missing


class Versioned(nn.Linear):
    """Before version 2, its weight was stored at half the scale."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("is_converted", [False, True])
def test_a_modules_version_follows_its_name(path, version, is_converted):
    old = nn.ModuleDict({"a": Versioned(2, 2), "head": Versioned(2, 2)})
    old.a._version = old.head._version = version
    tsckpt.save(path, old)
    model = nn.ModuleDict({"b": Versioned(2, 2), "head": Versioned(2, 2)}).double()
    head, rename = model.head.weight.data.clone(), {r"^a\.": "b."}
    if is_converted:
        tools.convert(path, path, rename=rename, force=True)
    tsckpt.load(
        path, into=model, rename={} if is_converted else rename, exclude="head.*", cast=True
    )
    assert_equal(model.b.weight.data, old.a.weight.data.double() * (3 - version))
    assert_equal(model.head.weight.data, head)


def test_a_tied_weight_is_resized_by_either_name(save):
    old, model = network(head=("out", 5), tied=True), network("body", 7, ("out", 7), tied=True)
    tsckpt.load(save(old), into={"model": model}, **ADAPT)
    assert_body_is(model, old)
    assert model.out.weight is model.body.emb.weight


def test_a_model_within_an_object_is_adapted(path):
    old, model = network(), network("body", 7, ("out", 2)).double()
    tsckpt.save(path, Trainer(model=old))
    tsckpt.load(path, into=Trainer(model=model), exclude="model/out.*", **ADAPT)
    assert_body_is(model, old)


# Models on `meta`.


def on_meta(*arguments, **options):
    with torch.device("meta"):
        return network(*arguments, **options)


@pytest.mark.parametrize("stored_twice", [True, False])
def test_a_model_on_meta_keeps_its_parameters_and_ties(path, stored_twice):
    old, old_optimizer = trained(head=("out", 5), tied=True)
    tsckpt.save(path, {"model": old, "opt": old_optimizer})
    if not stored_twice:
        tools.convert(path, path, exclude="model/out.weight", force=True)
    model = on_meta("body", head=("out", 5), tied=True).bfloat16()
    model.body.fc.weight.requires_grad_(False).tag = "kept"
    optimizer = torch.optim.AdamW(model.parameters())
    tsckpt.load(path, into={"opt": optimizer, "model": model}, device="cpu", **ADAPT)
    assert_body_is(model, old)
    assert model.out.weight is model.body.emb.weight is optimizer.param_groups[0]["params"][0]
    weight = model.body.fc.weight
    assert (type(weight), weight.requires_grad, weight.tag) == (nn.Parameter, False, "kept")
    expected = old_optimizer.state[old.out.weight]["exp_avg"].bfloat16()
    assert_equal(optimizer.state[model.out.weight]["exp_avg"], expected)
    train(model, optimizer)


def test_a_recurrent_module_on_meta(path):
    tsckpt.save(path, old := nn.LSTM(2, 3))
    model, x = nn.LSTM(2, 3, device="meta"), torch.ones(4, 2)
    reference = weakref.ref(model.bias_hh_l0, lambda _: None)
    with pytest.raises(errors.MismatchError, match="weak reference"):
        tsckpt.load(path, into=model, device="cpu")
    assert all(one.is_meta for one in model.parameters())
    del reference
    tsckpt.load(path, into=model, device="cpu")
    assert_equal(model(x)[0], old(x)[0])


def test_a_state_dict_on_meta(save):
    old, state = network(), on_meta().state_dict()
    tsckpt.load(save(old), into={"model": state}, device="cpu")
    assert_equal(dict(state), dict(old.state_dict()))


def unsaved_buffer(model):
    model.old.register_buffer("table", torch.empty(2, device="meta"), persistent=False)


@pytest.mark.parametrize(
    ("change", "options", "name"),
    [
        (lambda m: None, {"exclude": "out.bias"}, "out.bias"),
        (
            lambda m: setattr(m.old, "emb", on_meta(words=6).old.emb),
            {"resize": "*"},
            "old.emb.weight",
        ),
        (unsaved_buffer, {}, "old.table"),
        (lambda m: setattr(m.out, "scale", torch.ones(1, device="meta")), {}, "out.scale"),
    ],
)
def test_no_tensor_is_left_uninitialised(path, change, options, name):
    tsckpt.save(path, old := network())
    change(model := on_meta())
    with pytest.raises(errors.MismatchError, match="meta") as raised:
        tsckpt.load(path, into=model, device="cpu", **options)
    assert raised.value.mismatched == [name]
    assert all(tensor.is_meta for tensor in model.state_dict().values())
    with pytest.warns(errors.MismatchWarning) as caught:
        tsckpt.load(path, into=model, device="cpu", strict=False, **options)
    (warning,) = caught
    assert warning.message.mismatched == [name] and "stays on the device meta" in str(warning)
    scope, _, key = name.rpartition(".")
    assert getattr(model.get_submodule(scope), key).is_meta
    assert_equal(model.old.fc.state_dict(), old.old.fc.state_dict())


def test_a_new_head_with_memory_on_a_body_without(path):
    tsckpt.save(path, old := network())
    model = on_meta("body")
    model.out = nn.Linear(4, 2)
    with pytest.raises(errors.MismatchError) as raised:
        tsckpt.load(path, into=model, exclude="out.*")
    assert suggested(raised.value)["device"] == "cpu"
    tsckpt.load(path, into=model, exclude="out.*", **suggested(raised.value))
    assert_body_is(model, old)


@pytest.mark.parametrize("fault", ["cannot hold", "fails its checksum"])
def test_a_cast_onto_meta_is_checked(path, fault):
    (old := nn.Linear(600, 600)).weight.data[599, 0] = 3.4e38 if fault == "cannot hold" else 0
    tsckpt.save(path, old)
    if fault != "cannot hold":
        flip_byte(f"{path}.data-00000-of-00001", 900_000)
    model = nn.Linear(600, 600, device="meta", dtype=torch.bfloat16)
    with pytest.raises(errors.CheckpointError, match=f"'weight'.*{fault}") as raised:
        tsckpt.load(path, into=model, cast=True, device="cpu")
    assert model.weight.is_meta and model.bias.is_meta and "overwritten" not in str(raised.value)


def test_a_failed_load_leaves_the_model_on_meta(path):
    tsckpt.save(path, network())
    model = on_meta()
    model.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with pytest.raises(errors.InvalidArgumentError, match="ZeroDivisionError"):
        tsckpt.load(path, into=model, device="cpu")
    assert all(tensor.is_meta for tensor in model.state_dict().values())


@pytest.mark.parametrize("device", ["meta", "cuda:99", "disk"])
def test_a_device_without_memory_is_refused(path, device):
    tsckpt.save(path, network())
    with pytest.raises(errors.InvalidArgumentError, match="device"):
        tsckpt.load(path, into=on_meta(), device=device)


# Optimizers.


@pytest.mark.parametrize("classes", [3, 2])
@pytest.mark.parametrize("is_used", [False, True])
def test_a_fresh_parameter_gets_fresh_state_and_the_others_keep_theirs(save, classes, is_used):
    old, old_optimizer = trained()
    model = network("body", 7, ("out", classes)).double()
    optimizer = torch.optim.AdamW(model.parameters(), 0.5)
    if is_used:
        train(model, optimizer)
    state = {"model": model, "opt": optimizer}
    tsckpt.load(save(old, old_optimizer), into=state, exclude="model?out.*", **ADAPT)
    assert set(optimizer.state) == set(model.body.parameters())
    for new, saved in zip(model.body.parameters(), old.old.parameters(), strict=True):
        moments, expected = optimizer.state[new]["exp_avg"], old_optimizer.state[saved]["exp_avg"]
        assert_equal(moments[: len(saved)], expected.double())
        assert not moments[len(saved) :].any() and optimizer.state[new]["step"] == 1
    assert optimizer.param_groups[0]["lr"] == 0.001
    train(model, optimizer)


@pytest.mark.parametrize("options", [{"exclude": ["*/cls.*", "*/out.*"]}, {"strict": False}])
@pytest.mark.filterwarnings("ignore::tsckpt.errors.MismatchWarning")
def test_a_new_head_in_a_group_of_its_own_keeps_its_settings(path, options):
    def job(head, rate):
        model = network(head=(head, 3))
        groups = [{"params": model[1].parameters(), "lr": rate}, {"params": model[0].parameters()}]
        optimizer = torch.optim.Adagrad(groups, rate / 2)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
        return {"model": model, "opt": optimizer, "schedule": scheduler}

    old, new = job("out", 1.0), job("cls", 16.0)
    train(old["model"], old["opt"])
    old["schedule"].step()
    tsckpt.save(path, old)
    tsckpt.load(path, into=new, **options)
    steps = [int(new["opt"].state[one]["step"]) for one in new["model"].parameters()]
    assert steps == [1] * 5 + [0] * 2
    train(new["model"], new["opt"])
    new["schedule"].step()
    assert [group["lr"] for group in new["opt"].param_groups] == [4.0, 0.125]


def test_a_swap_of_names_takes_the_optimizers_state_along(tmp_path):
    def job():
        model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 2), nn.Linear(2, 2))
        return model, torch.optim.AdamW(model.parameters())

    (old, old_optimizer), swap = job(), {r"\b1\.": "x.", r"\b2\.": "1.", r"\bx\.": "2."}
    train(old, old_optimizer)
    saved = {"model": old.state_dict(), "opt": get_optimizer_state_dict(old, old_optimizer)}
    dcp.save(saved, checkpoint_id=tmp_path / "dcp")
    tsckpt.save(tmp_path / "names", saved)
    tsckpt.save(tmp_path / "objects", {"model": old, "opt": old_optimizer})
    for name in "dcp", "names", "objects":
        model, optimizer = job()
        tsckpt.load(tmp_path / name, into={"model": model, "opt": optimizer}, rename=swap)
        assert_equal(model[1].weight, old[2].weight)
        expected = old_optimizer.state[old[2].weight]["exp_avg"]
        assert_equal(optimizer.state[model[1].weight]["exp_avg"], expected)


def test_unnamed_state_is_refused_for_a_model_with_other_parameters(tmp_path):
    old, optimizer = trained()
    torch.save(
        {"model": old.state_dict(), "opt": optimizer.state_dict()}, path := tmp_path / "a.pt"
    )
    model = network(head=("cls", 3))
    state = {"model": model, "opt": torch.optim.AdamW(model.parameters())}
    with pytest.raises(errors.MismatchError, match="positions may have changed"):
        tsckpt.load(path, into=state, exclude=["*/cls.*", "*/out.*"])


def test_state_that_cannot_be_padded_starts_afresh(path):
    old, old_optimizer = trained(torch.optim.Rprop)
    tsckpt.save(path, {"model": old, "opt": old_optimizer})
    optimizer = torch.optim.Rprop((model := network("body", 7)).parameters())
    tsckpt.load(path, into={"model": model, "opt": optimizer}, **ADAPT)
    assert set(model.parameters()) - set(optimizer.state) == {model.body.emb.weight}


def test_not_strict_pairs_the_parameters_that_both_optimizers_have(path):
    old_optimizer = torch.optim.AdamW((old := network()).out.parameters())
    train(old, old_optimizer)
    tsckpt.save(path, {"model": old, "opt": old_optimizer})
    optimizer = torch.optim.AdamW((model := network()).parameters())
    with pytest.warns(errors.MismatchWarning, match="only the one in into has 'model/old.emb"):
        tsckpt.load(path, into={"model": model, "opt": optimizer}, strict=False)
    assert set(optimizer.state) == set(model.out.parameters())


@pytest.mark.parametrize(("glob", "slots"), [("*/lr", 7), ("opt", 0), ("opt/*", 0)])
def test_an_optimizer_keeps_what_is_excluded(path, glob, slots):
    tsckpt.save(path, dict(zip(["model", "opt"], trained(), strict=True)))
    optimizer = torch.optim.AdamW((model := network()).parameters(), 0.5)
    tsckpt.load(path, into={"model": model, "opt": optimizer}, exclude=glob)
    assert (optimizer.param_groups[0]["lr"], len(optimizer.state)) == (0.5, slots)


def test_the_suggestion_for_a_new_layer_keeps_the_optimizer(path):
    tsckpt.save(path, dict(zip(["model", "opt"], trained(), strict=True)))
    (model := network()).add_module("extra", nn.Linear(3, 3))
    with pytest.raises(errors.MismatchError) as raised:
        tsckpt.load(path, into={"model": model, "opt": torch.optim.AdamW(model.parameters())})
    assert suggested(raised.value) == {"exclude": ["model/extra.*"]}


def test_adafactors_factored_state_is_cast(path):
    tsckpt.save(path, dict(zip(["model", "opt"], trained(torch.optim.Adafactor), strict=True)))
    optimizer = torch.optim.Adafactor((model := network().double()).parameters())
    tsckpt.load(path, into={"model": model, "opt": optimizer}, cast=True)
    assert optimizer.state[model.out.weight]["row_var"].dtype == torch.float64
    train(model, optimizer)


def test_a_scheduler_keeps_the_excluded_base_rates(path):
    def job(rate):
        optimizer = torch.optim.SGD((model := network()).parameters(), rate)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
        return {"model": model, "opt": optimizer, "schedule": scheduler}

    tsckpt.save(path, job(1.0))
    tsckpt.load(path, into=(state := job(8.0)), exclude=["*/lr", "*/initial_lr", "*/base_lrs"])
    state["opt"].step()
    state["schedule"].step()
    assert state["opt"].param_groups[0]["lr"] == 4


def test_a_numpy_array_within_a_pickle_is_adapted_in_place(tmp_path):
    torch.save({"mean": np.array([1.0, 2.0])}, path := tmp_path / "a.pt")
    mean = np.zeros(3, np.float32)
    tsckpt.load(path, into={"mean": mean}, resize="mean", cast=True)
    assert mean.tolist() == [1, 2, 0]
