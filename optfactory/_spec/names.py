"""Settle which class each name in a block means, before its arguments are read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress

from optfactory._problems import ConfigError, Place, Problems
from optfactory._source.nodes import Node
from optfactory._spec import values
from optfactory._spec.algorithm import Algorithm, Catalog

Entries = Mapping[str, Node]


def named_by(entries: Entries, key: str, catalog: Catalog) -> Algorithm | None:
    """None also for a name that is wrong, which parsing reports."""
    with suppress(ConfigError):
        if key in entries:
            return catalog(values.TEXT.read(entries[key]), entries[key].place)
    return None


def spelt_out(entries: Entries, key: str, catalog: Catalog, problems: Problems) -> Entries:
    """With the name and the arguments that a short name such as `adamw_8bit` stands for."""
    short = named_by(entries, key, catalog)
    if not short or not short.short_for:
        return entries
    name, arguments = short.short_for
    for argument, value in arguments.items():
        if argument in entries and not entries[argument].is_unset:
            with problems.collecting():
                if short.arguments[argument].type.read(entries[argument]) != value:
                    raise entries[argument].place.error(
                        f"{short.name} means {argument}: {str(value).lower()}.",
                        f"For another, write {key}: {name}.",
                    )
    return {**entries, **{k: entries[key].holding(value) for k, value in {key: name, **arguments}.items()}}


def with_our_kernels(block: Entries, catalog: Catalog, problems: Problems) -> Catalog:
    """A catalog in which `adamw` is ours, if the block or a rule gives it an argument that only ours has."""
    chosen = {}
    for algorithm, entries in _arguments_by_algorithm(block, catalog, problems):
        if ours := algorithm.on_our_kernels:
            only_ours = ours.arguments.keys() - algorithm.arguments.keys()
            if ours.cls is algorithm.cls or any(
                key in entries and not entries[key].is_unset for key in only_ours
            ):
                chosen[algorithm.name] = ours

    def find(name: str, place: Place) -> Algorithm:
        algorithm = catalog(name, place)
        return chosen.get(algorithm.name, algorithm) if algorithm.on_our_kernels else algorithm

    return find


def _arguments_by_algorithm(
    block: Entries, catalog: Catalog, problems: Problems
) -> Iterator[tuple[Algorithm, Entries]]:
    top = named_by(block, "name", catalog)
    listed = block["param_groups"] if "param_groups" in block else Node(None, Place())
    rules = [node.value for node in (listed.value if isinstance(listed.value, list) else [listed])]
    if top:
        yield top, block
    for rule in (spelt_out(rule, "optimizer", catalog, problems) for rule in rules if isinstance(rule, dict)):
        if algorithm := named_by(rule, "optimizer", catalog) or top:
            yield algorithm, rule
