"""Plan a parsed config for an inventory: select, scale, freeze, group, check."""

from __future__ import annotations

from optfactory._model.info import Inventory
from optfactory._plan import group_checks, matrix_checks, model_checks, slips
from optfactory._plan.decisions import Decisions
from optfactory._plan.depth import with_real_blocks
from optfactory._plan.freezing import decide_stages
from optfactory._plan.grouping import decide_constructors, lay_out_groups
from optfactory._plan.merging import merge_rules
from optfactory._plan.rules import first_matches, row_scales, select_for_rules
from optfactory._plan.scaling import decide_scales
from optfactory._plan.selection import ParamIndex
from optfactory._plan.staging import decide_timeline
from optfactory._problems import Problems
from optfactory._spec.durations import RunLength
from optfactory._spec.spec import Spec
from optfactory._timeline.length_checks import LengthReader, checked_length


def decide(
    spec: Spec, inventory: Inventory, problems: Problems, read_length: LengthReader | None = RunLength
) -> Decisions:
    """Raises one `ConfigError` for the problems it finds and those that parsing recorded."""
    inventory = with_real_blocks(inventory) if spec.depth == "blocks" else inventory
    param_index = ParamIndex(inventory, problems, spec.depth)
    with problems.final():
        selected = select_for_rules(spec, param_index)
        if spec.on_overlap == "merge":
            claims = merge_rules(spec, selected, param_index, problems)
        else:
            claims = first_matches(spec, selected, spec.on_overlap, param_index, problems)
        scales = decide_scales(spec, param_index, problems)
        by_row = row_scales(selected)
        for rule, _, won, _ in claims:
            if rule.lr_scale == 0:
                scales.apply(won, 0, rule.giver_of("lr_scale").place)
        for rule, _, _, rows in selected:
            if rows and rule.lr_scale == 0:
                scales.zeros[rule.place.child("lr_scale").path] |= {
                    at: rows[at] & by_row[at][0] for at in rows
                }
        stages = decide_stages(spec, param_index, scales.zeros, problems)

    trained = set().union(*(stage.trainable for stage in stages))
    included = trained if spec.drop_frozen else set(range(len(inventory.params)))
    groups = lay_out_groups(spec, claims, included, scales.by_param, problems)
    if not groups and not problems.errors:
        problems.error(spec.place, "no parameter is left to give to the optimizer.")
    constructors = decide_constructors(spec, groups, problems)
    group_checks.check_frozen_rules(spec, claims, trained, problems)
    slips.check_rates(groups, problems)
    slips.check_no_decay_rules(groups, trained, problems)
    slips.check_state_dtype(spec, groups, trained, problems)
    group_checks.check_decay(spec, groups, trained, problems)
    group_checks.check_shapes(spec, groups, param_index, problems)
    matrix_checks.check_matrices(inventory, groups, trained, problems)
    group_checks.check_one_rate(groups, problems)
    model_checks.check_float16(inventory, groups, trained, problems)
    model_checks.check_frozen_norms(spec, inventory, stages, problems)
    model_checks.check_gaps(spec, inventory, problems)
    model_checks.check_adapter_file(spec, inventory, trained, problems)
    timeline = decide_timeline(spec, inventory, groups, stages, by_row, problems)
    length = checked_length(timeline, spec.controls, read_length, problems)
    problems.raise_errors()
    matches = tuple(claim.matched for claim in selected)
    warnings = tuple(dict.fromkeys(problems.warnings))
    return Decisions(spec, inventory, groups, constructors, stages, matches, warnings, timeline, length)
