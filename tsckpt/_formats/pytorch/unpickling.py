"""Unpickles untrusted data into inert records, and bounds the work of interpreting them.

Nothing that a file names is imported or called, not even `dict`. So nothing from the file is hashed
here either: hashing a tuple of shared tuples can take exponential time.
"""

import contextlib
import pickle
import struct
from collections.abc import Callable, Iterator
from typing import IO, Any, ClassVar

from tsckpt._core.errors import CheckpointError, DataLossError
from tsckpt._core.limits import MAX_NESTING, MAX_PICKLE_EXPANSION, MIN_PICKLE_ALLOWANCE

_MAX_NAME_LENGTH = 200
_RENAMED_MODULES = {
    "__builtin__": "builtins",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "pathlib._local": "pathlib",
}
_PARSE_ERRORS = (
    *(pickle.UnpicklingError, struct.error, ValueError, TypeError, LookupError),
    *(AttributeError, OverflowError, AssertionError),
)
# The EXT opcodes bypass `find_class`. The others are of protocol 0, which PyTorch cannot use.
_REFUSED_OPCODES = pickle.EXT1 + pickle.EXT2 + pickle.EXT4 + pickle.PUT + pickle.GET + pickle.PERSID
_LOAD_FROM_BYTES = "torch.storage._load_from_bytes"  # how `pickle.dump` rebuilds a storage
VALUE_COST = 64  # charged to the budget for each value, on top of its name and its bytes


class Inert:
    """A stand-in for a class or function, or if it has `arguments`, for the result of calling it.

    It only records what the pickle does to it.
    """

    __slots__ = ("arguments", "is_new", "items", "name", "pairs", "state")

    def __init__(self, name: str, arguments: tuple[Any, ...] | None = None) -> None:
        self.name, self.arguments = name, arguments
        self.is_new = False  # whether the arguments are for `__new__`, as a named tuple's are
        self.state: Any = None
        self.pairs: list[tuple[Any, Any]] = []  # set with `[]`, as in a dict
        self.items: list[Any] = []  # appended or added, as in a list or a set

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def add(self, item: Any) -> None:
        self.items.append(item)

    append = add

    def __repr__(self) -> str:
        return f"<{self.name}>"


def pickled_pairs(value: Any) -> list[tuple[Any, Any]]:
    """Return a dict's items or an object's attributes, and no pairs for anything else."""
    if not isinstance(value, Inert):
        return []
    return value.pairs or (value.state.pairs if isinstance(value.state, Inert) else [])


def unpickle(
    file: IO[bytes],
    persistent_load: Callable[[Any], Any] | None = None,
    load_storage: Callable[[Any], Any] | None = None,
) -> Any:
    """Read one pickle into inert records. Raise ValueError if it is malformed.

    Python 2's byte strings become `str`, with surrogate escapes so that no byte is lost.

    `load_storage` is called for each storage that `pickle.dump` has put into the pickle itself. It
    gets the storage's pickled bytes, or their `range` in the file if they could be skipped.
    """
    unpickler = _InertUnpickler(file, encoding="utf-8", errors="surrogateescape")
    unpickler.file, unpickler.load_storage = file, load_storage
    if persistent_load:
        unpickler.persistent_load = persistent_load  # type: ignore[method-assign, assignment]
    try:
        return unpickler.load()
    except EOFError:
        raise ValueError("its pickle is cut off") from None
    except _PARSE_ERRORS as error:
        if getattr(error, "path", None):  # the file itself could not be read
            raise
        raise ValueError(f"its pickle is malformed ({type(error).__name__}: {error})") from None


