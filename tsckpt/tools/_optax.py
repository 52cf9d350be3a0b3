"""Recognises the state of optax's optimizers in a checkpoint's structure."""

from collections.abc import Mapping
from typing import Any

from tsckpt._core import dtypes
from tsckpt._kernels.encoding._index import Entry
from tsckpt._values.keys import child_name
from tsckpt._values.tree_spec import Branch, Leaf, TreeSpec, tensor_name

# A named tuple is a state of optax's if it has one of these fields,
_OWN_FIELDS = {
    *("inner_state", "inner_states", "inner_opt_state", "base_optimizer_state", "fast_state"),
    *("sum_of_squares", "prev_updates", "diff_params_memory", "numerator_weighted", "grad_acc"),
    *("grad_sum_of_squares", "plateau_count", "previous_gradient"),
}
# or all the fields in one of these,
_OWN_SETS = [
    {"count", "mu"},
    {"count", "nu"},
    {"count", "v_row", "v_col"},
    {"count", "m1", "m2"},
    {"e_g", "e_x"},
    {"m", "v", "n", "g", "t"},
]
# or exactly these.
_OWN_TUPLES = [{"trace"}, {"nu"}, {"mu", "nu"}]
_ADAMS = [{"count", "mu", "nu"}, {"count", "mu", "nu", "nu_max"}]
_NNX_OPTIMIZER = {"step", "opt_state"}  # beside its private attributes


def is_optax_state(branch: Branch, path: str | None, entries: Mapping[str, Entry]) -> bool:
    """Return whether the branch is one transformation's state, a chain's, or an NNX optimizer."""
    fields = _fields_of(branch)
    if branch.kind != "tuple":  # `to_state_dict` and `nnx.state` turn named tuples into dicts
        if "opt_state" in (keys := branch.children.keys()):
            return {key for key in keys if not str(key).startswith("_")} == _NNX_OPTIMIZER
        return keys in _ADAMS
    if not fields:
        return _is_chain(branch, path, entries)
    has_own_field = not fields.isdisjoint(_OWN_FIELDS)
    return has_own_field or fields in _OWN_TUPLES or any(own <= fields for own in _OWN_SETS)


def _is_chain(branch: Branch, path: str | None, entries: Mapping[str, Entry]) -> bool:
    """Return whether a tuple holds only transformations' states, as `optax.chain` makes one."""
    links = [(child_name(path, key), child) for key, child in branch.children.items()]
    states = [(at, link) for at, link in links if isinstance(link, Branch) and link.kind == "tuple"]
    if len(states) < len(links):
        return False
    are_known = [is_optax_state(link, at, entries) for at, link in states]
    are_counted = [_begins_with_a_count(link, at, entries) for at, link in states]
    # An optimizer ends by scaling its updates, which takes no state or only a schedule's count.
    are_bare = [len(link.children) == n for (_, link), n in zip(states, are_counted, strict=True)]
    fit = all(map(any, zip(are_known, are_counted, are_bare, strict=True)))
    return fit and (any(are_known) or (any(are_counted) and len(links) > 1 and are_bare[-1]))


def _begins_with_a_count(branch: Branch, path: str, entries: Mapping[str, Entry]) -> bool:
    """Return whether the first item is an int32 scalar. Older files have no fields to go by."""
    if not branch.children or _fields_of(branch) - {"count", "ema", "rng_key"}:
        return False
    key = next(iter(branch.children))
    first: TreeSpec = branch.children[key]
    entry = (
        entries.get(tensor_name(first, child_name(path, key))) if isinstance(first, Leaf) else None
    )
    return entry is not None and (entry.dtype, entry.shape) == (dtypes.BY_NAME["int32"].code, ())


def _fields_of(branch: Branch) -> set[Any]:
    return set(branch.fields or ())
