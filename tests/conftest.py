"""One suite serves a GPU, an emulated driver and Triton's interpreter, whichever is there."""

import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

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


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case, not a sample")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(scope="session")
def full(request):
    return request.config.getoption("--full")


@pytest.fixture(scope="session")
def device():
    """Where the kernels' tensors live."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def compile_for():
    from tests.compiler import compiler

    with compiler() as ask:
        yield ask


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["WEIGHTPRESS_CACHE"] = str(tmp_path_factory.mktemp("tuning"))
