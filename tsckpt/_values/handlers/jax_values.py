"""Handlers for JAX's arrays and for the nodes of its trees. Both are replaced, never changed."""

import functools
import sys
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tsckpt._core.dtypes import DType
from tsckpt._core.errors import DataLossError, InvalidArgumentError, about
from tsckpt._core.slices import Box, Shape
from tsckpt._core.types import Array
from tsckpt._values import leaf_types
from tsckpt._values.adapters import jax_arrays
from tsckpt._values.building import Builder
from tsckpt._values.handlers.base import Container, Flat, Handler, TensorHandler, Wrapper, is_tensor
from tsckpt._values.handlers.numpy_arrays import new_array
from tsckpt._values.handlers.records import RecordHandler
from tsckpt._values.reader import Later, require_match
from tsckpt._values.restoring import Restore
from tsckpt._values.saved import Saved
from tsckpt._values.tree_spec import Branch, Constant, Leaf

_KINDS_FOR_NUMBERS = {"bool": "b", "int": "iu", "float": "f"}  # of dtypes, by a number's form


class JaxArrays(TensorHandler):
    """Arrays, typed random keys, and the `ShapeDtypeStruct`s that stand for them in a template."""

    words = (leaf_types.JAX, leaf_types.word_of(leaf_types.WEAK_JAX), leaf_types.KEY)

    def accepts(self, value: Any) -> bool:
        jax = sys.modules.get("jax")
        return jax is not None and isinstance(value, jax.Array | jax.ShapeDtypeStruct)

    def flatten(self, value: Any) -> Flat:
        is_array = isinstance(value, sys.modules["jax"].Array)
        return jax_arrays.localise(value) if is_array else super().flatten(value)

    def describe(self, value: Any) -> tuple[Shape, DType]:
        return super().describe(jax_arrays.stored_like(value))

    def match(self, restore: Restore, saved: Saved, template: Any) -> Later | None:
        if not isinstance(node := saved.node, Leaf):
            return super().match(restore, saved, template)
        restore.require_own_path(saved)
        restore.has_new_values = True
        return self._like(restore, saved, node.leaf_type, template)

    def build(self, restore: Restore, saved: Saved, like: Any) -> Later:
        if isinstance(node := saved.node, Constant) and isinstance(node.value, np.ndarray):
            restore.claim(list(saved.values()))
            return self.new(restore, saved, leaf_types.JAX)
        if isinstance(node, Leaf) and _is_number_for(node.leaf_type, like):
            return self._like(restore, saved, node.leaf_type, like)
        if (name := self.array_for(restore, saved, like)) is None or not isinstance(node, Leaf):
            return restore.new(saved)
        if restore.reader.describe(name) == self.describe(like):
            return self._like(restore, saved, node.leaf_type, like)
        return self.new(restore, saved, node.leaf_type)

    def new(self, builder: Builder, saved: Saved, leaf_type: leaf_types.LeafType) -> Later:
        if sys.modules.get("jax") is None:
            return new_array(builder, saved)
        generator = (
            str(leaf_type).removeprefix(leaf_types.KEY)
            if leaf_types.word_of(leaf_type) == leaf_types.KEY
            else None
        )
        path, name = builder.reader.path, saved.tensor

        def convert(array: Array) -> Any:
            try:
                return jax_arrays.from_numpy(array, generator, leaf_type == leaf_types.WEAK_JAX)
            except (TypeError, ValueError) as error:
                reason = f"JAX does not take it as {leaf_type!r:.100}: {error}"
                raise DataLossError(reason, path=path, tensor=name) from None

        return new_array(builder, saved, convert)

    def _like(
        self, restore: Restore, saved: Saved, leaf_type: leaf_types.LeafType, template: Any
    ) -> Later:
        """Plan an array with the template's sharding, from only the boxes that it needs here."""
        reader, name, assembly = restore.reader, saved.tensor or "", jax_arrays.Assembly(template)
        restore.claim([name])
        dtype, is_number = assembly.stored.dtype, _is_number_for(leaf_type, template)
        if not is_number:
            require_match(reader, name, *self.describe(template), None)
        if leaf_types.word_of(leaf_type) == leaf_types.KEY and jax_arrays.is_key(template):
            generator, own = (
                str(leaf_type).removeprefix(leaf_types.KEY),
                jax_arrays.generator_of(template),
            )
            if generator != own:
                raise InvalidArgumentError(
                    f"it is a key of {generator!r}, but into has one of {own!r}"
                )

        def put(box: Box, array: Array) -> None:
            with about(reader.path, name):
                assembly.put(box, _number_as(dtype, array) if is_number else array)

        for box in assembly.devices_by_box:
            reader.read(name, box, functools.partial(put, box))
        is_weak = leaf_type == leaf_types.WEAK_JAX if saved.tree.is_recorded else template.weak_type
        return functools.partial(assembly.finish, is_weak=is_number or is_weak)


