from pathlib import Path

import pytest

from optfactory.testing import assert_groups, assert_plan_snapshot
from tests.models import Decoder, frozen_names
from tests.planning import plan

RULE = {"name": "no_decay", "role": "norm", "weight_decay": 0}
BLOCK = {
    "name": "adamw",
    "disable_grad": "^output",
    "param_groups": [RULE, {"role": "bias", "weight_decay": 0}],
}


def test_assert_groups_passes_and_changes_nothing():
    model = Decoder()
    assert_groups(
        model,
        BLOCK,
        {"norm.weight": "no_decay", "output.weight": "frozen", "tok_embeddings.weight": "default"},
    )
    assert_groups(model, BLOCK | {"drop_frozen": True}, {"output.weight": None})
    assert not frozen_names(model)


def test_assert_groups_lists_every_miss_with_its_reason():
    with pytest.raises(AssertionError) as caught:
        assert_groups(
            Decoder(), BLOCK, {"norm.bias": "bias", "norm.weight": "frozen", "ouput.weight": "default"}
        )
    assert str(caught.value).splitlines()[1:3] == [
        "  norm.bias: expected 'bias', found 'no_decay' (by param_groups[0], ahead of param_groups[1])",
        "  norm.weight: expected frozen, but it trains in 'no_decay'",
    ]
    assert "Did you mean 'output.weight'" in str(caught.value)


@pytest.fixture
def snapshot(tmp_path):
    assert_plan_snapshot(plan(**BLOCK), tmp_path / "plan.json", update=True)
    return tmp_path / "plan.json"


def test_a_snapshots_diff_shows_what_changed(snapshot):
    assert_plan_snapshot(plan(**BLOCK), snapshot)
    saved = snapshot.read_text()
    rule = RULE | {"exclude": {"layers": "2-11", "modules": "ln_2.weight"}, "lr": 0.5, "allow_overlap": True}
    with pytest.raises(AssertionError) as caught:
        assert_plan_snapshot(plan(param_groups=[rule, BLOCK["param_groups"][1]]), snapshot)
    assert sorted(str(caught.value).splitlines()[1:-1]) == [
        "  group no_decay: lr 0.001 -> 0.5",
        "  layers.{2-11}.ln_2.weight: no_decay -> default",
        "  output.weight: default (frozen) -> default",
    ]
    assert snapshot.read_text() == saved


def test_a_change_of_stages_is_a_change(snapshot):
    with pytest.raises(
        AssertionError, match=r"(?s)wq\.bias: bias -> bias \(frozen in a\).*stages: none -> a, b"
    ):
        assert_plan_snapshot(
            plan(**BLOCK, stages=[{"name": "a", "disable_grad": "wq"}, {"name": "b"}]), snapshot
        )


def test_a_missing_snapshot_is_written_but_not_in_ci(tmp_path, monkeypatch):
    path = tmp_path / "new" / "plan.json"
    monkeypatch.setenv("CI", "true")
    with pytest.raises(AssertionError, match="does not exist"):
        assert_plan_snapshot(plan(), path)
    monkeypatch.delenv("CI")
    assert_plan_snapshot(plan(), path)
    assert path.exists()


def test_the_environment_can_ask_for_an_update(snapshot, monkeypatch):
    monkeypatch.setenv("OPTFACTORY_UPDATE_SNAPSHOTS", "1")
    assert_plan_snapshot(plan(), snapshot)
    assert "no_decay" not in snapshot.read_text()


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:200], "not a whole"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "later"),
    ],
)
def test_a_snapshot_that_cannot_be_read_fails(snapshot, damage, words):
    snapshot.write_text(damage(snapshot.read_text()))
    with pytest.raises(AssertionError, match=words):
        assert_plan_snapshot(plan(**BLOCK), snapshot)


def test_a_snapshot_of_format_1_still_opens(write):
    """The fixture stands for users' files: it is never written again."""
    sample = Path(__file__).with_name("samples") / "0.1.0" / "plan_snapshot.json"
    path = write(sample.read_bytes(), "plan.json")
    block = BLOCK | {
        "stages": [{"name": "a", "steps": 3, "train_only": "mlp"}, {"name": "b", "warmup_steps": 2}]
    }
    assert_plan_snapshot(plan(Decoder(1), **block), path)
    with pytest.raises(AssertionError, match="lr"):
        assert_plan_snapshot(plan(Decoder(1), **block, lr=1), path)
