"""Parses a job's `outputs`."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Annotated, Any

from gpufleet.spec import parsers
from gpufleet.spec.diagnostics import Diagnostic, format_value, warning
from gpufleet.spec.unknown import is_unknown

MAX_OUTPUTS = 100
MAX_OUTPUT_LENGTH = 1_000

_LITERAL = "Paths are literal. Name each file, or the folder that holds them."


def _output_path(value: Any) -> str:
    written = parsers.local_path(value)
    if is_unknown(written):
        return written
    path = posixpath.normpath(written)
    if written.startswith(("/", "~")) or path.partition("/")[0] == "..":
        raise ValueError("is not within the working directory. Write a path from there, such as results/.")
    if len(path) > MAX_OUTPUT_LENGTH:
        raise ValueError(f"is longer than {MAX_OUTPUT_LENGTH:,} characters. Name a folder that holds it.")
    if "*" in path or "?" in path:
        raise ValueError(f"looks like a glob. {_LITERAL}")
    return path


def output_diagnostics(paths: Sequence[str]) -> Iterator[Diagnostic]:
    """Yields the diagnostics of a job's `outputs`, once each path has been read."""
    if not paths:
        yield Diagnostic("outputs", "is an empty list. Name a file or folder, or remove the key.")
    if len(paths) > MAX_OUTPUTS:
        advice = "Name the folders that hold them."
        yield Diagnostic("outputs", f"has {len(paths):,} paths, and may have {MAX_OUTPUTS}. {advice}")
    for index, path in enumerate(paths):
        # Real names have these too, so they only warn.
        if re.search(r"\$\{?[A-Za-z_]", path):
            yield warning(f"outputs[{index}]", f"{format_value(path)} has no variable expanded. {_LITERAL}")
        elif re.search(r"\[.+\]|\{.*,.*\}", path):
            yield warning(f"outputs[{index}]", f"{format_value(path)} looks like a glob. {_LITERAL}")
        elif ", " in path:
            yield warning(f"outputs[{index}]", f"{format_value(path)} is one path. Write several as [a, b].")


def outermost(paths: Sequence[str]) -> tuple[str, ...]:
    """Returns each path once, without those that are within another."""
    distinct = dict.fromkeys(paths)
    return tuple(p for p in distinct if not any(str(above) in distinct for above in PurePosixPath(p).parents))


OutputPath = Annotated[str, parsers.form(_output_path, parsers.NUMERIC)]
