"""The daemon's samples and `utilization_policy`, on a real shim that samples a hundred times as often."""

import json
import subprocess
from contextlib import closing
from dataclasses import replace

import pytest

from gpufleet.hosts.following import follow_reports
from gpufleet.model.gpu_use import UtilizationPolicy
from gpufleet.shim import sampler, usage
from gpufleet.shim.folder import Folder
from tests.rigs.containers import IMAGE
from tests.rigs.gpus import FakeGpus
from tests.rigs.processes import wait_until
from tests.shim.hosts import HOLDER, OWNER, Driver, array, queue, task, variant
from tests.shim.test_causes import ALWAYS, source  # noqa: F401

pytestmark = pytest.mark.slow
POLICY = UtilizationPolicy(10, 1)
SAVES = ("trap 'echo saved; exit' TERM", "echo up", "sleep 60 & wait")


def install_quick_shim(host):
    variant(host, usage_history="SAMPLE_SECONDS = 0.1\n").install(HOLDER)


def with_gpus(host, *percents):
    gpus = FakeGpus(host.bin, len(percents))
    for index, percent in enumerate(percents):
        gpus.use(index, percent, 1000 + index)
    return gpus


def await_samples(host, name, more):
    """Waits until a task's file has that many more known samples than now."""
    folder = host.task_folder(name)
    wanted = usage.read(folder)["count"] + more
    wait_until(lambda: usage.read(folder)["count"] >= wanted, f"samples of {name}")


def await_end(host, name):
    host.log(name, follow=True)
    return host.report(name)


def test_a_policy_that_is_added_later_ends_a_job_gracefully_under_any_supervisor(new_host, source):  # noqa: F811
    host = new_host()
    with_gpus(host, 90, 9)
    Driver(host.transport, source).install(HOLDER)
    job = task("a", *SAVES, gpus=(0, 1), retry=ALWAYS)
    host.start(job)
    host.await_log("a", "up")
    install_quick_shim(host)
    host.start(replace(job, program=replace(job.program, utilization_policy=POLICY)))
    await_end(host, "a")
    (report,) = host.stop(OWNER, ["a"], by="user").tasks
    assert (report.state, report.stopped_by, report.starts) == ("stopped", "utilization_policy", 1)
    assert report.reason == "GPU 1 stayed below the 10% of its utilization_policy for 1 s"
    assert (report.mean_utilization, host.log("a")) == (49.5, "up\nsaved\n")
    assert report.started_at + 1 <= report.found_underused_at <= report.ended_at


def test_a_policy_spares_what_is_busy_or_unknown_and_a_queue_goes_on_after_it(new_host):
    host = new_host()
    with_gpus(host, 10, None, 0)
    install_quick_shim(host)
    shares = {"busy": (0,), "unknown": (1,)}
    host.send(
        *(
            task(name, *SAVES, blocks=gpus, gpus=gpus, utilization_policy=POLICY)
            for name, gpus in shares.items()
        ),
        task("cpu", *SAVES, blocks=(9,), utilization_policy=POLICY),
        queue=queue(array("ab", *SAVES, utilization_policy=POLICY), blocks=3, gpus=True),
    )
    host.await_states(a="stopped", b="stopped")
    report = host.observe()
    assert {t.id: (t.state, t.stopped_by, t.mean_utilization) for t in report.tasks} == {
        "busy": ("running", None, 10),
        "unknown": ("running", None, None),
        "cpu": ("running", None, None),
        **dict.fromkeys("ab", ("stopped", "utilization_policy", 0)),
    }
    seen = {each.id: [(g.gpu, g.percent, g.memory_mib, g.trend) for g in each.gpus] for each in report.usage}
    assert seen == {"busy": [(0, 10, 1000, (10,))], "unknown": [(1, None, 1001, (None,))]}
    reasons = {t.id: t.reason for t in variant(host, usage="_FIRST_READING_SECONDS = 1\n").observe().tasks}
    assert [reasons[name] for name in ("busy", "unknown", "cpu")] == [
        "",
        "its utilization_policy has no reading of GPU 1",
        "it has no GPU for its utilization_policy to watch",
    ]


