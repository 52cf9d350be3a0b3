"""Decides whether a Trainer's `checkpoint-N` is whole, with our checksums or without."""

import json
import re
from pathlib import Path

from tsckpt._core.errors import CheckpointError
from tsckpt._formats import folder_checksums
from tsckpt._formats.scan import TRAINER_STATE
from tsckpt._storage.base import FileStat
from tsckpt._storage.connect import connect
from tsckpt.tools import verify

_SENTINEL = "checkpoint-is-incomplete.txt"  # which the Trainer's save on SIGTERM leaves, if killed
# The names of the files that a resume reads. An index stands for its shards, as `.metadata` does.
_WEIGHTS = re.compile(
    r"(.*/)?(model|pytorch_model|adapter_model)\.(safetensors|bin)(\.index\.json)?"
    r"|pytorch_model_fsdp.*(\.bin|/\.metadata)|global_step.*model_states\.pt"
)
_SHARD = re.compile(r"(pytorch_)?model-[0-9]+-of-[0-9]+\.(safetensors|bin)|.*\.distcp")
_OPTIMIZER = re.compile(r"optimizer\.(pt|bin)|optimizer_.*/\.metadata|global_step.*_states\.pt")
_RNG = re.compile(r"rng_state(_[0-9]+)?\.pth")
_SCHEDULER, _SCALER = "scheduler.pt", "scaler.pt"


def problem_in(folder: Path, holds_all_ranks: bool) -> str | None:
    """Return why a checkpoint is damaged or incomplete, or None. This reads all of it.

    `holds_all_ranks` is false if other ranks keep their files on other storage.
    """
    if not folder.is_dir():
        return "there is no such folder"
    if (problems := folder_checksums.problems_in(*connect(folder))) is not None:
        return next(map(str, problems), None)
    names = sorted(files_in(folder))
    if missing := _missing_from(names, holds_all_ranks):
        return f"it lacks {missing}"
    if _SENTINEL in names:
        return f"it has {_SENTINEL}"
    return next(filter(None, (_problem_in_file(folder, name) for name in names)), None)


def files_in(folder: Path) -> dict[str, FileStat]:
    """Return the stat of each file under a folder, by its relative name."""
    fs, _ = connect(folder)
    stats = {one.relative_to(folder).as_posix(): fs.stat(str(one)) for one in folder.rglob("*")}
    return {name: stat for name, stat in stats.items() if stat and stat.is_file}


def belongs_to_one_save(name: str) -> bool:
    """Return whether a file would mislead a resume if it stayed beside those of another save."""
    is_named = name in (_SCHEDULER, _SCALER, _SENTINEL, folder_checksums.NAME)
    return is_named or any(one.fullmatch(name) for one in (_WEIGHTS, _SHARD, _OPTIMIZER, _RNG))


def _missing_from(names: list[str], holds_all_ranks: bool) -> str | None:
    """Describe a file that the stock Trainer would have written beside those, if one is missing."""
    if TRAINER_STATE not in names:
        return TRAINER_STATE
    if not any(map(_WEIGHTS.fullmatch, names)):
        return "the model's weights"
    has_optimizer = any(map(_OPTIMIZER.fullmatch, names))
    generators = set(filter(_RNG.fullmatch, names))
    if not (has_optimizer or generators or _SCHEDULER in names):
        return None  # as `save_only_model` leaves it
    if not has_optimizer:
        return "optimizer.pt"
    if _SCHEDULER not in names and "latest" not in names:  # DeepSpeed's files hold the scheduler
        return _SCHEDULER
    if not generators:
        return "the random generators' state"
    if "rng_state.pth" in generators or not holds_all_ranks:
        return None
    expected = (f"rng_state_{rank}.pth" for rank in range(max(len(generators), 2)))
    return next((name for name in expected if name not in generators), None)


def _problem_in_file(folder: Path, name: str) -> str | None:
    path, patterns = folder / name, (_WEIGHTS, _OPTIMIZER, _RNG)
    try:
        if name in (_SCHEDULER, _SCALER) or any(one.fullmatch(name) for one in patterns):
            return next(iter(verify(path).problems), None)
        if name == TRAINER_STATE or name.endswith("config.json"):
            json.loads(path.read_bytes())
    except CheckpointError as error:
        return str(error)
    except ValueError as error:
        return f"{path}: this is not sound JSON: {error}"
    return None
