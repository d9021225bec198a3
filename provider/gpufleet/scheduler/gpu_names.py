"""Compares a GPU's name with those that a user wrote."""

import re
from collections.abc import Iterable
from functools import lru_cache

# Tenstorrent sells a board with several coolers, and tells them apart by a last letter that tools may omit.
_BOARD = re.compile(r"(n150|n300|p150|p300)[a-z]")


@lru_cache(maxsize=4096)
def is_named(name: str, names: tuple[str, ...]) -> bool:
    """Returns whether one of `names` stands for the GPU, in any letter case and with or without hyphens."""
    found, *written = (each.lower().replace("-", "") for each in (name, *names))
    return any(found in (each, _board(each)) or _board(found) == each for each in written)


def _board(name: str) -> str:
    return name[:-1] if _BOARD.fullmatch(name) else name


@lru_cache(maxsize=4096)
def near_name_hint(name: str, names: tuple[str, ...]) -> str:
    """Returns what to write if the GPU is a variant of one of `names` that they leave out, or else ""."""
    near = next((each for each in names if _are_near(_plain(each), _plain(name))), None)
    if near is None or is_named(name, names):
        return ""
    return f"`{near}` leaves out `{name}`: write `{','.join((*names, name))}` to allow it"


def with_near_names(names: tuple[str, ...], present: Iterable[str]) -> tuple[str, ...]:
    """Returns the names, and after them their variants that are `present`."""
    return (*names, *(name for name in present if near_name_hint(name, names)))


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "-", name.lower())


def _are_near(one: str, other: str) -> bool:
    """Returns whether one name only adds to the other, as H100NVL does to H100. A100 is no kind of A10."""
    if one.replace("-", "") == other.replace("-", ""):
        return True
    short, long = sorted((one, other), key=len)
    return long.startswith(short) and any(map(str.isdigit, short)) and not long[len(short) :][:1].isdigit()
