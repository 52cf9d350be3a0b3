import collections
import enum
import errno
import functools
import itertools
import os
import pickle
import sys
import threading
import time
import zipfile
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.utilities import _scan_checkpoints
from omegaconf import OmegaConf

import tsckpt
from tests.frameworks.support import FSDP2, assert_equal, torchrun
from tests.support import die, flip_byte, in_child
from tsckpt import errors, tools
from tsckpt._trainers.files import PendingFile
from tsckpt.lightning import CheckpointIO

pytestmark = pytest.mark.filterwarnings("ignore")
BATCHES = torch.utils.data.DataLoader(torch.linspace(-1, 1, 48).reshape(12, 4), 4)


either_mode = pytest.mark.parametrize("background", [False, True])


def fit(package, folder, epochs, save_last=True, resume=None, plugins=CheckpointIO, **options):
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
        accelerator="cpu", max_epochs=epochs, callbacks=keeper, plugins=plugins(), **quiet | options
    )
    trainer.fit(model := Model(0.1, (4, 2)), BATCHES, ckpt_path=resume)
    return model, keeper


@pytest.mark.parametrize("package", [lightning, pytorch_lightning])
@pytest.mark.parametrize("save_last", [True, "link"])
@either_mode
def test_top_k_and_resuming_from_last(tmp_path, package, save_last, background):
    plugin = functools.partial(CheckpointIO, background=background)
    expected, _ = fit(package, tmp_path / "calm", 6)
    fit(package, folder := tmp_path / "rough", 3, save_last, "last", plugin)
    model, keeper = fit(package, folder, 6, save_last, "last", plugin)
    assert model.epochs[0] == 3
    assert_equal(model.state_dict(), expected.state_dict())
    assert sorted(os.listdir(folder)) == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
    best = tsckpt.torch.load(keeper.best_model_path)
    assert (best["epoch"], best["hyper_parameters"]) == (1, {"rate": 0.1, "sizes": (4, 2)})
    assert type(model).load_from_checkpoint(keeper.best_model_path).hparams.sizes == (4, 2)
    assert {Path(found[1]).name for found in _scan_checkpoints(keeper, {})} == set(
        os.listdir(folder)
    )


def test_a_failed_save_leaves_the_old_one_or_nothing_to_resume_from(tmp_path):
    plugin, path = CheckpointIO(), tmp_path / "last.ckpt"
    for before in [], ["last.ckpt"]:
        with pytest.raises(TypeError, match="cannot pickle"):
            plugin.save_checkpoint({"w": torch.ones(2), "bad": threading.Lock()}, path)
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


def test_lightning_goes_on_from_our_file_without_the_plug_in(tmp_path):
    expected, _ = fit(lightning, tmp_path / "calm", 6)
    fit(lightning, tmp_path / "run", 3)
    model, _ = fit(lightning, tmp_path / "run", 6, resume="last", plugins=lambda: None)
    assert model.epochs[0] == 3
    assert_equal(model.state_dict(), expected.state_dict())


class Mode(enum.Enum):
    FAST = 1


class Marker:
    """Leaves a mark if it is unpickled."""

    def __reduce__(self):
        return os.mkdir, ("mark",)


@either_mode
def test_the_file_holds_the_pickle_and_the_storages_of_torch_save(tmp_path, background):
    base = torch.arange(40_000.0)
    checkpoint = {
        "views": [base, base[5:20:3], base.view(200, 200).T, torch.empty(0, 3)],
        "kinds": [
            torch.nn.Parameter(base.bfloat16()),
            base.to(torch.float8_e5m2),
            base.to_sparse(),
        ],
        "hyper_parameters": {"mode": Mode.FAST, "act": torch.nn.GELU, "cfg": OmegaConf.create([1])},
    }
    torch.save(checkpoint, tmp_path / "stock")
    (plugin := CheckpointIO(background=background)).save_checkpoint(checkpoint, tmp_path / "ours")
    plugin.wait()

    def members(name):
        with zipfile.ZipFile(tmp_path / name) as archive:
            wanted = (one for one in archive.namelist() if "/data" in one and "/." not in one)
            return {one.partition("/")[2]: archive.read(one) for one in wanted}

    assert members("ours") == members("stock")
    loaded = plugin.load_checkpoint(tmp_path / "ours")
    assert_equal(loaded["views"], checkpoint["views"])
    assert_equal(loaded["kinds"][2].to_dense(), base)
    assert loaded["hyper_parameters"] == {"mode": None, "act": None, "cfg": [1]}


