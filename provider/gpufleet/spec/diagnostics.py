"""How faults are worded: the key's path, the value unless it may be secret, and the fix."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gpufleet.errors import GpufleetError
from gpufleet.spec.unknown import holds_unknown

ANY_REGION = "*"
_SECRET_KEYS = {"env", "secrets", "ssh_key", "registry_auth"}
_LOOKS_SECRET = re.compile(r"\n|PRIVATE KEY|:[^\s:]*@")  # key material, or a password in an address
_LONGEST_SHOWN = 80


class SpecError(GpufleetError):
    def __init__(self, faults: Sequence[str], warnings: Sequence[str] = ()) -> None:
        super().__init__(faults, warnings)
        self.faults = list(faults)
        self.warnings = list(warnings)

    def __str__(self) -> str:
        if len(self.faults) == 1:
            return self.faults[0]
        return "\n  ".join([f"the configuration has {len(self.faults)} faults:", *self.faults])


@dataclass(frozen=True)
class Diagnostic:
    """A fault or a warning about a key, by its path below the section that reports it."""

    key: str
    text: str
    fatal: bool = True

    def under(self, parent: str) -> "Diagnostic":
        return Diagnostic(join_path(parent, self.key), self.text, self.fatal)

    def __str__(self) -> str:
        return f"{self.key.rstrip(': ')}: {self.text}" if self.key else self.text


def warning(key: str, text: str) -> Diagnostic:
    return Diagnostic(key, text, fatal=False)


class Faults(ValueError):
    """Several faults in one value, already worded."""

    def __init__(self, notes: Sequence[Diagnostic]) -> None:
        super().__init__("; ".join(map(str, notes)))
        self.notes = notes


@dataclass(frozen=True)
class Refused:
    """Stands in for the value of a key that its section doesn't have, and says why."""

    text: str


def join_path(parent: str, key: str) -> str:
    """A parent that ends in a space is a file's name."""
    return parent + key if not parent or not key or parent[-1] == " " or key[0] == "[" else f"{parent}.{key}"


def format_value(value: Any) -> str:
    """Containers are never spelled out, since a misplaced one can hold secrets."""
    if isinstance(value, Mapping):
        return "a map"
    if isinstance(value, list | tuple):
        return "a list"
    if value is None:
        return "an empty value"
    if isinstance(value, str) and _LOOKS_SECRET.search(value):
        return "the value"
    if not isinstance(value, str | int | float):
        return f"a Python {type(value).__name__}"
    text = json.dumps(value, ensure_ascii=False)
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[: _LONGEST_SHOWN + 1])
    return text if len(text) <= _LONGEST_SHOWN else f'{text[:_LONGEST_SHOWN]}..."'


def format_key(key: object) -> str:
    text = str(key)
    if re.fullmatch(r"(gpufleet:)?[\w./*-]{1,80}", text):
        return text
    return format_value(
        re.sub(r"(?s)([=:]).*", r"\1...", text)
    )  # NAME=value and name:value may hold a secret


def suggest(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """A sentence with the nearest choice or, with none near, `otherwise` or all of them."""
    names = sorted(choices)
    if near := difflib.get_close_matches(word[:_LONGEST_SHOWN].lower(), names, n=1):
        return f"Did you mean {near[0]}?"
    return otherwise or f"Use one of: {', '.join(names)}."


def caused_by_unknown(error: ErrorDetails) -> bool:
    """A map or a set of faults is wrong whatever its unknown parts turn out to be."""
    worded = isinstance(error.get("ctx", {}).get("error"), Faults)
    return not worded and not isinstance(error["input"], Mapping) and holds_unknown(error["input"])


def diagnostics_of(failure: ValidationError, *, secret: bool = False) -> Iterator[Diagnostic]:
    for error in failure.errors(include_url=False):
        if caused_by_unknown(error):
            continue
        path = ""
        for step in error["loc"]:
            if step not in (ANY_REGION, "[key]"):
                path = join_path(path, f"[{step}]" if isinstance(step, int) else format_key(step))
        cause, value = error.get("ctx", {}).get("error"), error["input"]
        hidden = (secret or not _SECRET_KEYS.isdisjoint(error["loc"])) and not isinstance(value, dict | list)
        subject = "the value" if hidden else format_value(value)
        if isinstance(cause, Faults):
            yield from (note.under(path) for note in cause.notes)
        elif isinstance(value, Refused):
            yield Diagnostic(path, value.text)
        elif error["type"] == "missing":
            yield Diagnostic(path, "is required. Add it.")
        elif error["type"] == "dict_type":
            yield Diagnostic(
                path, f"{subject} is not a map. Write `name: value` lines, indented under the key."
            )
        else:
            yield Diagnostic(path, f"{subject} {cause or 'is wrong: ' + error['msg']}")
