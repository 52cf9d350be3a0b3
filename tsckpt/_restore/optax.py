"""Finds the parameters that the containers in an optax state belong to.

optax keeps its moments in trees that mirror the parameters' tree. So if a parameter is excluded or
resized, the same must happen at its path within each of those.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tsckpt._core.text import common_start
from tsckpt._values.handlers import HANDLERS
from tsckpt._values.handlers.base import Wrapper, is_tensor
from tsckpt._values.handlers.objects import is_stateful
from tsckpt._values.saved import Cursor

_USUAL_ENDS = ("params/", "model/")


def find_mirrors(saved: Cursor, template: Any) -> dict[str, str]:
    """Map the path of each tree of moments to that of its parameters. Both end with a slash."""
    if "optax" not in sys.modules:
        return {}
    arrays = list(_arrays(saved, template, is_state=False))
    state = [path for path, is_state in arrays if is_state]
    return dict(_mirrors("", state, {path for path, is_state in arrays if not is_state}))


def _mirrors(prefix: str, paths: list[str], others: set[str]) -> Iterator[tuple[str, str]]:
    """Yield the outermost containers within `prefix` whose arrays also lie under one other root."""
    containers = defaultdict(list)
    for key, _, rest in (path.partition("/") for path in paths if "/" in path):
        containers[f"{prefix}{key}/"].append(rest)
    for mirror, inner in containers.items():
        roots = (one.removesuffix(inner[0]) for one in others if f"/{one}".endswith(f"/{inner[0]}"))
        if found := [root for root in roots if others.issuperset(root + path for path in inner)]:
            yield mirror, max(sorted(found), key=functools.partial(_likelihood, mirror))
        else:
            yield from _mirrors(mirror, inner, others)


def _likelihood(mirror: str, root: str) -> tuple[int, bool, bool]:
    """Rank trees of the same structure, such as a model and its average: the nearest first."""
    shared = common_start(root.split("/")[:-1], mirror.split("/"))
    name = "/".join(root.split("/")[shared:])
    return shared, name in _USUAL_ENDS, name.endswith(_USUAL_ENDS)


def _arrays(saved: Cursor, value: Any, is_state: bool) -> Iterator[tuple[str, bool]]:
    """Yield each array's path, and whether it lies in an optax state."""
    unpacked = None if is_stateful(value) else HANDLERS.for_value(value).unpack(value)
    if isinstance(unpacked, Wrapper):
        yield from _arrays(saved, unpacked.inner, is_state)
    elif unpacked is not None:
        is_state |= type(value).__module__.partition(".")[0] == "optax"
        for key, child in unpacked.children.items():  # Flax NNX turns optax's classes into dicts
            yield from _arrays(unpacked.find(saved, key), child, is_state or key == "opt_state")
    elif is_tensor(value) or hasattr(value, "sharding"):
        yield saved.path or "", is_state
