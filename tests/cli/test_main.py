"""What holds for the `gpufleet` command as a whole, and `schema`."""

import json
import subprocess
import sys

import pytest

from gpufleet.errors import GpufleetError
from pulumi_gpufleet.cli import COMMANDS
from tests.spec.stacks import SAMPLES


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


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_with_an_example(gpufleet, name):
    ran = gpufleet(name, "--help")
    assert ran.status == 0
    assert f"gpufleet {name}" in " ".join(ran.out.partition("Example")[2].split())
