"""Pickled optimizers open in every later release. The samples stand for users' files, and are never written again."""

import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from optfactory import current_stage, optim
from tests.runs import STEPS, Run, batch, config, loss_of, mixed_config, new_model, whole_weights

SAMPLES = Path(__file__).with_name("samples") / "0.1.0" / "pickles"
CONFIGS = {
    "adamw": config(),
    "decoupled_adamw": config("decoupled_adamw"),
    "clip_lion": config("clip_lion"),
    "mixed": mixed_config(momentum=0.9),
    "unstaged": {"name": "decoupled_lionw", "lr": 1e-2, "frozen_modules": "^norm"},
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_pickle_of_0_1_0_goes_on_from_the_middle_of_a_warm_up(name):
    params, optimizer = pickle.loads((SAMPLES / f"{name}.pkl").read_bytes())
    model = new_model()
    for path, param in params.items():
        owner, _, key = path.rpartition(".")
        setattr(model.get_submodule(owner), key, param)
    optimizer.load_state_dict(optimizer.state_dict())
    for step in range(3, STEPS):
        loss_of(model, batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        for group in optimizer.param_groups:
            group["lr"] *= 0.9
    expected = Run(CONFIGS[name]).until(STEPS)
    # The sample's first steps were taken on one processor and torch, whose last bits others need not share.
    torch.testing.assert_close(whole_weights(model), whole_weights(expected.model), rtol=0, atol=1e-5)
    assert current_stage(optimizer) == current_stage(expected.optimizer)


def test_bare_optimizers_pickled_by_0_1_0_step():
    optimizers = pickle.loads((SAMPLES / "bare.pkl").read_bytes())
    assert len(set(map(type, optimizers))) == 7
    for optimizer in optimizers:
        (param,) = optimizer.param_groups[0]["params"]
        before, param.grad = param.detach().clone(), torch.ones(3)
        optimizer.step()
        assert (before - param).tolist() == pytest.approx(
            [0 if type(optimizer) is optim.NoOp else 0.25] * 3, abs=1e-4
        )


def test_pickles_open_where_nothing_has_been_imported(tmp_path):
    (tmp_path / "new.pkl").write_bytes(pickle.dumps(Run(mixed_config()).optimizer))
    for path in (SAMPLES / "mixed.pkl", tmp_path / "new.pkl"):
        subprocess.run(
            [sys.executable, "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)"],
            input=path.read_bytes(),
            check=True,
        )


@pytest.mark.parametrize("name", CONFIGS)
def test_a_new_pickle_names_no_private_module(name):
    data = pickle.dumps(Run(CONFIGS[name]).until(3).optimizer)
    modules = {
        text for _, text, _ in pickletools.genops(data) if isinstance(text, str) and "optfactory" in text
    }
    assert modules <= {"optfactory", "optfactory.optim"}


class PicklesEverything(torch.optim.SGD):
    def __getstate__(self):
        return vars(self)


def test_one_of_0_2_0_whose_class_pickles_all_its_attributes_goes_on():
    model, optimizer = pickle.loads((SAMPLES.parents[1] / "0.2.0" / "all_attributes.pkl").read_bytes())
    assert current_stage(optimizer) == "bias"
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert (current_stage(optimizer), model.weight.requires_grad, optimizer.param_groups[0]["lr"]) == (
        "all",
        True,
        0.5,
    )
    assert b"optfactory._" not in pickle.dumps(optimizer)


def test_a_record_of_a_later_version_says_so(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("optfactory._driver.record.VERSION", 2)
        data = pickle.dumps(Run(config()).optimizer)
    with pytest.raises(ValueError, match="version 2, which needs a later optfactory"):
        pickle.loads(data)


def test_a_load_report_of_0_2_0_opens_and_is_saved_by_a_public_name():
    report = pickle.loads((SAMPLES.parents[1] / "0.2.0" / "load_report.pkl").read_bytes())
    assert report.loaded == ("weight", "bias")
    assert b"optfactory._" not in pickle.dumps(report)
    assert pickle.loads(pickle.dumps(report)) == report
