"""`Dataset`, `TensorSliceDataset` and `DatasetIterator`."""

import contextlib
import itertools
import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.types import Array
from tsckpt._values.arrays import to_array
from tsckpt.data._components import Components
from tsckpt.data._order import NO_ROW, Order

_ROWS_PLANNED = 1 << 14  # row indices that are computed at a time
_BYTES_FETCHED = 256 << 10  # row data that is read at a time


class _Stage(NamedTuple):
    """One call in a pipeline, such as `batch(32, False)`."""

    method: str
    arguments: tuple[Any, ...]

    def __str__(self) -> str:
        return f"{self.method}({', '.join(map(str, self.arguments))})"


class Dataset:
    """An immutable sequence of elements, made by a pipeline that starts at `TensorSliceDataset`.

    `shuffle`, `shard`, `batch` and `repeat` each return a new dataset. `iter()` returns a
    `DatasetIterator`. `len()` raises `TypeError` if the dataset is endless.

    Example:
        >>> from tsckpt.data import TensorSliceDataset
        >>> list(TensorSliceDataset([0, 1, 2, 3, 4]).shard(2, 0).batch(2))
        [array([0, 2]), array([4])]
    """

    def __init__(self, components: Components, name: str, stages: tuple[_Stage, ...] = ()) -> None:
        self._components, self._name, self._stages = components, name, stages
        self._order = Order(components.length)
        for method, arguments in stages:
            self._order = getattr(self._order, method)(*arguments)

    @property
    def node_name(self) -> str:
        """The `name` of the `TensorSliceDataset` at the start of the pipeline."""
        return self._name

    @property
    def type_string(self) -> str:
        """TensorFlow's name for the last stage, such as "TensorSliceDataset" or "BatchDataset"."""
        return f"{self._stages[-1].method.title() if self._stages else 'TensorSlice'}Dataset"

    @property
    def output_dtypes(self) -> Any:
        """The NumPy dtype of each component, nested like an element."""
        return self._components.map(lambda component: component.dtype.numpy)

    @property
    def output_shapes(self) -> Any:
        """Each component's shape, nested like an element. A batch axis that may vary is None."""
        batches = [stage.arguments for stage in reversed(self._stages) if stage.method == "batch"]
        axes = tuple(size if drop_remainder else None for size, drop_remainder in batches)
        return self._components.map(lambda component: axes + component.row_shape)

    def cardinality(self) -> int:
        """Return the number of elements, or -1 for an endless dataset, as TensorFlow does."""
        return -1 if self._order.is_endless else self._order.length

    def shuffle(self, seed: int) -> "Dataset":
        """Return a dataset with all elements permuted, anew in each epoch of a later `repeat`.

        Args:
            seed: Any integer. A seed's order is the same for every iterator and in every release.

        Raises:
            InvalidArgumentError: The dataset is endless, or `seed` is not an integer.
        """
        return self._with_stage("shuffle", _checked_int("seed", seed, lowest=None))

    def shard(self, count: int, index: int) -> "Dataset":
        """Return a dataset of every `count`th element, starting at `index`.

        Args:
            count: The number of shards.
            index: The shard to keep, from 0 to `count - 1`.

        Raises:
            InvalidArgumentError: `count` or `index` is out of range.
        """
        count = _checked_int("count", count, lowest=1)
        index = _checked_int("index", index, lowest=0)
        if index >= count:
            raise InvalidArgumentError(
                f"there is no shard {index} among {count}; they count from 0"
            )
        return self._with_stage("shard", count, index)

    def batch(self, size: int, drop_remainder: bool = False) -> "Dataset":
        """Return a dataset in which consecutive elements are stacked along a new first axis.

        Args:
            size: The number of elements in a batch.
            drop_remainder: Whether to drop the last batch if it is short.

        Raises:
            InvalidArgumentError: `size` is below 1, or the elements are batches of unequal sizes.
        """
        return self._with_stage("batch", _checked_int("size", size, lowest=1), bool(drop_remainder))

    def repeat(self, count: int | None = None) -> "Dataset":
        """Return a dataset that repeats this one.

        Args:
            count: The number of epochs, or None or -1 to repeat without end.

        Raises:
            InvalidArgumentError: `count` is below -1, or there would be over 2**62 elements.
        """
        times = -1 if count is None else _checked_int("count", count, lowest=-1)
        return self._with_stage("repeat", None if times == -1 else times)

    def __len__(self) -> int:
        if self._order.is_endless:
            raise TypeError("an endless dataset has no length")
        return self._order.length

    def __bool__(self) -> bool:
        return self._order.length > 0

    def __iter__(self) -> "DatasetIterator":
        return DatasetIterator(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), self._components, self._name, self._stages)

    def __repr__(self) -> str:
        return f"<{self.type_string} {self._name!r}: {self._pipeline}, shapes {self.output_shapes}>"

    @property
    def _pipeline(self) -> str:
        return ".".join(["rows", *map(str, self._stages)])

    def _with_stage(self, method: str, *arguments: Any) -> "Dataset":
        return Dataset(self._components, self._name, (*self._stages, _Stage(method, arguments)))

    def _blocks(self, start: int) -> Iterator[Iterator[Any]]:
        """Yield the elements from position `start` on, as one iterator for each block of rows."""
        order, rows_each = self._order, math.prod(self._order.batch_shape)
        fetched = max(_BYTES_FETCHED // (rows_each * self._components.row_bytes), 1)
        planned = max(_ROWS_PLANNED // rows_each, 1)
        for first in range(start, order.length, planned):
            plan = order.rows(first, min(first + planned, order.length))
            short = np.flatnonzero(plan.reshape(len(plan), -1)[:, -1] == NO_ROW).tolist()
            # A short batch has another shape, so it is a block of its own.
            cuts = {*range(0, len(plan), fetched), *short, *(i + 1 for i in short), len(plan)}
            for low, high in itertools.pairwise(sorted(cuts)):
                rows = plan[low:high]
                if short and rows.flat[-1] == NO_ROW:
                    rows = rows[rows != NO_ROW].reshape(1, -1, *order.batch_shape[1:])
                yield self._components.elements(rows)


class TensorSliceDataset(Dataset):
    """A dataset whose elements are the rows of some tensors, as in `tf.data`.

    Args:
        components: A tensor, or nested tuples and mappings of tensors with the same number of rows.
            Each element has the same nesting. A list counts as one tensor. Arrays are not copied. A
            `StoredTensor` is read as its rows are needed, so its checkpoint must stay open.
        name: The value for `node_name`, by default "tensor_slice_dataset".

    Raises:
        InvalidArgumentError: There is no component, one is a scalar or not a tensor, or their
            numbers of rows differ.

    Example:
        >>> from tsckpt.data import TensorSliceDataset
        >>> dataset = TensorSliceDataset({"x": [0.5, 1.5, 2.5], "y": [0, 1, 0]})
        >>> next(iter(dataset.batch(2)))
        {'x': array([0.5, 1.5]), 'y': array([0, 1])}
    """

    def __init__(self, components: Any, *, name: str | None = None) -> None:
        super().__init__(Components(components), "tensor_slice_dataset" if name is None else name)


class DatasetIterator:
    """An iterator over a `Dataset`, whose position can be saved and restored.

    `iter(dataset)` returns one. Its elements are new NumPy values. Resuming costs the same at any
    position.

    Example:
        >>> import tsckpt
        >>> dataset = tsckpt.data.TensorSliceDataset([0, 1, 2, 3]).batch(2)
        >>> batches = iter(dataset)
        >>> next(batches)
        array([0, 1])
        >>> tsckpt.save("run", {"data": batches})
        >>> next(tsckpt.load("run", into={"data": iter(dataset)})["data"])
        array([2, 3])
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._seek(0)

    @property
    def prefix(self) -> str:
        """TensorFlow's name for such an iterator, as in "Iterator::TensorSlice"."""
        return f"Iterator::{self._dataset.type_string.removesuffix('Dataset')}"

    @property
    def output_dtypes(self) -> Any:
        """The dataset's `output_dtypes`."""
        return self._dataset.output_dtypes

    @property
    def output_shapes(self) -> Any:
        """The dataset's `output_shapes`."""
        return self._dataset.output_shapes

    def state_dict(self) -> dict[str, Array]:
        """Return the iterator's state, as three scalar tensors.

        Returns:
            A dict of the "position", and of the "pipeline" and "components" that identify the
            dataset that it belongs to.
        """
        return {
            "position": np.array(self._position, np.int64),
            "pipeline": np.array(self._dataset._pipeline.encode(), object),
            "components": np.array(self._dataset._components.description, object),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved position.

        Args:
            state: What `state_dict` returned for an iterator over an equal dataset.

        Raises:
            InvalidArgumentError: The state is malformed, or is from other data or another pipeline.
        """
        self._seek(self._tsckpt_check_state(state))

    def _tsckpt_check_state(self, state: Mapping[str, Any]) -> int:
        """Validate a state and return its position. `into=` calls this before any change."""
        own = self.state_dict()
        if not isinstance(state, Mapping) or not own.keys() <= state.keys():
            raise InvalidArgumentError(
                f"an iterator's state is a mapping with the keys {list(own)}"
            )
        given = {key: to_array(state[key])[0].tolist() for key in own}
        for key in "pipeline", "components":
            lines = given[key].splitlines() if isinstance(given[key], bytes) else []
            for theirs, ours in itertools.zip_longest(lines, own[key].item().splitlines()):
                if theirs != ours:
                    raise InvalidArgumentError(
                        f"this state is from a different dataset: in its {key} it has "
                        f"{theirs!r:.500} where this one has {ours!r:.500}"
                    )
        position = given["position"]
        if type(position) is not int or not 0 <= position <= self._dataset._order.length:
            raise InvalidArgumentError(f"the position {position!r} is not in the dataset")
        return position

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            element = next(self._elements)
        except BaseException:
            self._seek(self._position)  # so that after a failed read, no element is skipped
            raise
        self._position += 1
        return element

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetIterator, (self._dataset,), (self._position,)

    def __setstate__(self, state: tuple[int]) -> None:
        self._seek(*state)

    def _seek(self, position: int) -> None:
        self._position = position
        self._elements = itertools.chain.from_iterable(self._dataset._blocks(position))


def _rebuild(kind: type[Dataset], *arguments: Any) -> Dataset:
    """Unpickle a dataset of any subclass, bypassing that subclass's constructor."""
    dataset = kind.__new__(kind)
    Dataset.__init__(dataset, *arguments)
    return dataset


def _checked_int(name: str, value: Any, lowest: int | None) -> int:
    """Return an argument as an int, and raise unless it is an integer of at least `lowest`."""
    with contextlib.suppress(TypeError):
        number = operator.index(value)
        if lowest is None or number >= lowest:
            return number
    bound = "" if lowest is None else f" from {lowest} up"
    raise InvalidArgumentError(f"{name} must be a whole number{bound}, not {value!r}")
