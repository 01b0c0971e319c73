"""The back ends that this folder's tests run on."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import pytest
import torch

from optfactory.optim._kernels import fused

if os.environ.get("TRITON_INTERPRET") == "1":  # `make test-triton` gives the CUDA kernel the CPU's tensors.
    fused.COMPILERS["cpu"] = fused.COMPILERS["cuda"]

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


@dataclass
class Where:
    backend: Any
    device: str


@pytest.fixture
def one_thread():
    """Unlike the other tests, these run on as many threads as the process has."""


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


@pytest.fixture(params=["reference", "fused"])
def where(request, device):
    return Where(request.param, device)
