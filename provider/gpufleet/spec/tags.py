"""Parses `tags`, and says which of them a cloud would refuse."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from gpufleet.model.backends import CLOUDS, capabilities
from gpufleet.spec.diagnostics import Diagnostic, DiagnosticsError, format_key, format_value
from gpufleet.spec.parsers import SCALAR, form, text
from gpufleet.spec.unknown import is_unknown

MAX_NAME_LENGTH = 512
MAX_VALUE_LENGTH = 256


def _tags(value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ValueError("is not a map. Write tags as {team: research}.")
    diagnostics = [
        Diagnostic(format_key(name), problem)
        for name, item in value.items()
        if (problem := _problem(str(name), item))
    ]
    if diagnostics:
        raise DiagnosticsError(diagnostics)
    return {str(name): text(value[name]) for name in sorted(value, key=str)}


def _problem(name: str, item: Any) -> str | None:
    """Returns what would keep the tag out of any cloud."""
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
        return f"is not a tag's name. Use up to {MAX_NAME_LENGTH} characters, with no space at either end."
    if name.lower().startswith("gpufleet-"):
        return "tags that start with gpufleet- mark what we own. Use another name."
    is_line = isinstance(item, str | int | float) and str(item).isprintable() and "${{" not in str(item)
    if is_unknown(item) or (is_line and len(text(item)) <= MAX_VALUE_LENGTH):
        return None
    return f"{format_value(item)} is not a tag's value. Use one line of up to {MAX_VALUE_LENGTH} characters."


def refused_tags(tags: Mapping[str, str], backends: Sequence[str]) -> Iterator[Diagnostic]:
    """Yields a diagnostic for each tag that one of the backends would refuse."""
    elsewhere = ", or move it to the tags of the backends that take it" * (len(backends) > 1)
    for name, value in tags.items():
        for backend in backends:
            rule = capabilities(backend).tags if backend in CLOUDS else None
            if rule and not (re.fullmatch(rule.name, name) and len(value) <= rule.value_length):
                yield Diagnostic(
                    name,
                    f"{backend} refuses this tag ({format_value(value)}). {rule.advice}{elsewhere}.",
                    fatal=not re.fullmatch(rule.tolerated, f"{name}={value}"),
                )


def too_many_tags(
    tags: Mapping[str, str], backend: str, of_backend: Mapping[str, str]
) -> Iterator[Diagnostic]:
    """Yields a diagnostic if the tags, with the backend's own, are more than the cloud takes."""
    rule, count = capabilities(backend).tags, len({**tags, **of_backend})
    if rule and rule.count is not None and len(of_backend) <= rule.count < count:
        shared = f" with those of backends.{backend}" if of_backend else ""
        yield Diagnostic(
            "",
            f"has {count} tags{shared}, and {backend} takes {rule.count} beside gpufleet's own. "
            f"Remove {count - rule.count}.",
        )


Tags = Annotated[dict[str, str], form(_tags, {"type": "object", "additionalProperties": SCALAR})]
