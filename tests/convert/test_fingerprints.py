"""Fingerprints change exactly when they must. One that changes without cause restarts a week-long job."""

from pathlib import Path

import pytest

from gpufleet.convert import desired_state_of, resolve_fleet_envs
from gpufleet.spec import parse_stack
from gpufleet.spec.jobs import JobSpec
from tests.spec.stacks import BASE, EVERY_KEY, job, stack, with_job

RESTARTS = {
    "commands": ["other"],
    "image": "i",
    "entrypoint": "e",
    "shell": "sh",
    "env": {"A": ""},
    "user": "0",
    "working_dir": "/w",
    "privileged": True,
    "ports": [80],
    "volumes": ["data:/d"],
    "files": ["a"],
    "repos": ["a"],
    "revision": 0,
    "nodes": 2,
    "resources": {"gpu": 0},
}
KEEPS = {
    "name": "j",
    "type": "task",
    "registry_auth": {"username": "u", "password": "p"},
    "priority": 9,
    "fleets": [],
    "instances": ["a"],
    "backends": ["aws"],
    "regions": ["r"],
    "availability_zones": ["z"],
    "instance_types": ["t"],
    "reservation": "r",
    "spot_policy": "spot",
    "max_price": 1,
    "creation_policy": "reuse",
    "retry": True,
    "startup_order": "master-first",
    "stop_criteria": "master-done",
    "max_duration": 1,
    "stop_duration": 1,
}


def test_stored_values_never_change():
    spec = parse_stack(EVERY_KEY, BASE)
    assert job().fingerprint == "f929d1cbab223f4399492afa210a6760"
    assert desired_state_of(spec).jobs[0].fingerprint == "c6ab76c30ec6f92f25fa4fb72ba161d3"
    assert resolve_fleet_envs(spec, {})["desk"].fingerprint == "0072f9f6570eff2298b9b53dc3853d8f"


def test_every_key_either_restarts_or_does_not():
    assert RESTARTS.keys() | KEEPS.keys() == JobSpec.model_fields.keys()
    plain = {"image": "base", "shell": "bash"}
    before = job(**plain).fingerprint
    after = {name: job(**{**plain, name: value}).fingerprint for name, value in {**RESTARTS, **KEEPS}.items()}
    assert {name for name in after if after[name] != before} == RESTARTS.keys()
    assert len({after[name] for name in RESTARTS}) == len(RESTARTS)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"resources": {"disk": "1TB"}}, {"resources": {"disk": {"size": "1024GiB"}}}),
        ({"resources": {"gpu": "l4,A10G"}}, {"resources": {"gpu": {"name": ["a10g", "L4"], "count": "1.."}}}),
        ({}, {"resources": {"cpu": "2..", "memory": "8GB..", "gpu": "0.."}, "shell": "bash", "nodes": 1}),
        ({"env": ["A=1", "B"]}, {"env": {"B": "${{env.B}}", "A": 1.0}}),
        ({"volumes": ["data:/a", "/h:/b"]}, {"volumes": ["/h/:/b/:rw", {"name": ["data"], "path": "/a"}]}),
        ({"files": ["./a/", "b"]}, {"files": ["/project/b:b", "a:a"]}),
        ({"ports": [1, 2]}, {"ports": ["*:2", "1"]}),
        ({"revision": 2}, {"revision": "2"}),
    ],
)
def test_spelling_does_not_count(one, other):
    assert job(**one).fingerprint == job(**other).fingerprint


def test_neither_secrets_nor_the_checkout_count():
    config = with_job(env={"X": "${{ secrets.A }}"}, files=["../src:/src", "~/.netrc"])
    elsewhere = parse_stack({**config, "secrets": {"A": "rotated"}}, Path("/builds/7/stacks"))
    assert (
        desired_state_of(elsewhere).jobs[0].fingerprint
        == desired_state_of(stack(**config)).jobs[0].fingerprint
    )
