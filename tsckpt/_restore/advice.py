"""Works out the arguments of `load` that would get past a `MismatchError`, for its message."""

import difflib
import fnmatch
import functools
import glob
import heapq
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from tsckpt._core.errors import CheckpointError, MismatchError
from tsckpt._core.text import common_start
from tsckpt._values.adaptation import Adaptation, dotted
from tsckpt._values.mismatches import Diagnosis
from tsckpt._values.object_graph import VALUE_SUFFIX

_MAX_TRIES = 8
_MAX_GLOBS = 8  # for one argument; more would be no help in a message
_SAMPLED_NAMES = 20
_MAX_CANDIDATES = 50
_MIN_RENAMED = 3  # a weight and a bias under other names are more likely a new layer

# Matches the template with those options and returns the stored tensors that they exclude.
DryRun = Callable[[Adaptation], set[str]]
_Rule = tuple[str, str]
StoredNames = Callable[[Adaptation], Collection[str]]


class _Change(NamedTuple):
    """A change of one part of a name."""

    old: str
    new: str
    is_prefix: bool
    keeps_layer: bool  # whether more stays than a last key such as "weight"


def advise(error: MismatchError, given: Adaptation, names: StoredNames, dry_run: DryRun) -> str:
    """Return a hint with arguments that pass a dry run, or "" if none are found.

    It takes several tries, since one mismatch hides another, as a name hides a dtype.
    """
    options = given._replace(strict=True)
    for _ in range(_MAX_TRIES):
        options = _loosened(options, error, names(options))
        try:
            excluded = dry_run(options)
        except MismatchError as next_error:
            error = next_error
        except CheckpointError:
            break
        else:
            return _hint(given, options, len(excluded), len(names(options)))
    return ""


def _loosened(options: Adaptation, error: MismatchError, stored: Collection[str]) -> Adaptation:
    """Return the options with what an error calls for: a rename if one helps, or else the rest."""
    causes, unused = Diagnosis.of(error)
    if rule := _find_rename(error.missing, unused, stored):
        return options._replace(rename=(*options.rename, rule))
    needed = {option for cause in causes for option in cause.options}
    resized = [cause.path or "" for cause in causes if "resize" in cause.options]
    # An object, such as an optimizer, may fit once the tensors have been dealt with.
    tensors = {*stored, *error.missing, *error.unexpected}
    causes = [cause for cause in causes if cause.path in tensors] or causes
    excluded = [cause.path or "" for cause in causes if not cause.options]
    unwanted = {*excluded, *error.missing, *error.unexpected}
    resize = _globs_for(resized, set(stored).difference(resized))
    exclude = _globs_for(excluded, set(stored) - unwanted)
    if resize is None or exclude is None:
        return options._replace(strict=False)
    return options._replace(
        exclude=(*options.exclude, *exclude),
        resize=(*options.resize, *resize),
        cast=options.cast or "cast" in needed,
        device="cpu" if "device" in needed else options.device,
    )


def _find_rename(missing: list[str], unused: list[str], stored: Collection[str]) -> _Rule | None:
    """Return the rule that turns the most unused names into missing ones, if there is a good one.

    Among equals, it is the one that changes the least text.
    """
    wanted, used = set(missing), set(stored).difference(unused)
    unused = [name.removesuffix(VALUE_SUFFIX) for name in unused]
    sample = missing[:: len(missing) // _SAMPLED_NAMES + 1]
    votes = Counter(change for name in sample for change in _changes(name, unused))
    scores = {}
    for (old, new, is_prefix, keeps_layer), _ in votes.most_common(_MAX_CANDIDATES):
        regex = re.compile("^" * is_prefix + re.escape(old))
        replacement = new.replace("\\", r"\\")
        count = sum(regex.sub(replacement, name) in wanted for name in unused)
        is_likely = count >= _MIN_RENAMED or (count and (keeps_layer or not used))
        if is_likely and not any(map(regex.search, used)):
            likeness = difflib.SequenceMatcher(None, old, new).ratio()
            scores[regex.pattern, replacement] = count, is_prefix, likeness
    return max(scores, key=scores.__getitem__, default=None)


def _changes(wanted: str, names: list[str]) -> Iterator[_Change]:
    """Yield changes that turn one of the names into `wanted`, with the longest end kept."""
    found = 0
    for start in re.finditer(r"(?<![^./])", wanted):
        new, end = wanted[: start.end()], wanted[start.end() :]
        olds = [name.removesuffix(end) for name in names if name.endswith(end)]
        olds = [old for old in olds if old[-1:] in ("", ".", "/")]
        for old in heapq.nlargest(_SAMPLED_NAMES, olds, functools.partial(common_start, new)):
            yield _Change(old, new, True, "." in end or "/" in end)
            # If a wrapper has come around each layer of a kind, name only that kind.
            if new.startswith(old) and (layer := re.search(r"[./][^./]+[./]$", old)):
                yield _Change(layer[0], layer[0] + new.removeprefix(old), False, False)
        if (found := found + bool(olds)) == 2:  # the second is for when the first takes too much
            return


def _globs_for(names: list[str], others: set[str]) -> list[str] | None:
    """Return a few globs that match the names and none of the others, or None if there are none."""
    globs, others = list[str](), set(map(dotted, others))  # a glob may match either spelling
    while names:
        if len(globs) == _MAX_GLOBS:
            return None
        name = glob.escape(names[0])
        scopes = (f"{name[: end.end()]}*" for end in re.finditer("[./]", name))
        for candidate in *scopes, re.sub(r"(?<![^./])[0-9]+(?![^./])", "*", name), name:
            regex = re.compile(fnmatch.translate(dotted(candidate)))
            matches = {one for one in names if regex.match(dotted(one))}
            if candidate == name or (len(matches) > 1 and not any(map(regex.match, others))):
                break
        globs.append(candidate)
        names = [one for one in names if one not in matches]
    return globs


def _hint(given: Adaptation, options: Adaptation, excluded: int, stored: int) -> str:
    changed = {
        name: list(new) if isinstance(new, tuple) else new
        for name, old, new in zip(Adaptation._fields, given, options, strict=True)
        if new != old and (name, new) != ("strict", True)
    }
    arguments = ", ".join(f"{name}={value!r}" for name, value in changed.items())
    loss = f", without {excluded:,} of its {stored:,} tensors" if excluded else ""
    return f"to load it anyway{loss}, pass {arguments}" if changed else ""
