"""What sampling costs a host whose 8 GPUs each have a job. The vendor's tool is not counted.

Two daemons run side by side with 8 tasks each, which on one of the hosts hold no GPU and so are not sampled.
"""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from benchmarks.report import Row
from benchmarks.shim_memory import cpu_seconds
from gpufleet.model.gpu_use import UtilizationPolicy
from gpufleet.shim import usage, usage_history
from gpufleet.shim.usage_history import SAMPLE_SECONDS, Reading
from tests.rigs.gpus import FakeGpus
from tests.shim.hosts import HOLDER, LocalHost, task

GPUS, SECONDS, TARGET_LOAD = 8, 90, 0.005
NAMES = [f"job-{gpu}" for gpu in range(GPUS)]
A_WEEK = UtilizationPolicy(10, 7 * 24 * 3600)


def _start_jobs(host: LocalHost, with_gpus: bool) -> None:
    FakeGpus(host.bin, GPUS, islands=2)
    host.install(HOLDER)
    for gpu, name in enumerate(NAMES):
        gpus = (gpu,) if with_gpus else ()
        host.start(task(name, "sleep 3600", blocks=(gpu,), gpus=gpus, utilization_policy=A_WEEK))
    host.await_states(**dict.fromkeys(NAMES, "running"))
    host.kill(host.daemon_pid())


def _fill_histories(host: LocalHost) -> None:
    """Gives each task the largest history that there is, in which each sample was lower than the last."""
    for gpu, name in enumerate(NAMES):
        attempt = usage.attempt_of(json.loads((host.task_folder(name) / "status.json").read_text()))
        history, now = usage_history.EMPTY, usage.clock()
        for percent in range(100, 0, -1):
            readings, at = {gpu: Reading(percent, 70_000)}, round(now - (percent - 1) * SAMPLE_SECONDS, 2)
            history = usage_history.with_sample(history, attempt, readings, at)
        usage.write(host.task_folder(name), history)


def _samples(host: LocalHost) -> int:
    return sum(usage.read(host.task_folder(name))["count"] for name in NAMES)


def run() -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(LocalHost(Path(folder, "sampled"))) as sampled,
        closing(LocalHost(Path(folder, "plain"))) as plain,
    ):
        _start_jobs(plain, with_gpus=False)
        _start_jobs(sampled, with_gpus=True)
        _fill_histories(sampled)
        for host in (sampled, plain):
            host.install(HOLDER)
        time.sleep(SAMPLE_SECONDS / 2)  # for what a daemon does only as it starts
        pids = [sampled.daemon_pid(), plain.daemon_pid()]
        earlier, before = _samples(sampled), [cpu_seconds([pid]) for pid in pids]
        time.sleep(SECONDS)
        load, other = ((cpu_seconds([pid]) - was) / SECONDS for pid, was in zip(pids, before, strict=True))
        taken = _samples(sampled) - earlier
        if taken < GPUS * (SECONDS // SAMPLE_SECONDS - 1):
            raise RuntimeError(f"the daemon took only {taken} known samples")
        size = max((sampled.task_folder(name) / "usage").stat().st_size for name in NAMES)
    yield Row(
        f"Sampling {GPUS} GPUs with a job each, every {SAMPLE_SECONDS} s: added load",
        f"{load - other:.3%} of a core",
        f"the whole daemon: {load:.3%}, and {other:.3%} with no samples",
        f"under {TARGET_LOAD:.1%}",
        load - other < TARGET_LOAD,
    )
    yield Row("Sampling: the full history of one GPU", f"{size:,} bytes")
