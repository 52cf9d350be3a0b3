"""Runs a Trainer on ranks that are forked from this process, which saves importing it each time.

trainer_ranks.py TASK FOLDER RANKS [lora]
"""

import gc
import importlib
import json
import os
import random
import shutil
import signal
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path

import accelerate
import torch
import transformers
from tiny_trainer import Bare, new_model, new_trainer

from tsckpt import errors, tools
from tsckpt.transformers import Trainer

task, folder, size, is_lora = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), "lora" in sys.argv
transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
# What each rank would otherwise import, compile or collect.
torch.optim.AdamW(new_model(is_lora).parameters())
new_model(is_lora).save_pretrained(folder / "warm")
importlib.import_module("torchdata.stateful_dataloader")
gc.freeze()
KILLS = 50


def on_ranks(work, size=size):
    """Gives whether all ranks finished. When one is killed, so are the others, a moment later."""
    (store := folder / "store").unlink(missing_ok=True)
    children = set()
    for rank in range(size):
        if not (child := os.fork()):
            run_rank(work, rank, size, store)
        children.add(child)
    statuses = []
    while children:
        child, status = os.wait()
        children.remove(child)
        statuses.append(os.waitstatus_to_exitcode(status))
        for other in children if statuses[-1] else ():
            time.sleep(random.uniform(0, 0.01))
            os.kill(other, signal.SIGKILL)
    assert not any(statuses) or (folder / "killed").exists(), statuses
    (folder / "killed").unlink(missing_ok=True)
    return not any(statuses)


def run_rank(work, rank, size, store):
    try:
        signal.alarm(120)
        if size > 1:
            numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_PORT": 1}
            os.environ.update(
                {name: str(n) for name, n in numbers.items()}, MASTER_ADDR="127.0.0.1"
            )
            torch.distributed.init_process_group(
                "gloo", f"file://{store}", rank=rank, world_size=size
            )
        work(rank)
        if size > 1:
            torch.distributed.barrier()
        os._exit(0)
    except BaseException:
        if not (folder / "killed").exists():
            traceback.print_exc()
        os._exit(1)


def train(run, rank, resume=None, kind=Trainer, model=None, **options):
    options = {"save_total_limit": 2} | options
    trainer = new_trainer(run, model or new_model(is_lora), kind, **options)
    trainer.train(any(run.glob("checkpoint-*")) if resume is None else resume)
    own = {k: getattr(v, "_local_tensor", v) for k, v in trainer.model.state_dict().items()}
    torch.save(own, folder / f"weights-{rank}.pt")
    return trainer


def final_weights():
    found = [torch.load(folder / f"weights-{rank}.pt").values() for rank in range(size)]
    return [[tensor.numpy().tobytes() for tensor in own] for own in found]


def die():
    (folder / "killed").touch()
    os.kill(os.getpid(), signal.SIGKILL)


def die_within_a_save(count):
    """Dies before that many calls on the files of a save: opening, renaming, removing..."""

    def hook(_, arguments):
        nonlocal count
        if (
            arguments
            and isinstance(arguments[0], str | Path)
            and "/checkpoint-" in str(arguments[0])
        ):
            count -= "_tsckpt-" in str(arguments[:2])
            if not count:
                count = -1
                die()

    sys.addaudithook(hook)


def kills():
    generator, began = random.Random(0), time.monotonic()
    on_ranks(lambda rank: train(folder / "calm", rank, kind=transformers.Trainer))
    expected, seconds = final_weights(), time.monotonic() - began
    counts, runs = {"within saves": 0, "at any time": 0}, 0
    while sum(counts.values()) < KILLS:
        run, runs, is_finished = folder / f"run{runs}", runs + 1, False
        while not is_finished:
            kind = min(counts, key=counts.get) if sum(counts.values()) < KILLS else None
            victim = generator.randrange(size) if kind == "at any time" else 0
            calls, delay = generator.randint(1, 250), generator.uniform(0, 1.2 * seconds)

            def work(rank, run=run, kind=kind, victim=victim, calls=calls, delay=delay):
                if rank == victim and kind == "within saves":
                    die_within_a_save(calls)
                elif rank == victim and kind:
                    threading.Timer(delay, die).start()
                train(run, rank)

            if not (is_finished := on_ranks(work)):
                counts[kind] += 1
            for checkpoint in run.glob("checkpoint-*"):
                assert (checkpoint / "tsckpt-checksums.json").exists() and tools.verify(
                    checkpoint
                ).ok
        assert final_weights() == expected, run
        assert not list(run.glob("_*"))
        shutil.rmtree(run)
    print(json.dumps(counts | {"runs": runs}))


def damage():
    """Only one rank's file is damaged, and all must pass over that checkpoint."""
    run = folder / "run"
    on_ranks(lambda rank: train(run, rank, save_total_limit=None, eval_strategy="no"))
    expected = final_weights()
    (run / "checkpoint-11/rng_state_1.pth").write_bytes(b"")

    def resume(rank):
        try:
            train(run, rank, str(run / "checkpoint-11"))
        except errors.DataLossError as error:
            assert "rng_state_1.pth" in str(error)
        else:
            raise AssertionError("it was not refused")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(run, rank)
        assert any("checkpoint-11 is not intact" in str(one.message) for one in caught)

    for work in (
        resume,
        lambda rank: train(run, rank, str(run / "checkpoint-9"), transformers.Trainer),
    ):
        on_ranks(work)
        assert final_weights() == expected
    on_ranks(lambda rank: train(run, rank, max_steps=13), size=1)
    print(json.dumps(sorted(os.listdir(run))))


def best():
    options = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}
    options |= {"greater_is_better": True, "save_total_limit": 1}
    on_ranks(lambda rank: train(folder / "stock", rank, kind=transformers.Trainer, **options))
    expected = final_weights()
    on_ranks(lambda rank: train(folder / "run", rank, **options))
    assert final_weights() == expected
    print(json.dumps(sorted(os.listdir(folder / "run"))))


def nodes():
    """Each rank is a node with a disk of its own, and one of them lacks the newest checkpoint."""

    def work(rank):
        os.environ["LOCAL_RANK"] = "0"
        # `save_pretrained` writes only on the first node, even with this option.
        train(folder / f"node{rank}", rank, model=Bare(), save_on_each_node=True)

    on_ranks(work)
    expected = final_weights()
    shutil.rmtree(folder / "node1/checkpoint-11")
    on_ranks(work)
    assert final_weights() == expected
    print(json.dumps([sorted(os.listdir(folder / f"node{rank}")) for rank in range(size)]))


def fsdp():
    """FSDP2 writes a folder of shards by itself. Accelerate must be made to use it on a CPU."""
    config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
    config |= {"transformer_layer_cls_to_wrap": ["GPT2Block"], "cpu_ram_efficient_loading": False}
    initialise = accelerate.state.AcceleratorState.__init__

    def with_fsdp(state, *arguments, **options):
        initialise(state, *arguments, **options)
        if plugin := options.get("fsdp_plugin"):
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, plugin

    def work(rank):
        accelerate.state.AcceleratorState.__init__ = with_fsdp
        train(run, rank, fsdp=True, fsdp_config=config, max_grad_norm=0, optim="adamw_torch")

    run = folder / "run"
    on_ranks(work)
    expected = final_weights()
    os.truncate(run / "checkpoint-11/pytorch_model_fsdp_0/__1_0.distcp", 100)
    on_ranks(work)
    assert final_weights() == expected and tools.verify(run).ok
    print(json.dumps(sorted(os.listdir(run))))


globals()[task]()
