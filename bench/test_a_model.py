"""A PyTorch model that is shaped like GPT-2."""

import functools
import itertools
import os
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import tsckpt
from bench.inputs import GPT2, random_arrays
from bench.limit import aligned_empty
from bench.peers import data_file, holds, synced, tensorflow_loader, tensorflow_saver, tsckpt_saver
from bench.race import Peer, bytes_from_disk, evict, race, warm

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def new_model():
    parameters = {name: torch.nn.Parameter(torch.zeros(shape)) for name, shape in GPT2.items()}
    return torch.nn.ParameterDict(parameters)


@pytest.fixture(scope="module")
def state():
    model = new_model()
    model.load_state_dict({k: torch.from_numpy(v) for k, v in random_arrays(GPT2).items()})
    return model.state_dict()


@pytest.fixture
def arrays(state):
    return {name: tensor.numpy() for name, tensor in state.items()}


def torch_saver(path, state):
    return lambda: torch.save(state, f"{path}.pt") or f"{path}.pt"


def safetensors_saver(path, state):
    path = f"{path}.safetensors"
    return lambda: safetensors.torch.save_file(state, path) or path


def dcp_saver(path, state, durable=False):
    def save():
        writer = dcp.FileSystemWriter(f"{path}.dcp", sync_files=durable)
        dcp.save(state, storage_writer=writer, no_dist=True)
        return f"{path}.dcp"

    return save


def read_back(path):
    if path.endswith(".pt"):
        return torch.load(path, mmap=True)
    if path.endswith(".dcp"):
        dcp.load(state := new_model().state_dict(), checkpoint_id=path, no_dist=True)
        return state
    return ocp.StandardCheckpointer().restore(path) if path.endswith(".orbax") else path


def saved(arrays):
    return lambda path: holds(arrays)(read_back(path))


def test_durable_save(path, empty_folder, state, arrays):
    checkpointer = ocp.StandardCheckpointer()

    def with_orbax():
        checkpointer.save(f"{path}.orbax", arrays)
        checkpointer.wait_until_finished()
        return f"{path}.orbax"

    peers = [
        Peer("safetensors", synced(safetensors_saver(path, state))),
        Peer("torch.save", synced(torch_saver(path, state))),
        Peer("DCP", dcp_saver(path, state, durable=True)),
        Peer("Orbax", with_orbax),  # which syncs by itself
    ]
    ours = tsckpt_saver(path, state, durable=True)
    rounds = 9  # since a disk stalls now and then
    race("GPT-2, durable save", ours, peers, saved(arrays), empty_folder, rounds, memory=True)


def test_durable_save_against_c(limit, path, empty_folder, state, arrays):
    flat = aligned_empty((476 << 18,), np.float32)  # the model, rounded up to the loop's segments
    flat[:] = np.resize(arrays["wte"], flat.shape)

    def check(result):
        holds({"flat": flat} if isinstance(result, np.memmap) else arrays)(result)

    peers = [Peer("the C loop", save) for save in limit.savers(path, flat, durable=True)]
    ours, rounds = tsckpt_saver(path, state, durable=True), 25  # the disk's speed varies by half
    race("GPT-2, durable save against C", ours, peers, check, empty_folder, rounds)


def test_unsynced_save(tf, path, empty_folder, state, arrays):
    peers = [
        Peer("safetensors", safetensors_saver(path, state)),
        Peer("torch.save", torch_saver(path, state)),
        Peer("DCP", dcp_saver(path, state)),
        Peer("TensorFlow", tensorflow_saver(tf, path, arrays)),
    ]
    ours = tsckpt_saver(path, state)
    race("GPT-2, unsynced save", ours, peers, saved(arrays), empty_folder, memory=True)


def test_restore(path, state, arrays):
    model = new_model()
    savers = tsckpt_saver, torch_saver, safetensors_saver, dcp_saver
    _, for_torch, for_safetensors, for_dcp = (saver(path, state)() for saver in savers)

    def prepare():
        warm(data_file(path))
        for tensor in model.state_dict().values():
            tensor.zero_()

    def ours():
        tsckpt.load(path, into=model.state_dict())

    def taking(load):
        return lambda: model.load_state_dict(load())

    peers = [
        Peer("torch.load", taking(lambda: torch.load(for_torch))),
        Peer("torch.load, mapped", taking(lambda: torch.load(for_torch, mmap=True))),
        Peer("safetensors", taking(lambda: safetensors.torch.load_file(for_safetensors))),
        Peer("DCP", lambda: dcp.load(model.state_dict(), checkpoint_id=for_dcp, no_dist=True)),
        Peer("a copy", taking(lambda: state)),
    ]
    race(
        "GPT-2, restore from the cache",
        ours,
        peers,
        lambda _: holds(arrays)(model.state_dict()),
        prepare,
        rounds=9,
        memory=True,
    )


@pytest.mark.parametrize("kind", ["cold", "third and later"])
def test_restore_from_the_disk(path, state, arrays, kind):
    """Nothing but the restores themselves brings the files into the cache."""
    model, read = new_model(), []
    tsckpt.save(path, state)
    files = data_file(path), synced(safetensors_saver(path, state))()

    def ours():
        before = bytes_from_disk()
        tsckpt.load(path, into=model.state_dict())
        read.append(bytes_from_disk() - before)

    def theirs():
        model.load_state_dict(safetensors.torch.load_file(files[1]))

    def prepare():
        evict(*files if kind == "cold" else ())
        for tensor in model.state_dict().values():
            tensor.zero_()

    evict(*files)
    ours(), theirs()  # and the run that is checked is the second
    work, peers = f"GPT-2, {kind} restore", [Peer("safetensors", theirs)]
    race(work, ours, peers, lambda _: holds(arrays)(model.state_dict()), prepare, rounds=9)
    assert kind == "cold" or sum(read) < 2.02 * os.path.getsize(files[0])


def test_background_save(folder, state, arrays):
    manager, warm_memory = tsckpt.CheckpointManager(folder / "run", 1), new_model().state_dict()
    steps, futures = itertools.count(), []

    def ours():
        manager.save(next(steps), state, background=True)
        return manager.restore

    def copy():
        for name, tensor in state.items():
            warm_memory[name].copy_(tensor)
        return lambda: warm_memory

    def with_dcp():
        futures.append(dcp.async_save(state, checkpoint_id=folder / "a.dcp", no_dist=True))
        return lambda: futures[-1].result() and read_back(f"{folder}/a.dcp")

    def prepare():
        manager.wait()
        while futures:
            futures.pop().result()
        shutil.rmtree(folder / "a.dcp", ignore_errors=True)
        os.sync()

    with manager:
        race(
            "GPT-2, blocked by a background save",
            ours,
            [Peer("a copy", copy), Peer("DCP", with_dcp)],
            lambda read: holds(arrays)(read()),
            prepare,
            memory=True,
        )


def test_load(tf, path, state, arrays):
    tsckpt_saver(path, state)()
    other = safetensors_saver(path, state)()
    peers = [
        Peer("TensorFlow", tensorflow_loader(tf, path, arrays)),
        Peer("safetensors", lambda: safetensors.numpy.load_file(other)),
    ]
    prepare = functools.partial(warm, data_file(path))
    race(
        "GPT-2, load new arrays",
        lambda: tsckpt.load(path),
        peers,
        holds(arrays),
        prepare,
        memory=True,
    )
