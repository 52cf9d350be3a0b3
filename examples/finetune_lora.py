"""Fine-tunes distilgpt2 with LoRA, and survives pre-emption: python finetune_lora.py FOLDER

It needs transformers, peft and torchdata. Stop it with SIGTERM and run it again, as often as you
like: the result is the same to the bit.
"""

import signal
import sys

import peft
import torch
import transformers
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import RandomSampler

import tsckpt

BASE, STEPS = "distilbert/distilgpt2", 30

folder = sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__)
transformers.set_seed(0)
sums = [f"{a} plus {b} is {a + b}" for a in range(5) for b in range(5)]
tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(BASE)(sums)["input_ids"])
# The sampler shuffles. With a generator of its own, `iter(loader)` leaves the global one alone.
loader = StatefulDataLoader(tokens, 4, sampler=RandomSampler(tokens), generator=torch.Generator())
adapters = peft.LoraConfig(r=8, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
model = peft.get_peft_model(
    transformers.AutoModelForCausalLM.from_pretrained(BASE), adapters
).train()
optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 2e-3)
schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 5, STEPS)

state = {
    "model": model,
    "opt": optimizer,
    "lr": schedule,
    "data": loader,
    "rng": tsckpt.torch.RNG(),
}
options = {
    "max_to_keep": 3,
    "save_every": 10,
    "save_on_signal": signal.SIGTERM,
    "incremental": True,
}
with tsckpt.CheckpointManager(folder, **options) as manager:
    if manager.steps():
        manager.restore(into=state)
    print("starting at step", schedule.last_epoch, flush=True)

    while schedule.last_epoch < STEPS:
        for batch in loader:
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            schedule.step()
            if manager.should_save(schedule.last_epoch):
                manager.save(schedule.last_epoch, state, background=True)
            if manager.preempted:
                sys.exit(f"pre-empted at step {schedule.last_epoch}")
            if schedule.last_epoch == STEPS:
                break

print("final loss", model.eval()(tokens, labels=tokens).loss.item())
