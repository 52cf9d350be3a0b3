"""`tsckpt.transformers.Trainer`, beside the stock one."""

import contextlib
import errno
import json
import os
import shutil
import threading
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import tsckpt
from tests.frameworks.jobs.tiny_trainer import Bare, new_model, new_trainer
from tests.frameworks.support import assert_equal
from tests.release.samples import each_release
from tests.support import flip_byte
from tsckpt import errors, tools
from tsckpt._trainers.files import PendingFile
from tsckpt.transformers import CheckpointMixin, Trainer

STOCK = transformers.Trainer
CHECKSUMS = "tsckpt-checksums.json"
either_trainer = pytest.mark.parametrize("kind", [Trainer, STOCK], ids=["ours", "stock"])
with_and_without_lora = pytest.mark.parametrize("is_lora", [False, True], ids=["plain", "lora"])


def train(folder, resume=None, model=None, **options):
    (trainer := new_trainer(folder, model, **options)).train(resume)
    return trainer


def weights(trainer):
    return dict(trainer.model.state_dict())


def names_in(folder):
    return sorted(os.listdir(folder))


def on(event, function):
    """A callback that calls `function(state, control)` at that event."""
    methods = {event: lambda _, args, state, control, **__: (function(state, control), control)[1]}
    return type("Callback", (transformers.TrainerCallback,), methods)()


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    return weights(train(tmp_path_factory.mktemp("calm"), kind=STOCK))


@pytest.fixture
def gate(monkeypatch):
    """Holds back the writing of the large files until it is set."""
    event, write = threading.Event(), PendingFile.write

    def held_back(file):
        assert event.wait(60)
        write(file)

    monkeypatch.setattr(PendingFile, "write", held_back)
    return event


@with_and_without_lora
def test_the_files_are_the_stock_ones_and_the_stock_tools_take_them(tmp_path, is_lora):
    ours, stock = (tmp_path / name / "checkpoint-6" for name in ("ours", "stock"))
    expected = train(stock.parent, model=new_model(is_lora), kind=STOCK)
    assert_equal(weights(train(ours.parent, model=new_model(is_lora))), weights(expected))
    assert names_in(ours.parent) == names_in(stock.parent)
    assert names_in(ours) == sorted([*names_in(stock), CHECKSUMS])
    for file in stock.iterdir():
        if file.suffix == ".pt":
            assert_equal(*(torch.load(at / file.name, weights_only=True) for at in (ours, stock)))
        elif file.name != "training_args.bin":
            assert (ours / file.name).read_bytes() == file.read_bytes(), file.name

    resumed = train(tmp_path / "resumed", str(ours), new_model(is_lora), kind=STOCK)
    assert_equal(weights(resumed), weights(expected))
    last = ours.parent / "checkpoint-11"
    if is_lora:
        loaded = peft.PeftModel.from_pretrained(new_model(), last)
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(last)
    assert_equal(dict(loaded.state_dict()), weights(expected))


@with_and_without_lora
def test_training_goes_on_during_a_save_which_has_the_values_of_its_step(tmp_path, gate, is_lora):
    seen = {}

    def look(state, _):
        seen[state.global_step] = [path.name for path in tmp_path.glob("run/checkpoint-*")]
        if state.global_step == 5:
            gate.set()

    train(tmp_path / "run", model=new_model(is_lora), callbacks=[on("on_step_end", look)])
    assert (seen[4], seen[5], "checkpoint-3" in seen[7]) == ([], [], True)
    train(tmp_path / "stock", model=new_model(is_lora), kind=STOCK)
    for name in "optimizer.pt", f"{'adapter_' * is_lora}model.safetensors":
        ours, stock = (tmp_path / run / "checkpoint-3" / name for run in ("run", "stock"))
        assert tools.diff(ours, stock).changed == []
    assert torch.save is torch.serialization.save


def test_without_background_saves_a_checkpoint_is_there_at_once(tmp_path):
    seen = []
    look = on("on_step_begin", lambda *_: seen.append(names_in(tmp_path)))
    (trainer := new_trainer(tmp_path, callbacks=[look], max_steps=4)).save_in_background = False
    trainer.train()
    assert seen[3] == ["checkpoint-3"] and tools.verify(tmp_path).ok


