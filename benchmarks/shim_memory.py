"""What the shim costs a host: the memory of its daemon and of a job's supervisor."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.report import Row
from tests.rigs.gpus import FakeGpus
from tests.rigs.processes import wait_until
from tests.shim.hosts import HOLDER, LocalHost, task

TARGET_MIB = 25


def _resident_mib(pid: int) -> float:
    return int(re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        host = LocalHost(Path(folder))
        FakeGpus(host.bin, 8, islands=2)
        try:
            host.install(HOLDER)
            wait_until((host.state / "health.json").exists, "the first health check")
            host.finish(task("past", "true", gpus=(0,)))
            idle = _resident_mib(host.daemon_pid())
            host.start(task("present", "sleep 600", gpus=(0,)))
            supervisor = _resident_mib(host.supervisor_pid("present"))
        finally:
            host.uninstall(HOLDER)
    yield Row(
        "Idle shim, 8 GPUs: resident memory",
        f"{idle:.1f} MiB",
        target=f"under {TARGET_MIB} MiB",
        met=idle < TARGET_MIB,
    )
    yield Row("Supervisor of one running job: resident memory", f"{supervisor:.1f} MiB")
