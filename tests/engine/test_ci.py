"""A stack's life in CI: the example workflows' own commands, on runners that share only an S3 bucket."""

import re
import shutil
import subprocess

import boto3
import pytest

from tests.engine.stories import alive, sleeper, starts, text_of
from tests.engine.test_ci_workflows import GITLAB, github_script
from tests.rigs.aws.moto import Moto
from tests.rigs.cloud import write_catalog
from tests.rigs.engine import STACK
from tests.rigs.sshd import SshHost


def run(runner, *lines):
    runner.write_config()
    done = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", "\n".join(lines)],
        cwd=runner.root,
        env={**runner.env, "STACK": STACK},
        capture_output=True,
        text=True,
    )
    comment = runner.root / "cost.md"
    text = comment.read_text() if comment.exists() else done.stdout
    assert done.returncode == 0, text + done.stderr
    return text


def changes(comment):
    return dict(re.findall(r"^\| `(.*?)` \| (.*?) \|", comment, re.MULTILINE))


def stored(s3):
    return {item["Key"]: item["ETag"] for item in s3.list_objects_v2(Bucket="state")["Contents"]}


@pytest.mark.root
@pytest.mark.real_engine
def test_a_second_checkout_continues_the_stack_from_s3(aws, aws_hosts, new_project, tmp_path, enter):
    moto, host = enter(Moto()), enter(SshHost(tmp_path / "host"))
    s3 = boto3.client("s3", "us-east-1", endpoint_url=moto.url)
    s3.create_bucket(Bucket="state")
    backend = f"s3://state?region=us-east-1&s3ForcePathStyle=true&endpoint={moto.url}"

    login = {"hostname": host.address, "port": host.port, "user": host.user}
    jobs = {
        "reader": sleeper(tmp_path, "reader", fleets=["lab"], files=["code:code"]),
        "trainer": sleeper(tmp_path, "trainer", gpu="L4:1"),
    }
    jobs["reader"]["commands"].insert(0, f"cp code/note {tmp_path}/note")
    config = {
        "backends": {"aws": {"regions": [aws.region]}},
        "catalog": "prices",
        "outputs": "summary",
        "fleets": {
            "lab": {"ssh_config": {"hosts": [login], "ssh_key": "${{ secrets.LAB_KEY }}"}},
            "pool": {"nodes": 1, "resources": {"gpu": "L4:1"}},
        },
        "jobs": jobs,
    }
    first = new_project("first", config, env=aws.env(), backend=backend)
    write_catalog(first.root / "prices", aws)
    (first.root / "code").mkdir()
    (first.root / "code/note").write_text("uploaded")
    key = host.key_file.read_text()
    first.set_secret("secrets.LAB_KEY", key)
    host.key_file.unlink()

    comment = run(first, *GITLAB["preview"]["script"])
    assert comment.startswith("### Hourly cost: $0.00/h to $0.80/h (+$0.80/h)\n")
    assert changes(comment) == {"pool-0": "buy", "reader": "start", "trainer": "start"}
    (first.root / "cost.md").unlink()
    first.up()
    pids = {name: starts(tmp_path, name) for name in jobs}
    assert text_of(tmp_path / "note") == "uploaded"

    # A checkout has new times and modes, and nothing of the first runner is left.
    second = new_project("other/depth", config, env=aws.env(), backend=backend)
    shutil.copytree(first.root, second.root, copy_function=shutil.copyfile, dirs_exist_ok=True)
    (second.root / "code/note").chmod(0o664)
    shutil.rmtree(first.folder)
    calls = aws.changes()
    deployed = run(second, github_script("deploy", "up"))
    assert re.search(r"Resources:\n +\d+ unchanged\n\nDuration", deployed), deployed
    assert aws.changes() == calls
    assert all(starts(tmp_path, name) == pid and alive(*pid) for name, pid in pids.items())

    config["fleets"]["pool"]["resources"]["gpu"] = "H100:1"
    jobs["reader"]["revision"] = "2"
    del jobs["trainer"]
    before = stored(s3)
    comment = run(second, github_script("preview", "preview"))
    assert comment.startswith("### Hourly cost: $0.80/h to $4.00/h (+$3.20/h)\n")
    assert re.search(r"` \| release \| `g6.xlarge.* -\$0.80/h", comment), comment
    assert re.search(r"` \| buy \| `p5.4xlarge.* \+\$4.00/h", comment), comment
    assert "may cost is $4.00/h. It was $0.80/h." in comment and "`its revision changed`" in comment
    assert changes(comment).items() >= {"reader": "restart", "trainer": "stop"}.items()
    assert stored(s3) == before and aws.changes() == calls, "a preview needs no right to write"
    state = b"".join(s3.get_object(Bucket="state", Key=name)["Body"].read() for name in before)
    assert key.splitlines()[2] not in state.decode() + comment + deployed

    second.destroy()
    assert aws.everything() == []
    assert not any(alive(*pid) for pid in pids.values()) and not (host.home / ".gpufleet").exists()
