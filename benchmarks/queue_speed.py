"""How busy a host's queue keeps its GPUs with no deploy, beside Slurm on the same jobs."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import slurm
from benchmarks.report import NOT_RUN, Row
from tests.rigs.gpus import FakeGpus
from tests.shim.hosts import HOLDER, LocalHost, array, queue

GPUS, JOBS, SECONDS = 8, 56, 5
TARGET_BUSY = 0.95


@dataclass(frozen=True)
class Usage:
    busy: float  # the part of the GPUs' time, from the first job's start to the last one's
    gap: float  # the mean seconds from a job's end to the next one's start


def _commands(stamps: Path) -> list[str]:
    """Returns jobs that note their start and end.

    They last 4.5 to 5.5 seconds, so that a scheduler with a period of a second is neither lucky nor unlucky.
    """
    lengths = (SECONDS - 0.5 + number * 0.618 % 1 for number in range(JOBS))
    return [f"t=$(date +%s.%N); sleep {each:.3f}; echo $t $(date +%s.%N) >> {stamps}" for each in lengths]


def _usage(stamps: Path) -> Usage:
    runs = [tuple(map(float, line.split())) for line in stamps.read_text().splitlines()]
    if len(runs) != JOBS:
        raise RuntimeError(f"{len(runs)} of {JOBS} jobs ran")
    starts, ends = sorted(start for start, _ in runs), sorted(end for _, end in runs)
    first, last = starts[0], starts[-1]  # the queue is empty after that
    busy = sum(min(end, last) - start for start, end in runs)
    gaps = [start - end for start, end in zip(starts[GPUS:], ends, strict=False)]
    return Usage(busy / (GPUS * (last - first)), statistics.mean(gaps))


def _on_the_shim(folder: Path) -> Usage:
    host, stamps = LocalHost(folder), folder / "shim-stamps"
    FakeGpus(host.bin, GPUS, islands=2)
    arrays = [array([f"job-{number}"], command) for number, command in enumerate(_commands(stamps))]
    stamps.touch()
    try:
        host.install(HOLDER)
        host.send(queue=queue(*arrays, blocks=GPUS, gpus=True))
        deadline = time.monotonic() + JOBS * SECONDS
        while len(stamps.read_text().splitlines()) < JOBS and time.monotonic() < deadline:
            time.sleep(1)
    finally:
        host.uninstall(HOLDER)
    return _usage(stamps)


def _on_slurm(folder: Path) -> Usage:
    slurm.run_jobs(_commands(folder / "slurm-stamps"), GPUS)
    return _usage(folder / "slurm-stamps")


def run() -> Iterator[Row]:
    case, peer = f"Queue of {SECONDS}-second jobs on {GPUS} GPUs", None
    with tempfile.TemporaryDirectory() as folder:
        ours = _on_the_shim(Path(folder))
        try:
            peer = _on_slurm(Path(folder))
        except slurm.SlurmUnavailable as reason:
            yield Row(f"{case}: Slurm", f"{NOT_RUN}{reason}")
    yield Row(
        f"{case}: GPUs busy",
        f"{ours.busy:.1%}",
        f"Slurm: {peer.busy:.1%}" if peer else "",
        f"≥ {TARGET_BUSY:.0%}",
        ours.busy >= TARGET_BUSY,
    )
    beside = (f"Slurm: {peer.gap * 1000:.0f} ms", "≤ 1x", ours.gap <= peer.gap) if peer else ("", "", None)
    yield Row(f"{case}: one's end to the next one's start", f"{ours.gap * 1000:.0f} ms", *beside)
