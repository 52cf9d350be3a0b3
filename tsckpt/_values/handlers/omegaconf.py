"""The handler for OmegaConf configs, which are saved as the values that they resolve to."""

import contextlib
import copy
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._values.handlers.base import Container, Handler, Wrapper
from tsckpt._values.read_queue import Thunk
from tsckpt._values.restoring import Restore
from tsckpt._values.saved import Cursor


class Configs(Handler):
    """Handles configs.

    Each is rebuilt as a whole, since it copies and validates what it is given.
    """

    def accepts(self, value: Any) -> bool:
        return isinstance(value, getattr(sys.modules.get("omegaconf"), "Container", ()))

    def unpack(self, value: Any) -> Container | Wrapper | None:
        return Wrapper(_resolved(value))

    def is_plain(self, restore: Restore, value: Any, depth: int) -> bool:
        return True

    def match(self, restore: Restore, saved: Cursor, template: Any) -> Thunk | None:
        new = restore.match(saved, _resolved(template))
        return new and restore.checked(saved, lambda: _rebuilt(template, new()))

    def build(self, restore: Restore, saved: Cursor, like: Any) -> Thunk:
        new = restore.build(saved, _resolved(like))
        return lambda: _rebuilt(like, new())

    def update(self, restore: Restore, template: Any, new: Any) -> Any:
        omegaconf = sys.modules["omegaconf"]
        if type(new) is not type(template) or omegaconf.OmegaConf.is_readonly(template):
            return restore.copy_containers(new)
        restore.mark_updated(template)
        _assign(template, _escaped(_resolved(new)))
        return template

    def copy(self, value: Any, copy_child: Callable[[Any], Any]) -> Any:
        return copy.deepcopy(value)


def _resolved(config: Any) -> Any:
    with _translate_errors():
        return sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=True)


def _rebuilt(old: Any, values: Any) -> Any:
    """Return a config with the schema and flags of `old`, or `values` if it cannot hold them."""
    if not _can_hold(old, values):
        return values
    with _translate_errors():
        _assign(new := copy.deepcopy(old), _escaped(values))
    return new


def _escaped(value: Any) -> Any:
    """Escape "${" in resolved strings, so that OmegaConf does not interpolate them again."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if type(value) is str else value


def _can_hold(config: Any, values: Any) -> bool:
    omegaconf = sys.modules["omegaconf"]
    if isinstance(config, omegaconf.DictConfig):
        return isinstance(values, dict)
    return isinstance(config, omegaconf.ListConfig) and isinstance(values, list)


def _assign(config: Any, values: Any) -> None:
    """Replace a config's contents in place. Nested configs are reused, to keep their schemas."""
    omegaconf = sys.modules["omegaconf"]
    with omegaconf.flag_override(config, ["readonly", "struct"], False):
        if isinstance(values, list):
            config.clear()
            config.extend(values)
            return
        for key in config.keys() - values.keys():
            del config[key]
        for key, value in values.items():
            is_own = key in config and not omegaconf.OmegaConf.is_interpolation(config, key)
            if is_own and _can_hold(config[key], value):
                _assign(config[key], value)
            else:
                config[key] = value


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise OmegaConf's errors as `InvalidArgumentError`."""
    try:
        yield
    except sys.modules["omegaconf"].errors.OmegaConfBaseException as error:
        raise InvalidArgumentError(f"OmegaConf refuses it: {str(error).splitlines()[0]}") from error
