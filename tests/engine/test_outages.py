"""What a stack had in a cloud that can't be asked is neither forgotten, bought again nor swept."""

import pytest

from tests.rigs.paper_stack import MODES, PaperStack, cloud_fleet, job, ssh_fleet


@pytest.mark.parametrize("mode", MODES)
def test_nodes_that_were_just_bought_are_not_bought_again_in_another_cloud(tmp_path, mode):
    stack = PaperStack(tmp_path, mode, backends=("aws", "gcp"))
    stack.config |= {"fleets": {"pool": cloud_fleet(2)}, "jobs": {"a": job()}}
    stack.up()
    with stack.outage(next(name for name, cloud in stack.clouds.items() if cloud.live())):
        for _ in range(3):
            assert "pool-0, pool-1, which may have been bought at $2" in stack.up(fails=True).text
    stack.up()
    assert (stack.purchases, stack.hosts.started) == (2, ["a"])


def test_nodes_that_were_just_bought_count_against_the_budget(tmp_path):
    stack = PaperStack(tmp_path, "Deployment", backends=("aws", "gcp"))
    fleets = {"far": cloud_fleet(2, backends=["gcp"]), "near": cloud_fleet("0..2", backends=["aws"])}
    stack.config |= {"budget": 3, "fleets": fleets}
    stack.up()
    stack.config["jobs"] = {name: job(fleets="near") for name in "ab"}
    with stack.outage("gcp"):
        stack.up(fails=True)
    assert len(stack.machines("near")) == 1


def test_a_new_volume_that_is_dropped_meanwhile_keeps_its_protection(tmp_path):
    stack = PaperStack(tmp_path, "Deployment")
    volume = {"backend": "aws", "region": stack.cloud.region, "availability_zone": stack.cloud.zone}
    stack.config["fleets"] = {"lab": ssh_fleet(stack.add_own_host())}
    stack.config["volumes"] = {"data": {**volume, "size": "10GB"}}
    stack.up()
    stack.config["volumes"] = {}
    with stack.outage():
        stack.up(fails=True)
        stack.up(fails=True)
    assert "would delete" in stack.up(fails=True).text
    assert len(stack.cloud.volumes) == 1
