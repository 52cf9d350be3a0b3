"""Loads a checkpoint as new NumPy arrays, in the nesting of a template."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from tsckpt._api.handle import Handle
from tsckpt._api.states.leaves import selection_for
from tsckpt._api.states.saved import Saved
from tsckpt._core.errors import InvalidArgumentError, warn
from tsckpt._formats.catalog import Catalog
from tsckpt._kernels._plan import Request
from tsckpt._transfer.workers import Progress
from tsckpt._values.arrays import is_tensor
from tsckpt._values.containers import (
    SEQUENCES,
    Container,
    is_stateful,
    open_container,
    open_mapping,
)
from tsckpt._values.nests import Nest
from tsckpt._values.structure import Branch, Constant, is_constant, tensors_in


def read_like(handle: Handle, like: Any, progress: Progress | None) -> Any:
    catalog, saved = handle.catalog, Saved(handle.catalog)
    nest = Nest(like, _open, saved.escape)
    if nest.has_unnamed_leaf:
        raise InvalidArgumentError(f"expected a mapping of tensors, got {type(like).__name__}")
    paths, names = saved.paths_of(nest.names), saved.tensors_of(nest.names)
    require_distinct(catalog, names, "like")
    empty = saved.paths_of([at for at, _, inner in nest.visits if at and not inner.keys])
    requests, others = [], {}
    for i, (name, template) in enumerate(zip(names, nest.leaves, strict=True)):
        if name in catalog.entries and template is not None:
            is_typed = not is_constant(template)
            selection = selection_for(catalog, name, template, "like") if is_typed else None
            requests.append(Request(name, selection))
        elif isinstance(node := saved.find(paths[i]), Constant) and (
            not is_tensor(template) or is_tensor(node.value) or isinstance(template, np.generic)
        ):
            others[i] = node.value
        elif (template is None and (node or not saved.is_recorded)) or (
            isinstance(node, Branch) and _is_empty_sequence(template)
        ):
            others[i] = template
            empty.append(paths[i])
        else:
            catalog.entry(name)  # raises
    _warn_of_hidden_tensors(saved, empty, set(names) - set(empty))
    arrays = iter(handle.read(requests, progress))
    return nest.rebuild(others[i] if i in others else next(arrays) for i in range(len(names)))


def require_distinct(catalog: Catalog, names: list[str], whose: str) -> None:
    if len(set(names)) < len(names):
        ((name, _),) = Counter(names).most_common(1)
        raise InvalidArgumentError(f"{whose} has {name!r} twice", path=catalog.prefix)


def _open(value: Any) -> Container | None:
    """Any mapping gives a dict, and whatever has a shape and a dtype stands for a tensor."""
    if isinstance(value, Mapping):
        return open_mapping(value)
    is_spec = (
        not isinstance(value, SEQUENCES) and hasattr(value, "shape") and hasattr(value, "dtype")
    )
    return None if is_spec and not is_stateful(value) else open_container(value)


def _is_empty_sequence(template: Any) -> bool:
    return isinstance(template, SEQUENCES) and not template


def _warn_of_hidden_tensors(saved: Saved, empty: list[str], loaded: set[str]) -> None:
    for path in empty:
        node = saved.find(path)
        if hidden := [name for name in tensors_in(node or Branch(), path) if name not in loaded]:
            more = f" and {len(hidden) - 1:,} more" if len(hidden) > 1 else ""
            warn(
                f"{saved.catalog.prefix}: like is empty at {path!r}, so the tensor {hidden[0]!r}"
                f"{more} will not be loaded; use into= or nested=True"
            )