def test_a_hydra_list_in_an_optimizer_resumes_unless_it_needs_resolving(tmp_path):
    config = OmegaConf.create({"betas": [0.9, 0.99], "linked": ["${betas.0}"]})
    plugin, path = CheckpointIO(), tmp_path / "a.ckpt"
    plugin.save_checkpoint({"optimizer_states": [{"betas": config.betas}]}, path)
    assert plugin.load_checkpoint(path) == {"optimizer_states": [{"betas": [0.9, 0.99]}]}
    plugin.save_checkpoint({"optimizer_states": [{"betas": config.linked}]}, path)
    with pytest.raises(
        errors.UnimplementedError, match="'optimizer_states/0/betas/0' is a omegaconf"
    ):
        plugin.load_checkpoint(path)


Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize(
    ("value", "name"),
    [(Marker(), "mkdir"), (Mode.FAST, "Mode"), (Point(1, 2), "Point"), (len, "builtins.len")],
)
def test_an_object_that_a_resume_needs_is_named_and_never_run(tmp_path, monkeypatch, value, name):
    monkeypatch.chdir(tmp_path)
    plugin, named = CheckpointIO(), rf"'callbacks/Mine/best' is .*{name}"
    with pytest.warns(RuntimeWarning, match=named):
        plugin.save_checkpoint({"callbacks": {"Mine": {"best": value}}}, "a.ckpt")
    with pytest.raises(errors.UnimplementedError, match=rf"a\.ckpt: {named}"):
        plugin.load_checkpoint("a.ckpt")
    assert os.listdir() == ["a.ckpt"]


@pytest.mark.parametrize("key", ["state_dict", "hyper_parameters"])
def test_a_flipped_bit_is_found_even_in_what_is_not_returned(tmp_path, key):
    tensor, path = torch.arange(100.0), tmp_path / "a.ckpt"
    value = tensor if key == "state_dict" else functools.partial(len, tensor)
    CheckpointIO().save_checkpoint({key: {"w": value}}, path)
    flip_byte(path, path.read_bytes().index(tensor.numpy().tobytes()) + 9)
    with pytest.raises(errors.DataLossError, match="fails its checksum"):
        CheckpointIO().load_checkpoint(path)


@pytest.fixture
def gate(monkeypatch):
    """Holds back each write in the background until it is set. One to "full" then fails."""
    event, write = threading.Event(), PendingFile.write

    def held_back(file, *arguments):
        assert threading.current_thread() is threading.main_thread() or event.wait(60)
        if file.path.endswith("full"):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(file, *arguments)

    monkeypatch.setattr(PendingFile, "write", held_back)
    return event


def test_two_saves_and_a_removal_return_at_once_and_take_effect_in_order(tmp_path, gate):
    plugin, weights = CheckpointIO(background=True), torch.zeros(100_000)
    (tmp_path / "old").touch()
    plugin.save_checkpoint(checkpoint := {"w": weights, "log": [1]}, tmp_path / "best")
    plugin.remove_checkpoint(tmp_path / "old")
    weights += 1
    plugin.save_checkpoint(checkpoint, tmp_path / "last")
    weights += 1
    checkpoint["log"].append(2)
    assert os.listdir(tmp_path) == ["old"]
    assert not pickle.loads(pickle.dumps(plugin)).wait()  # as `ddp_spawn` sends it
    gate.set()
    for name, value in ("best", 0.0), ("last", 1.0):
        expected = {"w": torch.full((100_000,), value), "log": [1]}
        assert_equal(plugin.load_checkpoint(tmp_path / name), expected)
    assert sorted(os.listdir(tmp_path)) == ["best", "last"]


