"""Runs that outlast their schedule, start a second one, or change the size of a step."""

import re
import warnings

import pytest
import torch

from optfactory import ConfigError, ConfigWarning, build_optimizer, current_stage, load_optimizer_state
from tests.models import Decoder, fill_gradients, frozen_names

LINEAR = {"total_steps": 6, "schedule": "linear"}


def run(steps, saved=None, **block):
    """The optimizer, and each warning with the number of steps taken before it."""
    model, said = Decoder(1), []
    optimizer = build_optimizer(model, {"name": "adamw", "lr": 1e-2} | block)
    if saved:
        optimizer.load_state_dict(saved)
    for step in range(steps):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fill_gradients(model, step)
            optimizer.step()
        said += [(step, str(warning.message)) for warning in caught if warning.category is ConfigWarning]
    return optimizer, said


@pytest.mark.parametrize(
    "block",
    [
        LINEAR,
        {"schedule": {"to": 0, "steps": 6}},
        {"total_steps": 99, "schedule": {"to": 0, "steps": 6}},
        {"total_steps": 6, "stages": [{"steps": 2, "train_only": "bias"}, {"schedule": "cosine"}]},
        {"stages": [{"steps": 2, "train_only": "bias"}, {"steps": 4, "schedule": "cosine"}]},
        LINEAR | {"param_groups": {"role": "bias", "schedule": "constant"}},
    ],
)
def test_the_first_step_past_the_end_at_a_rate_of_0_warns_once(block):
    [(step, text)] = run(12, **block)[1]
    assert (step, "total_steps" in text, "this is step 7" in text) == (6, True, True)


def test_a_finished_run_that_is_resumed_warns():
    finished, said = run(6, **LINEAR)
    assert said == []
    assert [step for step, _ in run(3, finished.state_dict(), **LINEAR)[1]] == [0]


@pytest.mark.parametrize(
    "block",
    [
        {"schedule": {"name": "linear", "floor": 0.1}},
        {"schedule": "constant", "param_groups": {"role": "bias", "schedule": "linear"}},
        {"weight_decay": {"from": 0.1, "to": 0}},
        {
            "total_steps": None,
            "schedule": {"to": 0, "steps": 2},
            "stages": [{"steps": 4}, {"schedule": "constant"}],
        },
    ],
)
def test_a_run_that_goes_on_learning_does_not(block):
    assert run(12, **{"total_steps": 6} | block)[1] == []


@pytest.mark.parametrize("step", [0, 1, 2, 5])
def test_step_puts_schedules_curves_and_stages_where_a_run_would_be(step):
    stages = [{"name": "a", "steps": 2, "train_only": "bias"}, {"name": "b", "warmup_steps": 4}]
    block = {"total_steps": 8, "schedule": "cosine", "stages": stages, "weight_decay": {"from": 0, "to": 0.4}}
    optimizer = build_optimizer(model := Decoder(1), {"name": "adamw", "lr": 1e-2} | block)
    load_optimizer_state(optimizer, run(6, **LINEAR)[0].state_dict(), step=step)
    reference = run(step, **block)[0]
    assert optimizer.param_groups[0] | {"params": 0} == reference.param_groups[0] | {"params": 0}
    assert (current_stage(optimizer), bool(frozen_names(model))) == ("a" if step < 2 else "b", step < 2)
    assert optimizer.state[model.output.weight]["step"] == 6


def test_a_count_that_carries_into_another_schedule_warns_with_the_step_and_the_rate():
    saved = run(3, **LINEAR)[0].state_dict()
    with pytest.warns(ConfigWarning, match=r"from step 3 .* at a rate of 0\.0075.* step=0"):
        load_optimizer_state(run(0, **LINEAR | {"total_steps": 12})[0], saved)
    load_optimizer_state(run(0, **LINEAR, lr=1)[0], saved)
    load_optimizer_state(run(0)[0], saved)
    with pytest.warns(ConfigWarning, match="its curves were 'none'"):
        run(0, saved, **LINEAR, eps={"from": 1e-8, "to": 1e-6})


@pytest.mark.parametrize("step", [-1, 1.5, "soon", True])
def test_a_bad_step_changes_nothing(step):
    optimizer = run(0, **LINEAR)[0]
    with pytest.raises(ConfigError, match=r"^step: "):
        load_optimizer_state(optimizer, run(1, **LINEAR)[0].state_dict(), step=step)
    assert not optimizer.state


@pytest.mark.parametrize(
    ("block", "key", "sizes", "words"),
    [
        (
            {"total_steps": "6ep", "schedule": "linear"},
            "steps_per_epoch",
            (4, 2),
            "after 1.5 epochs.* at 3 epochs",
        ),
        ({"stages": [{"steps": "1ep"}, {"steps": "4ep"}, {}]}, "steps_per_epoch", (4, 2), "after 1.5 epochs"),
        (
            {"schedule": {"to": 0.1, "steps": "800tok"}},
            "tokens_per_step",
            (50, 100),
            "after 300 tokens.* at 600 tokens",
        ),
    ],
)
def test_another_batch_size_gives_the_call_that_keeps_the_place(block, key, sizes, words):
    before, after = ({key: size} | block for size in sizes)
    first = run(6, **before)[0]
    run(0, first.state_dict(), **before)
    with pytest.warns(ConfigWarning, match=words) as caught:
        run(0, first.state_dict(), **after)
    [warning] = caught
    second = run(0, **after)[0]
    load_optimizer_state(
        second, first.state_dict(), step=int(re.search(r"step=(\d+)", str(warning.message))[1])
    )
    torch.testing.assert_close(second.param_groups[0]["lr"], first.param_groups[0]["lr"])
    assert (current_stage(second), second.param_groups[0].get("stage_step", 1)) == (current_stage(first), 1)


def test_a_run_that_counts_only_steps_takes_another_batch_size_in_silence():
    saved = run(3, **LINEAR, steps_per_epoch=4)[0].state_dict()
    assert run(0, saved, **LINEAR, steps_per_epoch=2)[0].param_groups[0]["run_step"] == 3


def test_a_length_that_the_loop_works_out_from_its_epochs_counts_as_epochs():
    saved = run(3, schedule="linear", total_steps=12, steps_per_epoch=3)[0].state_dict()
    with pytest.warns(ConfigWarning, match=r"(?s)after 1 epochs.*step=2"):
        run(0, saved, schedule="linear", total_steps=8, steps_per_epoch=2)


def test_a_second_phase_that_changes_only_the_rate_is_told_and_starts_its_spikes_anew():
    block = {"total_steps": 6, "schedule": {"name": "cosine", "floor": 0.1}, "skip_spikes": 99}
    saved, second = run(6, **block)[0].state_dict(), run(0, **block, lr=1e-3)[0]
    with pytest.warns(ConfigWarning, match=r"(?s)already over.*step=0"):
        load_optimizer_state(second, saved)
    load_optimizer_state(second, saved, step=0)
    assert '"norms": []' in second.param_groups[0]["skip_spikes_state"]
