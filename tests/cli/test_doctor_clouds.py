"""`gpufleet doctor` on the clouds' emulators. tests/clouds/ has the details of each cloud's own checks."""

import socket
import time
from contextlib import ExitStack

import pytest

from gpufleet.model.backends import identity_key
from tests.rigs.aws import AwsRig
from tests.rigs.azure import AzureRig
from tests.rigs.cloud import write_catalog
from tests.rigs.cloud_hosts import CloudHosts
from tests.rigs.doctor import doctor
from tests.rigs.gcp import GcpRig
from tests.rigs.in_process_project import InProcessProject
from tests.rigs.sshd import SshHost, new_key

pytestmark = pytest.mark.slow
RIGS = {rig.backend: rig for rig in (AwsRig, GcpRig, AzureRig)}
TRAIN = {"commands": ["true"], "resources": {"gpu": 1}}
MISSING = {
    "aws": {
        "image": "ami-0123456789abcdef0",
        "network": ["subnet-0123456789abcdef0"],
        "identity": "arn:aws:iam::210987654321:instance-profile/nobody",
    },
    "gcp": {"image": "gone", "network": ["gone"], "identity": "nobody@rig-project.iam.gserviceaccount.com"},
    "azure": {"image": "nobody:no:image:1.0.0", "network": ["no/such/subnet"], "identity": "no/body"},
}


@pytest.fixture(scope="module")
def started():
    with ExitStack() as held:
        yield {name: held.enter_context(rig()) for name, rig in RIGS.items()}


@pytest.fixture
def rigs(started):
    for rig in started.values():
        rig.reset()
    started["azure"].role = None  # an owner's, since Azure's default is a network that the stack makes
    return started


@pytest.fixture(params=RIGS)
def rig(request, rigs):
    return rigs[request.param]


@pytest.fixture
def stack(tmp_path):
    """Makes a project with one region of each of these clouds, a fleet and a job that needs a GPU."""

    def make(*rigs, backend=(), fleet=(), **more):
        config = {
            "backends": {r.backend: {**r.options(), "regions": [r.region], **dict(backend)} for r in rigs},
            "catalog": write_catalog(tmp_path / "catalog", *rigs),
            "fleets": {"pool": {"nodes": "0..2", **dict(fleet)}},
            "jobs": {"train": TRAIN},
        }
        env = {key: value for rig in rigs for key, value in rig.env().items()}
        return InProcessProject(tmp_path / "stack", config | more, env=env)

    return make


def topics(report, outcome):
    return {topic for _, topic in report.having(outcome)}


def volume(rig, **keys):
    return {"backend": rig.backend, "region": rig.region, **keys}


def test_a_sound_stack_passes_and_nothing_changes(rig, stack):
    identity = {identity_key(rig.backend): rig.node_identity}
    volumes = {"new": volume(rig, size="10GB"), "old": volume(rig, volume_id=rig.add_disk().id)}
    project = stack(rig, fleet=identity, volumes=volumes)
    project.config["fleets"]["prepaid"] = {"nodes": 2, "reservation": rig.add_reservation().id}
    before = rig.everything()
    report = doctor(project)
    assert report.troubles == []
    assert topics(report, "passed") == {
        *("stack", "login", "permission", "image", "network", "identity"),
        *("offers", "quota", "reservation", "volume", "archive"),
    }
    assert rig.gpu_type.name in report.text("quota", "passed")
    assert (rig.changes(), rig.everything()) == ([], before)


def test_each_fault_is_found(rig, stack):
    missing, gone = MISSING[rig.backend], rig.new_disk_id(rig.region, rig.zones[0])
    rig.set_quota(rig.region, rig.gpu_type.name, 1)
    project = stack(rig, fleet={"image": missing["image"]}, volumes={"old": volume(rig, volume_id=gone)})
    project.config["fleets"] |= {
        "other": {"nodes": 1, "shim": False, identity_key(rig.backend): missing["identity"]},
        "huge": {"nodes": 1, "resources": {"gpu": 64}},
        "prepaid": {"nodes": 1, "reservation": rig.new_reservation_id(rig.region, rig.zones[0])},
    }
    report = doctor(project)
    assert topics(report, "failed") == {"image", "identity", "quota", "volume", "offers", "reservation"}
    assert report.having("failed") >= {("fleets.huge", "offers"), ("fleets.pool", "quota")}
    assert "max of 2: room for 1 of 2 new nodes" in report.text("quota", "failed")
    assert rig.changes() == []


