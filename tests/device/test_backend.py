"""The second device refuses and counts what a GPU would. Otherwise the other tests here could not fail."""

import pytest
import torch
import torch.distributed as dist

from tests.device.backend import counted, device_of_rank
from tests.device.steps import GPU
from tests.ranks import run_on_ranks


@pytest.mark.parametrize("other", ["cpu", "fake:1"])
def test_an_operation_on_two_devices_raises(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=GPU) + torch.ones(2, device=other)


def test_a_cpu_scalar_goes_with_any_device():
    assert (torch.ones(2, device=GPU) * torch.tensor(3.0)).tolist() == [3, 3]


@pytest.mark.parametrize(
    "wait",
    [float, bool, torch.Tensor.tolist, torch.nonzero, lambda x: x[x > 0], lambda x: x.copy_(torch.ones(1))],
)
def test_what_makes_the_host_wait_is_counted(wait):
    tensor = torch.ones(1, device=GPU)
    with counted() as counts:
        wait(tensor)
    assert counts["sync"] >= 1


def test_foreach_is_batched_only_on_cudas_fast_path():
    tensors = [torch.ones(2, 3, device=GPU, dtype=torch.bfloat16) for _ in range(200)]
    transposed = [tensor.T.contiguous().T for tensor in tensors]
    float32_factor = torch.ones((), device=GPU)
    for others, launches in ((2.0, 2), (tensors, 4), (transposed, 200), (float32_factor, 200)):
        with counted() as counts:
            torch._foreach_mul_(tensors, others)
        assert counts["launch"] == launches


def test_the_peak_of_memory_is_counted():
    with counted() as counts:
        torch.ones(1000, device=GPU).add(1).add(1)
    assert counts["bytes"] == 8000


def reduce_in_the_wrong_places():
    device = device_of_rank()
    for wrong, message in (("cpu", "No backend type"), ("fake:3", "Duplicate GPU")):
        with pytest.raises(RuntimeError, match=message):
            dist.all_reduce(torch.ones(1, device=wrong))
    dist.all_reduce(total := torch.ones(1, device=device))
    return total.item()


def test_a_process_group_serves_only_each_ranks_own_device():
    assert run_on_ranks(reduce_in_the_wrong_places, backend="fake:gloo") == [2, 2]
