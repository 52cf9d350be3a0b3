"""One rank of a job that saves a run of DeepSpeed's for each of `RUNS`: TASK FOLDER [WIDTH STAGE]

It writes what `zero_to_fp32` makes of each, and the module's own values, to <task><size>-0.pt
"""

import os
import sys

os.environ |= {"DS_ACCELERATOR": "cpu", "TORCHDYNAMO_DISABLE": "1"}

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from torch import nn

# This extension takes long to compile, and gloo does as well.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None

task, folder, *rest = sys.argv[1:]
BF16 = {"bf16": {"enabled": True}}
RUNS = {
    **{f"stage{stage}": (stage, {}) for stage in (1, 2, 3)},
    **{f"stage{stage}-bf16": (stage, BF16) for stage in (1, 2, 3)},
    "accumulating-bf16": (1, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
}


class Net(nn.Module):
    """Has weights of every kind that ZeRO stores in its own way, in sizes that no job divides."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(11, 5), nn.BatchNorm1d(5)
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.conv, self.gain = nn.Conv1d(5, 5, 3, padding=1), nn.Parameter(torch.tensor(1.5))
        self.head = nn.Linear(5, 11)
        self.head.weight, self.again = self.embedding.weight, self.conv
        self.register_buffer("mask", torch.tensor([True, False]))

    def forward(self, tokens):
        hidden = self.frozen(self.norm(self.embedding(tokens)))
        return self.head(self.conv(hidden[..., None])[..., 0] * self.gain).float().square().mean()


def new_engine(model, stage, options):
    trained = [one for one in model.parameters() if one.requires_grad]
    groups = [[one for one in trained if (one.ndim > 1) == is_wide] for is_wide in (True, False)]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups if group], lr=0.01)
    zero = {"stage": stage, "sub_group_size": 20, "round_robin_gradients": stage == 2}
    zero |= dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 1 << 20)
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero, **options}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(name):
    torch.manual_seed(0)
    model = Net().to(torch.bfloat16 if "bf16" in name else torch.float32)
    engine = new_engine(model, *RUNS[name])
    for step in range(2):
        engine.backward(engine((torch.arange(4) * 2 + step + dist.get_rank()) % 11))
        engine.step()
        engine.save_checkpoint(f"{folder}/{name}")
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        module = {key: value.clone() for key, value in model.state_dict().items()}
    is_known = name.startswith("stage")  # it refuses the files of DeepSpeed's BF16_Optimizer
    joined = get_fp32_state_dict_from_zero_checkpoint(f"{folder}/{name}") if is_known else {}
    return {"module": module, "joined": {key: value.clone() for key, value in joined.items()}}


def save_experts():
    model = MoE(
        4, nn.Linear(4, 4), num_experts=dist.get_world_size(), ep_size=dist.get_world_size()
    )
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 1}}
    config["optimizer"] = {"type": "Adam", "params": {"torch_adam": True}}
    groups = deepspeed.moe.utils.configure_moe_param_groups(list(model.parameters()))
    engine = deepspeed.initialize(model=model, model_parameters=groups, config=config)[0]
    engine.save_checkpoint(f"{folder}/experts")


def large():
    """For the benchmark: 64 square layers."""
    model = nn.Sequential(*(nn.Linear(int(rest[0]), int(rest[0])) for _ in range(64)))
    optimizer = torch.optim.SGD(model.parameters())
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": int(rest[1])}}
    config["zero_allow_untested_optimizer"] = True
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    engine.save_checkpoint(f"{folder}/zero{rest[1]}")


def runs():
    save_experts()
    return {name: train(name) for name in RUNS}


deepspeed.init_distributed("gloo")
found = globals()[task]()
if not dist.get_rank():
    torch.save(found, f"{folder}/{task}{dist.get_world_size()}-0.pt")
dist.destroy_process_group()
