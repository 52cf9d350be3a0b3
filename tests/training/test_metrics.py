"""A step's metrics, and the best step by them."""

import numpy as np
import pytest

from tests.support import save_steps
from tsckpt import CheckpointManager, errors


def save_with(folder, metrics_of_steps, **options):
    manager = CheckpointManager(folder, durable=False, **options)
    for step, metrics in enumerate(metrics_of_steps, 1):
        manager.save(step, {"step": step}, metrics=metrics)
    return manager


def test_a_run_with_no_step_has_no_best(tmp_path):
    assert CheckpointManager(tmp_path, keep_best="loss").best_step() is None


@pytest.mark.parametrize("metrics", [[], [{"loss": 1}, {"loss": 2}]])
def test_best_step_needs_keep_best(tmp_path, metrics):
    with pytest.raises(errors.InvalidArgumentError, match="with keep_best=") as raised:
        save_with(tmp_path, metrics).best_step()
    assert raised.value.path == str(tmp_path)


@pytest.mark.parametrize("metrics", [{}, {"val_loss": 1.0}, {"loss": np.nan}])
def test_best_step_needs_a_step_with_a_number_for_the_metric(tmp_path, metrics):
    save_with(tmp_path, [None, metrics])
    with pytest.raises(errors.NotFoundError, match=f"metric 'loss'; step 2 has {metrics}"):
        CheckpointManager(tmp_path, keep_best="loss").best_step()


def test_a_misspelt_keep_best_loses_no_step_that_could_be_the_best(tmp_path):
    metrics = [{"val_loss": 2}, {"val_loss": 1}, None, {"val_loss": 3}, None]
    with pytest.warns(RuntimeWarning, match="keep_best is 'loss'"):
        assert save_with(tmp_path, metrics, max_to_keep=1, keep_best="loss").steps() == [1, 2, 4, 5]
    assert save_steps(tmp_path, [6], max_to_keep=1, keep_best="val_loss").steps() == [2, 6]


@pytest.mark.filterwarnings("ignore:keep_best is")
@pytest.mark.parametrize(
    ("metrics", "kept"),
    [
        ([None, {}, None], [3]),
        ([{"lr": 1, "loss": np.nan}] * 3, [3]),
        ([{"lr": 1}, {"lr": 1}, {"loss": 1}, {"lr": 1}, {"lr": 1}], [3, 5]),
    ],
)
def test_steps_that_were_not_evaluated_are_pruned(tmp_path, metrics, kept):
    assert save_with(tmp_path, metrics, max_to_keep=1, keep_best="loss").steps() == kept


@pytest.mark.parametrize("layout", [{}, {"format": "v1"}, {"max_shard_bytes": 8}])
@pytest.mark.parametrize("is_local", [True, False])
def test_the_best_step_stays_the_best_if_it_is_saved_again_without_metrics(
    request, tmp_path, layout, is_local
):
    """As a handler of SIGTERM does, or a last save after the loop."""
    folder = tmp_path if is_local else request.getfixturevalue("mock_store") and "mock://b/run"
    options = {"max_to_keep": 1, "keep_best": "loss", **layout}
    manager = save_with(folder, [{"loss": 2}, {"loss": 1}], **options)
    manager.save(2, {"step": 2})
    manager.save(3, {"step": 3}, metrics={"loss": 3})
    assert (manager.best_step(), manager.metrics(2)) == (2, {"loss": 1})


@pytest.mark.parametrize(("state", "metrics"), [({"step": 7}, None), ({"step": 1}, {})])
def test_another_state_or_empty_metrics_drop_the_old_ones(tmp_path, state, metrics):
    (manager := save_with(tmp_path, [{"loss": 1}])).save(1, state, metrics=metrics)
    assert manager.metrics(1) == {}


def test_a_metric_may_be_any_array_of_one_element(tmp_path):
    manager = save_with(tmp_path, [{"a": np.full((1, 1), 0.5), "b": np.int8(2), "c": True}])
    assert manager.metrics(1) == {"a": 0.5, "b": 2, "c": 1}


@pytest.mark.parametrize("value", [np.ones(2), np.complex64(1j), None, "low", 10**400])
def test_a_metric_that_is_no_real_number_is_refused_by_name(tmp_path, value):
    with pytest.raises(errors.InvalidArgumentError, match="the metric 'loss' is not one real"):
        save_with(tmp_path, [{"lr": 1, "loss": value}])
