"""Why a task stopped, and whether it waits for a retry, under today's supervisors and each release's."""

import subprocess

import pytest

from gpufleet.hosts import bundle
from gpufleet.model.requirements import Retry
from gpufleet.model.tasks import Upload
from tests.compat.releases import RELEASES, MissingRelease, Release
from tests.rigs.processes import wait_until
from tests.shim.hosts import HOLDER, OWNER, Driver, task

pytestmark = pytest.mark.slow
ALWAYS = Retry(("error", "interruption"), 3600)


@pytest.fixture(scope="module", params=[None, *RELEASES], ids=lambda commit: (commit or "current")[:7])
def source(request, tmp_path_factory):
    """The shim to install, and so the code of the supervisors."""
    if request.param is None:
        return bundle.shim_source()
    try:
        release = Release(request.param, tmp_path_factory.mktemp("release") / "code")
    except MissingRelease as missing:
        pytest.skip(str(missing))
    return bundle.pack({path.stem: path.read_text() for path in release.package.glob("shim/*.py")})


@pytest.fixture
def host(new_host, source):
    host = new_host()
    Driver(host.transport, source).install(HOLDER)
    return host


def test_a_stop_names_its_first_cause(host):
    until_asked = "until [ -e ~/.gpufleet/tasks/late.*/stop ]; do sleep 0.02; done"
    late = f"trap 'echo saving; {until_asked}; exit' TERM; sleep 60 & wait"
    tasks = [
        task("asked", "sleep 60"),
        task("done", "true"),
        task("late", late, max_duration=1),
        task("limit", "sleep 60", max_duration=1, retry=ALWAYS),
    ]
    host.send(*tasks)
    host.await_log("late", "saving")
    for name in ("done", "limit"):
        host.log(name, follow=True)
    report = host.stop(OWNER, [each.id for each in tasks])
    assert [(t.id, t.state, t.stopped_by, t.starts) for t in report.tasks] == [
        ("asked", "stopped", "deploy", 1),
        ("done", "done", None, 1),
        ("late", "stopped", "max_duration", 1),
        ("limit", "stopped", "max_duration", 1),
    ]


@pytest.mark.root
def test_a_stop_that_finds_no_room_for_its_request_is_still_the_deploys(new_host, source):
    host = new_host()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m,nr_inodes=100", "none", host.home], check=True)
    try:
        Driver(host.transport, source).install(HOLDER)
        fill = "i=0; while touch ~/filler$((i += 1)) 2>/dev/null; do :; done"
        host.start(
            task("a", "trap 'rm ~/filler*; exit' TERM", "echo up", fill, "echo full", "sleep 60 & wait")
        )
        host.await_log("a", "full")
        (report,) = host.stop(OWNER, ["a"]).tasks
        assert (report.state, report.stopped_by) == ("stopped", "deploy")
        assert not (host.task_folder("a") / "stop").exists()
        host.uninstall(HOLDER)
    finally:
        subprocess.run(["umount", "--lazy", host.home], check=True)


@pytest.mark.parametrize("uploads", [(), (Upload("never-sent", "file"),)], ids=["exits", "cannot-start"])
def test_a_crash_loop_is_retrying_from_its_first_pause_until_it_is_stopped(host, uploads):
    host.start(task("a", "false", retry=ALWAYS, uploads=uploads))
    seen = []

    def is_pausing():
        seen.append(host.report("a"))
        return seen[-1].reason.startswith("will retry")

    wait_until(is_pausing, "the first pause")
    assert (seen[-1].state, seen[-1].retrying) == ("starting", True)
    assert not any(report.retrying for report in seen if report.state == "running")
    (report,) = host.stop(OWNER, ["a"]).tasks
    assert not report.active and not report.retrying


def test_after_a_reboot_a_job_is_retrying_until_it_runs_again(host):
    assert not host.start(task("a", "echo up", "sleep 60", retry=ALWAYS)).retrying
    host.await_log("a", "up")
    host.power_off()
    report = host.report("a")
    assert (report.state, report.retrying, report.starts) == ("starting", True, 1)
    host.install(HOLDER)
    wait_until(lambda: host.report("a").state == "running", "the second attempt")
    report = host.report("a")
    assert (report.retrying, report.starts) == (False, 2)


def test_a_stop_by_the_user_is_theirs_and_ends_all_restarts(host):
    host.send(task("down", "sleep 60", retry=ALWAYS))
    host.power_off()
    host.stop(OWNER, ["down"], by="user")
    host.send(task("pausing", "false", restart_always=True), task("up", "sleep 60", retry=ALWAYS))
    wait_until(lambda: host.report("pausing").retrying, "the first pause")
    tasks = host.stop(OWNER, ["pausing", "up"], by="user").tasks
    assert [(t.state, t.stopped_by) for t in tasks] == [("stopped", "user")] * 3
