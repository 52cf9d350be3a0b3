"""Loads a checkpoint into the nesting of a template."""

from collections import Counter
from typing import Any

from tsckpt._api.handle import Handle
from tsckpt._core.errors import InvalidArgumentError, about
from tsckpt._core.selection import Selection
from tsckpt._core.slices import shape_of
from tsckpt._formats.catalog import Catalog
from tsckpt._formats.tensorflow.object_graph import GRAPH_KEY, VALUE_SUFFIX, escape, unescape
from tsckpt._kernels._plan import Request
from tsckpt._transfer.workers import Progress
from tsckpt._values.arrays import Piece, box_of_piece, describe
from tsckpt._values.nests import Nest, is_container


def read_like(handle: Handle, like: Any, progress: Progress | None) -> Any:
    catalog = handle.catalog
    nest, names = walk(catalog, like, "like")
    requests = [
        Request(name, selection_for(catalog, name, template, "like"))
        for name, template in zip(names, nest.leaves, strict=True)
    ]
    return nest.rebuild(handle.read(requests, progress))


def walk(catalog: Catalog, template: Any, argument: str) -> tuple[Nest, list[str]]:
    """Gives the stored name of each leaf too. Errors call the template by that argument's name."""
    has_graph = GRAPH_KEY in catalog.entries
    nest = Nest(template, is_container, escape if has_graph else str)
    if nest.structure is None:
        raise InvalidArgumentError(f"expected a mapping of tensors, got {type(template).__name__}")
    names = [_key_beside_a_graph(catalog, path) for path in nest.names] if has_graph else nest.names
    if len(set(names)) < len(names):
        ((name, _),) = Counter(names).most_common(1)
        raise InvalidArgumentError(f"{argument} has {name!r} twice", path=catalog.prefix)
    return nest, names


def _key_beside_a_graph(catalog: Catalog, path: str) -> str:
    return path + VALUE_SUFFIX if path + VALUE_SUFFIX in catalog.entries else unescape(path)


def selection_for(catalog: Catalog, name: str, template: Any, argument: str) -> Selection | None:
    """What a leaf stands for, or None for the whole tensor. Raises unless it matches that."""
    stored_shape, stored_dtype = catalog.entry(name).shape, catalog.dtype(name)
    with about(catalog.prefix, name):
        shape, dtype = describe(template.array if isinstance(template, Piece) else template)
        box = None
        if isinstance(template, Piece):
            box, shape = box_of_piece(template, shape), template.shape
        # An empty object array is of no type in particular.
        if shape != stored_shape or (
            dtype != stored_dtype and not dtype.kind == stored_dtype.kind == "O"
        ):
            raise InvalidArgumentError(
                f"it is stored as {stored_dtype.name} {stored_shape}, but {argument} has "
                f"{dtype.name} {shape}; nothing is cast"
            )
    return None if box is None else Selection(box, shape_of(box))
