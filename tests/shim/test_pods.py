"""A container's boot, and the shim inside it. One pod, of an awkward image, serves most of these."""

import os
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from gpufleet.clouds.container_boot import boot_command
from gpufleet.hosts import task_ssh
from gpufleet.hosts.connect import open_transport
from gpufleet.hosts.downloads import download
from gpufleet.hosts.errors import HostError, KeyRefused
from gpufleet.hosts.job_ports import _log_in
from gpufleet.hosts.ssh import keys
from gpufleet.model.access import Hop, Route, stack_key
from gpufleet.model.cloud import Container, Device
from gpufleet.model.node_settings import Startup
from gpufleet.model.tasks import Bind, DevEnvironment, Upload, VolumeMount
from gpufleet.shim import fabric, pod
from tests.rigs.cloud_user import CloudUser, public_key
from tests.rigs.container_hosts import IMAGE, WORKING_DIR, ContainerHosts
from tests.rigs.processes import wait_until
from tests.rigs.runpod import RunpodRig
from tests.shim import hosts
from tests.shim.hosts import HOLDER, OWNER, Driver

pytestmark = [pytest.mark.slow, pytest.mark.root]

AWKWARD = "two\nlines, 'quotes\" $(reboot) `id` \\ ü"
KEY = stack_key("0123456789ab")


@pytest.fixture(scope="module")
def node(docker, shared_registry, tmp_path_factory):
    """A pod with a shim and a volume. Its image's variables and settings would break sshd, apt and Python."""
    with ExitStack() as exits:
        rig = exits.enter_context(RunpodRig())
        exits.enter_context(patch.dict(os.environ, rig.env()))
        exits.callback(shared_registry.reset)
        pods = exits.enter_context(
            ContainerHosts(rig, docker, shared_registry, tmp_path_factory.mktemp("pods"))
        )
        files = {
            "/opt/conda/lib/libz.so.1": "no library",
            "/opt/conda/bin/python3": "#!/bin/sh\necho conda; exit 1\n",
            "/etc/ssh/sshd_config": "Port 2222\nPermitRootLogin no\n",
            "/etc/shadow": "root:!:1::::::\n",
            "/root/.bashrc": "exit 1\n",
            "/data/shipped": "the image's\n",
            f"{WORKING_DIR}/config": "the image's\n",
        }
        variables = ("LD_LIBRARY_PATH=/opt/conda/lib", "PYTHONHOME=/opt/conda", f"ODD={AWKWARD}", "a.b=c")
        pods.push(*variables, files=files, bare=True, User="nobody")
        user, private = CloudUser(rig, rig.connect()), keys.new_private_key()
        disk = user.disk()
        (machine,) = user.boot(
            container=Container(IMAGE), disks=(disk.ref,), public_key=keys.public_key(private)
        )
        pods.await_boots()
        route = Route(Hop(machine.public_ip, machine.user, machine.ssh_port, KEY))
        transport = exits.enter_context(open_transport(route, {KEY: private}))
        shim = Driver(transport)
        shim.install(HOLDER, Startup("", "", 60))
        (attachment,) = user.attachments(disk)
        shim.mount(VolumeMount(OWNER, "data", attachment.device))
        wait_until(lambda: shim.observe().startup.state == "done", "the start-up")
        yield SimpleNamespace(
            shim=shim,
            transport=transport,
            keyring={KEY: private},
            pods=pods,
            id=machine.ref.id,
            volume=pods.volume(disk.ref.id),
            run=lambda script: pods.run(machine.ref.id, script),
        )


def task(name, *commands, **program):
    return hosts.task(name, *commands, gpus=(0,), whole_host=True, memory_mib=50_000, image=IMAGE, **program)


def pulled(node, name, folder):
    result = dict(download(node.transport, OWNER, folder, {name: []}))[name]
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}, result.problems


def test_the_boot_installs_what_is_missing_and_admits_only_the_key(node):
    assert {"openssh-server", "python3"} <= set(node.pods.fetched)
    report = node.shim.observe()
    assert (report.health.level, len(report.facts.shape.gpus), report.has_login) == ("healthy", 1, False)
    route = node.transport.route
    with pytest.raises(KeyRefused):
        open_transport(route, {KEY: keys.new_private_key()})
    with pytest.raises(KeyRefused):
        open_transport(Route(replace(route.target, user=task_ssh.login_name(True, ""))), node.keyring)


def test_a_job_has_the_images_variables_and_folder_and_none_of_the_clouds_secrets(node):
    show = 'printf "%s|" "$ODD" "$PWD" "$HOME" "$LD_LIBRARY_PATH" "$PYTHONHOME" "$CUDA_VISIBLE_DEVICES"'
    said = node.shim.output(task("env", show, "cat $DSTACK_MPI_HOSTFILE", env={"PYTHONHOME": "mine"}))
    assert said == f"{AWKWARD}|{WORKING_DIR}|/root|/opt/conda/lib|mine|0|10.0.0.1 slots=2\n"

    everything = node.shim.output(task("all", entrypoint=("sh", "-c", "cat /proc/[0-9]*/environ; true")))
    assert f"RUNPOD_POD_ID={node.id}" in everything
    assert "rpa_" not in everything and "GPUFLEET_MARK" not in everything
    assert "a.b=c\n" in node.shim.output(task("direct", entrypoint=("env",)))


