"""Makes a scheduler's values follow its optimizer's groups, when those come in another order.

A scheduler keeps lists with a value for each group, and has no names for the groups. So it goes by
how its optimizer's groups moved when that was restored, in the same call or in an earlier one.
"""

import weakref
from typing import Any, NamedTuple

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._values.adapters import pytorch

# The lists in which the schedulers of PyTorch and timm keep a value for each group.
_PER_GROUP = {
    *("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs"),
    *("base_momentums", "max_momentums", "base_values"),
}


class GroupOrder(NamedTuple):
    """Which saved group each of an optimizer's live groups was restored from."""

    sources: list[int]
    saved_count: int

    @property
    def is_unchanged(self) -> bool:
        return self.sources == list(range(self.saved_count))


# By optimizer, the order from its last restore, until it is saved again.
last_orders: weakref.WeakKeyDictionary[Any, GroupOrder] = weakref.WeakKeyDictionary()
# The optimizers whose scheduler has been restored ahead of them, and so in the saved order.
scheduled_early: weakref.WeakSet[Any] = weakref.WeakSet()


def forget(optimizer: Any) -> None:
    """Note that an optimizer has been saved, so that later checkpoints have its own order."""
    last_orders.pop(optimizer, None)
    scheduled_early.discard(optimizer)


def note_restored(optimizer: Any, order: GroupOrder | None) -> None:
    forget(optimizer)
    if order:
        last_orders[optimizer] = order


def may_go_by_group(key: Any, value: Any, order: GroupOrder) -> bool:
    """Whether a value is a list, an array or a numbered dict with as many items as saved groups."""
    if isinstance(value, dict):
        return value.keys() == set(range(order.saved_count))
    if type(value) not in (list, tuple):
        return getattr(value, "shape", ()) == (order.saved_count,)
    holds_states = key not in _PER_GROUP and any(isinstance(item, dict) for item in value)
    return len(value) == order.saved_count and not holds_states


def reordered(key: Any, saved: Any, live: Any, order: GroupOrder) -> Any:
    """Return such a value in the live order, or as it is if it proves not to go by group.

    Its key tells that, or else which of the two orders the live value has. Raises if neither does.
    """
    if isinstance(saved, dict):
        moved: Any = dict(enumerate(saved[source] for source in order.sources))
    elif isinstance(saved, list | tuple):
        moved = type(saved)(saved[source] for source in order.sources)
    else:
        moved = saved[order.sources]
    if key in _PER_GROUP or repr(moved) == repr(live):
        return moved
    if repr(saved) in (repr(live), repr(moved)) or pytorch.is_tensor(saved):  # such as a bias
        return saved
    raise InvalidArgumentError(
        f"its optimizer's groups have changed, and its {key!r:.100} may have a value for each"
    )
