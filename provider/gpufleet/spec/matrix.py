"""Parses a job's `matrix`, without expanding it."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from gpufleet.model.members import quote_value
from gpufleet.spec.diagnostics import Diagnostic, DiagnosticsError, format_key, format_value, warning
from gpufleet.spec.parsers import SCALAR, form, text
from gpufleet.spec.unknown import is_unknown
from gpufleet.spec.variables import VARIABLE

MAX_MEMBERS = 10_000
MAX_STACK_MEMBERS = 20_000
MAX_VARIABLES = 32
MAX_VALUE_LENGTH = 1_000

_MAX_ERRORS = 10  # for one variable, whose list may have the same mistake thousands of times
_BOUND = r"(0|-?[1-9][0-9]{0,17})"
_RANGE = re.compile(rf"\s*{_BOUND}\s*\.\.\s*{_BOUND}\s*")
_EXAMPLE = "{LR: [0.1, 0.01], SEED: 1..20}"
_IN_NAMES = "A matrix's values are in its members' names"


@dataclass(frozen=True)
class RefusedValue:
    """A stand-in for a part of a matrix that can't be used, with the reason."""

    text: str


SECRET = RefusedValue(f"is secret. {_IN_NAMES}, which anyone can read. Write it in plain, or move it to env.")
_NOT_KNOWN = f"is not known in a preview. {_IN_NAMES}, so write one that no other resource has to give."


def member_count(matrix: Mapping[str, Sequence[object]]) -> int:
    return math.prod(map(len, matrix.values()))


def matrix_diagnostics(matrix: Mapping[str, Sequence[str]], env: Mapping[str, str]) -> Iterator[Diagnostic]:
    """Yields the diagnostics of a matrix that was read, beside its job's `env`."""
    for name, values in matrix.items():
        if name in env:
            yield Diagnostic(f"matrix.{name}", "is also set in env. Remove one of the two.")
        if ranged := next(filter(_RANGE.fullmatch, values), None):
            advice = f"For a range, leave out the brackets: {name}: {ranged.strip()}"
            yield warning(f"matrix.{name}", f"{format_value(ranged)} in a list is one value. {advice}")


def _matrix(value: Any) -> dict[str, tuple[str, ...]]:
    if reason := _refusal(value):
        raise _error(reason)
    if not isinstance(value, Mapping):
        raise _error(f"{format_value(value)} is not a map. Write each variable's values, as in {_EXAMPLE}.")
    if not value:
        raise _error(f"is empty. Give it a variable, as in {_EXAMPLE}, or remove the key.")
    if len(value) > MAX_VARIABLES:
        raise _error(f"has {len(value):,} variables, and may have {MAX_VARIABLES}. Move fixed ones to env.")
    matrix: dict[str, tuple[str, ...]] = {}
    diagnostics: list[Diagnostic] = []
    for name in sorted(value, key=str):
        if not (isinstance(name, str) and VARIABLE.fullmatch(name)):
            advice = "Use up to 200 letters, digits and _, with no digit first."
            diagnostics.append(Diagnostic(format_key(name), f"is not a variable's name. {advice}"))
        try:
            matrix[name] = _values(value[name])
        except DiagnosticsError as error:
            diagnostics += [diagnostic.under(format_key(name)) for diagnostic in error.diagnostics]
    if diagnostics:
        raise DiagnosticsError(diagnostics)
    if (count := member_count(matrix)) > MAX_MEMBERS:
        sizes = " x ".join(f"{len(values):,} of {name}" for name, values in matrix.items())
        raise _too_many(f"has {count:,} members ({sizes})")
    return matrix


