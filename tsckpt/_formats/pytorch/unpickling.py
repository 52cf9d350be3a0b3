"""Unpickles into inert records. Nothing that a file names is imported or called, not even `dict`.

So nothing from the file is hashed here either, which a tuple made of tuples could make endless.

Bounds the work on a pickle, which can refer to one value any number of times.
"""

import contextlib
import pickle
import struct
from collections.abc import Callable, Iterator
from typing import IO, Any, ClassVar

from tsckpt._core.errors import CheckpointError, DataLossError
from tsckpt._core.limits import MAX_NESTING, MAX_PICKLE_EXPANSION, MIN_PICKLE_ALLOWANCE

_MAX_NAME_LETTERS = 200
_MODULES_TODAY = {
    "__builtin__": "builtins",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "pathlib._local": "pathlib",
}
_FAULTS = (
    *(pickle.UnpicklingError, struct.error, ValueError, TypeError, LookupError),
    *(AttributeError, OverflowError, AssertionError),
)
# Registered extensions get past `find_class`. The others are of a protocol that PyTorch cannot use.
_REFUSED_OPCODES = pickle.EXT1 + pickle.EXT2 + pickle.EXT4 + pickle.PUT + pickle.GET + pickle.PERSID
VALUE_COST = 64  # beside that of its name and its own bytes


class Inert:
    """Stands in for a class or a function, or with `arguments`, for what calling that would give.

    It only notes what the pickle does to it.
    """

    __slots__ = ("arguments", "is_new", "items", "name", "pairs", "state")

    def __init__(self, name: str, arguments: tuple[Any, ...] | None = None) -> None:
        self.name, self.arguments = name, arguments
        self.is_new = False  # whether the arguments are for `__new__`, as a named tuple's are
        self.state: Any = None
        self.pairs: list[tuple[Any, Any]] = []  # as of a dict
        self.items: list[Any] = []  # as of a list or a set

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def add(self, item: Any) -> None:
        self.items.append(item)

    append = add

    def __repr__(self) -> str:
        return f"<{self.name}>"


def pairs_in(value: Any) -> list[tuple[Any, Any]]:
    """A dict's keys and values, or an object's attributes. Anything else has none."""
    if not isinstance(value, Inert):
        return []
    return value.pairs or (value.state.pairs if isinstance(value.state, Inert) else [])


def unpickle(file: IO[bytes], persistent_load: Callable[[Any], Any] | None = None) -> Any:
    """Reads one pickle, and raises ValueError if it is malformed.

    Python 2's strings become text, in which any bytes survive.
    """
    unpickler = _InertUnpickler(file, encoding="utf-8", errors="surrogateescape")
    if persistent_load:
        unpickler.persistent_load = persistent_load  # type: ignore[method-assign, assignment]
    try:
        return unpickler.load()
    except EOFError:
        raise ValueError("its pickle is cut off") from None
    except _FAULTS as error:
        if getattr(error, "path", None):  # the file itself could not be read
            raise
        raise ValueError(f"its pickle is malformed ({type(error).__name__}: {error})") from None


class _InertUnpickler(pickle._Unpickler):
    """The standard one in Python. The one in C allocates whatever a number in the file asks for."""

    stack: list[Any]
    pop_mark: Callable[[], list[Any]]
    read: Callable[[int], bytes]

    def find_class(self, module: str, name: str) -> Inert:
        module = module[:_MAX_NAME_LETTERS]
        return Inert(f"{_MODULES_TODAY.get(module, module)}.{name[:_MAX_NAME_LETTERS]}")

    def _instantiate(self, called: Any, arguments: Any) -> None:
        if not isinstance(called, Inert) or not isinstance(arguments, tuple | list):
            raise TypeError("it calls what is no function, or with what are no arguments")
        name = called.name if called.arguments is None else "the result of a call"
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
        self._call()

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
        pickle.BYTEARRAY8[0]: _bytearray,
    }


class OverLimitError(Exception):
    """Unlike a ValueError, it costs more than one value."""


class Allowance:
    """In bytes, roughly those of memory."""

    def __init__(self, pickle_bytes: int) -> None:
        self._left = MIN_PICKLE_ALLOWANCE + MAX_PICKLE_EXPANSION * pickle_bytes

    def add(self, pickle_bytes: int) -> None:
        self._left += MAX_PICKLE_EXPANSION * pickle_bytes

    def spend(self, cost: int, depth: int = 0) -> None:
        self._left -= cost
        if self._left < 0:
            raise OverLimitError(
                f"its pickle repeats values until it is over the limit of {MAX_PICKLE_EXPANSION} "
                "times its size"
            )
        if depth > MAX_NESTING:
            raise OverLimitError(f"its containers nest over the limit of {MAX_NESTING} deep")


@contextlib.contextmanager
def refusing(path: str) -> Iterator[None]:
    """Around the work on that file's pickle."""
    try:
        yield
    except CheckpointError:
        raise
    except (OverLimitError, ValueError) as error:
        raise DataLossError(f"{error!s:.300}", path=path) from None
