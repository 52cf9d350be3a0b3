"""`tsckpt.load`, and the part of it that `CheckpointManager.restore` shares."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from tsckpt._core.collective import Collective, Group
from tsckpt._core.errors import InvalidArgumentError, ReplacedFileError, warn
from tsckpt._core.types import Path
from tsckpt._formats.opening import open_reader
from tsckpt._formats.reader import FormatReader
from tsckpt._kernels.engine._engine import whole_requests
from tsckpt._restore.into import read_into, warn_of_differences
from tsckpt._restore.like import read_like
from tsckpt._restore.nested import read_nested
from tsckpt._restore.scopes import tensors_named
from tsckpt._save.pipeline import ranks_of
from tsckpt._storage.connect import connect
from tsckpt._storage.staging.locks import machine_id
from tsckpt._transfer.workers import Progress
from tsckpt._values.adaptation import Adaptation
from tsckpt._values.keys import name_of_key, to_names
from tsckpt._values.patterns import Patterns, RenameRules


def load(
    path: Path,
    names: Iterable[str] | str | None = None,
    *,
    like: Any = None,
    into: Any = None,
    nested: bool = False,
    rename: RenameRules = (),
    exclude: Patterns = (),
    resize: Patterns = (),
    cast: bool = False,
    device: Any = None,
    strict: bool = True,
    group: Group | None = None,
    verify: bool = True,
    threads: int | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Any:
    """Load a checkpoint of any supported format. No code from it is run.

    By default the result is a flat dict of new NumPy arrays. `nested`, `like` and `into` each give
    it another structure, and only one of them may be used. `names` combines only with `nested`.
    The options from `rename` to `strict` need `into`, which must otherwise match exactly.

    Args:
        path: The checkpoint, as for `tsckpt.open`.
        names: The tensor or tensors to load, by default all. A name may also be a scope: "enc"
            selects "enc/w" and "enc.w". With `nested`, it may also name a container.
        like: A template. The result has its nesting, with a new NumPy array for each leaf, whose
            stored shape and dtype must match. A `Piece` selects just its part of a tensor.
        into: A state to restore, after the same checks. NumPy arrays and PyTorch tensors are filled
            in place, and stateful objects get `load_state_dict`. JAX arrays, numbers and other
            leaves are replaced in the returned tree, and also in `into`'s mutable containers if
            anything was filled in place.
        nested: Whether to return the state with the containers and plain values it was saved with.
        rename: Patterns and replacements for `re.sub`, as pairs or as a mapping. They are applied
            in turn to the stored names, before all else.
        exclude: A glob, or several, for names that are neither read nor missed. There, `into` keeps
            what it has, and an optimizer starts afresh. A glob must match a whole name.
        resize: A glob, or several, for tensors that may differ in shape. The part that both have,
            from index 0 on each axis, is copied. The rest of the target stays.
        cast: Whether to convert floats to their target's float type. An overflow is an error.
        device: Where the PyTorch tensors that are on `meta` get their memory. Ties are kept.
        strict: If false, load what fits, and give one `MismatchWarning` for the rest.
        group: The ranks of a distributed job, such as `tsckpt.torch.group()`. Every rank must make
            the same call, and a failure on one raises on all. If as many ranks saved it, each gets
            its own values.
        verify: Whether to check tensor data against its checksums.
        threads: The most threads to read with. The default is the usable CPUs, up to 8.
        progress: Called as `progress(done_bytes, total_bytes)` in the calling thread.
        storage_options: Options for the fsspec file system, if `path` is a URL.

    Returns:
        A dict from names to arrays, or with `nested`, `like` or `into`, the state.

    Raises:
        CheckpointNotFoundError: The checkpoint, or one of its files, does not exist.
        MismatchError: `into` does not match what is stored, or with `strict=False`, nothing in it
            does. An error leaves `into` unchanged, unless its message says that the target was
            partly overwritten.
        TensorNotFoundError: The checkpoint lacks a tensor in `names` or `like`.
        InvalidArgumentError: `like` does not match what is stored, a pattern matches nothing, a
            cast overflows, or an argument is invalid.
        DataLossError: A file is damaged, or is not a checkpoint.
        UnimplementedError: A tensor has a dtype that tsckpt cannot read.

    Example:
        >>> import numpy as np, tsckpt
        >>> tsckpt.save("model", {"enc": {"w": np.ones(2)}, "step": 7})
        >>> tsckpt.load("model", "enc")
        {'enc/w': array([1., 1.])}
        >>> tsckpt.load("model", nested=True)
        {'enc': {'w': array([1., 1.])}, 'step': 7}
        >>> state = {"enc": {"w": np.zeros(2)}, "step": 0}
        >>> state = tsckpt.load("model", into=state)
        >>> state["step"]
        7
        >>> wider = {"w": np.zeros(3, np.float32)}
        >>> tsckpt.load("model", into=wider, rename={"^enc/": ""}, resize="w", cast=True)
        {'w': array([1., 1., 0.], dtype=float32)}
    """
    adaptation = Adaptation.checked(rename, exclude, resize, cast, device, strict)
    wanted = LoadRequest.checked(names, like, into, nested, adaptation)

    def open_path(lazily: bool) -> FormatReader:
        return open_reader(*connect(path, storage_options), verify, threads, lazily=lazily)

    with (ranks := ranks_of(group)).call():
        return load_on_all_ranks(ranks, open_path, wanted, progress)


class LoadRequest(NamedTuple):
    """The arguments of `load` that say what to load and how to structure the result."""

    names: list[str] | None
    like: Any
    into: Any
    nested: bool
    adaptation: Adaptation

    @classmethod
    def checked(
        cls, names: Any, like: Any, into: Any, nested: bool, adaptation: Adaptation
    ) -> "LoadRequest":
        """Build one from a user's arguments, and raise if they conflict."""
        if (names is not None or bool(nested)) + (like is not None) + (into is not None) > 1:
            raise InvalidArgumentError(
                "give only one of names or nested, like and into; each says what to load"
            )
        if into is None and adaptation != Adaptation():
            raise InvalidArgumentError(
                "rename, exclude, resize, cast, device and strict adapt a checkpoint to into=, "
                "which is not given"
            )
        return cls(None if names is None else to_names(names), like, into, nested, adaptation)


