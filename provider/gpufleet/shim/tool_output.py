"""Reads numbers, tables and JSON out of what a vendor's tool prints. Nothing here raises."""

from __future__ import annotations

import json
import re
from typing import Any


def number_in(value: object) -> int | None:
    match = re.fullmatch(r"([0-9]{1,12})(\.[0-9]*)?( ?Mi?B)?", str(value).strip())
    return int(match[1]) if match else None


def csv_rows(text: str, fields: tuple[str, ...], least: int) -> list[dict[str, str]]:
    rows = ([cell.strip() for cell in line.split(",")] for line in text.splitlines())
    return [dict(zip(fields, row)) for row in rows if len(row) >= least and row[0] and row[0].isprintable()]


def json_in(text: str) -> Any:
    """Returns the JSON in the text, which may follow lines of warnings."""
    start = re.search(r"^[ \t]*(\{|\[\s*[{\]])", text, re.MULTILINE)
    try:
        return json.JSONDecoder().raw_decode(text, start.start(1))[0] if start else None
    except (ValueError, RecursionError):
        return None


def value_at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def entries_of(document: Any, key: str) -> list[Any]:
    entries = document if isinstance(document, list) else value_at(document, key)
    return entries if isinstance(entries, list) else []
