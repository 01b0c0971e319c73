"""Generated configs that are valid: each gives a plan, and an optimizer that does what that plan says."""

import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optfactory import ConfigWarning, build_optimizer, plan_optimizer
from tests.models import fill_gradients, moved, weights
from tests.runs import assert_equal, new_model
from tests.saving import through_file

pytestmark = pytest.mark.sweep

ALGORITHMS = st.sampled_from(
    ["adamw", "sgd", "rmsprop", "decoupled_adamw", "decoupled_lionw", "lion", "clip_lion"]
)
# None of these reaches the final norm, so there is always something to train.
SELECTORS = st.fixed_dictionaries(
    {"modules": st.sampled_from(["layers", "mlp", "attention,output", "tok_embeddings", "layers.*.ln_2"])},
    optional={
        "layers": st.sampled_from([0, -1, "0-1", {"last": 1}]),
        "role": st.sampled_from(["bias", "matrix", "norm", ["embedding", "head"]]),
        "ndim": st.sampled_from([1, 2, "1-2"]),
        "exclude": st.sampled_from(["bias", {"modules": "wq"}]),
    },
)
SCALES = st.sampled_from([0, 0.25, 1, 2])
RULE_SETTINGS = st.fixed_dictionaries(
    {"weight_decay": st.sampled_from([0, 1e-4])},
    optional={"lr": st.sampled_from([0.02, "1e-3"]), "lr_scale": SCALES, "optimizer": ALGORITHMS},
)
RULES = st.builds(lambda selector, options: selector | options, SELECTORS, RULE_SETTINGS)
STAGES = st.fixed_dictionaries(
    {"steps": st.integers(1, 2)},
    optional={
        "warmup_steps": st.integers(0, 3),
        "disable_grad": SELECTORS,
        "train_only": SELECTORS.map(lambda selector: [selector, "^norm"]),
    },
)
PATTERNS = SCALES.map(
    lambda scale: {"pattern": ["a", "b"], "blocks": {"a": {"mlp": {"lr_scale": scale}}, "b": {}}}
)
CONFIGS = st.fixed_dictionaries(
    {"name": ALGORITHMS, "lr": st.just(0.01), "on_empty": st.just("ignore"), "on_overlap": st.just("ignore")},
    optional={
        "param_groups": st.lists(RULES, max_size=3),
        "disable_grad": st.lists(SELECTORS, max_size=2),
        "layer_decay": st.sampled_from([0.5, 1]),
        "block_pattern": PATTERNS,
        "stages": st.lists(STAGES, max_size=3),
        "drop_frozen": st.booleans(),
    },
)


@pytest.mark.filterwarnings("error::optfactory.ConfigWarning")
@settings(max_examples=120)
@given(CONFIGS, st.integers(0, 4))
def test_each_step_moves_what_the_plan_says_and_a_resume_changes_nothing(cfg, cut):
    def start():
        model = new_model()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConfigWarning)  # Odd plans are warned of. Their runs are not.
            return model, build_optimizer(model, cfg)

    plan = plan_optimizer(new_model(), cfg)
    schedule = [stage.trainable for stage in plan.stages for _ in range(stage.steps)] or [plan.trainable]
    (model, optimizer), (twin, resumed) = start(), start()
    assert [(g["name"], g["lr"], tuple(g["param_names"])) for g in optimizer.param_groups] == [
        (group.name, group.options["lr"], group.param_names) for group in plan.groups
    ]
    for step in range(5):
        if step == cut:
            twin.load_state_dict(model.state_dict())
            resumed.load_state_dict(through_file(optimizer.state_dict()))
        before = weights(model)
        for net, stepper in [(model, optimizer), (twin, resumed)][: 1 + (step >= cut)]:
            fill_gradients(net, step)
            stepper.step()
        assert moved(model, before) == set(schedule[min(step, len(schedule) - 1)])
    assert_equal(weights(twin), weights(model))
