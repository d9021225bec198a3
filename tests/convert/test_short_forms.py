"""Short forms and defaults, from what is written to the planners' records."""

from pathlib import Path

import pytest

from gpufleet.convert import desired_state_of, programs_of, resolve_fleet_envs
from gpufleet.model.access import Hop, Route
from gpufleet.model.cloud import Network
from gpufleet.model.desired import CloudFleet, HostFleet, OwnHost, Timeouts, Volume, VolumeUse
from gpufleet.model.requirements import Filters, Requirements, Retry, Span
from gpufleet.model.tasks import Bind, Port, Program, Upload
from gpufleet.spec import Login, SpecError, parse_stack
from tests.spec.stacks import cloud_fleet, job, program, stack, with_fleet, with_job

GB = 1024


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ({}, {"cpus": Span(2), "memory_mib": Span(8 * GB), "disk_gb": Span(100), "gpu_count": Span()}),
        ({"cpu": 4}, {"cpus": Span(4, 4), "defaulted": ("memory", "disk")}),
        ({"cpu": " 2 .. 8 "}, {"cpus": Span(2, 8)}),
        ({"cpu": "ARM"}, {"cpus": Span(2), "arch": "arm", "defaulted": ("cpu", "memory", "disk")}),
        ({"cpu": "x86:..8"}, {"cpus": Span(None, 8), "arch": "x86"}),
        ({"cpu": {"min": 4}}, {"cpus": Span(4)}),
        ({"cpu": {"arch": "arm", "count": {"max": 8.0}}}, {"cpus": Span(None, 8), "arch": "arm"}),
        ({"memory": 16}, {"memory_mib": Span(16 * GB, 16 * GB)}),
        ({"memory": "512mb..1.5 GiB"}, {"memory_mib": Span(512, 1536)}),
        ({"memory": "1..2TB"}, {"memory_mib": Span(GB, 2 * GB * GB)}),
        ({"disk": {"size": "1TB.."}}, {"disk_gb": Span(1024), "defaulted": ("cpu", "memory")}),
        ({"gpu": 0}, {"gpu_count": Span(0, 0)}),
        ({"gpu": "0..8"}, {"gpu_count": Span(0, 8)}),
        ({"gpu": "24GB.."}, {"gpu_count": Span(1), "gpu_memory_mib": Span(24 * GB)}),
        ({"gpu": "a10g, L4"}, {"gpu_names": ("a10g", "L4"), "gpu_count": Span(1)}),
        ({"gpu": "2..4:80GB:A100:NVIDIA"}, {"gpu_count": Span(2, 4), "gpu_vendor": "nvidia"}),
        ({"gpu": "tt:n300"}, {"gpu_vendor": "tenstorrent", "gpu_names": ("n300",)}),
        ({"gpu": "tpu-v5litepod-8"}, {"gpu_names": ("v5litepod-8",)}),
        ({"gpu": {"total_memory": "160GB.."}}, {"gpu_total_memory_mib": Span(160 * GB)}),
        ({"gpu": {"compute_capability": 7.5}}, {"compute_capability": (7, 5)}),
        ({"gpu": {"compute_capability": [8.0, 6.0]}}, {"compute_capability": (8, 6)}),
        ({"gpu": {"compute_capability": 9}}, {"compute_capability": (9, 0)}),
    ],
)
def test_resources(resources, expected):
    found = job(resources=resources).requirements
    assert {name: getattr(found, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        (2, (2, 2, 2)),
        ("1..", (1, 1, None)),
        ("..4", (0, 0, 4)),
        ({"min": 1, "target": "2", "max": 3.0}, (1, 2, 3)),
        ({"target": 2}, (0, 2, None)),
    ],
)
def test_nodes(nodes, expected):
    fleet = cloud_fleet(nodes=nodes)
    assert (fleet.min, fleet.target, fleet.max) == expected


@pytest.mark.parametrize(
    ("written", "seconds"),
    [(90, 90), ("0s", 0), ("1h30m", 5400), ("2 w", 1209600), (True, 259200)]
    + [(never, None) for never in ("off", False, -1, -1.0, "-1")],
)
def test_idle_duration(written, seconds):
    assert cloud_fleet(idle_duration=written).idle_duration == seconds


def test_defaults_are_those_of_the_records():
    assert cloud_fleet() == CloudFleet("f", 1, 1, 1, Requirements(), Filters(spot_policy="on-demand"))
    assert program() == Program(commands=("run",))
    assert job().filters == Filters()
    assert desired_state_of(stack()).timeouts == Timeouts()
    assert desired_state_of(stack()).volumes[0] == Volume("data", "aws", "r", size_gb=1)


