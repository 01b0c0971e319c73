"""Resume through `torch.distributed.checkpoint`, on one process."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from optfactory import ConfigError, all_stages_trainable, current_stage, list_optimizers
from tests.models import fill_gradients, weights
from tests.runs import (
    STEPS,
    Run,
    assert_equal,
    assert_same_weights,
    config,
    mixed_config,
    new_model,
    snapshot,
)
from tests.saving import through_file

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

CONFIGS = {
    "adamw": config(),
    "lionw": config("decoupled_lionw", weight_decay=5e-4),
    "bf16_state": config("decoupled_adamw", state_dtype="bfloat16"),
    "adalr_lion": config("adalr_lion"),
    "clip_lion": config("clip_lion"),
    "stateless": config("sgd"),
    "momentum": config("sgd", momentum=0.9, dampening=0.5),
    "adafactor": config("adafactor"),
    "rprop": config("rprop"),
    "half_stateless": mixed_config(),
    "mixed": mixed_config("muon" if "muon" in list_optimizers() else "nadam"),
}
FLAT, FULL, HOLD = {"flatten_optimizer_state_dict": True}, {"full_state_dict": True}, {"hold": True}


def assert_resumes(cfg, folder, cuts=(0, 2, 3), hold=False, make=new_model, **options):
    """By default it is cut before any step, at a stage's boundary, and in a warm-up."""
    run = Run(cfg, make())
    for cut in cuts:
        run.until(cut).save_dcp(folder / str(cut), **options)
        run = Run(cfg, make())
        with all_stages_trainable(run.optimizer) if hold else nullcontext():
            run.load_dcp(folder / str(cut), **options)
    run.until(STEPS)
    unbroken = Run(cfg, make()).until(STEPS)
    assert_same_weights(run, unbroken)
    assert snapshot(run) == snapshot(unbroken)


@pytest.mark.parametrize("options", [{}, FLAT, FULL])
@pytest.mark.parametrize("name", ["adamw", "decoupled_lionw"])
def test_a_config_without_stages(name, options, tmp_path):
    assert_resumes({"name": name, "disable_grad": "bias"}, tmp_path, **options)


def test_a_run_cut_at_every_step_goes_on_bit_for_bit(tmp_path):
    assert_resumes(config(), tmp_path, cuts=range(STEPS))


@pytest.mark.parametrize("name", CONFIGS)
def test_other_kinds_of_state_resume_bit_for_bit(name, tmp_path):
    assert_resumes(CONFIGS[name], tmp_path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adamw", FLAT),
        ("lionw", FLAT),
        ("adamw", FULL),
        ("adalr_lion", FULL),
        ("adamw", HOLD),
        ("lionw", FULL | HOLD),
    ],
)
def test_a_run_resumes_bit_for_bit_with_dcps_options(name, options, tmp_path):
    assert_resumes(CONFIGS[name], tmp_path, **options)


def test_tied_weights_resume_bit_for_bit(tmp_path):
    cfg = config(stages=[{"steps": 2, "train_only": "layers"}, {"warmup_steps": 3}])
    assert_resumes(cfg, tmp_path, make=lambda: new_model(tied=True))


def test_a_run_resumes_with_a_parameter_that_never_gets_a_gradient(tmp_path):
    def make():
        model = new_model()
        model.unused = nn.Linear(2, 2)
        return model

    assert_resumes(config(stages=[]), tmp_path, make=make)


def test_a_run_with_sparse_gradients_resumes_bit_for_bit(tmp_path):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(32, 32, sparse=True))

    assert_resumes({"name": "sparseadam"}, tmp_path, make=make)


def test_adagrad_which_is_born_with_state_resumes_inside_all_stages_trainable(tmp_path):
    assert_resumes(config("adagrad", initial_accumulator_value=0.5), tmp_path, hold=True)


@pytest.mark.parametrize("name", ["adamw", "lionw", "mixed"])
@pytest.mark.parametrize("step", [0, 2])
def test_saving_changes_nothing(name, step):
    run = Run(CONFIGS[name]).until(step)
    before, weights_before = snapshot(run), weights(run.model)
    run.dcp_state()
    assert snapshot(run) == before
    assert_equal(weights(run.model), weights_before)


def test_saving_between_backward_and_step_keeps_the_gradients():
    run = Run(config())
    fill_gradients(run.model)
    run.dcp_state()
    assert all((param.grad is not None) == param.requires_grad for param in run.model.parameters())


def test_the_model_that_dcp_is_given_may_wrap_ours():
    def wrapped(run):
        run.model = nn.Sequential(run.model)
        return run

    run = wrapped(Run(config())).until(3)
    resumed = wrapped(Run(config())).set_dcp_state(through_file(run.dcp_state()))
    assert_same_weights(resumed.until(STEPS), run.until(STEPS))


@pytest.mark.parametrize("options", [{}, FLAT, FULL], ids="+".join)
def test_state_that_dcp_drops_for_a_live_optimizer_is_an_error_with_a_way_out(options):
    saved, run = Run(config()).until(6), Run(config()).until(3)
    state, before = through_file(saved.dcp_state(**options)), snapshot(run)
    with pytest.raises(ConfigError, match=r"is missing.\n.*optimizer\.state\.clear\(\)"):
        run.set_dcp_state(state, **options)
    assert snapshot(run) == before
    run.optimizer.state.clear()
    assert_same_weights(run.set_dcp_state(state, **options).until(STEPS), saved.until(STEPS))


def test_a_truncated_history_is_an_error():
    state = Run(config("adalr_lion")).until(3).dcp_state()
    state["optimizer"]["state"]["output.weight"]["moment_tracker"] = "list:[0.5,"
    with pytest.raises(ConfigError, match="moment_tracker is a str"):
        Run(config("adalr_lion")).set_dcp_state(state)


def test_other_groups_are_an_error(tmp_path):
    state = Run(config()).until(3).dcp_state()
    with pytest.raises(ConfigError, match=r"(?s)was saved with.*load_optimizer_state"):
        Run(config(param_groups=[])).set_dcp_state(state)


def test_an_error_inside_dcp_leaves_the_run_able_to_go_on():
    state = Run(config()).until(3).dcp_state()
    del state["optimizer"]["state"]["output.weight"]
    run = Run(config())
    with pytest.raises((KeyError, RuntimeError), match=r"output\.weight"):
        run.set_dcp_state(state)
    assert current_stage(run.optimizer) == "align"
    assert_same_weights(run.until(STEPS), Run(config()).until(STEPS))


def test_a_partial_load_starts_what_has_since_been_unfrozen_fresh(tmp_path):
    Run({"name": "adamw", "disable_grad": "output"}).until(2).save_dcp(tmp_path)
    run = Run({"name": "adamw"})
    state = run.dcp_state()
    dcp.load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    run.set_dcp_state(state)
    assert [name for name, p in run.model.named_parameters() if p not in run.optimizer.state] == [
        "output.weight"
    ]


@pytest.mark.parametrize("name", ["pytorch_optimizer.Adan", "pytorch_optimizer.Lamb"])
def test_the_flat_format_resumes_a_class_that_counts_in_its_groups(name, tmp_path):
    assert_resumes({"name": name, "lr": 1e-2}, tmp_path, **FLAT)
