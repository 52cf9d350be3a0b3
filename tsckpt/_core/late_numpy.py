"""NumPy for the modules that a listing needs. Importing it would take as long as all the rest."""

from typing import TYPE_CHECKING, Any

__all__ = ["np"]


class _Numpy:
    """Imports NumPy when it is first asked for a name, and keeps each name that it has given."""

    def __getattr__(self, name: str) -> Any:
        import numpy

        setattr(self, name, value := getattr(numpy, name))
        return value


if TYPE_CHECKING:
    import numpy as np
else:
    np = _Numpy()
