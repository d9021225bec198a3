"""A launch keeps workloads apart, and adopts only a machine that was bought with the one that it needs."""

from dataclasses import replace

from gpufleet.model.cloud import Account, Container, Machine, Ref
from gpufleet.model.orders import Batch, Order
from gpufleet.model.workloads import Workload
from gpufleet.planning.capacity.failover import (
    LaunchProgress,
    candidate_to_adopt,
    launch_candidates,
    next_attempts,
)
from tests.rigs.memory_cloud import OWNER, offer

POD = offer(backend="runpod", zones="a")
ONE, TWO = Workload("1" * 10), Workload("2" * 10, ("data",))
DISK = Ref("runpod", "east", "", "vol-1")
ORDER = Order(
    "train",
    (Batch((0,), (POD,), workloads=(ONE,)), Batch((1,), (POD,), workloads=(TWO,))),
    disks={"data": DISK},
    containers={ONE.container: Container("one"), TWO.container: Container("two")},
)


def requests(order):
    attempts = next_attempts(order, launch_candidates(order), LaunchProgress())
    return [attempt.request(OWNER, order, 0, Account("runpod"), "key", None) for attempt in attempts]


def test_each_workload_has_its_own_request():
    assert [(r.slots, r.container.image, r.disks) for r in requests(ORDER)] == [
        ((0,), "one", ()),
        ((1,), "two", (DISK,)),
    ]


def test_no_machine_is_bought_without_its_disk():
    assert [request.slots for request in requests(replace(ORDER, disks={}))] == [(0,)]


def test_another_workload_has_another_token_and_is_not_adopted():
    edited = replace(ORDER, batches=(Batch((0,), (POD,), workloads=(TWO,)),))
    first = requests(ORDER)[0]
    ref = Ref("runpod", "east", "east-a", "pod-1")
    machine = Machine(ref, OWNER, "train", 0, first.token, "big", POD.key, "running", "root", 0.0)
    machine = replace(machine, workload=first.workload)
    assert candidate_to_adopt(ORDER, launch_candidates(ORDER), LaunchProgress(), machine)
    assert not candidate_to_adopt(edited, launch_candidates(edited), LaunchProgress(), machine)
    assert requests(edited)[0].token != first.token