def _values(value: Any) -> tuple[str, ...]:
    """Parses one variable's list or range."""
    if reason := _refusal(value):
        raise _error(reason)
    items = value if isinstance(value, list | tuple | range) else _range(value)
    if not items:
        kind = "range" if isinstance(items, range) else "list"
        raise _error(f"is an empty {kind}. Give it a value, or remove the variable.")
    if items[MAX_MEMBERS:]:  # a range may be too long for `len`
        count = (items[-1] - items[0]) // items.step + 1 if isinstance(items, range) else len(items)
        subject = f"{format_value(value)} " if isinstance(value, str) else ""
        raise _too_many(f"{subject}has {count:,} values")
    words: dict[str, str] = {}  # by their part of a name, as a file system that ignores case sees it
    diagnostics = []
    for index, item in enumerate(items):
        try:
            word = _word(item)
            if (first := words.get(key := quote_value(word).lower())) is not None:
                raise ValueError(_repeated(first, word))
            words[key] = word
        except ValueError as error:
            diagnostics.append(Diagnostic(f"[{index}]", str(error)))
    if diagnostics:
        raise DiagnosticsError(diagnostics[:_MAX_ERRORS])
    return tuple(words.values())


def _range(value: Any) -> range:
    shown = format_value(value)
    found = _RANGE.fullmatch(value) if isinstance(value, str) else None
    if not found:
        if isinstance(value, str) and ".." in value:
            advice = "Write two whole numbers with no leading zeros, such as 1..20, or list the values."
            raise _error(f"{shown} is not a range. {advice}")
        raise _error(f"{shown} is neither a list nor a range. Write [a, b], [a] or 1..20.")
    first, last = int(found[1]), int(found[2])
    if first > last:
        raise _error(f"{shown} runs backwards. Write {last}..{first}.")
    return range(first, last + 1)


def _word(item: Any) -> str:
    """Returns one value as text. Its ValueError is a whole message."""
    if reason := _refusal(item):
        raise ValueError(reason)
    if item is None:
        raise ValueError('is null. For that word or for no text, write "null" or "" in quotes.')
    if isinstance(item, Mapping | list | tuple | range):
        advice = "Write one word or number, and put quotes around text that holds brackets or `: `."
        raise ValueError(f"{format_value(item)} is not allowed as one value. {advice}")
    try:
        word = text(item)
        word.encode()
    except UnicodeError:
        raise ValueError(f"{format_value(item)} is not valid Unicode. Write it again.") from None
    except ValueError as error:
        raise ValueError(f"{format_value(item)} {error}") from None
    if len(word) > MAX_VALUE_LENGTH:
        raise ValueError(
            f"{format_value(word)} has {len(word):,} characters, and a value may have {MAX_VALUE_LENGTH:,}. "
            "Put it in a file, and list the file's name."
        )
    return word


def _refusal(value: Any) -> str | None:
    """Returns why this part of a matrix can't be in a name, or None if it can."""
    if isinstance(value, RefusedValue):
        return value.text
    if is_unknown(value):
        return _NOT_KNOWN
    if isinstance(value, str) and "${{" in value:
        advice = "Write the value itself, or set a variable to the reference under env."
        return f"{format_value(value)} holds a ${{{{ reference. {_IN_NAMES}, so none is expanded. {advice}"
    return None


def _repeated(first: str, word: str) -> str:
    if first == word:
        return f"repeats the value {format_value(word)}. Remove or change one."
    return (
        f"{format_value(word)} differs from {format_value(first)} only in case, so on macOS and Windows "
        "`gpufleet pull` would give their members one folder. Change one."
    )


def _too_many(what: str) -> DiagnosticsError:
    return _error(f"{what}, and a matrix may have {MAX_MEMBERS:,} members. Let each member do more.")


def _error(message: str) -> DiagnosticsError:
    return DiagnosticsError([Diagnostic("", message)])


_SCHEMA = {
    "type": "object",
    "minProperties": 1,
    "propertyNames": {"pattern": f"^{VARIABLE.pattern}$"},
    "additionalProperties": {
        "anyOf": [
            {"type": "array", "minItems": 1, "items": SCALAR},
            {"type": "string", "pattern": f"^{_RANGE.pattern}$"},
        ]
    },
}

Matrix = Annotated[dict[str, tuple[str, ...]], form(_matrix, _SCHEMA)]  # sorted by variable
