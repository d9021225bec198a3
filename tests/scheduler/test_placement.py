import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gpufleet.model.hardware import HostFacts
from gpufleet.model.placement import Problem
from gpufleet.model.requirements import Span
from gpufleet.scheduler.job_classes import JobClassifier
from gpufleet.scheduler.node_classes import node_classes_of
from gpufleet.scheduler.solve import solve
from tests.scheduler.build import GB, host, job, nodes_of, plan, shape


def test_jobs_of_1_and_2_gpus_get_that_many_of_8_and_none_in_common():
    solution = plan([job("one", 1), job("two", 2)], [host("a")])
    one, two = (solution.placements[name][0].share for name in ("one", "two"))
    assert (len(one.gpus), len(two.gpus), len({*one.gpus, *two.gpus})) == (1, 2, 3)
    assert (one.memory_mib, two.memory_mib, two.whole_host) == (64 * GB, 128 * GB, False)


def test_two_idle_split_hosts_take_a_2_node_job_with_ranks_in_name_order():
    solution = plan([job("wide", nodes=2)], [host("n-10", cluster=True), host("n-9", cluster=True)])
    assert nodes_of(solution) == {"wide": "n-9 n-10"}
    assert all(rank.share.whole_host and len(rank.share.gpus) == 8 for rank in solution.placements["wide"])


def test_one_busy_block_keeps_both_ranks_waiting_and_is_named():
    solution = plan(
        [job("wide", nodes=2)], [host("a", cluster=True), host("b", cluster=True, running={"x": [3]})]
    )
    assert solution.placements == {}
    assert solution.unplaced["wide"].status == "pending"
    assert solution.unplaced["wide"].reason == (
        "it needs 2 whole hosts of one cluster fleet; 2 hosts: 1 is free, 1 is held by `x`"
    )


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"cluster": True, "fleet": "far"}, "none can have more than 1"),
        ({"fleet": "far"}, "`placement: cluster`"),
    ],
)
def test_a_multi_node_job_needs_one_cluster_fleet(other, words):
    why = plan([job("wide", nodes=2)], [host("a", cluster=True), host("b", **other)]).unplaced["wide"]
    assert why.status == "unschedulable"
    assert words in why.reason


def test_a_higher_priority_wins_even_with_no_gpus():
    solution = plan([job("big", 8), job("urgent", 0, priority=1), job("small", 4)], [host("a")])
    assert set(solution.placements) == {"urgent", "small"}


def test_more_gpus_beat_more_jobs_and_then_more_jobs_win():
    assert set(plan([job("big", 8), job("x", 3), job("y", 3)], [host("a")]).placements) == {"big"}
    assert set(plan([job("big", 8), job("x", 4), job("y", 4)], [host("a")]).placements) == {"x", "y"}


def test_it_places_what_best_fit_cannot_and_says_when_it_had_no_work_to_spend():
    jobs = tuple(job(f"job-{n}", gpus) for n, gpus in enumerate([4, 3, 3, 2, 2, 2]))
    problem = Problem(jobs, (host("a"), host("b")))
    rough, exact = solve(problem, work=0), solve(problem)
    assert (len(rough.placements), rough.optimal, rough.gpu_bound) == (5, False, 16)
    assert (len(exact.placements), exact.optimal, exact.gpu_bound) == (6, True, 16)


def test_jobs_crowd_together_and_cpu_jobs_keep_off_gpus():
    hosts = [host("empty"), host("used", running={"old": [0, 1]}), host("cpu", 0)]
    assert nodes_of(plan([job("x", 2), job("y", 0)], hosts)) == {"x": "used", "y": "cpu"}


def test_a_whole_host_is_left_free_where_best_fit_would_break_into_it():
    jobs = [job(f"job-{n}", gpus) for n, gpus in enumerate([4, 3, 3, 2, 2, 2])]
    assert set(nodes_of(plan(jobs, [host("a"), host("b"), host("c")])).values()) == {"a", "b"}


def test_hosts_that_differ_by_a_mib_are_told_apart_where_it_matters():
    sizes = {"a": 1995, "b": 1996, "c": 2000, "d": 2004}
    hosts = [host(name, hardware=replace(shape(4), memory_mib=mib)) for name, mib in sizes.items()]
    wanted = {"memory_mib": Span(998, 1000), "gpu_count": Span(2, 2)}
    solution = plan([job(f"job-{n}", needs=wanted) for n in range(8)], hosts)
    assert sorted(nodes_of(solution).values()) == ["b", "b", "c", "c"]