def _is_number_for(leaf_type: leaf_types.LeafType, template: Any) -> bool:
    """Whether a Python number was saved for a scalar array. `jit` makes an array of a step."""
    kinds = _KINDS_FOR_NUMBERS.get(str(leaf_type), "")
    return not template.shape and bool(kinds) and getattr(template.dtype, "kind", "?") in kinds


def _number_as(dtype: np.dtype[Any], number: Array) -> Array:
    if dtype.kind != "f" and number.astype(dtype) != number:
        raise InvalidArgumentError(f"into has {dtype}, which cannot hold {number}")
    return number.astype(dtype)


class JaxVariables(Handler):
    """Nodes that pass for the one value that they hold, as the variables of Flax's NNX do."""

    def accepts(self, value: Any) -> bool:
        is_variable = isinstance(value, getattr(sys.modules.get("flax.nnx"), "Variable", ()))
        return _is_node(value) and (is_variable or is_tensor(value)) and len(_split(value)[0]) == 1

    def open(self, value: Any) -> Wrapper:
        ((_, inner),), definition = _split(value)
        return Wrapper(inner, lambda new: definition.unflatten([new]))

    def match(self, restore: Restore, saved: Saved, template: Any) -> Later | None:
        return self._plan(restore, restore.match, saved, template)

    def build(self, restore: Restore, saved: Saved, like: Any) -> Later:
        return self._plan(restore, restore.build, saved, like) or (lambda: like)

    def _plan(
        self,
        restore: Restore,
        step: Callable[[Saved, Any], Later | None],
        saved: Saved,
        variable: Any,
    ) -> Later | None:
        """A variable that lies in two places is still one afterwards."""
        key, wrapper = ("variable", id(variable)), self.open(variable)
        if saved.node is not None and restore.first_place_of(saved, variable):
            return restore.tied.get(key)
        if new := step(saved, wrapper.inner):
            restore.tied[key] = functools.cache(lambda: wrapper.rebuild(new()))
        return restore.tied.get(key)


class JaxNodes(RecordHandler):
    """Classes that are registered with JAX. What they call static comes from the template."""

    def accepts(self, value: Any) -> bool:
        if (
            not _is_node(value)
            or is_tensor(value)
            or isinstance(value, dict | list | tuple | deque)
        ):
            return False
        # A mapping's own keys make better names than positions do.
        keyed = sys.modules["jax.tree_util"].DictKey
        return not isinstance(value, Mapping) or all(
            isinstance(e, keyed) for e, _ in _split(value)[0]
        )

    def branch(self, value: Any) -> Branch:
        return Branch()

    def children(self, value: Any) -> dict[Any, Any]:
        pairs = _split(value)[0]
        children = {_key_of(entry): child for entry, child in pairs}
        if len(children) < len(pairs):
            raise InvalidArgumentError(f"two children of this {type(value).__name__} have one key")
        return children

    def rebuild(self, old: Any, children: dict[Any, Any]) -> Any:
        return _split(old)[1].unflatten(children.values())

    def container(self, value: Any) -> Container:
        return super().container(value)._replace(is_jax_node=True)

    def update(self, restore: Restore, template: Any, new: Any) -> Any:
        return new


def _is_node(value: Any) -> bool:
    trees = sys.modules.get("jax.tree_util")
    return trees is not None and not trees.all_leaves([value])


def _split(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Return a node's children, each with JAX's key, and the definition that joins them again."""
    trees = sys.modules["jax.tree_util"]
    children, definition = trees.tree_flatten_with_path(node, lambda child: child is not node)
    return [(entry, child) for (entry,), child in children], definition


def _key_of(entry: Any) -> Any:
    """A class may register keys of any type, though JAX has four of its own."""
    field = next((name for name in ("name", "key", "idx") if hasattr(entry, name)), None)
    return getattr(entry, field) if field else str(entry)
