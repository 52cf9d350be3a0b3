"""`load`, and what a manager's `restore` shares with it, on one rank or on all."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tsckpt._core.collective import Collective, Group, collective_of
from tsckpt._core.errors import InvalidArgumentError, ReplacedFileError, warn
from tsckpt._core.types import Path
from tsckpt._formats.opening import open_reader
from tsckpt._formats.reader import FormatReader
from tsckpt._kernels.engine._plan import whole_requests
from tsckpt._restore.into import read_into
from tsckpt._restore.like import read_like
from tsckpt._restore.nested import read_nested
from tsckpt._restore.scopes import tensors_named
from tsckpt._storage.connect import connect
from tsckpt._transfer.workers import Progress
from tsckpt._values.keys import to_names


def load(
    path: Path,
    names: Iterable[str] | str | None = None,
    *,
    like: Any = None,
    into: Any = None,
    nested: bool = False,
    group: Group | None = None,
    verify: bool = True,
    threads: int | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Any:
    """Reads all tensors, or those in `names`, into a dict of new NumPy arrays.

    A name may be that of a scope: "enc" stands for "enc/w" and "enc.w".
    With `nested`, gives the state as it was saved, and `names` may also name its containers.
    With `like`, gives the same nesting as `like`, after checking each shape and dtype against it; a
    `Piece` in it stands for just that box.
    With `into`, gives the state as the caller has it. After the same checks, arrays and PyTorch
    tensors are filled in place, and stateful objects get `load_state_dict`. JAX arrays, numbers and
    other leaves are replaced in a new tree, and if anything was filled, in `into`'s containers too.
    With `group`, every rank makes this same call, and a failure on one raises on all.
    `progress(done_bytes, total_bytes)` is called in this thread. The rest are as for `open`.
    """
    wanted = Wanted.checked(names, like, into, nested)

    def open_path() -> FormatReader:
        return open_reader(*connect(path, storage_options), verify, threads)

    return load_together(collective_of(group), open_path, wanted, progress)


class Wanted(NamedTuple):
    """What to load, and in which shape."""

    names: list[str] | None
    like: Any
    into: Any
    nested: bool

    @classmethod
    def checked(cls, names: Any, like: Any, into: Any, nested: bool) -> "Wanted":
        if (names is not None or bool(nested)) + (like is not None) + (into is not None) > 1:
            raise InvalidArgumentError(
                "give only one of names or nested, like and into; each says what to load"
            )
        return cls(None if names is None else to_names(names), like, into, nested)


def load_together(
    ranks: Collective,
    open_path: Callable[[], FormatReader],
    wanted: Wanted,
    progress: Progress | None,
) -> Any:
    with contextlib.ExitStack() as stack:
        readers: list[FormatReader] = []

        def open_and_identify() -> list[int] | None:
            readers.append(reader := stack.enter_context(contextlib.closing(open_path())))
            # Without checksums a fingerprint has the file's place on a disk, which hosts differ in.
            return reader.fingerprint() if ranks.size > 1 and reader.has_checksums else None

        first, *others = ranks.gather("load: open", open_and_identify)
        (reader,) = readers
        if any(other != first for other in others):
            raise ReplacedFileError(
                "the ranks have opened different checkpoints; it was replaced meanwhile, or they "
                "do not share this path",
                path=reader.prefix,
            )
        if wanted.into is not None:
            return read_into(reader, ranks, wanted.into, progress)
        return ranks.each("load: read new", lambda: _read_new(reader, wanted, progress))


def _read_new(reader: FormatReader, wanted: Wanted, progress: Progress | None) -> Any:
    if wanted.like is not None:
        return read_like(reader, wanted.like, progress)
    if wanted.nested:
        return read_nested(reader, wanted.names, progress)
    chosen = tensors_named(reader, wanted.names)
    for note in reader.listing_notes() if wanted.names is None else ():
        warn(f"{reader.prefix}: {note}")
    return dict(zip(chosen, reader.read(whole_requests(chosen), progress), strict=True))
