from dataclasses import replace

import pytest

from gpufleet.model.desired import VolumeUse
from gpufleet.model.placement import NodePool, VolumeState
from gpufleet.model.requirements import Filters
from tests.scheduler.build import bought, cloud_host, host, job, mount, nodes_of, offer, plan

DATA = VolumeState("data", "aws", "east", "east-b")
SHARED = replace(DATA, multi_attach=True)
WEST = VolumeState("west", "aws", "west", "west-a")
PAIR = (cloud_host("a", "east-b", gpus=2, cluster=True), cloud_host("b", "east-b", gpus=2, cluster=True))


def user(name, gpus=1, read_only=False, **fields):
    return job(name, gpus, volumes=(mount("data", read_only=read_only),), **fields)


def test_a_job_goes_to_its_volumes_zone():
    hosts = [host("own"), cloud_host("near", "east-a"), cloud_host("there", "east-b")]
    assert nodes_of(plan([user("x")], hosts, volumes=[DATA])) == {"x": "there"}
    why = plan([user("x")], hosts[:2], volumes=[DATA]).unplaced["x"]
    assert (why.status, why.reason) == (
        "unschedulable",
        "2 hosts: 2 are away from volume `data` (aws east-b)",
    )


def test_purchases_and_fallbacks_keep_to_the_volumes_zone_and_type():
    offers = (offer(1, region="west"), offer(2, disk_types=("old",)), offer(3, zones=None), offer(4))
    [purchase] = plan(
        [user("x")], pools=[NodePool("f", offers)], volumes=[replace(DATA, type="new")]
    ).purchases
    assert [(o.price, o.zones) for o in (purchase.offer, *purchase.fallbacks)] == [
        (3, ("east-b",)),
        (4, ("east-b",)),
    ]


def test_the_alternative_in_the_jobs_place_is_used_and_failover_may_use_another():
    offers = (offer(1, region="west"), offer(2))
    solution = plan(
        [job("x", volumes=(mount("data", "west"),))], pools=[NodePool("f", offers)], volumes=[DATA, WEST]
    )
    assert solution.placements["x"][0].volumes == ("west",)
    [purchase] = solution.purchases
    assert [o.zones for o in (purchase.offer, *purchase.fallbacks)] == [("west-a",), ("east-b",)]


def test_each_rank_gets_its_own_volume():
    wide = job("wide", nodes=2, volumes=(VolumeUse("/data", (("data",), ("more",))),))
    ranks = plan([wide], PAIR, volumes=[DATA, replace(DATA, name="more")]).placements["wide"]
    assert [(rank.node, rank.volumes) for rank in ranks] == [("a", ("data",)), ("b", ("more",))]


def test_jobs_that_share_a_volume_go_on_one_host_or_wait():
    solution = plan([user("x"), user("y"), user("z")], PAIR, volumes=[DATA])
    assert nodes_of(solution) == {"x": "a", "y": "a"}
    assert solution.unplaced["z"].status == "pending"
    assert solution.unplaced["z"].reason == (
        "2 hosts: 1 is held by `x` and `y`, 1 cannot have volume `data` while it is in use on `a`"
    )


def test_one_machine_is_bought_for_all_the_users_of_a_volume():
    pool = NodePool("f", (offer(1), offer(9, 4)), blocks="auto")
    assert bought(plan([user("x"), user("y")], pools=[pool], volumes=[DATA])) == ["h100.4"]


@pytest.mark.parametrize(
    ("volume", "read_only", "node"),
    [
        (replace(DATA, readers=("b",)), True, None),
        (replace(SHARED, readers=("b",)), True, "a"),
        (replace(SHARED, readers=("b",)), False, None),
        (replace(SHARED, writer="b"), True, None),
        (replace(SHARED, writer="a"), False, "a"),
    ],
)
def test_running_users_come_first(volume, read_only, node):
    hosts = [PAIR[0], cloud_host("b", "east-b", gpus=2, running={"old": [0, 1]})]
    assert nodes_of(plan([user("x", read_only=read_only)], hosts, volumes=[volume])).get("x") == node


def test_a_multi_attach_volume_has_many_readers_or_one_writing_host():
    reader = user("x", 2, read_only=True)
    assert len(plan([reader, user("y", 2, read_only=True)], PAIR, volumes=[SHARED]).placements) == 2
    assert len(plan([reader, user("y", 2)], PAIR, volumes=[SHARED]).placements) == 1


def test_the_users_of_a_volume_with_no_zone_end_in_one():
    pools, new = [NodePool("f", (offer(1), offer(2)))], [replace(SHARED, zone=None)]
    [alone] = plan([user("x")], pools=pools, volumes=new).purchases
    assert alone.offer.zones == ("east-a", "east-b")
    readers = [user(name, 1, read_only=True) for name in "xyz"]
    purchases = plan(readers, [cloud_host("a", "east-b", gpus=1)], pools, new).purchases
    assert [o.zones for p in purchases for o in (p.offer, *p.fallbacks)] == [("east-b",)] * 4


@pytest.mark.parametrize(
    ("wanted", "reason"),
    [
        (
            user("x", filters=Filters(regions=("west",))),
            "volume `data` (aws east-b) conflicts with `regions: [west]`",
        ),
        (user("x", filters=Filters(zones=("east-a",))), "conflicts with `availability_zones: [east-a]`"),
        (
            job("x", volumes=(mount("data"), mount("west"))),
            "and volume `west` (aws west-a) are in different places",
        ),
        (user("x", nodes=2), "cannot serve 2 nodes at once"),
    ],
)
def test_conflicts_are_named_and_never_mean_anywhere(wanted, reason):
    solution = plan([wanted], PAIR, [NodePool("f", (offer(1, region="west"), offer(2)))], [DATA, WEST])
    assert (solution.purchases, solution.unplaced["x"].status) == ((), "unschedulable")
    assert reason in solution.unplaced["x"].reason


@pytest.mark.slow
def test_with_very_many_shared_volumes_the_other_jobs_are_still_packed_exactly():
    volumes = [replace(DATA, name=f"v{n}") for n in range(80)]
    jobs = [job(f"{v.name}-{n}", 4, volumes=(mount(v.name),)) for v in volumes for n in range(2)]
    jobs += [job(f"job-{n}", gpus) for n, gpus in enumerate([4, 3, 3, 2, 2, 2])]
    solution = plan(jobs, [cloud_host(f"h{n}", "east-b") for n in range(82)], volumes=volumes)
    nodes = nodes_of(solution)
    assert solution.unplaced == {}
    assert all(nodes[f"{v.name}-0"] == nodes[f"{v.name}-1"] for v in volumes)
