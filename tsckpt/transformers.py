"""Hugging Face's `Trainer`, whose checkpoints are atomic, verified and saved in the background."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import transformers
from transformers.utils import is_sagemaker_mp_enabled, is_torch_xla_available

from tsckpt._core.errors import (
    CheckpointError,
    InvalidArgumentError,
    UnimplementedError,
)
from tsckpt._core.text import listing
from tsckpt._core.versions import require_supported
from tsckpt._formats.scan import TRAINER_STATE
from tsckpt._trainers.transformers.run import Retention, TrainerRun
from tsckpt._trainers.transformers.weights import require_adapter, require_loaded

__all__ = ["CheckpointMixin", "Trainer"]

_PRIVATE_METHODS = (  # those that the mixin overrides
    *("_save_checkpoint", "_get_output_dir", "_push_from_checkpoint"),
    *("_load_best_model", "_issue_warnings_after_load"),
)
# The large files that can be written in the background, and the stock methods that write each.
_LARGE_FILES = {
    ".safetensors": ("save_model", "_save"),
    "optimizer.pt": ("_save_optimizer_and_scheduler",),
}
# For each of transformers' own callbacks, whether its `on_save` is set to upload the checkpoint.
_UPLOADS: dict[str, Callable[[Any], Any]] = {
    "WandbCallback": lambda callback: getattr(callback, "_log_model", "checkpoint") == "checkpoint",
    "MLflowCallback": lambda callback: getattr(callback, "_log_artifacts", True),
    "ClearMLCallback": lambda callback: getattr(callback, "_log_model", True),
    "DVCLiveCallback": lambda callback: getattr(callback, "_log_model", "all") == "all",
    **dict.fromkeys(["TrainerCallback", "TrackioCallback", "SwanLabCallback"], lambda _: False),
}


if TYPE_CHECKING:
    _Base: TypeAlias = Any  # the `Trainer` that follows the mixin among a class's bases
else:
    _Base = object


class CheckpointMixin(_Base):  # type: ignore[misc]
    """Gives a subclass of `transformers.Trainer` the checkpoints of `tsckpt.transformers.Trainer`.

    List it first among the bases.

    Args:
        *arguments: Passed on to that subclass.
        **options: Likewise.

    Attributes:
        save_in_background: Whether training goes on once the tensors are copied into host memory.
            Set it to False if there is no room for that copy.

    Raises:
        InvalidArgumentError: A `Trainer` comes before it among the bases.
        UnimplementedError: The installed transformers is older than 4.57 or lacks a method that
            this overrides, or the job uses XLA or SageMaker's model parallelism.

    Example:
        >>> import transformers, tsckpt
        >>> class Trainer(tsckpt.transformers.CheckpointMixin, transformers.Seq2SeqTrainer):
        ...     pass
    """

    save_in_background = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(CheckpointMixin)]:
            raise InvalidArgumentError(f"CheckpointMixin must come first in {cls.__name__}'s bases")

    def __init__(self, *arguments: Any, **options: Any) -> None:
        for package in "torch", "transformers":
            require_supported(package)
        if lacking := [
            name for name in _PRIVATE_METHODS if not hasattr(transformers.Trainer, name)
        ]:
            raise UnimplementedError(
                f"the Trainer of transformers {transformers.__version__} lacks {listing(lacking)}, "
                "which tsckpt overrides; upgrade tsckpt, or use an earlier transformers"
            )
        if is_torch_xla_available() or is_sagemaker_mp_enabled():
            raise UnimplementedError("tsckpt cannot publish the checkpoints of XLA or of SageMaker")
        self._tsckpt_save: _SaveInProgress | None = None
        self._tsckpt_loading = ""  # the checkpoint whose weights the Trainer loads next
        super().__init__(*arguments, **options)
        self._tsckpt_run = TrainerRun(
            self.args.process_index == 0, self.args.local_process_index == 0
        )

    def train(
        self,
        resume_from_checkpoint: str | os.PathLike[str] | bool | None = None,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        """Train as the stock `Trainer` does, and return once the last checkpoint is durable.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the newest one in
                `output_dir` that is intact. Each newer one is passed over with a warning.
            *arguments: As for `transformers.Trainer.train`.
            **options: Likewise.

        Returns:
            What `transformers.Trainer.train` returns.

        Raises:
            DataLossError: The checkpoint that was named, or every one, is damaged or incomplete.
            MismatchError: The checkpoint lacks a parameter that the model trains.
            OSError: A save failed.
        """
        run, resume = Path(self.args.output_dir), resume_from_checkpoint
        self._tsckpt_run.wait()
        if (recovered := self._tsckpt_run.sweep(run)) and not resume:
            raise CheckpointError(
                f"a killed save had hidden {listing(recovered)}, which is now back; start the job "
                "again, so that it can choose whether to resume",
                path=str(run),
            )
        if resume is True:  # with no checkpoint at all, the Trainer raises its own error
            resume = str(found) if (found := self._tsckpt_run.newest_intact(run)) else True
        elif resume:
            hint = "resume_from_checkpoint=True falls back to an older one"
            self._tsckpt_run.require_intact(Path(resume), run, hint)
        if isinstance(resume, str | os.PathLike):
            self._tsckpt_loading = os.fspath(resume)
            require_adapter(self.model, self._tsckpt_loading)
        try:
            output = super().train(resume, *arguments, **options)
            self._tsckpt_run.wait()
            return output
        finally:
            self.remove_callback(_AfterCallbacks)
            self._tsckpt_run.wait_locally()
            self._tsckpt_run.deferred.free()

    def get_batch_samples(self, *arguments: Any, **options: Any) -> Any:
        """Return the next step's batches, or none if the run has resumed from its last step.

        The stock `Trainer` would take one step too many.

        Args:
            *arguments: As for `transformers.Trainer.get_batch_samples`.
            **options: Likewise.

        Returns:
            The batches, and the number of items in them.
        """
        if self.is_in_train and self.state.global_step >= self.state.max_steps > 0:
            self.control.should_training_stop = True
            return [], None
        return super().get_batch_samples(*arguments, **options)

    def _save_checkpoint(self, model: Any, trial: Any, *arguments: Any, **options: Any) -> None:
        """Run the stock save in a staging folder, and publish the result."""
        run, saves = super()._get_output_dir(trial), self._tsckpt_run
        folder = os.path.join(run, f"checkpoint-{self.state.global_step}")
        self.remove_callback(_AfterCallbacks)
        in_background = self.save_in_background and not self._needs_checkpoint_at_once()
        deferred = self._deferrable_files() if in_background else ()
        with saves.stage(Path(folder).absolute(), deferred) as checkpoint:
            self._tsckpt_save = _SaveInProgress(str(checkpoint.staging.path))
            try:
                super()._save_checkpoint(model, trial, *arguments, **options)
            finally:
                self._tsckpt_save = None
            self._point_to_best(run, checkpoint.path)
        best = self.state.best_model_checkpoint
        retention = Retention(self.args.save_total_limit, best and Path(best).name)
        if saves.publish(checkpoint, retention, in_background):
            self.add_callback(_AfterCallbacks(lambda: saves.update_checksums(checkpoint)))
        if self.args.push_to_hub:
            super()._push_from_checkpoint(folder)

    def _get_output_dir(self, trial: Any) -> Any:
        """Return the run's folder once its files are written, or during a save, the staging one."""
        if (save := self._tsckpt_save) is None:
            self._tsckpt_run.wait_locally()
            return super()._get_output_dir(trial)
        if save.has_been_asked_for:  # the stock save asks once, so a subclass may want the files
            self._tsckpt_run.deferred.write()
        save.has_been_asked_for = True
        return save.staging

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._tsckpt_save is None:  # `_save_checkpoint` pushes it once it is published
            super()._push_from_checkpoint(checkpoint_folder)

    def _load_best_model(self) -> None:
        self._tsckpt_loading = best = self.state.best_model_checkpoint
        hint = "the model keeps the weights of the last step"
        self._tsckpt_run.require_intact(Path(best), Path(self.args.output_dir), hint)
        super()._load_best_model()

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """Load the weights that the stock `Trainer` has skipped, or raise. It only logs them."""
        result = require_loaded(self.model, self._tsckpt_loading, load_result)
        super()._issue_warnings_after_load(result)

    def _deferrable_files(self) -> tuple[str, ...]:
        """Return the endings of the files that only stock code writes, and so never reads back."""

        def is_stock(method: str) -> bool:
            own = getattr(getattr(self, method, None), "__func__", None)
            return own is not None and own is getattr(transformers.Trainer, method, None)

        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            return ()
        return tuple(name for name, methods in _LARGE_FILES.items() if all(map(is_stock, methods)))

    def _point_to_best(self, run: str, staged: Path) -> None:
        """Set `best_model_checkpoint`, which the stock save looked for in the staging folder."""
        state = self.state
        best = os.path.join(run, f"checkpoint-{state.best_global_step}")
        exists = state.best_global_step == state.global_step or os.path.isdir(best)
        if state.best_global_step and exists and state.best_model_checkpoint != best:
            state.best_model_checkpoint = best
            if self.args.should_save:
                state.save_to_json(str(staged / TRAINER_STATE))

    def _needs_checkpoint_at_once(self) -> bool:
        """Return whether a subclass, a callback or the Hub may use a checkpoint right away."""
        is_overridden = type(self)._save_checkpoint is not CheckpointMixin._save_checkpoint
        callbacks = self.callback_handler.callbacks
        return is_overridden or self.args.push_to_hub or any(map(_uses_checkpoints, callbacks))


