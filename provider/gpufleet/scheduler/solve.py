"""The way into the scheduler: reduces a problem, packs it and expands the result."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpufleet.model.desired import Job
from gpufleet.model.placement import Problem, Solution, Unplaced
from gpufleet.model.queues import ShareRequest
from gpufleet.scheduler.expansion import ExpandedPacking
from gpufleet.scheduler.job_classes import JobClassifier
from gpufleet.scheduler.node_classes import node_classes_of
from gpufleet.scheduler.reasons import explain
from gpufleet.scheduler.reduction import ReducedProblem
from gpufleet.scheduler.search import WORK, search


def solve(problem: Problem, work: int = WORK) -> Solution:
    """Returns the best solution found within `work`, which counts solver steps. With 0 that is best fit."""
    reduced = ReducedProblem(problem)
    result = search(reduced, work)
    expanded = ExpandedPacking(reduced, result.packing)
    return Solution(
        placements=expanded.placements,
        unplaced=explain(reduced, expanded),
        purchases=expanded.purchases,
        optimal=result.optimal,
        gpu_bound=result.gpu_bound,
        cost_bound=result.cost_bound,
    )


def unschedulable_jobs(problem: Problem, later: Sequence[Job]) -> dict[str, Unplaced]:
    """Returns those of the jobs that will come after the problem's own, and that will never fit anywhere."""
    samples = {job.needs: job for job in later}
    unplaced = solve(replace(problem, jobs=(*problem.jobs, *samples.values())), work=0).unplaced
    verdicts = {job.name: unplaced.get(samples[job.needs].name) for job in later}
    return {job: why for job, why in verdicts.items() if why and why.status == "unschedulable"}


def fitting_hosts(problem: Problem) -> Iterator[tuple[list[Job], dict[str, ShareRequest]]]:
    """Yields each set of like jobs, with what one would ask of each host that has room for it."""
    for job_class in JobClassifier(problem, node_classes_of(problem)).job_classes():
        yield (
            job_class.jobs,
            {
                candidate.host.name: job_class.request(node_class)
                for node_class, fit in job_class.fits[0].items()
                for candidate in node_class.candidates
                if candidate.host and candidate.room.holds(fit)
            },
        )
