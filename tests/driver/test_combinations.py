"""Random combinations of features and disturbances give the weights of an oracle that is written from the manual."""

import copy
import math
import pickle
import random
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from optfactory import all_stages_trainable, build_optimizer, current_stage, load_optimizer_state, set_stage
from tests.saving import through_file

TOTAL, LR, DECAY, MOMENTUM = 16, 0.1, 5e-4, 0.5
# From the output to the input, as `unfreeze_every` takes them. The head never waits.
TURNS = ["layers.2", "layers.1", "layers.0", "embed"]
MODULES = ["head", *TURNS]
ALGORITHMS = {
    "sgd": {"momentum": MOMENTUM, "weight_decay": 0},
    "decoupled_sgdw": {"momentum": MOMENTUM, "weight_decay": DECAY},
    "adamw": {"weight_decay": 0.1, "betas": (0.9, 0.95)},
    "decoupled_adamw": {"weight_decay": DECAY},
    "decoupled_lionw": {"weight_decay": DECAY},
    "rprop": {},
}


def new_model():
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Sequential(nn.Linear(3, 3, bias=False)) for _ in range(3))
    return nn.ModuleDict(
        {"embed": nn.Embedding(4, 3), "layers": layers, "head": nn.Linear(3, 2, bias=False)}
    ).double()


def draw_config(rng):
    def maybe(**keys):
        return {key: value for key, value in keys.items() if rng.random() < 0.5}

    def stage(name):
        keys = maybe(steps=rng.randint(2, 4), warmup_steps=2, lr_scale=0.5, unfreeze_every=rng.randint(1, 2))
        return {"name": name, **keys, **maybe(frozen_modules=rng.sample(TURNS, 2))}

    name, other = rng.choice([*ALGORITHMS]), rng.choice([*ALGORITHMS])
    rule = {"modules": "layers.1", "optimizer": other, **ALGORITHMS[other], **maybe(schedule="linear")}
    rules = [rule] if rng.random() < 0.5 else []
    rules += [{"modules": "head", "rows": 1, "lr_scale": 0.25}] if rng.random() < 0.5 else []
    return {"name": name, "lr": LR, **ALGORITHMS[name], "total_steps": TOTAL, "param_groups": rules} | maybe(
        schedule={"name": "cosine", "warmup": "25%", "floor": 0.1},
        clip_grad_norm=2.0,
        on_nonfinite="skip",
        monitor_every=3,
        disable_grad={"modules": "embed", "rows": "0-1"},
        stages=[stage(name) for name in "abc"],
    )


class Oracle:
    """One module's weight at a time, in plain arithmetic."""

    def __init__(self, config):
        self.config, self.steps = config, 0
        self.weights = {name: next(new_model().get_submodule(name).parameters()).detach() for name in MODULES}
        self.states = {name: {"t": 0, "m": 0 * w, "v": 0 * w} for name, w in self.weights.items()}
        self.stages = {stage["name"]: stage for stage in config.get("stages", [{"name": None}])}
        self.enter(next(iter(self.stages)), trained_before=set())

    def enter(self, name, trained_before):
        self.stage, self.stage_step = self.stages[name], 0
        trainable = [module for module in MODULES if module not in self.stage.get("frozen_modules", ())]
        new = [module for module in trainable if module not in trained_before]
        turns = [module for module in new if module != "head"]
        every = self.stage.get("unfreeze_every", 0)
        self.joins_at = (
            dict.fromkeys(trainable) | dict.fromkeys(new, 0) | {m: at * every for at, m in enumerate(turns)}
        )

    def trainable(self, step):
        return {module for module, start in self.joins_at.items() if (start or 0) <= step}

    def set_stage(self, name):
        if name != self.stage["name"]:
            self.enter(name, self.trainable(max(self.stage_step - 1, 0)))

    def factor(self, rule):
        k, warmup, factor = self.steps, TOTAL // 4, self.stage.get("lr_scale", 1)
        if "schedule" in rule:
            return factor * (1 - min(1, k / TOTAL))
        if "schedule" not in self.config:
            return factor
        cosine = (1 + math.cos(math.pi * min(1, (k - warmup) / (TOTAL - warmup)))) / 2
        return factor * ((k + 1) / warmup if k < warmup else 0.1 + 0.9 * cosine)

    def step(self, gradients):
        grads = {module: gradients[module].clone() for module in self.trainable(self.stage_step)}
        rows = {module: torch.ones(len(grad), 1, dtype=grad.dtype) for module, grad in grads.items()}
        if "disable_grad" in self.config and "embed" in grads:
            rows["embed"][:2] = grads["embed"][:2] = 0
        if any("rows" in rule for rule in self.config["param_groups"]):
            rows["head"][1] = 0.25
        norm = math.sqrt(sum(grad.square().sum() for grad in grads.values()))
        if math.isnan(norm):
            return
        for module, grad in grads.items():
            rule = next(
                (r for r in self.config["param_groups"] if r["modules"] == module and "rows" not in r), {}
            )
            scale = self.factor(rule)
            if (start := self.joins_at[module]) is not None:
                scale *= min(1, (self.stage_step - start + 1) / self.stage.get("warmup_steps", 1))
            grad *= min(1, self.config.get("clip_grad_norm", math.inf) / (norm + 1e-6))
            move = self.move(
                rule.get("optimizer", self.config["name"]), self.weights[module], grad, self.states[module]
            )
            self.weights[module] -= scale * rows[module] * move
        self.steps, self.stage_step = self.steps + 1, self.stage_step + 1
        if self.stage_step >= self.stage.get("steps", math.inf) and self.stage["name"] != "c":
            self.set_stage(chr(ord(self.stage["name"]) + 1))

    @staticmethod
    def move(algorithm, weight, grad, state):
        """At the full learning rate, decay included."""
        t, m, v = state["t"] + 1, state["m"], state["v"]
        decay = {"sgd": 0, "rprop": 0, "adamw": 0.1 * LR}.get(algorithm, DECAY) * weight
        if "sgd" in algorithm:
            direction = m = MOMENTUM * m + grad
        elif "lion" in algorithm:
            direction, m = (0.9 * m + 0.1 * grad).sign(), 0.99 * m + 0.01 * grad
        elif "adam" in algorithm:
            m, v = 0.9 * m + 0.1 * grad, 0.95 * v + 0.05 * grad**2
            direction = m / (1 - 0.9**t) / ((v / (1 - 0.95**t)).sqrt() + 1e-8)
        else:  # Rprop: `m` is the last gradient, and `v` the size of the step as a multiple of the rate.
            turn = (grad * m).sign()
            v = (v if t > 1 else v + 1) * torch.where(
                turn > 0, v.new_tensor(1.2), torch.where(turn < 0, 0.5, 1.0)
            )
            m = torch.where(turn < 0, 0, grad)
            direction = m.sign() * v
        state.update(t=t, m=m, v=v)
        return LR * direction + decay


