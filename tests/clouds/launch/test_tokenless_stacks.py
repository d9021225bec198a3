"""Whole stacks on the clouds that have no tokens, whose listings lag, fail or are another account's."""

import pytest

from gpufleet.clouds.errors import AccessDenied, OutcomeUnknown
from gpufleet.clouds.rest import RestClient
from tests.rigs.cloud import Reply, write_catalog
from tests.rigs.in_process_project import LEFT_BY_FAILED_PROGRAMS, InProcessProject, SkippingClock
from tests.rigs.paper_hosts import PaperHosts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(LEFT_BY_FAILED_PROGRAMS)]


@pytest.fixture
def backend():
    return "runpod"


@pytest.fixture
def project(rig, tmp_path):
    rig.clock = SkippingClock()
    config = {
        "backends": {rig.backend: rig.backend_config()},
        "catalog": str(write_catalog(tmp_path / "catalog", rig)),
        "fleets": {"pool": {"nodes": 1, "resources": {"gpu": "1.."}}},
    }
    hosts = PaperHosts(rig, rig.clock)
    return InProcessProject(tmp_path, config, clock=rig.clock, open_transport=hosts.connect)


@pytest.fixture
def killed(rig, project, monkeypatch):
    """The project, just after its `up` was killed, with a machine that listings lack for 25 seconds."""
    send = RestClient._open

    def unless_killed(*args, **options):
        if project.is_killed():
            raise AccessDenied("killed")
        return send(*args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(project, "is_killed", lambda: bool(rig.machine_by_id))
        patch.setattr(RestClient, "_open", unless_killed)
        project.up(fails=True)
    (left,), shows_at = rig.machines(), rig.clock.now() + 25
    monkeypatch.setattr(rig, "visible", lambda machine: machine is not left or rig.clock.now() >= shows_at)
    return project


def test_a_destroy_waits_for_what_a_killed_up_bought(rig, killed):
    killed.destroy()
    assert rig.everything() == []


def test_an_up_waits_for_it_before_it_forgets_the_region(rig, killed):
    killed.config["backends"][rig.backend]["regions"] = [rig.regions[1]]
    killed.up()
    assert [machine.region for machine in rig.machines()] == [rig.regions[1]]


def test_it_is_kept_though_its_offer_has_left_the_order(rig, killed):
    rig.set_capacity(rig.region, rig.gpu_type.name, 1)
    killed.config["fleets"]["pool"]["max_offers"] = 1
    killed.up()
    assert len(rig.calls_to("launch")) == len(rig.machines()) == 1


def test_nothing_waits_after_an_up_that_ended(rig, project):
    sold_out = rig.inject("no-capacity", "launch", times=None)
    project.up(fails=True)
    sold_out.release()
    said = project.up().text
    rig.vanish(rig.machines()[0].id)
    assert "Waiting up to" not in said + project.destroy().text


def test_under_another_accounts_key_nothing_is_bought_or_forgotten(rig, project, monkeypatch):
    project.up()
    (ours,) = rig.machines()
    monkeypatch.setattr(rig, "visible", lambda machine: machine is not ours)
    for command in (project.up, project.destroy):
        assert f"({ours.id}) is running, but runpod does not list it" in command(fails=True).text
    assert rig.machines() == [ours]


def test_a_new_pod_is_reached_while_a_listing_lacks_its_ports(rig, project):
    project.up()
    rig.port_polls = 10**6
    rig.clock.sleep(3600)
    assert "unreachable" not in project.up().text


@pytest.mark.parametrize("backend", ["lambda", "runpod", "verda"])
def test_an_odd_reply_never_passes_for_a_listing(rig, monkeypatch):
    cloud = rig.connect()
    cloud.regions()  # logs in
    partial = {"pods": [], "pagination": {"hasNextPage": True}}
    for body in ("<html>", None, {"data": {}}, {"data": None}, {"data": [{}], "pods": [{}]}, [{}], partial):
        monkeypatch.setattr(rig, "serve", lambda _, body=body: Reply.json(body))
        with pytest.raises(OutcomeUnknown):
            cloud.machines(rig.region, None)
