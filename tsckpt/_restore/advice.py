"""Works out the arguments of `load` that would get past a `MismatchError`, for its message."""

import fnmatch
import glob
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator

from tsckpt._core.errors import CheckpointError, MismatchError
from tsckpt._values.adaptation import Adaptation, dotted
from tsckpt._values.mismatches import Diagnosis
from tsckpt._values.object_graph import VALUE_SUFFIX

_MAX_TRIES = 6
_MAX_GLOBS = 8  # for one argument; more would be no help in a message
_SAMPLED_NAMES = 20
_MIN_RENAMED = 3  # a weight and a bias under other names are more likely a new layer

# Matches the template with those options and changes nothing. Raises as a restore would.
DryRun = Callable[[Adaptation], None]
StoredNames = Callable[[Adaptation], Collection[str]]


def advise(error: MismatchError, given: Adaptation, names: StoredNames, dry_run: DryRun) -> str:
    """Return a hint with arguments that pass a dry run, or "" if none are found.

    It takes several tries, since one mismatch hides another, as a name hides a dtype.
    """
    options = given._replace(strict=True)
    for _ in range(_MAX_TRIES):
        options = _loosened(options, error, names(options))
        try:
            dry_run(options)
        except MismatchError as next_error:
            error = next_error
        except CheckpointError:
            break
        else:
            return _hint(given, options)
    return ""


def _loosened(options: Adaptation, error: MismatchError, stored: Collection[str]) -> Adaptation:
    """Return the options with what an error calls for: a rename if one helps, or else the rest."""
    causes, unused = Diagnosis.of(error)
    if rule := _find_rename(error.missing, unused, stored):
        return options._replace(rename=(*options.rename, rule))
    needed = {option for cause in causes for option in cause.options}
    resized = [cause.path or "" for cause in causes if "resize" in cause.options]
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


def _find_rename(
    missing: list[str], unused: list[str], stored: Collection[str]
) -> tuple[str, str] | None:
    """Return the change of prefix that turns the most unused names into missing ones, if any."""
    wanted, used = set(missing), set(stored).difference(unused)
    unused = [name.removesuffix(VALUE_SUFFIX) for name in unused]
    sample = missing[:: len(missing) // _SAMPLED_NAMES + 1]
    votes = Counter(pair for name in sample for pair in _prefix_changes(name, unused))
    best, most = None, _MIN_RENAMED - 1 if used else 0
    for (old, new), _ in votes.most_common(_SAMPLED_NAMES):
        renamed = (new + name.removeprefix(old) for name in unused if name.startswith(old))
        count = sum(name in wanted for name in renamed)
        if count > most and not any(name.startswith(old) for name in used):
            best, most = (f"^{re.escape(old)}", new.replace("\\", r"\\")), count
    return best


def _prefix_changes(wanted: str, names: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the (old, new) prefixes that turn one of the names into `wanted`, shortest first."""
    found = 0
    for start in re.finditer(r"(?<![^./])", wanted):
        new, end = wanted[: start.end()], wanted[start.end() :]
        olds = [name.removesuffix(end) for name in names if name.endswith(end)]
        if olds := [old for old in olds if old[-1:] in ("", ".", "/")]:
            yield from ((old, new) for old in olds[:_SAMPLED_NAMES])
            if (found := found + 1) == 2:  # the second is for when the first takes too much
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


def _hint(given: Adaptation, options: Adaptation) -> str:
    changed = {
        name: list(new) if isinstance(new, tuple) else new
        for name, old, new in zip(Adaptation._fields, given, options, strict=True)
        if new != old and (name, new) != ("strict", True)
    }
    arguments = ", ".join(f"{name}={value!r}" for name, value in changed.items())
    choice = " (or exclude what is not to be resized)" if "resize" in changed else ""
    return f"if that is as you intend, pass {arguments}{choice}" if changed else ""
