"""One rank of a job with FSDP2: TASK FOLDER. It writes what it found to <task><size>-<rank>.pt"""

import copy
import os
import resource
import signal
import sys
import threading
import time
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import tsckpt
from tsckpt._core import collective

task, folder = sys.argv[1:]
dist.init_process_group("gloo")
rank, size, group = dist.get_rank(), dist.get_world_size(), tsckpt.torch.group()
X = torch.linspace(-1, 1, 40).reshape(8, 5)


class Stateful:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def new_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 5), nn.Linear(5, 7), nn.Linear(7, 1))
    model[2].weight = model[0].weight
    return model


def state_of(model):
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.1), "step": 0}


def train(state):
    state["optimizer"].zero_grad()
    state["model"](X).square().mean().backward()
    state["optimizer"].step()
    state["step"] += 1


def gathered(state):
    def whole(tensor):
        return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()

    slots = state["optimizer"].state_dict()["state"].values()
    tensors = [*state["model"].parameters(), *(t for slot in slots for t in slot.values())]
    return [state["step"], *map(whole, tensors)]


def failure_of(call):
    try:
        call()
    except Exception as error:
        return type(error).__name__, str(error)


def save(manager):
    """Training's own collectives go on beside each background save."""
    state, found = state_of(fully_shard(new_model(0))), {}
    for step in range(1, 4):
        train(state)
        found[step] = gathered(state)
        manager.save(step, state, background=True)
    manager.wait()
    dcp.save(state, checkpoint_id=f"{folder}/dcp")
    train(state)
    found[4] = gathered(state)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]) if rank else limits)
    found["failed"] = failure_of(lambda: manager.save(4, state))
    manager.save(4, state, background=True)
    found["failed in the background"] = failure_of(manager.wait)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    wrapped = nn.parallel.DistributedDataParallel(new_model(0))
    tsckpt.save(f"{folder}/ddp", {"model": wrapped}, group=group)
    other = nn.parallel.DistributedDataParallel(new_model(1))
    tsckpt.load(f"{folder}/ddp", into={"model": other}, group=group)
    assert all(map(torch.equal, other.parameters(), wrapped.parameters()))
    return found


def resume(manager):
    with warnings.catch_warnings(record=True) as caught:
        state = manager.restore(into=state_of(fully_shard(new_model(1))))
    found = {"restored": gathered(state), "warnings": [str(one.message) for one in caught]}
    train(state)
    return found | {
        "trained": gathered(state),
        "named": failure_of(lambda: manager.restore(3, into=state)),
    }


