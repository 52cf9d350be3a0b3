"""The optimizers of pipeline stages, with threads for ranks."""

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import tsckpt
from tests.frameworks.support import Trainer, assert_equal
from tests.states import on_all, on_ranks
from tsckpt import CheckpointManager, errors

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def new_stage(layers, rate=0.1, scheduled=True):
    """Weights and biases are in separate groups."""
    model = nn.ModuleDict({f"layer{n}": nn.Linear(3, 3) for n in layers})
    weights, biases = (
        [getattr(one, kind) for one in model.values()] for kind in ("weight", "bias")
    )
    optimizer = torch.optim.Adam([{"params": weights}, {"params": biases, "lr": 2 * rate}], rate)
    state = {"model": model, "optimizer": optimizer}
    return state | (
        {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)} if scheduled else {}
    )


def trained(state):
    for parameter in state["model"].parameters():
        parameter.grad = torch.rand_like(parameter)
    state["optimizer"].step()
    if "scheduler" in state:
        state["scheduler"].step()
    return state


def by_name(*states):
    """Each parameter's values, moments and learning rate."""
    found = {}
    for state in states:
        optimizer = state["optimizer"]
        rates = {one: group["lr"] for group in optimizer.param_groups for one in group["params"]}
        for name, one in state["model"].named_parameters():
            found[name] = one.detach(), dict(optimizer.state[one]), rates[one]
    return dict(sorted(found.items()))


def saved(path, stages, **options):
    on_all(len(stages), lambda g: tsckpt.save(path, trained(stages[g.rank]), group=g, **options))
    return stages


def restored(path, stages, run=on_all):
    return run(len(stages), lambda group: tsckpt.load(path, into=stages[group.rank], group=group))


@pytest.mark.parametrize("object_graph", [False, True])
@pytest.mark.parametrize(
    "split",
    [[[0, 1], [2, 3]], [[3], [1, 0, 2]], [[0], [1, 2], [3]], [[0, 1, 2, 3]], [range(4)] * 2],
)
def test_the_layers_may_be_split_in_any_other_way(path, split, object_graph):
    old = saved(path, [new_stage([0, 1]), new_stage([2, 3])], object_graph=object_graph)
    new = restored(path, list(map(new_stage, split)))
    assert_equal(by_name(*new), by_name(*old))
    for state in new:
        assert state["scheduler"].state_dict() == old[0]["scheduler"].state_dict()


def test_one_models_optimizer_may_be_split_into_stages(path):
    tsckpt.save(path, whole := trained(new_stage(range(3))))
    assert_equal(by_name(*restored(path, [new_stage([2]), new_stage([0, 1])])), by_name(whole))


def test_a_lone_reader_finds_rank_0s_under_their_own_names(path):
    first, second = saved(path, [new_stage([0]), new_stage([1])])
    whole = tsckpt.torch.load(path)["optimizer"]
    assert [group["params"] for group in whole["param_groups"]] == [[0], [1], [2], [3]]
    for number, state in enumerate([first, second]):
        assert_equal(whole["state"][2 * number], state["optimizer"].state_dict()["state"][0])


def test_a_reused_plan_keeps_the_numbers(tmp_path):
    def work(group):
        state = new_stage([group.rank])
        with CheckpointManager(tmp_path, group=group) as manager:
            for step in range(3):
                manager.save(step, trained(state), background=True)
            assert_equal(by_name(manager.restore(into=new_stage([group.rank]))), by_name(state))

    on_all(3, work)


def test_each_parameter_keeps_its_stages_settings(path):
    def stages(split, rates):
        return [new_stage(*pair, scheduled=False) for pair in zip(split, rates, strict=True)]

    old = saved(path, stages([[0, 1], [2]], [0.1, 0.3]))
    assert_equal(by_name(*restored(path, stages([[2], [1], [0]], [1] * 3))), by_name(*old))
    for error in restored(path, stages([[0], [1, 2]], [1] * 2), on_ranks):
        assert "differ in 'lr'" in str(error)


def test_stages_whose_layers_have_the_same_names_each_get_their_own(path):
    old = saved(path, [new_stage([0], 0.1), new_stage([0, 1], 0.3), new_stage([0], 0.5)])
    new = restored(path, [new_stage([0]), new_stage([0, 1]), new_stage([0])])
    for pair in zip(new, old, strict=True):
        assert_equal(*map(by_name, pair))
        assert pair[0]["scheduler"].state_dict() == pair[1]["scheduler"].state_dict()


def test_replicas_of_stages_are_written_once(path):
    def stage(rank):
        torch.manual_seed(rank % 2)
        return trained(new_stage([rank % 2]))

    old = [stage(rank) for rank in range(4)]
    on_all(4, lambda group: tsckpt.save(path, old[group.rank], group=group))
    assert tsckpt.tools.ls(path).notes == []
    assert_equal(by_name(*restored(path, [new_stage([1]), new_stage([0])])), by_name(*old))


