from dataclasses import replace

import pytest

from gpufleet.model.hardware import HostFacts
from gpufleet.model.placement import NodePool, Problem, UsedShare
from gpufleet.model.queues import ShareRequest
from gpufleet.scheduler.solve import fitting_hosts
from tests.scheduler.build import GB, bought, flexible, host, nodes_of, offer, plan, shape, written

H200 = shape(1, "H200", cpus=16, memory_gb=128, gpu_mib=143771)


def shares(solution):
    return {name: ranks[0].share for name, ranks in solution.placements.items()}


def running(node, *jobs):
    placed = shares(plan(jobs, [node]))
    held = (UsedShare.of(job, placed[job.name]) for job in jobs)
    return replace(node, held=(*node.held, *held))


def pool(*offers, **terms):
    return NodePool("pool", offers, blocks="flexible", **terms)


def test_a_job_takes_just_what_it_asks_for():
    jobs = [written("a", gpu="1..", cpu="30..", memory="10GB.."), written("b", gpu=7, cpu=2, memory="400GB")]
    solution = plan(jobs, [flexible("h", shape(8))])
    sizes = {name: (len(s.gpus), len(s.cpus), s.memory_mib) for name, s in shares(solution).items()}
    assert sizes == {"a": (1, 30, 10 * GB), "b": (7, 2, 400 * GB)}
    assert solution.optimal


@pytest.mark.parametrize("resources", [{}, {"gpu": 0}])
def test_a_job_with_no_gpu_holds_none(resources):
    node = running(flexible("h", H200), written("sleep", **resources))
    assert node.held[0].share.gpus == ()
    train = shares(plan([written("train", gpu=1)], [node]))["train"]
    assert (train.gpus, len(train.cpus)) == ((0,), 14)


@pytest.mark.parametrize("hardware", [shape(4, memory_gb=31), shape(8, cpus=12), shape(8, cpus=4)])
def test_the_defaults_keep_no_job_off_a_flexible_host_and_the_reason_says_so_on_an_equal_one(hardware):
    jobs = [written(f"j{n}", gpu=1) for n in range(len(hardware.gpus))]
    placed = shares(plan(jobs, [flexible("h", hardware)])).values()
    assert sorted(gpu for share in placed for gpu in share.gpus) == list(range(len(jobs)))
    assert min(share.memory_mib for share in placed) > hardware.memory_mib / len(jobs) * 0.8
    equal = host("h", hardware=hardware, blocks=min(hardware.cpus, len(jobs)))
    assert "it would fit with `blocks: flexible`" in plan(jobs, [equal]).unplaced["j0"].reason


def test_there_is_no_such_hint_where_flexible_would_not_help():
    assert "flexible" in plan([written("j", gpu=0)], [host("h", hardware=H200)]).unplaced["j"].reason
    assert "flexible" not in plan([written("j", gpu=2)], [host("h", hardware=H200)]).unplaced["j"].reason
    why = plan([written("j", cpu=17)], [flexible("h", H200)]).unplaced["j"]
    assert (why.status, why.reason) == ("unschedulable", "1 host: 1 has too few CPUs")


def test_a_job_with_no_gpu_leaves_what_a_waiting_one_needs_unless_it_goes_first():
    node = running(flexible("h", H200), written("first", gpu=1, cpu=4))
    jobs = [written("next", gpu=1, cpu=10), written("large", cpu=8), written("small", cpu=6)]
    solution = plan(jobs, [node])
    assert nodes_of(solution) == {"small": "h"}
    why = plan(jobs[:2], [node]).unplaced["large"]
    assert why.status == "pending" and "kept for a waiting job with GPUs" in why.reason
    assert nodes_of(plan([jobs[0], replace(jobs[1], priority=1)], [node])) == {"large": "h"}


def test_a_job_with_no_gpu_prefers_a_host_with_none_and_then_one_with_none_free():
    idle, busy = flexible("idle", H200), running(flexible("busy", H200), written("train", gpu=1, cpu=4))
    hosts = [host("equal", 1), idle, busy, flexible("plain", shape(0))]
    for count, best in ((4, "plain"), (3, "busy"), (2, "idle")):
        assert nodes_of(plan([written("prep", cpu="2..")], hosts[:count])) == {"prep": best}


def test_tasks_that_started_under_the_other_mode_are_counted():
    equal, free = host("h", 4), flexible("h", shape(4))
    held = running(equal, written("old", cpu="2..")).held  # a block: GPU 0, 8 CPUs and 64 GB
    jobs = [written(f"j{n}", gpu=1, cpu=8) for n in range(4)]
    assert sorted(s.gpus for s in shares(plan(jobs, [replace(free, held=held)])).values()) == [
        (1,),
        (2,),
        (3,),
    ]
    held = running(free, written("old", cpu=12)).held  # the CPUs of two blocks
    assert len(plan(jobs, [replace(equal, held=held)]).placements) == 2


def test_fitting_hosts_have_room_now():
    hosts = (
        flexible("free", H200),
        running(flexible("full", H200), written("prep", cpu=12)),
        host("equal", 2),
    )
    ((_, fitting),) = fitting_hosts(Problem((written("train", gpu=1, cpu="8.."),), hosts))
    assert fitting == {"free": ShareRequest(1, cpus=8), "equal": ShareRequest(1, least_gpus=1)}


