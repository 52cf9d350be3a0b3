"""Names an optimizer's parameters, and pairs saved parameters with live ones by those names.

PyTorch identifies them only by position, which changes if a program reorders or regroups them.
There are three kinds of name:

    model/fc.weight    a path in the state that the optimizer is saved or restored with
    fc.weight          relative to some module, as in `param_names` and in DCP
    model:fc.weight    relative to a module outside the state, which was last known as "model"
"""

import gc
import re
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeAlias

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.text import listing
from tsckpt._values.handlers.pytorch import memory
from tsckpt._values.handlers.pytorch.memory import is_torch_tensor

COMPILED = "_orig_mod"  # where the wrapper of `torch.compile` keeps its module
# (Python module, wrapper class) -> the attribute that holds the wrapped module.
_WRAPPERS = {
    ("torch._dynamo.eval_frame", "OptimizedModule"): COMPILED,
    ("torch.nn.parallel", "DistributedDataParallel"): "module",
    ("torch.nn.parallel", "DataParallel"): "module",
}
_HIDDEN_SCOPES = {"_checkpoint_wrapped_module", "_fsdp_wrapped_module"}  # absent from state dicts

Names: TypeAlias = tuple[str, ...]  # of one parameter; a tied parameter has several

# The modules that were saved or restored, with their last known paths. They name the parameters of
# an optimizer in a separate call. Modules are hashable, as `named_modules` keeps a set of them.
_labels: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()

_Unpaired: TypeAlias = dict[int, Names]  # by position in the optimizer
_Normalizer: TypeAlias = Callable[[Names], set[str]]


# Parameter names within a module.


