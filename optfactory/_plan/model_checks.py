"""Warn of plans that are valid, but on which the model itself will not do what the user expects."""

from __future__ import annotations

from collections.abc import Sequence, Set

from optfactory._model.info import Inventory
from optfactory._plan.decisions import GroupDecision, StageDecision
from optfactory._problems import Problems, some
from optfactory._spec.spec import Spec


def check_float16(
    inventory: Inventory, groups: Sequence[GroupDecision], trained: Set[int], problems: Problems
) -> None:
    for group in groups:
        settings, params = group.settings, inventory.params
        names = [params[at].name for at in group.members if at in trained and params[at].dtype == "float16"]
        if names and (keys := settings.traits.second_moments("float16")):
            fix = "Set state_dtype: float32" if "state_dtype" in settings.algorithm.arguments else ""
            problems.warn(
                group.place,
                f"{some(names, 2)} are float16, and so is their {keys[0]} in {settings.algorithm.name}. Squares of "
                "small gradients underflow to 0 there, and the step is then far too large, or NaN.",
                f"{fix}, or train" if fix else "Train",
                "float32 or bfloat16 weights. Under a trainer that keeps float32 master weights, this does no harm.",
            )
            return


def check_frozen_norms(
    spec: Spec, inventory: Inventory, stages: Sequence[StageDecision], problems: Problems
) -> None:
    frozen = [
        norm
        for norm in inventory.norms
        if norm.will_move and any(stage.trainable.isdisjoint(norm.params) for stage in stages)
    ]
    if frozen and spec.freeze_norm_stats is None and spec.settings and spec.settings.algorithm.trains:
        problems.warn(
            spec.place,
            f"{some([norm.path for norm in frozen])} ({frozen[0].class_name}) will be frozen, but in training mode "
            "their running statistics still move, and with them their output.",
            "Set freeze_norm_stats: true to hold them, or false if that is meant.",
        )


def check_adapter_file(
    spec: Spec, inventory: Inventory, stages: Sequence[StageDecision], problems: Problems
) -> None:
    lost = inventory.outside_adapters & set().union(*(stage.trainable for stage in stages))
    # For a few rows, modules_to_save would keep a second copy of the whole table, and untie it from the head.
    tokens = lost & inventory.marks.get("peft_embeddings", frozenset())
    tokens &= {at for stage in stages for at in stage.rows}
    for_tokens = (
        "PEFT adds the embeddings by itself only if it finds that vocab_size differs from the base model's stored "
        "config. Pass save_embedding_layers=True to save_pretrained. Or, in place of rows, set "
        "trainable_token_indices in the LoraConfig, which saves only those tokens."
    )
    for_others = (
        "List their modules under modules_to_save in the PEFT config, or merge and save the whole model."
    )
    for members, advice in ((tokens, for_tokens), (lost - tokens, for_others)):
        if members:
            problems.warn(
                spec.place,
                f"{some([inventory.params[at].name for at in sorted(members)])} will train, but are no part of a "
                "PEFT adapter, so save_pretrained will leave them out.",
                advice,
            )


def check_gaps(spec: Spec, inventory: Inventory, problems: Problems) -> None:
    if inventory.gaps:
        problems.warn(
            spec.place,
            f"this looks like one part of a model: {some(inventory.gaps, 2)}. Its layers, roles and clipped norm "
            "are taken for the whole model's.",
            "For a pipeline part, pass the whole model too, on the meta device: whole=model.",
        )
