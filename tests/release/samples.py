"""Golden samples of states. Each is a folder, `fixtures/released/<version>/states/<name>`."""

import pytest

import tsckpt
from tests.support import RELEASED


def saving(make_state, file="state", **options):
    """A function that writes the sample into a folder, for `freeze.py`."""
    return lambda folder: tsckpt.save(folder / file, make_state(), **options)


def each_release(name):
    """Runs a test with the `sample` of that name from each release. With none, the test fails."""
    folders = sorted(RELEASED.glob(f"*/states/{name}")) or [RELEASED / "none/states" / name]
    return pytest.mark.parametrize("sample", folders, ids=lambda folder: folder.parents[1].name)


def format_of(sample):
    """The version of the stored format that a sample's release wrote."""
    return {"0.1.0": 1, "0.1.0+2b206e7": 2, "0.2.0": 3}[sample.parents[1].name]
