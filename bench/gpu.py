"""Races `torch.save` and DCP with a model on an accelerator: [DEVICE], by default "cuda".

These races have no floors, and so only print their table.
"""

import itertools
import os
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import tsckpt
from bench.inputs import GPT2
from bench.peers import synced
from bench.race import Peer, measure, warm
from bench.report import print_table


def races(folder, device):
    state = {name: torch.rand(shape, device=device) for name, shape in GPT2.items()}
    target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    manager, steps, futures = tsckpt.CheckpointManager(folder / "run"), itertools.count(), []
    pt, for_dcp = folder / "model.pt", {"checkpoint_id": folder / "dcp"}
    synchronize = torch.get_device_module(device).synchronize

    def from_tsckpt():
        manager.restore(into=target)
        synchronize()

    def from_torch():
        for name, tensor in torch.load(pt, map_location="cpu", mmap=True).items():
            target[name].copy_(tensor)
        synchronize()

    def from_dcp():
        dcp.load(target, **for_dcp)
        synchronize()

    # Each saver gives its loader.
    def with_tsckpt(background=False):
        manager.save(next(steps), state, background=background)
        return from_tsckpt

    def with_torch():
        synced(lambda: torch.save(state, pt) or pt)()
        return from_torch

    def with_dcp():
        dcp.save(state, **for_dcp)
        return from_dcp

    def start_dcp():
        futures.append(dcp.async_save(state, **for_dcp))
        return from_dcp

    def finish():
        manager.wait()
        while futures:
            futures.pop().result()
        for tensor in target.values():
            tensor.zero_()
        synchronize()

    def empty():
        finish()
        shutil.rmtree(folder)
        folder.mkdir()
        os.sync()

    def fill_cache():
        finish()
        warm(*(path for path in folder.rglob("*") if path.is_file()))

    def check_loaded(_):
        assert all(torch.equal(target[name], tensor) for name, tensor in state.items())

    def check_saved(load):
        finish()
        check_loaded(load())

    peers = [Peer("torch.save", with_torch), Peer("DCP", with_dcp)]
    yield measure("Durable save", with_tsckpt, peers, check_saved, empty)
    ours, peers = lambda: with_tsckpt(background=True), [peers[0], Peer("DCP", start_dcp)]
    yield measure("Blocked by a background save", ours, peers, check_saved, empty)
    empty(), with_tsckpt(), with_torch(), with_dcp()
    peers = [Peer("torch.load, mapped", from_torch), Peer("DCP", from_dcp)]
    yield measure("Restore from the cache", from_tsckpt, peers, check_loaded, fill_cache)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "torch.distributed is")
    with tempfile.TemporaryDirectory() as temporary:
        print_table(list(races(Path(temporary), next(iter(sys.argv[1:]), "cuda"))), print)
