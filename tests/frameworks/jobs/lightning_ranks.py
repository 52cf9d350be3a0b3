"""Lightning's `ModelParallelStrategy` with the plug-in, under torchrun: TASK FOLDER"""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from tsckpt.lightning import CheckpointIO

task, folder = sys.argv[1], Path(sys.argv[2])


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.epochs = torch.nn.Linear(4, 4), []

    def configure_model(self):
        fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        self.epochs.append(self.current_epoch)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.1)


def fit(run, epochs, resume=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=ModelParallelStrategy(2, 1, save_distributed_checkpoint=False),
        plugins=[CheckpointIO(background=True)],
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(folder / run, save_last=True)],
        max_epochs=epochs,
        **dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False),
    )
    batches = torch.utils.data.DataLoader(torch.linspace(-1, 1, 32).reshape(8, 4), 2)
    trainer.fit(model := Model(), batches, ckpt_path=resume)
    trainer.strategy.barrier()
    return {name: one.full_tensor() for name, one in model.state_dict().items()}, model.epochs


calm, _ = fit("calm", 2)
fit("run", 1)
resumed, epochs = fit("run", 2, folder / "run/last.ckpt")
plugin, read_back = CheckpointIO(background=True), []
for number in range(3):  # as Fabric saves and loads
    if not torch.distributed.get_rank():
        plugin.save_checkpoint({"number": number, "w": torch.ones(1 << 20)}, folder / "own.ckpt")
    torch.distributed.barrier()
    read_back.append(plugin.load_checkpoint(folder / "own.ckpt")["number"])
    torch.distributed.barrier()
found = {"read_back": read_back, "calm": calm, "resumed": resumed, "epochs": epochs}
torch.save(found, folder / f"{task}2-{torch.distributed.get_rank()}")
