"""Converts records to JSON and back."""

from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

T = TypeVar("T")


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def encode(record: Any, kind: Any = None, *, defaults: bool = False) -> str:
    """Returns the record as JSON. `kind` is needed only for containers, such as `tuple[Offer, ...]`."""
    kind = kind or type(record)
    return _adapter(kind).dump_json(record, exclude_defaults=not defaults).decode()


def decode(text: str | bytes, kind: type[T]) -> T:
    """Returns the record of type `kind` that the JSON holds. Unknown keys are ignored."""
    record: T = _adapter(kind).validate_json(text)  # type: ignore[arg-type]
    return record
