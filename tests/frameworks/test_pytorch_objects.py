"""Modules, optimizers, schedulers and scalers, restored with `into=`."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler as schedules

import tsckpt
from tests.frameworks.support import assert_equal, assert_tensorflow_reads
from tests.support import flip_byte
from tsckpt import errors

X = torch.linspace(-1, 1, 24).reshape(6, 4)
OPTIMIZERS = [
    *[optim.Adadelta, optim.Adafactor, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW],
    *[optim.ASGD, optim.LBFGS, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop],
    lambda parameters: optim.SGD(parameters, momentum=0.9),
    lambda parameters: optim.Adam(parameters, torch.tensor(0.1), amsgrad=True, fused=True),
]
SCHEDULES = {
    "constant": schedules.ConstantLR,
    "cosine": lambda o: schedules.CosineAnnealingLR(o, 5),
    "restarts": lambda o: schedules.CosineAnnealingWarmRestarts(o, 2, 2),
    "cyclic": lambda o: schedules.CyclicLR(o, 0.01, 0.1, 2),
    "lambda": lambda o: schedules.LambdaLR(o, lambda step: 1 / (step + 1)),
    "milestones": lambda o: schedules.MultiStepLR(o, [2, 5, 5]),
    "one cycle": lambda o: schedules.OneCycleLR(o, 0.1, 20),
    "plateau": lambda o: schedules.ReduceLROnPlateau(o, "max", patience=1),
    "chained": lambda o: schedules.ChainedScheduler(
        [schedules.StepLR(o, 2), schedules.LinearLR(o)]
    ),
    "sequential": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o), schedules.ExponentialLR(o, 0.5)], [4]
    ),
    "averaging": lambda o: optim.swa_utils.SWALR(o, 0.01),
}


def new_model(width=3):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 1))


def new_state(optimizer=optim.AdamW, schedule=SCHEDULES["cosine"], model=None):
    model = model or new_model()
    optimizer = optimizer(model.parameters())
    return {"model": model, "optimizer": optimizer, "schedule": schedule(optimizer)}


def train(state, steps):
    def loss():
        state["optimizer"].zero_grad()
        (value := state["model"](X).square().mean()).backward()
        return value.detach()

    for _ in range(steps):
        value = state["optimizer"].step(loss)
        is_led_by_loss = isinstance(state["schedule"], schedules.ReduceLROnPlateau)
        state["schedule"].step(*[value] * is_led_by_loss)
    return {name: copy.deepcopy(item.state_dict()) for name, item in state.items()}


def check_resumption(path, new, steps_before_restoring):
    train(first := new(), 3)
    tsckpt.save(path, first)
    train(second := new(), steps_before_restoring)
    assert tsckpt.load(path, into=second) is second
    assert_equal(train(second, 4)["model"], (expected := train(first, 4))["model"])
    assert second["schedule"].get_last_lr() == first["schedule"].get_last_lr()
    assert_equal(second["optimizer"].state_dict()["state"], expected["optimizer"]["state"])


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("steps", [0, 1])
def test_an_optimizer_resumes_exactly_whether_fresh_or_used(tf, path, optimizer, steps):
    check_resumption(path, lambda: new_state(optimizer), steps)
    assert_tensorflow_reads(tf, path)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_resumes_exactly(path, schedule):
    check_resumption(path, lambda: new_state(schedule=SCHEDULES[schedule]), 0)


def test_a_gradient_scaler(path):
    scaler, state = torch.amp.GradScaler("cpu", growth_interval=2), new_state()
    for _ in range(3):
        scaler.scale(state["model"](X).sum()).backward()
        scaler.step(state["optimizer"])
        scaler.update()
    tsckpt.save(path, scaler)
    assert tsckpt.load(path, into=torch.amp.GradScaler("cpu")).state_dict() == scaler.state_dict()


def test_memory_is_reused_and_new_state_is_laid_out_like_its_parameter(path):
    def new():
        model = nn.Conv2d(4, 3, 2).to(memory_format=torch.channels_last)
        return {"model": model, "optimizer": optim.Adam(model.parameters())}

    def addresses():
        weight = state["model"].weight
        return weight.data_ptr(), state["optimizer"].state[weight]["exp_avg"].data_ptr()

    (saved := new())["model"](torch.ones(1, 4, 3, 3)).sum().backward()
    saved["optimizer"].step()
    tsckpt.save(path, saved)
    weight = (state := tsckpt.load(path, into=new()))["model"].weight
    assert state["optimizer"].state[weight]["exp_avg"].stride() == weight.stride()
    before = addresses()
    tsckpt.load(path, into=state)
    assert addresses() == before


def compiled(model):
    return torch.compile(model, backend="eager")


def partly_compiled(model):
    model[0] = compiled(model[0])
    return nn.DataParallel(compiled(model))


def recomputed(model):
    model[0] = checkpoint_wrapper(compiled(model[0]))
    return model


@pytest.mark.parametrize("wrap", [compiled, partly_compiled, recomputed])
def test_wrappers_leave_no_trace_in_the_names(path, wrap):
    model = new_model()
    expected = copy.deepcopy(model.state_dict())
    tsckpt.save(path, {"model": (wrapped := wrap(model))})
    assert_equal(tsckpt.torch.load(path)["model"], expected)
    tsckpt.save(f"{path}-raw", {"model": wrapped.state_dict()})
    for saved in path, f"{path}-raw":
        other = tsckpt.load(saved, into={"model": wrap(new_model())})["model"]
        assert_equal(other.state_dict(), wrapped.state_dict())


@pytest.mark.parametrize("wrap", [lambda model: model, partly_compiled])
def test_a_module_is_told_the_version_that_saved_it(path, wrap):
    def new(version):
        model = new_model()
        model[0]._version = version
        model[0].register_load_state_dict_pre_hook(lambda *call: told.append(call[3]["version"]))
        return model

    told = []
    tsckpt.save(path, wrap(new(7)))
    tsckpt.load(path, into=wrap(new(8)))
    new(8).load_state_dict(tsckpt.torch.load(path))
    assert told == [7, 7]


def test_an_optimizers_state_keeps_its_dtypes(path):
    def new():
        return optim.SGD([nn.Parameter(torch.ones(2, dtype=torch.bfloat16))])

    saved = new()
    slots = {"count": torch.tensor(1001), "scale": torch.tensor(1.001)}
    saved.state[saved.param_groups[0]["params"][0]] = slots
    tsckpt.save(path, saved)
    assert_equal(list(tsckpt.load(path, into=new()).state.values()), [slots])


def test_extra_state_and_lazy_parameters(path):
    class Counting(nn.Sequential):
        seen = None

        def get_extra_state(self):
            return self.seen

        def set_extra_state(self, state):
            self.seen = state

    (saved := Counting(nn.LazyLinear(2)))(X).sum().backward()
    saved.seen = {"rows": [6], "last": X}
    (optimizer := optim.Adam(saved.parameters())).step()
    tsckpt.save(path, {"model": saved, "optimizer": optimizer})
    tsckpt.load(
        path,
        into={
            "model": (fresh := Counting(nn.LazyLinear(2))),
            "optimizer": optim.Adam(fresh.parameters()),
        },
    )
    assert_equal(fresh.state_dict(), saved.state_dict())


@pytest.mark.parametrize("ending", [".safetensors", ".npz"])
def test_a_module_takes_a_file_of_bare_weights(path, ending):
    tsckpt.save(path + ending, (model := new_model()).state_dict())
    assert_equal(tsckpt.load(path + ending, into=new_model()).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("options", "causes"),
    [
        ({"model": new_model(5)}, ["'model/0.weight': it is stored as float32 (3, 4)", "more"]),
        ({"model": new_model().double()}, ["into has float64"]),
        (
            {"model": new_model()[:2]},
            ["'model/2.bias': it is left over", "saved one has 'model/2.weight'"],
        ),
        ({"model": new_model().append(nn.Linear(1, 1))}, ["no tensor 'model/3.weight'"]),
        ({"optimizer": optim.SGD}, ["another kind of optimizer than SGD"]),
        ({"schedule": lambda o: schedules.StepLR(o, 1)}, ["another kind of scheduler"]),
    ],
)
def test_a_mismatch_changes_nothing(path, options, causes):
    train(saved := new_state(), 1)
    tsckpt.save(path, saved)
    before = train(state := new_state(**options), 0)
    with pytest.raises(errors.CheckpointError) as caught:
        tsckpt.load(path, into=state)
    assert [cause for cause in causes if cause not in str(caught.value)] == []
    assert_equal(train(state, 0), before)


class Subclass(optim.AdamW):
    def state_dict(self):
        return super().state_dict()


class Wrapper:
    def __init__(self, parameters):
        self.inner = optim.AdamW(parameters)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


@pytest.mark.parametrize("kind", [optim.AdamW, Subclass, Wrapper])
def test_a_fresh_optimizers_parameters_say_what_its_state_must_be(path, kind):
    train(saved := new_state(), 1)
    tsckpt.save(path, saved | {"other": {"state": 1}})
    fitting = tsckpt.load(path, into={"optimizer": kind(new_model().parameters())})["optimizer"]
    assert_equal(fitting.state_dict(), saved["optimizer"].state_dict())
    optimizer = kind(new_model(5).parameters())
    with pytest.raises(errors.InvalidArgumentError, match=r"0/exp_avg'.*parameter has .*\(5, 4\)"):
        tsckpt.load(path, into={"optimizer": optimizer})
    with pytest.raises(errors.InvalidArgumentError, match=r"'other': .* no optimizer's state"):
        tsckpt.load(path, into={"other": saved["optimizer"]})


def test_a_fallback_to_a_step_with_no_moments_leaves_none(tmp_path):
    manager, saved = tsckpt.CheckpointManager(tmp_path), new_state()
    manager.save(0, saved)
    expected = train(saved, 0)
    train(saved, 1)
    manager.save(1, saved)
    flip_byte(tsckpt.open(tmp_path).files[1], 0)
    train(state := new_state(), 2)
    with pytest.warns(RuntimeWarning, match="step 1 is not intact"):
        manager.restore(into=state)
    assert_equal(train(state, 0), expected)


def test_a_cast_does_not_round_the_settings(path):
    tsckpt.save(path, new_state())
    assert tsckpt.tools.convert(path, f"{path}2", cast="bfloat16").notes == []
    assert tsckpt.tools.diff(path, f"{path}2", include="optimizer/*").same


def test_outside_a_job_the_group_is_one_process(path):
    tsckpt.save(path, new_model(), group=(group := tsckpt.torch.group()))
    assert (group.rank, group.size, len(tsckpt.open(path).files)) == (0, 1, 2)
