"""The options with which `into=` adapts a checkpoint to a template, and the choices they imply."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tsckpt._core.dtypes import DType
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import Box, Shape, shape_of, whole_box
from tsckpt._values.mismatches import Mismatch, UnfitTensorError
from tsckpt._values.object_graph import VALUE_SUFFIX
from tsckpt._values.patterns import Globs, Patterns, RenameRules, checked_rules
from tsckpt._values.pieces import Piece, box_of_piece
from tsckpt._values.saved import Cursor

_Type = tuple[Shape, DType]


class Adaptation(NamedTuple):
    """The arguments of `load` that loosen the match. With the defaults, it must be exact."""

    rename: tuple[tuple[str, str], ...] = ()
    exclude: tuple[str, ...] = ()
    resize: tuple[str, ...] = ()
    cast: bool = False
    device: Any = None
    strict: bool = True

    @classmethod
    def checked(
        cls,
        rename: RenameRules | None,
        exclude: Patterns | None,
        resize: Patterns | None,
        cast: bool,
        device: Any,
        strict: bool,
    ) -> "Adaptation":
        """Build one from a user's arguments, and raise if one is malformed."""
        if cast not in (True, False):
            raise InvalidArgumentError(
                f"cast is True or False, not {cast!r:.100}; the values in into have the dtypes"
            )
        globs = _checked_globs("exclude", exclude), _checked_globs("resize", resize)
        return cls(checked_rules(rename or ()), *globs, bool(cast), device, bool(strict))


def _checked_globs(option: str, globs: Any) -> tuple[str, ...]:
    is_several = isinstance(globs, Iterable) and not isinstance(globs, str)
    found = tuple(globs) if is_several else () if globs is None else (globs,)
    if not all(isinstance(glob, str) for glob in found):
        raise InvalidArgumentError(f"{option} is a glob or a list of them, not {globs!r:.100}")
    return found


class Fit(NamedTuple):
    """Which part of a stored tensor goes to which part of its target. None means all of it."""

    box: Box | None
    part: Box | None = None
    is_covered: bool = True  # whether the whole target gets values, on all ranks together


_EXACT = Fit(None)


