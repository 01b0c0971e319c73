"""A small staged run that can be cut, saved and resumed."""

import copy

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.nn import functional as F

from optfactory import build_optimizer
from tests.models import Decoder
from tests.saving import through_file

# Layer 1 trains, rests and trains again. The embedding starts last, and the final norm never trains.
STAGES = [
    {"name": "align", "steps": 2, "train_only": {"modules": "layers.1"}},
    {"name": "tune", "steps": 3, "warmup_steps": 3, "frozen_modules": "tok_embeddings,layers.1"},
    {"name": "full", "warmup_steps": 2},
]
STEPS = 7


def config(name="adamw", **keys):
    return {
        "name": name,
        "lr": 1e-2,
        "frozen_modules": "^norm",
        "param_groups": [{"name": "biases", "role": "bias", "lr_scale": 0.5}],
        "stages": STAGES,
        **keys,
    }


def mixed_config(other="sgd", **options):
    rules = [{"name": "matrices", "role": "matrix", "optimizer": other, "lr": 2e-2, **options}]
    return config("decoupled_adamw", weight_decay=0, param_groups=rules)


def new_model(dtype=torch.float32, tied=False):
    torch.manual_seed(0)
    return Decoder(depth=2, tied=tied).to(dtype)


def batch(step):
    return torch.randint(32, (4, 6), generator=torch.Generator().manual_seed(step))


def loss_of(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


class Run:
    def __init__(self, cfg, model=None, rows=slice(None)):
        self.model = new_model() if model is None else model
        self.optimizer = build_optimizer(self.model, cfg)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.rows = rows

    def backward(self, step):
        loss_of(self.model, batch(step)[self.rows]).backward()

    def until(self, end):
        for step in range(self.scheduler.last_epoch, end):
            self.backward(step)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return self

    def save(self):
        return through_file(
            {part: getattr(self, part).state_dict() for part in ("model", "optimizer", "scheduler")}
        )

    def load(self, saved):
        for part, state in saved.items():
            getattr(self, part).load_state_dict(state)
        return self

    def dcp_state(self, **options):
        model, optimizer = get_state_dict(self.model, self.optimizer, options=StateDictOptions(**options))
        return {"model": model, "optimizer": optimizer, "scheduler": self.scheduler.state_dict()}

    def set_dcp_state(self, state, **options):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=StateDictOptions(**options),
        )
        self.scheduler.load_state_dict(state["scheduler"])
        return self

    def save_dcp(self, folder, **options):
        dcp.save(self.dcp_state(**options), checkpoint_id=folder)
        return self

    def load_dcp(self, folder, **options):
        state = self.dcp_state(**options)
        dcp.load(state, checkpoint_id=folder)
        return self.set_dcp_state(state, **options)


def whole_weights(model):
    model = getattr(model, "module", model)
    return {
        name: (param.full_tensor() if hasattr(param, "full_tensor") else param).detach().clone()
        for name, param in model.named_parameters()
    }


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_same_weights(run, other):
    assert_equal(whole_weights(run.model), whole_weights(other.model))


def snapshot(run):
    """All that a load may touch, in a form that `==` compares."""

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else copy.deepcopy(value)

    return plain(run.optimizer.state_dict()), [param.requires_grad for param in run.model.parameters()]
