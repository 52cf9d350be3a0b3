"""An optimizer's state follows its parameters by name, however the program has changed."""

import copy
import random
import types

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.optim import lr_scheduler as schedules

import tsckpt
from tests.frameworks.support import Trainer, assert_equal, since
from tsckpt import errors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

NAMES = since(torch, "2.6")  # from which an optimizer takes named parameters
X = torch.linspace(-1, 1, 12).reshape(4, 3)


class Network(nn.ModuleDict):
    """Its layers all have one shape, so that nothing but a name tells them apart."""

    def __init__(self, order="abc"):
        super().__init__({name: nn.Linear(3, 3, bias=False) for name in order})

    def forward(self, x):
        for name in sorted(self):
            x = self[name](x).tanh()
        return x


def adam(model, groups, named=False, kind=optim.AdamW):
    """Each group is a string of layers. Its rate tells which layer sorts first in it."""

    def entry(name):
        return (f"{name}.weight", model[name].weight) if named else model[name].weight

    rates = (0.01 * (ord(min(group)) - 96) for group in groups)
    return kind(
        [{"params": list(map(entry, g)), "lr": r} for g, r in zip(groups, rates, strict=True)]
    )


def train(model, *steppers):
    model.zero_grad()
    model(X).square().sum().backward()
    for stepper in steppers:
        stepper.step()


def by_name(model, optimizer):
    """For each layer, its state and its group's settings."""
    groups = {id(one): group for group in optimizer.param_groups for one in group["params"]}
    found = {}
    for name in sorted(model):
        group = groups.get(id(weight := model[name].weight), {})
        settings = {key: group[key] for key in sorted(group) if not key.startswith("param")}
        slots = dict(sorted(optimizer.state.get(weight, {}).items()))
        found[name] = weight.detach(), slots, settings
    return copy.deepcopy(found)


def trained(groups, **options):
    train(model := Network(), optimizer := adam(model, groups, **options))
    return {"model": model, "optimizer": optimizer}


def as_objects(path, state):
    tsckpt.save(path, state)


def with_bare_weights(path, state):
    tsckpt.save(path, state | {"model": state["model"].state_dict()})


def by_writer(path, state):
    with tsckpt.Writer(path) as writer:
        for key, value in state.items():
            writer.add(key, value)


def converted(path, state):
    tsckpt.save(
        f"{path}-first", {"net": state["model"], "optimizer": state["optimizer"]}, object_graph=True
    )
    tsckpt.tools.convert(f"{path}-first", path, rename=[("^net/", "model/")])


def by_torch(path, state):
    torch.save({key: value.state_dict() for key, value in state.items()}, path)


def by_dcp(path, state):
    states = dict(zip(state, get_state_dict(*state.values()), strict=True))
    dcp.save(states, checkpoint_id=path)


@pytest.mark.parametrize(
    "save",
    [
        as_objects,
        with_bare_weights,
        by_writer,
        converted,
        pytest.param(by_torch, marks=NAMES),
        by_dcp,
    ],
)
@pytest.mark.parametrize("calls", ["optimizer+model", "model optimizer", "optimizer model"])
def test_state_and_settings_follow_their_parameters(path, save, calls):
    save(path, saved := trained(["ab", "c"], named=save is by_torch))
    state = {"model": (model := Network("cba")), "optimizer": adam(model, ["c", "b", "a"])}
    for keys in calls.split():
        tsckpt.load(path, into={key: state[key] for key in keys.split("+")})
    assert_equal(by_name(*state.values()), by_name(*saved.values()))


@NAMES
def test_param_names_alone_are_enough_and_stay_the_live_ones(path):
    by_torch(path, saved := trained(["abc"], named=True))
    optimizer = optim.AdamW(nn.DataParallel(model := Network("cab")).named_parameters())
    tsckpt.load(path, into={"optimizer": optimizer})
    model.load_state_dict(saved["model"].state_dict())
    assert_equal(by_name(model, optimizer), by_name(*saved.values()))
    assert optimizer.param_groups[0]["param_names"][0] == "module.c.weight"


def by_dcp_with_positions(path, state):
    dcp.save(state, checkpoint_id=path)


@pytest.mark.parametrize("save", [by_torch, by_dcp_with_positions])
def test_with_no_names_it_goes_by_position(path, save):
    save(path, saved := trained(["ab", "c"]))
    state = tsckpt.load(
        path, into={"model": (model := Network()), "optimizer": adam(model, ["ab", "c"])}
    )
    assert_equal(by_name(*state.values()), by_name(*saved.values()))
    with pytest.raises(errors.InvalidArgumentError, match=r"its groups have \[2, 1\] parameters"):
        tsckpt.load(path, into={"optimizer": adam(model, ["a", "bc"])})


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        (lambda m: adam(m, ["a", "c"]), "saved one has 'model/b.weight', and .* has 'model/c.w"),
        (lambda m: adam(m, ["a"]), "only the saved one has 'model/b.weight'; to load"),
        (lambda m: adam(m, ["ab"]), "groups 0 and 1, which differ in 'lr'"),
        (lambda m: adam(Network(), ["a", "b"]), "has none of that model's parameters"),
    ],
)
def test_other_parameters_or_merged_settings_are_refused(path, new, cause):
    tsckpt.save(path, trained(["a", "b"]))
    before = by_name(model := Network(), optimizer := new(model))
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        tsckpt.load(path, into={"model": model, "optimizer": optimizer})
    assert_equal(by_name(model, optimizer), before)


