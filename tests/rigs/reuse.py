"""What in-process operations share, because making it anew would take longer than all the rest of an `up`."""

import functools
import itertools
import os
from contextlib import contextmanager
from unittest.mock import patch

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from gpufleet.clouds import registry
from gpufleet.clouds.aws import AwsCloud
from gpufleet.clouds.aws.api import Api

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


def connect(account):
    """Returns a new adapter, which remembers nothing. On AWS it has the SDK clients of the last one."""
    return AwsCloud(_SharingApi(account)) if account.backend == "aws" else registry.connect(account)


@functools.lru_cache(maxsize=1)
def _clients_of(endpoint):
    return {}


class _SharingApi(Api):
    def _client(self, *where):
        clients = _clients_of(os.environ["AWS_ENDPOINT_URL"])
        if where not in clients:
            clients[where] = super()._client(*where)
        return clients[where]
