"""The in-process engine treats a component's outputs, and a program's errors, as the real one does."""

import json

from tests.rigs.engine import Project
from tests.rigs.in_process_project import InProcessProject

COUNTER = """\
import asyncio
import json

import pulumi
from pulumi.runtime import rpc, settings
from pulumi.runtime.proto.resource_pb2 import RegisterResourceOutputsRequest

then = pulumi.Config("gpufleet").get("then")
counter = pulumi.ComponentResource("test:index:Counter", "counter")


async def save(urn, count):
    outputs = await rpc.serialize_properties({"count": count, "token": pulumi.Output.secret("hush")}, {})
    request = RegisterResourceOutputsRequest(urn=urn, outputs=outputs)
    call = settings.get_monitor().RegisterResourceOutputs
    await asyncio.get_running_loop().run_in_executor(None, call, request)


async def count(urn):
    keys = {"count": None, "token": None}
    stored = pulumi.ComponentResource("test:index:Counter", "counter", keys, pulumi.ResourceOptions(urn=urn))
    before = await stored.count.future()
    with open("read", "w") as file:
        json.dump([before, await stored.token.future(), await stored.token.is_secret()], file)
    if then != "save nothing":
        await save(urn, (before or 0) + 1)
    if then == "save again":
        await save(urn, 100)
    if then == "log an error":
        pulumi.log.error("logged")
    if then == "raise":
        raise pulumi.RunError("raised")


pulumi.export("done", counter.urn.apply(count))
"""


def counted_story(project):
    def seen(then, operation, *flags):
        project.config["then"] = then
        outcome = operation(*flags, fails=None)
        (counter,) = (item for item in project.state if item["type"] == "test:index:Counter")
        read = json.loads((project.root / "read").read_text())
        return then, bool(outcome.status), read, counter.get("outputs", {}).get("count")

    yield seen("go on", project.up)
    yield seen("go on", project.preview)
    yield seen("save nothing", project.up)
    yield seen("raise", project.up)
    yield seen("log an error", project.up)
    yield seen("go on", project.up, "--replace", "**::counter")
    yield seen("save again", project.up)


def test_outputs_are_kept_read_back_and_lost_alike(tmp_path, enter):
    real, ours = (
        list(counted_story(enter(engine(tmp_path / engine.__name__, program=COUNTER))))
        for engine in (Project, InProcessProject)
    )
    assert ours == real
    assert [(then, failed, count) for then, failed, _, count in real] == [
        ("go on", False, 1),
        ("go on", False, 1),
        ("save nothing", False, 1),
        ("raise", True, 2),
        ("log an error", False, 3),
        ("go on", False, 1),
        ("save again", True, 2),
    ]