def test_a_missing_subnet_fails(rig, stack):
    report = doctor(stack(rig, backend={"network": MISSING[rig.backend]["network"]}))
    assert MISSING[rig.backend]["network"][0].rpartition("/")[2] in report.text("network", "failed")


def test_nothing_passes_behind_a_failed_login(rig, stack):
    rig.inject("unauthenticated", times=None)
    report = doctor(stack(rig, volumes={"old": volume(rig, volume_id=rig.add_disk().id)}))
    assert (topics(report, "failed"), topics(report, "passed")) == ({"login"}, {"stack", "archive"})
    assert topics(report, "unknown") == {"permission", "image", "network", "volume", "offers", "quota"}


def test_permissions_are_checked_even_where_the_search_for_offers_is_denied(rig, stack):
    project = stack(rig)
    for op in ("availability", "quotas"):
        rig.inject("deny", op, times=None)
    report = doctor(project)
    assert report.having("failed") >= {(rig.backend, "offers")}
    assert report.having("unknown") >= {("fleets.pool", "offers"), ("fleets.pool", "quota")}
    assert (f"{rig.backend} {rig.region}", "permission") in report.having("passed")


def test_a_quota_that_cannot_be_read_is_unknown(rig, stack):
    rig.quotas_readable = False
    assert ("fleets.pool", "quota") in doctor(stack(rig)).having("unknown")


def test_with_no_regions_the_report_says_which_were_checked(rigs, stack):
    project = stack(gcp := rigs["gcp"])
    assert doctor(project).notes == []
    del project.config["backends"]["gcp"]["regions"]
    assert f"would be tried first were checked: {', '.join(gcp.regions)}" in doctor(project).notes[0]


def test_a_cloud_that_hangs_holds_up_no_other(rigs, stack):
    project = stack(rigs["aws"], rigs["gcp"])
    assert doctor(project).troubles == []  # which also loads the SDKs, outside the time limit
    rigs["aws"].inject("hang-before", "availability", times=None)
    began = time.monotonic()
    report = doctor(project, seconds=2)
    assert time.monotonic() - began < 6
    assert report.having("unknown") == {("aws", "permission"), ("aws", "image"), ("aws", "network")}
    assert "no answer within 2s" in report.text("image", "unknown")
    assert "in gcp" in report.text("quota", "passed") and not report.having("failed")


def test_a_backends_jump_host(rigs, stack, tmp_path):
    with SshHost(tmp_path / "gate") as gate, socket.socket() as closed:
        project = stack(rigs["gcp"], backend={"proxy_jump": gate.config(host_key=gate.host_key)})
        assert "jump host 127.0.0.1" in doctor(project).text("login", "passed")
        closed.bind(("127.0.0.1", 0))
        project.config["backends"]["gcp"]["proxy_jump"]["port"] = closed.getsockname()[1]
        assert "Connection refused" in doctor(project).text("login", "failed")


@pytest.mark.root
def test_a_deployed_stack(rigs, stack, tmp_path):
    aws = rigs["aws"]
    with CloudHosts(aws, tmp_path / "machines") as hosts:
        aws.set_quota(aws.region, aws.cpu_type.name, 1)
        project = stack(aws, fleet={"nodes": 1}, jobs={}, volumes={"data": volume(aws, size="10GB")})
        unreadable = aws.inject("deny", "GetConsoleOutput", times=None)
        project.up()
        changes, [machine], [disk] = aws.changes(), aws.machines(), aws.disks()
        assert ("pool-0", "host-key") in doctor(project).having("unknown")

        unreadable.release()
        report = doctor(project)
        assert report.troubles == []  # although its node has used up the quota
        assert report.having("passed") >= {("pool-0", "host-key"), ("aws", "volume")}
        assert machine.host_keys == [hosts.hosts[machine.id].host_key]

        machine.host_keys = [new_key(tmp_path / "other")]
        aws.remove_disk(disk)
        assert doctor(project).having("failed") == {("pool-0", "host-key"), ("aws", "volume")}

        aws.caller = "210987654321"
        assert "the credentials lead to 210987654321" in doctor(project).text("login", "failed")
        assert aws.changes() == changes
