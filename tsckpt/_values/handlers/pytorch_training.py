"""The handler for PyTorch's optimizers, and for wrappers, schedulers and trainers that hold one."""

import functools
import inspect
import sys
from typing import Any

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._values.changes import Load, Undo
from tsckpt._values.handlers import pytorch_groups
from tsckpt._values.handlers.objects import STATE_CHECK, Objects, is_stateful
from tsckpt._values.handlers.pytorch_holders import Holder, wrapped_by
from tsckpt._values.handlers.pytorch_optimizers import STATE_KEYS, OptimizerState
from tsckpt._values.keys import name_of_key
from tsckpt._values.restoring import Restore
from tsckpt._values.saved import Saved

# Releases of PyTorch differ in these attributes of a scheduler, and in private ones.
_NOT_IN_EVERY_RELEASE = {"verbose", "anneal_func", "scale_fn", "mode_worse", "default_min_lr"}


class TrainingObjects(Objects):
    """In a program that uses PyTorch, any stateful object may hold optimizers.

    Their states then go by name, and the object's values for each group follow the groups.
    """

    def accepts(self, value: Any) -> bool:
        has_torch = sys.modules.get("torch.optim") is not None
        return has_torch and is_stateful(value) and not hasattr(value, STATE_CHECK)

    def state_of(self, target: Any) -> Any:
        return Holder(target).marked(target.state_dict)

    def may_refuse(self, target: Any) -> bool:
        optim = sys.modules["torch"].optim
        checked = optim.Optimizer.load_state_dict, optim.lr_scheduler.LRScheduler.load_state_dict
        hooks = (
            getattr(target, f"_optimizer_load_state_dict_{n}_hooks", ()) for n in ("pre", "post")
        )
        return type(target).load_state_dict not in checked or any(hooks)

    def plan_load(self, restore: Restore, saved: Saved, target: Any) -> None:
        holder, optimizer = Holder(target), _optimizer_for(saved, target)
        if optimizer is None:
            live = holder.marked(target.state_dict)
            self.compare_keys(restore, saved, target, live)
            built = restore.build(saved, live)
            state = restore.checked(
                saved, lambda: holder.with_groups_followed(restore, built(), live)
            )
            back_up = functools.partial(self.back_up, restore, target)
        else:  # some optimizers refuse `state_dict()` until they are consolidated
            live = OptimizerState(optimizer, {})
            state = restore.checked(saved, restore.build(saved, live))
            restore.checked(saved, lambda: _require_no_early_scheduler(restore, optimizer))
            back_up = functools.partial(_back_up_optimizer, holder, target)

        def run() -> None:
            target.load_state_dict(state())
            holder.finish_load(restore, state(), live)

        restore.changes.loads.append(Load(saved.path, run, back_up, self.may_refuse(target)))

    def compare_keys(self, restore: Restore, saved: Saved, target: Any, live: Any) -> None:
        """Refuse the state of another kind of scheduler, which PyTorch would take and misuse."""
        is_scheduler = isinstance(target, sys.modules["torch"].optim.lr_scheduler.LRScheduler)
        is_stock = type(target).load_state_dict.__module__.startswith("torch.optim.")
        if not (is_scheduler and is_stock and isinstance(live, dict)):
            super().compare_keys(restore, saved, target, live)
            return
        if saved.branch is None or "optimizer" in saved.branch.children:  # as a pickled one has
            raise InvalidArgumentError("into has a scheduler there, but no state_dict() was saved")
        own, stored = (
            {name for name in map(name_of_key, keys) if name[:1] != "_"} - _NOT_IN_EVERY_RELEASE
            for keys in (live, saved.branch.children)
        )
        missing, foreign = own - stored, stored - own
        # A program may add attributes, and a release too, but neither adds a required argument.
        if (missing and foreign) or not _required_arguments().isdisjoint(missing | foreign):
            raise InvalidArgumentError(
                f"it is the state of another kind of scheduler than {type(target).__name__}: "
                f"it has {sorted(foreign)}, and lacks {sorted(missing)}"
            )


@functools.cache
def _required_arguments() -> set[str]:
    """Return the names of the arguments without a default, of all of PyTorch's schedulers."""
    schedulers = sys.modules["torch"].optim.lr_scheduler
    return {
        name
        for kind in vars(schedulers).values()
        if isinstance(kind, type) and issubclass(kind, schedulers.LRScheduler)
        for name, argument in inspect.signature(kind).parameters.items()
        if argument.default is argument.empty
    }


def _optimizer_for(saved: Saved, target: Any) -> Any:
    """Return the optimizer whose state is all that the target is to take, or else None."""
    if type(target).state_dict is sys.modules["torch"].optim.Optimizer.state_dict:
        return target
    keys = set(saved.branch.children) if saved.branch else set()
    return wrapped_by(target) if "param_groups" in keys and keys <= STATE_KEYS else None


def _back_up_optimizer(holder: Holder, target: Any) -> Undo:
    """Back up an optimizer or its wrapper, which may keep references to the state and groups."""
    undo, attributes = holder.back_up(), getattr(target, "__dict__", {})
    old = dict(attributes)
    return lambda: (undo(), attributes.update(old))


def _require_no_early_scheduler(restore: Restore, optimizer: Any) -> None:
    order = restore.group_orders.get(id(optimizer))
    if order and not order.is_unchanged and optimizer in pytorch_groups.scheduled_early:
        raise InvalidArgumentError(
            "its groups have changed, and its scheduler has been restored in their old order; "
            "restore the scheduler with the optimizer, or after it"
        )
