"""Finds optimizer and scheduler state by a checkpoint's tree spec and tensor names.

No format marks such state, so these are heuristics. Those for PyTorch, optax and Flax are here, and
those for TensorFlow are in `tensorflow`.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._core import dtypes
from tsckpt._kernels.encoding._index import Entry
from tsckpt._values.keys import child_name
from tsckpt._values.leaf_types import is_array_leaf_type
from tsckpt._values.object_graph import GRAPH_KEY, Graph
from tsckpt._values.tree_spec import (
    Branch,
    Constant,
    Leaf,
    TreeSpec,
    drop_nodes,
    leaf_types_in,
    tensor_name,
    tensors_in,
    with_tensors,
)
from tsckpt.tools._common.plain_values import plain_value_tensors
from tsckpt.tools._optimizers import tensorflow

# "opt" may also be a model or its options, so such a key alone proves nothing.
_OPTIMIZER_KEY = re.compile(r"(\w+_)?opt(im(izer)?s?)?(_\w+)?")
_OPTAX_KEY = re.compile(r"(\w+_)?opt(im(izer)?s?)?|optim(izer)?_\w+")
_WEIGHT_KEYS = {"model", "params", "target", "_trainable_variables"}
_PYTORCH_SLOT = (
    "step|(max_)?exp_avg(_sq)?|momentum_buffer|square_avg|grad_avg|sum|exp_inf|acc_delta"
)
_OPTIMIZER_NAME = re.compile(
    rf"(^|[/.]){_OPTIMIZER_KEY.pattern}([/.][0-9]+)?[/.]state([/.].*)?[/.]({_PYTORCH_SLOT})($|[/.])"
    rf"|(^|/)state/[0-9]+/({_PYTORCH_SLOT})$"
    r"|(^|[/.])param_(groups|states)[/.]"
    r"|(^|[/._])opt(im|imizer|ax)?_states?(_\w+)?($|[/.])"
)
_SCHEDULER_NAME = re.compile(r"(^|[/.])(base_lrs|_last_lr|(\w+_)?lr_schedulers?)($|[/.])")
_SCHEDULER_KEYS = [{"last_epoch", "base_lrs"}, {"_last_lr"}, {"fin_steps", "scale"}]
# A named tuple is an optax state if it has one of these fields,
_OPTAX_FIELDS = {
    *("inner_state", "inner_states", "inner_opt_state", "base_optimizer_state", "fast_state"),
    *("sum_of_squares", "prev_updates", "diff_params_memory", "numerator_weighted", "grad_acc"),
    *("grad_sum_of_squares", "plateau_count", "previous_gradient"),
}
# or all the fields in one of these,
_OPTAX_FIELD_SUBSETS = [
    {"count", "mu"},
    {"count", "nu"},
    {"count", "v_row", "v_col"},
    {"count", "m1", "m2"},
    {"e_g", "e_x"},
    {"m", "v", "n", "g", "t"},
]
# or exactly these.
_OPTAX_EXACT_FIELDS = [{"trace"}, {"nu"}, {"mu", "nu"}]
_ADAM_KEYS = [{"count", "mu", "nu"}, {"count", "mu", "nu", "nu_max"}]
_NNX_OPTIMIZER = {"step", "opt_state"}  # its keys, apart from private attributes


class OptimizerFinder:
    """Finds the optimizer state in one checkpoint, by its tree spec, object graph and names."""

    def __init__(self, source: Checkpoint, tree_spec: Branch | None, graph: Graph | None) -> None:
        self._entries, self._graph = reader_of(source).entries, graph
        if tree_spec is None:
            # Nest the names at "/", except TensorFlow 2's keys, which do not show what owns what.
            nested = () if GRAPH_KEY in source else (name for name in source if "/" in name)
            tree_spec = with_tensors(Branch(), nested)
        self._tree_spec = tree_spec
        self._optimizers = dict(_find_outermost(tree_spec, None, self._is_optimizer))
        self._schedulers = dict(_find_outermost(tree_spec, None, _is_scheduler))

    def tensors(self) -> set[str]:
        """Return the names of the optimizers' tensors."""
        found = _tensors_under(self._optimizers)
        # Every matching name has one of these words, and `in` is far quicker than the regex.
        named = (name for name in self._entries if "state" in name or "param_groups" in name)
        found.update(filter(_OPTIMIZER_NAME.search, named))
        found -= tensorflow.weights_under_optimizer_keys(found)
        return found | tensorflow.optimizer_state(self._entries, self._graph)

    def strip(self, root: Branch) -> Branch:
        """Return the tree spec, or a filtered part of it, without the optimizers."""

        def is_dropped(node: TreeSpec, path: str) -> bool:
            is_setting = isinstance(node, Constant) and _OPTIMIZER_NAME.search(path) is not None
            return is_setting or path in self._optimizers

        return Branch() if None in self._optimizers else drop_nodes(root, is_dropped)

    def non_weights(self) -> set[str]:
        """Return the tensors that hold optimizer state, scheduler state or plain values."""
        named = (name for name in self._entries if "lr" in name)
        return {
            *self.tensors(),
            *_tensors_under(self._schedulers),
            *filter(_SCHEDULER_NAME.search, named),
            *plain_value_tensors(self._tree_spec),
        }

    def contains_constant(self, path: str) -> bool:
        """Return whether the constant at that path belongs to an optimizer or a scheduler."""
        scopes = (*self._optimizers, *self._schedulers)
        is_within = any(scope is None or path.startswith(f"{scope}/") for scope in scopes)
        return is_within or _OPTIMIZER_NAME.search(path) is not None

    def _is_optimizer(self, branch: Branch, path: str | None) -> bool:
        if _is_pytorch_optimizer(branch) or is_optax_state(branch, path, self._entries):
            return True
        if path is None:
            return False
        if "step" in branch.children and "exp_avg" in branch.children:
            return True  # Adam's state for one parameter, wherever it is in the tree
        key = path.rpartition("/")[2]
        if _OPTIMIZER_KEY.fullmatch(key) and _has_pytorch_optimizer(branch):
            return True  # a wrapper around an optimizer, including its master weights
        if "state" in path and _OPTIMIZER_NAME.search(path):
            return True
        is_named = (branch.kind == "tuple" and _OPTAX_KEY.fullmatch(key)) or path == "optimizer"
        is_named = is_named and branch.children.keys().isdisjoint(_WEIGHT_KEYS)
        return bool(is_named) and any(map(is_array_leaf_type, leaf_types_in(branch)))


