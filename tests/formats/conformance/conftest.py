"""What every format must do. Each test here runs over all formats in the registry that can write.

A new format needs only its line in `HOLDS` of tests/support.py.
"""

import numpy as np
import pytest

from tsckpt._formats import registry


@pytest.fixture(params=registry.writable_names())
def format(request):
    return request.param


@pytest.fixture
def path(tmp_path, format):
    """A prefix, or a file's name, in an empty folder."""
    return str(tmp_path / f"model{registry.named(format).suffix or ''}")


@pytest.fixture
def number(format):
    """Makes a number that the format lists among its tensors. A pickle holds Python's as such."""
    return np.array if registry.named(format).holds_plain_values else lambda value: value
