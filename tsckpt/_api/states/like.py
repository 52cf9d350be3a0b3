"""Loads a checkpoint as new NumPy arrays, in the nesting of a template."""

import enum
from collections.abc import Mapping
from typing import Any

import numpy as np

from tsckpt._api.handle import Handle
from tsckpt._api.states.filling import Filling, selection_of
from tsckpt._api.states.saved import saved_state
from tsckpt._core.errors import CheckpointError, InvalidArgumentError, add_context, warn
from tsckpt._kernels._plan import Request
from tsckpt._transfer.workers import Progress
from tsckpt._values import forms
from tsckpt._values.arrays import describe
from tsckpt._values.building import Builder
from tsckpt._values.handlers import HANDLERS
from tsckpt._values.handlers.base import Container, Wrapper, is_tensor
from tsckpt._values.handlers.mappings import Mappings
from tsckpt._values.handlers.objects import is_stateful
from tsckpt._values.handlers.plain import is_function
from tsckpt._values.pieces import Piece, array_in
from tsckpt._values.reader import Later, require_match
from tsckpt._values.saved import Saved
from tsckpt._values.structure import Branch, Constant, is_constant, tensors_in


def read_like(handle: Handle, like: Any, progress: Progress | None) -> Any:
    """Read the leaves that a template has, after checking their shapes and dtypes against it."""
    if _open(like) is None:
        raise InvalidArgumentError(f"expected a mapping of tensors, got {type(like).__name__}")
    plan = _Plan(handle)
    result = plan.visit(saved_state(handle), like)
    plan.warn_of_hidden_tensors()
    plan.arrays += handle.read(list(plan.requests.values()), progress)
    return result()


class _Plan:
    def __init__(self, handle: Handle) -> None:
        self._reader = Filling(handle)  # only describes the tensors
        self.requests: dict[str, Request] = {}
        self.arrays: list[Any] = []  # one for each request, once they are read
        self._empty: list[Saved] = []

    def visit(self, saved: Saved, template: Any) -> Later:
        opened = None if type(template) is np.ndarray else _open(template)
        if opened is None:
            return self._leaf(saved, template)
        if isinstance(opened, Wrapper):
            inner = self.visit(saved, opened.inner)
            return lambda: opened.rebuild(inner())
        if not opened.children and saved.path is not None:
            self._empty.append(saved)
        values = {}
        for key, child in opened.children.items():
            place = opened.find(saved, key)
            if key not in (opened.branch.attributes or ()) or place.node is not None:
                values[key] = self.visit(place, child)
        return lambda: opened.rebuild({key: new() for key, new in values.items()})

    def _leaf(self, saved: Saved, template: Any) -> Later:
        if (name := saved.tensor) is not None and template is not None:
            return self._tensor(name, template)
        node = saved.node
        if is_function(template):
            return lambda: template
        if isinstance(node, Constant) and (
            not is_tensor(template) or is_tensor(node.value) or isinstance(template, np.generic)
        ):
            return Builder(self._reader, HANDLERS, lambda form: forms.ARRAY).new(saved)
        is_empty_sequence = isinstance(template, list | tuple) and not template
        if (template is None and (node is not None or not saved.tree.is_recorded)) or (
            isinstance(node, Branch) and is_empty_sequence
        ):
            self._empty.append(saved)
            return lambda: template
        self._reader.describe(saved.path or "")  # raises, with the names that are near
        raise AssertionError

    def _tensor(self, name: str, template: Any) -> Later:
        if name in self.requests:
            raise InvalidArgumentError(f"like has {name!r} twice", path=self._reader.path)
        box, piece = None, template if isinstance(template, Piece) else None
        if not is_constant(template) and not isinstance(template, enum.Enum):
            try:
                box = require_match(
                    self._reader, name, *describe(array_in(template)), piece, "like"
                )
            except CheckpointError as error:
                add_context(error, self._reader.path, name)
                raise
        arrays, number = self.arrays, len(self.requests)
        self.requests[name] = Request(name, selection_of(box))
        return lambda: arrays[number]

    def warn_of_hidden_tensors(self) -> None:
        for saved in self._empty:
            names = tensors_in(saved.node or Branch(), saved.stored_path)
            if hidden := [name for name in names if name not in self.requests]:
                more = f" and {len(hidden) - 1:,} more" if len(hidden) > 1 else ""
                warn(
                    f"{self._reader.path}: like is empty at {saved.path!r}, so the tensor "
                    f"{hidden[0]!r}{more} will not be loaded; use into= or nested=True"
                )


def _open(value: Any) -> Container | Wrapper | None:
    """Take a template apart. Whatever has a shape and a dtype stands for a tensor."""
    if is_stateful(value):
        return HANDLERS.for_value(value).open(value)
    if isinstance(value, Mapping):
        container = Mappings().open(value)
        assert isinstance(container, Container)
        return container if isinstance(value, dict) else container._replace(rebuild=dict)
    if not isinstance(value, list | tuple) and hasattr(value, "shape") and hasattr(value, "dtype"):
        return None
    return HANDLERS.for_value(value).open(value)
