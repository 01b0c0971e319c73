"""The examples of docs/trainers/others.md, each against a plain loop or the library's own choice."""

import copy
import sys

import lightning
import pytest
import timm.optim
import torch
from diffusers import UNet2DModel
from torch import nn
from torch.utils.data import DataLoader

from optfactory import build_optimizer
from tests.integrations.pages import blocks, save_files


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    save_files("others.md")
    torch.manual_seed(0)


def run(word, **given):
    (code,) = [code for code in blocks("others.md", "python") if word in code]
    exec(code, given)
    return given


def plain_loop(model, loader, loss_of):
    model = copy.deepcopy(model)
    optimizer = build_optimizer(model, "optimizer.yaml", total_steps=len(loader))
    for batch in loader:
        loss_of(model, *batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def assert_same(first, second):
    torch.testing.assert_close(list(first.parameters()), list(second.parameters()), rtol=0, atol=0)


def regression():
    return nn.Linear(4, 2), DataLoader([(torch.randn(4), torch.randn(2)) for _ in range(8)], 2)


def squared_error(model, inputs, targets):
    return (model(inputs) - targets).square().mean()


def test_diffusers():
    unet = UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 8),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )
    loader = DataLoader([(torch.randn(3, 8, 8), step, torch.randn(3, 8, 8)) for step in range(8)], 2)
    expected, _ = plain_loop(unet, loader, lambda m, x, t, noise: (m(x, t).sample - noise).square().mean())
    run("Accelerator", unet=unet, loader=loader)
    assert_same(unet, expected)


def test_fabric_trains_and_its_checkpoint_loads():
    model, loader = regression()
    expected, stepped = plain_loop(model, loader, squared_error)
    fabric = run("Fabric", model=model, loader=loader)["fabric"]
    assert_same(model, expected)

    new = nn.Linear(4, 2)
    new, optimizer = fabric.setup(new, build_optimizer(new, "optimizer.yaml", total_steps=4))
    fabric.load("last.ckpt", {"model": new, "optimizer": optimizer})
    torch.testing.assert_close(optimizer.state_dict()["state"], stepped.state_dict()["state"], rtol=0, atol=0)
    assert [group["lr"] for group in optimizer.param_groups] == [g["lr"] for g in stepped.param_groups]


def test_timm_exempts_the_same_parameters_from_decay():
    names = run("timm")
    own = timm.optim.create_optimizer_v2(names["model"], "adamw", weight_decay=0.01)
    found, expected = (
        {param: group["weight_decay"] for group in optimizer.param_groups for param in group["params"]}
        for optimizer in (names["optimizer"], own)
    )
    assert found == expected


def test_lightning_cli(monkeypatch):
    model, loader = regression()

    class MyLightningModule(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = copy.deepcopy(model)

        def training_step(self, batch):
            return squared_error(self.model, *batch)

        def train_dataloader(self):
            return loader

    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", "fit.yaml"])
    cli = run("LightningCLI", MyLightningModule=MyLightningModule, __name__=__name__)["cli"]
    assert_same(cli.model, plain_loop(model, loader, squared_error)[0])
