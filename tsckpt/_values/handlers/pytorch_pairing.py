"""Pairs a saved optimizer's parameters with a live one's, by their names."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import TypeAlias

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.text import listing
from tsckpt._values.adapters.pytorch_modules import without_wrappers
from tsckpt._values.handlers.pytorch_parameters import Names

_Unpaired: TypeAlias = dict[int, Names]  # by position in the optimizer
_Spelling: TypeAlias = Callable[[Names], set[str]]


def pair(
    saved: list[Names], live: list[Names], renamed: Collection[str | None]
) -> list[int] | None:
    """Return the position among the saved parameters of each live one, or None if no names tell.

    Names are compared from the strictest spelling to the loosest. Parameters that are left go by
    position only if one side has no names for them. `renamed` has the paths of live parameters that
    the checkpoint lacks, and that a load hook may make from others.

    Raises `InvalidArgumentError` if the two are different sets of parameters.
    """
    found: dict[int, int] = {}
    old, new = dict(enumerate(saved)), dict(enumerate(live))

    def take(pairs: dict[int, int]) -> bool:
        for own, other in pairs.items():
            found[own] = other
            del new[own], old[other]
        return bool(pairs)

    for spell in _paths, _relative, _unwrapped:
        while take(_pairs_by(spell, old, new)):  # a pair less can make another name unique
            pass
    if new and all(not _paths(names).isdisjoint(renamed) for names in new.values()):
        take(_pairs_of_renamed(old, new))
    have_names = bool(_unique(old, set)) and any(new.values())
    if not found and not have_names:
        return None
    if have_names or len(old) != len(new):
        raise _different_sets(old, new)
    take(dict(zip(new, old, strict=True)))
    return [found[position] for position in range(len(live))]


def share_a_name(saved: list[Names], live: list[Names]) -> bool:
    names = {name for one in saved for name in _unwrapped(one)}
    return any(not names.isdisjoint(_unwrapped(one)) for one in live)


def _pairs_by(spell: _Spelling, saved: _Unpaired, live: _Unpaired) -> dict[int, int]:
    """Return the pairs with a name in common that no other parameter has, on either side."""
    old, new = _unique(saved, spell), _unique(live, spell)
    pairs = {(new[name], old[name]) for name in new.keys() & old.keys()}
    if spell is not _paths:  # "teacher/fc.weight" is not "student/fc.weight"
        pairs = {(a, b) for a, b in pairs if not (_paths(live[a]) and _paths(saved[b]))}
    for side, parameters, fault in (
        (0, live, "are tied in into, but were saved as separate parameters"),
        (1, saved, "were saved as one tied parameter, but are separate in into"),
    ):
        for position, count in Counter(one[side] for one in pairs).items():
            if count > 1:
                raise InvalidArgumentError(f"{listing(list(parameters[position]))} {fault}")
    return dict(pairs)


def _pairs_of_renamed(saved: _Unpaired, live: _Unpaired) -> dict[int, int]:
    """Pair by position within one submodule, as `weight_g` and `weight_v` go to their new names."""
    old, new = _by_nearest_scope(saved, live), _by_nearest_scope(live, saved)
    pairs: dict[int, int] = {}
    for scope, positions in old.items():
        parents = {saved[position][0].rpartition(".")[0] for position in positions}
        if len(parents) == 1 and len(positions) == len(new[scope]):
            pairs.update(zip(new[scope], positions, strict=True))
    return pairs


def _by_nearest_scope(parameters: _Unpaired, others: _Unpaired) -> dict[str, list[int]]:
    """Group parameters by the longest scope that their first name shares with one of the others."""
    groups = defaultdict(list)
    for position, (name, *_) in ((at, names) for at, names in parameters.items() if names):
        scopes = (name[: end.end()] for end in re.finditer(r"^|[./]", name))
        shared = [s for s in scopes if any(o and o[0].startswith(s) for o in others.values())]
        groups[max(shared, key=len, default="")].append(position)
    return groups


def _unique(parameters: _Unpaired, spell: _Spelling) -> dict[str, int]:
    """Return the position for each name that only one parameter has."""
    spelt = {position: spell(names) for position, names in parameters.items()}
    counts = Counter(name for names in spelt.values() for name in names)
    return {name: at for at, names in spelt.items() for name in names if counts[name] == 1}


def _paths(names: Names) -> set[str]:
    return {name for name in names if "/" in name}


def _relative(names: Names) -> set[str]:
    return {one for name in names for one in (name.rpartition("/")[2], name.replace("/", ":"))}


def _unwrapped(names: Names) -> set[str]:
    return set(map(without_wrappers, _relative(names)))


def _different_sets(saved: _Unpaired, live: _Unpaired) -> InvalidArgumentError:
    old, new = (
        [names[0] if names else "(no name)" for names in side.values()] for side in (saved, live)
    )
    if live and not _unique(live, set) and any(live.values()):
        return InvalidArgumentError(
            f"nothing tells which of its parameters are {listing(old)}; put their modules in into"
        )
    sides = [
        f"only {whose} has {listing(names)}"
        for whose, names in (("the saved one", old), ("the one in into", new))
        if names
    ]
    return InvalidArgumentError(f"the optimizers have different parameters: {', and '.join(sides)}")
