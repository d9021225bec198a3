import json
import subprocess
import sys

import pytest

from gpufleet.errors import GpufleetError
from pulumi_gpufleet.cli import main
from tests.spec.stacks import SAMPLES


@pytest.fixture
def gpufleet(capsys, monkeypatch):
    monkeypatch.chdir(SAMPLES)

    def run(*args):
        with pytest.raises(SystemExit) as ended:
            main(args)
        return ended.value.code, *capsys.readouterr()

    return run


def test_warnings_leave_a_file_valid(gpufleet):
    status, out, _ = gpufleet("validate", "Pulumi.full.yaml")
    assert status == 0
    assert "warning: fleets.rack.ssh_config.identity_file: keys/rack does not exist" in out
    assert out.endswith("Pulumi.full.yaml: valid\n")


def test_every_file_is_checked(gpufleet):
    status, out, _ = gpufleet(
        "validate", "--json", "elsewhere.dstack.yml", "absent.yml", ".", "pool.dstack.yml"
    )
    assert status == 1
    assert [(row["valid"], len(row["faults"])) for row in json.loads(out)] == [(False, 1)] * 3 + [(True, 0)]


def test_schema(gpufleet):
    status, out, _ = gpufleet("schema")
    assert status == 0
    assert "gpufleet:fleets" in json.loads(out)["properties"]["config"]["properties"]


def test_version(gpufleet):
    status, out, _ = gpufleet("--version")
    assert (status, out.split()[0]) == (0, "gpufleet")


def test_wrong_usage(gpufleet):
    assert gpufleet("validate")[0] == gpufleet("validate", "--jsn", "x")[0] == gpufleet("valdate")[0] == 2


def test_an_error_is_one_message(gpufleet, monkeypatch):
    def fail():
        raise GpufleetError("no luck")

    monkeypatch.setattr("gpufleet.spec.schema.stack_file_schema", fail)
    assert gpufleet("schema") == (1, "", "error: no luck\n")


@pytest.mark.slow
def test_a_command_imports_only_what_it_needs():
    script = "import atexit, sys, pulumi_gpufleet.cli as cli; atexit.register(lambda: print(*sys.modules)); "
    command = [sys.executable, "-c", script + "cli.main()", "validate", SAMPLES / "pool.dstack.yml"]
    loaded = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert {"pulumi", "paramiko", "rich", "pulumi_gpufleet.cli.schema"}.isdisjoint(loaded)