def _find_outermost(
    branch: Branch, path: str | None, is_wanted: Callable[[Branch, str | None], bool]
) -> Iterator[tuple[str | None, Branch]]:
    """Yield the path and branch of each wanted container that is not inside another one."""
    if is_wanted(branch, path):
        yield path, branch
        return
    for key, child in branch.children.items():
        if isinstance(child, Branch):
            yield from _find_outermost(child, child_name(path, key), is_wanted)


def _tensors_under(branches: dict[str | None, Branch]) -> set[str]:
    return {name for path, branch in branches.items() for name in tensors_in(branch, path)}


def _is_scheduler(branch: Branch, _: str | None) -> bool:
    """Return whether a branch is the state of a PyTorch scheduler, or of Flax's loss scaling."""
    return any(branch.children.keys() >= own for own in _SCHEDULER_KEYS)


def _is_pytorch_optimizer(node: TreeSpec) -> bool:
    """Return whether a node looks like the `state_dict()` of a PyTorch optimizer.

    "state" may be absent: plain SGD's is empty, and DCP drops empty containers.
    """
    if not isinstance(node, Branch) or not isinstance(node.children.get("param_groups"), Branch):
        return False
    return len(node.children) == 1 or any(str(key).endswith("state") for key in node.children)


def _has_pytorch_optimizer(node: TreeSpec) -> bool:
    children = node.children.values() if isinstance(node, Branch) else ()
    return _is_pytorch_optimizer(node) or any(map(_has_pytorch_optimizer, children))


def is_optax_state(branch: Branch, path: str | None, entries: Mapping[str, Entry]) -> bool:
    """Return whether a branch is the state of an optax transformation, chain or NNX optimizer."""
    fields = _fields_of(branch)
    if branch.kind != "tuple":  # `to_state_dict` and `nnx.state` turn named tuples into dicts
        if "opt_state" in (keys := branch.children.keys()):
            return {key for key in keys if not str(key).startswith("_")} == _NNX_OPTIMIZER
        return keys in _ADAM_KEYS
    if not fields:
        return _is_chain(branch, path, entries)
    has_subset = any(subset <= fields for subset in _OPTAX_FIELD_SUBSETS)
    return has_subset or fields in _OPTAX_EXACT_FIELDS or not fields.isdisjoint(_OPTAX_FIELDS)


def _is_chain(branch: Branch, path: str | None, entries: Mapping[str, Entry]) -> bool:
    """Return whether a tuple holds only transformations' states, as one from `optax.chain` does."""
    links = [(child_name(path, key), child) for key, child in branch.children.items()]
    states = [(at, link) for at, link in links if isinstance(link, Branch) and link.kind == "tuple"]
    if len(states) < len(links):
        return False
    are_known = [is_optax_state(link, at, entries) for at, link in states]
    have_count = [_starts_with_count(link, at, entries) for at, link in states]
    # An optimizer ends by scaling its updates, which takes no state or only a schedule's count.
    are_trivial = [len(link.children) == n for (_, link), n in zip(states, have_count, strict=True)]
    fit = all(map(any, zip(are_known, have_count, are_trivial, strict=True)))
    return fit and (any(are_known) or (any(have_count) and len(links) > 1 and are_trivial[-1]))


def _starts_with_count(branch: Branch, path: str, entries: Mapping[str, Entry]) -> bool:
    """Return whether a tuple's first item looks like a step count, which is an int32 scalar.

    Older files do not record the field names, so the dtype and shape have to decide.
    """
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
