"""How many lines Pulumi prints for a stack of 60 jobs with `outputs: summary`, its own lines included."""

import re

import pytest

from tests.engine.stories import SMALL
from tests.rigs.cloud_state import MachineType

pytestmark = [pytest.mark.real_engine, pytest.mark.root]


def lines(outcome):
    """Returns the lines. Pulumi's dots for passing seconds count as one, or this would time the machine."""
    found = outcome.text.splitlines()
    return [line for line in found if not line.startswith("@ ")] + [
        line for line in found if line[:2] == "@ "
    ][:1]


def assert_short_diff(project, *shown):
    diff = project.preview("--diff")
    assert len(lines(diff)) < 60, diff.text
    assert all(re.search(pattern, diff.text) for pattern in shown), diff.text
    assert not re.search(r'zlib:|\{\\?"|[A-Za-z0-9+/]{80}', diff.text), diff.text


def test_an_edit_is_as_short_where_one_host_has_all_the_jobs(aws, aws_hosts, cloud_project):
    aws.other_types = (MachineType("m6i.16xlarge", 64, 256, 3.0),)
    names = [first + second for first in "abcdef" for second in "abcdefghij"]
    jobs = {name: {"commands": ["true"], "resources": SMALL} for name in names}
    pool = {"nodes": 1, "blocks": "auto", "instance_types": ["m6i.16xlarge"]}
    project = cloud_project(aws, outputs="summary", fleets={"pool": pool}, jobs=jobs)
    project.up()
    jobs["dd"]["revision"] = "2"
    assert_short_diff(
        project, "Job dd (restarts|starts again): its revision changed", r'=> "dd \(run 2\); aa, '
    )


def test_sixty_jobs_fit_on_a_screen(aws, aws_hosts, cloud_project):
    job = {"commands": ["exec sleep 600"], "resources": {**SMALL, "gpu": 1}, "stop_duration": "2s"}
    jobs = {f"sweep-{n}": job | {"env": {"SEED": str(n)}} for n in range(60)}
    pool = {"nodes": "0..2", "blocks": "auto", "resources": {"gpu": "H100:8"}}
    project = cloud_project(aws, outputs="summary", fleets={"pool": pool}, jobs=jobs)

    first = project.preview()
    assert len(lines(first)) <= 120, first.text
    assert re.search(r"sweep-\[16-59\] \(44\) +queue +pending", first.text), first.text
    project.up()
    assert project.outputs == {
        "hourly_cost": 100,
        "node_count": 2,
        "job_counts": {"pending": 44, "running": 16},
    }
    again = project.up()
    assert again.steps == {} and len(lines(again)) <= 40, again.text
    assert "Jobs: 44 pending, 16 running." in project.cli("status").stdout

    jobs["sweep-7"]["env"] = {"SEED": "seven"}
    assert_short_diff(project, "Job sweep-7 restarts: its env changed", r'=> "sweep-7 \(run 2\); ')
    jobs["sweep-7"]["env"] = {"SEED": "7"}
    jobs["best"] = jobs.pop("sweep-7")
    assert_short_diff(project, "Job sweep-7 was removed: it is stopped", r'=> "best \(run 2\); ')
    jobs["best"]["renamed_from"] = "sweep-7"
    assert_short_diff(project, "Job sweep-7 is renamed to best", r'=> "best, sweep-')
