"""The keys of the block, of a rule and of a stage. The parser and the JSON Schema both read these."""

from __future__ import annotations

from typing import Any

from optfactory._problems import read_all
from optfactory._source.layering import KnownKeys
from optfactory._source.nodes import Node
from optfactory._spec import values
from optfactory._spec.algorithm import Catalog
from optfactory._spec.durations import SIZE_KEYS, Duration, count_of, duration
from optfactory._spec.scales import BLOCK_PATTERN, LAYER_DECAY, LR_SCALE
from optfactory._spec.schedules import SCHEDULE, is_another_schedule
from optfactory._spec.selectors import MODULE_SELECTORS, SELECTOR_KEYS, SELECTORS, regex_text
from optfactory._spec.values import ValueType


def _read_items(node: Node) -> list[Node]:
    return values.limited(node, values.items_of(node))


def _list_of(definition: str) -> ValueType[list[Node]]:
    return ValueType(
        _read_items, {"anyOf": [values.list_schema({"$ref": f"#/$defs/{definition}"}), {"type": "null"}]}
    )


def _read_extra(node: Node) -> dict[str, Any]:
    entries = {} if node.read() is None else values.entries_of(node, "{use_muon: true}")
    for key in entries:
        if key in _NOT_EXTRA:
            raise entries[key].place.error(f"{key} cannot be set under extra.", _NOT_EXTRA[key])
    return dict(zip(entries, read_all(values.ANYTHING.read, entries.values()), strict=True))


def _read_limit(node: Node) -> float:
    limit: float = values.number(0).read(node)
    if not limit:
        raise node.place.error("a limit of 0 would stop all training.", "For no clipping, write null.")
    return limit


def _read_stage_scale(node: Node) -> float:
    scale: float = LR_SCALE.read(node)
    if not scale:
        raise node.place.error("a scale of 0 leaves nothing to train in this stage.")
    return scale


def _read_total_steps(node: Node) -> Duration:
    total = duration(1).read(node)
    if total.unit not in ("steps", *SIZE_KEYS):
        raise node.place.error(
            "the run cannot be a share of itself.", "Give steps or epochs, or tokens or samples."
        )
    return total


def _read_nonfinite(node: Node) -> str | None:
    policy: str = _NONFINITE.read(node)
    return None if policy == "ignore" else policy


def _read_switch(node: Node) -> bool | None:
    return values.optional(values.BOOLEAN).read(node) or None


def _read_sigma(node: Node) -> float:
    if not (sigma := values.number(0).read(node)):
        raise node.place.error("0 would skip every step above the mean.", "Write 6, or null to skip none.")
    return float(sigma)


def _read_spikes(node: Node) -> dict[str, float]:
    given = _SPIKES.read(node) if isinstance(node.read(), dict) else {"sigma": _SIGMA.read(node)}
    return {"sigma": 6.0, "window": 128} | given


_SIGMA = ValueType(_read_sigma, values.number(0).schema)
_SPIKES = values.record(
    {"sigma": _SIGMA, "window": values.number(4, 10_000, whole=True)}, "{sigma: 6, window: 128}"
)
_NONFINITE = values.choice(["ignore", "error", "skip"])
_POLICY = values.choice(["error", "warn", "ignore"])

FREEZING_KEYS: dict[str, ValueType[Any]] = {
    "enable_grad": SELECTORS.described("Unfreeze what the model came with frozen."),
    "train_only": SELECTORS.described("Freeze everything else."),
    "disable_grad": SELECTORS.described("Freeze: a regex, a selector, or a list of either."),
    "frozen_modules": MODULE_SELECTORS.described("Freeze by module path."),
}

CONTROL_KEYS: dict[str, ValueType[Any]] = {
    "clip_grad_norm": values.optional(ValueType(_read_limit, values.number(0).schema)).described(
        "The most that the norm of all gradients together may be."
    ),
    "on_nonfinite": ValueType(_read_nonfinite, _NONFINITE.schema).described(
        "When a gradient is NaN or infinite. Default: ignore."
    ),
    "skip_spikes": values.optional(
        ValueType(_read_spikes, {"anyOf": [_SIGMA.schema, _SPIKES.schema]})
    ).described("Skip a step whose gradients' norm is so many standard deviations above the recent mean."),
    "step_in_backward": ValueType(_read_switch, values.optional(values.BOOLEAN).schema).described(
        "Update each parameter as soon as its gradient is complete, and free the gradient."
    ),
    "monitor_every": values.optional(duration(1)).described("How often step_stats is measured."),
}
"""A value other than None switches on the control in `_controls/KEY.py`. Controls run in this order."""

RECIPE_KEYS: dict[str, ValueType[Any]] = {
    "total_steps": values.optional(ValueType(_read_total_steps, duration(1).schema)).described(
        "The length of the run, for schedules and shares."
    ),
    "steps_per_epoch": values.optional(count_of(1)).described("For durations in epochs."),
    "tokens_per_step": values.optional(count_of(1)).described("Over all ranks, for durations in tokens."),
    "samples_per_step": values.optional(count_of(1)).described("Over all ranks, for durations in samples."),
    "schedule": SCHEDULE.described("Multiplies each group's rate over the run."),
    **CONTROL_KEYS,
}

