"""The options, the fixtures and the table of results."""

import os
import shutil
from pathlib import Path

import pytest

from bench.race import RESULTS
from bench.report import chart, print_table
from tsckpt._kernels.encoding import _crc32c

CHART = Path("build/speed.svg")
ROUTINES = list(_crc32c.crc32c_by_routine(b""))  # with the fastest last


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="add the slow and the large races")
    parser.addoption(
        "--crc",
        choices=ROUTINES,
        default=ROUTINES[-1],
        help="the CRC routine; 'pclmul' is that of a CPU without VPCLMULQDQ",
    )


def pytest_configure(config):
    _crc32c.use_routine(config.getoption("--crc"))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--large"):
        items[:] = [item for item in items if not item.get_closest_marker("large")]


@pytest.fixture
def folder(tmp_path):
    """Removed at once, since pytest would keep gigabytes from the last three runs."""
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.fixture
def path(folder):
    return str(folder / "model")


@pytest.fixture
def empty_folder(folder):
    """Deletes the last run's files and waits for the disk, so that nobody is timed doing it."""

    def empty():
        shutil.rmtree(folder)
        folder.mkdir()
        os.sync()

    return empty


@pytest.fixture(scope="session")
def tf():
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow

    return tensorflow


def pytest_terminal_summary(terminalreporter):
    if RESULTS:
        terminalreporter.section("medians, and how many times as fast tsckpt is")
        print_table(RESULTS, terminalreporter.write_line)
        CHART.parent.mkdir(exist_ok=True)
        CHART.write_text(chart(RESULTS))
        terminalreporter.write_line(f"The chart is in {CHART}.")
