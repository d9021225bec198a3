import pytest

from tests.engine.buying import bare, ids, live
from tests.engine.stories import alive, sleeper, starts


@pytest.fixture
def fleet():
    return {"nodes": 2, "resources": {"gpu": "L4:1"}, "tags": {"team": "a", "old": "x"}}


@pytest.fixture
def busy(aws, aws_hosts, cloud_project, fleet, tmp_path):
    """Returns a deployed project whose file keeps only the job on f-1, that job's name and its process."""
    jobs = {name: sleeper(tmp_path, name, 1) for name in ("first", "second")}
    project = cloud_project(aws, fleets={"f": fleet}, jobs=jobs)
    project.up()
    [kept] = [name for name in jobs if project.jobs[name]["placements"][0]["node"] == "f-1"]
    project.config["jobs"] = {kept: jobs[kept]}
    return project, kept, *starts(tmp_path, kept)


@pytest.mark.root
def test_edits_keep_busy_nodes(aws, busy, fleet, tmp_path):
    project, kept, pid = busy
    before = ids(project)

    fleet |= {"nodes": 3, "tags": {"team": "b"}}
    assert project.up().steps_of("Instance") == {"create": ["Instance f-2"]}
    assert before.items() <= ids(project).items()
    assert [(m.tags["team"], "old" in m.tags) for m in aws.machines()] == [("b", False)] * 3

    # The catalog no longer has the type, either.
    catalog = project.config["catalog"] / "aws.csv"
    rows = catalog.read_text()
    catalog.write_text(rows.replace(aws.gpu_type.name, "g7.xlarge").replace(",0.8,", ",0.3,"))
    fleet["nodes"] = 1
    project.up()
    assert live(aws) == {before["f-1"]} and project.outputs["hourly_cost"] == aws.gpu_type.price
    assert starts(tmp_path, kept) == [pid] and alive(pid)


@pytest.mark.root
def test_removing_a_region_and_then_the_fleet_leaves_nothing(aws, busy, fleet, tmp_path):
    project, kept, pid = busy
    project.up()
    fleet["nodes"] = 1
    project.up()

    old_region, new_region = aws.regions
    project.config["backends"]["aws"]["regions"] = [new_region]
    preview = project.preview().text
    assert f"f-1 is released: aws {old_region} is no longer in gpufleet:backends" in preview
    assert f"This stops the running jobs {kept}." in preview

    project.up()
    assert {thing.region for thing in aws.everything()} == {new_region}
    assert not alive(pid) and alive(starts(tmp_path, kept, 2)[1])

    project.config = {}
    project.up()
    assert aws.everything() == []
    aws.calls.clear()
    assert project.preview().steps == {} and aws.calls == []


def test_a_target_acts_when_edited_and_a_failed_delete_is_not_forgotten(aws, cloud_project):
    nodes = {"min": 1, "target": 3, "max": 4}
    fleets = {"f": bare(nodes), "other": bare(1)}
    project = cloud_project(aws, fleets=fleets, timeouts={"terminate": "2s"})
    project.up()
    before = ids(project)
    assert len(before) == 4

    aws.vanish(before.pop("f-2"))
    del fleets["other"], before["other-0"]
    project.up()
    assert ids(project) == before and live(aws) == set(before.values())

    nodes["target"] = 1
    refusing = aws.inject("fail", "terminate", times=None)
    assert f"Could not terminate f-1 ({before['f-1']}" in project.up(fails=True).text
    refusing.release()
    project.up()
    assert live(aws) == {before["f-0"]}


def test_a_failed_destroy_forgets_no_machine(aws, cloud_project):
    project = cloud_project(aws, fleets={"f": bare(1)}, timeouts={"terminate": "2s"})
    project.up()
    before = ids(project)

    refusing = aws.inject("fail", "terminate", times=None)
    assert f"Could not terminate f-0 ({before['f-0']}" in project.destroy(fails=True).text
    assert project.kinds["Instance"] == 1 and live(aws) == {before["f-0"]}
    refusing.release()
    project.destroy()
    assert aws.everything() == [] and not project.kinds
