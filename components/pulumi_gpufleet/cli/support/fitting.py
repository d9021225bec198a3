"""Fits a table to the terminal's width. Its cells may have colours."""

import re
import shutil
import sys
from collections.abc import Collection, Iterator, Sequence

from pulumi_gpufleet.tables import Row

_STYLE = re.compile(r"\x1b\[[0-9;]*m")
_WORD = re.compile(f"(?:(?:{_STYLE.pattern})*[^ ] )?[^ ]+")  # a mark of a legend stays with its meaning
_GAP, _INDENT = "  ", "    "
_LEAST_ROOM = 30  # in less than this, the last column is not wrapped in its place


def terminal_width() -> int | None:
    """Returns the terminal's width, or None for a pipe, where each row must stay one line."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def fitted(header: Row, rows: Sequence[Row], width: int | None, spare: Collection[str] = ()) -> list[str]:
    """Returns the table's lines, without the columns that have no text.

    If it is too wide, its `spare` columns go. The last column is then wrapped, and if there is no room for
    that, the cells that don't fit go on a line below their row.
    """
    sizes = [[_length(cell) for cell in column] for column in zip(header, *rows, strict=True)]
    widths = {n: max(column) for n, column in enumerate(sizes) if any(column[1:])}

    def start_of(column: int) -> int:
        return sum(size + len(_GAP) for n, size in widths.items() if n < column)

    def fits_in_place(last: int) -> bool:
        return width is None or start_of(last) + min(widths[last], _LEAST_ROOM) <= width

    for column in [n for n in reversed(widths) if header[n] in spare]:
        if not fits_in_place(max(widths)):
            del widths[column]
    last = max(widths)
    if width is None or fits_in_place(last):
        beside, start = [n for n in widths if n != last], start_of(last)
    else:
        beside, start = [n for n in widths if n != last and start_of(n) + widths[n] <= width] or [0], None

    def lines_of(row: Row) -> Iterator[str]:
        line = "".join(row[n] + " " * (widths[n] - _length(row[n])) + _GAP for n in beside)
        if start is not None:
            first, *others = _wrapped(row[last], width and width - start)
            yield from ((line + first).rstrip(), *(" " * start + other for other in others))
            return
        yield line.rstrip()
        below = [(n, row[n]) for n in widths if n not in beside and row[n] and row is not header]
        text = "; ".join(cell if n == last else f"{header[n].lower()} {cell}" for n, cell in below)
        yield from (_INDENT + part for part in _wrapped(text, width and width - len(_INDENT)) if part)

    return [line for row in (header, *rows) for line in lines_of(row)]


def _wrapped(text: str, width: int | None) -> list[str]:
    """Returns the text in lines that break at spaces. A word that is too long stays whole."""
    if width is None or len(text) <= width or text.isspace():
        return [text]
    first, *words = _WORD.findall(text)
    lines = [first]
    for word in words:
        if _length(lines[-1]) + 1 + _length(word) <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def _length(text: str) -> int:
    return len(_STYLE.sub("", text))
