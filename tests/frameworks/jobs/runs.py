"""One rank of a job: TASK FOLDER. It writes what it found to <task><size>-<rank>.pt"""

import os
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

import tsckpt

sys.path.append(str(Path(__file__).parents[3]))
task, folder = sys.argv[1:]
dist.init_process_group("gloo")
rank, size, group = dist.get_rank(), dist.get_world_size(), tsckpt.torch.group()


def signals():
    from tests.training.test_policy import signal_trials

    return signal_trials(group, folder, 100), signal_during_a_background_save()


def signal_during_a_background_save():
    """The save ends only once the signal is noticed. The job's own collectives go on meanwhile."""
    noticed, step = threading.Event(), 0
    with tsckpt.CheckpointManager(
        f"{folder}/slow", save_on_signal=signal.SIGUSR1, group=group
    ) as manager:
        manager.save(0, {"w": torch.ones(9)}, background=True, progress=lambda *_: noticed.wait(60))
        if rank == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        while not manager.should_save(step := step + 1):
            dist.all_reduce(torch.ones(1))
        was_saving = not manager.steps()
        dist.barrier()
        noticed.set()
    # This one is never closed, and must not keep the process from exiting cleanly.
    tsckpt.CheckpointManager(folder, save_every_seconds=1e6, group=group).should_save(1)
    time.sleep(0.05 * rank)
    return step, was_saving


def generators():
    """Gives the number that this rank draws next, after a save or else after a restore."""
    warnings.simplefilter("error", RuntimeWarning)
    torch.manual_seed(10 * size + rank)
    state, seeded = {"rng": tsckpt.torch.RNG()}, torch.get_rng_state()
    manager = tsckpt.CheckpointManager(f"{folder}/run", group=group)
    manager.restore(into=state) if manager.steps() else manager.save(1, state)
    return torch.equal(seeded, torch.get_rng_state()), torch.rand(1).item()


def distilgpt2():
    from torch.distributed.fsdp import fully_shard

    from tests.frameworks.test_transformers import ADAPT, assert_is_distilgpt2, classifier, weights

    def sharded(model):
        for block in model.body.h:
            fully_shard(block)
        return fully_shard(model)

    def gathered(model):
        return {name: one.full_tensor() for name, one in model.state_dict().items()}

    torch.manual_seed(0)
    before = gathered(model := sharded(classifier(words=50_301)))
    tsckpt.load(weights(), into=model, group=group, **ADAPT)
    assert_is_distilgpt2(gathered(model), before)

    with torch.device("meta"):
        model = classifier(words=50_257)
    model.head = torch.nn.Linear(768, 3, dtype=torch.bfloat16)
    for part in *model.body.h, model.body, model.head:
        fully_shard(part)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tsckpt.load(weights(), into=model, group=group, device="cpu", **ADAPT)
    assert_is_distilgpt2(after := gathered(model), after)
    loss = model.head(model.body.eval()(torch.tensor([[15496, 11]])).last_hidden_state).sum()
    loss.backward()
    optimizer.step()
    name = "body.ln_f.weight"
    return loss.item(), torch.equal(gathered(model)[name], after[name])


torch.save(globals()[task](), f"{folder}/{task}{size}-{rank}.pt")
dist.destroy_process_group()
