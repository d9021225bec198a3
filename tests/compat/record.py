"""Records a stack of the current format: `scripts/isolated python -m tests.compat.record`, as root.

Run it once for each new format. The folders of earlier formats stay as their releases wrote them.
"""

import json
import shutil
import tempfile
from pathlib import Path

from gpufleet.resources.base import FORMAT
from tests.compat.replaying import ReplayingAws
from tests.rigs.cloud import write_catalog
from tests.rigs.cloud_hosts import CloudHosts
from tests.rigs.engine import Project

CONFIG = {
    "catalog": "catalog",
    "budget": 20,
    "fleets": {
        "train": {"nodes": 2, "placement": "cluster", "resources": {"gpu": "H100:1"}, "tags": {"team": "ml"}},
        "pool": {"nodes": "0..2", "resources": {"gpu": "L4"}, "spot_policy": "spot"},
    },
    "volumes": {"data": {"backend": "aws", "region": "us-east-1", "size": "10GB"}},
    "jobs": {
        "pair": {"nodes": 2, "commands": ["sleep 600"], "resources": {"gpu": 1}, "retry": True},
        "single": {
            "commands": ["cd /mnt", "sleep 600"],
            "env": {"RATE": "0.5", "TOKEN": "${{ secrets.TOKEN }}"},
            "resources": {"gpu": "L4:1", "memory": "1GB.."},
            "volumes": ["data:/mnt"],
            "revision": 3,
        },
    },
}


def record(scratch, fixture):
    with (
        ReplayingAws() as aws,
        CloudHosts(aws, scratch / "machines") as machines,
        Project(scratch, env=aws.env()) as project,
    ):
        project.config = {"backends": {"aws": aws.backend_config()}, **CONFIG}
        write_catalog(project.root / "catalog", aws)
        project.set_secret("secrets.TOKEN", "not-a-real-token")
        project.up()
        project.up()
        fixture.mkdir()
        shutil.copy(project.stack_file, fixture / "stack.yaml")
        export = json.loads(project.pulumi("stack", "export"))
        for resource in export["deployment"]["resources"]:
            for key in ("sourcePosition", "stackTrace"):  # paths of the machine that recorded it
                resource.pop(key, None)
        (fixture / "export.json").write_text(json.dumps(export, indent=1) + "\n")
        for host in machines.hosts.values():  # the test has no hosts, and so makes the calls for silent ones
            host.stop()
        project.preview()
        (fixture / "cloud.json").write_text(json.dumps(aws.heard, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder), Path(__file__).with_name(f"format-{FORMAT}"))
