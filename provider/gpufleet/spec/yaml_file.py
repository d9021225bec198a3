"""Reads YAML as Pulumi does, within limits.

PyYAML's own loaders follow YAML 1.1, where `off` is false and `8:40` is 520, let a repeated key win, and
recurse without bound. So only its parser is used.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from gpufleet.spec import parsers
from gpufleet.spec.diagnostics import SpecError, format_key

MAX_BYTES = 8 * 1024**2
MAX_VALUES = 1_000_000  # with aliases expanded
MAX_CHARACTERS = 64 * 1024**2  # likewise
MAX_DEPTH = 32

# Called for a plain scalar that Pulumi would not hand over as written, with the keys above it, its line, its
# text and Pulumi's value. It returns the value to use.
OnRespelling = Callable[[list[Any], int, str, Any], Any]

_CONSTANTS: dict[str, bool | None] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]{1,16}|0[oO][0-7]{1,22}|0[bB][01]{1,64}|0|[1-9][0-9]{0,19})")
_OCTAL = re.compile(r"[-+]?0[0-7]{1,22}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_DATE = re.compile(
    r"([0-9]{4})-([0-9]{1,2})-([0-9]{1,2})"
    r"(?:(?P<mark>[Tt]| +)([0-9]{1,2}):([0-9]{1,2}):([0-9]{1,2})(?:[.,](?P<fraction>[0-9]+))?"
    r"(?P<zone>Z|[-+][0-9]{2}:[0-9]{2})?)?"
)
_COMMON_MISTAKES = (
    (rb"^ *\t", "Indent with spaces, not tabs."),
    (rb"\xc2\xa0", "Replace the no-break spaces on or just above that line with plain ones."),
    (rb"^```", "Remove the ``` lines."),
)
_MERGE, _NO_KEY = object(), object()


def pulumi_value(word: str) -> Any:
    """Returns what Go's YAML library makes of a plain scalar."""
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    if word[0] not in "0123456789+-.":
        return word
    digits = word.replace("_", "")
    if _OCTAL.fullmatch(digits):
        return int(digits, 8)
    if _INTEGER.fullmatch(digits) and -(2**63) <= int(digits, 0) < 2**64:
        return int(digits, 0)
    if _FLOAT.fullmatch(digits) and abs(float(digits)) != float("inf"):
        return float(digits)
    if _NOT_FINITE.fullmatch(word):
        return float(word.replace(".", ""))
    return _go_time(word) or word


def _go_time(word: str) -> str | None:
    """Returns a date or time as Go prints it, or None if Go's YAML library doesn't take it for one."""
    found = _DATE.fullmatch(word)
    if not found or bool(found["zone"]) != (found["mark"] in ("T", "t")):
        return None
    try:
        time = datetime(*(int(part or 0) for part in found.group(1, 2, 3, 5, 6, 7)))  # type: ignore[arg-type]
    except ValueError:
        return None
    fraction = f".{(found['fraction'] or '')[:9]}".rstrip("0").rstrip(".")
    offset = (found["zone"] or "Z").replace(":", "")
    return f"{time}{fraction} {'+0000 UTC' if offset == 'Z' else f'{offset} {offset}'}"


def is_ciphertext(value: Any) -> bool:
    """Returns whether this is how a stack file holds an encrypted value."""
    return isinstance(value, dict) and value.keys() == {"secure"} and not isinstance(value["secure"], list)


@dataclass
class _OpenCollection:
    """A map or list whose end has not been read yet."""

    value: Any
    anchor: str | None
    size_before: tuple[int, int]
    key: Any = _NO_KEY
    lines: dict[Any, int] = field(default_factory=dict)
    merged: list[dict[Any, Any]] = field(default_factory=list)
    height: int = 1


