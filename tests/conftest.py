import atexit
import gc
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

# Before anything imports Prefect, Ray, the hub or an S3 client: tests talk to nothing but their own loopback servers.
for name in [name for name in os.environ if name.startswith(("LOOKALIKE_", "PREFECT_", "AWS_"))]:
    del os.environ[name]
_home = tempfile.mkdtemp(prefix="tests-home-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
os.environ.update(
    PREFECT_HOME=f"{_home}/prefect",
    XDG_CACHE_HOME=f"{_home}/cache",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    DO_NOT_TRACK="1",
    RAY_USAGE_STATS_ENABLED="0",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_OFFLINE="1",
    LOOKALIKE_PATIENCE_S="0.5",
    AWS_MAX_ATTEMPTS="1",
    # Tests run side by side, and a thread that spins while it waits takes a core from the one that it waits for.
    OMP_WAIT_POLICY="PASSIVE",
    # For the tiny model, waking a second thread or starting a second loader costs more than the work.
    OMP_NUM_THREADS="1",
)

# A shell starts background jobs with Ctrl-C ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["tests.support.servers", "tests.support.models", "tests.support.runs", "tests.support.forking"]

# The longest start first, so that no worker is left alone with one at the end.
_FIRST = ["e2e/test_schedule.py", "e2e/test_ray.py", "test_demo.py", "e2e/"]


def pytest_collection_modifyitems(items):
    def place(item):
        return next((at for at, start in enumerate(_FIRST) if item.nodeid.startswith(f"tests/{start}")), len(_FIRST))

    items.sort(key=place)
    gc.freeze()  # Otherwise the collector walks all that the tests have imported, again and again.


def _folder_from(variable):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to run this test")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def data_dir():
    """Outside data: a folder that holds `feeds/`, `formats/`, `grocery/` and `photos/`."""
    return _folder_from("TEST_DATA_DIR")


@pytest.fixture(scope="session")
def real_model():
    """A folder that holds facebook/dinov2-small."""
    return _folder_from("TEST_MODEL_DIR")
