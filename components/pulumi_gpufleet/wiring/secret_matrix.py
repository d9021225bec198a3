"""Keeps secret Outputs out of a job's `matrix`, whose values are in its members' names."""

import inspect
from collections.abc import Mapping
from typing import Any

import pulumi

from gpufleet.spec.matrix import SECRET

_ANY = object()
_WAY_TO_A_VALUE = ("jobs", _ANY, "matrix", _ANY, _ANY)
_MATRIX_DEPTH = 3


async def with_matrix_secrets_refused(config: Mapping[str, Any], sources: set[pulumi.Resource]) -> Any:
    """Returns `config` with a stand-in, which the spec reports, for each secret part of a matrix.

    All of a secret Output is secret, even where it is a whole job. `sources` gains the resources behind the
    Outputs that this unwraps.
    """

    async def checked(value: Any, depth: int, secret: bool) -> Any:
        if isinstance(value, pulumi.Output):
            sources.update(await value.resources())
            secret = secret or await value.is_secret()
            if await value.is_known():
                return await checked(await value.future(), depth, secret)
        elif inspect.isawaitable(value):
            return await checked(await value, depth, secret)
        if secret and depth >= _MATRIX_DEPTH and value is not None:
            return SECRET
        if depth == len(_WAY_TO_A_VALUE):
            return value
        step = _WAY_TO_A_VALUE[depth]
        if isinstance(value, Mapping):
            return {
                key: await checked(item, depth + 1, secret) if step in (_ANY, key) else item
                for key, item in value.items()
            }
        if isinstance(value, list | tuple) and depth > _MATRIX_DEPTH:
            return [await checked(item, depth + 1, secret) for item in value]
        return value

    return await checked(config, 0, False)
