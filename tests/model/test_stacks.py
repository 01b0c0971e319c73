"""Stacks, and what feeds them, in hand-written models."""

import subprocess
import sys

import pytest
from torch import nn

from optfactory._model.inventory import take_inventory


def linear():
    return nn.Linear(4, 4, bias=False)


def mlp():
    return nn.Sequential(linear(), nn.GELU(), linear())


def block():
    return nn.ModuleDict({"mlp": mlp(), "experts": nn.ModuleList([mlp(), mlp()])})


def blocks(count=2):
    return nn.ModuleList(block() for _ in range(count))


def model_of(**members):
    return nn.ModuleDict(members)


STACKS = {
    "not what is inside a block": (model_of(h=blocks(3)), {"h": 3}),
    "one block": (model_of(h=blocks(1), mlp=mlp()), {"h": 1}),
    "two towers": (model_of(a=model_of(h=blocks()), b=nn.Sequential(*blocks(3))), {"a.h": 2, "b": 3}),
    "not a small Sequential": (model_of(bridge=mlp(), h=blocks()), {"h": 2}),
    "not a list of embeddings": (model_of(codes=nn.ModuleList([nn.Embedding(4, 4)]), h=blocks()), {"h": 2}),
    "not a list of heads": (model_of(h=blocks(), heads=nn.ModuleList([mlp(), mlp()])), {"h": 2}),
    "a list of plain layers": (model_of(h=nn.ModuleList([linear(), linear()]), top=mlp()), {"h": 2}),
    "nothing but a Sequential": (mlp(), {"": 3}),
    "a Sequential around a stack": (nn.Sequential(linear(), model_of(h=blocks()), linear()), {"1.h": 2}),
    "a pipeline part": (model_of(h=nn.ModuleDict({"4": block(), "5": block()})), {"h": 6}),
    "placeholders": (model_of(h=nn.ModuleList([block(), nn.Identity(), None])), {"h": 3}),
    "not a chain in blocks without numbers": (model_of(a=model_of(mlp=mlp()), b=model_of(mlp=mlp())), {}),
    "not a classifier": (model_of(features=mlp(), classifier=mlp()), {"features": 3}),
    "none": (model_of(a=linear(), b=linear()), {}),
}


@pytest.mark.parametrize("kind", STACKS)
def test_stacks(kind):
    model, expected = STACKS[kind]
    inventory = take_inventory(model)[0]
    assert inventory.stacks == expected
    for info in inventory.params:
        inside = any(info.name.startswith(f"{stack}." if stack else "") for stack in expected)
        assert [info.name.startswith(f"{block.path}.") for block in info.blocks] == [True] * inside


def feeding_modules(model, stack):
    inventory = take_inventory(model)[0]
    return {inventory.params[index].name.removesuffix(".weight") for index in inventory.feeders(stack)}


class Backwards(nn.Module):
    """Registers its members in the reverse of the order in which it uses them."""

    def __init__(self):
        super().__init__()
        self.d, self.c, self.h, self.b, self.a = (
            linear(),
            linear(),
            nn.Sequential(*blocks()),
            linear(),
            linear(),
        )

    def forward(self, x):
        return self.d(self.c(self.h(self.b(self.a(x)))))


class Roundabout(Backwards):
    def prepare(self, x):
        return self.b(self.a(x.to(self.d.weight.dtype)))

    def forward(self, x):
        caches = [None] * len(self.h)
        x = self.prepare(x)
        for layer, cache in zip(self.h, caches, strict=True):
            x = layer(x, cache)
        return self.d(self.c(x))


class Inherited(Roundabout):
    def forward(self, x):
        return super().forward(x).float()


@pytest.mark.parametrize("cls", [Backwards, Roundabout, Inherited])
def test_the_order_of_use_decides_what_feeds(cls):
    assert feeding_modules(cls(), "h") == {"a", "b"}


def test_without_a_forward_names_and_the_order_of_registration_decide():
    model = model_of(final=linear(), stem=linear(), h=blocks(), top=linear(), pos_embed=nn.Embedding(4, 4))
    assert feeding_modules(model, "h") == {"stem", "pos_embed"}


def test_a_tied_head_counts_as_the_embedding():
    model = model_of(head=linear(), table=nn.Embedding(4, 4), h=blocks())
    model.head.weight = model.table.weight
    assert feeding_modules(model, "h") == {"head"}


def test_planning_reads_an_inventory_without_torch():
    code = "import sys, optfactory._model.info; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
