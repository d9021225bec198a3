"""OpenTofu with its AWS provider, pointed at the AWS emulator."""

import json
import os
import subprocess
from pathlib import Path

from benchmarks import stacks
from benchmarks.install_peers import AWS_PROVIDER_VERSION, OPENTOFU
from benchmarks.peers.emulator import PeersRig

_SKIPPED = ("credentials_validation", "metadata_api_check", "requesting_account_id")


def launch_and_plan(nodes: int) -> tuple[stacks.Launched, float]:
    """Times an apply with all nodes in parallel, its best case, and then a plan with no change."""
    with PeersRig() as rig, stacks.scratch() as home:
        _write_project(rig, home, nodes)
        env = {**rig.env(), "HOME": str(home), "PATH": os.defpath}

        def tofu(*args: str) -> None:
            command = [str(OPENTOFU / "bin/tofu"), *args, "-no-color", "-input=false"]
            done = subprocess.run(command, cwd=home, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr

        tofu("init")
        at_once = f"-parallelism={nodes}"
        launched = stacks.watch_launch(rig, nodes, lambda: tofu("apply", "-auto-approve", at_once))
        return launched, stacks.seconds(lambda: tofu("plan", "-detailed-exitcode", at_once))


def _write_project(rig: PeersRig, home: Path, nodes: int) -> None:
    source = {"source": "registry.terraform.io/hashicorp/aws", "version": AWS_PROVIDER_VERSION}
    instances = {
        "count": nodes,
        "ami": rig.images[-1].id,
        "instance_type": rig.gpu_type.name,
        "availability_zone": rig.zones[0],
    }
    project = {
        "terraform": {"required_providers": {"aws": source}},
        "provider": {"aws": {"region": rig.region, **{f"skip_{check}": True for check in _SKIPPED}}},
        "resource": {"aws_instance": {"bench": instances}},
    }
    (home / "main.tf.json").write_text(json.dumps(project))
    mirror = json.dumps(str(OPENTOFU / "plugins"))
    (home / ".tofurc").write_text(
        f"provider_installation {{\n  filesystem_mirror {{ path = {mirror} }}\n}}\n"
    )
