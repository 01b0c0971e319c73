"""Scopes, mappings of modules, pipeline parts, and moving over from a hand-built optimizer."""

import copy
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.nn import functional as F

from optfactory import (
    ConfigError,
    ConfigWarning,
    all_stages_trainable,
    build_optimizer,
    load_optimizer_state,
    plan_optimizer,
    step_stats,
)
from optfactory.testing import assert_equivalent
from tests.models import Decoder, fill_gradients, frozen_names, moved, weights
from tests.planning import names, plan, refusal
from tests.ranks import run_on_ranks
from tests.runs import assert_equal, batch, new_model


def test_a_scope_leaves_all_else_alone():
    model = nn.ModuleDict({"generator": Decoder(2), "critic": Decoder(2)})
    cfg = {"name": "sgd", "scope": {"modules": "generator"}, "layer_decay": 0.5, "train_only": "mlp"}
    optimizer, before = build_optimizer(model, cfg), weights(model)
    fill_gradients(model)
    optimizer.step()
    assert moved(model, before) == names(r"generator.*mlp", model)
    assert not frozen_names(model.critic)
    assert all(param.grad is not None for param in model.critic.parameters())
    assert "matches no parameter" in refusal(cfg | {"train_only": "critic"}, model)
    assert "the scope is empty" in refusal(cfg | {"scope": "absent", "on_empty": "ignore"}, model)


def mlp(*widths):
    return nn.Sequential(*(nn.Linear(*pair) for pair in itertools.pairwise(widths)))


def test_an_empty_list_is_no_scope():
    assert "scope: the scope is empty" in refusal(scope=[])


def test_each_model_of_several_has_its_own_head():
    def heads(model, **keys):
        return {
            name.rpartition(".")[0] for name in plan(model, train_only={"role": "head"}, **keys).trainable
        }

    assert heads({"student": mlp(4, 16, 16, 3), "teacher": Decoder(2)}) == {"student.2", "teacher.output"}
    gan = nn.ModuleDict({"generator": mlp(4, 16, 16, 8), "critic": mlp(8, 16, 16, 1)})
    assert heads(gan) == heads(dict(gan)) == {"critic.2"}
    assert [heads(gan, scope={"modules": name}) for name in gan] == [{"generator.2"}, {"critic.2"}]


def test_modules_and_loose_parameters_are_named_by_their_keys():
    parts = {"train": nn.Linear(1, 1), "temperature": nn.Parameter(torch.ones(()))}
    optimizer = build_optimizer(
        parts, {"name": "sgd", "lr": 1, "stages": [{"steps": 1, "train_only": "train"}, {}]}
    )
    assert optimizer.param_groups[0]["param_names"] == ["temperature", "train.weight", "train.bias"]
    assert not parts["temperature"].requires_grad
    optimizer.step()
    assert parts["temperature"].requires_grad
    with pytest.raises(TypeError, match="as a dict"):
        build_optimizer([nn.Linear(1, 1)], {"name": "sgd"})


class Pipelined(Decoder):
    """Of four blocks it keeps those from `start` up to `stop`, as torchtitan's models do."""

    def __init__(self, start=0, stop=4, tied=False):
        torch.manual_seed(0)
        super().__init__(4, tied=tied)
        self.layers = nn.ModuleDict({str(number): self.layers[number] for number in range(start, stop)})
        if start:
            self.tok_embeddings = None
        if stop < 4:
            self.norm = self.output = None
        self.double()

    def forward(self, x):
        x = self.tok_embeddings(x) if self.tok_embeddings else x
        for layer in self.layers.values():
            x = layer(x)
        return self.output(self.norm(x)) if self.output else x


def whole(**options):
    with torch.device("meta"):
        return Pipelined(**options)


@pytest.mark.parametrize(("span", "sign"), [((0, 2), "set to None"), ((2, 4), "lacks the blocks 0, 1")])
def test_a_part_without_its_whole_is_warned_of(span, sign):
    with pytest.warns(ConfigWarning, match=f"(?s){sign}.*whole="):
        build_optimizer(Pipelined(*span), {"name": "sgd"})