def is_module(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


class Unwrapper:
    """Removes from a module's keys the parts that `torch.compile` and data parallelism add.

    It is built from the result of `named_modules`, and is false if the module has no wrappers.
    """

    def __init__(self, modules: Iterable[tuple[str, Any]]) -> None:
        attributes = {
            getattr(sys.modules[home], name): attribute
            for (home, name), attribute in _WRAPPERS.items()
            if sys.modules.get(home)
        }
        wrappers = tuple(attributes)
        self._wrapped = {
            (*_visible(path), attribute)
            for path, inner in modules
            if isinstance(inner, wrappers)
            for kind, attribute in attributes.items()
            if isinstance(inner, kind)
        }

    def __bool__(self) -> bool:
        return bool(self._wrapped)

    def unwrap(self, key: str) -> str:
        if not self._wrapped:
            return key
        names = tuple(key.split("."))
        return ".".join(name for i, name in enumerate(names) if names[: i + 1] not in self._wrapped)


def scope_of(path: str) -> str:
    """Return the prefix of a submodule's state dict keys, given its path in `named_modules`."""
    if "_wrapped_module" in path:
        path = ".".join(_visible(path))
    return path and f"{path}."


def without_wrappers(name: str) -> str:
    """Remove every part of a parameter's name that could be a wrapper's, for an unknown module."""
    return ".".join(part for part in _visible(name) if part not in _WRAPPERS.values())


def _visible(path: str) -> list[str]:
    """Return the parts of a dotted path that appear in state dict keys."""
    return [name for name in path.split(".") if name and name not in _HIDDEN_SCOPES]


# Finding the names of an optimizer's parameters.


def is_param_group(group: Any) -> bool:
    """Return whether a value looks like an item of `param_groups` in an optimizer's state dict."""
    keys = group.get("params") if isinstance(group, dict) else None
    return isinstance(keys, list) and all(isinstance(key, int | str) for key in keys)


def group_sizes(groups: Any) -> list[int]:
    return [len(group["params"]) for group in groups]


def parameter_keys(groups: Any) -> list[Any]:
    """Return the keys, usually numbers, by which a state dict's groups list their parameters."""
    return [key for group in groups for key in group["params"]]


def remember_module(module: Any, label: str | None = None) -> None:
    """Record a module, and its path if known, to name an optimizer's parameters in later calls."""
    _labels[module] = label or _labels.get(module)


def remembered_modules() -> list[Any]:
    return list(_labels)


def all_modules() -> list[Any]:
    """Return every module in the process. This is slow, as it scans all Python objects."""
    kind = sys.modules["torch"].nn.Module
    found = (value for value in gc.get_objects() if issubclass(type(value), kind))
    return [module for module in found if "_modules" in vars(module)]  # skip half-built ones


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def names_in_state(parameters: list[Any], state: Iterable[tuple[str | None, Any]]) -> list[Names]:
    """Return the paths of each parameter, among the modules and tensors of a state."""
    paths: dict[int, dict[str, None]] = {id(parameter): {} for parameter in parameters}
    tensors = {}
    for path, value in state:
        if is_torch_tensor(value):
            tensors[path] = value
        elif is_module(value):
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


def names_in_modules(parameters: list[Any], modules: list[Any]) -> Iterator[list[Names]]:
    """Yield, for each module that holds any of the parameters, its names for each of them."""
    wanted = set(map(id, parameters))
    for module in modules:
        names: dict[int, Names] = {}
        label = _labels.get(module)
        for name, parameter in _named_parameters(module):
            if id(parameter) in wanted:
                labelled = [f"{label.replace('/', ':')}:{name}"] if label else []
                names[id(parameter)] = (*names.get(id(parameter), ()), name, *labelled)
        if names:
            yield [names.get(id(parameter), ()) for parameter in parameters]


def _named_parameters(module: Any) -> Iterator[tuple[str, Any]]:
    """Yield a module's parameters under all their names, without the wrappers' parts."""
    modules = list(module.named_modules(remove_duplicate=False))
    unwrapper = Unwrapper(modules)
    for path, inner in modules:
        if inner._parameters:
            scope = unwrapper.unwrap(scope_of(path))
            yield from ((scope + key, one) for key, one in inner._parameters.items())


def _address(tensor: Any) -> int:
    """Return a number that is cheap to compute, and equal for tensors with the same identity."""
    local = getattr(tensor, "_local_tensor", tensor)
    return id(tensor) if memory.why_not_plain(local) else memory.address_of(local) or id(tensor)


def _identity(tensor: Any) -> Any:
    return memory.local_shards(tensor).identity or id(tensor)


def names_in_groups(groups: list[dict[str, Any]]) -> list[Names]:
    """Return each parameter's names in the groups: from `param_names`, or DCP's string keys."""
    names: list[Names] = []
    for group in groups:
        listed = group.get("param_names")
        if not isinstance(listed, list | tuple) or len(listed) != len(group["params"]):
            listed = [None] * len(group["params"])
        pairs = zip(group["params"], listed, strict=True)
        names += (tuple(name for name in pair if isinstance(name, str)) for pair in pairs)
    return names


def merge_names(first: list[Names], *others: list[Names]) -> list[Names]:
    """Return, for each parameter, the union of its names in all the lists."""
    return [tuple(dict.fromkeys(sum(names, ()))) for names in zip(first, *others, strict=True)]


def fill_missing_names(names: list[Names], *others: list[Names]) -> list[Names]:
    """Return `names`, with those from the other lists for each parameter that has none."""
    return [own or more for own, more in zip(names, merge_names(names, *others), strict=True)]


# Pairing saved parameters with live ones.


class DifferentSetsError(InvalidArgumentError):
    """Two optimizers have different parameters. `saved` and `live` have the unpaired positions."""

    saved: list[int]
    live: list[int]


def pair_by_name(
    saved: list[Names], live: list[Names], renamed: Collection[str | None], may_be_subset: bool
) -> list[int] | None:
    """Return the saved position of each live parameter, or None if the names decide nothing.

    Names are compared in three forms, from the strictest to the loosest. The remaining parameters
    are paired by position only if one side has no names for them. `renamed` has the paths of live
    parameters that the checkpoint lacks, and that a load hook may derive from others.

    Raises `InvalidArgumentError` if the two are different sets of parameters, unless the live ones
    are a subset and `may_be_subset`.
    """
    found: dict[int, int] = {}
    old, new = dict(enumerate(saved)), dict(enumerate(live))

    def take(pairs: dict[int, int]) -> bool:
        for own, other in pairs.items():
            found[own] = other
            del new[own], old[other]
        return bool(pairs)

    for normalize in _paths, _relative, _unwrapped:
        while take(_pairs_by(normalize, old, new)):  # each pair can make other names unique
            pass
    if new and all(not _paths(names).isdisjoint(renamed) for names in new.values()):
        take(_pairs_of_renamed(old, new))
    have_names = bool(_unique(old, set)) and any(new.values())
    if not found and not have_names:
        return None
    if new or not may_be_subset:
        if have_names or len(old) != len(new):
            raise _different_sets(old, new)
        take(dict(zip(new, old, strict=True)))
    return [found[position] for position in range(len(live))]


def share_a_name(saved: list[Names], live: list[Names]) -> bool:
    """Return whether any saved and live parameter have a name in common, in the loosest form."""
    names = {name for one in saved for name in _unwrapped(one)}
    return any(not names.isdisjoint(_unwrapped(one)) for one in live)


def _pairs_by(normalize: _Normalizer, saved: _Unpaired, live: _Unpaired) -> dict[int, int]:
    """Map live to saved positions, for parameters with a shared name unique on both sides."""
    old, new = _unique(saved, normalize), _unique(live, normalize)
    pairs = {(new[name], old[name]) for name in new.keys() & old.keys()}
    if normalize is not _paths:  # "teacher/fc.weight" is not "student/fc.weight"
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
    """Pair by position within each submodule, as when a hook renames `weight_g` and `weight_v`."""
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


def _unique(parameters: _Unpaired, normalize: _Normalizer) -> dict[str, int]:
    """Return the position for each name that only one parameter has."""
    normalized = {position: normalize(names) for position, names in parameters.items()}
    counts = Counter(name for names in normalized.values() for name in names)
    return {name: at for at, names in normalized.items() for name in names if counts[name] == 1}


def _paths(names: Names) -> set[str]:
    """Return the names that are paths in the state. This is the strictest form."""
    return {name for name in names if "/" in name}


def _relative(names: Names) -> set[str]:
    """Return the names relative to their modules, both with and without the module's label."""
    return {one for name in names for one in (name.rpartition("/")[2], name.replace("/", ":"))}


def _unwrapped(names: Names) -> set[str]:
    """Return the relative names without any wrappers' parts. This is the loosest form."""
    return set(map(without_wrappers, _relative(names)))


def _different_sets(saved: _Unpaired, live: _Unpaired) -> InvalidArgumentError:
    """Return the error for the parameters that could not be paired."""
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
    error = DifferentSetsError(f"the optimizers have different parameters: {', and '.join(sides)}")
    error.saved, error.live = list(saved), list(live)
    return error
