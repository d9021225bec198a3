"""Stock, launches, the states of pods, and registry logins."""

from dataclasses import replace

import pytest

from gpufleet.clouds.container_boot import boot_command
from gpufleet.clouds.errors import CloudError, InUse, NoCapacity, NoQuota, OfferRefused, Throttled
from gpufleet.convert.containers import DEFAULT_GPU_IMAGE
from gpufleet.model.cloud import Container
from gpufleet.planning.nodes.discovery import has_ended
from tests.rigs.cloud_state import Refusal
from tests.rigs.cloud_user import OWNER, STRANGER, public_key

PRIVATE = Container("registry.example.com/team/train:1", "robot", "hunter2-secret")


def refuse(kind, message):
    def call(*_):
        raise Refusal(kind, message)

    return call


def test_stock_is_asked_once_for_each_gpu_count_whatever_the_region(rig, cloud):
    rig.set_capacity(rig.region, rig.double_gpu_type.name, 0)
    rig.stop_selling(rig.region, rig.dear_gpu_type.name)
    kinds = rig.gpu_type, rig.double_gpu_type, rig.dear_gpu_type

    def stock(region):
        offers = cloud.availability(region, [rig.offer(kind, region) for kind in kinds])
        assert {offer.zones for offer in offers} == {("",)}
        return [offer.in_stock for offer in offers]

    assert [stock(region) for region in rig.regions] == [[True, False, False], [True] * 3]
    assert [call.params["count"] for call in rig.calls] == ["1", "2"]
    rig.capacity.clear()
    rig.clock.sleep(10)
    assert stock(rig.region) == [True, True, False]


def test_a_gpu_that_runpod_no_longer_has_is_sold_nowhere(rig, cloud):
    [offer] = cloud.availability(rig.region, [rig.offer().changed(instance_type="Tesla K80")])
    assert (offer.zones, offer.in_stock) == ((), False)


def test_a_pod_is_what_its_offer_and_its_container_say(rig, user):
    offer = rig.offer(rig.double_gpu_type, disk_gb=250)
    [machine] = user.boot(offer=offer, container=Container("me/app:2", ports=(8000, 22)), workload="ab12")
    [pod] = rig.machines()
    body = pod.extra["body"]
    assert body["gpu"] == {
        "id": "NVIDIA L4", "count": 2, "minVcpuCountPerGpu": 12, "minRamPerGpu": 50, "minCudaVersion": "12.8",
    }  # fmt: skip
    assert (body["cloud"], body["dataCenterIds"], body["disk"]) == ("SECURE", ["EU-RO-1"], 250)
    assert (body["image"], body["ports"]) == ("me/app:2", ["22/tcp", "8000/tcp"])
    command = boot_command(public_key())
    assert pod.extra["argv"][: len(command)] == command and pod.extra["env"]["RUNPOD_POD_USER"] == "0"
    assert (machine.instance_type, machine.offer_key, machine.workload) == ("NVIDIA L4", offer.key, "ab12")
    assert (machine.ssh_port, machine.ports) == (pod.ssh_port, {"8000": pod.extra["ports"][8000]})


def test_the_default_image_gets_a_host_that_can_run_its_cuda(rig, user):
    user.launch(container=Container(DEFAULT_GPU_IMAGE))
    assert rig.machines()[0].extra["body"]["gpu"]["minCudaVersion"] == "13.0"


def test_an_amd_host_is_not_asked_for_cuda(rig, user):
    shape = rig.offer().shape
    user.launch(offer=rig.offer().changed(shape=replace(shape, gpus=(replace(shape.gpus[0], vendor="amd"),))))
    assert "minCudaVersion" not in rig.machines()[0].extra["body"]["gpu"]


def test_a_host_with_less_than_the_offer_is_not_taken(rig, user):
    with pytest.raises(NoCapacity):
        user.launch(offer=rig.offer().changed(shape=replace(rig.offer().shape, cpus=13)))


def test_the_address_comes_with_the_ssh_port(rig, user):
    rig.port_polls = 2
    user.launch()
    [early], [late], [pod] = user.live(), user.live(), rig.machines()
    assert (early.state, early.public_ip, early.ports) == ("running", None, {})
    assert (late.public_ip, late.ssh_port) == (pod.address, pod.ssh_port)


def test_a_pod_with_no_data_centre_yet_is_listed_in_its_region(rig, user):
    [machine] = user.launch()
    rig.machines()[0].extra["unplaced"] = True
    assert [each.ref for each in user.live()] == [machine.ref] and machine.ref.region == rig.region


def test_the_users_own_pods_are_nobodys_machines(rig, cloud, user):
    user.launch()
    rig.machines()[0].extra["body"]["env"] = {"MODEL": "llama"}
    assert user.live(None) == []


