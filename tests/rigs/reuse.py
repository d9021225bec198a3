"""Keys, SDK clients and records that tests share, since making them takes most of an `up`."""

import dataclasses
import functools
import itertools
import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from gpufleet.clouds.aws.api import Api
from gpufleet.model import codec

_make_client = Api._client
_adapter = codec._adapter
_generate_key = rsa.generate_private_key
_load_key = functools.cache(serialization.load_pem_private_key)
_turns = itertools.cycle(range(2))


@functools.cache
def _key(turn, **size):
    return _generate_key(**size)


@contextmanager
def reusing_rsa_keys():
    """Hands out two generated keys in turn, so that a new one differs, and checks each key once."""
    with (
        patch.object(rsa, "generate_private_key", lambda **size: _key(next(_turns), **size)),
        patch.object(serialization, "load_pem_private_key", _load_key),
    ):
        yield


@functools.lru_cache(maxsize=8)
def _made_under(variables):
    return {}


def reused(name, prefix, make):
    """Returns what `make` first gave under the same environment variables with this prefix."""
    made = _made_under(frozenset((key, os.environ[key]) for key in os.environ if key.startswith(prefix)))
    if name not in made:
        made[name] = make()
    return made[name]


def reusing_aws_clients():
    """Returns a context in which a new adapter remembers nothing, but has the SDK clients of the last one."""
    return patch.object(
        Api, "_client", lambda api, *where: reused(where, "AWS_", lambda: _make_client(api, *where))
    )


@functools.cache
def _remembering_adapter(kind):
    adapter = _adapter(kind)
    if not (dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen):
        return adapter
    validate_json = functools.lru_cache(maxsize=32)(adapter.validate_json)
    return SimpleNamespace(dump_json=adapter.dump_json, validate_json=validate_json)


def reusing_records():
    """Returns a context in which a text that was decoded lately gives the same frozen record again."""
    return patch.object(codec, "_adapter", _remembering_adapter)
