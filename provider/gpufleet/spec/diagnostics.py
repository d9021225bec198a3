"""Diagnostics and their wording: the key's path, the value unless it may be secret, and the fix."""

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
_MAX_SHOWN_LENGTH = 80


class SpecError(GpufleetError):
    """An invalid configuration, with all of its errors and warnings."""

    def __init__(self, errors: Sequence[str], warnings: Sequence[str] = ()) -> None:
        super().__init__(errors, warnings)
        self.errors = list(errors)
        self.warnings = list(warnings)

    def __str__(self) -> str:
        if len(self.errors) == 1:
            return self.errors[0]
        return "\n  ".join([f"the configuration has {len(self.errors)} faults:", *self.errors])


@dataclass(frozen=True)
class Diagnostic:
    """An error or a warning about a key, by its path below the section that reports it."""

    key: str
    text: str
    fatal: bool = True

    def under(self, parent: str) -> "Diagnostic":
        """Returns the diagnostic with `parent` put before its path."""
        return Diagnostic(join_path(parent, self.key), self.text, self.fatal)

    def __str__(self) -> str:
        return f"{self.key.rstrip(': ')}: {self.text}" if self.key else self.text


def warning(key: str, text: str) -> Diagnostic:
    return Diagnostic(key, text, fatal=False)


class DiagnosticsError(ValueError):
    """What a parser raises for several errors in one value, already worded."""

    def __init__(self, diagnostics: Sequence[Diagnostic]) -> None:
        super().__init__("; ".join(map(str, diagnostics)))
        self.diagnostics = diagnostics


@dataclass(frozen=True)
class RefusedKey:
    """A stand-in for the value of a key that its section doesn't have, with the reason."""

    text: str


def join_path(parent: str, key: str) -> str:
    """Returns the path of `key` below `parent`. A parent that ends in a space is a file's name."""
    return parent + key if not parent or not key or parent[-1] == " " or key[0] == "[" else f"{parent}.{key}"


def format_value(value: Any) -> str:
    """Returns a value as a message may quote it.

    Containers are never spelled out, since a misplaced one can hold secrets.
    """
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
    text = "".join(
        char if char.isprintable() else ascii(char)[1:-1] for char in text[: _MAX_SHOWN_LENGTH + 1]
    )
    return text if len(text) <= _MAX_SHOWN_LENGTH else f'{text[:_MAX_SHOWN_LENGTH]}..."'


def format_key(key: object) -> str:
    """Returns a key as a message may quote it."""
    text = str(key)
    if re.fullmatch(r"(gpufleet:)?[\w./*-]{1,80}", text):
        return text
    return format_value(
        re.sub(r"(?s)([=:]).*", r"\1...", text)
    )  # NAME=value and name:value may hold a secret


def suggest(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """Returns a sentence with the nearest choice or, with none near, `otherwise` or all of them."""
    names = sorted(choices)
    if near := difflib.get_close_matches(word[:_MAX_SHOWN_LENGTH].lower(), names, n=1):
        return f"Did you mean {near[0]}?"
    return otherwise or f"Use one of: {', '.join(names)}."


def caused_by_unknown(error: ErrorDetails) -> bool:
    """Returns whether validation failed only because a value is not known yet.

    A map, or a value with diagnostics of its own, is wrong whatever its unknown parts turn out to be.
    """
    worded = isinstance(error.get("ctx", {}).get("error"), DiagnosticsError)
    return not worded and not isinstance(error["input"], Mapping) and holds_unknown(error["input"])


def diagnostics_of(failure: ValidationError, *, secret: bool = False) -> Iterator[Diagnostic]:
    """Yields pydantic's errors in our words. With `secret`, no scalar is quoted."""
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
        if isinstance(cause, DiagnosticsError):
            yield from (diagnostic.under(path) for diagnostic in cause.diagnostics)
        elif isinstance(value, RefusedKey):
            yield Diagnostic(path, value.text)
        elif error["type"] == "missing":
            yield Diagnostic(path, "is required. Add it.")
        elif error["type"] == "dict_type":
            yield Diagnostic(
                path, f"{subject} is not a map. Write `name: value` lines, indented under the key."
            )
        else:
            yield Diagnostic(path, f"{subject} {cause or 'is wrong: ' + error['msg']}")
