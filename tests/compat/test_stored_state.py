"""State that a release wrote opens in this one, with no node replaced and no job restarted."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from gpufleet.errors import GpufleetError
from gpufleet.resources.base import FORMAT
from gpufleet.resources.instance import InstanceProvider
from tests.compat.replaying import ReplayingAws
from tests.rigs.cloud import write_catalog
from tests.rigs.engine import Project


def placed(outputs):
    machines = {
        node["name"]: node["instance_id"] for fleet in outputs["fleets"].values() for node in fleet["nodes"]
    }
    jobs = {name: (job["status"], job["placements"]) for name, job in outputs["jobs"].items()}
    return machines, jobs, outputs["volumes"], outputs["hourly_cost"]


@pytest.mark.slow
@pytest.mark.root  # the recorded hosts' addresses must lead nowhere, which takes the closed network namespace
@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_stack_of_each_format_goes_on_unchanged(number, tmp_path):
    fixture = Path(__file__).with_name(f"format-{number}")
    listings = json.loads((fixture / "cloud.json").read_text())
    with ReplayingAws(listings) as aws, Project(tmp_path, env=aws.env()) as project:
        write_catalog(project.root / "catalog", aws)
        shutil.copy(fixture / "stack.yaml", project.stack_file)
        written = yaml.safe_load(project.stack_file.read_text())["config"]
        project.config = {key.removeprefix("gpufleet:"): value for key, value in written.items()}
        project.pulumi("stack", "import", "--file", str(fixture / "export.json"))
        before = placed(project.outputs)
        assert len(project.kinds) == 10, "the fixture has every kind of resource"

        up = project.up()
        assert up.steps == {} and not aws.changes()
        assert placed(project.outputs) == before
        # With its hosts silent, a job that was due to restart would say so here.
        assert all(job["reason"].startswith("as last seen") for job in project.jobs.values())

        listings.clear()
        project.destroy()
        assert project.state == []


def test_a_newer_format_is_refused_by_name():
    props = {"format": FORMAT + 1.0, "args": "{}"}
    (failure,) = InstanceProvider().check(props, {**props, "format": FORMAT}).failures
    assert f"has format {FORMAT + 1}," in failure.reason
    with pytest.raises(GpufleetError, match="Upgrade pulumi-gpufleet"):
        InstanceProvider().delete("instance", props)
