import os
import zipfile

import lightning
import pytest
import pytorch_lightning
import torch

import tsckpt
from tests.frameworks.support import assert_equal, assert_tensorflow_reads
from tsckpt.lightning import CheckpointIO

pytestmark = pytest.mark.filterwarnings("ignore")
BATCHES = torch.utils.data.DataLoader(torch.linspace(-1, 1, 48).reshape(12, 4), 4)


def fit(package, folder, epochs, save_last=True, resume=None, plugins=CheckpointIO):
    class Model(package.LightningModule):
        def __init__(self, rate, sizes):
            super().__init__()
            self.save_hyperparameters()
            torch.manual_seed(0)
            self.layer, self.epochs = torch.nn.Linear(*sizes), []

        def training_step(self, batch):
            self.log("score", float([5, 1, 4, 2, 3, 6][self.current_epoch]))
            self.epochs.append(self.current_epoch)
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])]

    callback = package.pytorch.callbacks if package is lightning else package.callbacks
    keeper = callback.ModelCheckpoint(folder, "{epoch}", "score", save_last=save_last, save_top_k=2)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = package.Trainer(
        accelerator="cpu", max_epochs=epochs, callbacks=keeper, plugins=plugins(), **quiet
    )
    trainer.fit(model := Model(0.1, (4, 2)), BATCHES, ckpt_path=resume)
    return model, keeper


@pytest.mark.parametrize("package", [lightning, pytorch_lightning])
@pytest.mark.parametrize("save_last", [True, "link"])
def test_top_k_and_resuming_from_last(tf, tmp_path, package, save_last):
    expected, _ = fit(package, tmp_path / "calm", 6)
    fit(package, folder := tmp_path / "rough", 3, save_last, "last")
    model, keeper = fit(package, folder, 6, save_last, "last")
    assert model.epochs[0] == 3
    assert_equal(model.state_dict(), expected.state_dict())
    assert sorted(os.listdir(folder)) == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
    best = tsckpt.torch.load(keeper.best_model_path)
    assert (best["epoch"], best["hyper_parameters"]) == (1, {"rate": 0.1, "sizes": (4, 2)})
    assert_tensorflow_reads(tf, folder / "last.ckpt")


def test_a_failed_save_leaves_the_old_one_or_nothing_to_resume_from(tmp_path):
    plugin, path = CheckpointIO(), tmp_path / "last.ckpt"
    for before in [], ["last.ckpt"]:
        with pytest.raises(tsckpt.errors.InvalidArgumentError, match="'bad'"):
            plugin.save_checkpoint({"w": torch.ones(2), "bad": object()}, path)
        assert os.listdir(tmp_path) == before
        plugin.save_checkpoint({"epoch": 1}, path)
    assert plugin.load_checkpoint(path) == {"epoch": 1}


@pytest.mark.posix
def test_a_file_or_a_link_is_replaced_and_what_it_points_to_stays(tmp_path):
    plugin, (best, link, file) = CheckpointIO(), (tmp_path / name for name in "blf")
    plugin.save_checkpoint({"epoch": 1}, best)
    link.symlink_to(best)
    torch.save({}, file)
    for path in link, file:
        plugin.save_checkpoint({"epoch": 2}, path)
    assert [plugin.load_checkpoint(path)["epoch"] for path in (best, link, file)] == [1, 2, 2]
    for path in best, link, file, file:
        plugin.remove_checkpoint(path)
    assert os.listdir(tmp_path) == []


def test_a_url(mock_store):
    plugin, url = CheckpointIO(), "mock://run/last.ckpt"
    for epoch in 1, 2:
        plugin.save_checkpoint({"epoch": epoch}, url)
    assert plugin.load_checkpoint(url) == {"epoch": 2}
    plugin.remove_checkpoint(url)
    assert not mock_store.objects


def test_a_run_goes_on_from_lightnings_own_file(tmp_path):
    expected, _ = fit(lightning, tmp_path / "calm", 6)
    fit(lightning, tmp_path / "old", 3, plugins=lambda: None)
    old = tmp_path / "old/last.ckpt"
    assert zipfile.is_zipfile(old)
    model, _ = fit(lightning, tmp_path / "old", 6, resume=old)
    assert model.epochs[0] == 3
    assert_equal(model.state_dict(), expected.state_dict())