class MatchRules:
    """Decides, for one restore, what is left out and which tensors may differ from their targets.

    `skipped` has the paths that `strict=False` leaves out, which count as excluded. `mirrors` maps
    the paths of containers with an optimizer's state to those of the parameters that they follow.
    """

    def __init__(
        self, options: Adaptation, skipped: Iterable[str], mirrors: Mapping[str, str]
    ) -> None:
        self.options, self._mirrors = options, mirrors
        self._exclude, self._resize = Globs(options.exclude), Globs(options.resize)
        self._skipped = set(skipped)
        self.may_exclude = bool(self._exclude or self._skipped)
        self.excluded: set[str] = set()  # the names of stored values
        self.resizable: set[str] = set()  # likewise
        self._dropped: set[str] = set()  # `excluded` as parameters may be named
        self._kept: set[str] = set()  # the paths at which the template keeps its values
        self._resized: set[str] = set()  # those at which it has another shape

    def select(self, saved: Cursor) -> None:
        """Find the stored values, under a cursor, that are excluded or may be resized."""
        if not (self.may_exclude or self._resize):
            return
        if self.excludes(saved):
            self.excluded.update(names := list(saved.values()))
            self._dropped.update(map(dotted, names))
            self._dropped.add((saved.path or "").rpartition("/")[2])
        if saved.path is not None and self._resize.match(*self._names_of(saved)):
            self.resizable.update(saved.values())
        for key in saved.branch.children if saved.branch else ():
            self.select(saved.exact_child(key))

    def excludes(self, saved: Cursor) -> bool:
        """Return whether the value at a cursor is left out, whether or not one is stored."""
        if not self.may_exclude or saved.path is None:
            return False
        names = self._names_of(saved)
        is_skipped = saved.tensor in self.excluded or not self._skipped.isdisjoint(names)
        return self._exclude.match(*names) or is_skipped

    def excludes_within(self, saved: Cursor) -> bool:
        """Return whether any saved value below a cursor is left out."""
        keys = saved.branch.children if self.may_exclude and saved.branch else ()
        children = map(saved.exact_child, keys)
        return any(self.excludes(child) or self.excludes_within(child) for child in children)

    def is_skipped(self, saved: Cursor) -> bool:
        """Return whether an earlier try has found a mismatch at a cursor."""
        return not self._skipped.isdisjoint(self._names_of(saved))

    def unmatched_globs(self) -> set[str]:
        return {*self._exclude.unmatched, *self._resize.unmatched}

    def record_kept(self, saved: Cursor) -> None:
        """Record that the template keeps its value at a cursor."""
        self._kept.update(dotted(path) for path in (saved.path, saved.stored_path) if path)

    def keeps(self, path: str) -> bool:
        """Return whether the template keeps its value at a path, or a container of that."""
        ends = (match.start() for match in re.finditer("/|$", path))
        return any(dotted(path[:end]) in self._kept for end in ends)

    def drops(self, parameter: str) -> bool:
        """Return whether a stored parameter is excluded, given a name that an optimizer has."""
        return dotted(parameter.replace(":", "/")) in self._dropped

    def is_resized(self, path: str) -> bool:
        """Return whether the template's tensor at a path gets values of another shape."""
        return dotted(path) in self._resized

    def may_resize(self, path: str) -> bool:
        return self._resize.match(path, dotted(path))

    def adapts(self, name: str, stored: _Type, own: _Type) -> bool:
        """Return whether a stored tensor differs from its target, but only as the options allow."""
        return stored != own and self._lacking_options(name, stored, own) == ()

    def mismatch(self, name: str, stored: _Type, own: _Type) -> Mismatch:
        """Return the mismatch for a stored tensor that does not fit its target."""
        return Mismatch(
            name, _difference(stored, own), self._lacking_options(name, stored, own) or ()
        )

    def fit(
        self, name: str, stored: _Type, own: _Type, piece: Piece | None = None, whose: str = "into"
    ) -> Fit:
        """Return how a stored tensor fits a target, which may be a piece, or raise.

        `whose` names the target in the error message.
        """
        if piece is None and stored == own:
            return _EXACT
        box, shape = None, own[0]
        if piece is not None:
            box, shape = box_of_piece(piece, shape), piece.shape
        if (options := self._lacking_options(name, stored, (shape, own[1]))) != ():
            reason = _difference(stored, (shape, own[1]), whose)
            if shape == stored[0][::-1] != stored[0]:  # so `resize` would be bad advice
                raise UnfitTensorError(f"{reason}; it may be transposed, which `convert` can undo")
            raise UnfitTensorError(reason, options or ())
        if shape == stored[0]:
            return Fit(box)
        self._resized.add(dotted(name))
        pairs = zip(box or whole_box(shape), stored[0], strict=True)
        common = tuple(range(min(axis.start, size), min(axis.stop, size)) for axis, size in pairs)
        is_covered = all(wanted <= size for wanted, size in zip(shape, stored[0], strict=True))
        return Fit(common, whole_box(shape_of(common)), is_covered)

    def _lacking_options(self, name: str, stored: _Type, own: _Type) -> tuple[str, ...] | None:
        """Return the options that a tensor still needs to fit, or None if none would do."""
        (stored_shape, stored_dtype), (shape, dtype) = stored, own
        # An empty object array could be of strings or of variants.
        is_same_dtype = dtype is stored_dtype or dtype.kind == stored_dtype.kind == "O"
        are_floats = dtype.is_float and stored_dtype.is_float
        if len(shape) != len(stored_shape) or not (is_same_dtype or are_floats):
            return None
        lacks_resize = shape != stored_shape and name not in self.resizable
        return ("resize",) * lacks_resize + ("cast",) * (not (is_same_dtype or self.options.cast))

    def _names_of(self, saved: Cursor) -> list[str]:
        """Return all the names that a pattern may use for the value at a cursor."""
        paths = [saved.path or "", *self._mirrored(saved.path or "")]
        if (tensor := saved.tensor) is None:  # so that "optimizer/*" takes the container too
            paths += [f"{path}/" for path in paths]
        else:
            paths += tensor, tensor.removesuffix(VALUE_SUFFIX)
        return list({*paths, *map(dotted, paths)})

    def _mirrored(self, path: str) -> Iterator[str]:
        for mirror, parameters in self._mirrors.items():
            if path.startswith(mirror):
                yield parameters + path.removeprefix(mirror)


def _difference(stored: _Type, own: _Type, whose: str = "into") -> str:
    return f"it is stored as {stored[1].name} {stored[0]}, but {whose} has {own[1].name} {own[0]}"


def dotted(path: str) -> str:
    """Return a path as DCP and flat state dicts spell it."""
    return path.replace("/", ".")
