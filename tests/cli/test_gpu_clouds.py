"""The commands, the budget and the watcher on the emulators of the clouds that tell their stock."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import yaml

from gpufleet.hosts.probe import probe_hosts
from gpufleet.model.cloud import Container
from gpufleet.resources.support.session import Session
from gpufleet.views.orphans import kind_of
from gpufleet.views.spending import spending
from pulumi_gpufleet.cli.costs import cost_report
from pulumi_gpufleet.cli.support.orphan_search import OrphanSearch
from pulumi_gpufleet.cli.support.state import State
from pulumi_gpufleet.cli.support.usage import gather_usage
from tests.rigs.cloud import write_catalog
from tests.rigs.cloud_user import STRANGER, CloudUser
from tests.rigs.doctor import doctor
from tests.rigs.in_process_project import LEFT_BY_FAILED_PROGRAMS, InProcessProject, SkippingClock
from tests.rigs.lambdalabs import LambdaRig
from tests.rigs.paper_hosts import PaperHosts
from tests.rigs.runpod import RunpodRig
from tests.rigs.verda import VerdaRig
from tests.watch.paper_watch import PaperWatch, export_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(LEFT_BY_FAILED_PROGRAMS)]
RIGS = {rig.backend: rig for rig in (LambdaRig, VerdaRig, RunpodRig)}
CREDENTIALS = ("LAMBDA_API_KEY", "VERDA_CLIENT_ID", "VERDA_CLIENT_SECRET", "RUNPOD_API_KEY")
HOUR = 3600


@pytest.fixture(scope="module")
def started():
    with ExitStack() as held:
        yield {name: held.enter_context(rig()) for name, rig in RIGS.items()}


@pytest.fixture(params=RIGS)
def rig(request, started, monkeypatch):
    rig = started[request.param]
    rig.reset()
    rig.clock = SkippingClock()
    for name, value in rig.env().items():
        monkeypatch.setenv(name, value)
    return rig


@pytest.fixture
def stack(rig, tmp_path):
    """A fleet that buys a machine with one GPU for its job."""
    hosts = PaperHosts(rig, rig.clock)
    train = {"commands": ["train"], "resources": {"gpu": 1}}
    config = {
        "backends": {rig.backend: {"regions": [rig.region.swapcase()]}},
        "catalog": str(write_catalog(tmp_path / "catalog", rig)),
        "fleets": {"pool": {"nodes": "0..2", "idle_duration": "10m"}},
        "jobs": {"train": train | ({"image": rig.container_image} if rig.backend == "runpod" else {})},
    }
    project = InProcessProject(tmp_path / "stack", config, clock=rig.clock, open_transport=hosts.connect)
    project.hosts = hosts
    return project


def session_of(stack):
    return Session(stack.clock, stack._connect, stack.hosts.connect)


class Watch(PaperWatch):
    def _session(self):
        return session_of(self.stack)


def types_of(rig):
    return [machine.instance_type for machine in rig.machines()]


@pytest.fixture
def offers(rig, gpufleet, tmp_path, monkeypatch):
    """Runs `offers` with a catalog that has only this cloud, whose cheapest GPU is sold out in one region."""
    monkeypatch.setattr("pulumi_gpufleet.cli.offers.SYSTEM_CLOCK", rig.clock)
    rig.set_capacity(rig.region, rig.gpu_type.name, 0)
    catalog = write_catalog(tmp_path / "catalog", rig)
    flags = "--catalog", catalog, "--gpu", "1", "--on-demand", "--region", rig.region.swapcase()
    return lambda *more: gpufleet("offers", *flags, *more)


def test_offers_shows_what_is_sold_out_last(rig, offers):
    rows = json.loads(offers("--json").out)
    assert [row["in_stock"] for row in rows] == [True] * (len(rows) - 1) + [False]
    assert (rows[-1]["instance_type"], rows[-1]["region"]) == (rig.gpu_type.name, rig.region)
    heading, first, *_, last = offers().out.splitlines()
    assert heading.endswith("STOCK") and first.endswith("yes") and last.endswith("sold out")
    (group,) = json.loads(offers("--json", "--group-by", "backend").out)
    assert (group["offers"], group["sold_out"]) == (len(rows), 1)
    assert not rig.changes()


def test_offers_needs_no_credentials(rig, offers, monkeypatch):
    for name in CREDENTIALS:
        monkeypatch.delenv(name, raising=False)
    status, out, err = offers("--backend", "DataCrunch" if rig.backend == "verda" else rig.backend)
    assert status == 0 and "STOCK" not in out and rig.gpu_type.name in out.splitlines()[1]
    assert err == f"With credentials that work, this also shows the stock of {rig.backend}.\n"
    assert not rig.calls


def test_offers_goes_on_when_the_cloud_does_not_answer(rig, offers):
    rig.inject("fail", "availability", times=None)
    status, out, err = offers()
    assert status == 0 and rig.gpu_type.name in out and f"the stock of {rig.backend} is not shown" in err


def test_plan_asks_no_cloud_and_says_that_the_node_needs_the_watcher(rig, stack, gpufleet, tmp_path):
    file = tmp_path / "Pulumi.dev.yaml"
    file.write_text(yaml.safe_dump({"config": {f"gpufleet:{k}": v for k, v in stack.config.items()}}))
    status, out, _ = gpufleet("plan", file)
    said = " ".join(out.split())
    assert status == 0 and not rig.calls
    assert f"pool stays at ${rig.gpu_type.price:.2f}/h" in said
    assert "pool-0 can't switch off when idle" in said and "Run `gpufleet watch`" in said


def test_what_is_in_stock_is_previewed_and_bought_and_new_stock_changes_nothing(rig, stack):
    stack.config["fleets"]["pool"]["max_offers"] = 1
    rig.set_capacity(rig.region, rig.gpu_type.name, 0)
    assert f"${rig.dear_gpu_type.price:.2f}/h" in stack.preview().text
    stack.up()
    assert types_of(rig) == [rig.dear_gpu_type.name] and len(rig.calls_to("launch")) == 1
    stack.up()
    changes, running = len(rig.changes()), stack.hosts.running()
    rig.set_capacity(rig.region, rig.gpu_type.name, 5)
    rig.set_capacity(rig.region, rig.dear_gpu_type.name, 1)
    watch = Watch(stack).start()
    watch.run(10 * 60, tick=120)
    assert watch.listings and not watch.ups
    stack.up("--expect-no-changes")
    assert (len(rig.changes()), stack.hosts.running()) == (changes, running)


def test_a_sold_out_offer_is_still_tried_and_waited_for(rig, stack):
    stack.config["fleets"]["pool"] |= {"instance_types": [rig.gpu_type.name], "retry": {"duration": "1h"}}
    rig.set_capacity(rig.region, rig.gpu_type.name, 0)

    def restock_after_two_tries():
        rig.set_capacity(rig.region, rig.gpu_type.name, int(len(rig.calls_to("launch")) >= 2))

    rig.clock._on_sleep = restock_after_two_tries
    stack.up()
    assert types_of(rig) == [rig.gpu_type.name] and len(stack.hosts.running()) == 1


def test_a_repeated_up_that_sees_other_stock_adopts_the_machine_that_is_not_listed_yet(rig, stack):
    rig.set_capacity(rig.region, rig.gpu_type.name, 1)  # so its own purchase sells it out
    rig.hidden_polls = 6
    lost = rig.inject("lose", "launch")
    rig.inject("deny", times=None).strikes = stack.is_killed = lambda *_: lost.hits > 0
    stack.up(fails=None)
    rig.clear_faults()
    stack.is_killed = lambda: False
    (machine,) = rig.machines()
    assert not rig.visible(machine)
    stack.up()
    assert [each for each, _ in stack.hosts.running()] == [machine.id]
    assert len(rig.calls_to("launch")) == 1


def test_the_budget_limits_what_is_bought(rig, stack):
    stack.config["budget"] = rig.dear_gpu_type.price + 0.01
    stack.config["jobs"]["other"] = stack.config["jobs"]["train"]
    stack.config["fleets"]["pool"]["resources"] = {"gpu": f"{rig.dear_gpu_type.gpu_name}:1"}
    stack.up(fails=None)
    assert types_of(rig) == [rig.dear_gpu_type.name] and len(stack.hosts.running()) == 1


def test_the_watcher_releases_an_idle_node_and_costs_counts_its_hours(rig, stack, monkeypatch):
    stack.up()
    stack.pass_time(2 * HOUR)
    (task,) = stack.hosts.history
    task.exit()
    stack.pass_time(HOUR)
    stack.hosts.catch_up()
    assert [machine.state for machine in rig.machines()] == ["running"]
    assert not any(node.settings for _, node in State(export_of(stack)).deployed.nodes.values())
    Watch(stack).start().run(60, tick=20)
    assert rig.everything() == []
    stack.pass_time(HOUR)
    monkeypatch.setenv("XDG_STATE_HOME", str(stack.archive_folder.parents[1]))
    deployed = State(export_of(stack)).deployed
    probes = probe_hosts([node for _, node in deployed.nodes.values()], {}, 1, stack.hosts.connect)
    usage = gather_usage(deployed, probes, session_of(stack), 0)
    report = cost_report(spending(usage.machines, usage.uses, "job", 0, stack.clock.now()))
    hours = [part["dollars"] / rig.gpu_type.price for part in (*report["rows"], report["idle"])]
    assert hours == pytest.approx([2, 1], abs=0.1) and not usage.warnings


@pytest.mark.parametrize(
    ("rig", "warning"),
    [("verda", "but costs $0.90/h until it is terminated"), ("runpod", "which wipes a container")],
    indirect=["rig"],
)
def test_a_node_that_has_stopped_to_no_purpose_is_replaced_after_a_warning(rig, stack, warning):
    stack.config["timeouts"] = {"unreachable": "10m"}
    stack.up()
    (machine,) = rig.machines()
    rig.stop(machine.id)
    assert f"pool-0 has stopped, {warning}" in " ".join(stack.preview().text.split())
    watch = Watch(stack).start()
    watch.run(9 * 60, tick=60)
    assert [each.id for each in rig.machines()] == [machine.id] and len(watch.ups) == 1
    watch.run(4 * 60, tick=60)
    (successor,) = rig.machines()
    assert successor.id != machine.id and stack.hosts.running() == [(successor.id, "train")]
    assert not rig.calls_to("stop") and not rig.calls_to("start")


@pytest.mark.parametrize("rig", ["verda"], indirect=True)
def test_a_silent_node_that_its_user_shuts_down_has_the_whole_timeout_to_be_started(rig, stack):
    stack.config["timeouts"] = {"unreachable": "10m"}
    stack.up()
    stack.up()  # the first plan that sees the node
    (machine,) = rig.machines()
    stack.hosts.shims[machine].silent = True
    stack.up(fails=True)
    stack.pass_time(HOUR)
    rig.stop(machine.id)
    watch = Watch(stack).start()
    watch.run(9 * 60, tick=60)
    assert rig.machines() == [machine]
    watch.run(4 * 60, tick=60)
    assert machine not in rig.machines()


def test_doctor_asks_nothing_of_what_the_cloud_lacks(rig, stack):
    stack.up()
    changes = len(rig.changes())
    report = doctor(stack)
    assert report.troubles == [] and len(rig.changes()) == changes
    assert {"login", "offers"} <= {check.topic for check in report.checks}
    assert any(f"{rig.backend} tells no quotas" in note for note in report.notes)
    rig.inject("deny", times=None)
    report = doctor(stack)
    assert report.having("failed") == {(rig.backend, "login")}
    assert not {"quota", "network", "host-key"} & {check.topic for check in report.checks}


def search_orphans(stack, monkeypatch):
    monkeypatch.setattr("pulumi_gpufleet.cli.support.orphan_search.Session", lambda: session_of(stack))
    pulumi = SimpleNamespace(
        export=lambda: export_of(stack), project=lambda: {"main": stack.root}, check_unlocked=lambda _: None
    )
    return OrphanSearch(pulumi, None, None, False)


@pytest.mark.parametrize("rig", ["verda"], indirect=True)
def test_orphans_deletes_an_os_disk_that_outlived_its_machine_and_no_other_disk(rig, stack, monkeypatch):
    stack.up()
    rig.add_disk(100)
    owner = State(export_of(stack)).deployed.fleet_components[0].owner
    user = CloudUser(rig, rig.connect())
    for whose in (STRANGER, owner):
        rig.vanish(user.boot(owner=whose, fleet="lost")[0].ref.id)
    *spared, stray = rig.os_disks()
    search = search_orphans(stack, monkeypatch)
    assert [each.ref.id for each in search.orphans() if kind_of(each) == "OS disk"] == [stray.id]
    search.delete(search.orphans())
    assert (search.errors, rig.os_disks(), len(rig.disks())) == ([], spared, 1)


def test_orphans_finds_and_deletes_machines_with_all_that_they_were_launched_with(rig, stack, monkeypatch):
    stack.up()
    ours = {thing.id for thing in rig.everything()}
    owner = State(export_of(stack)).deployed.fleet_components[0].owner
    user = CloudUser(rig, rig.connect())
    extras = {"startup_script": "true", "fleet": "lost"}
    if rig.backend == "runpod":
        extras = {"container": Container(rig.container_image, "reader", "secret")}
    user.boot(owner=STRANGER, **extras)
    spared = {thing.id for thing in rig.everything()}
    user.boot(owner=owner, **extras)
    assert ours < spared < {thing.id for thing in rig.everything()}
    search = search_orphans(stack, monkeypatch)
    (machine,) = search.orphans()
    assert search.price_of(machine) == rig.gpu_type.price
    deleted = search.delete([machine])
    assert not search.errors and {thing.id for thing in rig.everything()} == spared
    assert all(search.price_of(each) == 0 for each in deleted if kind_of(each) != "machine")
