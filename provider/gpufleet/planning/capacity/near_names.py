"""Warns where a GPU's name leaves out a variant, such as H100NVL for H100, that would cost far less."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpufleet.model.desired import Job
from gpufleet.model.placement import Problem, Solution
from gpufleet.planning.offers.filter import MUCH_CHEAPER, OfferSearch
from gpufleet.scheduler.gpu_names import near_name_hint, with_near_names
from gpufleet.scheduler.solve import solve
from gpufleet.text import dollars


def near_name_warnings(
    problem: Problem, solution: Solution, searches: Sequence[tuple[tuple[str, ...] | None, OfferSearch]]
) -> Iterator[str]:
    """Yields a warning if the variants would place as much for far less.

    `searches` has, for each of the problem's pools, its fleet's GPU names and what was found for it.
    """
    if not any(purchase.offer.shape.gpus for purchase in solution.purchases):
        return
    pools = tuple(
        replace(pool, offers=(*pool.offers, *found.near))
        for pool, (_, found) in zip(problem.pools, searches, strict=True)
    )
    shapes = [*(host.shape for host in problem.hosts), *(o.shape for pool in pools for o in pool.offers)]
    present = sorted({gpu.name for shape in shapes for gpu in shape.gpus})
    jobs = tuple(_allowing_variants(job, present) for job in problem.jobs)
    if jobs == problem.jobs and not any(found.near for _, found in searches):
        return
    other = solve(replace(problem, jobs=jobs, pools=pools), work=0)
    cost, least = (sum(p.offer.price for p in each.purchases) for each in (solution, other))
    as_much = other.placements.keys() >= solution.placements.keys()
    if not as_much or least > cost * MUCH_CHEAPER:
        return
    gpus = {host.name: host.shape.gpus for host in problem.hosts}
    gpus |= {purchase.name: purchase.offer.shape.gpus for purchase in other.purchases}
    fleets_names = {pool.fleet: names for pool, (names, _) in zip(problem.pools, searches, strict=True)}
    used = [(fleets_names[purchase.fleet], purchase.name) for purchase in other.purchases]
    used += [
        (job.requirements.gpu_names, rank.node)
        for job in problem.jobs
        for rank in other.placements.get(job.name, ())
    ]
    hints = {near_name_hint(gpu.name, names) for names, node in used if names for gpu in gpus[node]} - {""}
    if hints:
        advice = "; ".join(sorted(hints))
        yield f"The new nodes cost {dollars(cost)}, and could cost {dollars(least)}. {advice}."


def _allowing_variants(job: Job, present: Sequence[str]) -> Job:
    names = job.requirements.gpu_names
    if names is None or (wider := with_near_names(names, present)) == names:
        return job
    return replace(job, requirements=replace(job.requirements, gpu_names=wider))