class Subject:
    def __init__(self, config):
        self.config = config
        self.model, self.optimizer = self.build()

    def build(self):
        model = new_model()
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore"
            )  # A random config may well be an odd one. Only the run must be silent.
            return model, build_optimizer(model, self.config)

    def weights(self):
        return {name: next(self.model.get_submodule(name).parameters()) for name in MODULES}

    def fill(self, gradients):
        for name, weight in self.weights().items():
            weight.grad = gradients[name].clone() if weight.requires_grad else None

    def step(self, gradients):
        self.fill(gradients)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step_with_all_stages_trainable(self, gradients):
        with all_stages_trainable(self.optimizer):
            self.step(gradients)

    def step_in_a_closure(self, gradients):
        self.optimizer.step(lambda: self.fill(gradients))
        self.optimizer.zero_grad()

    def raise_in_a_closure(self):
        with pytest.raises(ZeroDivisionError):
            self.optimizer.step(lambda: 1 / 0)

    def resume(self, save=lambda model, optimizer: optimizer.state_dict(), load=None):
        saved, (model, optimizer) = through_file(save(self.model, self.optimizer)), self.build()
        model.load_state_dict(self.model.state_dict())
        load(model, optimizer, saved) if load else optimizer.load_state_dict(saved)
        self.model, self.optimizer = model, optimizer

    def resume_by_name(self):
        self.resume(load=lambda model, optimizer, saved: load_optimizer_state(optimizer, saved))

    def resume_through_dcp(self):
        self.resume(get_optimizer_state_dict, set_optimizer_state_dict)

    def load_a_damaged_checkpoint(self):
        saved = self.build()[1].state_dict()
        saved["param_groups"][-1]["lr"] = "fast"
        with pytest.raises(ValueError, match="lr is 'fast'"):
            self.optimizer.load_state_dict(saved)

    def pickle(self):
        self.model, self.optimizer = pickle.loads(pickle.dumps((self.model, self.optimizer)))

    def copy_with_all_stages_trainable(self):
        with all_stages_trainable(self.optimizer):
            self.model, self.optimizer = copy.deepcopy((self.model, self.optimizer))


DISTURBANCES = [
    Subject.raise_in_a_closure,
    Subject.resume,
    Subject.resume_by_name,
    Subject.resume_through_dcp,
    Subject.load_a_damaged_checkpoint,
    Subject.pickle,
    Subject.copy_with_all_stages_trainable,
]


@pytest.mark.parametrize("seed", range(60))
def test_a_disturbed_run_equals_the_oracle(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    config = draw_config(rng)
    subject, oracle = Subject(config), Oracle(config)
    for _ in range(TOTAL - 1):
        if rng.random() < 0.4:
            rng.choice(DISTURBANCES)(subject)
        if "stages" in config and rng.random() < 0.2:
            set_stage(subject.optimizer, name := rng.choice("abc"))
            oracle.set_stage(name)
        gradients = {
            name: torch.randn(w.shape, generator=generator, dtype=w.dtype)
            for name, w in oracle.weights.items()
        }
        if "on_nonfinite" in config and rng.random() < 0.15:
            gradients["head"][0, 0] = math.nan
        rng.choice([subject.step, subject.step_with_all_stages_trainable, subject.step_in_a_closure])(
            gradients
        )
        oracle.step(gradients)
        assert current_stage(subject.optimizer) == oracle.stage["name"], config
        # torch's Rprop keeps its factors in float32.
        torch.testing.assert_close(
            subject.weights(), oracle.weights, rtol=0, atol=1e-5, msg=lambda text: f"{text}\n{config}"
        )
        assert {name for name, w in subject.weights().items() if w.requires_grad} == oracle.trainable(
            oracle.stage_step
        )