def test_the_ranks_of_a_job_on_several_nodes_have_whole_hosts():
    hosts = [flexible(name, shape(8), cluster=True) for name in "abc"]
    hosts[0] = running(hosts[0], written("prep"))
    ranks = plan([replace(written("wide", gpu="1.."), nodes=2)], hosts).placements["wide"]
    assert [(r.node, len(r.share.gpus), r.share.whole_host) for r in ranks] == [
        ("b", 8, True),
        ("c", 8, True),
    ]


def test_ranks_with_no_gpus_leave_them_to_others_and_never_share_a_host_with_other_ranks():
    hosts = [flexible(name, H200, cluster=True) for name in "ab"]
    hosts[0] = running(hosts[0], written("first", gpu=1, cpu=4))
    wide = [replace(written(name, cpu=4), nodes=2) for name in ("mpi", "next")]
    solution = plan([*wide, written("train", gpu=1, cpu=8)], hosts)
    assert nodes_of(solution) == {"mpi": "a b", "train": "b"}
    assert {(r.share.gpus, len(r.share.cpus)) for r in solution.placements["mpi"]} == {((), 4)}
    assert "2 are held by `first`, `mpi` and `train`" in solution.unplaced["next"].reason


def test_a_job_that_waits_for_a_gpu_that_was_not_asked_for_is_told_of_flexible_blocks():
    node, sleep, train = host("h", hardware=H200), written("sleep"), written("train", gpu=1)
    reason = plan([train], [running(node, sleep)]).unplaced["train"].reason
    assert "held by `sleep`" in reason and "`blocks: flexible`" in reason
    assert plan([replace(sleep, priority=1), train], [node]).unplaced["train"].reason == reason
    assert "flexible" not in plan([train], [running(node, written("other", gpu=1))]).unplaced["train"].reason
    # It would wait for the other job anyway.
    both = running(host("h", 2), sleep, train)
    assert "flexible" not in plan([written("pair", gpu=2)], [both]).unplaced["pair"].reason


def test_a_tpu_is_never_split():
    node = replace(flexible("h", shape(4, "v5litepod-4", vendor="google")), blocks=1)
    solution = plan([written("a", gpu="1.."), written("b", gpu="1.."), written("prep")], [node])
    assert {name: len(share.gpus) for name, share in shares(solution).items()} == {"a": 4, "prep": 0}


def test_jobs_that_equal_parts_would_keep_apart_share_one_new_machine():
    jobs = [written("heavy", gpu=1, cpu=20), *(written(f"light-{n}", gpu=1, cpu=2) for n in range(3))]
    solution = plan([*jobs, written("prep", cpu=4)], pools=[pool(offer(3), offer(10, 4))])
    assert (bought(solution), solution.unplaced, solution.optimal) == (["h100.4"], {}, True)


def test_the_defaults_size_a_new_machine():
    small, large = (
        offer(n, hardware=shape(0, cpus=2 * n, memory_gb=8 * n), instance_type=f"c{n}") for n in (1, 4)
    )
    solution = plan([written(f"j{n}") for n in range(4)], pools=[pool(small, large, at_most=1)])
    assert (bought(solution), solution.unplaced) == (["c4"], {})


def test_failover_tries_only_offers_with_the_cpus_and_memory_for_all_of_a_nodes_jobs():
    def machine(price, name, **size):
        return offer(price, hardware=shape(2, disk_gb=100, **size), instance_type=name)

    offers = machine(1, "planned"), machine(2, "few", cpus=12), machine(3, "little", memory_gb=90)
    jobs = [written(f"j{n}", gpu=1, cpu=8, memory="50GB") for n in range(2)]
    (purchase,) = plan(jobs, pools=[pool(*offers, machine(4, "large", cpus=32))]).purchases
    assert [each.instance_type for each in purchase.fallbacks] == ["large"]


@pytest.mark.parametrize("is_flexible", [False, True])
def test_shares_stay_within_the_kernels_memory_and_jobs_fit_what_was_bought_for_them(is_flexible):
    sold = shape(4, memory_gb=192)
    facts = HostFacts(replace(sold, memory_mib=186 * GB))
    node = replace(host("h", hardware=sold, facts=facts), flexible=is_flexible)
    placed = shares(plan([written(f"j{n}", gpu=1, memory="48GB..") for n in range(4)], [node])).values()
    assert [share.memory_mib for share in placed] == [186 * GB // 4] * 4


@pytest.mark.parametrize("gpus", [1, 3])
def test_a_share_that_was_cut_from_the_offers_memory_holds_only_its_own_blocks(gpus):
    sold = shape(4, memory_gb=192)
    node = running(host("h", hardware=sold), written("old", gpu=gpus))
    node = replace(node, facts=HostFacts(replace(sold, memory_mib=186 * GB)))
    assert not plan([written("new", gpu=4 - gpus)], [node]).unplaced


def test_jobs_with_the_default_memory_fit_what_was_bought_for_them():
    sold, jobs = shape(0, cpus=8, memory_gb=32, disk_gb=100), [written(f"j{n}") for n in range(4)]
    assert len(plan(jobs, pools=[pool(offer(1, hardware=sold))]).purchases) == 1
    node = flexible("h", sold, facts=HostFacts(replace(sold, memory_mib=31 * GB)))
    assert [share.memory_mib for share in shares(plan(jobs, [node])).values()] == [31 * GB // 4] * 4
