import jax.numpy as jnp
import pytest
import torch

from tsckpt import CheckpointManager, errors


@pytest.mark.filterwarnings("error")
def test_a_loss_with_its_graph_is_a_metric(tmp_path):
    loss = torch.full((2,), 0.25, requires_grad=True).sum()
    metrics = {"loss": loss, "half": loss.bfloat16(), "jax": jnp.asarray(2, "bfloat16")}
    torch.set_warn_always(True)  # or PyTorch warns only once in a process
    try:
        (manager := CheckpointManager(tmp_path)).save(1, {}, metrics=metrics)
    finally:
        torch.set_warn_always(False)
    assert manager.metrics(1) == {"loss": 0.5, "half": 0.5, "jax": 2}


def test_a_loss_that_is_not_reduced_is_refused(tmp_path):
    with pytest.raises(errors.InvalidArgumentError, match="the metric 'loss'"):
        CheckpointManager(tmp_path).save(1, {}, metrics={"loss": torch.ones(2)})
