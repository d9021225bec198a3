"""Calls that start or stop many tasks at once."""

import os
import subprocess
from dataclasses import replace

import pytest

from gpufleet.model.queues import Block, Flexible, Layout
from gpufleet.model.tasks import Share, Upload
from tests.rigs.gpus import FakeGpus
from tests.shim.hosts import HOLDER, OWNER, task, with_files

pytestmark = pytest.mark.slow


def reader(folder, name, **options):
    """Returns a task that prints its own uploaded file."""
    (folder / name).write_text(f"file of {name}")
    return with_files(task(name, "cat note", uploads=(Upload(str(folder / name), "note"),), **options))


def unpinned(name, cpus, memory_mib, blocks=(), owner=OWNER):
    return replace(task(name, "sleep 60", owner=owner), share=Share(blocks, (), (), memory_mib, False, cpus))


def test_two_stacks_that_planned_at_once_get_no_more_than_the_host_has(host):
    host.start(unpinned("first", 3, 600))
    late = [unpinned(*each, owner="b") for each in [("large", 1, 401), ("wide", 2, 1), ("rest", 1, 400)]]
    flexible = host.deliver("b", late, layout=Layout((Block((), ()),), flexible=Flexible(4, 1000)))
    host.remove("b", ["rest"])
    assert flexible.refused.keys() == {"large", "wide"}
    assert "other jobs have taken the CPUs or memory" in flexible.refused["large"]

    late = [unpinned(f"block-{number}", 0, 250, (number,), "b") for number in range(2)]
    equal = host.deliver("b", late, layout=Layout((Block((), ()),) * 4, 250))
    host.remove("b", ["block-0"])
    assert equal.refused.keys() == {"block-1"}


def test_each_task_gets_its_own_files_and_a_refusal_stops_no_other(host, tmp_path):
    batch = [
        task("a", "sleep 60", blocks=(0,)),
        reader(tmp_path, "clash", blocks=(0,)),
        reader(tmp_path, "b"),
        reader(tmp_path, "no-gpu", gpus=(9,)),
        reader(tmp_path, "whole", whole_host=True),
        reader(tmp_path, "c"),
    ]
    first = host.send(*batch)
    assert {name: reply for name, reply in first.items() if isinstance(reply, str)} == {
        "clash": "job clash cannot start: block 0 is held by job a",
        "no-gpu": "job no-gpu was given GPU 9, but the host has 0 GPUs",
        "whole": "job whole cannot have the whole host: job a is on it",
    }
    assert first["a"].state == "running"
    assert [host.log(name, follow=True) for name in "bc"] == ["file of b", "file of c"]
    again = host.send(*batch)
    assert [(again[name].state, again[name].starts) for name in "abc"] == [
        ("running", 1),
        ("done", 1),
        ("done", 1),
    ]
    assert [report.id for report in host.observe().tasks] == ["a", "b", "c"]
    assert host.send() == {}


def test_the_gpus_are_listed_once_and_another_shims_claim_refuses_only_its_task(two_shims):
    other, host = two_shims(gpus=4)
    other.start(task("theirs", "sleep 60", owner="stack-b", gpus=(1,)))
    host.kill(host.daemon_pid())  # its health checks list them too
    (host.bin / "nvidia-smi").rename(host.bin / "real-smi")
    (host.bin / "real-smi.d").symlink_to("nvidia-smi.d")  # it finds its answers by its own name
    host.add_tool("nvidia-smi", 'echo "$1" >> ~/queries; exec real-smi "$@"')
    replies = host.send(*(task(f"t{gpu}", "sleep 60", gpus=(gpu,)) for gpu in range(4)))
    assert "GPU 1 is held through another shim" in replies.pop("t1")
    assert [report.state for report in replies.values()] == ["running"] * 3
    assert (host.home / "queries").read_text().count("compute_cap") == 1  # the first query of each listing


def test_a_job_starts_beside_one_with_its_block_number_from_before_an_edit(new_host):
    host = new_host()
    FakeGpus(host.bin, 8)
    host.install(HOLDER)
    host.start(task("old", "sleep 60", blocks=(1,), gpus=(1,)))
    assert host.start(task("new", "sleep 60", blocks=(1,), gpus=(4, 5, 6, 7))).state == "running"


@pytest.mark.root
def test_files_that_do_not_fit_on_the_disk_refuse_only_their_task(new_host, tmp_path):
    host = new_host()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", host.home], check=True)
    try:
        host.install(HOLDER)
        (tmp_path / "huge").write_bytes(os.urandom(3 << 20))
        huge = with_files(task("huge", "true", uploads=(Upload(str(tmp_path / "huge"), "huge"),)))
        replies = host.send(huge, reader(tmp_path, "small"))
        assert "that disk is full" in replies["huge"]
        assert host.log("small", follow=True) == "file of small"
        host.uninstall(HOLDER)
    finally:
        subprocess.run(["umount", "--lazy", host.home], check=True)


def test_vacating_signals_all_at_once_and_keeps_records_and_logs(own_host):
    host = own_host

    def partner(name, other):
        """Returns a task that can end in good order only once the other has been signalled too."""
        save = f"touch ~/{name}; until [ -e ~/{other} ]; do sleep 0.02; done; echo saved; exit"
        return task(name, f"trap '{save}' TERM; echo up; sleep 60 & wait", stop_duration=20)

    host.finish(task("ended", "true"))
    host.send(partner("a", "b"), partner("b", "a"), task("c", "sleep 60", owner="stack-b"))
    for name in "ab":
        host.await_log(name, "up")
    assert [(t.id, t.state, t.stopped_by) for t in host.vacate(OWNER).tasks] == [
        ("a", "stopped", "deploy"),
        ("b", "stopped", "deploy"),
        ("c", "running", None),
        ("ended", "done", None),
    ]
    assert [host.log(name) for name in "ab"] == ["up\nsaved\n"] * 2
    assert [t.state for t in host.vacate().tasks] == ["stopped", "stopped", "stopped", "done"]


def test_a_host_with_no_shim_is_vacated_without_a_trace(new_host):
    host = new_host()
    report = host.vacate()
    assert (report.shim_version, report.tasks, os.listdir(host.home)) == (None, (), [])


def test_a_stop_that_does_not_wait_returns_while_the_job_winds_down(host):
    save = "echo saving; until [ -e ~/go ]; do sleep 0.02; done; exit"
    host.start(task("a", f"trap '{save}' TERM; echo up; sleep 60 & wait"))
    host.await_log("a", "up")
    assert [t.state for t in host.stop(OWNER, ["a"], wait=False).tasks] == ["running"]
    host.await_log("a", "saving")
    (host.home / "go").touch()
    assert [t.state for t in host.stop(OWNER, ["a"]).tasks] == ["stopped"]
