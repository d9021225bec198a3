"""Parses scalars and lists as people write them.

A parser's ValueError continues a sentence about the value.
"""

import math
import os
import posixpath
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, GetPydanticSchema, PlainValidator, WithJsonSchema

from gpufleet.spec.diagnostics import Diagnostic, DiagnosticsError, format_key, format_value, suggest
from gpufleet.spec.unknown import is_unknown

SCALAR = {"type": ["string", "number", "boolean"]}
NUMERIC = {"type": ["string", "number"]}
MAX_NODES = 10_000
_MAX_NUMBER = 10**12
_NUMBER = r"(?:[0-9]{1,12}(?:\.[0-9]+)?|\.[0-9]+)"
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_MIB = {"m": 1, "g": 1024, "t": 1024**2}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


class Range(NamedTuple):
    """An inclusive range as written, open where a bound is None."""

    min: int | None = None
    max: int | None = None


def form(parse: Callable[[Any], Any], schema: Mapping[str, Any] = SCALAR) -> GetPydanticSchema:
    """Annotates a type with the function that reads it and the JSON Schema of what that takes."""
    return GetPydanticSchema(
        lambda _, handler: handler.generate_schema(
            Annotated[Any, PlainValidator(parse), WithJsonSchema(dict(schema))]
        )
    )


def text(value: Any) -> str:
    """Returns a scalar as text."""
    if isinstance(value, str):
        if "\0" in value:
            raise ValueError("holds a NUL character. Remove it.")
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e21:
        return str(int(value))  # Pulumi hands every number over as a float
    if isinstance(value, int | float | os.PathLike):
        return str(value)
    if isinstance(value, Mapping):
        raise ValueError("is not text. Put quotes around text that holds a colon and a space, or braces.")
    raise ValueError("is not text. Write one value.")


def _token(value: Any) -> str:
    """Returns the text of a scalar, and for anything else text that no parser takes."""
    return text(value).strip() if isinstance(value, str | int | float) else ""


def pattern_parser(pattern: str, message: str, *, may_be_unknown: bool = False) -> Callable[[Any], str]:
    """Returns a parser that takes text which matches `pattern`, and otherwise raises `message`."""
    regex = re.compile(pattern)

    def parse(value: Any) -> str:
        word = text(value).strip()
        if not (may_be_unknown if is_unknown(word) else regex.fullmatch(word)):
            raise ValueError(message)
        return word

    return parse


def flag(value: Any) -> bool:
    if (switch := as_flag(value)) is None:
        raise ValueError("is not a switch. Write true or false.")
    return switch


def as_flag(value: Any) -> bool | None:
    """Returns the switch that the value spells, or None if it is not one."""
    return _FLAGS.get(_token(value).lower())


def integer(value: Any, least: int = 0, most: int = _MAX_NUMBER) -> int:
    found = re.fullmatch(r"\+?([0-9]{1,12})(\.0+)?", _token(value))
    if not found or not least <= int(found[1]) <= most:
        bounds = f"from {least}" + (f" to {most}" if most < _MAX_NUMBER else " up")
        raise ValueError(f"is not allowed. Write a whole number {bounds}.")
    return int(found[1])


def integer_form(least: int, most: int = _MAX_NUMBER) -> GetPydanticSchema:
    """Returns the form of a whole number from `least` to `most`."""
    schema = {"type": ["integer", "string"], "minimum": least, "maximum": most, "pattern": r"^\s*[0-9.]+\s*$"}
    return form(lambda value: integer(value, least, most), schema)


def price(value: Any, *, allow_zero: bool = False) -> float:
    """Parses a price in dollars an hour."""
    found = re.fullmatch(rf"\$?({_NUMBER}(e-?[0-9]{{1,2}})?)", _token(value))
    if not found or not (allow_zero or float(found[1])):
        raise ValueError(
            f"is not a price. Write dollars an hour{'' if allow_zero else ', above 0'}, such as 12.50."
        )
    return float(found[1])


def size_mib(value: Any) -> int:
    """Parses a size into MiB. A bare number is GB."""
    found = re.fullmatch(rf"({_NUMBER})\s*(?:([mgt])i?b)?", _token(value).lower())
    if not found:
        raise ValueError("is not a size. Write a number with MB, GB or TB, such as 24GB or 1.5TB.")
    return math.floor(float(found[1]) * _MIB[found[2] or "g"] + 0.5)


def duration(value: Any) -> int:
    """Parses a duration into seconds."""
    word = _token(value)
    if re.fullmatch(r"[0-9]{1,12}", word):
        return int(word)
    if not re.fullmatch(r"([0-9]{1,9}\s*[smhdw]\s*){1,5}", word):
        raise ValueError("is not a duration. Write seconds, or whole s, m, h, d or w, such as 90s or 1h30m.")
    return sum(int(count) * _SECONDS[unit] for count, unit in re.findall(r"([0-9]+)\s*([smhdw])", word))


def limit_form(default: int | None, *, never: str = "off") -> GetPydanticSchema:
    """Returns the form of a duration that can be switched off, which gives None, or on, for `default`."""

    def parse(value: Any) -> int | None:
        switch = False if _token(value) == never else as_flag(value)
        if switch is not None:
            return default if switch else None
        try:
            return duration(value)
        except ValueError as error:
            raise ValueError(f"{error} For no limit, write off.") from None

    return form(parse)


def check_keys(value: Mapping[Any, Any], *names: str) -> None:
    """Raises if the map has a key that is not one of `names`."""
    if unknown := [str(name) for name in value if name not in names]:
        raise DiagnosticsError(
            [Diagnostic(format_key(name), f"unknown key. {suggest(name, names)}") for name in unknown]
        )