def test_a_sliced_list_of_blocks_is_noticed():
    import transformers

    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=8))
    first, last = copy.deepcopy(model), copy.deepcopy(model)
    first.model.layers = first.model.layers[:4]
    assert not plan(first).warnings  # It may just have been made smaller.
    first.model.norm = first.lm_head = None
    assert "looks like one part" in plan(first).warnings[0]
    assert not plan_optimizer(first, {"name": "sgd"}, whole=model).warnings
    last.model.layers, last.model.embed_tokens = last.model.layers[4:], None
    with pytest.raises(ConfigError, match=r"(?s)but not model\.layers\.7.*from 0 again"):
        plan_optimizer(last, {"name": "sgd"}, whole=model)


def test_several_parts_and_a_tie_between_them_are_bound_by_name():
    parts = [Pipelined(0, 1), Pipelined(3, 4)]
    optimizer = build_optimizer(parts, {"name": "sgd", "lr": 32, "layer_decay": 0.5}, whole=whole(tied=True))
    rates = {name: group["lr"] for group in optimizer.param_groups for name in group["param_names"]}
    assert [rates[f"{name}.weight"] for name in ("tok_embeddings", "output", "layers.3.ln_2", "norm")] == [
        1,
        1,
        16,
        32,
    ]
    assert len(rates) == sum(len(list(part.parameters())) for part in parts)
    optimizer.load_state_dict(optimizer.state_dict())


def test_a_part_may_hold_nothing_that_trains():
    optimizer = build_optimizer(
        Pipelined(0, 2), {"name": "adamw", "train_only": "output", "drop_frozen": True}, whole=whole()
    )
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert [group["params"] for group in optimizer.param_groups] == [[]]


def test_a_part_that_does_not_fit_the_whole_is_refused():
    part = Pipelined(0, 2)
    part.extra = nn.Linear(1, 1)
    with pytest.raises(ConfigError, match=r"whole: it lacks extra\.weight"):
        build_optimizer(part, {"name": "sgd", "disable_grad": "bias"}, whole=whole())
    with pytest.raises(ConfigError, match=r"is \(32, 16\) in it, and \(32, 8\) in the part"):
        plan_optimizer(Pipelined(0, 2), {"name": "sgd"}, whole=Decoder(4, width=16))
    assert not frozen_names(part)


RECIPE = {
    "name": "decoupled_adamw",
    "lr": 0.01,
    "eps": 1e-4,
    "layer_decay": 0.8,
    "disable_grad": {"layers": -1, "role": "bias"},
    "clip_grad_norm": 0.1,
    "monitor_every": 1,
    "stages": [{"steps": 2, "train_only": {"role": "head"}}, {"warmup_steps": 2}],
}
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)


def loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def in_a_pipeline(folder):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank = dist.get_rank()

    def its_loss(*pair):
        return loss(*pair) / (2 if torch.__version__ < "2.7" else 1)  # torch 2.6 sums over the micro-batches.

    def start(cut):
        part = Pipelined(*[(0, cut), (cut, 4)][rank])
        return part, build_optimizer(part, RECIPE, whole=whole())

    def train(part, optimizer, steps):
        # A stage settles at its first step whether gradients flow, so all that will train must require one.
        with all_stages_trainable(optimizer):
            schedule = ScheduleGPipe(PipelineStage(part, rank, 2, torch.device("cpu")), 2, its_loss)
            for step in steps:
                tokens = batch(step)
                schedule.step(target=tokens[:, 1:]) if rank else schedule.step(tokens[:, :-1].contiguous())
                optimizer.step()
                optimizer.zero_grad()

    part, optimizer = start(2)
    train(part, optimizer, range(3))
    dcp.save(
        dict(zip("mo", get_state_dict(part, optimizer, options=FLAT), strict=True)), checkpoint_id=folder
    )
    part, optimizer = start(3)
    state = dict(zip("mo", get_state_dict(part, optimizer, options=FLAT), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(part, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"], options=FLAT)
    train(part, optimizer, range(3, 6))
    return weights(part), {key: value for key, value in step_stats(optimizer).items() if "norm" in key}


def test_a_pipeline_equals_one_process_and_resumes_under_another_split(tmp_path):
    (first, stats), (second, same_stats) = run_on_ranks(in_a_pipeline, tmp_path)
    model = Pipelined()
    optimizer = build_optimizer(model, RECIPE)
    for step in range(6):
        loss(model(batch(step)[:, :-1]), batch(step)[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(first | second, weights(model))
    assert stats == same_stats == pytest.approx({key: step_stats(optimizer)[key] for key in stats})
    assert stats["grad_norm"] > 0.1


def norms_of_parts():
    def norm(parts, tied=False):
        optimizer = build_optimizer(parts, {"name": "sgd", "monitor_every": 1}, whole=whole(tied=tied))
        for param in optimizer.param_groups[0]["params"]:
            param.grad = torch.ones_like(param)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConfigWarning)
            optimizer.step()
        return round(step_stats(optimizer)["grad_norm"] ** 2), "".join(
            str(w.message) for w in caught if w.category is ConfigWarning
        )

    looped = [Pipelined(start, start + 1) for start in (dist.get_rank(), dist.get_rank() + 2)]
    return norm(looped), norm(looped, tied=True), norm(looped[0])


def test_a_norm_counts_each_parameter_of_the_whole_once_or_says_what_it_lacks():
    for untied, tied, (_, warning) in run_on_ranks(norms_of_parts):
        for found, model in ((untied, whole()), (tied, whole(tied=True))):
            assert found == (sum(param.numel() for param in model.parameters()), "")
        assert "leave out layers.2" in warning


def by_hand(model):
    vectors, others = ([p for p in model.parameters() if (p.ndim == 1) == flag] for flag in (True, False))
    return torch.optim.AdamW([{"params": vectors, "weight_decay": 0}, {"params": others}], lr=0.01)


SAME = {"name": "adamw", "lr": 0.01, "param_groups": [{"role": "no_decay", "weight_decay": 0}]}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"lr": 0.02}, r"layers\.\{0-1\}\.ln_2\.bias: lr is 0\.02 in the config, 0\.01"),
        ({"param_groups": []}, "norm.weight: weight_decay is 0.01 in the config, 0 in"),
        ({"disable_grad": "output"}, "output.weight: is frozen in the config"),
        ({"name": "adam", "weight_decay": 0.01}, "Adam in the config, AdamW in"),
    ],
)
def test_a_config_is_compared_with_a_hand_built_optimizer(change, words):
    model = new_model()
    old = by_hand(model)
    torch.optim.lr_scheduler.LambdaLR(old, lambda _: 0.5)
    assert_equivalent(model, SAME, old)
    with pytest.raises(AssertionError, match=words):
        assert_equivalent(model, SAME | change, old)


def test_a_hand_built_optimizers_checkpoint_is_taken_over():
    model = new_model()
    old = by_hand(model)
    fill_gradients(model)
    old.step()
    new = build_optimizer(model, SAME)
    assert not load_optimizer_state(new, old.state_dict(), like=old).fresh
    assert_equal([new.state[p] for p in model.parameters()], [old.state[p] for p in model.parameters()])
    with pytest.raises(ConfigError, match=r"like: .* not this model's"):
        load_optimizer_state(new, old.state_dict(), like=by_hand(new_model()))


def test_held_rows_are_a_difference_from_a_hand_built_optimizer():
    model = new_model()
    with pytest.raises(AssertionError, match=r"output\.weight: its rows"):
        assert_equivalent(model, SAME | {"disable_grad": {"modules": "output", "rows": 0}}, by_hand(model))
