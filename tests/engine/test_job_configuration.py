"""What the program makes of a matrix's values, and of files that are missing."""

import json

import pytest

from gpufleet.convert import desired_state_of
from gpufleet.spec import check_file, load_stack_file
from pulumi_gpufleet import Deployment

# Stops once the configuration is read, so that no fleet is needed.
RECORDING = """\
import json

import pulumi
import pulumi_gpufleet
from pulumi_gpufleet import components


async def record(self, name, config, base_dir):
    context = await components.build_context(self, name, config, base_dir)
    jobs = {job.name: [job.variables, job.fingerprint, job.files_error] for job in context.desired.jobs}
    with open("seen.json", "w") as file:
        json.dump({"jobs": jobs, "uploads": list(context.upload_digests)}, file)
    return {}


components.Deployment._deploy = record
pulumi_gpufleet.from_config()
"""
KEPT = "0.1, 0.0001, 1e-05, 10, -3, true, no, 8:40, 9007199254740993, '0.10', '1e-4', '010', '2024-01-02', ''"
RESPELLED = {
    "A": "0.10, 1e-4, 010, 1.0, True, 0.00001, 1_000, +1, null",
    "B": "2024-01-02, 2024-01-02 03:04:05, 2024-01-02T03:04:05.5+01:23, 123456789012345678901",
}


@pytest.fixture(autouse=True)
def _undo_recording(monkeypatch):
    """On the in-process engine, RECORDING would change the class for every later test."""
    monkeypatch.setattr(Deployment, "_deploy", Deployment._deploy)


def seen(project):
    return json.loads((project.root / "seen.json").read_text())


@pytest.mark.real_engine
def test_validate_and_pulumi_agree_on_each_value(new_project):
    project = new_project(program=RECORDING)
    project.write_config = lambda: None
    salt = project.stack_file.read_text()

    def write(matrix):
        project.stack_file.write_text(
            f"{salt}config:\n  gpufleet:jobs:\n    j: {{image: i, matrix: {matrix}}}\n"
        )

    write(f"{{V: [{KEPT}]}}")
    planned = {job.name: job.variables for job in desired_state_of(load_stack_file(project.stack_file)).jobs}
    assert {values["V"] for values in planned.values()} == {word.strip("'") for word in KEPT.split(", ")}
    project.pulumi("config", "set", "--secret", "--path", "gpufleet:jobs.j.env.TOKEN", stdin="marker")
    project.preview()
    assert {name: job[0] for name, job in seen(project)["jobs"].items()} == planned

    write("{" + ", ".join(f"{name}: [{words}]" for name, words in RESPELLED.items()) + "}")
    errors, text = check_file(project.stack_file)[0], project.preview(fails=True).text
    assert len(errors) == 13
    assert [error for error in errors if error not in text] == []


def test_a_secure_value_is_refused_and_not_shown(new_project):
    project = new_project(config={"jobs": {"j": {"image": "i", "matrix": {"SEED": "1..2"}}}})
    project.set_secret("jobs.j.matrix.KEY", "marker")
    text = project.preview(fails=True).text
    assert "jobs.j.matrix.KEY: is secret." in text and "marker" not in text


@pytest.mark.parametrize(
    ("job", "error"),
    [
        ("{'image': 'i', 'matrix': {'V': ['a', secret('marker')]}}", "jobs.j.matrix.V[1]: is secret."),
        ("{'image': 'i', 'matrix': {'V': secret(['marker'])}}", "jobs.j.matrix.V: is secret."),
        ("secret({'image': 'i', 'matrix': {'V': ['marker']}})", "jobs.j.matrix: is secret."),
        ("{'image': 'i', 'matrix': {'V': [plain('a'), 'a']}}", "jobs.j.matrix.V[1]: repeats the value"),
        ("{'image': 'i', 'matrix': {'V': range(3)}, 'after': ('k',)}", 'jobs.j.after: "k" is not one of'),
    ],
)
def test_a_scheduler_checks_outputs_too(new_project, job, error):
    program = f"""\
import pulumi
from pulumi_gpufleet import Scheduler

secret, plain = pulumi.Output.secret, pulumi.Output.from_input
Scheduler("work", fleets=[], jobs={{"j": {job}}})
"""
    text = new_project(program=program).preview(fails=True).text
    assert error in text and "marker" not in text


def test_missing_files_are_noted_on_their_jobs_alone(new_project):
    jobs = {
        "gone": {"image": "i", "files": "absent", "matrix": {"V": "1..2"}},
        "here": {"image": "i", "files": "Pulumi.yaml"},
    }
    project = new_project(config={"jobs": jobs}, program=RECORDING)
    project.preview()
    first, second, here = seen(project)["jobs"].values()
    assert first[2] == "jobs.gone: Cannot upload absent: No such file or directory."
    assert first[1:] == second[1:] and here[2] == ""
    assert seen(project)["uploads"] == ["here"]
