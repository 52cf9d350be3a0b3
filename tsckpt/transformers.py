"""Hugging Face's `Trainer`, whose checkpoints are atomic, verified and saved in the background."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import transformers
from transformers.utils import is_sagemaker_mp_enabled, is_torch_xla_available

from tsckpt._core.errors import (
    InvalidArgumentError,
    InvalidArgumentMismatchError,
    UnimplementedError,
)
from tsckpt._core.text import listing
from tsckpt._core.versions import require_supported
from tsckpt._trainers.run import Retention, TrainerRun, on_all_ranks
from tsckpt._trainers.verifying import TRAINER_STATE

__all__ = ["CheckpointMixin", "Trainer"]

_PRIVATE_METHODS = (  # those that the mixin overrides
    *("_save_checkpoint", "_get_output_dir", "_push_from_checkpoint"),
    *("_load_best_model", "_issue_warnings_after_load"),
)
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
        self._tsckpt_staging: str | None = None  # during a save, where the Trainer is to write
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
        on_all_ranks(self._tsckpt_run.finish)
        self._tsckpt_run.sweep(run)
        if resume is True:  # with no checkpoint at all, the Trainer raises its own error
            resume = str(found) if (found := self._tsckpt_run.newest_intact(run)) else True
        elif resume:
            hint = "resume_from_checkpoint=True takes the newest that is"
            self._tsckpt_run.require_intact(Path(resume), run, hint)
        try:
            output = super().train(resume, *arguments, **options)
            on_all_ranks(self._tsckpt_run.finish)
            return output
        finally:
            self.remove_callback(_AfterCallbacks)
            self._tsckpt_run.finish()
            self._tsckpt_run.free()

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
        run, name = super()._get_output_dir(trial), f"checkpoint-{self.state.global_step}"
        stock_save = functools.partial(
            super()._save_checkpoint, model, trial, *arguments, **options
        )

        def write(staging_dir: Path) -> Retention:
            self._tsckpt_staging = str(staging_dir)
            try:
                stock_save()
            finally:
                self._tsckpt_staging = None
            self._point_to_best(run, staging_dir / name)
            best = self.state.best_model_checkpoint
            return Retention(self.args.save_total_limit, best and Path(best).name)

        self.remove_callback(_AfterCallbacks)
        may_defer = not (self.is_fsdp_enabled or self.is_deepspeed_enabled)  # they write their own
        in_background = self.save_in_background and not self._needs_checkpoint_at_once()
        update = self._tsckpt_run.save(Path(run, name).absolute(), write, may_defer, in_background)
        self.add_callback(_AfterCallbacks(update))
        if self.args.push_to_hub:
            super()._push_from_checkpoint(os.path.join(run, name))

    def _get_output_dir(self, trial: Any) -> Any:
        """Return the staging folder during a save. Any other caller is about to look at the run."""
        if self._tsckpt_staging:
            return self._tsckpt_staging
        self._tsckpt_run.finish()
        return super()._get_output_dir(trial)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self._tsckpt_staging:  # `_save_checkpoint` pushes it once it is published
            super()._push_from_checkpoint(checkpoint_folder)

    def _load_best_model(self) -> None:
        best, run = Path(self.state.best_model_checkpoint), Path(self.args.output_dir)
        self._tsckpt_run.require_intact(best, run, "the model keeps the weights of the last step")
        super()._load_best_model()

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """Raise where the stock `Trainer` only logs that it trains on with weights not loaded."""
        unsaved = getattr(self.model, "_keys_to_ignore_on_save", None) or ()
        absent = set(load_result.missing_keys).difference(unsaved)
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        loaded = {id(one) for name, one in parameters.items() if name not in absent}  # or tied
        trained = (name for name, one in parameters.items() if one.requires_grad)
        if missing := [name for name in trained if id(parameters[name]) not in loaded]:
            reason = f"the checkpoint lacks {listing(missing)}, which the model trains"
            if unexpected := list(load_result.unexpected_keys):
                reason += f", and the model has no place for {listing(unexpected)}"
            error = InvalidArgumentMismatchError(reason, path=self.args.output_dir)
            error.missing, error.unexpected, error.mismatched = missing, unexpected, []
            raise error
        super()._issue_warnings_after_load(load_result)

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
