"""Loads a checkpoint into the nesting of a template."""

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
    has_graph = GRAPH_KEY in catalog.entries
    nest = Nest(like, is_container, escape if has_graph else str)
    if nest.structure is None:
        raise InvalidArgumentError(f"expected a mapping of tensors, got {type(like).__name__}")
    requests: dict[str, Request] = {}
    for path, template in zip(nest.names, nest.leaves, strict=True):
        name = _key_beside_a_graph(catalog, path) if has_graph else path
        if name in requests:
            raise InvalidArgumentError(f"like has {name!r} twice", path=catalog.prefix)
        requests[name] = Request(name, _selection_like(catalog, name, template))
    return nest.rebuild(handle.read(list(requests.values()), progress))


def _key_beside_a_graph(catalog: Catalog, path: str) -> str:
    return path + VALUE_SUFFIX if path + VALUE_SUFFIX in catalog.entries else unescape(path)


def _selection_like(catalog: Catalog, name: str, template: Any) -> Selection | None:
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
                f"it is stored as {stored_dtype.name} {stored_shape}, but like has "
                f"{dtype.name} {shape}; nothing is cast"
            )
    return None if box is None else Selection(box, shape_of(box))
