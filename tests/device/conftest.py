"""These tests need a process of their own, which `make test-device` gives them."""

import pytest

from tests.device import backend


@pytest.fixture(autouse=True)
def with_triton():
    backend.use_triton()
