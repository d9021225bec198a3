"""Records stacks as a release deploys them. It needs root.

    scripts/isolated python -m tests.compat.record COMMIT [STACK...]

Each stack goes to COMMIT/STACK/ beside this file, and one that is there stays as it is.
"""

import argparse
import base64
import json
import re
import shutil
import tempfile
import zlib
from contextlib import ExitStack
from pathlib import Path

from tests.compat.releases import REPOSITORY, Release
from tests.compat.replaying import EMULATORS
from tests.rigs.cloud import write_catalog
from tests.rigs.cloud_hosts import CloudHosts
from tests.rigs.engine import Project
from tests.rigs.gpus import FakeGpus
from tests.rigs.sshd import SshHost

SMALL = {"cpu": "1..", "memory": "64MB.."}
YEAR_2100 = 4102444800  # so that no recorded reservation expires

COMPONENTS = """\
import pulumi

from pulumi_gpufleet import Deployment, Fleet, Scheduler

train = Fleet(
    "train",
    {"nodes": 2, "placement": "cluster", "resources": {"gpu": "H100:1"}},
    backends={"aws": {"regions": ["us-east-1"]}},
    catalog="catalog",
    budget=20,
)
token = pulumi.Output.secret("not-a-real-token")
pair = {"nodes": 2, "commands": ["sleep 600"], "env": {"TOKEN": token}, "resources": {"gpu": 1}}
work = Scheduler("work", fleets=[train], jobs={"pair": pair})

team = pulumi.ComponentResource("mine:index:Team", "team")
serve = {"commands": ["sleep 600"], "resources": {"gpu": 1, "memory": "1GB.."}, "volumes": ["data:/mnt"]}
west = Deployment(
    "west",
    {
        "backends": {"aws": {"regions": ["us-west-2"]}},
        "catalog": "catalog",
        "fleets": {"pool": {"nodes": 1, "resources": {"gpu": "L4"}}},
        "volumes": {"data": {"backend": "aws", "region": "us-west-2", "size": "10GB"}},
        "jobs": {"serve": serve},
    },
    opts=pulumi.ResourceOptions(parent=team),
)

pulumi.export("fleets", {"train": {"nodes": train.nodes}, "pool": west.fleets["pool"]})
pulumi.export("jobs", {"pair": work.jobs["pair"], "serve": west.jobs["serve"]})
pulumi.export("volumes", west.volumes)
pulumi.export("hourly_cost", [train.hourly_cost, west.hourly_cost])
"""


def aws_stack(project, enter, aws):
    """Returns a stack with every kind of resource, as in format-1/."""
    project.config.update(
        budget=20,
        fleets={
            "train": {
                "nodes": 2,
                "placement": "cluster",
                "resources": {"gpu": "H100:1"},
                "tags": {"team": "ml"},
            },
            "pool": {"nodes": "0..2", "resources": {"gpu": "L4"}, "spot_policy": "spot"},
        },
        volumes={"data": {"backend": "aws", "region": aws.region, "size": "10GB"}},
        jobs={
            "pair": {"nodes": 2, "commands": ["sleep 600"], "resources": {"gpu": 1}, "retry": True},
            "single": {
                "commands": ["cd /mnt", "sleep 600"],
                "env": {"RATE": "0.5", "TOKEN": "${{ secrets.TOKEN }}"},
                "resources": {"gpu": "L4:1", "memory": "1GB.."},
                "volumes": ["data:/mnt"],
                "revision": 3,
            },
        },
    )
    project.set_secret("secrets.TOKEN", "not-a-real-token")


def ssh_and_reservation(project, enter, aws):
    """Returns a stack with both, since a replay's hosts are unreachable, which stops an SSH-only `up`."""
    gate, first, second = (
        # No other test listens on these addresses, so nothing answers in a replay.
        enter(SshHost(project.folder / f"host-{number}", f"127.60.0.{number}", 2222, user=user))
        for number, user in enumerate(("jump", "lab", "lab"), 1)
    )
    second.authorize(Path(f"{first.key_file}.pub").read_text())
    FakeGpus(first.bin, 2)
    FakeGpus(second.bin, 1)
    jump = {"hostname": gate.address, "port": 2222, "user": "jump", "ssh_key": "${{ secrets.GATE_KEY }}"}
    hosts = [first.address, {"hostname": second.address, "host_key": second.host_key, "blocks": 1}]
    login = {"user": "lab", "port": 2222, "ssh_key": "${{ secrets.LAB_KEY }}", "proxy_jump": jump}
    reservation = aws.add_reservation(ends_at=YEAR_2100)
    in_lab = {"fleets": ["lab"], "resources": {**SMALL, "gpu": "H100:1"}}
    project.config.update(
        fleets={
            "lab": {"blocks": 2, "env": {"SITE": "lab"}, "ssh_config": {**login, "hosts": hosts}},
            "reserved": {"nodes": 2, "resources": {"gpu": "L4:1"}, "reservation": reservation.id},
        },
        jobs={
            "lab-running": {"commands": ["sleep 600"], **in_lab},
            "lab-done": {"commands": ["true"], **in_lab},
            "lab-failed": {"commands": ["exit 3"], **in_lab},
            "reserved-running": {"commands": ["sleep 600"], "resources": {**SMALL, "gpu": "L4:1"}},
        },
    )
    project.set_secret("secrets.GATE_KEY", gate.key_file.read_text())
    project.set_secret("secrets.LAB_KEY", first.key_file.read_text())
    return [gate, first, second]


