"""Says what a folder holds, if that is a model in a format that tsckpt does not read."""

import contextlib

from tsckpt._core.sniff import other_kind
from tsckpt._storage.base import FileSystem
from tsckpt._storage.paths import join
from tsckpt._storage.source import SourceFile

_MAX_LOOKED_AT = 100
_ORBAX = "an Orbax checkpoint"
_KINDS_BY_NAME = {
    "_CHECKPOINT_METADATA": _ORBAX,
    "_METADATA": _ORBAX,
    "_sharding": _ORBAX,
    "manifest.ocdbt": _ORBAX,
    "model.weights.h5": "a Keras model",
    "data.pkl": "an unzipped file of torch.save",
    ".zarray": "a Zarr array",
    ".zgroup": "a Zarr store",
    "zarr.json": "a Zarr store",
}


def kind_of_folder(fs: FileSystem, folder: str) -> str | None:
    """The start of a sentence, such as "this folder is an Orbax checkpoint"."""
    names = sorted(fs.names_in(folder))
    if kind := kind_by_names(names):
        return f"this folder is {kind}"
    for name in names[:_MAX_LOOKED_AT]:
        path = join(folder, name)
        with contextlib.suppress(PermissionError):
            if fs.is_file(path):
                kind = other_kind(SourceFile(fs, path).head(), path)
            else:
                kind = kind_by_names(fs.names_in(path))
            if kind:
                return f"{name!r} in this folder is {kind}"
    return None


def kind_by_names(names: list[str]) -> str | None:
    """Return what a folder with those names is, such as "an Orbax checkpoint"."""
    return next((kind for name, kind in _KINDS_BY_NAME.items() if name in names), None)