def number_at(value: Mapping[str, Any], name: str, parse: Callable[[Any], int]) -> int | None:
    """Parses one number of a small map. Returns None if it is absent or not known yet."""
    item = value.get(name)
    try:
        return None if item is None or is_unknown(item) else parse(item)
    except ValueError as error:
        raise DiagnosticsError([Diagnostic(name, f"{format_value(item)} {error}")]) from None


def range_of(value: Any, bound: Callable[[Any], int], examples: str) -> Range:
    """Parses `4`, `2..8` or `{min, max}`, with `bound` as the parser of each end."""
    if isinstance(value, Mapping):
        check_keys(value, "min", "max")
        low, high = number_at(value, "min", bound), number_at(value, "max", bound)
        if all(item is None for item in value.values()):
            raise ValueError("has neither min nor max. Give one or both.")
    else:
        first, dots, last = _token(value).partition("..")
        try:
            low = bound(first) if first or not last else None
            high = (bound(last) if last else None) if dots else low
        except ValueError:
            raise ValueError(f"is not {examples}.") from None
    if low is not None and high is not None and low > high:
        raise ValueError("has a minimum above its maximum. Put the smaller first.")
    return Range(low, high)


def count_range(value: Any) -> Range:
    return range_of(value, integer, "a count or a range. Write 4, 2..8, 2.. or ..8")


def size_range(value: Any) -> Range:
    return range_of(value, size_mib, "a size or a range. Write 24GB, 24GB.. or 1GB..2TB, with MB, GB or TB")


def choice(*options: str, aliases: Mapping[str, str] | None = None) -> GetPydanticSchema:
    """Returns the form of one of `options`, in any letter case."""
    spellings = {**{option: option for option in options}, **(aliases or {})}

    def parse(value: Any) -> str:
        word = _token(value).lower()
        if word not in spellings:
            raise ValueError(f"is not a choice here. {suggest(word, options)}")
        return spellings[word]

    return form(parse, {"anyOf": [{"enum": list(spellings)}, any_case(*spellings)]})


def any_case(*words: str) -> dict[str, str]:
    """Returns the JSON Schema of one of `words`, in any letter case."""
    spelled = ("".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in word) for word in words)
    return {"type": "string", "pattern": f"^({'|'.join(spelled)})$"}


def _blocks(value: Any) -> int | str:
    if (word := _token(value).lower()) in ("auto", "flexible"):
        return word
    try:
        return integer(value, 1, 100_000)
    except ValueError as error:
        raise ValueError(f"{error} Or write auto or flexible.") from None


def absolute_path(value: Any) -> str:
    path = text(value)
    if is_unknown(path):
        return path
    if not path.startswith("/") or ".." in path.split("/") or not path.isprintable():
        raise ValueError("is not an absolute path free of `..`. Write one such as /data.")
    return posixpath.normpath("/" + path.lstrip("/"))


def local_path(value: Any) -> str:
    path = text(value)
    if not path.strip() or not path.isprintable() or "PRIVATE KEY" in path:
        raise ValueError("is not a path. Write the name of a file or folder.")
    return path


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _one_or_many(schema: Any, handler: Any) -> dict[str, Any]:
    many = handler(schema)
    return {"anyOf": [many, many["items"]]}


# After a tuple type, these let a single item stand for a list of one.
MANY = BeforeValidator(_as_list)
OR_ONE = GetPydanticSchema(get_pydantic_json_schema=_one_or_many)

NAME_PATTERN = "[a-z][a-z0-9-]{0,40}"
name = pattern_parser(
    NAME_PATTERN,
    "is not a name. Use up to 41 lower-case letters, digits and hyphens, starting with a letter.",
)
_ONE_WORD = r"[^\s,\x00-\x1f]+", "is not one word. Remove spaces and commas; write several values as [a, b]."
identifier = pattern_parser(*_ONE_WORD, may_be_unknown=True)
# Some clouds' instance types have spaces, such as "NVIDIA H200".
INSTANCE_TYPE = r"[^,\x00-\x1f]+", "is not one instance type. Write several as [a, b]."
_BOUNDS = {"properties": {"min": NUMERIC, "max": NUMERIC}, "additionalProperties": False}
RANGE_SCHEMA = {"type": ["string", "number", "object"], **_BOUNDS}

Text = Annotated[str, form(text)]
Name = Annotated[str, form(name, {"type": "string", "pattern": f"^{NAME_PATTERN}$"})]
Id = Annotated[str, form(identifier, NUMERIC)]
Word = Annotated[str, form(pattern_parser(*_ONE_WORD), NUMERIC)]  # an UNKNOWN one falls back to its default
Flag = Annotated[bool, form(flag, {"anyOf": [{"type": "boolean"}, any_case(*_FLAGS)]})]
PortNumber = Annotated[int, integer_form(1, 65535)]
Price = Annotated[float, form(price, NUMERIC)]
Size = Annotated[int, form(size_mib, NUMERIC)]  # MiB
Duration = Annotated[int, form(duration, NUMERIC)]
CountRange = Annotated[Range, form(count_range, RANGE_SCHEMA)]
SizeRange = Annotated[Range, form(size_range, RANGE_SCHEMA)]  # MiB
AbsolutePath = Annotated[str, form(absolute_path, {"type": "string"})]
LocalPath = Annotated[str, form(local_path)]  # as written
Blocks = Annotated[
    int | Literal["auto", "flexible"],
    form(_blocks, {"anyOf": [{"type": "integer", "minimum": 1}, any_case("auto", "flexible", "[0-9]+")]}),
]
Words = Annotated[tuple[Word, ...], OR_ONE, MANY]
Ids = Annotated[tuple[Id, ...], OR_ONE, MANY]