class _ValueBuilder:
    """Builds the documents' values from the parser's events, with no recursion."""

    def __init__(self, label: str, on_respelling: OnRespelling) -> None:
        self.label, self.on_respelling = label, on_respelling
        self.documents: list[Any] = []
        self.errors: list[str] = []
        self.open: list[_OpenCollection] = []
        self.anchors: dict[str, tuple[Any, int, int, int]] = {}  # value, values, characters, height
        self.values = self.characters = self.line = 0

    def error_here(self, text: str) -> SpecError:
        """Returns the error that stops the reading at this line, after those found so far."""
        return SpecError([*self.errors, f"{self.label}line {self.line}: {text}"])

    def read(self, events: Iterable[Any]) -> None:
        for event in events:
            self.line = event.start_mark.line + 1
            if isinstance(event, yaml.ScalarEvent):
                self._scalar(event)
            elif isinstance(event, yaml.CollectionStartEvent):
                empty: Any = {} if isinstance(event, yaml.MappingStartEvent) else []
                self._grow(1, 0, 1)
                self.open.append(_OpenCollection(empty, event.anchor, (self.values - 1, self.characters)))
            elif isinstance(event, yaml.CollectionEndEvent):
                self._close(self.open.pop())
            elif isinstance(event, yaml.AliasEvent):
                self._alias(event.anchor or "")

    def _grow(self, values: int, characters: int, height: int) -> None:
        """Counts what a value adds to the file. Raises if that passes a limit."""
        self.values += values
        self.characters += characters
        if self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            limit = f"{MAX_VALUES:,} values or {MAX_CHARACTERS >> 20} MiB"
            raise self.error_here(f"the file holds more than {limit}, with its aliases expanded. Split it.")
        if len(self.open) + height > MAX_DEPTH:
            raise self.error_here(
                f"values are nested more than {MAX_DEPTH} deep. Check the brackets and indentation."
            )

    def _scalar(self, event: Any) -> None:
        value = word = event.value
        self._grow(1, len(word), 0)
        if event.tag and not event.tag.startswith("tag:yaml.org,2002:"):
            raise self.error_here("a value starts with !, which YAML takes for a tag. Put quotes around it.")
        if not event.style and ":\xa0" in word:
            raise self.error_here("a no-break space follows a colon. Use a plain space, or quote the text.")
        if not event.style and not (event.tag or "").endswith(":str"):
            value = _MERGE if word == "<<" and self._wants_key() else pulumi_value(word)
            if value is not word and value not in (None, _MERGE) and parsers.text(value) != word:
                value = self.on_respelling([parent.key for parent in self.open], self.line, word, value)
        if event.anchor:
            self.anchors[event.anchor] = (value, 1, len(word), 0)
        self._add(value, 0)

    def _alias(self, anchor: str) -> None:
        if anchor not in self.anchors:
            raise self.error_here("a value starts with * but names no earlier anchor. Put quotes around it.")
        value, values, characters, height = self.anchors[anchor]
        self._grow(values, characters, height)
        self._add(value, height)

    def _close(self, collection: _OpenCollection) -> None:
        for source in collection.merged:
            for name, item in source.items():
                collection.value.setdefault(name, item)
        if collection.anchor:
            values, characters = collection.size_before
            self.anchors[collection.anchor] = (
                collection.value,
                self.values - values,
                self.characters - characters,
                collection.height,
            )
        self._add(collection.value, collection.height)

    def _wants_key(self) -> bool:
        return bool(self.open) and isinstance(self.open[-1].value, dict) and self.open[-1].key is _NO_KEY

    def _add(self, value: Any, height: int) -> None:
        """Puts a finished value into the open map or list, or makes it a document."""
        if not self.open:
            self.documents.append(value)
            return
        parent = self.open[-1]
        if height:
            parent.height = max(parent.height, height + 1)
        if isinstance(parent.value, list):
            parent.value.append(value)
        elif parent.key is _NO_KEY:
            self._set_key(parent, value)
        else:
            name, parent.key = parent.key, _NO_KEY
            if name is not _MERGE:
                parent.value[name] = value
                return
            parent.merged += value if isinstance(value, list) else [value]
            if not all(isinstance(source, dict) for source in parent.merged):
                raise self.error_here("<< merges only maps. Point it at the anchor of one.")

    def _set_key(self, parent: _OpenCollection, value: Any) -> None:
        if isinstance(value, dict | list):
            raise self.error_here(
                "a map or list is used as a key. Put quotes around text that starts with { or [."
            )
        if value is _MERGE or isinstance(value, str):
            parent.key = value
        else:
            parent.key = "null" if value is None else parsers.text(value)
        if parent.key in parent.lines:
            name, first = "<<" if value is _MERGE else format_key(parent.key), parent.lines[parent.key]
            self.errors.append(
                f"{self.label}line {self.line}: duplicate key {name}, first on line {first}. Remove one."
            )
        parent.lines.setdefault(parent.key, self.line)


def _as_written(keys: list[Any], line: int, word: str, value: Any) -> str:
    return word


def read_yaml(path: Path, label: str, on_respelling: OnRespelling = _as_written) -> tuple[Any, list[str]]:
    """Returns the file's value, and the errors that didn't stop the reading. Each starts with `label`."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SpecError([f"{label}cannot read {path}: {error.strerror}. Check the path."]) from None
    if len(data) > MAX_BYTES:
        raise SpecError([f"{label}the file is larger than {MAX_BYTES >> 20} MiB. Split it."])
    builder = _ValueBuilder(label, on_respelling)
    try:
        builder.read(yaml.parse(data, yaml.CBaseLoader))
    except yaml.MarkedYAMLError as error:
        raise SpecError([label + _syntax_error(error, data)]) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise SpecError([f"{label}line {line}: {error.reason}. Save the file as UTF-8 text."]) from None
    documents = [document for document in builder.documents if document is not None]
    if len(documents) > 1:
        raise SpecError([f"{label}the file holds {len(documents)} YAML documents. Give each its own file."])
    return documents[0] if documents else None, builder.errors


def _syntax_error(error: yaml.MarkedYAMLError, data: bytes) -> str:
    """Returns the message for invalid YAML. It never quotes the line, which may hold a secret."""
    mark = error.problem_mark
    line, column = (mark.line, mark.column) if mark else (0, 0)
    advice = "Check the indentation, and put quotes around text that holds `: ` or starts with a symbol."
    near = b"\n".join(data.splitlines()[max(line - 1, 0) : line + 1])
    advice = next(
        (fix for pattern, fix in _COMMON_MISTAKES if re.search(pattern, near, re.MULTILINE)), advice
    )
    start = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
    return f"line {line + 1}, column {column + 1}: not valid YAML: {error.problem}{start}. {advice}"
