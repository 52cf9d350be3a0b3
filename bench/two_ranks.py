"""One of two ranks that race DCP on a sharded model: FOLDER RANK. Rank 0 prints the times."""

import json
import os
import random
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, zeros

import tsckpt
from bench.inputs import GPT2
from bench.race import evict, warm

ROUNDS = 5
folder, rank = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
mesh, group = init_device_mesh("cpu", (2,)), tsckpt.torch.group()
state, target = (
    {name: zeros(shape, device_mesh=mesh, placements=[Shard(0)]) for name, shape in GPT2.items()}
    for _ in range(2)
)
for tensor in state.values():
    tensor.to_local().uniform_()
files, manager = folder / "files", tsckpt.CheckpointManager(folder / "files/ours", group=group)
for_dcp, pending = dist.new_group(), []


def race(prepare, ours, theirs):
    """Gives the best time of each, until the slower rank is done."""
    runs, times, shuffle = (ours, theirs), ([], []), random.Random(0).sample
    for _ in range(1 + ROUNDS):
        for number in shuffle(range(2), 2):
            prepare()
            np.ones(384 << 20, np.uint8)
            dist.barrier()
            start = time.perf_counter()
            runs[number]()
            dist.all_reduce(seconds := torch.tensor(time.perf_counter() - start), dist.ReduceOp.MAX)
            times[number].append(seconds.item())
    return [min(some[1:]) for some in times]


def empty():
    manager.wait()
    while pending:
        pending.pop().result()
    dist.barrier()
    if not rank:
        shutil.rmtree(files, ignore_errors=True)
        os.sync()


def save_ours():
    manager.save(1, state)


def save_theirs():
    dcp.save(state, checkpoint_id=files / "dcp")


def start_theirs():
    pending.append(dcp.async_save(state, checkpoint_id=files / "dcp", process_group=for_dcp))


def restores(put_in_place):
    def prepare():
        for tensor in target.values():
            tensor.to_local().zero_()
        put_in_place(*(path for path in files.rglob("*") if path.is_file()))

    runs = [
        lambda: manager.restore(into=target),
        lambda: dcp.load(target, checkpoint_id=files / "dcp"),
    ]
    for run in runs:
        prepare()
        run()
        assert all(torch.equal(target[name].to_local(), state[name].to_local()) for name in state)
    return race(prepare, *runs)


found = {
    "durable save": race(empty, save_ours, save_theirs),
    "blocked by a background save": race(
        empty, lambda: manager.save(1, state, background=True), start_theirs
    ),
}
empty()
dist.barrier()
save_ours()
save_theirs()
found |= {"restore, cold": restores(evict), "restore, warm": restores(warm)}
if not rank:
    print(json.dumps(found))
dist.destroy_process_group()
