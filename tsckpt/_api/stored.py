"""`StoredTensor`: a tensor in an open checkpoint, which is read on demand."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tsckpt._api.gathering import gather, has_array
from tsckpt._core import dtypes
from tsckpt._core.casts import computable
from tsckpt._core.errors import (
    InvalidArgumentError,
    Subject,
    UnimplementedError,
    add_context,
    error_context,
)
from tsckpt._core.selection import Selection, select
from tsckpt._core.slices import WHOLE, Shape, TensorSlice, whole_box, whole_extents
from tsckpt._core.types import Array, NumpyDType
from tsckpt._formats.reader import FormatReader
from tsckpt._kernels.encoding._index import Entry
from tsckpt._kernels.engine._engine import Request
from tsckpt._transfer import reading, workers


class StoredTensor:
    """A tensor in an open checkpoint. Index it like a NumPy array, and only that part is read.

    Get one from a `Checkpoint`, which must stay open. An index may be NumPy's basic indexing, a
    `TensorSlice`, or have a list or array of integers or bools for one axis. `np.asarray(t)` reads
    the whole tensor, and `int(t)`, `float(t)` and `complex(t)` read a tensor of one element. All of
    these raise as `read` does.

    Example:
        >>> import numpy as np, tsckpt
        >>> tsckpt.save("model", {"w": np.arange(12).reshape(4, 3)})
        >>> with tsckpt.open("model") as ckpt:
        ...     w = ckpt["w"]
        ...     print(w.shape, w[1, ::2], w[[3, 0], 0])
        (4, 3) [3 5] [9 0]
    """

    __slots__ = ("_entry", "_name", "_reader")

    def __init__(self, reader: FormatReader, name: str, entry: Entry) -> None:
        self._reader, self._name, self._entry = reader, name, entry

    @property
    def name(self) -> str:
        """The tensor's name in the checkpoint."""
        return self._name

    @property
    def shape(self) -> Shape:
        """The shape of the whole tensor, even if it is stored in slices."""
        return self._entry.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._entry.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._entry.shape)

    @property
    def dtype(self) -> NumpyDType:
        """The NumPy dtype of the arrays that reads return: `object` for strings and variants."""
        return self._reader.dtype(self._name).numpy

    @property
    def dtype_name(self) -> str:
        """TensorFlow's name for the element type, such as "float32" or "string"."""
        return self._reader.dtype_name(self._name)

    @property
    def nbytes(self) -> int:
        """The size in bytes of the whole array. For strings and variants, the size on disk."""
        dtype = dtypes.BY_CODE.get(self._entry.dtype)
        if dtype and dtype.kind != "O":
            return self.size * dtype.itemsize
        return self._reader.stored_bytes(self._name)

    @property
    def slices(self) -> tuple[TensorSlice, ...]:
        """The slices in which the tensor is stored. An unsliced one has a single, whole slice."""
        stored = self._entry.slices or (whole_extents(self.shape),)
        return tuple(
            TensorSlice(None if extent == WHOLE else extent for extent in extents)
            for extents in stored
            if all(length for _, length in extents)
        )

    def read(self, index: Any = ..., *, out: Array | None = None) -> Array:
        """Read the tensor, or a part of it.

        Args:
            index: The part to read: integers, slices, `...` and None as in NumPy, or a
                `TensorSlice`. The default is the whole tensor.
            out: A writable array to read into, of exactly the result's shape and dtype. After an
                error its contents are unspecified.

        Returns:
            `out`, or else a new array. A single element is a 0-d array.

        Raises:
            InvalidArgumentError: The index is invalid, `out` does not match, the part is not all
                stored, or the checkpoint is closed.
            CheckpointNotFoundError: The file that holds the data is missing.
            DataLossError: The data is damaged.
            UnimplementedError: NumPy cannot represent the tensor's dtype or rank.
        """
        selection = None if index is ... else self._select(index)
        if out is None:
            return self._read(selection)
        self._check_out(out, selection.shape if selection else self.shape)
        self._read(selection, np.asarray(out))  # a subclass such as np.matrix reshapes differently
        return out

    def covers(self, index: Any = ...) -> bool:
        """Return whether all of a part is stored. TensorFlow's ops can save a tensor with gaps.

        Args:
            index: The part, as for `read`. The default is the whole tensor.

        Raises:
            InvalidArgumentError: The index is invalid.
        """
        return self._reader.find_gap(self._name, self._select(index).ranges) is None

    def mmap(self) -> Array:
        """Memory-map the tensor, after checking its checksum unless `verify=False` was given.

        Returns:
            A read-only array over the file's own bytes. It stays valid after the checkpoint is
            closed or replaced. If another program truncates the file, touching the array kills the
            process.

        Raises:
            UnimplementedError: The tensor is not stored as unsliced, uncompressed, little-endian
                numbers in C order, or the format is V1.
            DataLossError: The data is damaged.
        """
        reader = self._reader
        reader.require_open()
        if not self.size:
            return np.broadcast_to(self.read(), self.shape)
        payloads = reader.payloads(self._name, whole_box(self.shape))
        stored = None if self._entry.slices else payloads[0][1].plain_bytes()
        if stored is None:
            reason = (
                "cannot be mapped, which needs unsliced, uncompressed, little-endian numbers in C "
                "order, in a format other than V1 and Orbax; use read()"
            )
            raise Subject(tensor=self._name).error(UnimplementedError, self._path, reason)
        mapped = stored.source.map(stored.offset, stored.size, stored.subject)
        if reader.verify and reader.has_checksums:
            reading.run(payloads[0][1].verify(), True, reader.threads)
        return np.frombuffer(mapped, self.dtype, self.size, stored.offset).reshape(self.shape)

    def __getitem__(self, index: Any) -> Any:
        if has_array(index):
            with error_context(self._path, self._name):
                return gather(self._reader, self._name, index)
        selection = self._select(index)
        array = self._read(selection)
        return array[()] if selection.is_element else array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            reason = "is on disk; for no copy, use mmap()"
            raise Subject(tensor=self._name).error(InvalidArgumentError, self._path, reason)
        return np.asarray(self.read(), dtype)

    def __float__(self) -> float:
        return float(self._only_element())

    def __int__(self) -> int:
        return int(self._only_element())

    def __complex__(self) -> complex:
        return complex(self._only_element())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self._path}: tensor {self._name!r} is a scalar, which has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True  # otherwise `if ckpt.get(name)` would call `len` on a scalar

    def __iter__(self) -> Iterator[Any]:
        """Iterate over the rows. Many are read at once, as each read verifies at least a chunk."""
        count = len(self)
        step = max(workers.SEGMENT_BYTES * count // max(self.nbytes, 1), 1)
        blocks = (self[start : start + step] for start in range(0, count, step))
        return itertools.chain.from_iterable(blocks)

    def __reduce__(self) -> tuple[Any, ...]:
        return stored_tensor, (self._reader, self._name)

    def __repr__(self) -> str:
        return f"<StoredTensor {self._name!r}: {self.dtype_name} {self.shape}>"

    @property
    def _path(self) -> str:
        return self._reader.prefix

    def _only_element(self) -> Any:
        if self.size != 1:
            raise TypeError(f"{self._path}: tensor {self._name!r} has {self.size} elements, not 1")
        return computable(self.read(), self._reader.dtype(self._name)).item()

    def _read(self, selection: Selection | None, out: Array | None = None) -> Array:
        return self._reader.read([Request(self._name, selection, out)])[0]

    def _select(self, index: Any) -> Selection:
        try:
            return select(index, self.shape)
        except InvalidArgumentError as error:
            add_context(error, self._path, self._name)
            raise

    def _check_out(self, out: Array, shape: Shape) -> None:
        with error_context(self._path, self._name):
            if not isinstance(out, np.ndarray) or not out.flags.writeable:
                raise InvalidArgumentError("out must be a writable NumPy array")
            if out.shape != shape or out.dtype != self.dtype:
                raise InvalidArgumentError(
                    f"out is {out.dtype} {out.shape}, but this read gives {self.dtype} {shape}; "
                    "nothing is cast"
                )


def read_selection(tensor: StoredTensor, selection: Selection | None) -> Array:
    """Read a `Selection`, or the whole tensor for None. This saves internal callers an index."""
    return tensor._read(selection)


def stored_tensor(reader: FormatReader, name: str) -> StoredTensor:
    """Look up a tensor by name, and raise `TensorNotFoundError` if there is none."""
    return StoredTensor(reader, name, reader.entry(name))