def test_a_failed_save_is_raised_and_the_older_checkpoint_stays(tmp_path, monkeypatch):
    write = PendingFile.write

    def full_at_step_6(file):
        if "checkpoint-6" in file.path:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(file)

    monkeypatch.setattr(PendingFile, "write", full_at_step_6)
    with pytest.raises(OSError, match="No space"):
        train(tmp_path, save_total_limit=1)
    assert names_in(tmp_path) == ["checkpoint-3"] and tools.verify(tmp_path).ok


def test_all_is_synced_before_it_is_published_and_that_before_anything_goes(tmp_path, monkeypatch):
    events, fsync, fdatasync, replace = [], os.fsync, os.fdatasync, os.replace

    def noting(call):
        return lambda file: (call(file), events.append(Path(os.readlink(f"/proc/self/fd/{file}"))))

    monkeypatch.setattr(os, "fsync", noting(fsync))
    monkeypatch.setattr(os, "fdatasync", noting(fdatasync))
    monkeypatch.setattr(
        os, "replace", lambda *at: (replace(*at), events.append(tuple(map(Path, at))))
    )
    train(tmp_path, max_steps=6, save_total_limit=1)
    renames = [(n, one) for n, one in enumerate(events) if isinstance(one, tuple)]
    ((published, (staged, _)),) = [one for one in renames if one[1][1] == tmp_path / "checkpoint-6"]
    (removed,) = [n for n, (source, _) in renames if source == tmp_path / "checkpoint-3"]
    files = {staged / name for name in names_in(tmp_path / "checkpoint-6") if name != CHECKSUMS}
    assert {staged, *files} <= set(events[:published])
    assert tmp_path in events[published:removed]


