"""A report as sections of text, drawn for a terminal or as HTML. Names and patterns are never markup."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from html import escape
from typing import Any, NamedTuple

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from optfactory._problems import printable

# Legible on dark and on light backgrounds.
_COLOURS = ("#2f8fd8", "#d9822b", "#2fa36b", "#b565c9", "#d65561", "#1fa3a8")
_FROZEN_COLOUR = "#8a8a8a"
WIDTH = 80


class Piece(NamedTuple):
    """A piece of text, and what it stands for: a group's index for its colour, or -1 for frozen."""

    text: str
    tone: int | None = None


Cell = str | tuple[Piece, ...]


class Section(NamedTuple):
    title: str = ""
    header: tuple[str, ...] = ()
    rows: tuple[tuple[Cell, ...], ...] = ()
    numeric: tuple[int, ...] = ()
    """Columns that align to the right."""
    lines: tuple[str, ...] = ()
    """Text under the table."""

    def plain(self) -> dict[str, Any]:
        return self._asdict() | {
            "rows": [[list(map(tuple, pieces_of(cell))) for cell in row] for row in self.rows]
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Section:
        rows = tuple(tuple(tuple(Piece(*piece) for piece in cell) for cell in row) for row in plain["rows"])
        return cls(**plain)._replace(rows=rows)


def pieces_of(cell: Cell) -> tuple[Piece, ...]:
    return (Piece(cell),) if isinstance(cell, str) else cell


def width_of(cell: Cell) -> int:
    return max(map(len, "".join(piece.text for piece in pieces_of(cell)).split("\n")))


def for_terminal(sections: Iterable[Section]) -> RenderableType:
    return Group(*list(_terminal_parts(sections))[1:])


def as_text(sections: Iterable[Section]) -> str:
    page = io.StringIO()
    console = Console(file=page, width=WIDTH, color_system=None, force_jupyter=False, force_terminal=False)
    console.print(for_terminal(sections))
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def as_html(sections: Iterable[Section]) -> str:
    parts = []
    for section in sections:
        if section.title:
            parts.append(f"<h4>{escape(section.title)}</h4>")
        if section.rows:
            rows = [_html_row("th", section.header, section)] if section.header else []
            rows += [_html_row("td", row, section) for row in section.rows]
            parts.append(f"<table>{''.join(rows)}</table>")
        parts += [
            f'<div style="white-space: pre-wrap">{escape(_lines(line))}</div>' for line in section.lines
        ]
    # These classes keep MathJax from reading the $ and \ of a regex.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _terminal_parts(sections: Iterable[Section]) -> Iterator[RenderableType]:
    for section in sections:
        yield Text()
        if section.title:
            yield Text(_lines(section.title), style="bold")
        if section.rows:
            table = Table(box=None, show_header=bool(section.header), pad_edge=False, header_style="dim")
            for index in range(len(section.rows[0])):
                is_number = index in section.numeric
                header = _text(section.header[index] if section.header else "")
                table.add_column(
                    header, justify="right" if is_number else "left", no_wrap=is_number, overflow="fold"
                )
            for row in section.rows:
                table.add_row(*map(_text, row))
            yield table
        yield from map(_text, section.lines)


def _text(cell: Cell) -> Text:
    return Text.assemble(
        *((_lines(piece.text), _colour(piece) and f"bold {_colour(piece)}") for piece in pieces_of(cell))
    )


def _html_row(tag: str, cells: Iterable[Cell], section: Section) -> str:
    def content(piece: Piece) -> str:
        text = escape(_lines(piece.text))
        return f'<b style="color: {_colour(piece)}">{text}</b>' if _colour(piece) else text

    return "<tr>{}</tr>".format(
        "".join(
            f'<{tag} style="white-space: pre-line; text-align: {"right" if index in section.numeric else "left"}">'
            f"{''.join(map(content, pieces_of(cell)))}</{tag}>"
            for index, cell in enumerate(cells)
        )
    )


def _colour(piece: Piece) -> str:
    return (
        ""
        if piece.tone is None
        else _FROZEN_COLOUR
        if piece.tone < 0
        else _COLOURS[piece.tone % len(_COLOURS)]
    )


def _lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
