"""Checks an array of a template against its tensor, and has it filled or made anew."""

import functools
from typing import Any

import numpy as np

from tsckpt._api.states.filling import Filling, Later
from tsckpt._core import dtypes
from tsckpt._core.errors import CheckpointError, InvalidArgumentError, about, add_context
from tsckpt._core.selection import Selection
from tsckpt._core.slices import Box, shape_of
from tsckpt._core.types import Array
from tsckpt._formats.catalog import Catalog
from tsckpt._values import adapters, forms
from tsckpt._values.adapters import jax_arrays, pytorch, pytorch_devices, pytorch_shards
from tsckpt._values.arrays import Piece, array_in, box_of_piece, describe, with_array

_JAX_TAKES = {"bool": "b", "int": "iu", "float": "f"}  # the kinds of dtype, by a number's form


def selection_for(catalog: Catalog, name: str, template: Any, whose: str) -> Selection | None:
    """What a leaf stands for, or None for the whole tensor. Raises unless it matches that."""
    stored_shape, stored_dtype = catalog.entry(name).shape, catalog.dtype(name)
    with about(catalog.prefix, name):
        shape, dtype = describe(array_in(template))
        box = None
        if isinstance(template, Piece):
            box, shape = box_of_piece(template, shape), template.shape
        # An empty object array is of no type in particular.
        if shape != stored_shape or (
            dtype != stored_dtype and not dtype.kind == stored_dtype.kind == "O"
        ):
            raise InvalidArgumentError(
                f"it is stored as {stored_dtype.name} {stored_shape}, but {whose} has "
                f"{dtype.name} {shape}; nothing is cast"
            )
    return None if box is None else _selection(box)


def _selection(box: Box) -> Selection:
    return Selection(box, shape_of(box))


class Leaves:
    """Each method raises if the stored tensor of that name does not suit the template."""

    def __init__(self, catalog: Catalog, filling: Filling) -> None:
        self._catalog, self._filling = catalog, filling

    def fill(self, name: str, target: Any) -> None:
        """For a NumPy array, a PyTorch tensor or a `Piece` of one."""
        self._fill(name, target)
        self._filling.targets.append(array_in(target))

    def new_like(self, name: str, template: Any, form: forms.Form) -> Later:
        """With the template's framework, device, sharding and strides."""
        if jax_arrays.is_template(template):
            return self._new_jax_array(name, template, form)
        selection_for(self._catalog, name, _emptied(template), "into")
        return (
            self.new_tensor(name, template)
            if pytorch.is_tensor(template)
            else self._filling.array(name)
        )

    def new_tensor(self, name: str, like: Any) -> Later:
        """Laid out like a PyTorch tensor of its shape, but with the stored dtype."""
        if pytorch.is_on_host(like) and like.is_contiguous() and not pytorch.oddity(like):
            return self._filling.array(name, pytorch.from_numpy)  # NumPy asks for huge pages
        tensor = pytorch.empty_like(like, self._catalog.dtype(name).numpy)
        self._fill(name, tensor)
        return lambda: tensor

    def _fill(self, name: str, target: Any) -> None:
        catalog = self._catalog
        entry = catalog.entry(name)
        try:
            if pytorch_shards.is_sharded(target):
                selection_for(catalog, name, target, "into")
                local, start = pytorch_shards.shard_of(target)
                if start is None:
                    return
                target = Piece(local, shape=target.shape, start=start)
            if pytorch_devices.is_on_accelerator(tensor := array_in(target)):
                pytorch.require_fillable(tensor)
                _require_no_overlap(tensor.stride(), tensor.shape, 1)
                self._filling.on_device(name, selection_for(catalog, name, target, "into"), tensor)
                return
            out = _writable_view(tensor)
        except CheckpointError as error:
            add_context(error, catalog.prefix, name)
            raise
        is_whole = out.shape == entry.shape and not isinstance(target, Piece)
        if (
            is_whole
            and entry.dtype in dtypes.NUMBERS
            and out.dtype == dtypes.numpy_dtype(entry.dtype)
        ):
            self._filling.in_place(name, None, out)
        else:
            self._filling.in_place(name, self._selection_for_view(name, target, out), out)

    def _selection_for_view(self, name: str, target: Any, out: Array) -> Selection | None:
        template = with_array(target, _emptied(out))
        selection = selection_for(self._catalog, name, template, "into")
        if out.dtype != (stored := self._catalog.dtype(name).numpy):
            reason = f"an array of {out.dtype.str} cannot be filled in place; give one of {stored}"
            raise InvalidArgumentError(reason, path=self._catalog.prefix, tensor=name)
        return selection

    def _new_jax_array(self, name: str, template: Any, form: forms.Form) -> Later:
        assembly = jax_arrays.Assembly(template)
        dtype = assembly.stored.dtype
        # A step begins as a Python number, and `jit` makes an array of it.
        is_number = not template.shape and dtype.kind in _JAX_TAKES.get(str(form), "")
        if not is_number:
            selection_for(self._catalog, name, template, "into")
        if str(form).startswith(forms.KEY) and jax_arrays.is_key(template):
            self._require_same_generator(name, str(form).removeprefix(forms.KEY), template)

        def put(box: Box, array: Array) -> None:
            with about(self._catalog.prefix, name):
                assembly.put(box, _number_as(dtype, array) if is_number else array)

        for box in assembly.devices_by_box:
            self._filling.new(name, _selection(box), functools.partial(put, box))
        return functools.partial(assembly.finish, is_weak=is_number or form == forms.WEAK_JAX)

    def _require_same_generator(self, name: str, saved: str, template: Any) -> None:
        if saved != (own := jax_arrays.generator_of(template)):
            reason = f"it is a key of {saved!r}, but into has one of {own!r}"
            raise InvalidArgumentError(reason, path=self._catalog.prefix, tensor=name)


def _emptied(template: Any) -> Any:
    """Whatever an array of objects holds now says nothing about what it can take."""
    has_objects = isinstance(template, np.ndarray) and template.dtype == object
    return np.broadcast_to(np.array(b"", object), template.shape) if has_objects else template


def _number_as(dtype: np.dtype[Any], number: Array) -> Array:
    if dtype.kind != "f" and number.astype(dtype) != number:
        raise InvalidArgumentError(f"into has {dtype}, which cannot hold {number}")
    return number.astype(dtype)


def _writable_view(value: Any) -> Array:
    if isinstance(value, np.ndarray) and not hasattr(value, "mask"):
        array = np.asarray(value)
    else:
        array = adapters.writable_view(value)
    if not array.flags.writeable:
        raise InvalidArgumentError("its array is read-only; use like= for a new one")
    if not array.flags.forc:
        _require_no_overlap(array.strides, array.shape, array.itemsize)
    return array


def _require_no_overlap(strides: tuple[int, ...], shape: tuple[int, ...], itemsize: int) -> None:
    """No axis may step less far than the finer ones reach. No slice or transpose does."""
    reach = itemsize
    for step, count in sorted(zip(map(abs, strides), shape, strict=True)):
        if count > 1 and step < reach and 0 not in shape:
            raise InvalidArgumentError(
                "its elements share memory, as those of an expanded tensor do"
            )
        reach += step * (count - 1)
