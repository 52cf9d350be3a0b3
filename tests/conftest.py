import functools
import os
import signal
import urllib.request

import pytest
from hypothesis import HealthCheck, settings

from tsckpt._storage import retry
from tsckpt._storage.staging import copying

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="run the tests that need gigabytes")
    parser.addoption("--operations", type=int, default=2400, help="for the manager's model test")


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if "tf" in item.fixturenames or item.path.parent.name in ("frameworks", "oracle"):
            item.add_marker("framework")


@functools.cache
def is_hub_reachable():
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    try:
        urllib.request.urlopen(f"{hub}/distilbert/distilgpt2/resolve/main/config.json", timeout=10)
    except OSError:
        return False
    return True


def pytest_runtest_setup(item):
    # In CI, being offline must fail these, or they could go unrun for ever.
    if item.get_closest_marker("download") and not os.environ.get("CI") and not is_hub_reachable():
        pytest.skip("downloads a model, and the Hugging Face hub cannot be reached")
    if item.get_closest_marker("large") and not item.config.getoption("--large"):
        pytest.skip("needs gigabytes of memory and disk; pass --large")
    if item.get_closest_marker("posix") and os.name != "posix":
        pytest.skip("needs a POSIX system")


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_raises():
    """A shell's background jobs ignore SIGINT, and Python leaves it so."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def path(tmp_path):
    """A prefix in an empty folder."""
    return str(tmp_path / "model")


@pytest.fixture(params=["v1", "v2"])
def format(request):
    return request.param


@pytest.fixture
def no_pauses(monkeypatch):
    """Between the tries after a passing fault."""
    monkeypatch.setattr(retry, "PAUSES", [0] * len(retry.PAUSES))


@pytest.fixture
def mock_store(monkeypatch):
    """An empty store at mock://, whose every request a test can watch or fail."""
    pytest.importorskip("fsspec")
    from tests.storage.mock_store import MockStore

    monkeypatch.setattr(MockStore, "objects", {})
    return MockStore


@pytest.fixture
def all_files_are_large(monkeypatch):
    """So that on a store, they are uploaded as they are written."""
    monkeypatch.setattr(copying, "MAX_HELD_FILE_BYTES", 0)


@pytest.fixture(scope="session")
def tf():
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    return pytest.importorskip("tensorflow", reason="TensorFlow is not installed")
