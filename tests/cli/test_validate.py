import json
import re
import sys

import pytest

from gpufleet.spec.config_size import MAX_BYTES
from tests.rigs.engine import Project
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


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
def test_a_stack_is_valid_up_to_the_last_byte_that_pulumi_can_pass_on(gpufleet, tmp_path):
    command = 'python train.py --name "é" && echo done > out'
    jobs = {f"job-{n}": {"commands": [command], "resources": {"gpu": 1}} for n in range(700)}
    with Project(tmp_path, {"jobs": jobs, "budget": 5}, program="") as project:

        def validate(padding):
            jobs["job-0"]["revision"] = "x" * padding
            project.write_config()
            return gpufleet("validate", project.stack_file)

        size = re.search(r"error: config: takes ([\d,]+) bytes .* gpufleet:include", validate(MAX_BYTES).out)[
            1
        ]
        room = 2 * MAX_BYTES - int(size.replace(",", ""))
        assert validate(room).status == 0
        project.preview()
        assert validate(room + 1).status == 1
        assert "argument list too long" in project.preview(fails=True).text
