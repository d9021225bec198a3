"""Writes the stack file of a conversion, with comments for the person who edits it next."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from gpufleet.spec.load import PREFIX
from gpufleet.spec.variables import secret_command
from gpufleet.spec.yaml_file import pulumi_value
from pulumi_gpufleet.cli.support.from_dstack.conversion import Conversion

_COMMENTS = {
    "outputs": "totals and counts; `full` lists every node and job",
    "default_image": "a job with no image gets the one that dstack would give it",
    "backends": "credentials come from each cloud's usual places; narrow one with `regions: [...]`",
    "budget": "dollars an hour, for the whole stack",
    "secrets": f"set each with: {secret_command('NAME')}",
    "include": "`pulumi up` starts all of these; put a # before one to leave it out",
    "fleets": "for the jobs that no included fleet could run",
}


def stack_text(conversion: Conversion) -> str:
    lines = ["config:"]
    for name, comment in _COMMENTS.items():
        if not (value := conversion.config.get(name)):
            continue
        if name == "include":
            first, *rest = f"  {PREFIX}include:", *_includes(conversion)
        else:
            first, *rest = _lines(PREFIX + name, value, "  ")
        lines += [f"{first}  # {comment}", *rest]
    return "\n".join(lines) + "\n"


def _includes(conversion: Conversion) -> Iterator[str]:
    yield from (f"    - {_inline(file.include)}" for file in conversion.included)
    if left_out := [file for file in conversion.files if file.errors]:
        yield "    # These can't run as they are. With its # removed, `gpufleet plan` says why one can't."
        yield from (f"    # - {_inline(file.include)}" for file in left_out)


def _lines(key: str, value: Any, indent: str) -> Iterator[str]:
    if isinstance(value, Mapping) and value:
        yield f"{indent}{key}:"
        for name, item in value.items():
            yield from _lines(_inline(name), item, f"{indent}  ")
    else:
        yield f"{indent}{key}: {_inline(value)}"


def _inline(value: Any) -> str:
    """Returns a value as YAML on one line. Text is quoted unless Pulumi is sure to read it as written."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_inline, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch(r"[\w.][\w./-]*", value, re.ASCII) and pulumi_value(value) is value:
        return value
    return json.dumps(value, ensure_ascii=not value.isprintable())