def layouts(manager):
    """On four ranks."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    whole = torch.arange(35.0).reshape(5, 7)
    placements = [[Shard(0), Shard(1)], [Replicate(), Shard(1)], [Shard(0), Shard(0)]]
    tsckpt.save(
        path := f"{folder}/m",
        {"w": [distribute_tensor(whole, mesh, p) for p in placements]},
        group=group,
    )
    targets = [distribute_tensor(0 * whole, mesh, p) for p in placements[1:] + placements[:1]]
    tsckpt.load(path, into={"w": targets}, group=group)
    assert all(torch.equal(target.full_tensor(), whole) for target in targets)

    plain = nn.Sequential(nn.Linear(5, 8))
    dist.broadcast_object_list(shared := [plain])
    model = parallelize_module(copy.deepcopy(shared[0]), mesh["tensor"], {"0": ColwiseParallel()})
    tsckpt.save(path, fully_shard(model, mesh=mesh["data"]), group=group)
    assert all(map(torch.equal, tsckpt.torch.load(path).values(), shared[0].state_dict().values()))

    first_two, _ = dist.new_group([0, 1]), dist.new_group([1, 2])  # so rank 1 is in more than 0
    if rank < 2:
        assert tsckpt.torch.group(first_two).allgather("x" * rank) == ["", "x"]

    tsckpt.save(path, Stateful({"lazy": {"w": targets[0]}}), group=group)
    unshaped = failure_of(lambda: tsckpt.load(path, into=Stateful({"lazy": {}}), group=group))
    assert "how to shard them" in unshaped[1]

    pair = tsckpt.torch.group(mesh["tensor"].get_group())
    own = distribute_tensor(whole + rank // 2, mesh["tensor"], [Shard(0)])
    tsckpt.save(path := f"{folder}/pair{rank // 2}", {"w": own}, group=pair)
    assert torch.equal(tsckpt.torch.load(path)["w"], whole + rank // 2)
    partial = DTensor.from_local(whole, mesh["tensor"], [Partial()])
    assert "redistribute()" in failure_of(lambda: tsckpt.save(path, {"w": partial}, group=pair))[1]


def zero(manager):
    """A ZeroRedundancyOptimizer, in ways other than as itself in a group's state."""

    def new_state(seed):
        model = nn.parallel.DistributedDataParallel(new_model(seed))
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.1)
        return {"model": model, "optimizer": optimizer, "step": 0}

    def own_state(state):
        return state["optimizer"].optim.state_dict()["state"]

    class Trainer:
        def __init__(self, state):
            self.model, self.optimizer = state["model"], state["optimizer"]

        def state_dict(self):
            return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

        def load_state_dict(self, state):
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])

    state, alone = new_state(0), f"{folder}/alone"
    manager.save(0, state)
    train(state)
    assert "with group=" in failure_of(lambda: tsckpt.save(f"{alone}{rank}", state))[1]
    on_rank_0 = {} if rank else state
    assert "over 2 ranks" in failure_of(lambda: tsckpt.save(alone, on_rank_0, group=group))[1]
    scheduled = {"scheduler": torch.optim.lr_scheduler.StepLR(new_state(1)["optimizer"], 1)}
    tsckpt.save(f"{alone}{rank}", scheduled)
    tsckpt.load(f"{alone}{rank}", into=scheduled)
    state["optimizer"].consolidate_state_dict()
    if not rank:
        tsckpt.save(alone, state)
    tsckpt.save(f"{alone}-0", on_rank_0, group=group)
    pairs = []
    for path in alone, f"{alone}-0":
        tsckpt.load(path, into=(other := new_state(1)))
        pairs.append((own_state(other), copy.deepcopy(own_state(state))))

    train(state)  # so the consolidated state is stale
    tsckpt.save(alone, {"trainer": Trainer(state)}, group=group)
    tsckpt.load(alone, into={"trainer": Trainer(other := new_state(1))}, group=group)
    manager.save(2, state)
    plain = manager.restore(into=state_of(new_model(1)))
    state["optimizer"].consolidate_state_dict(0)
    if not rank:
        pairs.append(
            (plain["optimizer"].state_dict()["state"], state["optimizer"].state_dict()["state"])
        )
    pairs.append((own_state(other), copy.deepcopy(own_state(state))))
    return [*pairs, (own_state(manager.restore(0, into=state)), {})]


def interrupt(manager):
    """Ctrl-C on rank 0, whose peer comes in time, and then on rank 1, whose peer does not."""

    def save(step, interrupted, delay):
        if rank == interrupted:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        else:
            time.sleep(delay)
        try:
            manager.save(step, {"own": rank})
        except (KeyboardInterrupt, RuntimeError) as error:
            return type(error).__name__

    signal.signal(signal.SIGINT, signal.default_int_handler)
    found = [save(1, 0, 1), save(2, None, 0), manager.steps()]
    collective.GRACE_SECONDS = 0.2
    return [*found, save(3, 1, 2), save(4, None, 0), manager.steps()]


def death(manager):
    manager.save(1, {"own": {rank: 0}}, progress=lambda *_: rank and os._exit(0))


with tsckpt.CheckpointManager(f"{folder}/run", 2, group=group) as manager:
    if task == "death":
        torch.save(failure_of(lambda: death(manager)), f"{folder}/death2-0.pt")
        os._exit(0)
    torch.save(globals()[task](manager), f"{folder}/{task}{size}-{rank}.pt")
dist.destroy_process_group()
