"""A backend's `prices` and spot's caps, through the engine and in what the commands read from its state."""

import shutil

import pytest

from gpufleet.hosts.probe import probe_hosts
from gpufleet.resources.support.session import Session
from gpufleet.views.spending import spending
from pulumi_gpufleet.cli.support.cost_comment import format_markdown
from pulumi_gpufleet.cli.support.preview_changes import changes_in
from pulumi_gpufleet.cli.support.usage import gather_usage
from tests.engine.buying import bare
from tests.rigs.cloud import write_catalog
from tests.rigs.in_process_project import InProcessProject
from tests.rigs.paper_fixtures import only_a_deployment
from tests.rigs.paper_stack import HOUR, ONE_UNTIL_IDLE, cloud_fleet, job
from tests.watch.paper_watch import PaperWatch


def set_prices(stack, *rules):
    stack.config["backends"]["aws"]["prices"] = list(rules)


def spent(stack):
    deployed = stack.deployed
    probes = probe_hosts([node for _, node in deployed.nodes.values()], {}, 1, stack.hosts.connect)
    usage = gather_usage(deployed, probes, Session(stack.clock, lambda *_: stack.cloud), 0)
    return spending(usage.machines, usage.uses, "job", 0, stack.clock.now()).rows["train"].dollars


def up_with_comment(stack):
    """Returns what an `up` prints, and the changes that the cost comment finds in its Offers step."""

    def offers():
        return next(resource for resource in stack.state if resource["type"].endswith(":Offers"))

    old, text = offers(), stack.up().text
    step = {"op": "update", "urn": old["urn"], "oldState": old, "newState": offers()}
    return text, changes_in({"steps": [step], "changeSummary": {}})


def test_edits_reprice_a_busy_node_in_place_and_each_hour_keeps_its_price(stack, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(stack.archive_folder.parents[1]))
    pool = cloud_fleet(ONE_UNTIL_IDLE, "L4:4", max_price=3)
    stack.config |= {"fleets": {"pool": pool}, "jobs": {"train": job(4, max_price=3)}}
    set_prices(stack, {"discount": "50%"}, {"instance_types": "medium", "price": 1})
    assert "prices[1]: never counts" in stack.up().text
    assert stack.nodes["pool-0"]["price"] == 2
    stack.pass_time(HOUR)

    set_prices(stack, {"instance_types": "medium", "price": 0})
    text, changes = up_with_comment(stack)
    assert "reprices pool-0 in place, from $2.00/h to $0.00/h." in text
    comment = format_markdown(changes)
    assert (
        comment.startswith("### Hourly cost: $2.00/h to $0.00/h (-$2.00/h)") and "list prices" not in comment
    )
    assert [(row["change"], row["hourly_cost"]) for row in changes.nodes] == [("reprice", -2)]
    stack.pass_time(HOUR)

    set_prices(stack)
    assert "from $0.00/h to $4.00/h. That is over `max_price`" in stack.up().text
    stack.pass_time(HOUR)
    shutil.move(stack.folder / "aws.csv", stack.folder / "away")
    assert "reprices" not in stack.up("--expect-no-changes").text
    assert (stack.nodes["pool-0"]["price"], stack.purchases, len(stack.hosts.history)) == (4, 1, 1)

    stack.finish("train")
    assert spent(stack) == pytest.approx(6, abs=0.05)
    pool["idle_duration"] = 0
    stack.up()
    set_prices(stack, {"price": 100})
    pool["max_price"] = stack.config["jobs"]["train"]["max_price"] = 100
    stack.up()
    assert not stack.machines("pool") and spent(stack) == pytest.approx(6, abs=0.05)


@only_a_deployment
def test_the_budget_and_the_watcher_go_by_the_rules(stack):
    stack.config |= {"budget": 0, "fleets": {"pool": cloud_fleet("0..4")}, "jobs": {"train": job(retry=True)}}
    set_prices(stack, {"instance_types": "small", "price": 0})
    stack.up()
    assert (stack.purchases, stack.outputs["hourly_cost"], stack.statuses) == (1, 0, {"train": "running"})

    stack.cloud.preempt(stack.machines("pool")[0])
    watch = PaperWatch(stack).start()
    watch.run(120, tick=20)
    assert (stack.purchases, len(stack.tasks("train"))) == (2, 1)

    set_prices(stack, {"discount": "10%"})
    assert "would cost $0.90/h (pool: 1 for $0.90/h), which is over" in stack.preview(fails=True).text


@only_a_deployment
def test_a_fleet_that_fails_over_cannot_spend_what_another_fleets_caps_hold(stack):
    fleets = {"a": bare(2, "L4:4", spot_policy="spot"), "b": bare(1, 1)}
    stack.config |= {"budget": 6, "fleets": fleets}
    stack.cloud.spot = {"medium": {stack.cloud.zone: 3.0}}
    stack.cloud.capacity[stack.cloud.zone, "small"] = 0
    set_prices(stack, {"discount": "50%"})
    # `a` costs $3/h, and $4/h at its caps. The other machine with one GPU costs $2.50/h.
    text = stack.up(fails=True).text
    assert "takes back a-0, a-1 if its spot price rises from $3.00/h to over $4.00/h" in text
    assert "over gpufleet:budget, which leaves $2.00/h for these nodes" in text
    assert [each.max_price for each in stack.cloud.requests if each.fleet == "a"] == [4]
    assert stack.purchases == 2


def test_aws_gets_the_cheapest_zone_and_a_cap_and_a_repeat_under_another_cap_buys_no_more(aws, tmp_path):
    kind, cheapest = aws.gpu_type.name, aws.zones[1]
    zones = (zone for each in aws.zones_by_region.values() for zone in each)
    aws.spot_price_by_zone = {(zone, kind): 0.3 if zone == cheapest else 0.7 for zone in zones}
    config = {"backends": {"aws": aws.backend_config()}, "catalog": write_catalog(tmp_path / "catalog", aws)}
    config |= {"budget": 1, "fleets": {"pool": bare(2, spot_policy="spot")}}
    project = InProcessProject(tmp_path / "stack", config, env=aws.env())
    project.is_killed = lambda: bool(aws.machine_by_id)
    project.up(fails=None)
    ((params, _),) = aws.tokens.values()
    assert float(params["InstanceMarketOptions"]["SpotOptions"]["MaxPrice"]) == 0.5

    for machine in aws.machine_by_id.values():
        machine.visible_at_poll = aws.polls + 10
    project.is_killed = lambda: False
    project.config["budget"] = 1.2
    project.up()
    assert (len(aws.calls_to("launch")), len(aws.machine_by_id)) == (1, 2)
    assert {(node["zone"], node["price"]) for node in project.nodes.values()} == {(cheapest, 0.3)}


@only_a_deployment
def test_moving_spot_prices_are_no_change(stack):
    fleets = {"pool": cloud_fleet("1..4", spot_policy="spot")}
    stack.config |= {"budget": 0.7, "fleets": fleets, "jobs": {"train": job(), "next": job()}}
    stack.up()
    stack.cloud.spot = {"small": {stack.cloud.zone: 0.6}}
    stack.up("--expect-no-changes")
    del stack.config["jobs"]["next"]
    stack.up()
    stack.cloud.calls.clear()
    assert stack.preview().steps == {} and "spot_prices" not in stack.cloud.calls
