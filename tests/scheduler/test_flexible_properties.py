"""Random stacks that mix flexible and equal fleets, and hosts whose GPUs differ or have failed."""

import random
from dataclasses import replace
from itertools import combinations

import pytest

from gpufleet.model.requirements import Span
from gpufleet.scheduler.solve import solve
from gpufleet.shim.rules import conflict
from tests.scheduler import oracle
from tests.scheduler.build import GB, flexible, job, plan, shape
from tests.scheduler.test_properties import check_rules, medium, merit, small

SMALL = range(90)
MEDIUM = range(2000, 2010)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def solved():
    problems = [oracle.with_real_hosts(small(seed), seed) for seed in SMALL]
    problems += [oracle.with_real_hosts(medium(seed), seed) for seed in MEDIUM]
    return [(problem, solve(problem)) for problem in problems]


def check_shares(problem, solution):
    """Asserts that nothing has two owners or is over-committed, and that each job has what it asked for."""
    jobs = {job.name: job for job in problem.jobs}
    for host in oracle.apply(problem, solution).hosts:
        shares = [held.share for held in host.held]
        assert not any(conflict(vars(a), vars(b)) for a, b in combinations(shares, 2))
        assert sum(len(share.cpus) for share in shares) <= host.shape.cpus
        assert sum(share.memory_mib for share in shares) <= host.shape.memory_mib
        for placed, share in ((jobs[held.job], held.share) for held in host.held if held.job in jobs):
            wanted = placed.requirements
            assert set(share.gpus) <= oracle.suitable_gpus(placed, host)
            assert len(share.gpus) in wanted.gpu_count
            assert share.memory_mib > 0
            if not wanted.defaulted:
                assert len(share.cpus) in wanted.cpus and share.memory_mib in wanted.memory_mib
                if host.flexible and not oracle.takes_whole_host(placed, host):
                    asked = wanted.gpu_count.min, wanted.cpus.min, wanted.memory_mib.min
                    assert (len(share.gpus), len(share.cpus), share.memory_mib) == asked


def test_every_rule_holds_and_nothing_is_over_committed(solved):
    for problem, solution in solved:
        for each in (solution, solve(problem, work=0)):
            check_rules(problem, each)
            check_shares(problem, each)


def test_fair_parts_over_commit_nothing(solved):
    unwritten = {"cpus": Span(2), "memory_mib": Span(8 * GB), "defaulted": ("cpu", "memory")}
    for problem, _ in solved:
        jobs = (
            replace(job, requirements=replace(job.requirements, **unwritten)) if n % 3 else job
            for n, job in enumerate(problem.jobs)
        )
        problem = replace(problem, jobs=tuple(jobs))
        check_shares(problem, solve(problem, work=0))


def test_optimal_and_the_bounds_never_lie_and_most_plans_are_the_best(solved):
    proved = best_found = 0
    for problem, solution in solved[: len(SMALL)]:
        best = (best_tiers, best_rent, best_cost) = oracle.brute_force(problem)
        for each in (solution, solve(problem, work=0)):
            found = (tiers, rent, _) = merit(problem, each)
            assert found <= best, problem
            assert not each.optimal or found == best, problem
            assert each.gpu_bound >= sum(gpus for gpus, _ in best_tiers) or tiers[:-1] != best_tiers[:-1]
            assert (tiers, rent) != (best_tiers, best_rent) or each.cost_bound <= -best_cost
        proved += solution.optimal
        best_found += merit(problem, solution) == best
    assert 0.8 * len(SMALL) <= proved < len(SMALL)
    assert best_found >= 0.95 * len(SMALL)


def test_jobs_with_no_gpus_leave_what_a_waiting_job_needs():
    rng, checked = random.Random(0), 0
    for _ in range(40):
        hosts = [flexible(f"h{n}", shape(rng.choice([1, 2]), cpus=16)) for n in range(2)]
        jobs = [
            job(f"j{n}", n % 2, needs={"cpus": Span(rng.randint(1, 10))}, priority=rng.choice([0, 0, 1]))
            for n in range(12)
        ]
        placements = plan(jobs, hosts).placements
        for host in hosts:
            lasting = [
                j for j in jobs[::2] if j.name in placements and placements[j.name][0].node == host.name
            ]
            left = 16 - sum(each.requirements.cpus.min for each in lasting)
            for waiting in (each for each in jobs[1::2] if each.name not in placements):
                if any(each.priority <= waiting.priority for each in lasting):
                    assert left >= waiting.requirements.cpus.min
                    checked += 1
    assert checked > 20


def test_planning_again_after_applying_changes_nothing(solved):
    for problem, solution in solved:
        again = solve(oracle.apply(problem, solution), work=0)
        assert (again.placements, again.purchases) == ({}, ())


def test_input_order_is_irrelevant(solved):
    rng = random.Random(0)
    for problem, solution in solved[::3]:
        parts = {name: getattr(problem, name) for name in ("jobs", "hosts", "pools", "volumes")}
        shuffled = replace(problem, **{name: tuple(rng.sample(p, len(p))) for name, p in parts.items()})
        assert solve(shuffled) == solution
