"""One rank of a job that trains in each parallel strategy: TASK FOLDER.

"crash" trains without a break, then trains again and is killed in a save of each strategy. "resume"
goes on from there. Each rank writes what it found to <task><size>-<rank>.pt
"""

import os
import signal
import sys
import threading
import traceback
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP

import tsckpt

task, folder = sys.argv[1:3]
names = sys.argv[3:]
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
SAVED_STEP, LAST_STEP = 3, 6


def layers():
    return [nn.Linear(6, 7), nn.Dropout(0.3), nn.Linear(7, 6), nn.Tanh(), nn.Linear(6, 6)]


def adam(model):
    return model, torch.optim.AdamW(model.parameters(), 0.05)


def zero():
    model = DDP(nn.Sequential(*layers()))
    return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.05)


def stage():
    model = nn.Sequential()
    for number, layer in enumerate([nn.Linear(6, 6) for _ in range(6)]):
        if number * size // 6 == rank:
            model.add_module(f"layer{number}", layer)
    return adam(model)


def fsdp1(**options):
    return adam(FSDP(nn.Sequential(*layers()), device_id=torch.device("cpu"), **options))


def fsdp2():
    fully_shard(model := nn.Sequential(*layers()))
    return adam(model)


STRATEGIES = {
    "ddp": lambda: adam(DDP(nn.Sequential(nn.BatchNorm1d(6), *layers()))),
    "fsdp1": fsdp1,
    "fsdp1-original": lambda: fsdp1(use_orig_params=True),
    "fsdp2": fsdp2,
    "zero": zero,
    "pipeline": stage,
}


def new_state(name, seed):
    torch.manual_seed(seed)
    model, optimizer = STRATEGIES[name]()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    torch.manual_seed(seed + rank + 1)  # for the data and the dropout
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    return state | {"rng": torch.default_generator, "step": 0}


def through_pipeline(model, x):
    if rank:
        dist.recv(x, rank - 1)
    y = model(x.requires_grad_())
    if rank < size - 1:
        dist.send(y.detach(), rank + 1)
        dist.recv(gradient := torch.empty_like(y), rank + 1)
        y.backward(gradient)
    else:
        y.square().mean().backward()
    if rank:
        dist.send(x.grad, rank - 1)


def train(name, state, until):
    while state["step"] < until:
        state["optimizer"].zero_grad()
        if name == "pipeline":
            through_pipeline(state["model"], torch.randn(4, 6))
        else:
            state["model"](torch.randn(4, 6)).square().mean().backward()
        state["optimizer"].step()
        state["scheduler"].step()
        state["step"] += 1
    return state


def values_of(state):
    """This rank's tensors by name, with each DTensor whole."""
    optimizer = getattr(state["optimizer"], "optim", state["optimizer"])
    found = dict(state["model"].state_dict())
    for name, parameter in state["model"].named_parameters():
        found |= {f"{name}/{key}": one for key, one in optimizer.state.get(parameter, {}).items()}
    return {
        name: (one.full_tensor() if isinstance(one, DTensor) else one).detach().clone()
        for name, one in found.items()
    }


def manager_of(name):
    """Each has a group of its own, so that all can be in the middle of a save at once."""
    group = tsckpt.torch.group(dist.new_group())
    return tsckpt.CheckpointManager(f"{folder}/{name}", 2, group=group)


def crash():
    found, has_written = {}, threading.Semaphore(0)

    def stall(done, total):
        if done == total:
            has_written.release()
            threading.Event().wait()

    for name in names:
        found[name] = values_of(train(name, new_state(name, 0), LAST_STEP))
        state, manager = new_state(name, 0), manager_of(name)
        for step in range(1, SAVED_STEP + 1):
            manager.save(step, train(name, state, step), background=True)
        found[f"{name} as saved"] = values_of(state)
        manager.save(9, train(name, state, SAVED_STEP + 1), background=True, progress=stall)
        has_written.acquire()
    torch.save(found, f"{folder}/crash{size}-{rank}.pt")
    dist.barrier()


def resume():
    found = {}
    for name in names:
        with warnings.catch_warnings(record=True) as caught, manager_of(name) as manager:
            try:
                state = manager.restore(into=new_state(name, 7))
            except tsckpt.errors.CheckpointError as error:
                found[name] = str(error)
                continue
            found[f"{name} warnings"] = [str(w.message) for w in caught if folder in str(w.message)]
            found[f"{name} as saved"] = values_of(state)
            found[name] = values_of(train(name, state, LAST_STEP))
            if size == 2:
                manager.save(LAST_STEP, state)
            if size == 2 and name == "fsdp1":
                whole = FSDP.optim_state_dict(state["model"], state["optimizer"])
                state = {"model": state["model"], "optimizer": whole}
                tsckpt.save(f"{folder}/whole", state, group=tsckpt.torch.group())
    if size == 2 and "fsdp1" in names:
        model, _ = fsdp1()
        FSDP.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
        try:
            tsckpt.save(f"{folder}/sharded", {"model": model}, group=tsckpt.torch.group())
        except tsckpt.errors.InvalidArgumentError as error:
            found["sharded"] = str(error)
    if size == 3 and "fsdp1" in names:  # the way out that the refusal names
        state, saved = new_state("fsdp1", 7), tsckpt.torch.load(f"{folder}/whole")
        model, optimizer = state["model"], state["optimizer"]
        optimizer.load_state_dict(
            FSDP.optim_state_dict_to_load(model, optimizer, saved["optimizer"])
        )
        found["way out"] = (
            FSDP.optim_state_dict(model, optimizer)["state"],
            saved["optimizer"]["state"],
        )
    torch.save(found, f"{folder}/resume{size}-{rank}.pt")


try:
    globals()[task]()
except BaseException:
    traceback.print_exc()
    raise
finally:
    if task == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
dist.destroy_process_group()