def test_filters():
    fleet = cloud_fleet(backends=["AWS", "vultr"], regions=[], reservation=["b", "a"], max_price="2.5")
    assert fleet.filters == Filters(("aws",), (), None, None, "on-demand", 2.5, ("b", "a"))


def test_retry():
    assert job(retry="no").retry is None
    assert job(retry=True).retry == Retry(("no-capacity", "interruption", "error"), 3600)
    assert program(retry={"on_events": "error", "duration": "5m"}).retry == Retry(("error",), 300)


def test_numbers_that_arrive_as_floats_are_whole_again():
    spec = stack(
        fleets={"f": {"blocks": 4.0, "ssh_config": {"port": 2222.0, "hosts": ["h"]}}},
        volumes={"v": {"backend": "aws", "region": "r", "size": 100.0}},
        budget="250",
        **with_job(commands=[4.0], env={"N": 4.0, "ON": True}, ports=[8080.0], user=1000.0),
    )
    wants, runs = desired_state_of(spec), programs_of(spec, {}, "/")["j"]
    host = wants.host_fleets[0].hosts[0]
    assert repr((host.blocks, host.route.target.port, wants.volumes[0].size_gb)) == "(4, 2222, 100)"
    assert (runs.commands, runs.env, runs.user) == (("4",), {"N": "4", "ON": "true"}, "1000")
    assert (repr(runs.ports[0].container), wants.budget) == ("8080", 250)


def test_hosts_inherit_from_their_fleet_and_jumps_from_nothing():
    own = {
        "hostname": "b",
        "ssh_key": "${{ secrets.A }}",
        "host_key": "b ssh-ed25519 AAAAbb c",
        "proxy_jump": "in",
    }
    config = {"user": "u", "port": 23, "identity_file": "k", "proxy_jump": "j@out:24"}
    spec = stack(**with_fleet(ssh_config={**config, "hosts": ["a", own, "root@[::1]:25"]}))
    where, key = "fleets.f.ssh_config", Path("/project/k")
    outer, inner = Login(f"{where}.proxy_jump", "out", "j", 24), Login(f"{where}.hosts[1].proxy_jump", "in")
    assert list(spec.host_logins("f")) == [
        Login(f"{where}.hosts[0]", "a", "u", 23, key, jump=outer),
        Login(f"{where}.hosts[1]", "b", "u", 23, None, "secret-a", "ssh-ed25519 AAAAbb", inner),
        Login(f"{where}.hosts[2]", "::1", "root", 25, key, jump=outer),
    ]


def test_routes_come_from_the_resolver():
    spec = stack(
        backends={"aws": {"proxy_jump": "gate"}},
        fleets={
            "f": {"ssh_config": {"hosts": "a", "network": "10.0.0.7/24"}},
            "g": {"local": True, "blocks": 2},
        },
    )
    wants = desired_state_of(spec, lambda login: Route(Hop(login.hostname.upper(), "me")))
    assert wants.accounts[0].jump == Hop("GATE", "me")
    assert wants.host_fleets == (
        HostFleet("f", (OwnHost(Route(Hop("A", "me"))),), network="10.0.0.0/24"),
        HostFleet("g", (OwnHost(Route(), 2),)),
    )


@pytest.mark.parametrize(
    "backend",
    [
        {"regions": ["r"], "network": ["s"]},
        {"regions": "r", "network": {"subnets": ["s"]}},
        {"network": {"r": ["s"]}},
        {"network": {"r": {"subnets": "s"}}},
    ],
)
def test_existing_networks(backend):
    (account,) = desired_state_of(stack(backends={"aws": backend})).accounts
    assert (account.regions, account.networks) == (("r",), {"r": Network(("s",))})


def test_accounts():
    backends = {"aws": {"image": "ami-1"}, "Azure": {"subscription_id": "s"}, "gcp": {"network": "managed"}}
    aws, azure, gcp = desired_state_of(stack(backends=backends)).accounts
    assert (aws.images, aws.managed_network, aws.networks) == ({"*": "ami-1"}, False, None)
    assert (azure.options, azure.managed_network, gcp.managed_network) == (
        {"subscription_id": "s"},
        True,
        True,
    )


