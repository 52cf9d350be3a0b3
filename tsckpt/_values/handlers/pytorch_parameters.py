"""Names an optimizer's parameters, and pairs the saved ones with the live ones by those names.

A name with a "/", such as "model/fc.weight", is a path in the state. One without is relative to a
module that is not known, as are those from `param_names` and from DCP.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.text import listing
from tsckpt._values.adapters import pytorch, pytorch_modules, pytorch_shards

Names: TypeAlias = tuple[str, ...]  # of one parameter; a tied one has several

# The modules that were saved or restored, for an optimizer that comes in a call of its own.
_known_modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def remember(module: Any) -> None:
    _known_modules[id(module)] = module


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def names_in_state(parameters: list[Any], state: Iterable[tuple[str | None, Any]]) -> list[Names]:
    """Return the paths of each parameter, among the modules and tensors of a state."""
    paths: dict[int, dict[str, None]] = {id(parameter): {} for parameter in parameters}
    tensors = {}
    for path, value in state:
        if pytorch.is_tensor(value):
            tensors[path] = value
        elif pytorch_modules.is_module(value):
            for name, parameter in _named_parameters(value):
                paths.get(id(parameter), {})[name if path is None else f"{path}/{name}"] = None
    # A `state_dict()` has other tensor objects than its module, but the same memory.
    known = {path for own in paths.values() for path in own}
    tensors = {path: tensor for path, tensor in tensors.items() if path not in known}
    by_address: dict[int, list[Any]] = defaultdict(list)
    for parameter in parameters if tensors else ():
        by_address[_address(parameter)].append(parameter)
    for path, tensor in tensors.items():
        for parameter in by_address.get(_address(tensor), ()):
            if path and _identity(tensor) == _identity(parameter):
                paths[id(parameter)][path] = None
    return [tuple(paths[id(parameter)]) for parameter in parameters]


def remembered_names(parameters: list[Any]) -> list[Names]:
    """Return the names of each parameter in the modules that earlier calls have seen."""
    names: dict[int, list[str]] = defaultdict(list)
    for module in list(_known_modules.values()):
        for name, parameter in _named_parameters(module):
            names[id(parameter)].append(name)
    return [tuple(sorted(set(names[id(one)]))) for one in parameters]


def _named_parameters(module: Any) -> Iterator[tuple[str, Any]]:
    modules = list(module.named_modules(remove_duplicate=False))
    bare = pytorch_modules.BareNames(modules)
    for path, inner in modules:
        if inner._parameters:
            scope = bare.of(pytorch_modules.scope_of(path))
            yield from ((scope + key, one) for key, one in inner._parameters.items())


def _address(tensor: Any) -> int:
    """Return a number that is quick to get, and equal for tensors with the same identity."""
    local = getattr(tensor, "_local_tensor", tensor)
    return id(tensor) if pytorch.oddity(local) else pytorch.address_of(local) or id(tensor)


def _identity(tensor: Any) -> Any:
    return pytorch_shards.localise(tensor).identity or id(tensor)


def given_names(groups: list[dict[str, Any]]) -> list[Names]:
    """Return the names that groups have for their parameters, as `param_names` or as DCP's keys."""
    names: list[Names] = []
    for group in groups:
        listed = group.get("param_names")
        if not isinstance(listed, list | tuple) or len(listed) != len(group["params"]):
            listed = [None] * len(group["params"])
        pairs = zip(group["params"], listed, strict=True)
        names += (tuple(name for name in pair if isinstance(name, str)) for pair in pairs)
    return names


def joined(*sources: Sequence[Names]) -> list[Names]:
    return [sum(names, ()) for names in zip(*sources, strict=True)]


def share_a_name(saved: list[Names], live: list[Names]) -> bool:
    names = {name for one in saved for name in _unwrapped(one)}
    return any(not names.isdisjoint(_unwrapped(one)) for one in live)


def pair(saved: list[Names], live: list[Names]) -> list[int] | None:
    """Return the position among the saved parameters of each live one, or None if no names tell.

    Raises if the two are different sets of parameters.
    """
    found: dict[int, int] = {}
    for spell in _paths, _relative, _unwrapped:
        _pair_by(spell, saved, live, found)
    taken = set(found.values())
    saved_rest = [i for i in range(len(saved)) if i not in taken]
    live_rest = [i for i in range(len(live)) if i not in found]
    rests = [saved[i] for i in saved_rest], [live[i] for i in live_rest]
    if not found and not all(map(_has_telling_names, rests)):
        return None
    if (
        len(saved_rest) != len(live_rest)
        or all(map(_has_telling_names, rests))
        or _are_paths(*rests)
    ):
        raise _different_sets(*rests)
    found.update(zip(live_rest, saved_rest, strict=True))  # parameters that no module holds
    return [found[i] for i in range(len(live))]


def _pair_by(
    spell: Callable[[Names], set[str]], saved: list[Names], live: list[Names], found: dict[int, int]
) -> None:
    """Add the pairs that have a name in common which no other parameter on either side has."""
    taken = set(found.values())
    owners = _owners({i: spell(names) for i, names in enumerate(saved) if i not in taken})
    own = _owners({i: spell(names) for i, names in enumerate(live) if i not in found})
    pairs = {
        (own[name], owners[name])
        for name in own.keys() & owners.keys()
        # Two paths that differ are two parameters, however alike they end.
        if spell is _paths or not (_paths(live[own[name]]) and _paths(saved[owners[name]]))
    }
    for side, kind in enumerate(("in into, but were not", "when they were saved, but are not")):
        for number, count in Counter(one[side] for one in pairs).items():
            if count > 1:
                names = listing(list((live, saved)[side][number]))
                raise InvalidArgumentError(
                    f"the parameters {names} are tied {kind} on the other side"
                )
    found.update(pairs)


def _owners(names: dict[int, set[str]]) -> dict[str, int]:
    counts = Counter(name for own in names.values() for name in own)
    return {name: i for i, own in names.items() for name in own if counts[name] == 1}


def _paths(names: Names) -> set[str]:
    return {name for name in names if "/" in name}


def _relative(names: Names) -> set[str]:
    return {name.rpartition("/")[2] for name in names}


def _unwrapped(names: Names) -> set[str]:
    return set(map(pytorch_modules.without_wrappers, _relative(names)))


def _has_telling_names(parameters: list[Names]) -> bool:
    """Whether any has a name that the others lack."""
    return bool(_owners(dict(enumerate(map(set, parameters)))))


def _are_paths(saved: list[Names], live: list[Names]) -> bool:
    return any(map(_paths, saved)) and any(map(_paths, live))


def _different_sets(saved: list[Names], live: list[Names]) -> InvalidArgumentError:
    sides = [
        f"only {whose} has {listing([names[0] if names else '(no name)' for names in parameters])}"
        for whose, parameters in (("the saved one", saved), ("the one in into", live))
        if parameters
    ]
    return InvalidArgumentError(f"the optimizers have different parameters: {', and '.join(sides)}")
