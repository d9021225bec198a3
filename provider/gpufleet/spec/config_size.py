"""Checks that a stack's configuration fits the one environment variable in which Pulumi hands it over."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from gpufleet.spec.diagnostics import Diagnostic

# Linux takes 128 KiB for a variable with its name and its closing NUL.
MAX_BYTES = 128 * 1024 - len("PULUMI_CONFIG=\0")

_GO_ESCAPES = str.maketrans({char: f"\\u{ord(char):04x}" for char in "<>&\u2028\u2029"})


def check_config_size(config: Mapping[str, Any], *, fatal: bool) -> Iterator[Diagnostic]:
    """Yields a diagnostic if `config`, which has the keys of every namespace, is too large for Linux."""
    texts = {key: value if isinstance(value, str) else _go_json(value) for key, value in config.items()}
    size = len(_go_json(texts).encode(errors="replace"))
    if size > MAX_BYTES:
        yield Diagnostic(
            "config",
            f"takes {size:,} bytes in the variable that Pulumi passes to the program, and Linux allows "
            f'{MAX_BYTES:,}. `pulumi up` would fail there with "argument list too long". Move jobs to files '
            "of their own, and list those under gpufleet:include.",
            fatal,
        )


def _go_json(value: Any) -> str:
    """Returns the value as Go's encoder writes it. One that was refused counts as empty."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=lambda _: "").translate(
        _GO_ESCAPES
    )