def test_a_job_with_no_image_has_bash_and_a_folder_of_its_own(node):
    for name in ("one", "two"):
        assert (
            node.shim.output(hosts.task(name, "ls -A", "touch left", "[[ -e left ]] && echo bash"))
            == "bash\n"
        )


def test_process_1_reaps_orphans(node):
    orphan = node.run("sleep 0.1 >/dev/null 2>&1 & echo $!").strip()
    wait_until(lambda: node.run(f"[ -e /proc/{orphan} ] || echo gone"), "the orphan to be reaped")


def test_a_job_finds_its_things_and_the_next_finds_the_images(node, tmp_path):
    (tmp_path / "src").mkdir()
    for name in ("src/config", "src/code", "seed"):
        (tmp_path / name).write_text("mine\n")
    places = {"src": ".", "seed": "/data/in/seed"}
    uploads = [Upload(str(tmp_path / name), path) for name, path in places.items()]
    uploads.append(Upload(str(tmp_path / "seed"), "~/.deep/seed"))
    commands = ("cat config code /data/in/seed ~/.deep/seed", "ls /data", "mkdir out", "echo 1 > out/a")
    binds = (Bind("/data", volume="data"), Bind("ckpt", volume="data"))
    outputs = ("out", "ckpt/last", "absent")
    first = task(
        "first", *commands, "echo 1 > ckpt/last", uploads=tuple(uploads), binds=binds, outputs=outputs
    )
    assert node.shim.output(first) == "mine\n" * 4 + "in\n"

    look = ("ls -A . /data", "cat config", "test ! -e ~/.deep")
    assert node.shim.output(task("second", *look)) == ".:\nconfig\n\n/data:\nshipped\nthe image's\n"
    assert (node.volume / "in/seed").read_text() == "mine\n"
    (node.volume / "last").write_text("2\n")
    assert pulled(node, "first", tmp_path / "pulled") == (
        {"out/a": "1\n", "ckpt/last": "1\n"},
        ["absent: the job has written nothing there"],
    )


def test_another_user_owns_its_folders_and_files_and_writes_to_the_volume(node, tmp_path):
    (tmp_path / "code").write_text("mine\n")
    commands = ("id -u", "id -g", "pwd", "echo more >> code", "touch /mnt/guest $VIRTUAL_ENV/made")
    guest = task(
        "guest",
        *commands,
        'echo "${PATH%%:*}"',
        user="4321",
        working_dir="/app/run",
        virtualenv="/dstack/venv",
        uploads=(Upload(str(tmp_path / "code"), "code"),),
        binds=(Bind("/mnt", volume="data"),),
        outputs=(".",),
    )
    assert node.shim.output(guest) == "4321\n0\n/app/run\n/dstack/venv/bin\n"
    assert (node.volume / "guest").stat().st_uid == 4321
    assert node.run("ls -d /app /dstack /mnt/ /mnt/* 2>/dev/null; true") == "/mnt/\n"
    assert pulled(node, "guest", tmp_path / "pulled") == ({"code": "mine\nmore\n"}, [])


def test_a_volumes_files_outlast_links_that_a_job_leaves_in_its_own_places(node):
    (node.volume / "kept").mkdir()
    commands = ("ln -s /vol made", "ln -s /vol /new/link")
    job = task("links", *commands, working_dir="/new/work", binds=(Bind("/vol", volume="data"),))
    assert node.shim.finish(job).state == "done"
    job = task("parent", "ln -s /vol up", binds=(Bind("/vol", volume="data"),), outputs=("up/kept",))
    assert node.shim.finish(job).state == "done"
    node.run(f"rm {WORKING_DIR}/up; test ! -e /new")
    assert (node.volume / "kept").is_dir()


def test_what_reaches_the_volume_by_an_earlier_jobs_link_stays_there(node, tmp_path):
    node.run(f"ln -s {pod.VOLUME_FOLDER} {WORKING_DIR}/store")
    job = task("unbound", "mkdir store/run", "echo 1 > store/run/a", outputs=("store/run",))
    assert node.shim.finish(job).state == "done"
    node.run(f"rm {WORKING_DIR}/store")
    assert (node.volume / "run/a").read_text() == "1\n"


