"""Makes a scheduler's values follow its optimizer's groups, when those come in another order.

A scheduler keeps lists with a value for each group, and has no names for the groups. So it goes by
how its optimizer's groups moved when that was restored, in the same call or in an earlier one.
"""

import weakref
from typing import Any, NamedTuple

from tsckpt._core.errors import InvalidArgumentError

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


def reordered(key: Any, saved: Any, live: Any, order: GroupOrder) -> Any:
    """Return a saved list in the live order, if it has a value for each group.

    Raises if neither its key nor the live list tells whether it has.
    """
    if len(saved) != order.saved_count:
        return saved
    moved = type(saved)(saved[source] for source in order.sources)
    if is_per_group(key) or repr(moved) == repr(live):
        return moved
    if repr(saved) in (repr(live), repr(moved)):
        return saved
    raise InvalidArgumentError(
        f"its optimizer's groups have changed, and its {key!r:.100} may have a value for each"
    )


def is_per_group(key: Any) -> bool:
    return key in _PER_GROUP
