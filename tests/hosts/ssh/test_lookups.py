"""Hosts that share an answer of `ssh -G` get the one that each would have got alone."""

import subprocess
from unittest.mock import Mock

import pytest

from gpufleet.hosts.ssh.lookups import Lookups
from gpufleet.hosts.ssh.read_config import look_up

pytestmark = pytest.mark.slow

NAMES = ("first", "gpu1", "gpu2", "10.0.0.1", "GPU3", "10.1")


@pytest.mark.parametrize(
    "included",
    [
        "Host gpu* !gpu2\n User me",
        'Host="gpu2"\n Port 2',
        "Host gpu?\n HostName %h.lab",
        "ControlPath /tmp/%C",
        "Match originalhost gpu2\n Port 2",
    ],
)
def test_a_shared_answer_is_each_hosts_own(tmp_path, included):
    (tmp_path / "included").write_text(included)
    (config := tmp_path / "config").write_text(f"Include {tmp_path}/incl*")
    lookups = Lookups()
    for name in NAMES:
        shared, alone = (find(name, None, None, str(config)) for find in (lookups.settings, look_up))
        assert {**shared.options, "host": ()} == {**alone.options, "host": ()}  # an old ssh prints no `host`


def test_a_large_fleet_costs_few_processes(tmp_path, monkeypatch):
    config = tmp_path / "config"
    config.write_text(
        "Host git\n HostName %h.org\nHost gpu*\n User me\nMatch final all\n ProxyCommand to %h\n"
    )
    monkeypatch.setattr(subprocess, "run", run := Mock(wraps=subprocess.run))
    lookups, names = Lookups(), [name for n in range(256) for name in (f"gpu{n}", f"10.0.0.{n}")]
    assert [lookups.settings(name, None, None, str(config))["HostName"] for name in names] == names
    assert run.call_count == 4
