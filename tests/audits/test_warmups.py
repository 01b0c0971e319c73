"""Warm-ups that start every group from one absolute rate."""

import pytest
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LinearLR

from optfactory import build_optimizer
from tests.audits.test_warnings import warnings_in
from tests.models import Decoder

LAYER_DECAY = {"name": "adamw", "lr": 1e-3, "layer_decay": 0.65}


def rates(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


def test_a_warmup_from_one_rate_is_warned_of_once():
    optimizer = build_optimizer(Decoder(), LAYER_DECAY)
    ((step, text),) = warnings_in(optimizer, 60, CyclicLR(optimizer, 1e-6, rates(optimizer), 50).step)
    assert step == 1
    assert "(tok_embeddings.weight) had lr 1e-06. That is 270.5 times" in text


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: CyclicLR(o, 0, rates(o), 50),
        lambda o: CyclicLR(o, 1e-9, rates(o), 50),
        lambda o: CyclicLR(o, [rate / 10 for rate in rates(o)], rates(o), 50),
        lambda o: LinearLR(o, 0.1, total_iters=50),
        lambda o: LambdaLR(o, [lambda k, r=r: min(1, (k + 1) / 50) if r == 1e-3 else 1 for r in rates(o)]),
    ],
    ids=["from zero", "from next to zero", "a rate a group", "by a factor", "of the head alone"],
)
def test_other_warmups_get_no_warning(schedule):
    optimizer = build_optimizer(Decoder(), LAYER_DECAY)
    assert not warnings_in(optimizer, 60, schedule(optimizer).step)


def vit_optimizer(**keys):
    import timm

    model = timm.create_model("vit_tiny_patch16_224", img_size=16, embed_dim=6, num_classes=2)
    return build_optimizer(model, LAYER_DECAY | keys)


def warnings_under_timm(optimizer, kind, start, first_update=1, in_epochs=False):
    from timm.scheduler import create_scheduler_v2

    scheduler, _ = create_scheduler_v2(
        optimizer,
        kind,
        num_epochs=6,
        warmup_epochs=3,
        warmup_lr=start,
        step_on_epochs=in_epochs,
        updates_per_epoch=10,
    )
    updates = iter(range(first_update, 99))

    def after_step():
        update = next(updates)
        scheduler.step_update(update)
        scheduler.step(update // 10)

    return [text for _, text in warnings_in(optimizer, 55, after_step)]


@pytest.mark.composer
@pytest.mark.parametrize("kind", ["cosine", "tanh", "step", "poly", "multistep"])
@pytest.mark.parametrize("counting", [{}, {"first_update": 0}, {"in_epochs": True}])
def test_timms_warmup_is_warned_of_unless_it_starts_from_zero(kind, counting):
    (text,) = warnings_under_timm(vit_optimizer(), kind, 1e-6, **counting)
    assert "warmup_lr_init=0" in text
    assert not warnings_under_timm(vit_optimizer(), kind, 0, **counting)


@pytest.mark.composer
def test_timms_warmup_of_groups_with_one_rate_gets_no_warning():
    optimizer = vit_optimizer(layer_decay=None, param_groups=[{"role": "no_decay", "weight_decay": 0}])
    assert not warnings_under_timm(optimizer, "cosine", 1e-5)


@pytest.mark.composer
def test_both_ways_out_keep_the_ratios_in_the_warmup():
    from timm.scheduler import CosineLRScheduler

    with_timm = vit_optimizer()
    CosineLRScheduler(with_timm, 100, warmup_t=5, warmup_lr_init=0, t_in_epochs=False).step_update(1)
    for optimizer in (with_timm, vit_optimizer(schedule={"name": "cosine", "warmup": "5%"}, total_steps=100)):
        assert max(rates(optimizer)) == pytest.approx(2e-4)
        assert min(rates(optimizer)) == pytest.approx(2e-4 * 0.65**13)
