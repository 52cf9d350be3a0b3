"""distilgpt2 from the Hugging Face hub into a bfloat16 model on `meta`, and `should_save`."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
import transformers

import tsckpt
from bench.race import Peer, measure, record, release_freed_memory, warm
from bench.report import Result

HUB_NAME = "distilbert/distilgpt2"
MAX_EXTRA_BYTES = 128 << 20
MAX_SECONDS_PER_STEP = 100e-6
STEPS = 2_000_000


def test_onto_meta_with_a_cast():
    warm(path := transformers.utils.cached_file(HUB_NAME, "model.safetensors"))
    config, models = transformers.AutoConfig.from_pretrained(HUB_NAME), []
    expected = safetensors.torch.load_file(path)["transformer.wte.weight"].bfloat16()

    def new_model():
        with torch.device("meta"):
            models[:] = [transformers.GPT2LMHeadModel(config).bfloat16()]
        release_freed_memory()  # a job loads once, and has no earlier model's memory to reuse

    def ours():
        return tsckpt.load(path, into=models[0], exclude="*.attn.bias", cast=True, device="cpu")

    def theirs():
        stored = safetensors.torch.load_file(path).items()
        state = {name: one.bfloat16() for name, one in stored if not name.endswith(".attn.bias")}
        state["lm_head.weight"] = state["transformer.wte.weight"]
        models[0].load_state_dict(state, assign=True)
        return models[0]

    def check(model):
        assert torch.equal(model.lm_head.weight, expected)
        assert not any(one.is_meta for one in model.state_dict().values())

    work, peers = "distilgpt2 onto meta, cast to bfloat16", [Peer("safetensors", theirs)]
    result = measure(work, ours, peers, check, new_model, rounds=9, memory=MAX_EXTRA_BYTES)
    size = sum(one.nbytes for one in models[0].parameters())
    record(result._replace(growth=max(result.growth - size, 0)))


def seconds_per_step(folder, group=None):
    options = {"save_every": 10**9, "save_every_seconds": 1e6, "save_on_signal": signal.SIGUSR1}
    with tsckpt.CheckpointManager(folder, group=group, **options) as manager:
        start = time.perf_counter()
        assert not any(map(manager.should_save, range(1, STEPS + 1)))
        return (time.perf_counter() - start) / STEPS


def test_should_save(folder):
    command = [sys.executable, "-m", "bench.test_finetuning", folder]
    options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "cwd": Path(__file__).parents[1]}
    with subprocess.Popen([*command, "1"], **options), subprocess.Popen([*command, "2"], **options):
        in_group = json.loads(subprocess.check_output([*command, "0"], **options).splitlines()[-1])
    times = {"alone": seconds_per_step(folder), "on 3 ranks": max(in_group)}
    record(*(Result(f"1,000 x `should_save`, {n}", t * 1000, [], None) for n, t in times.items()))
    assert max(times.values()) < MAX_SECONDS_PER_STEP


if __name__ == "__main__":
    folder, rank = sys.argv[1], int(sys.argv[2])
    store = dist.FileStore(f"{folder}/store", 3)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
    times = (group := tsckpt.torch.group()).allgather(seconds_per_step(folder, group))
    if rank == 0:
        print(json.dumps(times))
