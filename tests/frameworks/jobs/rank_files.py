"""One rank of a job whose ranks each `torch.save` their own shards: TASK FOLDER [WIDTH]

It writes the whole tensors, as PyTorch gathers them, to <task><size>-<rank>.pt
"""

import os
import sys
import warnings

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.metadata import ShardMetadata
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import tsckpt

task, folder, *rest = sys.argv[1:]
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
line = init_device_mesh("cpu", (size,))
CAN_TRAIN = torch.__version__ >= "2.6"  # before that, FSDP2 trains only with CUDA


def save(state, name, **options):
    os.makedirs(f"{folder}/{name}", exist_ok=True)
    torch.save(state, f"{folder}/{name}/model_world_size_{size}_rank_{rank}.pt", **options)


def gathered(state):
    return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()}


def network(seed, mesh=line):
    """On 4 ranks, some of its shards are short and some are empty."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5), nn.Linear(5, 1))
    model[2].weight = model[0].weight
    fully_shard(model, mesh=mesh)
    return model


def trained():
    optimizer = torch.optim.AdamW((model := network(0)).parameters())
    model(torch.linspace(rank, 9, 20).reshape(4, 5)).sum().backward()
    optimizer.step()
    save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}, "fsdp")
    dist.barrier()
    twin = torch.optim.AdamW((other := network(1)).parameters())
    with warnings.catch_warnings(action="error"):
        into = {"model": other, "optimizer": twin, "step": 0}
        tsckpt.load(f"{folder}/fsdp", into=into, group=tsckpt.torch.group())

    def whole(model, optimizer):
        found = {f"model/{key}": one for key, one in gathered(model.state_dict()).items()}
        for number, state in optimizer.state_dict()["state"].items():
            found |= {f"optimizer/state/{number}/{k}": v for k, v in gathered(state).items()}
        return found

    return {"fsdp": whole(model, optimizer), "resumed": whole(other, twin)}


def layouts():
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    whole = torch.arange(105.0).reshape(5, 7, 3)
    ways = {
        "rows": (line, [Shard(0)]),
        "last": (line, [Shard(2)]),
        "copies": (line, [Replicate()]),
        "hybrid": (grid, [Replicate(), Shard(1)]),
        "grid": (grid, [Shard(1), Shard(0)]),
        "twice": (grid, [Shard(1), Shard(1)]),
        "submesh": (grid["dp"], [Shard(0)]),
        "shuffled": (DeviceMesh("cpu", [[3, 1], [0, 2]]), [Shard(0), Shard(2)]),
    }
    state = {
        name: DTensor.from_local(whole, way[0]).redistribute(*way) for name, way in ways.items()
    }
    expected = dict.fromkeys(state, whole) | {"nothing": whole[:0], "half": whole.bfloat16()}
    state["nothing"] = DTensor.from_local(whole[:0], line, [Shard(0)])
    state["half"] = nn.Parameter(distribute_tensor(whole.bfloat16(), line, [Shard(1)]))

    torch.manual_seed(0)
    both = nn.Linear(3, 10 if torch.__version__ >= "2.8" else 8)  # uneven, where FSDP2 can
    expected |= {f"both.{key}": one.clone() for key, one in both.state_dict().items()}
    fully_shard(parallelize_module(both, grid["tp"], ColwiseParallel()), mesh=grid["dp"])
    state |= {f"both.{key}": one for key, one in both.state_dict().items()}

    rows = {0: [(0, 1), (4, 1)], 1: [], 2: [(1, 3)], 3: [(5, 0)]}[rank]
    shards = [
        sharded_tensor.Shard(
            whole[at : at + count].clone(),
            ShardMetadata([at, 0, 0], [count, 7, 3], f"rank:{rank}/cpu"),
        )
        for at, count in rows
    ]
    state["sharded"], expected["sharded"] = (
        sharded_tensor.init_from_local_shards(shards, whole.shape),
        whole,
    )
    save(state, "layouts")
    save(state, "legacy", _use_new_zipfile_serialization=False)

    own = torch.full((2,), float(rank))
    refused = {
        "sum": DTensor.from_local(own, line, [Partial()]),
        "stages": DTensor.from_local(own, grid["tp"], [Shard(0)]),
        "ragged": torch.ones(rank),
    }
    save(refused | {"rows": state["rows"]}, "refused")
    layer = DTensor.from_local(own, grid["tp"], [Shard(0)])
    history = {"losses": [float(n) for n in range(40_000)], "nan": np.full(1, np.nan)}
    save(history | {f"layer{rank // 2}": layer}, "stages")
    return {"layouts": expected, "legacy": expected}


def files():
    return layouts() | (trained() if CAN_TRAIN else {})


def large():
    """For the benchmark: 64 square layers."""
    model = nn.Sequential(*(nn.Linear(int(rest[0]), int(rest[0])) for _ in range(64)))
    save(fully_shard(model, mesh=line).state_dict(), "ranks")


torch.save(globals()[task](), f"{folder}/{task}{size}-{rank}.pt")
dist.destroy_process_group()
