"""The state of a process's global random generators, and the handler that restores it by rank."""

import random
import sys
from typing import Any

import numpy as np

from tsckpt._core.collective import call_rank
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._values.handlers.objects import (
    GeneratorHandler,
    NumpyRandomStates,
    Objects,
    PythonGenerators,
)
from tsckpt._values.handlers.pytorch.tensors import Generators
from tsckpt._values.read_queue import Thunk
from tsckpt._values.restoring import Restore
from tsckpt._values.saved import Cursor

_RANK_KEY = "rank "


class GlobalGenerators:
    """The base class of `tsckpt.torch.RNG`, which lives where PyTorch may be imported."""

    def state_dict(self) -> dict[str, Any]:
        """Return the generators' states, under a key that names this rank."""
        return {_own_key(): _RankGenerators().state_of(None)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the generators, if there are states for this rank.

        Args:
            state: What `state_dict` returned, on one rank or merged from several.
        """
        if (own := state.get(_own_key())) is not None:
            _RankGenerators().load(None, own)


class RngStates(Objects):
    """Handles a `GlobalGenerators`, which reads this rank's states alone, or else keeps its own."""

    def accepts(self, value: Any) -> bool:
        return isinstance(value, GlobalGenerators)

    def match(self, restore: Restore, saved: Cursor, template: Any) -> Thunk | None:
        if saved.node is None:
            return super().match(restore, saved, template)
        keys = saved.branch.children if saved.branch else ()
        if not keys or not all(str(key).startswith(_RANK_KEY) for key in keys):
            raise InvalidArgumentError("into has an RNG there, but what is saved is no RNG's state")
        if (own := saved.child(_own_key())).node is not None:
            _RankGenerators().plan_load(restore, own, template)
        restore.consume(saved.values())
        return None


class _RankGenerators(GeneratorHandler):
    """Gets, checks and sets this process's generators. They are global, so no target is used."""

    def state_of(self, target: Any) -> Any:
        torch = sys.modules["torch"]
        state = {
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            "cpu": torch.get_rng_state(),
        }
        for kind, module in _accelerator().items():
            if getattr(module, "is_initialized", lambda: True)():  # asking would initialise it
                state[kind] = module.get_rng_state()
        return state

    def check(self, target: Any, state: Any) -> None:
        if not isinstance(state, dict) or not state.keys() >= {"python", "numpy", "cpu"}:
            raise InvalidArgumentError("it lacks the state of one of an RNG's generators")
        PythonGenerators().check(random.Random(), state["python"])
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        NumpyRandomStates().check(np.random.RandomState(bits), state["numpy"])
        Generators().check(sys.modules["torch"].Generator(), state["cpu"])

    def load(self, target: Any, state: Any) -> None:
        PythonGenerators().load(random, state["python"])
        np.random.set_state(state["numpy"])
        torch = sys.modules["torch"]
        torch.set_rng_state(torch.as_tensor(state["cpu"], device="cpu"))
        for kind, module in _accelerator().items():
            if kind in state:
                module.set_rng_state(torch.as_tensor(state[kind], device="cpu"))


def _accelerator() -> dict[str, Any]:
    """Return the current accelerator's module, such as `torch.cuda`, by its type, if any."""
    module = sys.modules["torch"].get_device_module()
    is_usable = hasattr(module, "get_rng_state") and module.is_available()
    return {module.__name__.rpartition(".")[2]: module} if is_usable else {}


def _own_key() -> str:
    """Return this rank's key. The job's rank counts, even in a call that has no group."""
    distributed = sys.modules["torch"].distributed
    is_in_job = distributed.is_available() and distributed.is_initialized()
    return f"{_RANK_KEY}{distributed.get_rank() if is_in_job else call_rank.get()}"
