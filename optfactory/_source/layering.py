"""Make one optimizer block out of files, mappings and overrides, later over earlier."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from optfactory._problems import Place, Problems, did_you_mean, nearest, nearest_or_all, quoted
from optfactory._source import limits
from optfactory._source.interpolation import Cursor, Resolver, references
from optfactory._source.locating import BLOCK_PATHS, Path, check_indentation, locate, path_from
from optfactory._source.nodes import Node, from_python
from optfactory._source.reading import read_file, read_value
from optfactory._source.trainer_fields import TrainerFields

# How Hydra, torchtune and litgpt name a class, and what Hydra says of how to call it.
_CLASS_KEYS = ("_target_", "_component_", "class_path")
_ARGUMENTS_KEY = "init_args"
"""litgpt and LightningCLI nest the arguments under this key."""
_CALL_KEYS = ("_partial_", "_convert_", "_recursive_")


class KnownKeys(NamedTuple):
    """What layering must know of the block's keys."""

    of_block: Collection[str]
    of_rule: Collection[str]
    lists: Collection[str]
    """Keys of the block that hold lists, even when one item is written without its dash. Lists replace."""
    shared: Collection[str]
    """Keys of the block that the config around it may have for its own ends."""
    of_optimizer: Callable[[str, Place], Collection[str]]
    """The arguments of the optimizer of that name."""
    replaces: Mapping[str, Callable[[Node, Node], bool]]
    """For some keys of the block: whether a layer's mapping replaces the inherited one, where others merge."""


def load_block(
    sources: Iterable[Any],
    overrides: Iterable[str],
    known: KnownKeys,
    problems: Problems,
    trainer: TrainerFields | None = None,
) -> Node:
    """The block, with its interpolations resolved. A source is a path or a mapping."""
    layers = _Layers(known, problems, trainer)
    for source in sources:
        layers.add_config(read_file(source) if isinstance(source, str | os.PathLike) else from_python(source))
    for override in overrides:
        layers.add_override(override)
    return Resolver(trainer).resolve(layers.cursor(), Place())


