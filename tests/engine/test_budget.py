from tests.engine.buying import bare, sell_out
from tests.engine.stories import sleeper
from tests.rigs.cloud_state import MachineType


def test_the_budget_caps_the_plan_and_failover_across_fleets(aws, cloud_project):
    project = cloud_project(aws, budget=10, fleets={"a": bare(3, "H100:1")})
    refusal = project.preview(fails=True).text
    assert "would cost $12.00/h (a: 3 for $12.00/h), which is over its budget of $10.00/h" in refusal
    assert aws.changes() == []

    # Each fleet could afford its own dear fall-back, but not both.
    sell_out(aws, aws.gpu_type)
    project.config |= {"budget": 6, "fleets": {"a": bare(1, 1), "b": bare(1, 1)}}
    failure = project.up(fails=True).text
    assert "over gpufleet:budget, which leaves $2.00/h for these nodes" in failure
    [dear] = aws.machine_by_id.values()
    assert dear.instance_type == aws.dear_gpu_type.name

    aws.set_capacity("us-west-2b", aws.gpu_type.name, 1)
    project.up()
    assert project.nodes["a-0"]["instance_id"] == dear.id
    assert (project.nodes["b-0"]["zone"], project.outputs["hourly_cost"]) == ("us-west-2b", 4.88)
    assert len(aws.machine_by_id) == 2


def test_a_fleet_buys_the_cheapest_mix_for_its_jobs_within_the_budget(aws, cloud_project, tmp_path):
    aws.other_types = (MachineType("g6.12xlarge", 48, 192, 2.5, 4, "L4", 24.0),)
    jobs = {f"job{number}": sleeper(tmp_path, "job", "L4:1") for number in range(6)}
    fleet = {"nodes": "0..9", "blocks": "auto", "resources": {"gpu": "1.."}}
    preview = cloud_project(aws, budget=4, fleets={"f": fleet}, jobs=jobs).preview()
    assert preview.text.count(" assigned ") == 5 and "left of the budget" in preview.text
    assert "Total: 2 nodes, $3.30/h" in preview.text and "g6.12xlarge" in preview.text