def test_after_a_failed_save_the_old_checkpoint_is_not_removed(tmp_path, gate):
    plugin = CheckpointIO(background=True)
    (tmp_path / "old").touch()
    plugin.save_checkpoint({}, tmp_path / "full")
    plugin.remove_checkpoint(tmp_path / "old")
    gate.set()
    with pytest.raises(OSError, match="No space"):
        plugin.teardown()
    plugin.save_checkpoint({}, tmp_path / "new")
    plugin.teardown()
    assert sorted(os.listdir(tmp_path)) == ["new", "old"]


def test_slurms_checkpoint_is_written_before_the_job_is_requeued(tmp_path, gate):
    CheckpointIO(background=True).save_checkpoint({}, tmp_path / "hpc_ckpt_1.ckpt")
    assert os.listdir(tmp_path) == ["hpc_ckpt_1.ckpt"]


def test_a_logger_that_uploads_finds_each_checkpoint_at_once(tmp_path, gate):
    class Uploader(CSVLogger):
        def after_save_checkpoint(self, callback):
            found.update(Path(one[1]).name for one in _scan_checkpoints(callback, {}))

    found, plugin = set(), functools.partial(CheckpointIO, background=True)
    fit(lightning, tmp_path / "run", 2, plugins=plugin, logger=Uploader(tmp_path))
    assert found == {"epoch=0.ckpt", "epoch=1.ckpt", "last.ckpt"}


def test_a_logger_that_does_not_upload_holds_nothing_up(tmp_path, monkeypatch):
    threads, write = [], PendingFile.write

    def noting(*arguments):
        threads.append(threading.current_thread())
        write(*arguments)

    monkeypatch.setattr(PendingFile, "write", noting)
    plugin = functools.partial(CheckpointIO, background=True)
    fit(lightning, tmp_path / "run", 2, plugins=plugin, logger=CSVLogger(tmp_path))
    # Those of the last epoch are waited for, since `on_train_end` may want them.
    assert [thread is threading.main_thread() for thread in threads] == [False] * 2 + [True] * 2


NAMINGS = {
    "two callbacks": [{"monitor": "epoch", "mode": "min"}, {}],
    "all steps": [{"filename": "{epoch}", "save_top_k": -1, "every_n_train_steps": 1}],
    "one name": [{"filename": "best", "save_top_k": 3, "monitor": "epoch", "mode": "max"}],
    "each epoch": [{"filename": "{epoch}", "save_top_k": -1, "save_last": True}],
}


class Tiny(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.parametrize("naming", NAMINGS)
def test_slow_background_saves_leave_the_files_that_lightning_would(tmp_path, monkeypatch, naming):
    write = PendingFile.write
    monkeypatch.setattr(PendingFile, "write", lambda *given: time.sleep(0.05) or write(*given))

    def files(folder, plugins):
        keepers = [ModelCheckpoint(folder, **options) for options in NAMINGS[naming]]
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=3, callbacks=keepers, plugins=plugins, **quiet)
        trainer.fit(Tiny(), BATCHES)
        return {path.name: torch.load(path)["global_step"] for path in folder.iterdir()}

    assert files(tmp_path / "ours", CheckpointIO(background=True)) == files(
        tmp_path / "stock", None
    )


def test_under_lightnings_own_background_saves_there_is_no_second_thread(tmp_path, monkeypatch):
    monkeypatch.setattr(PendingFile, "detached", None)
    outer = lightning.pytorch.plugins.AsyncCheckpointIO(CheckpointIO(background=True))
    outer.save_checkpoint({}, tmp_path / "a.ckpt")
    outer.teardown()
    assert os.listdir(tmp_path) == ["a.ckpt"]


