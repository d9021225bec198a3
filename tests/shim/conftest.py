import itertools
from contextlib import suppress

import pytest

from gpufleet.hosts.errors import HostError
from tests.shim.hosts import HOLDER, LocalHost


@pytest.fixture
def new_host(tmp_path):
    """Makes hosts with no shim. Their paths are long, and awkward to quote."""
    hosts, numbers = [], itertools.count()

    def make(**options):
        hosts.append(LocalHost(tmp_path / f'a $host\'s, "100%" {next(numbers)} {"x" * 60}', **options))
        return hosts[-1]

    yield make
    for host in hosts:
        if any(host.state.glob("tasks/*/launch.json")) or any(host.state.glob("volumes/*")):
            with suppress(HostError):  # it also frees cgroups and mounts
                host.uninstall(HOLDER)
        host.power_off()


@pytest.fixture
def host(new_host):
    host = new_host()
    host.install(HOLDER)
    return host
