import itertools

import pytest

from tests.shim.hosts import HOLDER, LocalHost, awkward_name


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


@pytest.fixture(scope="session")
def shared_host(tmp_path_factory):
    host = LocalHost(tmp_path_factory.mktemp("shared") / awkward_name(0))
    host.install(HOLDER)
    yield host
    host.close()


@pytest.fixture
def host(shared_host):
    """A host with a shim and no tasks or mounts. Tests share it, since an install is slow."""
    yield shared_host
    shared_host.reset()
