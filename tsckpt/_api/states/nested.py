"""Puts a state together as it was saved, with no template."""

import functools
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from tsckpt._api.handle import Handle
from tsckpt._api.scopes import tensors_named
from tsckpt._api.states.filling import Filling, Later
from tsckpt._api.states.saved import Saved
from tsckpt._core.errors import DataLossError
from tsckpt._core.slices import whole_box
from tsckpt._core.types import Array
from tsckpt._formats.catalog import Catalog
from tsckpt._transfer.workers import Progress
from tsckpt._values import forms
from tsckpt._values.adapters import jax_arrays, pytorch, pytorch_modules
from tsckpt._values.keys import child_name
from tsckpt._values.structure import Branch, Constant, Leaf, Structure, selected, tensor_name

# Of a form that stands for an array, the PyTorch device to put it on, if it is to be a tensor.
DeviceOf: TypeAlias = Callable[[str], Any]


def read_nested(
    handle: Handle, paths: list[str] | None, progress: Progress | None, device_of: DeviceOf
) -> Any:
    """With `paths`, only what lies under those, in the containers that lead to it."""
    saved, filling = Saved(handle.catalog), Filling(handle)
    if paths is None or not handle.catalog.entries.keys() >= set(paths):
        handle.catalog.require_whole()
    root = saved.root
    if paths is not None:
        others = [path for path in paths if saved.find(path) is None]
        root = selected(root, paths, set(tensors_named(handle.catalog, others)))
    state = Builder(handle.catalog, filling, device_of).build(root, None)
    filling.read_new(progress)
    filling.read_in_place()
    return state()


def no_device(form: str) -> None:
    """All arrays are to be NumPy's."""


class Builder:
    """Asks for the tensors under a node, and gives what puts its value together."""

    def __init__(self, catalog: Catalog, filling: Filling, device_of: DeviceOf) -> None:
        self._catalog, self._filling, self._device_of = catalog, filling, device_of
        self._tensors: dict[tuple[str, Any], Later] = {}  # so that tied weights are one again

    def build(self, node: Structure, path: str | None) -> Later:
        if isinstance(node, Constant):
            return lambda: self._constant(node)
        if isinstance(node, Leaf):
            return self.leaf(tensor_name(node, path), node.form)
        values = [self.build(child, child_name(path, key)) for key, child in node.children.items()]
        return lambda: container_of(node, [value() for value in values])

    def leaf(self, name: str, form: forms.Form) -> Later:
        if not forms.is_array_form(form):
            return self._filling.array(name, functools.partial(self._in_form, name, form))
        if (device := self._device_of(str(form))) is None:
            return self._array(name, str(form))
        if (key := (self._ties.get(name, name), device)) not in self._tensors:
            self._tensors[key] = self._tensor(name, device)
        return self._tensors[key]

    def _constant(self, node: Constant) -> Any:
        if not isinstance(node.value, np.ndarray) or (device := self._device_of(node.form)) is None:
            return node.value
        tensor = pytorch.from_numpy(node.value)
        return tensor if tensor is node.value else tensor.to(device)

    def _array(self, name: str, form: str) -> Later:
        return self._filling.array(name)

    @functools.cached_property
    def _ties(self) -> dict[str, str]:
        return self._catalog.ties()

    def _tensor(self, name: str, device: Any) -> Later:
        shape, dtype = self._catalog.entry(name).shape, self._catalog.dtype(name).numpy
        if pytorch.is_host(device) or pytorch.dtype_for(dtype) is None:
            return self._filling.array(name, pytorch.from_numpy)
        self._catalog.payloads(name, whole_box(shape))  # nothing is allocated on an index's word
        self._filling.on_device(name, None, tensor := pytorch.empty(shape, dtype, device))
        return lambda: tensor

    def _in_form(self, name: str, form: forms.Form, array: Array) -> Any:
        try:
            return forms.in_form(array, form)
        except ValueError as error:
            reason = f"it is not what the structure says, {form!r:.100}: {error}"
            raise DataLossError(reason, path=self._catalog.prefix, tensor=name) from None


class NativeBuilder(Builder):
    """Gives each array back to the framework that it came from, if the program uses that."""

    def __init__(self, catalog: Catalog, filling: Filling) -> None:
        has_torch = "torch" in sys.modules
        super().__init__(
            catalog,
            filling,
            lambda form: "cpu" if has_torch and form in forms.TORCH_FORMS else None,
        )

    def _array(self, name: str, form: str) -> Later:
        if form in (forms.ARRAY, *forms.TORCH_FORMS) or "jax" not in sys.modules:
            return self._filling.array(name)
        generator = form.removeprefix(forms.KEY) if form.startswith(forms.KEY) else None

        def convert(array: Array) -> Any:
            try:
                return jax_arrays.from_numpy(array, generator, form == forms.WEAK_JAX)
            except (TypeError, ValueError) as error:
                reason = f"JAX does not take it as {form!r:.100}: {error}"
                raise DataLossError(reason, path=self._catalog.prefix, tensor=name) from None

        return self._filling.array(name, convert)


def container_of(branch: Branch, values: list[Any]) -> Any:
    if branch.kind == "deque":
        return deque(values, branch.maxlen)
    if branch.kind in ("list", "tuple"):
        return values if branch.kind == "list" else tuple(values)
    items = dict(zip(branch.children, values, strict=True))
    if branch.kind in ("namespace", "simple namespace"):
        from argparse import Namespace  # slow to import, and seldom needed

        namespace = Namespace() if branch.kind == "namespace" else SimpleNamespace()
        vars(namespace).update(items)
        return namespace
    if branch.kind != "ordered dict":
        return Counter(items) if branch.kind == "counter" else items
    ordered = OrderedDict(items)
    if branch.versions:
        pytorch_modules.set_versions(ordered, branch.versions)
    return ordered
