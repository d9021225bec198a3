"""Figures as people read them."""

from collections.abc import Iterable

_UNITS = (("d", 86400), ("h", 3600), ("m", 60))


def format_duration(seconds: int) -> str:
    return next(
        (f"{seconds // size}{unit}" for unit, size in _UNITS if seconds and not seconds % size), f"{seconds}s"
    )


def dollars(hourly: float) -> str:
    return f"${hourly:,.2f}/h"


def format_ranges(numbers: Iterable[int]) -> str:
    """0-3,6"""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def format_names(names: Iterable[str], most: int = 6) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")