def load_on_all_ranks(
    ranks: Collective,
    open_path: Callable[[bool], FormatReader],
    wanted: LoadRequest,
    progress: Progress | None,
) -> Any:
    """Open a checkpoint on every rank, check that all opened the same one, and load from it.

    `open_path` is told whether to open the data files lazily.
    """
    with contextlib.ExitStack() as stack:
        readers: list[FormatReader] = []

        def open_and_identify() -> tuple[list[int] | None, str]:
            readers.append(reader := open_path(ranks.size > 1))
            stack.callback(reader.close)
            if ranks.size == 1:
                return None, ""
            reader.select_rank(ranks.rank, ranks.size)
            # Without checksums a fingerprint includes inode numbers, which vary by host.
            return reader.fingerprint() if reader.has_checksums else None, machine_id()

        def compare(opened: list[tuple[list[int] | None, str]]) -> list[bool]:
            """Return for each rank whether another is on its machine."""
            fingerprints, machines = zip(*opened, strict=True)
            if any(other != fingerprints[0] for other in fingerprints):
                raise ReplacedFileError(
                    "the ranks have opened different checkpoints; it was replaced meanwhile, or "
                    "they do not share this path",
                    path=readers[0].prefix,
                )
            counts = Counter(machines)
            return [counts[machine] > 1 for machine in machines]

        has_neighbours = ranks.scatter("load: open", open_and_identify, compare)
        (reader,) = readers
        reader.use_page_cache(always=has_neighbours)
        if wanted.into is not None:
            return read_into(reader, ranks, wanted.into, wanted.adaptation, progress)
        return ranks.each("load: read new", lambda: _read_new(reader, ranks, wanted, progress))


def _read_new(
    reader: FormatReader, ranks: Collective, wanted: LoadRequest, progress: Progress | None
) -> Any:
    """Read into new arrays, which is every kind of load except `into`."""
    if (ranks.size > 1 or reader.warns_of_ranks) and not reader.rank_view.is_own:
        keys = wanted.like if isinstance(wanted.like, Mapping) else wanted.names or ()
        scopes = tuple(name_of_key(key) + end for key in keys for end in "/.") or ""
        view = reader.rank_view
        paths = view.differing | view.joined if wanted.nested else view.differing
        warn_of_differences(reader, ranks, [one for one in paths if f"{one}/".startswith(scopes)])
    if wanted.like is not None:
        return read_like(reader, wanted.like, progress)
    if wanted.nested:
        return read_nested(reader, wanted.names, progress)
    chosen = tensors_named(reader, wanted.names)
    for note in reader.listing_notes() if wanted.names is None else ():
        warn(f"{reader.prefix}: {note}")
    return dict(zip(chosen, reader.read(whole_requests(chosen), progress), strict=True))
