"""Every class of four libraries that trains and resumes bare does so through us, to the same bits."""

import copy
import importlib.util
import inspect
import random
import re
import warnings
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn

from optfactory import ConfigError, ConfigWarning, build_optimizer, load_optimizer_state
from tests.runs import Run, assert_equal, assert_same_weights, config

# With the least number of its classes that must work bare. The others wrap a second optimizer or a model.
LIBRARIES = {"timm.optim": 21, "optimi": 8, "schedulefree": 9, "pytorch_optimizer": 114}
if importlib.util.find_spec("triton") and not torch.cuda.is_available():
    LIBRARIES["optimi"] -= 1  # Its StableAdamW then asks Triton for a GPU.
MARKS = {"timm.optim": pytest.mark.composer, "pytorch_optimizer": pytest.mark.sweep}
REQUIRED = {"lr": 1e-3, "num_iterations": 20, "num_data": 100}
DIVERGE_BY_DEFAULT = re.compile("Lars|SGDP|SGDScheduleFree|ScheduleFreeSGD")
NEED_CLOSURE = ("Closure", "AliG", "BSAM")
NEED_CURVATURE = ("Adahessian", "AdaHessian", "SophiaH")
CUT, END = 3, 7


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 12, 3), nn.Flatten(), nn.Linear(48, 40), nn.LayerNorm(40), nn.Linear(40, 2)
    )


def train(model, optimizer, steps):
    getattr(optimizer, "train", lambda: None)()
    algorithm = optimizer.param_groups[0].get("optimizer", type(optimizer).__name__)
    for step in steps:
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(step)
        images = torch.randn(4, 3, 4, 4)

        def closure(images=images):
            model.zero_grad()
            with torch.enable_grad():
                loss = model(images).square().mean()
                loss.backward(create_graph=algorithm.endswith(NEED_CURVATURE))
            return loss

        if algorithm.endswith(NEED_CLOSURE):
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
    model.zero_grad()
    return copy.deepcopy(model.state_dict())


def unbroken_and_resumed(make, resume=None):
    """The weights at the end of both runs, and the checkpoint."""
    model, twin = new_model(), new_model()
    optimizer, resumed = make(model), (resume or make)(twin)
    twin.load_state_dict(train(model, optimizer, range(CUT)))
    saved = copy.deepcopy(optimizer.state_dict())
    resumed.load_state_dict(copy.deepcopy(saved))
    return train(model, optimizer, range(CUT, END)), train(twin, resumed, range(CUT, END)), saved


def classes_of(library):
    module = importlib.import_module(library)
    found = {value: name for name, value in vars(module).items() if inspect.isclass(value)}
    return {
        f"{library}.{name}": cls
        for cls, name in found.items()
        if issubclass(cls, torch.optim.Optimizer) and cls.__module__.startswith(library)
    }


class Subject:
    def __init__(self, name, cls, **options):
        parameters = inspect.signature(cls.__init__).parameters
        required = [
            key
            for key in REQUIRED
            if key in parameters and parameters[key].default is inspect.Parameter.empty
        ]
        self.cls, self.options = cls, {key: REQUIRED[key] for key in required} | options
        if DIVERGE_BY_DEFAULT.match(cls.__name__):
            self.options["lr"] = 1e-3
        self.config = {"name": name, **self.options}
        self.needs_flags = "use_muon" in inspect.getsource(cls.__init__) and "timm" not in name
        if self.needs_flags:
            rules = [("2-4", True), ("0-1", False)]
            self.config["param_groups"] = [
                {"ndim": ndim, "extra": {"use_muon": flag}} for ndim, flag in rules
            ]
        self.expected = None
        with suppress(Exception):
            unbroken, resumed, _ = unbroken_and_resumed(self.bare)
            assert_equal(resumed, unbroken)
            self.expected = unbroken

    def bare(self, model):
        params = list(model.parameters())
        if self.needs_flags:
            params = [
                {"params": [p for p in params if (p.ndim > 1) == flag], "use_muon": flag}
                for flag in (True, False)
            ]
        return self.cls(params, **self.options)

    def ours(self, model, **keys):
        return build_optimizer(model, self.config | keys)

    def accepts(self, **keys):
        with suppress(ConfigError):
            return self.ours(new_model(), **keys)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=MARKS.get(name, ())) for name in LIBRARIES],
)
def subjects(request):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
        warnings.simplefilter("ignore")
        found = [Subject(name, cls) for name, cls in classes_of(request.param).items()]
        working = [subject for subject in found if subject.expected is not None]
        assert len(working) >= LIBRARIES[request.param]
        yield working
    torch.set_num_threads(threads)


def faults(subjects, check):
    found = {}
    for subject in subjects:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                warnings.simplefilter("error", ConfigWarning)
                check(subject)
        except (Exception, pytest.fail.Exception) as error:
            found[subject.config["name"]] = f"{type(error).__name__}: {error}"[:300]
    return "\n".join(f"{name}: {fault}" for name, fault in found.items())


def but(subjects, *names):
    return [subject for subject in subjects if subject.cls.__name__ not in names]


def test_other_libraries_classes_train_and_resume_as_they_do_bare(subjects):
    def check(subject):
        unbroken, resumed, _ = unbroken_and_resumed(subject.ours)
        assert_equal(unbroken, subject.expected)
        assert_equal(resumed, subject.expected)

    assert not (found := faults(subjects, check)), found


