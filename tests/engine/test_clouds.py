"""GCP and Azure, and failover from one cloud to the next."""

import pytest

from tests.engine.stories import alive, sleeper, starts, variables
from tests.rigs.cloud_hosts import CloudHosts
from tests.rigs.cloud_state import MachineType
from tests.rigs.gcp import GcpRig
from tests.rigs.gpus import FakeGpus


class TpuRig(GcpRig):
    other_types = (MachineType("v5litepod-8", 224, 384, 9.6),)

    def catalog_rows(self):
        tpu = {"gpu_count": 1, "gpu_name": "v5litepod-8", "gpu_memory": 128.0, "gpu_vendor": "google"}
        return [row | tpu if row["instance_name"] == "v5litepod-8" else row for row in super().catalog_rows()]


class TpuHosts(CloudHosts):
    def _boot(self, machine):
        address = super()._boot(machine)
        FakeGpus(self.hosts[machine.id].bin, 8, vendor="google")
        return address


@pytest.mark.root
@pytest.mark.parametrize("backend", ["gcp", "azure"])
def test_a_spot_cluster_with_a_volume_and_jobs_outlives_a_preemption(
    backend, request, cloud_project, enter, tmp_path
):
    rig = request.getfixturevalue(backend)
    enter(CloudHosts(rig, tmp_path / "machines"))
    keeper = sleeper(tmp_path, "keeper", "H100:8", volumes=["data:/mnt/data"])
    keeper["commands"].insert(0, f"echo mark >> /mnt/data/marks && cp /mnt/data/marks {tmp_path}")
    project = cloud_project(
        rig,
        fleets={
            "train": {
                "nodes": 2,
                "placement": "cluster",
                "spot_policy": "spot",
                "resources": {"gpu": "H100:8"},
            }
        },
        volumes={"data": {"backend": backend, "region": rig.region, "size": "20GB"}},
        jobs={"keeper": keeper, "other": sleeper(tmp_path, "other", "H100:8")},
    )

    project.up()
    (group,), (disk,) = rig.groups(), rig.disks()
    assert [(m.group, m.zone, m.spot) for m in rig.machines()] == [(group.id, disk.zone, True)] * 2
    (holder,) = disk.attachments
    assert project.nodes[project.jobs["keeper"]["placements"][0]["node"]]["instance_id"] == holder
    assert variables(tmp_path, "keeper")["CUDA_VISIBLE_DEVICES"].count(",") == 7
    (other,) = starts(tmp_path, "other")

    changes = len(rig.changes())
    assert project.preview().steps == {}
    assert len(rig.changes()) == changes

    rig.preempt(holder)
    assert rig.machine_by_id[holder].state == "stopped", "it lingers, and keeps the volume"
    project.up()
    assert [(m.group, m.state) for m in rig.machines()] == [(group.id, "running")] * 2
    assert holder not in [machine.id for machine in rig.machines()]
    starts(tmp_path, "keeper", 2)
    assert (tmp_path / "marks").read_text() == "mark\nmark\n"
    assert starts(tmp_path, "other") == [other] and alive(other)

    project.destroy()
    assert rig.everything() == [] and project.state == []


@pytest.mark.root
def test_a_job_with_a_volume_runs_on_a_whole_tpu(cloud_project, enter, tmp_path):
    rig = enter(TpuRig())
    enter(TpuHosts(rig, tmp_path / "machines"))
    job = sleeper(tmp_path, "jax", "v5litepod-8", volumes=["data:/mnt/data"])
    job["commands"].insert(0, "touch /mnt/data/mark")
    project = cloud_project(
        rig,
        fleets={"tpu": {"nodes": 1, "blocks": "auto", "resources": {"gpu": "v5litepod-8"}}},
        volumes={"data": {"backend": "gcp", "region": rig.region, "size": "20GB"}},
        jobs={"jax": job},
    )

    project.up()
    (machine,), (disk,) = rig.machines(), rig.disks()
    assert "tpu" in machine.extra and list(disk.attachments) == [machine.id]
    assert (project.nodes["tpu-0"]["total_blocks"], project.nodes["tpu-0"]["health"]) == (1, "healthy")
    assert variables(tmp_path, "jax")["PJRT_DEVICE"] == "TPU"
    assert project.preview().steps == {}

    project.destroy()
    assert rig.everything() == []


def test_a_fleet_that_is_sold_out_on_aws_lands_on_gcp_and_leaves_nothing_on_aws(
    aws, gcp, azure, cloud_project
):
    for zone in (zone for zones in aws.zones_by_region.values() for zone in zones):
        aws.set_capacity(zone, aws.cluster_type.name, 1)
    fleet = {"nodes": 2, "placement": "cluster", "shim": False, "resources": {"gpu": "H100:8"}}
    project = cloud_project(aws, gcp, azure, fleets={"train": {**fleet, "backends": ["aws", "gcp", "azure"]}})

    project.up()
    assert {call.region for call in aws.calls_to("launch")} == set(aws.regions)
    assert {node["backend"] for node in project.nodes.values()} == {"gcp"}
    assert project.outputs["hourly_cost"] == 2 * gcp.cluster_type.price
    assert len(gcp.machines()) == 2
    assert azure.changes() == []
    assert aws.everything() == []

    aws.capacity.clear()
    assert project.preview().steps == {}, "a cheaper cloud that has room again moves nothing"

    project.destroy()
    assert [*aws.everything(), *gcp.everything(), *azure.everything()] == []


@pytest.mark.parametrize(
    ("backend", "name", "login"),
    [("gcp", "GCP", "gcloud auth application-default login"), ("azure", "Azure", "az login")],
)
def test_bad_credentials_name_the_cloud_and_how_to_log_in(backend, name, login, request, aws, cloud_project):
    rig = request.getfixturevalue(backend)
    rig.inject("unauthenticated", times=None)
    project = cloud_project(aws, rig, fleets={"train": {"nodes": 1, "resources": {"gpu": "H100:8"}}})

    text = project.up(fails=True).text
    assert name in text and login in text
    assert aws.changes() == [], "it is an error, not a reason to buy elsewhere"