def test_moments_that_no_rank_takes_are_refused(path):
    saved(path, [new_stage([0], scheduled=False), new_stage([1, 2], scheduled=False)])
    new = [new_stage([0], scheduled=False), new_stage([1], scheduled=False)]
    new[1]["model"]["layer2"] = nn.Linear(3, 3)
    for error in restored(path, new, on_ranks):
        assert "'optimizer/state/3/step': it is left over" in str(error)


def test_an_optimizer_without_names_resumes_only_on_as_many_ranks(path):
    def new_state():
        return {"optimizer": torch.optim.Adam([nn.Parameter(torch.ones(2))])}

    old = [new_state(), new_state()]
    for state in old:
        state["optimizer"].param_groups[0]["params"][0].grad = torch.rand(2)
        state["optimizer"].step()
    on_all(2, lambda group: tsckpt.save(path, old[group.rank], group=group))
    for pair in zip(restored(path, [new_state(), new_state()]), old, strict=True):
        assert_equal(*(state["optimizer"].state_dict() for state in pair))
    with pytest.raises(errors.InvalidArgumentError, match=r"have no names; resume on as many"):
        tsckpt.load(path, into=new_state())


def test_replicas_that_were_trained_apart_resume_as_rank_0_with_a_warning(path):
    old = saved(path, [new_stage([0]), new_stage([0])])
    with pytest.warns(RuntimeWarning, match="'model/layer0.weight', 'optimizer/state/0/exp_avg'"):
        assert_equal(by_name(tsckpt.load(path, into=new_stage([0]))), by_name(old[0]))


def test_layers_that_each_stage_counts_from_0_cannot_be_split_otherwise(path):
    saved(path, [new_stage([0, 1, 2]), new_stage([0])])
    for error in restored(path, [new_stage([0]), new_stage([0, 1, 2])], on_ranks):
        assert "'model/layer0.weight': the ranks saved different layers" in str(error)


def test_a_scheduler_is_not_left_behind_by_its_stage(path):
    saved(path, [new_stage([0], 0.1), new_stage([1], 0.001)])
    assert restored(path, [new_stage([0]), new_stage([1])])[1]["scheduler"].base_lrs[0] == 0.001
    for split in [[1], [0]], [[0], [1], [1]]:
        for error in restored(path, list(map(new_stage, split)), on_ranks):
            assert "stages had different schedulers" in str(error)


def test_moments_without_names_are_not_left_behind_by_their_layers(path):
    def save(group):
        state = trained(new_stage([2 * group.rank, 2 * group.rank + 1], scheduled=False))
        tsckpt.save(path, state | {"optimizer": state["optimizer"].state_dict()}, group=group)

    on_all(2, save)
    new = [new_stage(layers, scheduled=False) for layers in ([0, 2], [1, 3])]
    assert all("have no names" in str(error) for error in restored(path, new, on_ranks))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_stage_with_a_parameter_outside_the_state_resumes_as_it_was(path, rank):
    def new_stages():
        stages = [new_stage([n], scheduled=False) for n in range(3)]
        stages[rank]["optimizer"].param_groups[0]["params"].append(nn.Parameter(torch.ones(1)))
        return stages

    old = saved(path, new_stages())
    assert_equal(by_name(*restored(path, new_stages())), by_name(*old))


class DcpTrainer(Trainer):
    def state_dict(self):
        return dict(zip(self.parts, get_state_dict(*self.parts.values()), strict=True))

    def load_state_dict(self, state):
        dicts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(*self.parts.values(), **dicts)


@pytest.mark.parametrize("kind", [Trainer, DcpTrainer])
@pytest.mark.parametrize("split", [[[0, 1], [2]], [[0], [1, 2]], [[0], [1], [2]], [[0, 1, 2]]])
def test_stages_within_an_object_may_be_split_in_another_way(path, kind, split):
    old = [trained(new_stage(layers, scheduled=False)) for layers in ([0, 1], [2])]
    on_all(2, lambda group: tsckpt.save(path, {"app": kind(**old[group.rank])}, group=group))
    new = [new_stage(layers, scheduled=False) for layers in split]
    restored(path, [{"app": kind(**state)} for state in new])
    assert_equal(by_name(*new), by_name(*old))


@pytest.mark.parametrize("are_equal", [True, False])
def test_weights_tied_across_stages_are_one_in_the_whole_model(path, are_equal):
    def stage(layer):
        torch.manual_seed(0)
        return trained(new_stage([layer], scheduled=False))

    old, model = [stage(0), stage(1)], new_stage([0, 1])["model"]
    old[1]["optimizer"].state[old[1]["model"]["layer1"].weight]["exp_avg"] += not are_equal
    on_all(2, lambda group: tsckpt.save(path, old[group.rank], group=group))
    first, last = model.values()
    last.weight = first.weight
    groups = [{"params": [first.weight]}, {"params": [first.bias, last.bias]}]
    whole = {"model": model, "optimizer": torch.optim.Adam(groups)}
    if are_equal:
        restored = by_name(tsckpt.load(path, into=whole))
        assert_equal(restored, {name: by_name(*old)[name] for name in restored})
    else:
        with pytest.raises(errors.InvalidArgumentError, match="saved as separate parameters"):
            tsckpt.load(path, into=whole)