class _InertUnpickler(pickle._Unpickler):
    """Builds on the pure-Python unpickler, as the C one allocates whatever the file asks for."""

    stack: list[Any]
    pop_mark: Callable[[], list[Any]]
    read: Callable[[int], bytes]
    _unframer: Any
    file: IO[bytes]
    load_storage: Callable[[Any], Any] | None

    def find_class(self, module: str, name: str) -> Inert:
        module = module[:_MAX_NAME_LENGTH]
        return Inert(f"{_RENAMED_MODULES.get(module, module)}.{name[:_MAX_NAME_LENGTH]}")

    def _instantiate(self, called: Any, arguments: Any) -> None:
        if not isinstance(called, Inert) or not isinstance(arguments, tuple | list):
            raise TypeError("it calls what is no function, or with what are no arguments")
        name = called.name if called.arguments is None else _describe_result(called)
        if name == _LOAD_FROM_BYTES and self.load_storage:
            self.stack.append(self.load_storage(*arguments))
        elif name == "dill._dill._load_type" and isinstance(arguments[0], str):
            self.stack.append(self.find_class("builtins", arguments[0]))
        else:
            self.stack.append(Inert(name, tuple(arguments)))

    def _call(self) -> None:
        arguments = self.stack.pop()
        if not isinstance(arguments, tuple):
            raise TypeError("its arguments are not a tuple")
        self._instantiate(self.stack.pop(), arguments)

    def _new(self) -> None:
        self._call()
        self.stack[-1].is_new = True

    def _call_with_keywords(self) -> None:
        self.stack.pop()
        self._new()

    def _empty_dict(self) -> None:
        self.stack.append(Inert("builtins.dict", ()))

    def _dict(self) -> None:
        items = self.pop_mark()
        self._empty_dict()
        self.stack[-1].pairs += zip(items[::2], items[1::2], strict=True)

    def _empty_set(self) -> None:
        self.stack.append(Inert("builtins.set", ()))

    def _frozenset(self) -> None:
        items = self.pop_mark()
        self.stack.append(Inert("builtins.frozenset", (items,)))

    def _bytes(self, length_bytes: int) -> None:
        """Read a bytes object. Skip a large one that is a storage, which lies outside any frame."""
        size = int.from_bytes(self.read(length_bytes), "little")
        is_storage = self.stack and getattr(self.stack[-1], "name", None) == _LOAD_FROM_BYTES
        if is_storage and self.load_storage and self._unframer.current_frame is None:
            self.stack.append(range(start := self.file.tell(), start + size))
            self.file.seek(start + size)
        else:
            self.stack.append(self.read(size))

    def _bytearray(self) -> None:
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    def _build(self) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], Inert):
            raise TypeError("it sets the state of what is no object")
        self.stack[-1].state = state

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **{k: load for k, load in pickle._Unpickler.dispatch.items() if k not in _REFUSED_OPCODES},
        pickle.REDUCE[0]: _call,
        pickle.NEWOBJ[0]: _new,
        pickle.NEWOBJ_EX[0]: _call_with_keywords,
        pickle.BUILD[0]: _build,
        pickle.EMPTY_DICT[0]: _empty_dict,
        pickle.DICT[0]: _dict,
        pickle.EMPTY_SET[0]: _empty_set,
        pickle.FROZENSET[0]: _frozenset,
        pickle.BINBYTES[0]: lambda self: self._bytes(4),
        pickle.BINBYTES8[0]: lambda self: self._bytes(8),
        pickle.BYTEARRAY8[0]: _bytearray,
    }


def _describe_result(call: Inert) -> str:
    """Return a name for what a call returns. dill and cloudpickle define classes that way."""
    is_class = call.name.endswith(("._create_type", "._make_skeleton_class"))
    own = next((one for one in (call.arguments or ())[:2] if type(one) is str), None)
    return f"__main__.{own:.{_MAX_NAME_LENGTH}}" if is_class and own else "the result of a call"


class OverLimitError(Exception):
    """The budget is exceeded. It is not a ValueError, which would only drop the current value."""


class Budget:
    """A limit on the work for a pickle, which can refer to one value any number of times.

    It is counted in bytes, roughly those of memory, and grows with the size of the pickle.
    """

    def __init__(self, pickle_bytes: int) -> None:
        self._left = MIN_PICKLE_ALLOWANCE + MAX_PICKLE_EXPANSION * pickle_bytes

    def add(self, pickle_bytes: int) -> None:
        """Raise the budget for one more pickle of that size."""
        self._left += MAX_PICKLE_EXPANSION * pickle_bytes

    def spend(self, cost: int, depth: int = 0) -> None:
        """Charge a cost. Raise `OverLimitError` if it is over budget or nested too deeply."""
        self._left -= cost
        if self._left < 0:
            raise OverLimitError(
                f"its pickle repeats values until it is over the limit of {MAX_PICKLE_EXPANSION} "
                "times its size"
            )
        if depth > MAX_NESTING:
            raise OverLimitError(f"its containers nest over the limit of {MAX_NESTING} deep")


@contextlib.contextmanager
def wrap_pickle_errors(path: str) -> Iterator[None]:
    """Turn a ValueError or an `OverLimitError` into a `DataLossError` for that file."""
    try:
        yield
    except CheckpointError:
        raise
    except (OverLimitError, ValueError) as error:
        raise DataLossError(f"{error!s:.300}", path=path) from None
