"""Reads Alibaba's GPU cluster trace (cluster-trace-gpu-v2023) as hosts and jobs, and writes files to plan."""

import csv
import json
import random
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

import yaml

from gpufleet.model.desired import Job
from gpufleet.model.hardware import Gpu, Shape
from gpufleet.model.placement import Host
from gpufleet.model.requirements import Requirements, Span
from gpufleet.scheduler.blocks import block_count

JOB_LISTS = ("default", "gpuspec33", "multigpu50")
_GPU_MEMORY_MIB = 16384  # the trace gives none, and no job asks for any


@dataclass(frozen=True)
class Case:
    """The hosts and jobs of one benchmark."""

    hosts: tuple[Host, ...]
    jobs: tuple[Job, ...]  # in the order of submission

    def flexible(self) -> "Case":
        """Returns the case with `blocks: flexible` on its hosts, in place of `auto`."""
        hosts = (replace(h, blocks=block_count(h.shape, "flexible"), flexible=True) for h in self.hosts)
        return Case(tuple(hosts), self.jobs)


def cluster(data: Path, job_list: str, hosts: int, demand: float) -> Case:
    """Returns a seeded sample of the hosts, and jobs that ask for `demand` times their GPUs."""
    sample = tuple(_host(row) for row in _shuffled(data / "trace/openb_node_list_gpu_node.csv")[:hosts])
    wanted = demand * sum(len(host.shape.gpus) for host in sample)
    jobs: list[Job] = []
    for row in cycle(_job_rows(data, job_list)):
        if wanted <= 0:
            break
        jobs.append(_job(row, len(jobs)))
        wanted -= int(row["num_gpu"])
    return Case(sample, tuple(jobs))


def sample_jobs(data: Path, job_list: str, count: int) -> tuple[Job, ...]:
    """Returns a seeded sample of a job list."""
    return tuple(_job(row, number) for number, row in enumerate(_job_rows(data, job_list)[:count]))


def batch(data: Path, count: int, seed: int, longest: float) -> dict[Job, int]:
    """Returns a seeded sample of the GPU jobs that ran for at most `longest`, each with its seconds."""
    rows = [row for row in _job_rows(data, "default") if row["scheduled_time"] and int(row["num_gpu"])]
    timed = [(row, int(row["deletion_time"]) - int(row["scheduled_time"])) for row in rows]
    sample = random.Random(seed).sample([pair for pair in timed if 0 < pair[1] <= longest], count)
    return {_job(row, number): seconds for number, (row, seconds) in enumerate(sample)}


def job_keys(jobs: Iterable[Job]) -> dict[str, object]:
    """Returns the jobs as a stack file has them."""
    return {job.name: {"commands": ["true"], "resources": _resources(job.requirements)} for job in jobs}


def write_case(case: Case, folder: Path) -> tuple[Path, Path]:
    """Writes the case as a stack file and an inventory, and returns their paths."""
    stack, inventory = folder / "Pulumi.trace.yaml", folder / "inventory.json"
    stack.write_text(yaml.safe_dump({"config": {"gpufleet:jobs": job_keys(case.jobs)}}))
    inventory.write_text(json.dumps([_entry(host) for host in case.hosts]))
    return stack, inventory


def _shuffled(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    random.Random(0).shuffle(rows)
    return rows


def _job_rows(data: Path, job_list: str) -> list[dict[str, str]]:
    return _shuffled(data / f"trace/openb_pod_list_{job_list}.csv")


def _host(row: dict[str, str]) -> Host:
    gpus = tuple(Gpu("nvidia", row["model"], _GPU_MEMORY_MIB, index) for index in range(int(row["gpu"])))
    shape = Shape(int(row["cpu_milli"]) // 1000, int(row["memory_mib"]), gpus)
    return Host(row["sn"], "inventory", shape, block_count(shape, "auto"))


def _job(row: dict[str, str], number: int) -> Job:
    """Returns the job of a row. A fraction of one GPU counts as the whole GPU."""
    models = tuple(sorted(set(row["gpu_spec"].split("|")))) if row.get("gpu_spec") else None
    requirements = Requirements(
        cpus=Span(max(1, -(-int(row["cpu_milli"]) // 1000))),
        memory_mib=Span(max(1, int(row["memory_mib"]))),
        gpu_count=Span(int(row["num_gpu"])),
        gpu_names=models,
    )
    return Job(f"job-{number}", requirements)


def _resources(wanted: Requirements) -> dict[str, object]:
    gpu = {
        "count": f"{wanted.gpu_count.min}..",
        **({"name": list(wanted.gpu_names)} if wanted.gpu_names else {}),
    }
    return {"cpu": f"{wanted.cpus.min}..", "memory": f"{wanted.memory_mib.min}MB..", "gpu": gpu}


def _entry(host: Host) -> dict[str, object]:
    shape = host.shape
    gpus = [{"name": gpu.name, "memory_mib": gpu.memory_mib} for gpu in shape.gpus]
    return {
        "name": host.name,
        "cpus": shape.cpus,
        "memory_mib": shape.memory_mib,
        "gpus": gpus,
        "blocks": "flexible" if host.flexible else "auto",
    }
