"""Refuses the values of a stack file's matrices that are encrypted, or that Pulumi would respell.

Taking a respelled value from the file would not do. `pulumi config set` writes the file again with its own
spellings, and that would rename the members, and so run them again.
"""

from typing import Any

from gpufleet.spec.diagnostics import format_value
from gpufleet.spec.matrix import SECRET, RefusedValue
from gpufleet.spec.parsers import text
from gpufleet.spec.yaml_file import is_ciphertext, pulumi_value

_LARGEST_INTEGER = 2**63 - 1  # past it Pulumi rounds, or crashes


def has_matrix(jobs: Any) -> bool:
    return isinstance(jobs, dict) and any(map(_has_matrix, jobs.values()))


def with_matrices_checked(jobs: dict[str, Any], written: Any) -> dict[str, Any]:
    """Returns `jobs`, as Pulumi reads them, with a `RefusedValue` for each such value.

    `written` is the same key as the stack file spells it.
    """
    return {
        name: {**job, "matrix": _checked(job["matrix"], _part(_part(written, name), "matrix"))}
        if _has_matrix(job)
        else job
        for name, job in jobs.items()
    }


def _has_matrix(job: Any) -> bool:
    return isinstance(job, dict) and job.get("matrix") is not None


def _part(written: Any, key: str) -> Any:
    """Returns what is written at a key of a map. All of an encrypted map is encrypted."""
    if is_ciphertext(written):
        return written
    return written.get(key) if isinstance(written, dict) else None


def _checked(value: Any, written: Any) -> Any:
    if is_ciphertext(written):
        return SECRET
    if isinstance(value, dict):
        return {name: _checked(values, _part(written, name)) for name, values in value.items()}
    if isinstance(value, list) and isinstance(written, list) and len(value) == len(written):
        return [_checked_item(*pair) for pair in zip(value, written, strict=True)]
    return value


def _checked_item(item: Any, written: Any) -> Any:
    if is_ciphertext(written):
        return SECRET
    if not all(isinstance(each, str | int | float) for each in (item, written)) or "\0" in str(written):
        return item
    word = text(written)
    advice = f"Put quotes around it: {format_value(word)}"
    if not _is_read_as(word, item):
        return item
    if isinstance(item, int | float) and abs(item) > _LARGEST_INTEGER:
        return RefusedValue(f"is too large a number for Pulumi to pass on. {advice}")
    return (
        item if text(item) == word else RefusedValue(f"Pulumi would change {word} to {text(item)}. {advice}")
    )


def _is_read_as(word: str, item: str | float) -> bool:
    """Returns whether `item` is this word, read as something other than text.

    It is not if the word is quoted, or if `--config-file` gave Pulumi another file.
    """
    read = pulumi_value(word)
    if isinstance(read, str):
        return isinstance(item, str) and word not in (
            read,
            item,
        )  # a date, whose zone Pulumi names by the local one
    return read is not None and not isinstance(item, str) and text(float(read)) == text(float(item))