def test_two_models_with_the_same_layers_are_told_apart(path):
    def new(order):
        models = {"student": Network(), "teacher": Network()}
        loose = nn.Parameter(torch.ones(()))
        own = [one for name in order for one in models[name].parameters()]
        return models | {"optimizer": optim.SGD([*own, loose], momentum=0.5)}

    saved = new(["student", "teacher"])
    for number, parameter in enumerate(saved["optimizer"].param_groups[0]["params"]):
        parameter.grad = torch.full_like(parameter, number)
    saved["optimizer"].step()
    tsckpt.save(path, saved)
    for calls in "student+teacher+optimizer", "student+teacher optimizer", "student+optimizer":
        optimizer = (state := new(["teacher", "student"]))["optimizer"]
        for keys in calls.split():
            tsckpt.load(path, into={key: state[key] for key in keys.split("+")})
        slots = (optimizer.state[one] for one in optimizer.param_groups[0]["params"])
        assert [int(slot["momentum_buffer"].max()) for slot in slots] == [3, 4, 5, 0, 1, 2, 6]
    state = new(["teacher", "student"])
    with pytest.raises(errors.InvalidArgumentError, match="put their modules in into"):
        tsckpt.load(path, into={"optimizer": state["optimizer"]})
    tsckpt.save(path, new(["student"]))
    with pytest.raises(errors.InvalidArgumentError, match="different parameters"):
        tsckpt.load(path, into=new(["teacher"]))


def test_an_optimizer_that_goes_by_the_keys_of_its_state_alone(path):
    class ByKey(optim.AdamW):
        """As `ZeroRedundancyOptimizer` does."""

        def load_state_dict(self, state):
            parameters = self.param_groups[0]["params"]
            self.state.update((parameters[key], slots) for key, slots in state["state"].items())

    tsckpt.save(path, saved := trained(["abc"]))
    state = {"model": (model := Network()), "optimizer": adam(model, ["cab"], kind=ByKey)}
    assert_equal(by_name(*tsckpt.load(path, into=state).values()), by_name(*saved.values()))


def test_state_that_is_flattened_over_all_parameters_is_not_reordered(path):
    model = Network()
    tsckpt.save(path, {"model": model, "optimizer": adam(model, ["ab"], kind=optim.LBFGS)})
    with pytest.raises(errors.InvalidArgumentError, match="may go by their positions"):
        tsckpt.load(path, into={"model": model, "optimizer": adam(model, ["ba"], kind=optim.LBFGS)})


class Copying(Trainer):
    def state_dict(self):
        return copy.deepcopy(super().state_dict())


class InATuple:
    __slots__ = ("context",)

    def __init__(self, **parts):
        self.context = types.SimpleNamespace(**parts)

    def state_dict(self):
        return tuple(part.state_dict() for part in vars(self.context).values())

    def load_state_dict(self, state):
        for part, own in zip(vars(self.context).values(), state, strict=True):
            part.load_state_dict(own)


class InExtraState(nn.Module):
    def __init__(self, model, **parts):
        super().__init__()
        self.model, self.rest = model, Trainer(**parts)

    def get_extra_state(self):
        return self.rest.state_dict()

    def set_extra_state(self, state):
        self.rest.load_state_dict(state)


class ByNumber(schedules.LRScheduler):
    def __init__(self, optimizer):
        self.peaks = {number: group["lr"] for number, group in enumerate(optimizer.param_groups)}
        self.floors = torch.tensor(list(self.peaks.values())) / 9
        super().__init__(optimizer)

    def get_lr(self):
        return [
            peak / (self.last_epoch + 1) + float(self.floors[n]) for n, peak in self.peaks.items()
        ]


SCHEDULES = {
    "own": ByNumber,
    "cosine": lambda o: schedules.CosineAnnealingLR(o, 5),
    "cyclic": lambda o: schedules.CyclicLR(o, 0.001, [9 * g["lr"] for g in o.param_groups], 2),
    "sequential": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o), schedules.LambdaLR(o, lambda step: 0.5**step)], [2]
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("around", [dict, Trainer, Copying, InATuple, InExtraState])
def test_a_schedulers_rates_follow_the_groups(path, schedule, around):
    def new(groups):
        optimizer = adam(model := Network(), groups)
        return {"model": model, "optimizer": optimizer, "schedule": schedule(optimizer)}

    train(*(saved := new(["a", "b", "c"])).values())
    tsckpt.save(path, around(**saved))
    tsckpt.load(path, into=around(**(state := new(["c", "a", "b"]))))
    for _ in range(3):
        train(*saved.values())
        train(*state.values())
    assert_equal(*(by_name(one["model"], one["optimizer"]) for one in (state, saved)))


