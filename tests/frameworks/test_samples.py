"""The stored sample of the frameworks' values. Running this module wrote it; never rewrite it."""

import jax
import torch

import tsckpt
from tests.frameworks.support import assert_equal, assert_tensorflow_reads, since
from tests.support import FIXTURES

STATES = FIXTURES / "states"


def new_state(is_trained):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(2)))
    model[1].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    if is_trained:
        model[0].weight.data = torch.tensor([[0.0, 1], [6, 7]])
        model[0].weight.grad = torch.zeros(2, 2)
        optimizer.step()
    values = {"key": jax.random.key(7), "step": jax.numpy.asarray(3), "w": jax.numpy.ones(2)}
    return {"model": model, "optimizer": optimizer, "jax": values if is_trained else None}


@since(torch, "2.13")  # the sample has its settings for AdamW
def test_it_is_restored_and_tensorflow_reads_it(tf):
    state, expected = tsckpt.load(STATES / "frameworks", into=new_state(False)), new_state(True)
    for name in "model", "optimizer":
        assert_equal(state[name].state_dict(), expected[name].state_dict())
    assert tsckpt.torch.load(STATES / "frameworks")["model"]._metadata["0"] == {"version": 1}
    assert repr(state["jax"]) == repr(expected["jax"])
    for name in "frameworks", "python":
        assert_tensorflow_reads(tf, STATES / name)


if __name__ == "__main__":
    tsckpt.save(STATES / "frameworks", new_state(True))
