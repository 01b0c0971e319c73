"""Copies of modules that allocate no weights, and of the objects beside them, for code that must leave no trace."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn

from optfactory.integrations._adapter import members


def shallow_copy(module: nn.Module) -> nn.Module:
    """It has the same members, and they can be replaced without changing `module`.

    `copy.copy` would share the tables of members, and some classes refuse it.
    """
    twin, tables = object.__new__(type(module)), members(module)
    for key, value in vars(module).items():
        if any(value is table for table in tables):
            value = dict(value.items())  # TorchScript's tables are no dicts, and write through to the module.
        vars(twin)[key] = copy.copy(value) if isinstance(value, dict) else value
    return twin


def meta_copy(module: nn.Module, copies: dict[Any, Any]) -> nn.Module:
    """Its parameters are on the meta device. `copies` gains each module's and parameter's copy, so ties stay."""
    if module not in copies:
        copies[module] = shallow_copy(module)
        params, children = members(copies[module])
        for name, param in params.items():
            if param is not None:
                stand_in = torch.empty(param.shape, dtype=param.dtype, device="meta")
                params[name] = copies.setdefault(param, nn.Parameter(stand_in, param.requires_grad))
        for name, child in children.items():
            if child is not None:
                children[name] = meta_copy(child, copies)
    twin: nn.Module = copies[module]
    return twin


def own_copy(thing: Any) -> Any:
    """A plain object's copy, whose attributes and their lists and dicts can be changed. Anything else stays shared."""
    kind: Any = type(thing)
    is_plain = kind.__new__ is object.__new__ and hasattr(thing, "__dict__") and not hasattr(kind, "__del__")
    if not is_plain:
        return thing
    twin = object.__new__(kind)
    vars(twin).update(
        {key: copy.copy(v) if type(v) in (list, set, dict) else v for key, v in vars(thing).items()}
    )
    return twin


def contents(thing: Any, depth: int = 2) -> list[Any]:
    """`thing` and what it holds, so that a change shows as another object in the list."""
    if not depth or isinstance(thing, nn.Module):
        return [thing]
    held = thing if type(thing) in (list, set) else thing.values() if type(thing) is dict else ()
    held = held or (vars(thing).values() if depth == 2 and hasattr(thing, "__dict__") else ())
    return [thing, *(each for item in held for each in contents(item, depth - 1))]
