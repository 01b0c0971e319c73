"""A plan as the plain data that a snapshot holds, and what changes between two of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from optfactory._explain.folding import fold
from optfactory._explain.plan import Plan

FORMAT = "optfactory plan snapshot"
VERSION = 1
_UNSET = {"schedule": None, "curves": None, "lr_scale": 1.0, "unfreeze_every": None}
"""Keys of groups and stages that a snapshot holds only where they are set."""


def of(plan: Plan) -> dict[str, Any]:
    whole = plan.to_dict()
    return {
        "format": FORMAT,
        "version": VERSION,
        "groups": [
            {
                key: g[key]
                for key in ("name", "optimizer", "options", "param_names", "schedule", "curves")
                if key in g
            }
            for g in whole["groups"]
        ],
        "frozen": whole["frozen"],
        "stages": whole["stages"],
        **{key: whole[key] for key in ("recipe", "rows") if key in whole},
    }


def changes(saved: Mapping[str, Any], current: Mapping[str, Any], same_torch: bool = False) -> Iterator[str]:
    """An option that only one side has may have come or gone with a release of torch. `same_torch` rules that out."""
    before, after = _standings(saved), _standings(current)
    pairs = [(name, (before.get(name, "absent"), after.get(name, "absent"))) for name in before | after]
    changed = [(name, (old, new)) for name, (old, new) in pairs if old != new]
    for name, (old, new) in fold(changed):
        yield f"{name}: {old} -> {new}"
    recipes = [plan.get("recipe", {}) | {"rows": plan.get("rows")} for plan in (saved, current)]
    for key in recipes[0] | recipes[1]:
        if recipes[0].get(key) != recipes[1].get(key):
            yield f"{key}: {recipes[0].get(key)} -> {recipes[1].get(key)}"
    for what, listed in (("group", "param_names"), ("stage", "trainable")):
        olds, news = ({item["name"]: item for item in plan[f"{what}s"]} for plan in (saved, current))
        if list(olds) != list(news):
            yield f"{what}s: {', '.join(olds) or 'none'} -> {', '.join(news) or 'none'}"
        for name in (name for name in news if name not in olds and what == "group"):
            options = {key: news[name]["options"].get(key) for key in ("lr", "weight_decay")}
            settings = ", ".join(f"{key} {value}" for key, value in options.items() if value is not None)
            yield f"group {name} is new: {news[name]['optimizer']}, {settings}".removesuffix(", ")
        for name in olds:
            if name not in news:
                continue
            was, now = (_UNSET | item | item.get("options", {}) for item in (olds[name], news[name]))
            # Ours and torch's AdamW go by one name, and only ours has `rounding`.
            is_whole = same_torch or ("rounding" in was) != ("rounding" in now)
            is_whole = is_whole and was.get("optimizer") == now.get("optimizer")
            for key in was | now if is_whole else (key for key in was if key in now):
                old, new = was.get(key, "absent"), now.get(key, "absent")
                if key not in ("options", listed) and old != new:
                    yield f"{what} {name}: {key} {old} -> {new}"
            if was[listed] != now[listed] and sorted(was[listed]) == sorted(now[listed]):
                yield f"{what} {name}: its parameters are in another order"


def _standings(snapshot: Mapping[str, Any]) -> dict[str, str]:
    """Each parameter's group, and when it is frozen."""
    groups = {name: group["name"] for group in snapshot["groups"] for name in group["param_names"]}
    frozen = set(snapshot["frozen"])
    stages = {stage["name"]: set(stage["trainable"]) for stage in snapshot["stages"]}
    standings = {}
    for name in [*groups, *snapshot["frozen"]]:
        resting = [stage for stage, trainable in stages.items() if name not in trainable]
        note = f" (frozen in {', '.join(resting)})" if resting else " (frozen)" if name in frozen else ""
        standings[name] = groups.get(name, "no group") + note
    return standings


def changes_of_the_model(before: Plan, after: Plan) -> list[str]:
    """What a config does to a run beside what a snapshot holds."""
    was, now = (bool(plan._facts.decisions.spec.freeze_norm_stats) for plan in (before, after))
    return [f"freeze_norm_stats: {was} -> {now}"] if was != now else []