class _Layers:
    """The block so far, and the training config around it, which interpolations may refer to."""

    def __init__(self, known: KnownKeys, problems: Problems, trainer: TrainerFields | None) -> None:
        self._known = known
        self._trainer = trainer
        self._ours_alone = {*known.of_block} - {*known.shared}
        self._problems = problems
        self._block = Node({}, Place())
        self._around = Node({}, Place())
        self._path: Path = ()
        self._nests_arguments = False

    def cursor(self) -> Cursor:
        if not self._path:
            return Cursor(self._block)
        # A bare block says ${lr} where a whole config says ${optimizer.lr}, and layers may mix the two.
        parents = [
            _put(self._around.holding(self._block.read() | self._around.read()), self._path, self._block)
        ]
        for key in self._path[:-1]:
            parents.append(parents[-1].read()[key])
        return Cursor(self._block, tuple(parents))

    def add_config(self, root: Node) -> None:
        resolver = Resolver(self._trainer)
        path, written = locate(root, resolver)
        target = resolver.find(written, ()) or written
        # A block that is borrowed from a DictConfig takes its meaning from there, so it is resolved now.
        home = path_from(root, target)
        block = resolver.resolve(written, Place()) if home is None else target.node
        if not isinstance(block.read(), dict):
            what = ".".join(path) or "a config"
            raise block.place.error(
                f"{what} is a mapping like {{name: adamw, lr: 1e-3}}, not {block.describe()}."
            )

        self._nests_arguments |= "class_path" in block.read()
        block, around = _with_name(_unnested(block) if self._nests_arguments else block), self._around
        if home:
            around, self._path = _merge(around, root), home
        elif self._path and not path:
            homes = self._homes_outside(block.read())
            for key, home in homes.items():
                around = _merge(around, _put(block.holding(None), home, block.read()[key]))
            block = block.holding({key: node for key, node in block.read().items() if key not in homes})
        old, new = self._block.read(), block.read()
        replaced = [
            key
            for key, test in self._known.replaces.items()
            if key in old and key in new and test(old[key], new[key])
        ]
        self._advance(_merge(self._block, block, {*self._known.lists, *replaced}), around)
        if path:
            check_indentation(written, path, self._block, self._ours_alone, self._problems)

    def add_override(self, override: str) -> None:
        place = Place(file=f"override {quoted(str(override))}")
        key, equals, text = str(override).partition("=")
        keys = tuple(re.findall(r"[^.\[\]\s]+", key.lstrip("+")))
        prefix = next((path for path in (self._path, *BLOCK_PATHS) if path and keys[: len(path)] == path), ())
        if not equals or not len(prefix) < len(keys) <= limits.DEPTH:
            raise place.error(
                "an override is key=value, such as lr=3e-4, name=sgd or param_groups.0.lr=1e-5."
            )
        value = read_value(text, place)
        if self._nests_arguments and keys[len(prefix)] == _ARGUMENTS_KEY and keys[len(prefix) + 1 :]:
            keys = (*prefix, *keys[len(prefix) + 1 :])
        keys = (*prefix, "name") if keys[len(prefix) :] in [(key,) for key in _CLASS_KEYS] else keys
        if not prefix and (home := self._homes_outside(keys[:1]).get(keys[0])):
            self._check_is_known((*home, *keys[1:]), place)
            self._advance(self._block, _put(self._around, (*home, *keys[1:]), value))
        else:
            self._advance(_put(self._block, keys[len(prefix) :], value), self._around)

    def _homes_outside(self, keys: Iterable[str]) -> dict[str, Path]:
        """Of keys given without a path, those that belong to the config around the block, with their paths.

        Such a key is a variable that the block reaches, or stands out there and means nothing to the block.
        """
        if not self._path:
            return {}
        # A launcher hands `parameters` to the training script as the whole config.
        prefixes = [(), ("parameters",)] if self._path[:-1] == ("parameters",) else [()]
        outside = {key: (*prefix, key) for prefix in reversed(prefixes) for key in self._at(prefix).read()}
        reached, pending = set[str](), [self._block]
        while pending:
            found = {
                path[path[0] == "parameters" and len(path) > 1] for path in references(*pending)
            } - reached
            reached |= found
            pending = [self._at(outside[key]) for key in found & outside.keys() if key != self._path[-1]]
        unclaimed = [key for key in keys if key not in self._block.read()]
        ours = {*self._ours_alone, *(self._arguments() if (outside.keys() & unclaimed) - reached else ())}
        return {
            key: outside.get(key, (key,))
            for key in unclaimed
            if key in reached or (key in outside and key not in ours)
        }

    def _check_is_known(self, keys: Path, place: Place) -> None:
        """An override that makes a new key outside the block, where nothing reads it, is a misspelling."""
        cursor: Cursor | None = Cursor(self._around)
        for key in keys:
            holder, cursor = cursor, cursor and cursor.child(key)
            if (
                holder
                and not cursor
                and not any(key in path for path in references(self._block, self._around))
            ):
                known = holder.node.value if isinstance(holder.node.value, dict) else ()
                raise place.error(
                    f"the config has no {quoted(key)} there.", did_you_mean(nearest(key, known))
                )

    def _advance(self, block: Node, around: Node) -> None:
        """Take the next state. If it names another optimizer, drop what only the last one took."""
        inherited, old_name = self._block.read(), self._name()
        self._block, self._around = block, around
        name = self._name()
        if not old_name or not name or old_name.read().lower() == name.read().lower():
            return
        arguments = self._arguments()
        dropped: list[str] = []

        def without_strays(node: Node, *kept: str) -> Node:
            known = {*kept, *arguments}
            dropped.extend(key for key in node.read() if key not in known)
            return node.holding({key: item for key, item in node.read().items() if key in known})

        def inherited_rule(rule: Node) -> Node:
            is_affected = isinstance(rule.value, dict) and "optimizer" not in rule.value
            return without_strays(rule, *self._known.of_rule) if is_affected else rule

        given = [key for key, node in block.read().items() if node is not inherited.get(key)]
        entries = without_strays(block, *self._known.of_block, *given).read()
        if (rules := entries.get("param_groups")) and "param_groups" not in given:
            entries["param_groups"] = (
                rules.holding(list(map(inherited_rule, rules.value)))
                if isinstance(rules.value, list)
                else inherited_rule(rules)
            )
        self._block = block.holding(entries)
        if dropped:
            self._problems.warn(
                name.place,
                f"{name.read()} replaces {old_name.read()}, so the inherited arguments that it lacks "
                f"are dropped: {', '.join(dict.fromkeys(dropped))}.",
            )

    def _at(self, path: Path) -> Node:
        node = self._around
        for key in path:
            node = node.read()[key]
        return node

    def _arguments(self) -> Iterable[str]:
        name = self._name()
        return self._known.of_optimizer(name.read(), name.place) if name else ()

    def _name(self) -> Node | None:
        if not (cursor := self.cursor().child("name")):
            return None
        resolver = Resolver(self._trainer)
        name = resolver.resolve(cursor, Place("name"))
        return name if isinstance(name.value, str) and not resolver.is_postponed(name) else None


