"""How long a save holds up Hugging Face's Trainer and Lightning, for GPT-2 with AdamW."""

import itertools
import os
import shutil

import lightning
import pytest
import torch
import transformers

import tsckpt
from bench.race import Peer, race

pytestmark = pytest.mark.filterwarnings("ignore")
TOKENS = torch.arange(8)


@pytest.fixture(scope="module")
def model():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config())


def clear(folder):
    for path in folder.glob("*/*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    os.sync()


@pytest.mark.parametrize("is_first", [False, True])
def test_hugging_faces_trainer(folder, model, is_first):
    def after_one_step(kind, name):
        options = {"max_steps": 1, "save_strategy": "no", "report_to": "none", "use_cpu": True}
        arguments = transformers.TrainingArguments(str(folder / name), **options)
        trainer = kind(model, arguments, train_dataset=[{"input_ids": TOKENS, "labels": TOKENS}])
        trainer.train()
        return trainer

    ours = after_one_step(tsckpt.transformers.Trainer, "ours")
    stock = after_one_step(transformers.Trainer, "stock")

    def saver(trainer):
        return lambda: trainer._save_checkpoint(model, None) or trainer

    def check(trainer):
        checkpoint = f"{trainer._get_output_dir(None)}/checkpoint-1"  # which waits
        saved = torch.load(f"{checkpoint}/optimizer.pt", mmap=True)["state"][0]["exp_avg"]
        assert torch.equal(saved, trainer.optimizer.state_dict()["state"][0]["exp_avg"])
        loaded = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
        assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)

    def prepare():
        ours._tsckpt_run.wait()
        if is_first:
            ours._tsckpt_run.deferred.free()
        clear(folder)

    work = f"Trainer, blocked by {'the first' if is_first else 'a'} save"
    race(work, saver(ours), [Peer("the stock one", saver(stock))], check, prepare, touched=2 << 30)
    prepare()


@pytest.mark.parametrize("is_first", [False, True])
def test_lightning(folder, model, is_first):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    plugin, numbers = tsckpt.lightning.CheckpointIO(background=True), itertools.count()

    def saver(plugins):
        trainer = lightning.Trainer(accelerator="cpu", max_steps=1, plugins=plugins, barebones=True)
        trainer.fit(Module(), torch.utils.data.DataLoader([TOKENS]))

        def save():
            trainer.save_checkpoint(path := folder / f"run/{next(numbers)}.ckpt")
            return path

        return save

    def check(path):
        plugin.wait()
        saved = torch.load(path, mmap=True)
        assert torch.equal(saved["state_dict"]["model.lm_head.weight"], model.lm_head.weight)
        assert len(saved["optimizer_states"][0]["state"]) == 148

    def prepare():
        plugin.teardown() if is_first else plugin.wait()
        clear(folder)

    work = f"Lightning, blocked by {'the first' if is_first else 'a'} save"
    race(work, saver(plugin), [Peer("the stock one", saver(None))], check, prepare, touched=3 << 30)
    prepare()


def test_an_unsynced_save_in_pytorchs_format(folder, empty_folder, model):
    optimizer = torch.optim.AdamW(model.parameters())
    model(TOKENS[None], labels=TOKENS[None]).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    state, path = (
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        folder / "a.pt",
    )

    def check(_):
        saved = torch.load(path, mmap=True, weights_only=True)
        torch.testing.assert_close(saved["model"], state["model"], rtol=0, atol=0)

    race(
        "Model and AdamW, unsynced .pt",
        lambda: tsckpt.save(path, state, format="pytorch", durable=False),
        [Peer("torch.save", lambda: torch.save(state, path))],
        check,
        empty_folder,
        touched=2 << 30,
        memory=True,
    )
