"""Trains distilgpt2 up to step 4, from the step in FOLDER if there is one, and prints a hash."""

import hashlib
import sys

import torch
import transformers

import tsckpt

folder = sys.argv[1]
model = transformers.AutoModelForCausalLM.from_pretrained(
    "distilbert/distilgpt2", dtype=torch.bfloat16
).train()
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 1, 10)
objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
state = {**objects, "rng": torch.get_rng_state(), "step": 0}
manager = tsckpt.CheckpointManager(f"{folder}/run", durable=False)
if manager.steps():
    state = manager.restore(into=state)
    torch.set_rng_state(state["rng"])
print("starting at step", state["step"])

while state["step"] < 4:
    tokens = torch.randint(model.config.vocab_size, (1, 4))
    optimizer.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    scheduler.step()
    state |= {"rng": torch.get_rng_state(), "step": state["step"] + 1}
    if state["step"] == 2:
        manager.save(2, state)
        torch.save(state | {k: v.state_dict() for k, v in objects.items()}, f"{folder}/state.pt")

digest = hashlib.sha256()
for tensor in [*model.parameters(), *(t for s in optimizer.state.values() for t in s.values())]:
    digest.update(tensor.detach().reshape(-1).view(torch.uint8).numpy())
print(digest.hexdigest())