def _unnested(block: Node) -> Node:
    entries = dict(block.read())
    if (nested := entries.pop(_ARGUMENTS_KEY, None)) and nested.read() is not None:
        if not isinstance(nested.read(), dict):
            raise nested.place.error(
                f"{_ARGUMENTS_KEY} is a mapping like {{lr: 1e-3}}, not {nested.describe()}."
            )
        if twice := [key for key in nested.read() if key in entries]:
            raise entries[twice[0]].place.error(
                f"{twice[0]} is given under {_ARGUMENTS_KEY} too.", "Keep one."
            )
        entries |= nested.read()
    return block.holding(entries)


def _with_name(block: Node) -> Node:
    entries = {key: node for key, node in block.read().items() if key not in _CALL_KEYS}
    for key in _CLASS_KEYS:
        if key not in entries:
            continue
        if "name" in entries and entries["name"].value is not None:
            raise entries[key].place.error(f"{key} and name both choose the optimizer.", "Keep one.")
        entries["name"] = entries.pop(key)
    return block.holding(entries)


def _index_in(items: list[Node], key: str, place: Place) -> int:
    """An item by its number, or a rule or a stage by its name."""
    if Cursor(Node(items, place)).child(key):
        return int(key)
    named = {
        at: item.value["name"]
        for at, item in enumerate(items)
        if isinstance(item.value, dict) and "name" in item.value
    }
    names = {node.text or str(node.value): at for at, node in named.items()}
    if key not in names:
        hint = nearest_or_all(key, names, "The names in it are") if names else ""
        raise place.error(
            f"{quoted(key)} is no index into a list of {len(items)}, nor the name of an item.", hint
        )
    return names[key]


def _merge(base: Node, layer: Node, replacing: Collection[str] = (), depth: int = 0) -> Node:
    """Mappings merge key by key, but for the top-level keys in `replacing`. Anything else replaces."""
    if not isinstance(base.value, dict) or not isinstance(layer.value, dict):
        return layer
    if depth > limits.DEPTH:
        raise layer.place.error(f"values are nested more than {limits.DEPTH} deep.")
    merged = {
        key: _merge(base.value[key], node, (), depth + 1)
        if key in base.value and key not in replacing
        else node
        for key, node in layer.value.items()
    }
    return (base if base.value else layer).holding(base.value | merged)


def _put(node: Node, keys: Sequence[str], value: Node) -> Node:
    """`node` with `value` in place of what is at `keys`."""
    if not keys:
        return value
    key, rest = keys[0], keys[1:]
    if isinstance(node.value, list):
        items, at = list(node.value), _index_in(node.value, key, value.place)
        items[at] = _put(items[at], rest, value)
        return node.holding(items)
    if not isinstance(node.value, dict | None):
        raise value.place.error(
            f"{quoted(key)} cannot be set inside {node.describe()}, which is no mapping.",
            "Give the whole value.",
        )
    entries = node.value or {}
    return node.holding(entries | {key: _put(entries.get(key, value.holding(None)), rest, value)})