def test_a_history_outlasts_damage_and_its_daemon_and_its_samples_wake_no_follower(new_host):
    host = new_host()
    gpus = with_gpus(host, 100)
    install_quick_shim(host)
    host.start(task("a", *SAVES, gpus=(0,)))
    await_samples(host, "a", 5)
    gpus.use(0, 0, 0)
    host.kill(host.daemon_pid())
    install_quick_shim(host)
    await_samples(host, "a", 2)
    folder = host.task_folder("a")
    total = usage.read(folder)["total"]
    (folder / "usage").write_bytes((folder / "usage").read_bytes().replace(b'"total":', b'"total":9'))
    with closing(follow_reports(host.transport)) as probes:
        for _ in ("the report", "its queues"):
            assert next(probes).report.tasks[0].state == "running"
        await_samples(host, "a", 12)
        assert usage.read(folder)["total"] == total >= 500
        host.stop(OWNER, ["a"])
        (ended,) = next(probes).report.tasks
    assert ended.state == "stopped" and 0 < ended.mean_utilization < 100


def test_no_tool_is_asked_for_a_job_that_has_no_gpu_or_does_not_run_yet(new_host):
    host = new_host()
    with_gpus(host, 0, 0)
    tool = host.bin / "nvidia-smi"
    tool.write_text(tool.read_text().replace("\n", '\necho "$1" >> ~/asked\n', 1))
    for runtime in ("docker", "podman"):
        host.add_tool(runtime, 'case "$*" in pull*) exec sleep 60;; *inspect*) exit 1;; esac')
    install_quick_shim(host)
    host.send(task("cpu", *SAVES), task("pulls", "true", gpus=(0,), image=IMAGE, utilization_policy=POLICY))
    host.finish(task("clock", "sleep 1.5"))
    assert host.report("pulls").reason == f"pulling {IMAGE}"
    assert "utilization.gpu" not in (host.home / "asked").read_text()
    host.start(task("a", *SAVES, gpus=(1,)))
    wait_until(lambda: "utilization.gpu" in (host.home / "asked").read_text(), "a sample")


def test_a_tool_that_has_lost_a_gpu_or_hangs_gives_no_reading(new_host, monkeypatch):
    host = new_host()
    FakeGpus(host.bin, 2, "amd")
    host.install(HOLDER)
    host.kill(host.daemon_pid())
    host.start(task("a", *SAVES, gpus=(0,)))
    monkeypatch.setenv("PATH", f"{host.bin}:/bin")
    sampling = sampler.Sampler(Folder(host.state))

    def sample_with(script):
        host.add_tool("amd-smi", script)
        sampling.sample()
        return usage.read(host.task_folder("a"))["gpus"]["0"]["recent"][-1][1]

    def metrics(*percents):
        entries = [{"gpu": gpu, "usage": {"gfx_activity": {"value": p}}} for gpu, p in enumerate(percents)]
        return f"echo '{json.dumps(entries)}'"

    assert [sample_with(script) for script in (metrics(70, 0), metrics(0), "exit 1")] == [70, None, None]
    with monkeypatch.context() as impatient:
        impatient.setattr(sampler, "TOOL_SECONDS", 0.05)
        assert sample_with("exec sleep 60") is None
    assert sample_with(metrics(70, 0)) is None  # it is not asked again so soon
    assert host.report("a").mean_utilization == 70


def test_a_gpu_with_no_uuid_never_gets_the_reading_of_one_that_took_its_index(new_host, monkeypatch):
    host = new_host()
    host.add_tool("nvidia-smi", "for n in 0 1; do echo NVIDIA L4, 23034, N/A, 550.54, $n; done")
    host.install(HOLDER)
    host.kill(host.daemon_pid())
    host.start(task("a", *SAVES, gpus=(0,)))
    monkeypatch.setenv("PATH", f"{host.bin}:/bin")
    for answer in ("0, N/A, 90, 1\n1, N/A, 0, 1", "0, N/A, 0, 1"):
        host.add_tool("nvidia-smi", f"echo '{answer}'")
        sampler.Sampler(Folder(host.state)).sample()
    assert [sample[1] for sample in usage.read(host.task_folder("a"))["gpus"]["0"]["recent"]][-2:] == [
        90,
        None,
    ]


@pytest.mark.root
def test_a_policy_ends_a_job_on_a_full_disk(new_host):
    host = new_host()
    with_gpus(host, 0)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "none", host.home], check=True)
    try:
        install_quick_shim(host)
        fill = "while :; do cat /dev/zero >> ~/filler 2>/dev/null || sleep 0.2; done"
        host.start(task("a", fill, gpus=(0,), utilization_policy=POLICY))
        assert await_end(host, "a").stopped_by == "utilization_policy"
    finally:
        host.power_off()
        subprocess.run(["umount", "--lazy", host.home], check=True)
