"""The warning about a port that a job with no image can't remap."""

from tests.spec.stacks import stack


def test_only_a_job_with_no_image_is_warned_that_its_port_cannot_be_remapped():
    process = {"commands": ["serve"], "ports": [8000, "8001:8001", "80:8002"]}
    [warning] = stack(jobs={"process": process, "container": process | {"image": "i"}}).warnings
    assert warning.startswith('jobs.process.ports[2]: "80:8002" cannot be remapped'), warning
