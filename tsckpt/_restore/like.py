"""Implements `load(like=...)`, which returns new NumPy arrays in the containers of a template."""

import enum
from collections.abc import Mapping
from typing import Any

import numpy as np

from tsckpt._core.errors import CheckpointError, InvalidArgumentError, add_context
from tsckpt._formats.reader import FormatReader
from tsckpt._restore.reads import BatchedReads, saved_state
from tsckpt._transfer.workers import Progress
from tsckpt._values.adaptation import Adaptation, MatchRules
from tsckpt._values.arrays import describe
from tsckpt._values.building import Builder, as_numpy
from tsckpt._values.handlers import HANDLERS
from tsckpt._values.handlers.base import Container, Wrapper, is_tensor
from tsckpt._values.handlers.containers import Mappings
from tsckpt._values.handlers.objects import is_stateful
from tsckpt._values.handlers.plain import is_function
from tsckpt._values.pieces import Piece, unwrap_array
from tsckpt._values.read_queue import Thunk
from tsckpt._values.saved import Cursor
from tsckpt._values.tree_spec import Constant, is_constant


def read_like(reader: FormatReader, like: Any, progress: Progress | None) -> Any:
    """Read the leaves that a template has, after checking their shapes and dtypes against it."""
    if _unpack(like) is None:
        raise InvalidArgumentError(f"expected a mapping of tensors, got {type(like).__name__}")
    plan = _Plan(reads := BatchedReads(reader))
    result = plan.visit(saved_state(reader), like)
    reads.read_new(progress)
    reads.read_in_place()
    return result()


class _Plan:
    """Queues the reads for a template. None or an empty container takes all that is saved there."""

    def __init__(self, reads: BatchedReads) -> None:
        self._reads, self._builder = reads, Builder(reads, HANDLERS, as_numpy)
        self._names: set[str] = set()
        self._rules = MatchRules(Adaptation(), (), {})  # which allows no difference

    def visit(self, saved: Cursor, template: Any) -> Thunk:
        """Plan one value of the template, and return its thunk."""
        unpacked = None if type(template) is np.ndarray else _unpack(template)
        if unpacked is None:
            return self._leaf(saved, template)
        if isinstance(unpacked, Wrapper):
            inner = self.visit(saved, unpacked.inner)
            return lambda: unpacked.rebuild(inner())
        if not unpacked.children and saved.path is not None and any(saved.values()):
            return self._builder.new(saved)
        values = {}
        for key, child in unpacked.children.items():
            cursor = unpacked.find(saved, key)
            if key not in (unpacked.branch.attributes or ()) or cursor.node is not None:
                values[key] = self.visit(cursor, child)
        return lambda: unpacked.rebuild({key: new() for key, new in values.items()})

    def _leaf(self, saved: Cursor, template: Any) -> Thunk:
        if (name := saved.tensor) is not None:
            return self._tensor(name, template)
        node = saved.node
        if is_function(template) or (template is node is None and not saved.tree.is_recorded):
            return lambda: template
        is_blank = template is None or (isinstance(template, list | tuple) and not template)
        fits = is_blank and node is not None
        if isinstance(node, Constant):
            is_array = is_tensor(template) and not isinstance(template, np.generic)
            fits = not is_array or is_tensor(node.value)
        if not fits:
            self._reads.describe(saved.path or "")  # raises, and suggests similar names
        return self._builder.new(saved)

    def _tensor(self, name: str, template: Any) -> Thunk:
        if name in self._names:
            raise InvalidArgumentError(f"like has {name!r} twice", path=self._reads.path)
        self._names.add(name)
        box, piece = None, template if isinstance(template, Piece) else None
        if not is_constant(template) and not isinstance(template, enum.Enum):
            try:
                own = describe(unwrap_array(template))
                box = self._rules.fit(name, self._reads.describe(name), own, piece, "like").box
            except CheckpointError as error:
                add_context(error, self._reads.path, name)
                raise
        arrays: list[Any] = []
        self._reads.read(name, box, arrays.append)
        return arrays.pop


def _unpack(value: Any) -> Container | Wrapper | None:
    """Unpack a container of the template, or return None for a leaf.

    Any object with a shape and a dtype stands for a tensor.
    """
    if is_stateful(value):
        return HANDLERS.for_value(value).unpack(value)
    if isinstance(value, Mapping):
        container = Mappings().container(value)
        return container if isinstance(value, dict) else container._replace(rebuild=dict)
    if not isinstance(value, list | tuple) and hasattr(value, "shape") and hasattr(value, "dtype"):
        return None
    return HANDLERS.for_value(value).unpack(value)
