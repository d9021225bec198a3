"""What the shim costs a host: its memory and its idle time on a core, with no queue and with a long one."""

import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.report import Row
from gpufleet.model.queues import Queue
from tests.rigs.gpus import FakeGpus
from tests.rigs.processes import wait_until
from tests.shim.hosts import HOLDER, OWNER, LocalHost, array, queue, task

GPUS, QUEUED, FINISHED = 8, 10_000, 2_000
TARGET_MIB, QUEUE_TARGET_MIB, TARGET_LOAD = 25, 40, 0.01
IDLE_SECONDS = 60  # so that it takes in one health check


def _resident_mib(pid: int) -> float:
    return int(re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def cpu_seconds(pids: Sequence[int]) -> float:
    threads = [path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat")]
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def _idle_load(pids: Sequence[int]) -> float:
    before = cpu_seconds(pids)
    time.sleep(IDLE_SECONDS)
    return (cpu_seconds(pids) - before) / IDLE_SECONDS


def _sweep() -> Queue:
    """Returns members that end at once, and then enough long ones to fill the GPUs and leave QUEUED."""
    quick = array([f"quick-{number}" for number in range(FINISHED)], "echo $NAME $(date +%s.%N) >> ~/stamps")
    long = array([f"sweep-{number}" for number in range(GPUS + QUEUED)], "sleep 3600")
    values = {"LR": "0.0001", "DSTACK_RUN_NAME": "sweep[LR=0.0001]", "DSTACK_JOB_ID": "0123456789ab-" * 3}
    entries = tuple(replace(entry, env={**entry.env, **values}) for entry in long.entries)
    return queue(quick, replace(long, entries=entries), blocks=GPUS, gpus=True)


def _rows_without_queue(host: LocalHost) -> Iterator[Row]:
    wait_until((host.state / "health.json").exists, "the first health check")
    host.finish(task("past", "true", gpus=(0,)))
    idle = _resident_mib(host.daemon_pid())
    target = f"under {TARGET_MIB} MiB"
    yield Row("Idle shim, 8 GPUs: resident memory", f"{idle:.1f} MiB", target=target, met=idle < TARGET_MIB)
    host.start(task("present", "sleep 600", gpus=(0,)))
    supervisor = _resident_mib(host.supervisor_pid("present"))
    yield Row("Supervisor of one running job: resident memory", f"{supervisor:.1f} MiB")
    host.remove(OWNER, ["present"])


def _rows_with_queue(host: LocalHost) -> Iterator[Row]:
    case, sweep = f"{QUEUED:,} queued and {FINISHED:,} finished members", _sweep()
    began = time.monotonic()
    host.send(queue=sweep)
    yield Row(f"{case}: delivering them", f"{time.monotonic() - began:.2f} s")
    while not any(host.state.glob(f"tasks/sweep-{GPUS - 1}.*")):
        if time.monotonic() - began > FINISHED:
            raise TimeoutError("the queue does not move")
        time.sleep(2)
    stamps = sorted(float(line.split()[1]) for line in (host.home / "stamps").read_text().splitlines())
    count = FINISHED // 10
    first, last = ((part[-1] - part[0]) / count * 1000 for part in (stamps[:count], stamps[-count:]))
    yield Row(f"{case}: time per start, last {count}", f"{last:.0f} ms", f"first {count}: {first:.0f} ms")
    pids = [host.daemon_pid(), host.dispatcher_pid()]
    load, mib = _idle_load(pids), sum(map(_resident_mib, pids))
    target = f"under {QUEUE_TARGET_MIB} MiB"
    yield Row(f"{case}: resident memory", f"{mib:.1f} MiB", target=target, met=mib < QUEUE_TARGET_MIB)
    target = f"under {TARGET_LOAD:.0%}"
    yield Row(f"{case}: idle load", f"{load:.2%} of a core", target=target, met=load < TARGET_LOAD)


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        host = LocalHost(Path(folder))
        FakeGpus(host.bin, GPUS, islands=2)
        try:
            host.install(HOLDER)
            yield from _rows_without_queue(host)
            yield from _rows_with_queue(host)
        finally:
            host.uninstall(HOLDER)
