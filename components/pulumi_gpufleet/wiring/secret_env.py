"""Treats a secret written straight into `env` as one of `secrets`, so rotating it restarts nothing."""

from collections.abc import Mapping
from typing import Any

import pulumi

from gpufleet.convert.fingerprints import inline_secret_name, secret_reference


async def with_env_secrets_named(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `config` with each secret Output in an `env` moved to `secrets`, and referred to by name."""
    named: dict[str, Any] = {}

    async def reference(value: Any, *path: str) -> Any:
        if not (isinstance(value, pulumi.Output) and await value.is_secret()):
            return value
        name = inline_secret_name(*path)
        named[name] = value
        return secret_reference(name)

    async def with_references(section: str, name: str, item: Any) -> Any:
        if not (isinstance(item, Mapping) and isinstance(env := item.get("env"), Mapping)):
            return item
        return {
            **item,
            "env": {key: await reference(value, section, name, key) for key, value in env.items()},
        }

    result = dict(config)
    for section in ("fleets", "jobs"):
        if isinstance(entries := config.get(section), Mapping):
            result[section] = {
                name: await with_references(section, name, item) for name, item in entries.items()
            }
    declared = config.get("secrets") or {}
    if named and isinstance(declared, pulumi.Output):
        result["secrets"] = declared.apply(lambda values: {**values, **named})
    elif named and isinstance(declared, Mapping):
        result["secrets"] = {**declared, **named}
    return result
