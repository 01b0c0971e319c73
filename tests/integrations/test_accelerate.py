import os

import pytest
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch.optim.lr_scheduler import ConstantLR

from examples.staged_task import loss_of, new_model, rows
from examples.train_accelerate import train
from optfactory import ConfigError, build_optimizer
from tests.integrations.trainers import (
    accelerate_with_fsdp,
    as_launched,
    assert_close,
    plain_loop,
    weights_of,
)
from tests.ranks import run_on_ranks


def constant(optimizer):
    return ConstantLR(optimizer, 1)


def test_the_example_equals_the_plain_loop_and_resumes(tmp_path):
    unbroken, resumed = weights_of(train(tmp_path)), weights_of(train(tmp_path, resume=True))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert_close(unbroken, plain_loop(constant))


def on_two_ranks(folder):
    as_launched()
    os.environ["ACCELERATE_USE_CPU"] = "true"
    unbroken = train(folder / "ddp")
    assert isinstance(unbroken, torch.nn.parallel.DistributedDataParallel)
    found = weights_of(unbroken), weights_of(train(folder / "ddp", resume=True))

    def under_fsdp1():
        plugin = FullyShardedDataParallelPlugin(state_dict_type="SHARDED_STATE_DICT", use_orig_params=True)
        with accelerate_with_fsdp(plugin):
            accelerator = Accelerator()
        model = new_model()
        return accelerator, *accelerator.prepare(model, build_optimizer(model, {"name": "adamw"}))

    accelerator, model, optimizer = under_fsdp1()
    accelerator.backward(loss_of(model, rows()))
    optimizer.step()
    accelerator.save_state(str(folder / "fsdp"))
    with pytest.raises(ConfigError, match=r"(?s)is missing.*save with FULL_STATE_DICT, or use FSDP2"):
        under_fsdp1()[0].load_state(str(folder / "fsdp"))
    return found


@pytest.mark.hf_fsdp
def test_two_ranks_equal_the_plain_loop_and_resume_and_fsdp1s_empty_template_is_named(tmp_path):
    (unbroken, resumed), other_rank = run_on_ranks(on_two_ranks, tmp_path)
    torch.testing.assert_close([resumed, *other_rank], [unbroken] * 3, rtol=0, atol=0)
    assert_close(unbroken, plain_loop(constant))