def test_outputs_that_hold_or_lead_to_each_other_are_kept_and_change_no_volume(node, tmp_path):
    commands = ("mkdir -p vol/steps out/5", "echo 1 > vol/steps/a", "echo 5 > out/5/a", "ln -s out/5 top")
    binds = (Bind("vol", volume="data"),)
    node.shim.output(task("linked", *commands, outputs=("out", "top"), binds=binds))
    assert pulled(node, "linked", tmp_path / "linked") == ({"out/5/a": "5\n", "top/a": "5\n"}, [])

    before = set(node.volume.rglob("*"))
    node.shim.output(task("nested", "true", outputs=(".", "vol/steps"), binds=binds))
    assert set(node.volume.rglob("*")) == before
    assert node.run(f"ls -A {WORKING_DIR}") == "config\n"


@pytest.mark.parametrize(
    ("commands", "program", "reason"),
    [
        ((), {}, "give it `commands` or `entrypoint`"),
        (("true",), {"privileged": True}, "needs `privileged`"),
        (("true",), {"binds": (Bind("/x", "/scratch"),)}, "the host's folder /scratch"),
        (("true",), {"binds": (Bind("/x", volume="data", read_only=True),)}, "volume data read-only"),
        (("true",), {"binds": (Bind("~", volume="data"),)}, "cannot replace /root, since the pod needs"),
        (("true",), {"binds": (Bind("/usr/local", volume="data"),)}, "needs /usr/local/nvidia/bin"),
    ],
)
def test_what_a_pod_cannot_give_fails_the_job_with_the_cause(node, commands, program, reason):
    report = node.shim.finish(task("refused", *commands, **program))
    node.shim.remove(OWNER, ["refused"])
    assert report.state == "failed" and reason in report.reason


def test_a_folder_that_the_cloud_has_not_mounted_is_no_volume(node):
    with pytest.raises(HostError, match="has not mounted volume other at /srv"):
        node.shim.mount(VolumeMount(OWNER, "other", Device(folder="/srv")))


def test_a_dev_environment_can_be_entered_and_its_stop_takes_its_volume_away(node):
    box = task("box", "echo ready", dev_environment=DevEnvironment(), user="daemon", working_dir="/home/box")
    box = replace(box, program=replace(box.program, binds=(Bind("/vol", volume="data"),)))
    node.shim.launch(box)
    node.shim.await_log("box", "ready")
    argv = node.shim.exec_argv(OWNER, "box", ["sh", "-c", "id -un; pwd; echo $PYTHONHOME"])
    assert node.transport.run(argv).stdout == b"daemon\n/home/box\n/opt/conda\n"
    _log_in(node.transport, node.shim.report("box")).close()
    with pytest.raises(HostError, match="job box is using it"):
        node.shim.unmount(OWNER, "data")

    node.shim.stop(OWNER, ["box"])
    assert node.run("ls -d /vol /home/box 2>/dev/null; true") == ""


def test_a_second_boot_on_the_same_disk_fetches_nothing_and_keeps_the_host_key(node, docker):
    fetched = list(node.pods.fetched)
    node.shim.unmount(OWNER, "data")
    assert not node.shim.observe().mounts
    docker.run("restart", node.id)

    def answers():
        try:
            with open_transport(node.transport.route, node.keyring) as transport:
                return Driver(transport).observe()
        except HostError:
            return None

    assert wait_until(answers, "its sshd").holders == (HOLDER,)
    assert node.pods.fetched == fetched and node.run("grep -c ^gpufleet: /etc/passwd") == "1\n"


@pytest.mark.parametrize(
    ("user", "tool", "said"),
    [
        ("worker", None, ["it does not start as root"]),
        ("root", None, ["it has no openssh-server, and no apt-get"]),
        ("root", "apk", ["apk add --no-cache openssh", "openssh-server could not be installed"]),
        ("root", "dnf", ["dnf install -y openssh-server", "openssh-server could not be installed"]),
        ("root", "sshd", ["it has no python3, and no apt-get"]),
    ],
)
def test_a_boot_that_cannot_go_on_says_why_in_its_last_line(docker, tmp_path, user, tool, said):
    if tool:
        (tmp_path / tool).write_text(f'#!/bin/sh\necho {tool} "$@" >&2; exit 1\n')
        (tmp_path / tool).chmod(0o755)
    options = ("--rm", "--network=none", f"--user={user}", f"--volume={tmp_path}:/sbin")
    with pytest.raises(RuntimeError) as failure:
        docker.run("run", *options, docker.image, *boot_command(public_key()))
    text = str(failure.value)
    assert said[0] in text and f"gpufleet: this image can't be a node: {said[-1]}" in text.splitlines()[-1]


def test_a_pod_does_not_wait_for_the_manager_of_its_hosts_switches(folder, monkeypatch):
    monkeypatch.setattr(fabric, "_has_switches", lambda: True)
    monkeypatch.setattr(pod, "IMAGE_FILE", str(folder.path / "image.json"))
    assert "fabricmanager" in fabric.obstacle()
    (folder.path / "image.json").touch()
    assert not fabric.obstacle()
