"""The in-process engine does what the real one does."""

import json
import re

import pytest

from tests.engine.buying import bare
from tests.engine.stories import sleeper
from tests.rigs.aws import AwsRig
from tests.rigs.cloud import write_catalog
from tests.rigs.cloud_hosts import CloudHosts
from tests.rigs.engine import Project
from tests.rigs.in_process_project import InProcessProject

# Each resource waits for the one before it, so the calls have one order.
RECORDER = """\
import json
import sys

import pulumi
from pulumi import dynamic

from gpufleet.errors import GpufleetError


def note(*call):
    with open("calls", "a") as calls:
        shown = [{k: v for k, v in sorted(x.items()) if k != "__provider"} for x in call[1:]]
        print(call[0], json.dumps(shown), file=calls)


class Provider(dynamic.ResourceProvider):
    serialize_as_secret_always = False

    def configure(self, req):
        sys.tracebacklimit = 0

    def check(self, olds, news):
        note("check", olds, news)
        return dynamic.CheckResult({**news, "checks": olds.get("checks", 0) + 1}, [])

    def diff(self, id, olds, news):
        note("diff", olds, news)
        edited = [key for key in ("size", "zone") if olds.get(key) != news.get(key)]
        replaces = [key for key in edited if key == "zone"]
        return dynamic.DiffResult(bool(edited), replaces, delete_before_replace=news.get("delete_first"))

    def create(self, props):
        note("create", props)
        if props["zone"] == "full":
            raise GpufleetError("no room")
        return dynamic.CreateResult("id", {**props, "made": props["zone"]})

    def update(self, id, olds, news):
        note("update", olds, news)
        return dynamic.UpdateResult({**news, "made": olds["made"]})

    def read(self, id, props):
        note("read", props)
        return dynamic.ReadResult("" if props.get("lost") else id, {**props, "read": True})

    def delete(self, id, props):
        note("delete", props)


class Thing(dynamic.Resource):
    pass


before, seen = [], {}
for name, keys in pulumi.Config("gpufleet").require_object("things").items():
    props = {"name": name, **keys, "token": pulumi.Output.secret("hush"), "checks": None, "made": None}
    before = [Thing(Provider(), name, props, pulumi.ResourceOptions(depends_on=before))]
    for key in ("id", "checks", "made"):
        known = getattr(before[0], key).apply(lambda value, path=f"{name}.{key}": seen.update({path: value}))
        pulumi.export(f"{name}.{key}", getattr(before[0], key))
        known.apply(lambda _: open("known", "w").write(json.dumps(seen, sort_keys=True)))
"""


def as_stored(value):
    """Returns props without the provider's code, and with each secret as one word."""
    return {
        key: "secret" if isinstance(item, dict) and "ciphertext" in item else item
        for key, item in value.items()
        if key != "__provider"
    }


def recorded_story(project):
    things = project.config["things"] = {
        "a": {"zone": "x", "size": 1},
        "b": {"zone": "x"},
        "c": {"zone": "x", "lost": True},
        "d": {"zone": "x"},
        # It is last because CLI 3.125 breaks its own state if another depends on it when its create fails.
        "e": {"zone": "x", "delete_first": True},
    }

    def seen(outcome, *files):
        said = [(project.root / name).read_text().splitlines() for name in files]
        for name in files:
            (project.root / name).unlink()
        state = [
            (item["urn"], as_stored(item.get("inputs", {})), as_stored(item.get("outputs", {})))
            for item in project.state
            if "providers" not in item["type"]
        ]
        return outcome.steps, said, sorted(state, key=lambda item: (item[0], item[1].get("zone")))

    yield seen(project.up(), "calls", "known")
    things["a"]["size"], things["b"]["zone"], things["e"]["zone"] = 2, "y", "full"
    yield seen(project.preview(), "calls", "known")
    yield seen(project.up(fails=True), "calls")
    things["e"]["zone"] = "x"  # as it was, but it is gone
    yield seen(project.up(), "calls", "known")
    steps, (calls,), state = seen(project.refresh(), "calls")
    yield steps, sorted(calls), state  # reads wait for nothing
    del things["e"]
    yield seen(project.up("--replace", "**::d"), "calls", "known")
    yield seen(project.destroy(), "calls")


def test_providers_get_the_same_calls_and_the_same_is_stored(tmp_path, enter):
    real, ours = (
        recorded_story(enter(engine(tmp_path / engine.__name__, program=RECORDER)))
        for engine in (Project, InProcessProject)
    )
    for expected, got in zip(real, ours, strict=True):
        assert got == expected


def deployed_story(engine, folder, enter):
    aws = enter(AwsRig())
    enter(CloudHosts(aws, folder / "machines"))
    fleets = {"gpu": {"nodes": 1, "blocks": "auto", "resources": {"gpu": "H100:8"}}}
    fleets["bare"] = bare(2, placement="cluster")
    jobs = {"keeper": sleeper(folder, "keeper", 2, volumes=[f"data:{folder}/data"])}
    jobs["old"] = sleeper(folder, "old", 4)
    config = {
        "backends": {"aws": aws.backend_config()},
        "catalog": write_catalog(folder / "catalog", aws),
        "fleets": fleets,
        "volumes": {"data": {"backend": "aws", "region": aws.region, "size": "2GB"}},
        "jobs": jobs,
    }
    project = enter(engine(folder / "stack", config, env=aws.env()))

    def seen(outcome):
        """Ids and addresses are random, or follow the order of parallel launches."""
        text = json.dumps([outcome.steps, project.kinds, project.state and project.outputs])
        return json.loads(re.sub(r"-[0-9a-f]{8,}|127(\.\d+){3}", "...", text))

    yield seen(project.preview())
    yield seen(project.up())
    # The new job needs the GPUs of one that Pulumi deletes only afterwards.
    jobs["new"] = jobs.pop("old")
    jobs["keeper"]["revision"], fleets["bare"]["nodes"] = "2", 1
    yield seen(project.up("--refresh", "--replace", "**:Instance::**"))
    yield seen(project.destroy())
    assert aws.everything() == []


@pytest.mark.root
def test_a_deployment_takes_the_same_steps_and_has_the_same_outputs(tmp_path, enter):
    real, ours = (
        deployed_story(engine, tmp_path / engine.__name__, enter) for engine in (Project, InProcessProject)
    )
    for expected, got in zip(real, ours, strict=True):
        assert got == expected