def test_vendors_are_kept_apart():
    hosts = [host("green"), host("red", hardware=shape(8, "MI300X", vendor="amd"))]
    jobs = [job("rocm", needs={"gpu_vendor": "amd"}), job("cuda", needs={"gpu_vendor": "nvidia"})]
    assert nodes_of(plan(jobs, hosts)) == {"rocm": "red", "cuda": "green"}


def test_instances_match_a_name_or_a_hostname_and_an_empty_list_matches_nothing():
    hosts = [host("a"), host("b", hostname="gpu2.lab"), host("c")]
    jobs = [job("x", instances=("gpu2.lab",)), job("y", instances=("c",)), job("z", instances=())]
    solution = plan(jobs, hosts)
    assert nodes_of(solution) == {"x": "b", "y": "c"}
    assert solution.unplaced["z"].reason == "3 hosts: 3 are not in `instances`"


def test_a_container_avoids_a_host_with_no_runtime():
    bare = host("a", facts=HostFacts(shape()))
    assert nodes_of(plan([job("x", container=True)], [bare, host("b")])) == {"x": "b"}
    assert "neither Docker nor Podman" in plan([job("x", container=True)], [bare]).unplaced["x"].reason


def test_a_fixed_port_is_published_once_on_a_host():
    busy = host("a", running={"old": [0]})
    busy = replace(busy, held=(replace(busy.held[0], host_ports=(80,)),))
    solution = plan([job("x", host_ports=(80,)), job("y", host_ports=(80,))], [busy, host("b")])
    assert nodes_of(solution) == {"x": "b"}
    assert solution.unplaced["y"].reason == "2 hosts: 2 have port 80 taken"


def test_a_closed_host_makes_a_job_wait():
    why = plan([job("x")], [host("a", closed="unreachable")]).unplaced["x"]
    assert (why.status, why.reason) == ("pending", "1 host: 1 is unreachable")


def test_a_reason_counts_every_host():
    hosts = [host(f"l4-{n}", hardware=shape(8, "L4")) for n in range(8)]
    hosts += [host(f"small-{n}", hardware=shape(8, memory_gb=32)) for n in range(3)]
    wanted = job("x", model="H100", needs={"memory_mib": Span(60 * GB)})
    assert plan([wanted], hosts).unplaced["x"].status == "unschedulable"
    why = plan([wanted], [*hosts, host("big", running={"pretrain": range(8)})]).unplaced["x"]
    assert why.status == "pending"
    assert (
        why.reason == "12 hosts: 8 have the wrong GPU (L4), 3 have too little memory, 1 is held by `pretrain`"
    )


def test_a_reason_names_a_few_of_many_blocking_jobs():
    solution = plan([job(f"job-{n}") for n in range(9)], [host("a")])
    assert solution.unplaced["job-8"].reason == "1 host: 1 is held by `job-0`, `job-1`, `job-2` and others"


@pytest.mark.slow
def test_plain_stacks_do_not_load_the_solver():
    script = """
import sys
from gpufleet.model.placement import NodePool
from tests.scheduler.build import host, job, offer, plan
pool = NodePool("f", (offer(1), offer(3, 4)), at_least=2)
assert plan([job("x", 2), job("y", 1), job("z", 8)], [host("a"), host("b"), host("c")]).optimal
assert plan([job("x"), job("y"), job("z")], [host("a", 2)]).optimal
assert plan([], pools=[pool]).optimal and plan([job("x"), job("y")], pools=[pool]).optimal
assert "highspy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def test_jobs_that_differ_only_in_names_and_digests_are_solved_as_one_class():
    jobs = tuple(
        replace(job(n), fingerprint=n, literal_fingerprint=n, key_digests={"env": n}, renamed_from=f"old-{n}")
        for n in "ab"
    )
    problem = Problem(jobs=jobs, hosts=(host("h"),))
    assert len(JobClassifier(problem, node_classes_of(problem)).job_classes()) == 1


def test_a_host_that_is_kept_for_another_stacks_job_names_it():
    hosts = [host("a", kept_for=5, kept_by=("theirs",)), host("b", kept_for=5)]
    reason = plan([job("j")], hosts).unplaced["j"].reason
    assert reason == "2 hosts: 1 is kept for `theirs`, which goes first, 1 is kept for a job that goes first"
