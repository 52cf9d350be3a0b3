"""A container of 100,000 plain values, of which each is stored as a tensor of its own."""

import collections

import pytest
import torch

import tsckpt
from bench.race import Peer, race

COUNT = 100_000
CONTAINERS = {
    "deque of floats": lambda: collections.deque((n / 2 for n in range(COUNT)), COUNT),
    "dict of floats": lambda: {f"sample {n}": n / 2 for n in range(COUNT)},
    "dict of strings": lambda: {f"sample {n}": f"label {n}" for n in range(COUNT)},
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_save_and_restore(path, empty_folder, kind):
    def ours():
        tsckpt.save(path, {"values": values}, durable=False)
        return tsckpt.load(path, into={"values": type(values)()})

    def with_torch():
        torch.save({"values": values}, f"{path}.pt")
        return torch.load(f"{path}.pt", weights_only=False)

    def check(state):
        assert state == {"values": values}

    values, peers = CONTAINERS[kind](), [Peer("PyTorch", with_torch)]
    race(f"100,000 in a {kind}, save and restore", ours, peers, check, empty_folder, 9, 256 << 20)