STAGE_POSITION_KEYS = ("stage", "stage_step", "previous_stage")
COUNT_KEYS = ("run_step", "skipped_steps", "skipped_in_a_row")
CONTROL_STATE_KEYS = {key: f"{key}_state" for key in CONTROL_KEYS}
RESERVED_GROUP_KEYS = frozenset(
    ("params", "param_names", "name", "optimizer", "has_state", "run_schedule")
).union(STAGE_POSITION_KEYS, COUNT_KEYS, CONTROL_STATE_KEYS.values())
"""The keys that optfactory writes into parameter groups, and so into checkpoints."""

_NOT_EXTRA = {
    **dict.fromkeys(RESERVED_GROUP_KEYS, "optfactory fills it in."),
    **dict.fromkeys(("lr", "weight_decay", "name", "optimizer"), "Set it in the rule itself."),
}

MODEL_KEYS: dict[str, ValueType[Any]] = {
    "depth": values.choice(["blocks", "stacks"]).described(
        "What layers and layer_decay count. Default: stacks."
    ),
    "freeze_norm_stats": values.BOOLEAN.described("Whether a frozen norm keeps its running statistics."),
    "scope": SELECTORS.described("The optimizer owns only this, and leaves all else alone."),
}

BLOCK_KEYS: dict[str, ValueType[Any]] = {
    "name": values.TEXT.described("The optimizer: a name from `optfactory list`, or a class's import path."),
    **FREEZING_KEYS,
    "param_groups": _list_of("rule").described(
        "Ordered rules. The first match wins, unless on_overlap is merge."
    ),
    "layer_decay": values.optional(LAYER_DECAY).described("Block i of N is scaled by rate ** (N - i)."),
    "block_pattern": values.optional(BLOCK_PATTERN).described("Kinds of block, laid over the stack."),
    "stages": _list_of("stage").described("What is frozen when."),
    "on_empty": _POLICY.described("When a rule or a pattern selects nothing. Default: error."),
    "on_overlap": values.choice(["error", "warn", "ignore", "merge"]).described(
        "When two rules cross with different settings. merge applies both. Default: warn."
    ),
    "drop_frozen": values.BOOLEAN.described("Leave parameters that are never trained out of the optimizer."),
    **MODEL_KEYS,
    **RECIPE_KEYS,
}

RULE_SETTINGS: dict[str, ValueType[Any]] = {
    "name": values.TEXT.described("The group's name. Default: one made from the selector."),
    "optimizer": values.TEXT.described("Another algorithm for this group."),
    "lr_scale": LR_SCALE,
    "schedule": SCHEDULE.described("Replaces the block's schedule for this group."),
    "allow_empty": values.BOOLEAN.described("This rule may select nothing."),
    "allow_overlap": values.BOOLEAN.described("This rule is meant to cross others."),
}
EXTRA = ValueType(_read_extra, values.value_schema({"type": ["object", "null"]})).described(
    "Keys that the optimizer reads from its groups but not from its constructor. They are not checked."
)
RULE_KEYS = SELECTOR_KEYS | RULE_SETTINGS | {"extra": EXTRA}

YIELDING_KEYS = frozenset({"extra", "rows", *MODEL_KEYS, *RECIPE_KEYS})
"""Where an optimizer has an argument of one of these names, the key means that argument.
Trainers have keys of these names too, so one that stands beside the block is not taken for a slip."""

STAGE_KEYS: dict[str, ValueType[Any]] = {
    "name": values.TEXT.described("The name for set_stage."),
    "steps": values.optional(duration(1)).described("Its length. Default: until set_stage."),
    "warmup_steps": values.optional(duration(0)).described("Ramps the newly unfrozen parameters."),
    "lr_scale": ValueType(_read_stage_scale, LR_SCALE.schema).described("Scales every update in this stage."),
    "schedule": SCHEDULE.described("Spans this stage, in place of the block's schedule."),
    "unfreeze_every": values.optional(duration(1)).described(
        "The blocks that it newly trains join one at a time."
    ),
    **FREEZING_KEYS,
}

_REGEX_KEYS = {"enable_grad", "train_only", "disable_grad", "param_str_match", "exclude", "scope"}
_NAME_KEYS = {"frozen_modules", "modules", "module_type", "name", "stack", "pattern"}


def plain_scalar(key: str, node: Node) -> Any:
    """A scalar's plain value. Names stay as they were typed, however much one looks like a number."""
    if node.text is None or node.value is None:
        return node.value
    if key in _REGEX_KEYS:
        return regex_text(node)
    return node.text if key in _NAME_KEYS else values.BOOLEAN_WORDS.get(node.text.lower(), node.value)


def known_keys(catalog: Catalog) -> KnownKeys:
    lists = {*FREEZING_KEYS, "param_groups", "stages", "scope"}
    return KnownKeys(
        BLOCK_KEYS,
        RULE_KEYS,
        lists,
        YIELDING_KEYS,
        lambda name, place: catalog(name, place).arguments,
        {"schedule": is_another_schedule},
    )