def test_exited_and_broken_pods_exist_until_they_are_deleted(rig, cloud, user):
    [exited] = user.boot()
    rig.stop(exited.ref.id)
    rig.fail_late()
    user.launch(slots=(1,))
    machines = user.live()
    assert [(m.state, m.preempted, has_ended(m)) for m in machines] == [
        ("stopped", False, False),
        ("stopped", True, False),
    ]
    cloud.terminate([machine.ref for machine in machines])
    assert rig.everything() == []


def test_a_locked_pod_keeps_no_other_billing(rig, cloud, user):
    locked, other = user.boot(2)
    rig.machines()[0].extra["locked"] = True
    with pytest.raises(CloudError, match=f"{locked.ref.id}.*locked"):
        cloud.terminate([locked.ref, other.ref])
    assert [pod.id for pod in rig.machines()] == [locked.ref.id]


@pytest.mark.parametrize(
    ("cause", "error", "said"),
    [
        ("sold out", NoCapacity, "no longer any instances"),
        ("rule", OfferRefused, "disk is too large"),
        ("image", CloudError, "of the image python:3.12-slim"),
        ("balance", NoQuota, "Add credit"),
        ("barred", OfferRefused, "may not rent this GPU"),
    ],
)
def test_a_refused_pod_says_whether_another_offer_may_do(rig, user, monkeypatch, cause, error, said):
    rules = {"rule": "disk is too large", "image": 'Container image "python:3.12-slim" was not found'}
    if cause in rules:
        monkeypatch.setattr(rig, "create_pod", refuse("rule", rules[cause]))
    rig.out_of_credit = cause == "balance"
    rig.barred_gpus = {rig.gpu_type.name} if cause == "barred" else set()
    rig.set_capacity(rig.region, rig.gpu_type.name, 0)
    with pytest.raises(CloudError, match=said) as raised:
        user.launch()
    assert type(raised.value) is error


def test_a_login_is_stored_once_for_each_owner_region_and_password(rig, cloud, user):
    user.launch(2, container=PRIVATE)
    assert len(rig.helpers()) == 1
    user.launch(container=replace(PRIVATE, password="new"))
    user.launch(container=PRIVATE, owner=STRANGER)
    user.launch(container=PRIVATE, offer=rig.offer(region=rig.regions[1]))
    passwords = [pod.extra["login"][1] for pod in rig.machines()]
    assert passwords == [PRIVATE.password] * 2 + ["new"] + [PRIVATE.password] * 2
    asked = (rig.region, OWNER), (rig.region, None), (rig.regions[1], OWNER)
    assert [len(cloud.aux_resources(*each)) for each in asked] == [2, 3, 1]
    shown = [login.extra["name"] for login in rig.helpers()], [pod.extra["body"] for pod in rig.machines()]
    assert PRIVATE.password not in repr(shown)


def test_a_login_goes_only_after_its_last_pod_and_may_be_deleted_twice(rig, cloud, user):
    [machine] = user.boot(container=PRIVATE)
    rig.stop(machine.ref.id)
    [login] = cloud.aux_resources(rig.region, OWNER)
    assert login.in_use
    with pytest.raises(InUse):
        cloud.delete_aux_resource(login)
    cloud.terminate([machine.ref])
    assert cloud.aux_resources(rig.region, OWNER) == [replace(login, in_use=False)]
    for _ in range(2):
        cloud.delete_aux_resource(login)
    assert rig.everything() == []


def test_a_launch_whose_login_got_no_reply_is_safe_to_repeat(rig, cloud, user):
    request = user.request(container=PRIVATE)
    rig.inject("lose", "create_helper")
    with pytest.raises(Throttled):
        cloud.launch(request)
    cloud.launch(request)
    assert (len(rig.machines()), len(rig.helpers())) == (1, 1)


def test_a_login_that_is_cleaned_up_during_a_launch_is_stored_again(rig, cloud, user, monkeypatch):
    request, create = user.request(container=PRIVATE), rig.create_pod
    with monkeypatch.context() as patch:
        patch.setattr(rig, "create_pod", lambda sent: rig.helper_by_id.clear() or create(sent))
        with pytest.raises(Throttled):
            cloud.launch(request)
    cloud.launch(request)
    assert [pod.extra["login"] for pod in rig.machines()] == [("robot", PRIVATE.password)]


@pytest.mark.parametrize("kind", ["invalid", "rule", "denied"])
def test_a_refusal_that_quotes_the_password_is_not_shown(rig, user, monkeypatch, kind):
    monkeypatch.setattr(rig, "create_login", refuse(kind, f"bad value {PRIVATE.password}"))
    with pytest.raises(CloudError, match="registry login") as raised:
        user.launch(container=PRIVATE)
    assert PRIVATE.password not in str(raised.value)
