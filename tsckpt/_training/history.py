"""Which steps a run has, going by its state file and one listing of its folder."""

import os
import re
from collections import defaultdict
from typing import NamedTuple

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._formats.tensorflow import files, state
from tsckpt._formats.tensorflow.signposts import resolve_stated
from tsckpt._storage.listing import Listing
from tsckpt._storage.paths import folder_of, join, name_of

DEFAULT_NAME = "ckpt"
_STEP = r"(?P<name>[^/\\]*?)-(?P<step>0|[1-9][0-9]{0,17})"
_STATED = re.compile(rf"{_STEP}(-\?{{5}}-of-[0-9]{{5}})?")
_FILE = re.compile(rf"{_STEP}(?P<suffix>\.index|-00000-of-[0-9]{{5}})?")
_HIDDEN = re.compile(rf"\.{_STEP}\.(?P<kind>new|again|parts)")


class Roll(NamedTuple):
    """What a state file says of the steps in its folder, whatever their names."""

    saved_at: dict[tuple[str, int], float]  # in the order of saving; 0 if the time is not known
    last_preserved: float = 0
    other_current: str | None = None  # what it names as the latest, if that is no such step
    is_edited: bool = False  # it is not as a manager writes it, with its latest step last and timed

    @classmethod
    def of(cls, stated: state.State, listing: Listing) -> "Roll":
        saved_at: dict[tuple[str, int], float] = {}
        own_folder = join(listing.folder, "")
        for path in [*stated.saved_at, stated.current]:
            plain = _STATED.fullmatch(path.removeprefix(own_folder))
            key = (plain["name"], int(plain["step"])) if plain else _step_meant_by(path, listing)
            if key:
                saved_at.pop(key, None)
                saved_at[key] = stated.saved_at.get(path, 0)
        is_last = next(reversed(stated.saved_at), None) == stated.current
        is_edited = not (is_last and stated.saved_at[stated.current])
        return cls(saved_at, stated.last_preserved, None if key else stated.current, is_edited)

    def likely_name(self) -> str | None:
        """The latest step's, unless a manager with the default name is one of several here."""
        names = [name for name, _ in self.saved_at]
        return DEFAULT_NAME if DEFAULT_NAME in names else next(reversed(names), None)


class History:
    """The steps of one name. It follows the changes that are made to its listing."""

    def __init__(self, roll: Roll, listing: Listing, name: str, is_blind: bool) -> None:
        """If the folder cannot be listed, it `is_blind`, and believes the state file."""
        self.roll, self.listing, self.name, self._is_blind = roll, listing, name, is_blind
        # The steps that retention may remove, in the order of saving.
        self.listed = {step: time for (own, step), time in roll.saved_at.items() if own == name}
        if not self.listed:
            self.listed = dict.fromkeys(self.unlisted(), 0.0)

    def has_files(self, step: int) -> bool:
        """Whether a checkpoint is there, be it listed or not, intact or not."""
        if self._is_blind:
            return step in self.listed
        return stated_name(self.listing, self.name, step) is not None

    def has(self, step: int) -> bool:
        return self.has_files(step) and (step in self.listed or step not in self.marked("new"))

    def has_remains(self, step: int) -> bool:
        base = f"{self.name}-{step}"
        return any(self.listing.starting_with(base + then) for then in ".-")

    def unlisted(self) -> list[int]:
        """Those that TensorFlow or the user has set aside for good."""
        candidates = self.listing.starting_with(f"{self.name}-")
        found = steps_by_name(self.listing, candidates, self.roll).get(self.name, set())
        return sorted(found - self.listed.keys() - self.marked("new"))

    def in_order_of_saving(self, with_lost: bool = False) -> list[int]:
        return [*self.unlisted(), *filter(lambda s: with_lost or self.has_files(s), self.listed)]

    def marked(self, kind: str) -> set[int]:
        """The steps that have a hidden file or folder with that ending."""
        matches = filter(None, map(_HIDDEN.fullmatch, self.listing.starting_with(f".{self.name}-")))
        return {int(m["step"]) for m in matches if (m["name"], m["kind"]) == (self.name, kind)}

    def lost_latest(self) -> int | None:
        """The step that was saved last, if its files are missing."""
        latest = next(reversed(self.listed), None)
        return None if latest is None or self.has_files(latest) else latest


def stated_name(listing: Listing, name: str, step: int) -> str | None:
    """What a state file calls a step, or None if it is not there. This goes by names alone."""
    base = f"{name}-{step}"
    if f"{base}.index" in listing.names or base in listing.names:
        return base
    locations = files.find_v1_shards(listing.fs, join(listing.folder, base))
    return name_of(state.stated_path(locations[0])) if locations else None


def steps_by_name(listing: Listing, file_names: list[str], but_not: Roll) -> dict[str, set[int]]:
    """The checkpoints among those files that are named like steps, and are not on the roll."""
    found: dict[str, set[int]] = defaultdict(set)
    for match in filter(None, map(_FILE.fullmatch, file_names)):
        name, step = match["name"], int(match["step"])
        if (name, step) in but_not.saved_at or name.startswith("._"):  # macOS's companion of a file
            continue
        prefix = join(listing.folder, f"{name}-{step}")
        if match["suffix"] == ".index" or files.find(listing.fs, prefix):
            found[name].add(step)
    return found


def step_in(path: str) -> int | None:
    """The number that a checkpoint's name ends with."""
    match = _STATED.fullmatch(name_of(path))
    return int(match["step"]) if match else None


def _step_meant_by(stated: str, listing: Listing) -> tuple[str, int] | None:
    """None unless `open` would take that line of the state file for a step in this folder."""
    fs, folder = listing.fs, listing.folder
    try:
        location = resolve_stated(fs, folder, stated)
    except InvalidArgumentError:  # it could mean several
        return None
    path = location.prefix if location else stated.replace("\\", "/")
    if not (match := _STATED.fullmatch(os.path.basename(path))):
        return None
    key = match["name"], int(match["step"])
    if location is None:  # a lost step, unless that would be mistaken for one that is here
        return None if stated_name(listing, *key) else key
    is_here = fs.is_within(path, folder) and fs.is_within(join(folder, "_"), folder_of(path))
    return key if is_here else None
