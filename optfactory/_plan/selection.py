"""Apply selectors to an inventory, and report those that do not do what they seem to say."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from functools import cached_property
from typing import TypeVar

from optfactory._model.info import Block, Inventory, ParamInfo
from optfactory._plan.depth import DEPTH_HINT, holds_whole_blocks, number_blocks
from optfactory._plan.pattern_checks import check_regexes, check_tied_heads, check_ties
from optfactory._plan.pattern_search import Matcher
from optfactory._plan.rows import rows_from_to
from optfactory._plan.suggestions import Suggester
from optfactory._problems import Place, Policy, Problems, count, nearest_or_all, quoted, some
from optfactory._spec.patterns import Pattern
from optfactory._spec.selectors import Selector, Span

K = TypeVar("K", bound=Hashable)


class ParamIndex:
    """Selects from one inventory. Sets of parameters are sets of indices into it."""

    def __init__(
        self, inventory: Inventory, problems: Problems, depth: str | None = None, has_on_empty: bool = True
    ) -> None:
        self.inventory = inventory
        self.depth = depth
        self._has_on_empty = has_on_empty
        self._problems = problems
        self._params = inventory.params
        # Aliases of tied parameters come last, so that a parameter and its first name have the same index.
        aliases = [(name, at) for at, info in enumerate(self._params) for name in info.names[1:]]
        self._names = [info.names[0] for info in self._params] + [name for name, _ in aliases]
        self._alias_owners = {index: at for index, (_, at) in enumerate(aliases, len(self._params))}
        self._matcher = Matcher(self._names)
        self._suggester = Suggester(self._names)
        self._empties = 0
        self._tied_heads = {
            at for _, at in aliases if self._params[at].embedding_names and "head" in self._params[at].roles
        }
        self._tied_heads_of: dict[Place, set[int]] = {}

    def select(self, selectors: Sequence[Selector], on_empty: Policy) -> set[int]:
        """What any of the selectors selects."""
        selected: set[int] = set()
        for selector in selectors:
            reported = self._empties
            found = self._select(selector, on_empty)
            if not found and self._empties == reported:
                self.report_empty(
                    on_empty, selector.place, f"{selector} selects no parameter.", self._why(selector)
                )
            selected |= found
        return selected

    def review(self, selectors: Sequence[Selector], affected: Set[int], verb: str = "selects") -> None:
        """Warn of selectors that match more of the `affected` parameters than they seem to."""
        patterns = [pattern for selector in selectors for key in _name_keys(selector) for pattern in key]
        ties = [self._params[at].names for at in sorted(affected & set(self._alias_owners.values()))]
        check_regexes(patterns, self._matcher, affected, self._problems)
        check_ties(patterns, self._matcher, ties, verb, self._problems)
        reached = [
            (
                selector,
                {self._params[at] for at in self._tied_heads_of.get(selector.place, ()) if at in affected},
            )
            for selector in selectors
        ]
        check_tied_heads(reached, verb, self._problems)

    def names(self, indices: Iterable[int]) -> list[str]:
        return [self._names[index] for index in sorted(indices)]

    def report_empty(self, on_empty: Policy, place: Place, cause: str, hint: str) -> None:
        self._empties += 1
        advice = (
            "To go on without it, set on_empty: warn." if on_empty == "error" and self._has_on_empty else ""
        )
        self._problems.report(on_empty, place, cause, hint, advice)

    @cached_property
    def blocks(self) -> dict[Block, list[int]]:
        return self._index(lambda info: info.blocks)

    def _select(self, selector: Selector, on_empty: Policy) -> set[int]:
        sets = [self._by_name(patterns, on_empty) for patterns in _name_keys(selector)]
        if selector.layers:
            sets.append(self._by_depth(selector, set.intersection(*sets) if sets else None, on_empty))
        if selector.module_type:
            sets.append(self._by_type(selector.module_type, on_empty))
        if selector.ndim:
            if unknown := {at for at, n in self.inventory.lazy_ndims.items() if n is None}.intersection(
                *sets
            ):
                self._problems.warn(
                    selector.place.child("ndim"),
                    f"{some(self.names(unknown))} are lazy and have no shape yet, so ndim takes them for vectors.",
                    "Run one forward pass before building the optimizer.",
                )
            sets.append(_gather(self._ndims, lambda n: any(s.first <= n <= s.last for s in selector.ndim)))
        selected = set.intersection(*sets) if sets else set(range(len(self._params)))
        if selector.exclude:
            whole = [other for other in selector.exclude if not other.has_rows]
            excluded = set().union(*(self._select(other, on_empty) for other in whole))
            # A tied head that the role would not take anyway loses nothing by being excluded.
            spared = {at for at in self._tied_heads if selector.role and not self._has_role(at, selector)}
            self.review(selector.exclude, (selected & excluded) - spared, "excludes")
            selected -= excluded
        selected = self._by_role(selector, selected) if selector.role else selected
        self._tied_heads_of[selector.place] = selected & self._tied_heads
        return selected

    def _has_role(self, at: int, selector: Selector) -> bool:
        return any(at in self._roles.get(role, ()) for role in selector.role)

    def _by_name(self, patterns: Sequence[Pattern], on_empty: Policy) -> set[int]:
        found: set[int] = set()
        for pattern in patterns:
            hits = self._matcher.find(pattern)
            found.update(hits)
            if not hits:
                wanted = on_empty != "ignore" and self._problems.wants_suggestions
                hint = self._suggester.for_pattern(pattern, self._roles.keys()) if wanted else ""
                cause = f"{quoted(pattern.text)} matches no {'module' if pattern.is_glob else 'parameter'}."
                self.report_empty(on_empty, pattern.place, cause, hint)
        aliases = self._alias_owners.keys() & found
        return (
            found.difference(aliases).union(self._alias_owners[alias] for alias in aliases)
            if aliases
            else found
        )

    def _by_depth(self, selector: Selector, named: set[int] | None, on_empty: Policy) -> set[int]:
        if self.depth == "blocks":
            return self._by_real_block(selector.layers, named, on_empty)
        found = self._by_layer(selector.layers, named, on_empty)
        if self.depth is None and self.inventory.stacks and self.inventory.chain.paths:
            differing = found ^ self._by_real_block(selector.layers, named, "ignore")
            if differing := differing if named is None else differing & named:
                cause = f"counting the real blocks would differ on {some(self.names(differing), 2)}."
                self._problems.warn(selector.place.child("layers"), cause, DEPTH_HINT)
        return found

    def _by_real_block(self, spans: Sequence[Span], named: set[int] | None, on_empty: Policy) -> set[int]:
        """Select layers under `depth: blocks`. If `named` covers whole layers, it is a tower, numbered from 0."""
        tower = named if named and holds_whole_blocks(self.inventory, named) else None
        blocks, found = number_blocks(self.inventory, tower).members, set[int]()
        for span in spans:
            if blocks and not _fits(span, len(blocks)) and on_empty != "ignore":
                has = (
                    f"{'that part of the model' if tower else 'the model'} has {count(len(blocks), 'block')}"
                )
                self.report_empty(
                    on_empty,
                    span.place,
                    f"{quoted(span.text)} is out of range: {has} (0-{len(blocks) - 1}).",
                    "",
                )
            first, last = _from_the_start(span, len(blocks))
            found.update(*blocks[max(first, 0) : max(last + 1, 0)])
        return found

    def rows(self, selector: Selector, selected: Set[int], on_empty: Policy) -> dict[int, int]:
        """For each of `selected`, the bit mask of the rows that `selector` takes. Empty if it names no rows."""
        if not selector.has_rows:
            return {}
        found = {at: self._rows_of(selector, at) for at in selected}
        for other in selector.exclude:
            if other.has_rows:
                excluded = self._select(other, on_empty) & selected
                for at, rows in self.rows(other, excluded, on_empty).items():
                    found[at] &= ~rows
        return found

    def _rows_of(self, selector: Selector, at: int) -> int:
        info = self._params[at]
        length = info.shape[0] if info.shape else 0
        for span in selector.rows:
            if not _fits(span, length):
                has = f"{info.name} has {count(length, 'row')}" + (f" (0-{length - 1})" if length else "")
                raise span.place.error(
                    f"{quoted(span.text)} is out of range: {has}.",
                    "Narrow the selector to the parameters that are meant. For new tokens, resize the model first.",
                )
        spans = [_from_the_start(span, length) for span in selector.rows] or [(0, length - 1)]
        return functools.reduce(operator.or_, (rows_from_to(first, last) for first, last in spans))

    def _by_layer(self, spans: Sequence[Span], named: set[int] | None, on_empty: Policy) -> set[int]:
        stacks = self.inventory.stacks
        if named:
            touched = {block.stack for block, members in self.blocks.items() if not named.isdisjoint(members)}
            stacks = {path: length for path, length in stacks.items() if path in touched} or stacks
        longest = max(stacks.values(), default=0)
        for span in spans:
            if stacks and not _fits(span, longest):
                sizes = [
                    f"{path or 'the model'} has {count(n, 'block')} (0-{n - 1})" for path, n in stacks.items()
                ]
                self.report_empty(
                    on_empty,
                    span.place,
                    f"{quoted(span.text)} is out of range: {some(sizes)}.",
                    self.depth_hint(),
                )

        def is_wanted(block: Block) -> bool:
            ends = (_from_the_start(span, self.inventory.stacks[block.stack]) for span in spans)
            return any(first <= block.number <= last for first, last in ends)

        return _gather(self.blocks, is_wanted)

    def _by_type(self, patterns: Sequence[Pattern], on_empty: Policy) -> set[int]:
        types = self._type_matcher.names
        hits = [{types[index] for index in self._type_matcher.find(pattern)} for pattern in patterns]
        # A list of classes may be written for several models, so one absent class is no error.
        policy: Policy = "warn" if any(hits) and on_empty == "error" else on_empty
        for pattern, found in zip(patterns, hits, strict=True):
            if not found:
                cause = f"no parameter belongs directly to a module of type {quoted(pattern.text)}."
                hint = nearest_or_all(pattern.text, types, "Those that own some are")
                hint += " For all that lies under a module, use modules."
                self.report_empty(policy, pattern.place, cause, hint)
        wanted = set().union(*hits)
        return _gather(self._types, lambda owners: not wanted.isdisjoint(owners))

    def _by_role(self, selector: Selector, candidates: set[int]) -> set[int]:
        selected = candidates & _gather(self._roles, selector.role.__contains__)
        for role in selector.role:
            if unsure := candidates.intersection(self._possible_roles.get(role, ())) - selected:
                self._problems.warn(
                    selector.place.child("role"),
                    f"the model's structure does not show whether the role {role} fits "
                    f"{some(self.names(unsure))}, so the role leaves them out.",
                    "Select them by name, or list them under exclude to say that they are not meant.",
                )
        return selected

    def depth_hint(self) -> str:
        blocks = len(self.inventory.chain.paths)
        is_finer = self.depth is None and blocks > max(self.inventory.stacks.values(), default=0)
        return f"With depth: blocks it has {count(blocks, 'block')}." if is_finer else ""

    def _why(self, selector: Selector) -> str:
        if selector.layers and not self.inventory.stacks:
            return f"The model has no stack of numbered blocks. {self.depth_hint()}".strip()
        if selector.role and not self._roles.keys() & selector.role:
            roles = f"The roles in this model are: {', '.join(self._roles)}."
            if "task_head" in selector.role and self._tied_heads:
                embedding = self._params[min(self._tied_heads)].embedding_names[0]
                return (
                    f"The head is tied to {embedding}, and an embedding is never a task_head. "
                    f"To select both, write role: [embedding, head], which also selects position tables, or name "
                    f"it under modules. {roles}"
                )
            return roles
        return "All keys of a selector must hold at once." if len(selector.terms()) > 1 else ""

    def _index(self, keys_of: Callable[[ParamInfo], Iterable[K]]) -> dict[K, list[int]]:
        index = defaultdict(list)
        for at, info in enumerate(self._params):
            for key in keys_of(info):
                index[key].append(at)
        return dict(index)

    @cached_property
    def _roles(self) -> dict[str, list[int]]:
        return self.inventory.roles()

    @cached_property
    def _possible_roles(self) -> dict[str, list[int]]:
        possible = self._index(lambda info: info.possible_roles)
        if "task_head" not in self._roles:
            possible["task_head"] = possible.get("head", [])
        return possible

    @cached_property
    def _types(self) -> dict[frozenset[str], list[int]]:
        return self._index(lambda info: (info.module_types,))

    @cached_property
    def _type_matcher(self) -> Matcher:
        return Matcher(sorted(frozenset().union(*self._types)))

    @cached_property
    def _ndims(self) -> dict[int, list[int]]:
        index = defaultdict(list)
        for at, ndim in enumerate(self.inventory.ndims()):
            index[ndim].append(at)
        return index


def _fits(span: Span, length: int) -> bool:
    return all(-length <= end < length for end in (span.first, span.last))


def _from_the_start(span: Span, length: int) -> tuple[int, int]:
    return span.first + (length if span.first < 0 else 0), span.last + (length if span.last < 0 else 0)


def _name_keys(selector: Selector) -> list[tuple[Pattern, ...]]:
    return [patterns for patterns in (selector.param_str_match, selector.modules) if patterns]


def _gather(index: dict[K, list[int]], is_wanted: Callable[[K], bool]) -> set[int]:
    return set().union(*(members for key, members in index.items() if is_wanted(key)))
