"""Compares the scheduler with dstack's rule on a real trace and real prices, and times `plan` at scale."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks import trace
from benchmarks.report import Row, data_folder
from gpufleet.clouds.catalog.fetch import load_catalog
from gpufleet.model.desired import Job
from gpufleet.model.hardware import Shape
from gpufleet.model.offers import Offer
from gpufleet.model.placement import NodePool, Problem, Solution
from gpufleet.model.requirements import Requirements
from gpufleet.scheduler.blocks import block_count, blocks_needed
from gpufleet.scheduler.reduction import requested_gpus
from gpufleet.scheduler.solve import solve

ALL_HOSTS = 1213
TOLERANCE = 0.001


def run() -> Iterator[Row]:
    data = data_folder()
    if data is None:
        yield Row("Scheduling", "not run: set GPUFLEET_DATA")
        return
    counts = []
    for hosts in (200, ALL_HOSTS):
        for job_list in trace.JOB_LISTS:
            for demand in (0.8, 1.1):
                counts.append((yield from _placement(data, job_list, hosts, demand)))
    auto_jobs, flexible_jobs = map(sum, zip(*counts, strict=True))
    yield Row(
        f"Jobs placed in all {len(counts)} cases, `flexible`",
        f"{flexible_jobs:,} jobs",
        f"`auto`: {auto_jobs:,} jobs (`flexible` {flexible_jobs / auto_jobs - 1:+.1%})",
        "more jobs",
        flexible_jobs > auto_jobs,
    )
    for backend in ("aws", "gcp", "azure"):
        offers = [offer for offer in load_catalog([backend], data / "catalog").offers if not offer.spot]
        for count in (25, 100, 400):
            yield from _buying(backend, offers, trace.sample_jobs(data, "default", count))
    for demand in (0.8, 1.1):
        for flexible in (False, True):
            yield from _scaling(data, demand, flexible)


def one_at_a_time(jobs: Sequence[Job], hosts: Sequence[Shape], offers: Sequence[Offer]) -> tuple[int, float]:
    """Returns the requested GPUs placed and the hourly cost under dstack's rule, with `blocks: auto`.

    Each job in turn takes the cheapest node with enough free blocks, else the cheapest offer that fits.
    """
    cheapest: dict[Shape, float] = {}
    for offer in sorted(offers, key=lambda offer: offer.price):
        cheapest.setdefault(offer.shape, offer.price)
    kinds = {shape: kind for kind, shape in enumerate(dict.fromkeys([*hosts, *cheapest]))}
    nodes = [(0.0, kinds[shape]) for shape in hosts]
    free = [block_count(shape, "auto") for shape in hosts]
    sizes: dict[Requirements, list[int | None]] = defaultdict(list)
    gpus = 0
    # Jobs with no GPU go last. In the trace's order they would take blocks that GPU jobs need, and the
    # comparison would be of queueing rather than packing.
    for job in sorted(jobs, key=lambda job: not requested_gpus(job)):
        size = sizes[job.requirements]
        if not size:
            needed = (blocks_needed(job.requirements, shape, block_count(shape, "auto")) for shape in kinds)
            size += [blocks if isinstance(blocks, int) else None for blocks in needed]
        fitting = [n for n, (_, kind) in enumerate(nodes) if 0 < (size[kind] or 0) <= free[n]]
        if not fitting and (shape := next((shape for shape in cheapest if size[kinds[shape]]), None)):
            fitting = [len(nodes)]
            nodes.append((cheapest[shape], kinds[shape]))
            free.append(block_count(shape, "auto"))
        if fitting:
            chosen = min(fitting, key=lambda n: nodes[n][0])
            free[chosen] -= size[nodes[chosen][1]] or 0
            gpus += requested_gpus(job)
    return gpus, sum(price for price, _ in nodes)


def _timed_solve(problem: Problem) -> tuple[Solution, int, str]:
    """Returns the solution, the requested GPUs that it places, and a note of its proof and CPU time."""
    start = time.process_time()
    solution = solve(problem)
    seconds = time.process_time() - start
    gpus = sum(requested_gpus(job) for job in problem.jobs if job.name in solution.placements)
    return solution, gpus, f"{'optimal' if solution.optimal else 'not proved'}, {seconds:.1f} s of CPU"


def _placement(data: Path, job_list: str, hosts: int, demand: float) -> Generator[Row, None, tuple[int, int]]:
    """Yields a row for `auto` and one for `flexible`, and returns how many jobs each placed."""
    case = trace.cluster(data, job_list, hosts, demand)
    solution, gpus, how = _timed_solve(Problem(case.jobs, case.hosts))
    theirs, _ = one_at_a_time(case.jobs, [host.shape for host in case.hosts], [])
    exact = hosts <= 200
    title = f"Place {len(case.jobs):,} jobs on {hosts:,} hosts ({job_list}, {demand:.0%} demand)"
    yield Row(
        title,
        f"{gpus:,} GPUs of a bound of {solution.gpu_bound:,} ({how})",
        f"dstack's rule: {theirs:,} GPUs (ours {gpus / theirs - 1:+.1%})",
        "the proven optimum" if exact else "within 0.1% of the bound",
        solution.optimal if exact else gpus >= solution.gpu_bound * (1 - TOLERANCE),
    )
    flexible, more_gpus, how = _timed_solve(Problem(case.jobs, case.flexible().hosts))
    jobs, more_jobs = len(solution.placements), len(flexible.placements)
    yield Row(
        f"{title}, `flexible`",
        f"{more_gpus:,} GPUs of a bound of {flexible.gpu_bound:,}, {more_jobs:,} jobs ({how})",
        f"`auto`: {gpus:,} GPUs of a bound of {solution.gpu_bound:,}, {jobs:,} jobs",
        "at least as many GPUs, and " + ("more jobs" if solution.unplaced else "every job, as `auto` does"),
        more_gpus >= gpus and (more_jobs > jobs if solution.unplaced else not flexible.unplaced),
    )
    return jobs, more_jobs


def _buying(backend: str, offers: Sequence[Offer], jobs: tuple[Job, ...]) -> Iterator[Row]:
    pool = NodePool("fleet", tuple(sorted(offers, key=lambda offer: offer.price)), blocks="auto")
    solution, gpus, how = _timed_solve(Problem(jobs, pools=(pool,)))
    cost = sum(purchase.offer.price for purchase in solution.purchases)
    their_gpus, theirs = one_at_a_time(jobs, [], offers)
    title = f"Buy for {len(jobs)} jobs from {len(offers):,} {backend} offers"
    yield Row(
        title,
        f"${cost:.2f}/h, bound ${solution.cost_bound:.2f}/h ({how})",
        f"dstack's rule: ${theirs:.2f}/h (ours {cost / theirs - 1:+.1%})",
        "within 0.1% of the least cost",
        gpus >= their_gpus and cost <= solution.cost_bound * (1 + TOLERANCE),
    )
    flexible, _, how = _timed_solve(Problem(jobs, pools=(replace(pool, blocks="flexible"),)))
    less = sum(purchase.offer.price for purchase in flexible.purchases)
    yield Row(
        f"{title}, `flexible`",
        f"${less:.2f}/h, bound ${flexible.cost_bound:.2f}/h ({how})",
        f"`auto`: ${cost:.2f}/h (`flexible` {less / cost - 1:+.1%})",
        "no dearer than `auto`",
        len(flexible.placements) >= len(solution.placements) and round(less, 6) <= round(cost, 6),
    )


def _plannable(data: Path, hosts: int, demand: float, flexible: bool) -> trace.Case:
    """Returns a case without the few jobs that fit no host, for which the command would fail."""
    case = trace.cluster(data, "gpuspec33", hosts, demand)
    case = case.flexible() if flexible else case
    unplaced = solve(Problem(case.jobs, case.hosts), work=0).unplaced
    misfits = {name for name, why in unplaced.items() if why.status == "unschedulable"}
    return trace.Case(case.hosts, tuple(job for job in case.jobs if job.name not in misfits))


def _scaling(data: Path, demand: float, flexible: bool) -> Iterator[Row]:
    small, large = (_plannable(data, hosts, demand, flexible) for hosts in (ALL_HOSTS // 10, ALL_HOSTS))
    (base_seconds, base_mib), (seconds, mib) = _measure_command(small), _measure_command(large)
    case = f"`gpufleet plan`, {len(large.hosts):,} hosts and {len(large.jobs):,} jobs"
    case += ", `flexible`" * flexible
    base = f"{len(small.hosts)} hosts and {len(small.jobs)} jobs"
    yield Row(
        f"{case}: time",
        f"{seconds:.1f} s of CPU, {seconds / base_seconds:.1f} times",
        f"{base}: {base_seconds:.1f} s",
        "at most 12 times",
        seconds <= 12 * base_seconds,
    )
    yield Row(
        f"{case}: memory",
        f"{mib:.0f} MiB, {mib / base_mib:.1f} times",
        f"{base}: {base_mib:.0f} MiB",
        "at most 12 times, and under 500 MiB",
        mib <= 12 * base_mib and mib < 500,
    )


# A child's peak memory starts from its parent's, so a small process has to start the command and measure it.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
"""


def _measure_command(case: trace.Case) -> tuple[float, float]:
    """Returns the CPU seconds and peak MiB of `gpufleet plan` on the case."""
    with tempfile.TemporaryDirectory() as folder:
        stack, inventory = trace.write_case(case, Path(folder))
        command = [
            Path(sys.executable).with_name("gpufleet"),
            "plan",
            stack,
            "--inventory",
            inventory,
            "--json",
        ]
        output = subprocess.check_output(
            [sys.executable, "-c", _MEASURE, *map(os.fspath, command)], text=True
        )
    plan, _, usage = output.rstrip().rpartition("\n")
    if len(json.loads(plan)["jobs"]) != len(case.jobs):
        raise RuntimeError("the plan does not list every job")
    seconds, mib = map(float, usage.split())
    return seconds, mib
