"""The benchmark table and its rows, and where the benchmarks' data lies."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

NOT_RUN = "not run: "  # begins `measured`, and goes on with what is lacking
_HEADINGS = ("Case", "Measured", "Reference", "Target", "Met")


@dataclass(frozen=True)
class Row:
    case: str
    measured: str
    reference: str = ""  # what it is compared with, from the same run
    target: str = ""
    met: bool | None = None  # None where there is no target

    @property
    def left_out(self) -> bool:
        return self.measured.startswith(NOT_RUN)

    @property
    def cells(self) -> tuple[str, ...]:
        verdict = "" if self.met is None else "yes" if self.met else "NO"
        return self.case, self.measured, self.reference, self.target, verdict


def ratio_row(case: str, seconds: float, other: str, other_seconds: float, most: float | None = None) -> Row:
    ratio = seconds / other_seconds
    target, met = (f"≤ {most}x", ratio <= most) if most else ("", None)
    return Row(case, f"{seconds:.2f} s ({ratio:.2f}x)", f"{other}: {other_seconds:.2f} s", target, met)


def markdown(rows: Sequence[Row]) -> str:
    """Returns the rows as a table. Its columns line up, so it serves the terminal too."""
    table = [
        _HEADINGS,
        *([cell.replace("|", r"\|") for cell in row.cells] for row in rows if not row.left_out),
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, cells, widths)) + " |" for cells in table]
    if absent := [f"- {row.case}: {row.measured.removeprefix(NOT_RUN)}" for row in rows if row.left_out]:
        lines += ["", "Left out:", "", *absent]
    return "\n".join(lines) + "\n"


def data_folder() -> Path | None:
    """Returns the folder with `catalog/` and `trace/`, which are not part of the project."""
    folder = os.environ.get("GPUFLEET_DATA")
    return Path(folder).resolve() if folder else None