def test_a_scheduler_in_a_call_of_its_own_comes_after_its_optimizer(path):
    def new(groups):
        optimizer = adam(model := Network(), groups)
        return {"model": model, "optimizer": optimizer}, schedules.StepLR(optimizer, 1)

    saved, schedule = new(["a", "b"])
    tsckpt.save(path, saved | {"schedule": schedule})
    state, schedule = new(["b", "a"])
    tsckpt.load(path, into=state)
    assert tsckpt.load(path, into={"schedule": schedule})["schedule"].base_lrs == [0.02, 0.01]
    tsckpt.save(f"{path}-later", state | {"schedule": schedule})
    tsckpt.load(f"{path}-later", into={"schedule": schedule})
    assert schedule.base_lrs == [0.02, 0.01]
    state, schedule = new(["b", "a"])
    tsckpt.load(path, into={"schedule": schedule})
    with pytest.raises(errors.InvalidArgumentError, match="restore the scheduler with the optim"):
        tsckpt.load(path, into=state)


def test_a_scheduler_takes_further_attributes_but_no_other_kinds_state(path):
    optimizer = adam(Network(), ["a"])
    (saved := schedules.StepLR(optimizer, 2)).note = "mine"
    tsckpt.save(path, {"step": saved, "decay": schedules.ExponentialLR(optimizer, 0.5)})
    assert tsckpt.load(path, into={"step": schedules.StepLR(optimizer, 1)})["step"].note == "mine"
    for template in {"step": schedules.ExponentialLR(optimizer, 0.9)}, {"decay": saved}:
        with pytest.raises(errors.InvalidArgumentError, match="another kind of scheduler"):
            tsckpt.load(path, into=template)


def test_a_scheduler_of_an_older_pytorch(path):
    state = schedules.StepLR(adam(Network(), ["a"]), 2).state_dict() | {"last_epoch": 3}
    state.pop("_is_initial", None)
    torch.save({"schedule": state | {"verbose": False}}, path)
    schedule = schedules.StepLR(adam(Network(), ["a"]), 2)
    assert tsckpt.load(path, into={"schedule": schedule})["schedule"].last_epoch == 3


def random_program(rng, facts):
    """Makes a model and its optimizer. Only the order and the wrappers are left to chance."""
    model = Network(rng.sample("abcde", 5))
    if facts["tie"]:
        model[facts["tie"][1]].weight = model[facts["tie"][0]].weight
    for name in facts["frozen"]:
        model[name].weight.requires_grad_(False)
    layers = {id(model[name].weight): name for name in sorted(model, reverse=True)}.values()
    layers = [name for name in layers if model[name].weight.requires_grad or facts["takes frozen"]]
    groups = [[name for name in layers if name in group] for group in facts["groups"]]
    groups = [rng.sample(group, len(group)) for group in rng.sample(groups, len(groups)) if group]
    has_names = torch.__version__ >= "2.6"
    optimizer, wrapped = (
        adam(model, groups, named=rng.random() < 0.3 and has_names),
        copy.copy(model),
    )
    wrapped._modules = dict(model._modules)
    for wrap in checkpoint_wrapper, lambda module: torch.compile(module, backend="eager"):
        if rng.random() < 0.3:
            name = rng.choice("abcde")
            wrapped[name] = wrap(wrapped[name])
    wrapped = nn.DataParallel(wrapped) if rng.random() < 0.3 else wrapped
    return model, dict(rng.sample([("model", wrapped), ("optimizer", optimizer)], 2))


def random_facts(rng):
    return {
        "tie": rng.choice([None, None, "ab", "bd"]),
        "frozen": rng.sample("abcde", rng.randrange(3)),
        "takes frozen": rng.random() < 0.5,
        "groups": rng.choice([["abcde"], ["ab", "cde"], ["ac", "bd", "e"], list("abcde")]),
    }


def test_each_parameter_gets_its_own_state_or_nothing_changes(path):
    outcomes = []
    for seed in range(200):
        facts = random_facts(rng := random.Random(seed))
        old, saved = random_program(rng, facts)
        train(old, saved["optimizer"])
        tsckpt.save(path, saved, durable=False)
        changes = dict(rng.sample(sorted(random_facts(rng).items()), rng.randrange(3)))
        new, state = random_program(rng, facts | changes)
        if rng.random() < 0.5:
            train(new, state["optimizer"])
        expected = by_name(new, state["optimizer"])
        try:
            tsckpt.load(path, into=state)
            expected = by_name(old, saved["optimizer"])
        except errors.InvalidArgumentError:
            assert facts | changes != facts, f"seed {seed}: only the order and wrappers differ"
            outcomes.append("refused")
        else:
            outcomes.append("restored")
        assert_equal(by_name(new, state["optimizer"]), expected)
    assert min(map(outcomes.count, ("refused", "restored"))) > 30
