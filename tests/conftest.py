import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

from optfactory._algorithms import registry

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# These import what only the environments of `make test-torchtitan` have, and that names them.
collect_ignore_glob = ["*/test_torchtitan*.py", "*/test_other_trainers.py"]

# Folders, files and tests whose outcome depends on the release of torch, OmegaConf or Rich.
DEPEND_ON_VERSIONS = (
    "tests/algorithms/test_elementwise.py",
    "tests/algorithms/test_other_libraries.py::test_a_count_in_the_group_goes_through_dcp",
    "tests/algorithms/test_registry.py",
    "tests/audits/",
    "tests/checkpoint/",
    "tests/controls/",
    "tests/driver/",
    "tests/explain/",
    "tests/optim/",
    "tests/plan/test_rules.py",
    "tests/runtime/",
    "tests/source/",
    "tests/spec/test_fuzz.py",
    "tests/test_cli.py",
    "tests/test_pickles.py",
    "tests/test_stored_data.py",
    "tests/test_torch_private.py",
    "tests/timeline/",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        uses_ranks = hasattr(item.module, "run_on_ranks") and "sentence_transformers" not in item.nodeid
        if item.nodeid.startswith(DEPEND_ON_VERSIONS) or uses_ranks:
            item.add_marker("versions")


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Hides what is imported so far from the collector, and from our searches for wrappers and schedulers.

    Each would otherwise walk the million objects of the libraries that the tests use.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    """What a test registers is gone after it."""
    monkeypatch.setattr(registry, "_classes", dict(registry._classes))


@pytest.fixture(autouse=True)
def one_thread():
    """On tensors this small, threads only wait for each other: many times as long on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def write(tmp_path):
    """Saves text or bytes as a file, and returns its path."""

    def write(content, name="train.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write
