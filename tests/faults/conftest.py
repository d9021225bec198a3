import gc
import time

import pytest
from pulumi.runtime.proto.source_pb2 import StackTrace

from tests.clouds.conftest import backend, rig, started_rig  # noqa: F401
from tests.faults.world import World
from tests.rigs.cloud import write_catalog


def share_boto_clients(monkeypatch):
    from gpufleet.clouds.aws.api import Api

    clients, make = {}, Api._client

    def shared(api, *where):
        if where not in clients:
            clients[where] = make(api, *where)
        return clients[where]

    monkeypatch.setattr(Api, "_client", shared)


class InstantClock:
    """Real time, but a sleep only moves it on."""

    def __init__(self, rig):  # noqa: F811
        self._rig, self._slept = rig, []

    def now(self):
        return time.time() + sum(self._slept)

    def sleep(self, seconds):
        self._slept.append(seconds)
        self._rig.polls += 1  # the emulator counts its delays in listings


@pytest.fixture
def new_world(rig, tmp_path, monkeypatch):  # noqa: F811
    """Makes a World from a seed, in place of the last one. Waiting takes no time in it."""
    catalog = write_catalog(tmp_path, rig)
    # Costly, and beside the point: source positions, the search for proxies, and making boto3's clients.
    monkeypatch.setattr("pulumi.runtime.resource._get_stack_trace", StackTrace, raising=False)
    monkeypatch.setattr("requests.sessions.get_environ_proxies", lambda *_, **__: {})
    if rig.backend == "aws":
        share_boto_clients(monkeypatch)

    def make(seed):
        return World(rig, catalog, seed, InstantClock(rig))

    yield make
    gc.collect()  # or the remains of killed programs would warn in some later test
