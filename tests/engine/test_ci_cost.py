"""`gpufleet cost-diff` on made-up previews. test_ci.py and test_examples.py feed it the engine's own."""

import json
from dataclasses import replace

import pytest

from gpufleet.model import desired
from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.cloud import Account
from gpufleet.model.hardware import Shape
from gpufleet.model.nodes import Node
from gpufleet.model.offers import Offer
from gpufleet.model.placement import Unplaced
from gpufleet.model.runs import Allocation, DiskLocation, JobPlan, Run
from gpufleet.model.tasks import Share
from gpufleet.resources.support.base import FORMAT, pack
from gpufleet.resources.volume import VolumeArgs
from pulumi_gpufleet.cli import main


@pytest.fixture
def cost_diff(tmp_path, capsys):
    def cost_diff(content, *flags, status=0):
        file = tmp_path / "preview.json"
        file.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        with pytest.raises(SystemExit) as end:
            main(["cost-diff", str(file), *flags])
        printed = capsys.readouterr()
        assert end.value.code == status, printed.err
        return json.loads(printed.out) if flags else printed.out + printed.err

    return cost_diff


def step(kind, old, new, prop="decision", op="update", format=FORMAT):
    states = {
        side: {
            "type": f"pulumi-python:dynamic/gpufleet:{kind}",
            "inputs": {"format": format, prop: pack(record)},
        }
        for side, record in (("oldState", old), ("newState", new))
        if record
    }
    return {"op": op, "urn": kind, **states}


def preview(*steps, **more):
    return {"steps": steps, "changeSummary": {}, **more}


def node(name, price=1.0, **fields):
    return Node(name, "pool", offer=Offer("aws", "us-east-1", "big", Shape(2, 8192), price, False), **fields)


def changes(rows):
    return {row["name"]: row["change"] for row in rows}


def test_costs_add_up_over_fleets_and_leave_out_what_is_already_gone(cost_diff):
    leaving = (
        node("idle", 2, status="terminating"),
        node("lost", 4, status="terminated"),
        Node("own", "lab"),
    )
    changed = CapacityPlan(nodes=(node("kept", 1),), planned=(node("new", 8),), leaving=leaving)
    same = CapacityPlan(nodes=(node("other", 16),))
    steps = [step("Offers", same, changed), step("Offers", same, same, op="same")]
    result = cost_diff(preview(*steps, step("Offers", same, same, op="refresh")), "--json")
    assert (result["hourly_cost_before"], result["hourly_cost_after"]) == (19, 25)
    assert {row["name"]: (row["change"], row["hourly_cost"]) for row in result["nodes"]} == {
        "new": ("buy", 8),
        "idle": ("release", -2),
        "lost": ("already gone", 0),
    }


def test_no_change(cost_diff):
    same = CapacityPlan(nodes=(node("kept", 1234.5),))
    comment = cost_diff(preview(step("Offers", same, same, op="same")))
    assert comment.startswith("### Hourly cost: $1,234.50/h, unchanged\n\nNo node, job or volume changes.")


def test_only_a_job_that_still_runs_is_said_to_stop(cost_diff):
    host = node("host", reachable=True)

    def runs(names, serial, place=host.uid):
        rank = Allocation("host", place, Share((0,), (), (0,), 64), state="running")
        return {name: Run(name, "", (rank,), serial, status="running") for name in names.split()}

    old = runs("kept edited redone dropped ended grown", 1) | runs("evicted", 1, "a released node")
    new = JobPlan(
        nodes=(host,),
        runs=runs("kept", 1) | runs("edited redone added", 2),
        unplaced={name: Unplaced("pending", "no room") for name in ("grown", "queued")},
        stops={host.uid: ("edited-1-0", "dropped-1-0", "grown-1-0")},
    )
    assert changes(cost_diff(preview(step("Schedule", JobPlan(runs=old), new)), "--json")["jobs"]) == {
        "added": "start",
        "edited": "restart",
        "redone": "start again",
        "dropped": "stop",
        "evicted": "stop",
        "ended": "forget",
        "grown": "stop and wait",
        "queued": "wait",
    }


def test_a_volume_that_loses_its_data_says_so(cost_diff):
    def args(name, **fields):
        volume = replace(desired.Volume(name, "aws", "us-east-1", size_gb=10), **fields)
        return VolumeArgs("owner", volume, Account("aws"), DiskLocation("a"))

    pairs = [
        (None, args("new")),
        (args("same"), args("same")),
        (args("bigger"), args("bigger", size_gb=20)),
        (args("scratch", retain=False), None),
        (args("retained", retain=True), None),
        (args("borrowed", volume_id="vol-1", size_gb=None), None),
    ]
    assert changes(cost_diff(preview(*(step("Volume", *p, "args") for p in pairs)), "--json")["volumes"]) == {
        "new": "create",
        "bigger": "grow",
        "scratch": "delete, with its data",
        "retained": "forget, keeping its data",
        "borrowed": "forget, keeping its data",
    }


def test_text_from_outside_stays_text(cost_diff):
    text = "a|b` @all <img>\n```\n/merge\x1b"
    decision = CapacityPlan(leaving=(node("idle", status="terminating", reason=text),))
    warning = {"severity": "warning", "message": text}
    comment = cost_diff(preview(step("Offers", None, decision), diagnostics=[warning]))
    assert "| -$1.00/h | `a/b' @all <img> ''' /merge ` |\n" in comment
    assert comment.count("```") == 2 and "/merge" in comment.split("```")[1] and "\x1b" not in comment


def test_a_large_change_fits_in_a_comment_and_shows_releases_first(cost_diff):
    leaving = (node("idle", status="terminating", reason="x" * 100_000),)
    decision = CapacityPlan(planned=tuple(node(f"pool-{n}") for n in range(2000)), leaving=leaving)
    plan = {"severity": "info", "message": "row\n" * 100_000}
    comment = cost_diff(preview(step("Offers", None, decision), diagnostics=[plan]))
    assert len(comment) < 65_536 and "(+$1,999.00/h)" in comment
    assert "| `idle` | release |" in comment and "Not shown: 1,961 (buy)." in comment


def test_a_failed_preview_gives_its_errors_and_no_cost(cost_diff):
    failed = {"diagnostics": [{"severity": "error", "message": "error: budget: no\n"}]}
    assert cost_diff(failed, status=1) == "### The preview failed\n\n```text\nerror: budget: no\n```\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_powershell_wrote(cost_diff, encoding):
    assert cost_diff(json.dumps(preview()).encode(encoding)) == cost_diff(preview())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"Previewing update (dev):", "is not a preview as JSON"),
        (b"[" * 100_000, "is not a preview as JSON"),
        ({"hourly_cost": 1}, "is not a preview as JSON"),
        ([], "is not a preview as JSON"),
        (preview(changeSummary={"same": 9}), "--show-sames"),
        (preview(step("Offers", None, CapacityPlan(), format=FORMAT + 1)), "Upgrade pulumi-gpufleet"),
    ],
    ids=["empty", "text", "deep", "outputs", "list", "no-sames", "newer"],
)
def test_other_input_is_refused(cost_diff, content, message):
    assert message in cost_diff(content, status=1)
