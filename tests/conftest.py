"""One suite serves a GPU, an emulated driver and Triton's interpreter, whichever is there."""

import os
import sys
import zlib

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.checkpoint.fixtures"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def _has_driver():
    if torch.cuda.is_available():
        return True
    if "triton" not in sys.modules:  # no plugin has installed one
        return False
    try:
        return sys.modules["triton"].runtime.driver.active is not None
    except RuntimeError:
        return False


if not _has_driver():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.pop("WEIGHTPRESS_AUTOTUNE", None)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


# `make test` runs one in six of the tests here, and all others. `make test-rest` completes it.
SLOW = (
    *("tests/kernels/", "tests/matmul/", "tests/formats/test_reference", "tests/test_install"),
    *("tests/bench/test_bench", "tests/compiled/test_budgets", "tests/compiled/test_compile"),
    *("tests/checkpoint/runner/test_jobs", "tests/checkpoint/test_round_trip"),
    *("tests/checkpoint/dialects/test_stock_loaders", "tests/engines/test_load_model"),
    *("tests/engines/test_save_pretrained", "tests/quant/"),
)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case, not a sample")
    parser.addoption("--part", choices=["quick", "rest"], help="one of the two parts of a run")


def _part_of(item):
    slow = item.nodeid.startswith(SLOW) and not item.get_closest_marker("quick")
    return "rest" if slow and zlib.crc32(item.nodeid.encode()) % 6 else "quick"


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        sampled = config.getoption("--full") or not item.get_closest_marker("full")
        return sampled and config.getoption("--part") in (None, _part_of(item))

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.fixture(scope="session")
def full(request):
    return request.config.getoption("--full")


@pytest.fixture(scope="session")
def device():
    """Where the kernels' tensors live."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def compile_for():
    from tests.compiled.compiler import compiler

    with compiler() as ask:
        yield ask


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["WEIGHTPRESS_CACHE"] = str(tmp_path_factory.mktemp("tuning"))
