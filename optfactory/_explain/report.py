"""What `optfactory explain`, `str(plan)` and the build's log say."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from optfactory._explain.drawing import Cell, Piece, Section
from optfactory._explain.facts import Facts, Reason, Total
from optfactory._explain.folding import fold
from optfactory._explain.memory import Memory, known_sum
from optfactory._explain.model_map import LEGEND, letter, map_sections, owner_numbers
from optfactory._explain.rates import recipe_lines, recipe_sections
from optfactory._plan.decisions import Decisions, GroupDecision, StageDecision
from optfactory._plan.rows import spell_rows
from optfactory._problems import count, printable
from optfactory._spec.durations import RunLength, in_steps
from optfactory._spec.spec import StageSpec

_ALWAYS_SHOWN = ("lr", "weight_decay")


def sections(facts: Facts, with_params: bool = False) -> list[Section]:
    decisions = facts.decisions
    found = [_groups(facts), memory_section(facts.memory), *recipe_sections(decisions)]
    for stage in decisions.stages:
        found.append(Section(_stage_title(stage.spec, decisions.length), lines=tuple(_totals(facts, stage))))
        found += map_sections(facts, stage.trainable)
    found.append(Section(lines=(LEGEND,)))
    if with_params:
        found.append(_params(facts))
    if decisions.warnings:
        found.append(Section("Warnings", lines=decisions.warnings))
    return found


def log_lines(decisions: Decisions) -> Iterator[str]:
    facts = Facts(decisions)
    for stage in decisions.stages:
        yield (f"stage {printable(stage.spec.name)}: " if stage.spec.name else "") + "; ".join(
            _totals(facts, stage)
        )
    for group in decisions.groups:
        options = _options({key: group.options[key] for key in _telling_keys(group)})
        algorithm, total = group.settings.algorithm.name, _total(facts.total(group.members))
        yield f"group {printable(group.name)}: {algorithm} {options}; {total}"
    yield from recipe_lines(decisions)


def _groups(facts: Facts) -> Section:
    groups = facts.decisions.groups
    owners = owner_numbers(groups)
    sizes = [facts.state_bytes(group) for group in groups]
    # What all groups of an algorithm share is said once, under the table.
    shared: dict[str, dict[str, Any]] = {}
    for group in groups:
        first = shared.setdefault(group.settings.algorithm.name, group.options)
        same = {k: v for k, v in first.items() if k not in _ALWAYS_SHOWN and group.options.get(k) == v}
        shared[group.settings.algorithm.name] = same

    rows: list[tuple[Cell, ...]] = []
    for group, size in zip(groups, sizes, strict=True):
        algorithm, total, options = group.settings.algorithm.name, facts.total(group.members), group.options
        columns = [spell(options.pop(key, "-"), digits=4) for key in _ALWAYS_SHOWN]
        own = _options({key: value for key, value in options.items() if key not in shared[algorithm]})
        name = (letter(owners[group.name]), Piece(f" {printable(group.name)}"))
        other = f"{algorithm} {own}".strip() if len(shared) > 1 else own
        rows.append((name, f"{total.tensors:,}", f"{total.elements:,}", _bytes(size), *columns, other))
    header = ("group", "tensors", "elements", "state", "lr", "decay", "options")
    width = len(header) if any(row[-1] for row in rows) else len(header) - 1

    lines = [
        f"{algorithm}: {_options(options) or 'no other options'}" for algorithm, options in shared.items()
    ]
    lines.append(f"Optimizer state: {_bytes(known_sum(sizes))}")
    return Section(
        "Groups", header[:width], tuple(row[:width] for row in rows), (1, 2, 3, 4, 5), tuple(lines)
    )


def memory_section(memory: Memory) -> Section:
    where = f" on one of {memory.ranks:,} fully sharded ranks" if memory.ranks > 1 else ""
    header = ("stage", "weights", "gradients", "state", "temporaries", "total")
    rows = [(printable(name), *map(_bytes, (*sizes, known_sum(sizes)))) for name, *sizes in memory.by_stage()]
    tied = memory.beyond_the_table()
    first = 0 if rows[0][0] else 1  # Without stages, the one row needs no name.
    return Section(
        f"Memory{where}, without activations",
        header[first:],
        tuple(row[first:] for row in rows),
        tuple(range(1 - first, 6 - first)),
        (f"For a moment, backward needs {_bytes(tied)} more for tied weights.",) if tied else (),
    )


def _params(facts: Facts) -> Section:
    standings = fold((info.name, _standing(facts.reason(at))) for at, info in enumerate(facts.params))
    rows = [(printable(name), *standing) for name, standing in standings]
    rules = tuple(printable(f"{rule.place.path}: {rule.selector}") for rule in facts.decisions.spec.rules)
    return Section("Parameters", ("parameter", "group", "why"), tuple(rows), lines=rules)


def _standing(reason: Reason) -> tuple[str, str]:
    """A parameter's group, and the reasons."""
    notes = [f"{printable(setting)}: {rule}" for setting, rule in reason.given_by.items()]
    notes += [f"won: {reason.rule}"] if reason.rule and not notes else []
    notes += [f"lost: {rule}" for rule in reason.lost]
    notes += [f"frozen: {reason.frozen_by}"] if reason.frozen_by else []
    return printable(reason.group or "(left out)"), "\n".join(notes)


def _stage_title(stage: StageSpec, length: RunLength) -> str:
    if not stage.name:
        return "Model"
    parts = [count(steps, "step") if (steps := in_steps(stage.steps, length)) else "open-ended"]
    if stage.warmup_steps:
        parts.append(f"warm-up over {in_steps(stage.warmup_steps, length):,}")
    if stage.lr_scale != 1:
        parts.append(f"rates x{stage.lr_scale:g}")
    if stage.unfreeze_every:
        parts.append(f"a block joins every {in_steps(stage.unfreeze_every, length):,}")
    return f"Stage {printable(stage.name)}: {', '.join(parts)}"


def _totals(facts: Facts, stage: StageDecision) -> Iterator[str]:
    for kind, total in facts.trainable_and_frozen(stage.trainable, stage).items():
        yield f"{kind}: {_total(total)}"
    for name, runs in facts.decisions.timeline.rows.get(stage.spec.name, {}).items():
        by_factor = {
            factor: spell_rows(run for run in runs if run[2] == factor) for *_, factor in runs if factor
        }
        parts = (f"{rows}{'' if factor == 1 else f' x{factor:g}'}" for factor, rows in by_factor.items())
        yield printable(f"rows of {name} that train: {'; '.join(parts)}")


def _total(total: Total) -> str:
    return f"{count(total.tensors, 'tensor')}, {count(total.elements, 'element')} ({total.percent:.2f}%)"


def _telling_keys(group: GroupDecision) -> list[str]:
    return [
        key
        for key in group.options
        if key in _ALWAYS_SHOWN or key in {*group.settings.given, *group.settings.extra}
    ]


def _options(options: Mapping[str, Any]) -> str:
    return printable(" ".join(f"{key}={spell(value)}" for key, value in options.items()))


def spell(value: Any, digits: int = 10) -> str:
    """A value as a config would have it."""
    if isinstance(value, tuple | list):
        return f"[{','.join(map(spell, value))}]"
    if isinstance(value, bool) or value is None:
        return {True: "true", False: "false", None: "null"}[value]
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)


def _bytes(size: int | None) -> str:
    if size is None:
        return "unknown"
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size} B"
