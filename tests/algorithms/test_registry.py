import os
import subprocess
import sys

import pytest
import torch

from optfactory import ConfigError, build_optimizer, list_optimizers, register_optimizer
from tests.models import Decoder, fill_gradients, moved, weights
from tests.planning import plan, refusal


class Nudge(torch.optim.SGD):
    def __init__(self, params, boost: int = 1, **kwargs):
        super().__init__(params, **kwargs)
        self.boost = boost


def test_every_class_of_torch_is_listed_beside_ours():
    in_torch = {name.lower() for name in dir(torch.optim) if isinstance(getattr(torch.optim, name), type)}
    ours = {
        "decoupled_lionw",
        "decoupled_lionw_8b",
        "decoupled_adamw",
        "decoupled_sgdw",
        "decoupled_muon",
        "adalr_lion",
        "clip_lion",
        "no_op",
        "lion",
    }
    assert set(list_optimizers()) == ours | in_torch - {"optimizer"}


@pytest.mark.parametrize("name", sorted(set(list_optimizers()) - {"no_op", "sparseadam"}))
def test_every_optimizer_builds_and_trains_what_is_not_frozen(name):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(2)))
    optimizer = build_optimizer(model, {"name": name.upper(), "lr": 0.1, "frozen_modules": "0"})
    before = weights(model)

    def closure():
        fill_gradients(model)
        return 1.0

    optimizer.step(closure)
    assert moved(model, before) == {"1.weight"}


def test_a_registered_class_is_checked_by_its_own_and_its_bases_signature():
    assert register_optimizer("My_Nudge")(Nudge) is Nudge
    optimizer = build_optimizer(Decoder(1), {"name": "my_nudge", "boost": "3", "momentum": "0.5"})
    assert (type(optimizer), optimizer.boost, optimizer.defaults["momentum"]) == (Nudge, 3, 0.5)
    assert "Did you mean 'momentum'" in refusal(name="my_nudge", momentun=0.5)
    assert "the whole of my_nudge" in refusal(name="my_nudge", param_groups=[{"ndim": 1, "boost": 2}])


def test_registering_refuses_a_taken_name_and_what_is_no_optimizer():
    with pytest.raises(ValueError, match="taken by torch"):
        register_optimizer("adamw")(Nudge)
    with pytest.raises(TypeError, match="not a subclass"):
        register_optimizer("thing")(dict)
    with pytest.raises(ValueError, match="one word"):
        register_optimizer(Nudge)
    assert type(build_optimizer(Decoder(1), "adamw")) is torch.optim.AdamW


@pytest.mark.parametrize("path", ["torch.optim.AdamW", "torch.optim.adamw.AdamW", "torch.optim:AdamW"])
def test_an_import_path_to_a_known_class_gets_its_name(path):
    assert plan(name=path).groups[0].optimizer == "adamw"


def test_an_import_path_is_never_called_unless_it_is_an_optimizer(tmp_path):
    assert "not a subclass" in refusal(name="os.mkdir", path=str(tmp_path / "made"))
    assert not (tmp_path / "made").exists()
    assert "cannot be imported" in refusal(name="no_such_package.Adam")
    assert "__main__" in refusal(name="unittest.__main__.main")


def test_entry_points_load_only_when_used(tmp_path):
    (tmp_path / "plug.py").write_text("import torch\nclass Plug(torch.optim.SGD): pass\n")
    info = tmp_path / "plug-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plug\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[optfactory.optimizers]\nplug = plug:Plug\nbroken = absent:Thing\n"
    )
    listing = subprocess.run(
        [sys.executable, "-m", "optfactory", "list"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "\nplug\n" in listing.stdout
    assert "broken: 'absent:Thing' cannot be imported" in listing.stderr


@pytest.mark.composer
def test_a_foreign_class_with_decoupled_decay_is_recognised():
    rule = {"modules": "mlp", "lr_scale": 0.5}
    options = (
        plan(name="composer.optim.DecoupledAdamW", weight_decay=1e-4, param_groups=[rule]).groups[1].options
    )
    assert options["weight_decay"] == 0.5e-4


def test_extra_keys_reach_the_group_and_not_the_constructor():
    rules = [{"role": "matrix", "extra": {"rank": "4", "kind": "std"}}]
    groups = build_optimizer(Decoder(1), {"name": "adamw", "param_groups": rules}).param_groups
    assert [(group.get("rank"), group.get("kind")) for group in groups] == [(None, None), (4, "std")]
    assert "lr cannot be set under extra" in refusal(param_groups=[{"ndim": 1, "extra": {"lr": 1}}])
    assert "belongs in a rule" in refusal(extra={"rank": 4})
    flagged = [{"role": "matrix", "extra": {"use_muon": True}}]
    assert "no rule selects" in refusal(name="pytorch_optimizer.Muon", param_groups=flagged)


def test_an_argument_called_extra_wins():
    @register_optimizer("with_extra")
    class WithExtra(torch.optim.Optimizer):
        def __init__(self, params, extra: float = 0.0):
            super().__init__(params, {"extra": extra})

    found = plan(name="with_extra", extra=1, param_groups=[{"ndim": 1, "extra": 2}])
    assert [group.options["extra"] for group in found.groups] == [1, 2]


def test_a_misspelling_that_kwargs_would_swallow_is_warned_of():
    (warning,) = plan(name="pytorch_optimizer.SOAP", weight_decy=0.1).warnings
    assert "Did you mean 'weight_decay'" in warning


@pytest.mark.parametrize("name", ["prodigyopt.Prodigy", "pytorch_optimizer.DAdaptAdam"])
def test_an_algorithm_with_one_rate_refuses_scales_when_built(name):
    assert "takes one rate for all" in refusal(name=name, layer_decay=0.5)


def test_trials_leave_the_random_numbers_alone():
    model = Decoder(1)
    before = torch.get_rng_state()
    build_optimizer(model, {"name": "pytorch_optimizer.Gravity", "layer_decay": 0.5})
    assert torch.equal(torch.get_rng_state(), before)


def test_a_slip_in_the_last_letter_suggests_the_name_that_starts_alike():
    with pytest.raises(ConfigError, match="'adamw'"):
        build_optimizer(torch.nn.Linear(2, 2), {"name": "adamv"})