def components(project, enter, aws):
    """Returns a stack of components. ShimDeploy is in test_upgrade.py, since its host must answer."""
    project.config = {}
    (project.root / "__main__.py").write_text(COMPONENTS)


def gcp_and_azure(project, enter, gcp, azure):
    """Returns a stack with a cluster, a volume, jobs and a reserved node on each cloud."""
    fleets, volumes, jobs = {}, {}, {}
    for rig in (gcp, azure):
        name = rig.backend
        fleets[name] = {
            "backends": [name],
            "nodes": 3,
            "placement": "cluster",
            "blocks": 2,
            "resources": {"gpu": "H100:8"},
            "tags": {"team": "ml"},
        }
        fleets[f"{name}-reserved"] = {
            "backends": [name],
            "nodes": 1,
            "shim": False,
            "resources": {"gpu": rig.gpu_type.gpu_name},
            "reservation": rig.add_reservation(ends_at=YEAR_2100).id,
        }
        volumes[f"{name}-data"] = {"backend": name, "region": rig.region, "size": "20GB"}
        half = {"fleets": [name], "resources": {**SMALL, "gpu": 4}}
        jobs[f"{name}-pair"] = {
            "commands": ["sleep 600"],
            "nodes": 2,
            "fleets": [name],
            "resources": {"gpu": 8},
        }
        jobs[f"{name}-done"] = {"commands": ["true"], **half}
        jobs[f"{name}-keeper"] = {"commands": ["sleep 600"], "volumes": [f"{name}-data:/mnt"], **half}
    project.config.update(fleets=fleets, volumes=volumes, jobs=jobs)


# Each function fills in a project, and returns the SSH hosts that it started.
STACKS = {
    "aws": (aws_stack, ["aws"]),
    "ssh-and-reservation": (ssh_and_reservation, ["aws"]),
    "components": (components, ["aws"]),
    "gcp-and-azure": (gcp_and_azure, ["gcp", "azure"]),
}


def record(release, stack, scratch):
    """Deploys a stack, and returns a folder with what a replay needs."""
    fill_in, backends = STACKS[stack]
    draft = scratch / "fixture"
    with ExitStack() as exits:
        enter = exits.enter_context
        rigs = [enter(EMULATORS[backend]()) for backend in backends]
        machines = [enter(CloudHosts(rig, scratch / rig.backend)) for rig in rigs]
        config = {"backends": {rig.backend: rig.backend_config() for rig in rigs}, "catalog": "catalog"}
        env = {key: value for rig in rigs for key, value in rig.env().items()}
        project = enter(Project(scratch / "stack", config, env=env))
        write_catalog(project.root / "catalog", *rigs)
        own_hosts = fill_in(project, enter, *rigs) or []
        with release.running(project):
            project.up()
            assert project.up().steps == {}  # it notes the jobs that have ended
            export = json.loads(project.pulumi("stack", "export"))
            # A replay has no hosts, and so makes the calls for silent ones.
            for host in [*own_hosts, *(host for cloud in machines for host in cloud.hosts.values())]:
                host.stop()
            for rig in rigs:
                rig.heard.clear()
            project.preview("--refresh")
        revealed = json.loads(project.pulumi("stack", "export", "--show-secrets"))

        shutil.copytree(project.root / "catalog", draft / "catalog")
        shutil.copy(project.stack_file, draft / "stack.yaml")
        shutil.copy(project.root / "__main__.py", draft / "program.txt")
        (draft / "export.json").write_text(without_source_positions(export))
        for rig in rigs:
            (draft / f"{rig.backend}.json").write_text(json.dumps(rig.heard, indent=1, sort_keys=True) + "\n")

    written = unpacked("".join(file.read_text() for file in draft.rglob("*.*")))
    assert "PRIVATE KEY" not in written
    with_secrets = written + unpacked(without_source_positions(revealed))
    for folder in (scratch.parent, REPOSITORY):
        assert str(folder) not in with_secrets, f"the fixture names {folder}"
    return draft


def without_source_positions(export):
    """Returns an export's text without the paths that Pulumi notes of the machine that deployed it."""
    for resource in export["deployment"]["resources"]:
        for key in ("sourcePosition", "stackTrace"):
            resource.pop(key, None)
    return json.dumps(export, indent=1) + "\n"


def unpacked(text):
    """Returns the text with its compressed props spelled out."""
    return re.sub(r"zlib:([\w+/=]+)", lambda prop: zlib.decompress(base64.b64decode(prop[1])).decode(), text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("stacks", nargs="*", metavar="stack", help=f"by default all of: {', '.join(STACKS)}")
    given = parser.parse_args()
    if unknown := set(given.stacks) - set(STACKS):
        parser.error(f"there is no stack {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder:
        release = Release(given.commit, Path(folder, "release"))
        for stack in given.stacks or STACKS:
            fixture = Path(__file__).parent / given.commit[:7] / stack
            if fixture.exists():
                print(f"{stack} is recorded already, and stays as it is")
            else:
                shutil.copytree(record(release, stack, Path(folder, stack)), fixture)
                print(f"{stack} is recorded")


if __name__ == "__main__":
    main()
