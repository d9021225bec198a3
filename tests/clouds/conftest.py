"""Fixtures for testing adapters: `rig` is each cloud's emulator, and `cloud` is its real adapter.

A cloud's own tests narrow `backend` to that cloud in their conftest.
"""

import contextlib

import pytest

from gpufleet.model.backends import CLOUDS
from tests.rigs.cloud import rig_class
from tests.rigs.cloud_user import CloudUser
from tests.rigs.in_process_project import SkippingClock
from tests.rigs.reuse import reused, reusing_aws_clients

BACKENDS = sorted(CLOUDS)


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def started_rig():
    """Returns a function that gives a cloud's emulator, and starts it when a test first needs it."""
    rigs = {}
    with contextlib.ExitStack() as stack:

        def start(backend):
            if backend not in rigs:
                rigs[backend] = stack.enter_context(rig_class(backend)())
            return rigs[backend]

        yield start


@pytest.fixture
def rig(backend, started_rig, monkeypatch):
    rig = started_rig(backend)
    rig.reset()
    rig.clock = SkippingClock()
    for name, value in rig.env().items():
        monkeypatch.setenv(name, value)
    with reusing_aws_clients():
        yield rig


@pytest.fixture
def shared_login(rig, monkeypatch):
    """Lets connections with the same environment log in once. Tests of logging in do without it."""
    if rig.backend == "gcp":
        import google.auth

        log_in = google.auth.default
        monkeypatch.setattr(
            google.auth, "default", lambda **options: reused("gcp", "GOOGLE_", lambda: log_in(**options))
        )
    elif rig.backend == "azure":
        from gpufleet.clouds.azure import api

        settings = api._client_settings
        monkeypatch.setattr(api, "_client_settings", lambda: reused("azure", "AZURE_", settings))


@pytest.fixture
def cloud(rig, shared_login):
    return rig.connect()


@pytest.fixture
def user(rig, cloud):
    return CloudUser(rig, cloud)