def test_a_checkpoint_of_the_bare_class_loads(subjects):
    def check(subject):
        assert_equal(unbroken_and_resumed(subject.bare, subject.ours)[1], subject.expected)

    # ASGD rewrites its lr, and without our record that looks like a changed config.
    assert not (found := faults(but(subjects, "ASGD"), check)), found


def test_a_truncated_checkpoint_is_refused(subjects):
    def check(subject):
        model = new_model()
        optimizer = subject.ours(model)
        train(model, optimizer, range(CUT))
        saved = copy.deepcopy(optimizer.state_dict())
        state = saved.get("state", {}).get(2, {})
        for key in [key for key, value in state.items() if value is not None]:
            damaged = saved | {"state": saved["state"] | {2: {k: v for k, v in state.items() if k != key}}}
            with pytest.raises(ConfigError, match=r"weight (lacks|is missing)"):
                optimizer.load_state_dict(damaged)

    assert not (found := faults(subjects, check)), found


STAGES = [{"steps": 2, "train_only": {"modules": "2,4"}}, {"warmup_steps": 4}]


@pytest.mark.parametrize(
    "keys",
    [
        {"stages": STAGES},
        {"param_groups": [{"role": "bias", "lr_scale": 0.5}]},
        {"param_groups": [{"role": "bias", "optimizer": "sgd", "lr": 0.01, "weight_decay": 0}]},
    ],
    ids=["stages", "scales", "mixed"],
)
def test_other_libraries_classes_resume_in_a_recipe_or_refuse_it_when_built(subjects, keys):
    def check(subject):
        unbroken, resumed, _ = unbroken_and_resumed(lambda model: subject.ours(model, **keys))
        assert_equal(resumed, unbroken)

    # LoRARite takes a group's parameters in pairs, and AliG asks for a closure only once it steps.
    accepting = [subject for subject in but(subjects, "LoRARite", "AliG") if subject.accepts(**keys)]
    assert len(accepting) > 0.6 * len(subjects)
    assert not (found := faults(accepting, check)), found


def test_loading_by_name_into_the_same_config_is_a_resume(subjects):
    def check(subject):
        model, twin = new_model(), new_model()
        optimizer, resumed = subject.ours(model), subject.ours(twin)
        twin.load_state_dict(train(model, optimizer, range(CUT)))
        if "state" in (saved := copy.deepcopy(optimizer.state_dict())):
            assert not load_optimizer_state(resumed, saved).dropped
            assert_equal(train(twin, resumed, range(CUT, END)), subject.expected)

    # ASGD keeps its progress in its lr, and here the config's lr wins.
    assert not (found := faults(but(subjects, "ASGD"), check)), found


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize("name", ["optimi.AdamW", "pytorch_optimizer.AdamP", "prodigyopt.Prodigy"])
def test_a_count_in_the_group_goes_through_dcp(name, tmp_path):
    run = Run(config(name, param_groups=[]))
    for cut in (0, 3):
        run.until(cut).save_dcp(tmp_path / str(cut))
        run = Run(config(name, param_groups=[])).load_dcp(tmp_path / str(cut))
    assert_same_weights(run.until(END), Run(config(name, param_groups=[])).until(END))


def test_by_name_the_configs_settings_win_under_whatever_key_the_class_keeps_them():
    saved = (
        Run({"name": "optimi.AdamW", "lr": 0.1, "param_groups": [{"ndim": 2, "extra": {"rank": 2}}]})
        .until(2)
        .save()
    )
    optimizer = Run(
        {"name": "optimi.AdamW", "lr": 0.1, "betas": [0.5, 0.6], "param_groups": [{"ndim": 2}]}
    ).optimizer
    load_optimizer_state(optimizer, saved["optimizer"])
    group = optimizer.param_groups[1]
    assert (group["beta1"], group["step"], "rank" in group) == (0.5, 2, False)


@pytest.mark.parametrize(
    "damage",
    [
        lambda group, state: group.update(lr=float("nan")),
        lambda group, state: group.update(lr=None),
        lambda group, state: group.update(betas=(0.9,)),
        lambda group, state: group.pop("k"),
        lambda group, state: state.update(step="x"),
    ],
)
def test_damage_to_a_foreign_classs_groups_and_counts_is_refused(damage):
    run = Run({"name": "prodigyopt.Prodigy"}).until(2)
    saved = run.save()["optimizer"]
    damage(saved["param_groups"][0], saved["state"][0])
    with pytest.raises(ConfigError, match="optimizer checkpoint"):
        run.optimizer.load_state_dict(saved)


def test_in_backward_each_class_gives_the_same_bits_or_is_refused(subjects):
    def check(subject):
        # DASH's default draws random numbers, which in backward come in another order.
        if subject.cls.__name__ == "DASH":
            subject = Subject(subject.config["name"], subject.cls, matrix_scaling="frobenius")
        model = new_model()
        optimizer = subject.ours(model, step_in_backward=True)
        assert_equal(train(model, optimizer, range(END)), subject.expected)

    accepted = [subject for subject in subjects if subject.accepts(step_in_backward=True)]
    assert len(accepted) > len(subjects) / 2
    assert not faults(accepted, check)