def truncate(path):
    os.truncate(path, os.path.getsize(path) // 2)


def flip_a_tensor(path):
    largest = max(tsckpt.load(path).values(), key=lambda array: array.size)
    flip_byte(path, path.read_bytes().index(largest.tobytes()) + 5)


DAMAGES = {
    **dict.fromkeys(["trainer_state.json", "scheduler.pt", "rng_state.pth"], os.remove),
    **dict.fromkeys(["model.safetensors", "config.json"], truncate),
    "optimizer.pt": flip_a_tensor,
}


@either_trainer
@pytest.mark.parametrize("name", DAMAGES)
def test_a_damaged_checkpoint_is_passed_over_or_if_named_refused(tmp_path, calm, kind, name):
    train(tmp_path, kind=kind)
    DAMAGES[name](tmp_path / "checkpoint-11" / name)
    with pytest.raises(errors.DataLossError, match=r"checkpoint-11.*resume_from_checkpoint=True"):
        train(tmp_path, tmp_path / "checkpoint-11")
    with pytest.warns(RuntimeWarning, match="checkpoint-11 is not intact"):
        assert_equal(weights(train(tmp_path, True)), calm)
    assert tools.verify(tmp_path).ok


def test_a_flipped_bit_in_the_weights_is_found_also_by_verify_and_after_a_move(tmp_path, calm):
    train(tmp_path / "old")
    run = (tmp_path / "old").rename(tmp_path / "new [é]")
    flip_a_tensor(path := run / "checkpoint-11/model.safetensors")
    assert tools.verify(run).problems == [f"{path}: this file fails its checksum"]
    state = run / "checkpoint-9/trainer_state.json"
    state.write_bytes(state.read_bytes().replace(b"\n", b"\r\n"))
    with pytest.warns(RuntimeWarning, match="model.safetensors: this file fails") as caught:
        assert_equal(weights(train(run, True)), calm)
    assert not any("checkpoint-9" in str(one.message) for one in caught)


@pytest.mark.parametrize("content", ["", "[]", '{"version": 1, "files": {"../a": {}}}'])
def test_a_run_with_no_intact_checkpoint_is_refused_and_left_as_it_is(tmp_path, content):
    train(tmp_path, max_steps=3)
    (tmp_path / "checkpoint-3" / CHECKSUMS).write_text(content)
    with (
        pytest.warns(RuntimeWarning),
        pytest.raises(errors.DataLossError, match="no checkpoint is intact"),
    ):
        train(tmp_path, True)
    assert names_in(tmp_path) == ["checkpoint-3"]


def test_with_no_checkpoint_the_error_is_the_stock_one(tmp_path):
    with pytest.raises(ValueError, match="No valid checkpoint"):
        train(tmp_path, True)


@either_trainer
def test_a_checkpoint_of_only_the_model_is_whole(tmp_path, kind):
    train(tmp_path, kind=kind, save_only_model=True, max_steps=3)
    assert train(tmp_path, True, max_steps=4).state.global_step == 4
    assert names_in(tmp_path) == ["checkpoint-3", "checkpoint-4"]


def test_rotation_drops_damaged_checkpoints_before_intact_ones(tmp_path):
    train(tmp_path, max_steps=9)
    for step in 6, 9:
        os.remove(tmp_path / f"checkpoint-{step}/optimizer.pt")
    (tmp_path / "checkpoint-best").mkdir()
    with pytest.warns(RuntimeWarning):
        train(tmp_path, True, max_steps=4, save_total_limit=2)
    assert names_in(tmp_path) == ["checkpoint-3", "checkpoint-4", "checkpoint-best"]


def test_resuming_from_the_last_step_takes_no_more(tmp_path, calm):
    train(tmp_path)
    trainer = train(tmp_path, True)
    assert trainer.state.global_step == 11
    assert_equal(weights(trainer), calm)


def test_a_checkpoint_that_was_being_replaced_comes_back(tmp_path):
    train(tmp_path, max_steps=3)
    (aside := tmp_path / "_tsckpt-0123/replaced").mkdir(parents=True)
    (tmp_path / "checkpoint-3").rename(aside / "checkpoint-3")
    train(tmp_path, True, max_steps=4)
    assert names_in(tmp_path) == ["checkpoint-3", "checkpoint-4"]


def test_a_job_that_did_not_see_that_checkpoint_does_not_start_afresh(tmp_path):
    train(tmp_path, max_steps=3)
    (aside := tmp_path / "_tsckpt-0123/replaced").mkdir(parents=True)
    (tmp_path / "checkpoint-3").rename(aside / "checkpoint-3")
    with pytest.raises(errors.CheckpointError, match="'checkpoint-3', which is now back"):
        train(tmp_path, save_total_limit=1)
    assert names_in(tmp_path) == ["checkpoint-3"]


def test_a_later_version_of_the_checksums_is_refused_and_not_passed_over(tmp_path):
    train(tmp_path, max_steps=6)
    (tmp_path / "checkpoint-6" / CHECKSUMS).write_text('{"version": 2}')
    with pytest.raises(errors.UnimplementedError, match="a later tsckpt"):
        train(tmp_path, True)


def test_a_step_that_the_stock_trainer_has_saved_again_is_checked_as_its_own(tmp_path):
    train(tmp_path, max_steps=6)
    expected = weights(train(tmp_path, kind=STOCK, learning_rate=0.1))
    shutil.rmtree(tmp_path / "checkpoint-9"), shutil.rmtree(tmp_path / "checkpoint-11")
    assert tools.verify(tmp_path).ok
    assert_equal(weights(train(tmp_path, tmp_path / "checkpoint-6", learning_rate=0.1)), expected)
    flip_a_tensor(tmp_path / "checkpoint-6/optimizer.pt")
    with pytest.raises(errors.DataLossError, match="fails its checksum"):
        train(tmp_path, tmp_path / "checkpoint-6")


def test_a_copy_whose_checksums_are_its_oldest_file_is_still_checked_by_them(tmp_path):
    train(tmp_path, max_steps=3)
    os.utime(tmp_path / "checkpoint-3" / CHECKSUMS, (0, 0))
    flip_a_tensor(tmp_path / "checkpoint-3/model.safetensors")
    assert not tools.verify(tmp_path).ok


def test_saving_a_step_again_keeps_the_users_files_and_none_of_the_old_save(tmp_path):
    train(tmp_path, max_steps=3)
    folder, stock_names = tmp_path / "checkpoint-3", names_in(tmp_path / "checkpoint-3")
    (folder / "eval").mkdir()
    for name in "eval/notes.txt", "rng_state_1.pth", "model-00001-of-00002.safetensors":
        (folder / name).write_text("old")
    train(tmp_path, max_steps=3)
    assert names_in(folder) == sorted([*stock_names, "eval"])
    assert (folder / "eval/notes.txt").read_text() == "old"
    (folder / "eval/notes.txt").write_text("edited")
    assert tools.verify(tmp_path).ok


def converted_model(kind):
    """transformers 5 saves these under other names than they have, and Mixtral in other shapes."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("kind", ["gpt_neox", "mixtral"])
def test_weights_that_are_converted_as_they_are_saved_resume_and_load_as_the_best(tmp_path, kind):
    expected = weights(train(tmp_path / "run", model=converted_model(kind)))
    resumed = train(tmp_path / "resumed", tmp_path / "run/checkpoint-6", converted_model(kind))
    assert_equal(weights(resumed), expected)
    best = train(tmp_path / "best", model=converted_model(kind), greater_is_better=True, **BEST)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(best.state.best_model_checkpoint)
    assert best.state.best_global_step < 11
    assert_equal(weights(best), dict(loaded.state_dict()))


def test_an_adapter_on_other_layers_is_refused_though_its_shapes_fit(tmp_path):
    def adapted(layer):
        config = peft.LoraConfig(target_modules=[f"h.{layer}.attn.c_attn"], fan_in_fan_out=True)
        return peft.get_peft_model(new_model(n_layer=2), config)

    train(tmp_path, model=adapted(0), max_steps=3)
    with pytest.raises(errors.MismatchError, match=r"lacks .*h\.1\.attn.* no place for .*h\.0\."):
        train(tmp_path, True, adapted(1))


def test_a_model_with_weights_that_the_checkpoint_lacks_is_refused(tmp_path):
    train(tmp_path, max_steps=3)
    with pytest.raises(errors.MismatchError, match=r"lacks 'transformer\.h\.1\.") as refusal:
        train(tmp_path, True, new_model(n_layer=2))
    assert len(refusal.value.missing) == 12


BEST = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}


@with_and_without_lora
@pytest.mark.parametrize("is_first_best", [False, True])
@pytest.mark.parametrize("limit", [1, 2])
def test_the_best_model_is_kept_and_loaded_as_by_the_stock_trainer(
    tmp_path, is_lora, is_first_best, limit
):
    def outcome(kind):
        options = BEST | {"greater_is_better": is_first_best, "save_total_limit": limit}
        trainer = train(run := tmp_path / "run", model=new_model(is_lora), kind=kind, **options)
        states = {path.parent.name: path.read_text() for path in run.glob("*/trainer_state.json")}
        bests = {name: json.loads(text)["best_model_checkpoint"] for name, text in states.items()}
        shutil.rmtree(run)
        return weights(trainer), trainer.state.best_model_checkpoint, sorted(bests.items())

    assert_equal(outcome(Trainer), outcome(STOCK))


def test_a_damaged_best_model_is_not_loaded(tmp_path):
    def damage(state, _):
        if state.global_step == 10:
            flip_a_tensor(tmp_path / "checkpoint-3/model.safetensors")

    with pytest.raises(errors.DataLossError, match=r"checkpoint-3.*fails its checksum"):
        train(tmp_path, callbacks=[on("on_step_end", damage)], greater_is_better=True, **BEST)


def test_on_save_finds_the_whole_folder_and_may_change_it(tmp_path, calm):
    def on_save(state, control):
        folder = tmp_path / f"checkpoint-{state.global_step}"
        assert tools.verify(folder).ok
        (folder / "extra.txt").write_text("added")
        (folder / "config.json").write_text((folder / "config.json").read_text() + "\n")
        os.remove(folder / "training_args.bin")
        control.should_training_stop = state.global_step == 6

    assert train(tmp_path, callbacks=[on("on_save", on_save)]).state.global_step == 6
    assert tools.verify(tmp_path).ok
    assert_equal(weights(train(tmp_path, tmp_path / "checkpoint-6")), calm)
    (tmp_path / "checkpoint-6/extra.txt").write_text("rotten")
    assert not tools.verify(tmp_path / "checkpoint-6").ok


def test_a_logger_that_uploads_nothing_does_not_hold_training_up(tmp_path, gate):
    logger = object.__new__(transformers.integrations.MLflowCallback)
    logger._auto_end_run = logger._log_artifacts = logger._initialized = False
    logger.setup = lambda *_: None
    opener = on("on_step_end", lambda state, _: state.global_step == 4 and gate.set())
    logger.on_log = lambda *_, **__: None
    train(tmp_path, callbacks=[logger, opener], max_steps=4)
    assert names_in(tmp_path) == ["checkpoint-3", "checkpoint-4"]


class WithExtraFile(STOCK):
    """Adds a file as subclasses do, under a name that it works out for itself."""

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        folder.mkdir(exist_ok=True)
        torch.save(self.state.global_step, folder / "extra.pt")


@pytest.mark.parametrize("bases", [(CheckpointMixin, WithExtraFile), (WithExtraFile, Trainer)])
def test_a_file_that_a_subclass_adds_is_kept(tmp_path, bases):
    train(tmp_path, kind=type("Mixed", bases, {}), max_steps=6)
    for step in 3, 6:
        assert torch.load(tmp_path / f"checkpoint-{step}/extra.pt") == step
    assert tools.verify(tmp_path).ok


class CopiesInSave(STOCK):
    def _save(self, output_dir, state_dict=None):
        super()._save(output_dir, state_dict)
        shutil.copy(f"{output_dir}/model.safetensors", f"{output_dir}/copy")


class CopiesAfterSave(STOCK):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        folder = f"{self._get_output_dir(trial)}/checkpoint-{self.state.global_step}"
        shutil.copy(f"{folder}/model.safetensors", f"{folder}/copy")


@pytest.mark.parametrize("base", [CopiesInSave, CopiesAfterSave])
def test_a_subclass_finds_the_files_that_it_has_saved(tmp_path, base):
    train(tmp_path, kind=type("Mixed", (CheckpointMixin, base), {}), max_steps=3)
    copy, original = (tmp_path / "checkpoint-3" / name for name in ("copy", "model.safetensors"))
    assert copy.read_bytes() == original.read_bytes() and tools.verify(tmp_path).ok


def test_a_module_that_is_no_pretrained_model(tmp_path, gate):
    opener = on("on_step_end", lambda state, _: state.global_step == 4 and gate.set())
    trainer = train(tmp_path, model=Bare(), callbacks=[opener])
    saved = safetensors.torch.load_file(tmp_path / "checkpoint-11/model.safetensors")
    assert_equal(saved, weights(trainer))


def test_the_hub_gets_the_published_folder(tmp_path, monkeypatch):
    pushed = []
    monkeypatch.setattr(STOCK, "init_hf_repo", lambda *_, **__: None)
    monkeypatch.setattr(
        STOCK, "_push_from_checkpoint", lambda _, at: pushed.append(tools.verify(at))
    )
    train(tmp_path, push_to_hub=True, max_steps=3)
    assert [(one.path, one.ok) for one in pushed] == [(str(tmp_path / "checkpoint-3"), True)]


def test_the_stock_save_on_sigterm_is_published_whole(tmp_path, calm):
    from transformers.trainer_jit_checkpoint import CheckpointManager

    def save_now(state, control):
        if state.global_step == 4:
            control.should_training_stop = True
            CheckpointManager(trainer).execute_jit_checkpoint()

    (trainer := new_trainer(tmp_path, callbacks=[on("on_step_end", save_now)])).train()
    assert names_in(tmp_path / "checkpoint-4") == names_in(tmp_path / "checkpoint-3")
    assert_equal(weights(train(tmp_path, True)), calm)


def test_a_mixin_that_would_do_nothing_is_refused(tmp_path, monkeypatch):
    with pytest.raises(errors.InvalidArgumentError, match="must come first"):
        type("Wrong", (STOCK, CheckpointMixin), {})
    monkeypatch.delattr(STOCK, "_get_output_dir")
    with pytest.raises(errors.UnimplementedError, match="lacks '_get_output_dir'"):
        new_trainer(tmp_path)


def save_sample(folder):
    folder.mkdir()
    with contextlib.chdir(folder):  # or `training_args.bin` would have this machine's path
        train(".", model=Bare(), max_steps=3)


SAMPLES = {"trainer": save_sample}


@each_release("trainer")
def test_a_released_checkpoint_is_verified_and_resumes(tmp_path, sample):
    run = shutil.copytree(sample, tmp_path / "run")
    assert train(run, True, Bare(), max_steps=4).state.global_step == 4
    flip_a_tensor(run / "checkpoint-3/model.safetensors")
    assert not tools.verify(run / "checkpoint-3").ok
