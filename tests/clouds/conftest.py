"""`rig` is the emulator of each cloud that has a folder in tests/rigs; `cloud` is its real adapter.

A cloud's own tests narrow `backend` to that cloud in their conftest.
"""

import contextlib
import importlib
import os
from pathlib import Path

import pytest

from gpufleet.clouds.registry import connect
from tests.rigs.cloud_user import CloudUser

_TESTS = Path(__file__).parents[1]
BACKENDS = sorted(
    folder.name
    for folder in (_TESTS / "rigs").iterdir()
    if (folder / "__init__.py").exists()
    and (_TESTS.parent / "provider/gpufleet/clouds" / folder.name).is_dir()
)


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def started_rig():
    """Each emulator starts once, when a test first needs it."""
    rigs = {}
    with contextlib.ExitStack() as stack:

        def start(backend):
            if backend not in rigs:
                module = importlib.import_module(f"tests.rigs.{backend}")
                rigs[backend] = stack.enter_context(getattr(module, f"{backend.title()}Rig")())
            return rigs[backend]

        yield start


@pytest.fixture
def rig(backend, started_rig, monkeypatch):
    rig = started_rig(backend)
    rig.reset()
    for name, value in rig.env().items():
        monkeypatch.setenv(name, value)
    if backend == "aws":
        _share_boto_clients(monkeypatch)
    return rig


_boto_clients = {}


def _share_boto_clients(monkeypatch):
    """Lets connections with the same settings share boto3's clients, which are slow to make."""
    from gpufleet.clouds.aws.api import Api

    make = Api._client

    def shared(api, service, region):
        key = service, region, frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
        if key not in _boto_clients:
            _boto_clients[key] = make(api, service, region)
        return _boto_clients[key]

    monkeypatch.setattr(Api, "_client", shared)


@pytest.fixture
def cloud(rig):
    return connect(rig.account())


@pytest.fixture
def user(rig, cloud):
    return CloudUser(rig, cloud)
