"""Copies of modules that allocate no weights."""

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
