"""Checks a scheduler's saved state, and reorders it if its optimizer's groups have moved.

A scheduler keeps lists with one value for each group, and has no names for the groups. So it
follows the way that the groups moved when its optimizer was restored, in this call or an earlier
one.
"""

import functools
import inspect
import sys
from typing import Any, NamedTuple

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._values.handlers.pytorch.memory import is_torch_tensor
from tsckpt._values.keys import name_of_key
from tsckpt._values.saved import Cursor

# The lists in which the schedulers of PyTorch and timm keep a value for each group.
_PER_GROUP = {
    *("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs"),
    *("base_momentums", "max_momentums", "base_values"),
}

# Releases of PyTorch differ in these attributes of a scheduler, and in private ones.
_NOT_IN_EVERY_RELEASE = {"verbose", "anneal_func", "scale_fn", "mode_worse", "default_min_lr"}


class GroupOrder(NamedTuple):
    """The saved group that each of an optimizer's live groups was restored from."""

    sources: list[int | None]  # None for a group of only new parameters
    saved_count: int
    is_of_other_stages: bool = False  # the optimizer was a pipeline's, which is now split otherwise

    @property
    def is_unchanged(self) -> bool:
        return self.sources == list(range(self.saved_count))


def may_be_per_group(key: Any, value: Any, order: GroupOrder) -> bool:
    """Return whether a value is a list, array or numbered dict with an item per saved group."""
    if isinstance(value, dict):
        return value.keys() == set(range(order.saved_count))
    if type(value) not in (list, tuple):
        return getattr(value, "shape", ()) == (order.saved_count,)
    holds_states = key not in _PER_GROUP and any(isinstance(item, dict) for item in value)
    return len(value) == order.saved_count and not holds_states


def reorder_per_group(key: Any, saved: Any, live: Any, order: GroupOrder) -> Any:
    """Reorder a scheduler's value that seems to have one item for each parameter group.

    It is reordered if its key is known to be per group, or if the result equals the live value. It
    is returned unchanged if it equals the live value as it is, or is a tensor. Otherwise it raises.
    """
    if max(filter(None, order.sources), default=0) >= order.saved_count:
        raise InvalidArgumentError(
            "the pipeline stages had different numbers of parameter groups, so it has no value for "
            "some of this rank's; leave it out of into"
        )
    has_live = isinstance(live, list | tuple | dict) and len(live) == len(order.sources)
    pairs = enumerate(order.sources)  # a new group keeps its own value
    items = (live[group] if source is None else saved[source] for group, source in pairs)
    moved: Any = None
    if None not in order.sources and not isinstance(saved, list | tuple | dict):
        moved = saved[order.sources]
    elif None not in order.sources or (has_live and type(live) is type(saved)):
        moved = dict(enumerate(items)) if isinstance(saved, dict) else type(saved)(items)
    if moved is not None and (key in _PER_GROUP or repr(moved) == repr(live)):
        return moved
    if repr(saved) in (repr(live), repr(moved)) or is_torch_tensor(saved):  # such as a bias
        return saved
    raise InvalidArgumentError(
        f"its optimizer's groups have changed, and its {key!r:.100} may have a value for each"
    )


def without_functions(state: Any) -> Any:
    """Drop the function that PyTorch 2.5 leaves in a `SWALR`'s state. Its constructor sets that."""
    if type(state) is not dict:
        return state
    kept = {key: one for key, one in state.items() if key != "anneal_func" or not callable(one)}
    if isinstance(inner := kept.get("_schedulers"), list):
        kept["_schedulers"] = list(map(without_functions, inner))
    return kept


def require_same_scheduler(saved: Cursor, target: Any, live: dict[str, Any]) -> None:
    """Raise for the state of another kind of scheduler, which PyTorch would load and misuse."""
    if saved.branch is None or "optimizer" in saved.branch.children:  # a pickled scheduler
        raise InvalidArgumentError("into has a scheduler there, but no state_dict() was saved")
    own, stored = (
        {name for name in map(name_of_key, keys) if name[:1] != "_"} - _NOT_IN_EVERY_RELEASE
        for keys in (live, saved.branch.children)
    )
    missing, foreign = own - stored, stored - own
    # A program or a release of PyTorch may add attributes, but neither adds a required argument.
    if (missing and foreign) or not _required_arguments().isdisjoint(missing | foreign):
        raise InvalidArgumentError(
            f"it is the state of another kind of scheduler than {type(target).__name__}: "
            f"it has {sorted(foreign)}, and lacks {sorted(missing)}"
        )


@functools.cache
def _required_arguments() -> set[str]:
    """Return the names of the required arguments of all of PyTorch's schedulers."""
    schedulers = sys.modules["torch"].optim.lr_scheduler
    return {
        name
        for kind in vars(schedulers).values()
        if isinstance(kind, type) and issubclass(kind, schedulers.LRScheduler)
        for name, argument in inspect.signature(kind).parameters.items()
        if argument.default is argument.empty
    }