def test_mounts_and_ports():
    keys = {
        "nodes": 2,
        "volumes": [
            "data-${{ dstack.node_rank }}:/a/",
            {"name": ["data", "data-0"], "path": "/b", "read_only": True},
            "/host:/c:ro",
            {"instance_path": "/opt", "path": "/d", "optional": True},
        ],
        "ports": [1, "2:3", "*:4", {"local_port": 5, "container_port": 6}],
    }
    assert job(**keys).volumes == (
        VolumeUse("/a", (("data-0",), ("data-1",))),
        VolumeUse("/b", (("data", "data-0"),) * 2, True),
    )
    assert program(**keys).binds == (Bind("/c", "/host", read_only=True), Bind("/d", "/opt", optional=True))
    assert program(**keys).ports == (Port(1), Port(3, 2), Port(4), Port(6, 5))
    assert job(**keys, image="ubuntu").host_ports == (2, 5)
    assert job(**keys).host_ports == (1, 3, 4, 6)  # a process listens on the host itself


def test_fleets_and_instances():
    instances = ["a", {"hostname": "b"}, {"fleet": "f", "instance": 0}]
    spec = stack(**with_fleet(local=True), **with_job(fleets=["team/f"], instances=instances))
    (found,) = desired_state_of(spec).jobs
    assert (found.fleets, found.instances) == (("f",), ("a", "b", "f-0"))


def test_references_resolve_once():
    env = ["HOME", "EMPTY=", "URL=x=${{secrets.A}}/${{ env.HOME }}", "TEXT=$${{ secrets.A }}"]
    login = {"username": "${{ env.URL }}", "password": "${{ env.PASS }}"}
    runs = program({"HOME": "${{ secrets.B }}", "PASS": "p"}, env=env, image="i", registry_auth=login)
    url = "x=secret-a/${{ secrets.B }}"
    assert runs.env == {"HOME": "${{ secrets.B }}", "EMPTY": "", "URL": url, "TEXT": "${{ secrets.A }}"}
    assert runs.registry_auth == (url, "p")


def test_commands_stay_text():
    runs = program(commands=["a ${{ run.args }}", "echo '${{ matrix.os }}' ${X}"], entrypoint="env 'A=b c'")
    assert runs.commands == ("a ", "echo '${{ matrix.os }}' ${X}")
    assert runs.entrypoint == ("env", "A=b c")


def test_unset_variables_are_listed_together():
    with pytest.raises(SpecError) as caught:
        program(env=["ONE", "TWO"])
    assert [error.split(":")[0] for error in caught.value.errors] == ["jobs.j.env.ONE", "jobs.j.env.TWO"]


def test_fleet_variables():
    def env(*items):
        return resolve_fleet_envs(stack(**with_fleet(local=True, env=list(items))), {"B": "b"})["f"]

    assert env("A=${{ secrets.A }}", "B").values == {"A": "secret-a", "B": "b"}
    assert env("A=${{ secrets.A }}", "B").fingerprint == env().fingerprint == ""
    assert env("C=1", "B").fingerprint == env("C=1").fingerprint != env("C=2").fingerprint


def test_paths_start_from_the_file_that_holds_them(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/My Task.dstack.yml").write_text(
        "type: task\nimage: i\nfiles: [./a]\nrepos: ['..:/code']"
    )
    spec = parse_stack({"include": '["sub/My Task.dstack.yml"]', "catalog": "../prices"}, tmp_path)
    assert spec.catalog == tmp_path.parent / "prices"
    uploads = programs_of(spec, {}, tmp_path / "sub")["my-task"].uploads
    assert uploads == (Upload("..", "/code", repo=True), Upload("a", "a"))


def test_former_names_and_what_to_do_on_drift():
    fleets = {
        "a": {"nodes": 1, "renamed_from": "old-a", "on_drift": "Replace-Idle"},
        "b": {"local": True, "renamed_from": "old-b"},
        "c": {"ssh_config": {"hosts": "h"}, "renamed_from": "old-c"},
    }
    spec = stack(outputs="summary", fleets=fleets, **with_job(renamed_from="a"))
    desired = desired_state_of(spec)
    entries = (*desired.cloud_fleets, *desired.host_fleets, *desired.jobs)
    assert [entry.renamed_from for entry in entries] == ["old-a", "old-b", "old-c", "a"]
    assert (spec.outputs, desired.cloud_fleets[0].on_drift) == ("summary", "replace-idle")
    assert (stack().outputs, cloud_fleet().on_drift, cloud_fleet().renamed_from) == ("full", "keep", None)
