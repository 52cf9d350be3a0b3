"""Decides whether a save may go on in the background.

Lightning assumes that a checkpoint exists once `save_checkpoint` returns, and tells a plug-in
nothing of who asks for it. So this looks at the call stack for what would rely on that.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch.distributed as dist

from tsckpt._storage.paths import name_of

_DEFAULT_NAME = "{epoch}-{step}"


def is_needed_at_once(path: str) -> bool:
    """Return whether Lightning relies on a checkpoint as soon as `save_checkpoint` returns."""
    if name_of(path).startswith("hpc_ckpt_"):  # SLURM is about to end the job
        return True
    for frame in _callers():
        if frame.f_globals.get("__name__", "").endswith(".async_plugin"):
            return True  # Lightning's `AsyncCheckpointIO`, which waits only for this call
        if {"self", "trainer"} <= set(frame.f_code.co_varnames):
            callback, trainer = frame.f_locals.get("self"), frame.f_locals.get("trainer")
            if _is_model_checkpoint(callback):
                return _is_needed_by(callback, trainer)
    # Only this rank could wait for the file, and any other may read it next.
    return bool(dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _is_model_checkpoint(value: Any) -> bool:
    return any(kind.__name__ == "ModelCheckpoint" for kind in type(value).__mro__)


def _is_needed_by(callback: Any, trainer: Any) -> bool:
    return (
        callback.save_last == "link"  # the link would dangle
        or any(map(_uploads_checkpoints, trainer.loggers))
        or _may_want_name_again(callback, trainer)
        or _is_ending(trainer)  # `on_train_end` often loads the best checkpoint
    )


def _uploads_checkpoints(logger: Any) -> bool:
    """Return whether a logger may look at each checkpoint right after it is saved."""
    owner = next(kind for kind in type(logger).__mro__ if "after_save_checkpoint" in vars(kind))
    if not owner.__module__.startswith(("lightning.", "pytorch_lightning.")):
        return True
    setting = getattr(logger, "_log_model", getattr(logger, "_log_model_checkpoints", True))
    return owner.__name__ != "Logger" and bool(setting)


def _may_want_name_again(callback: Any, trainer: Any) -> bool:
    """Return whether a later save may come to the same name, and need to find it taken.

    `ModelCheckpoint` then adds "-v1", but it can tell only by the file's being there.
    """
    name = callback.filename or _DEFAULT_NAME
    for other in filter(_is_model_checkpoint, trainer.checkpoint_callbacks):
        shares_names = (other.filename or _DEFAULT_NAME) == name or (
            other.save_last and callback.save_last
        )
        if other is not callback and other.dirpath == callback.dirpath and shares_names:
            return True
    if callback.save_top_k in (0, 1) or "{step" in name:  # it keeps no other, or no name repeats
        return False
    validates_once = (
        isinstance(trainer.val_check_interval, float) and trainer.val_check_interval == 1
    )
    return not ("{epoch" in name and callback.every_n_epochs and validates_once)


def _is_ending(trainer: Any) -> bool:
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    is_last_step = trainer.global_step == trainer.max_steps
    return bool(trainer.should_stop or is_last_step or (is_last_epoch and trainer.is_last_batch))
