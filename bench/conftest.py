"""The options, the fixtures and the table of results."""

import os
import shutil
from pathlib import Path

import pytest

from bench.limit import Limit
from bench.race import RESULTS
from bench.report import chart, print_table

CHART = Path("build/speed.svg")


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="add the slow and the large races")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--large"):
        items[:] = [item for item in items if not item.get_closest_marker("large")]
    # Once it has been written to, the S3 server takes processor time from every later race.
    items.sort(key=lambda item: item.path.name == "test_s3.py")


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
def limit(tmp_path_factory):
    return Limit(tmp_path_factory.mktemp("limit"))


@pytest.fixture(scope="session")
def tf():
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow

    return tensorflow


def pytest_terminal_summary(terminalreporter):
    if RESULTS:
        terminalreporter.section("best times, and how many times as fast tsckpt is")
        print_table(RESULTS, terminalreporter.write_line)
        CHART.parent.mkdir(exist_ok=True)
        CHART.write_text(chart(RESULTS))
        terminalreporter.write_line(f"The chart is in {CHART}.")