def test_a_defaultdict_in_a_callbacks_state_stays_one(tmp_path):
    plugin, path = CheckpointIO(), tmp_path / "a.ckpt"
    for factory in list, int, str, set:
        plugin.save_checkpoint({"history": collections.defaultdict(factory, a=1)}, path)
        history = plugin.load_checkpoint(path)["history"]
        assert (history.default_factory, history) == (factory, {"a": 1})
    plugin.save_checkpoint({"history": collections.defaultdict(Marker)}, path)
    with pytest.raises(errors.UnimplementedError, match="'history' is a defaultdict whose"):
        plugin.load_checkpoint(path)


def save_as_folder(path, checkpoint):
    """As format version 2 has it."""
    tsckpt.save(f"{path}/state", checkpoint)


@pytest.mark.posix
def test_a_folder_of_format_2_outlasts_a_kill_at_any_step_of_a_save_over_it(tmp_path):
    plugin, found = CheckpointIO(), []
    for count in itertools.count():
        save_as_folder(path := tmp_path / str(count) / "last.ckpt", {"epoch": 1})

        def save_and_die(path=path, steps=iter(range(count))):  # noqa: B008
            changes = "os.rename", "os.remove", "os.rmdir"
            sys.addaudithook(lambda event, _: event in changes and next(steps, -1) < 0 and die())
            plugin.save_checkpoint({"epoch": 2}, path)

        status = in_child(save_and_die)
        found.append(plugin.load_checkpoint(path)["epoch"])
        (last, *_) = sorted(path.parent.glob("last*.ckpt"))  # as `ckpt_path="last"` looks for it
        assert plugin.load_checkpoint(last)["epoch"] == found[-1]
        plugin.save_checkpoint({"epoch": 3}, path)
        assert os.listdir(path.parent) == ["last.ckpt"]
        if not status:
            break
    assert found == sorted(found) and set(found) == {1, 2}


def test_a_run_of_folders_resumes_and_is_pruned_and_replaced(tmp_path):
    expected, _ = fit(lightning, tmp_path / "calm", 6)
    fit(lightning, run := tmp_path / "run", 3)
    for path in list(run.iterdir()):
        checkpoint = torch.load(path, weights_only=True)
        path.unlink()
        save_as_folder(path, checkpoint)
    tools.convert(run / "last.ckpt", converted := tmp_path / "last.ckpt", format="pytorch")
    model, _ = fit(lightning, run, 6, resume="last")
    assert model.epochs[0] == 3
    kinds = {path.name: path.is_file() for path in run.iterdir()}
    assert kinds == {"epoch=1.ckpt": False, "epoch=3.ckpt": True, "last.ckpt": True}
    stock, _ = fit(lightning, tmp_path / "stock", 6, resume=converted, plugins=lambda: None)
    for resumed in model, stock:
        assert_equal(resumed.state_dict(), expected.state_dict())


def test_a_folder_of_format_2_at_a_url_is_replaced(mock_store):
    save_as_folder(url := "mock://run/last.ckpt", {"epoch": 1})
    assert (CheckpointIO().load_checkpoint(url), len(mock_store.objects)) == ({"epoch": 1}, 2)
    CheckpointIO().save_checkpoint({"epoch": 2}, url)
    assert (CheckpointIO().load_checkpoint(url), len(mock_store.objects)) == ({"epoch": 2}, 1)


@pytest.mark.parametrize("name", ["checkpoint", ".git", "state.old"])
def test_another_folder_is_never_replaced_but_is_removed_when_asked(tmp_path, name):
    (inner := tmp_path / "last.ckpt" / name).mkdir(parents=True)
    (inner / "shard.pt").touch()
    with pytest.raises(IsADirectoryError):
        CheckpointIO().save_checkpoint({}, inner.parent)
    assert os.listdir(inner) == ["shard.pt"]
    CheckpointIO().remove_checkpoint(inner.parent)
    assert os.listdir(tmp_path) == []


@FSDP2
def test_the_model_parallel_strategy_resumes_from_a_full_checkpoint(tmp_path):
    for found in torchrun("lightning_ranks.py", "model_parallel", tmp_path, 2):
        assert (found["epochs"], found["read_back"]) == ([1, 1], [0, 1, 2])
        assert_equal(found["resumed"], found["calm"])
