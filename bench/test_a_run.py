"""A model and its AdamW optimizer, as objects, through the manager."""

import itertools
import os
import shutil

import orbax.checkpoint as ocp
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import tsckpt
from bench.inputs import gpt2_shapes
from bench.peers import synced
from bench.race import Peer, race, warm

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
SHAPES = gpt2_shapes(width=512)
OPTIONS = {"touched": 1 << 30}


def new_state():
    model = torch.nn.ParameterDict({name: torch.zeros(shape) for name, shape in SHAPES.items()})
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


@pytest.fixture(scope="module")
def state():
    state = new_state()
    for parameter in state["model"].parameters():
        parameter.grad = torch.rand_like(parameter)
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return state


def tensors_of(state):
    parameters, slots = list(state["model"].parameters()), state["optimizer"].state
    names = "step", "exp_avg", "exp_avg_sq"
    return [tensor.detach() for p in parameters for tensor in (p, *map(slots[p].get, names))]


def for_torch(state):
    return {name: stateful.state_dict() for name, stateful in state.items()}


def for_dcp(state):
    return dict(zip(state, get_state_dict(*state.values()), strict=True))


def for_orbax(state):
    return [tensor.numpy() for tensor in tensors_of(state)]


def from_torch(path, state):
    for name, saved in torch.load(path).items():
        state[name].load_state_dict(saved)
    return state


def from_dcp(path, state):
    dcp.load(saved := for_dcp(state), checkpoint_id=path, no_dist=True)
    set_state_dict(
        *state.values(), model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )
    return state


def from_orbax(path, state):
    """It knows no PyTorch object, so it is spared putting the arrays into them."""
    return list(map(torch.as_tensor, ocp.StandardCheckpointer().restore(path)))


def from_tsckpt(path, state):
    return tsckpt.CheckpointManager(path).restore(into=state)


READERS = {"pt": from_torch, "dcp": from_dcp, "orbax": from_orbax, "run": from_tsckpt}


def savers(folder, state):
    """Each is durable, and gives its path."""
    checkpointer = ocp.StandardCheckpointer()

    def with_tsckpt(path=f"{folder}/a.run"):
        tsckpt.CheckpointManager(path, 1).save(1, state)
        return path

    def with_torch(path=f"{folder}/a.pt"):
        torch.save(for_torch(state), path)
        return path

    def with_dcp(path=f"{folder}/a.dcp"):
        dcp.save(for_dcp(state), checkpoint_id=path, no_dist=True)
        return path

    def with_orbax(path=f"{folder}/a.orbax"):
        checkpointer.save(path, for_orbax(state))
        checkpointer.wait_until_finished()
        return path

    return with_tsckpt, synced(with_torch), with_dcp, with_orbax


def equals(state):
    def check(other):
        if isinstance(other, str):
            other = READERS[other.rpartition(".")[2]](other, new_state())
        tensors = other if isinstance(other, list) else tensors_of(other)
        assert all(itertools.starmap(torch.equal, zip(tensors, tensors_of(state), strict=True)))

    return check


def test_durable_save(folder, empty_folder, state):
    ours, with_torch, with_dcp, with_orbax = savers(folder, state)
    peers = [
        Peer("torch.save", with_torch),
        Peer("DCP", with_dcp),
        Peer("Orbax", with_orbax),
    ]
    race(
        "Model and AdamW, durable save",
        ours,
        peers,
        equals(state),
        empty_folder,
        9,
        memory=True,
        **OPTIONS,
    )


@pytest.mark.parametrize("target", ["fresh", "used"])
def test_restore(folder, state, target):
    """A mapped `torch.load` is no peer here, as it leaves the optimizer's state unread."""
    run, pt, for_dcp, orbax = (save() for save in savers(folder, state))
    live = from_torch(pt, new_state())

    def prepare():
        warm(*(path for path in folder.rglob("*") if path.is_file()))
        if target == "fresh":
            live["optimizer"].state.clear()
        slots = (slot.values() for slot in live["optimizer"].state.values())
        for tensor in itertools.chain(live["model"].parameters(), *slots):
            tensor.detach().zero_()

    peers = [
        Peer("torch.load", lambda: from_torch(pt, live)),
        Peer("DCP", lambda: from_dcp(for_dcp, live)),
        Peer("Orbax", lambda: from_orbax(orbax, live)),
    ]
    race(
        f"Model and AdamW, restore into a {target} optimizer",
        lambda: from_tsckpt(run, live),
        peers,
        equals(state),
        prepare,
        **OPTIONS,
    )


def test_background_save(folder, state):
    manager, steps, futures = tsckpt.CheckpointManager(folder / "a.run", 1), itertools.count(), []
    tensors = tensors_of(state)
    warm_memory = list(map(torch.zeros_like, tensors))

    def ours():
        manager.save(next(steps), state, background=True)
        return f"{folder}/a.run"

    def copy():
        return list(map(torch.Tensor.copy_, warm_memory, tensors))

    def with_dcp():
        futures.append(dcp.async_save(for_dcp(state), checkpoint_id=folder / "a.dcp", no_dist=True))
        return f"{folder}/a.dcp"

    def finish():
        manager.wait()
        while futures:
            futures.pop().result()

    def prepare():
        finish()
        shutil.rmtree(folder / "a.dcp", ignore_errors=True)
        os.sync()

    with manager:
        race(
            "Model and AdamW, blocked by a background save",
            ours,
            [Peer("a copy", copy), Peer("DCP", with_dcp)],
            lambda result: finish() or equals(state)(result),
            prepare,
            memory=True,
            **OPTIONS,
        )
