"""A model with a weight that the ranks share, and an expert that is each rank's own."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from optfactory import build_optimizer
from optfactory.optim._shards import local_values

STEPS = 5
BOTH_EXPERTS = pytest.approx(10**2 + 1**2, rel=1e-4)


class SharedAndExpert(nn.Module):
    """Each element's gradient is 1 in `shared`, and `load` in `expert`."""

    def __init__(self):
        super().__init__()
        self.shared, self.expert = (nn.ParameterList([torch.zeros(8, 8)]) for _ in range(2))

    def forward(self, load):
        return self.shared[0].sum() + load * self.expert[0].sum()


def counted_loads(wrapper, device="cpu", loads=(10.0, 1.0)):
    """The sum of the squared loads that went into the norm, as the move of the shared weight shows it."""
    wrapped = model = SharedAndExpert().to(device)
    if wrapper == "fsdp2":
        fully_shard(
            model, mesh=init_device_mesh(torch.device(device).type, (2,)), ignored_params={model.expert[0]}
        )
    optimizer = build_optimizer(model, {"name": "sgd", "lr": 1, "clip_grad_norm": 1})
    if wrapper == "ddp":
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["expert.0"])
        wrapped = DistributedDataParallel(model)
    for _ in range(STEPS):
        wrapped(loads[dist.get_rank()]).backward()
        if wrapper is None:
            dist.all_reduce(model.shared[0].grad.div_(2))
        grad = local_values(model.shared[0].grad)[0, 0].item()  # With gloo, torch 2.7's FSDP2 sums it.
        optimizer.step()
        optimizer.zero_grad()
    norm = STEPS * grad / local_values(model.shared[0])[0, 0].item()
    return norm**2 / 64 - grad**2
