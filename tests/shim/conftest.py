import itertools
from contextlib import closing

import pytest

from gpufleet.shim.folder import Folder, save
from tests.rigs.containers import Podman
from tests.rigs.gpus import FakeGpus
from tests.shim.hosts import HOLDER, LocalHost, awkward_name
from tests.shim.logins import Machine


@pytest.fixture
def new_host(tmp_path):
    """Makes hosts with no shim."""
    hosts, numbers = [], itertools.count()

    def make(**options):
        hosts.append(LocalHost(tmp_path / awkward_name(next(numbers)), **options))
        return hosts[-1]

    yield make
    for host in hosts:
        host.close()


@pytest.fixture
def own_host(new_host):
    """A host with a shim, for a test that changes or kills that shim."""
    host = new_host()
    host.install(HOLDER)
    return host


@pytest.fixture
def two_shims(new_host, tmp_path):
    """Makes two hosts that see the same GPUs: one with another stack's shim, and one with ours."""

    def make(gpus):
        other, host = new_host(), new_host()
        for each, holder in ((other, "stack-b/node"), (host, HOLDER)):
            FakeGpus(each.bin, gpus, machine=tmp_path)
            each.install(holder)
        return other, host

    return make


@pytest.fixture(scope="session")
def shared_host(tmp_path_factory):
    with closing(LocalHost(tmp_path_factory.mktemp("shared") / awkward_name(0))) as host:
        host.install(HOLDER)
        yield host


@pytest.fixture
def host(shared_host):
    """A host with a shim and no tasks or mounts. Tests share it, since an install is slow."""
    yield shared_host
    shared_host.reset()


@pytest.fixture(scope="session")
def podman():
    with Podman() as podman:
        yield podman


@pytest.fixture(scope="session")
def shared_container_host(tmp_path_factory, podman):
    with closing(LocalHost(tmp_path_factory.mktemp("podman") / awkward_name(0), env=podman.env)) as host:
        host.install(HOLDER)
        yield host


@pytest.fixture
def container_host(shared_container_host, podman):
    """A host like `host` that can run the test image."""
    yield shared_container_host
    shared_container_host.reset()
    assert not podman.containers()


@pytest.fixture
def machine():
    """A machine that several users can log in to. It needs root."""
    with closing(Machine()) as machine:
        yield machine


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A shim's folder, which is also all of PATH."""
    monkeypatch.setenv("PATH", str(tmp_path))
    folder = Folder(tmp_path)
    save(folder.settings, {"format": 1, "service": "detached"})
    return folder
