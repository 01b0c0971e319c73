"""Without `use_orig_params`, FSDP1 joins each unit's weights into one flat parameter before the build."""

from __future__ import annotations

from torch import nn

from optfactory.integrations._adapter import Block, ConfigError, Place, Plan, Runtime, plan, some

_FLAT = "_flat_param"
_PLACE = Place("use_orig_params")
_CAUSE = "without it FSDP1 joins each unit's weights into flat parameters"
_ADVICE = "Set use_orig_params: true in the FSDP config, or use FSDP2."


def plan_without_length(model: nn.Module, block: Block) -> Plan:
    return plan(model, block, Runtime(read_length=None))


def check_flat_parameters(meant: Plan, wrapped: nn.Module, block: Block) -> None:
    """Raise unless `block` does to the wrapped model what it was `meant` to do before the wrapping."""
    if meant.stages:
        raise _PLACE.error(f"{_CAUSE}, which cannot follow stages.", _ADVICE)
    try:
        found = _treatments(plan_without_length(wrapped, block))
    except ConfigError as error:
        raise _PLACE.error(
            f"{_CAUSE}, in which the config no longer finds what it names.", _ADVICE
        ) from error
    units = sorted(
        (name.removesuffix(_FLAT) for name in found if name.endswith(_FLAT)), key=len, reverse=True
    )

    def holder(name: str) -> str:
        return (
            name if name in found else next((unit + _FLAT for unit in units if name.startswith(unit)), name)
        )

    if wrong := [name for name, wanted in _treatments(meant).items() if found.get(holder(name)) != wanted]:
        raise _PLACE.error(f"{_CAUSE}, so {some(wrong)} would not get the config's settings.", _ADVICE)


def _treatments(planned: Plan) -> dict[str, object]:
    """For each parameter, its algorithm and options, or None if it is frozen."""
    settings = {
        name: (group.optimizer, group.options) for group in planned.groups for name in group.param_names
    }
    return {**settings, **dict.fromkeys(planned.frozen)}