class Trainer(CheckpointMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, with the same arguments and files, whose runs survive any crash.

    Training waits only while the tensors are copied. A `checkpoint-N` appears whole or not at all,
    with checksums, and older ones are deleted only once it is durable. Resuming verifies it.

    Args:
        *arguments: As for `transformers.Trainer`.
        **options: Likewise.

    Raises:
        UnimplementedError: As for `CheckpointMixin`.

    Example:
        >>> import torch, transformers, tsckpt
        >>> config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8)
        >>> model, tokens = transformers.GPT2LMHeadModel(config), torch.arange(4)
        >>> arguments = transformers.TrainingArguments("run", max_steps=1, report_to="none")
        >>> data = [{"input_ids": tokens, "labels": tokens}]
        >>> trainer = tsckpt.transformers.Trainer(model, arguments, train_dataset=data)
    """


@dataclass
class _SaveInProgress:
    staging: str  # the folder that the Trainer is told to write in
    has_been_asked_for: bool = False


class _AfterCallbacks(transformers.TrainerCallback):  # type: ignore[misc]
    """Calls a function after the `on_save` of the other callbacks, which may change the files."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def on_save(self, *_: Any, **__: Any) -> None:
        self._function()


def _uses_checkpoints(callback: Any) -> bool:
    """Return whether a callback's `on_save` may look at the checkpoint."""
    function = getattr(callback.on_save, "__func__", callback.on_save)
    if not getattr(function, "__module__", "").startswith("transformers."):
        return True
    uploads = _UPLOADS.get(function.__qualname__.partition(".")[0])
    return uploads is None or bool(uploads(callback))
