import json

import pytest

from tests.spec.stacks import SAMPLES


@pytest.fixture(autouse=True)
def _in_the_samples_folder(monkeypatch):
    monkeypatch.chdir(SAMPLES)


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
