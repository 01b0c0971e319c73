"""Read YAML and JSON, as people save and type them, into a tree of nodes.

The tree is built from PyYAML's events, not by its loader. So no tag can run code, limits apply
before anything expands, and scalars follow YAML 1.2: `1e-3` is a number, `no` and `1:4` are text.
"""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import charset_normalizer
import yaml

from optfactory._problems import ConfigError, Place, quoted
from optfactory._source import limits
from optfactory._source.nodes import Node, Unreadable

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

_INTEGER = re.compile(r"[-+]?[0-9]+(?:_[0-9]+)*")
_FLOAT = re.compile(r"[-+]?(?:[0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_SPECIAL_FLOAT = re.compile(r"([-+]?)\.(inf|nan)", re.IGNORECASE)
_SURROGATE_PAIR = re.compile(r"(?<!\\)\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_TAG_PREFIX = "tag:yaml.org,2002:"
_PLAIN_TAGS = {"str", "int", "float", "bool", "null", "seq", "map", "merge", "python/tuple"}

# Latin-1 takes any byte, so a comment in some other code page does no harm.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
_NOT_ASCII = re.compile(r"[^\t\n\r -~]")

# Pasting from a web page or a word processor brings spaces and signs that only look like ASCII.
_LOOK_ALIKES = str.maketrans(
    {"\xa0": " ", "\u202f": " ", "\u2009": " ", "\u3000": " ", "\u200b": "", "\ufeff": "", "\u2212": "-"}
    | dict.fromkeys(map(chr, range(0x80, 0xA0)), "\ufffd")  # YAML refuses these, even in a comment.
)
_SINGLE_QUOTES = "Put a regex or a glob in single quotes, where backslashes and symbols mean themselves."


def read_file(path: str | os.PathLike[str]) -> Node:
    place = Place(file=os.fspath(path))
    try:
        with open(path, "rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise place.error(f"cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    if len(data) > limits.FILE_BYTES:
        raise place.error(f"the file is larger than {limits.FILE_BYTES:,} bytes.")
    text = _decode(data)
    if text.startswith(("\xff\xfe", "\xfe\xff")):
        raise place.error("the file is not whole utf-16.", "Save it as UTF-8.")
    if text.lstrip().startswith("{"):
        # JSON escapes a rare character as two halves, which YAML refuses.
        text = _SURROGATE_PAIR.sub(lambda pair: json.loads(f'"{pair[0]}"'), text)
    node = _parse(text, place.file)
    if node.value is None:
        raise place.error("the file is empty.")
    return node


def read_value(text: str, place: Place) -> Node:
    """One value from a command line. Outside brackets and quotes, no character is YAML's."""
    text = text.strip()
    if text[:1] in ("[", "{", "'", '"'):
        try:
            return _parse(text, place.file, numbered=False)
        except ConfigError:
            if text[-1] in "]}'\"":
                raise
            # What is left is a regex such as [qkv]_proj.
    return Node(read_scalar(text), place, text)


def read_scalar(text: str) -> Any:
    """What unquoted text means: nothing, a boolean, a number or else itself."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text) and len(text) <= limits.INTEGER_DIGITS:
        return int(text)
    if special := _SPECIAL_FLOAT.fullmatch(text):
        return float("".join(special.groups()))
    return float(text) if _FLOAT.fullmatch(text) else text


def _decode(data: bytes) -> str:
    # The library ranks readings as prose, and by that takes UTF-8 with one odd sign for Windows-1252.
    # A config is ASCII but for a few characters, so the reading with the fewest others is the right one.
    readings = map(str, charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf))
    text = min(readings, key=lambda reading: len(_NOT_ASCII.findall(reading)))
    # Ctrl-Z is how DOS tools end a file.
    return re.sub(r"\r\n?", "\n", text).translate(_LOOK_ALIKES).rstrip("\x1a")


def _parse(text: str, file: str, numbered: bool = True) -> Node:
    def place_of(line: int) -> Place:
        return Place(file=file, line=line + 1 if numbered else 0)

    if control := re.search(r"[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff\ufffe\uffff]", text):
        place = place_of(text.count("\n", 0, control.start()))
        raise place.error(f"the control character {control[0]!a} cannot stand in YAML.")
    try:
        return _Builder(yaml.parse(text, _Loader), place_of).document()
    except yaml.MarkedYAMLError as error:
        lines = text.split("\n")
        marks = [min(mark.line, len(lines) - 1) for mark in (error.problem_mark, error.context_mark) if mark]
        if "simple key" in str(error.context):
            marks = marks[-1:]  # A line without its colon is noticed only on the next.
        begun = f" ({error.context}, from line {marks[1] + 1})" if len(set(marks)) > 1 and numbered else ""
        hint = _syntax_hint(str(error.problem), lines[marks[0]][:1000])
        if any(lines[mark].lstrip().startswith(("//", "/*")) for mark in (0, *marks)):
            hint = "A comment starts with #."
        raise place_of(marks[0]).error(f"not valid YAML: {error.problem}{begun}.", hint) from None


def _syntax_hint(problem: str, line: str) -> str:
    if "depth" in problem:
        return ""
    if re.search("escape|hexa?decimal", problem):
        return f"Double quotes read backslashes as escapes. {_SINGLE_QUOTES}"
    if line.startswith("```"):
        return "Remove the Markdown code fence."
    if "\t" in line[: len(line) - len(line.lstrip())]:
        return "Indent with spaces, not tabs."
    if re.match(r"\s*(- )?\w+(:\S|\s*=)", line):
        return "Write 'key: value', with a space after the colon."
    if "${" in line and re.search(r"[\[{,]\s*(\w+: )?\$\{", line):
        return "Inside brackets or braces, put an interpolation in quotes."
    return _SINGLE_QUOTES if re.search(r"[-:,\[] *[*\[{|?]", line) else ""


class _Builder:
    """Builds one document from parser events. Aliases share their anchor's node, but count in full."""

    def __init__(self, events: Iterator[Any], place_of: Callable[[int], Place]) -> None:
        self._events = events
        self._place_of = place_of
        self._anchors: dict[str, tuple[Node, int]] = {}
        self._size = 0

    def document(self) -> Node:
        found = Node(None, self._place_of(0))
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, 0)
                if node.value is not None and found.value is not None:
                    raise node.place.error("a second YAML document starts here.", "Keep one in a file.")
                found = found if node.value is None else node
        return found

    def _node(self, event: Any, depth: int) -> Node:
        place = self._place_of(event.start_mark.line)
        if depth > limits.DEPTH:
            raise place.error(f"values are nested more than {limits.DEPTH} deep.")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise place.error(
                    f"the alias *{event.anchor} has no finished anchor above it.", _SINGLE_QUOTES
                )
            node, size = self._anchors[str(event.anchor)]
            self._grow(size, place)
            return node

        start = self._size
        self._grow(1, place)
        if isinstance(event, yaml.ScalarEvent):
            is_text = event.style or event.tag == _TAG_PREFIX + "str"
            node = Node(event.value, place) if is_text else Node(read_scalar(event.value), place, event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(list(self._children(depth)), place)
        else:
            node = Node(self._entries(depth), place)
        if event.tag and event.tag.removeprefix(_TAG_PREFIX) not in _PLAIN_TAGS:
            tag = event.tag.replace(_TAG_PREFIX, "!!")
            node = node.holding(Unreadable(f"the YAML tag {quoted(tag)} is not supported."))
        if event.anchor:
            self._anchors[event.anchor] = node, self._size - start
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _entries(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        children = self._children(depth)
        for key in children:
            value = next(children).at(key.place)
            name = key.value if key.text is None else key.text
            if not isinstance(name, str):
                raise key.place.error(f"a key must be text, not {key.describe()}.", _SINGLE_QUOTES)
            if key.text == "<<":
                sources = value.value if isinstance(value.value, list) else [value]
                for source in sources:
                    if not isinstance(source.value, dict):
                        raise key.place.error(f"'<<' merges mappings, not {source.describe()}.")
                    for entry in source.value.items():
                        merged.setdefault(*entry)
            elif name in own:
                first = f", first on line {own[name].place.line}" if key.place.line else ""
                raise key.place.error(f"{quoted(name)} is given twice{first}.", "Keep one of the two.")
            else:
                own[name] = value
        return merged | own

    def _grow(self, size: int, place: Place) -> None:
        self._size += size
        if self._size > limits.CONFIG_VALUES:
            raise place.error(f"the file holds more than {limits.CONFIG_VALUES:,} values, aliases expanded.")
