"""Each changing cloud call of an `up` and of a `destroy` goes wrong, on every cloud.

Every call fails, loses its reply and is followed by a crash; a quarter of them are also denied, or all
where there are no launch tokens. The next command is `up` or `destroy` by turns. ALL_FAULTS=1 tries every
fault at every call by itself, with both commands after it, which takes several times as long. FAULT_SEED=N
varies the rest.
"""

import os

import pytest

from tests.faults.world import JOBS, NODES
from tests.rigs.abilities import has

ALL = bool(os.environ.get("ALL_FAULTS"))
SEED = int(os.environ.get("FAULT_SEED", 0))
# The changing calls of an `up` or a `destroy`. A sweep that ends sooner has stopped reaching them.
FEWEST_CALLS = {"aws": 7, "azure": 7, "gcp": 7, "lambda": 3, "runpod": 4, "verda": 4}
MOST_CALLS = 40

pytestmark = pytest.mark.slow


def recover_by_up(world, kind, number):
    """Recovers from the fault with an `up`, and returns whether either command got as far as it."""
    with world.disturbed(kind, number) as struck:
        world.up()
        reached = struck()
    assert world.up() is None
    world.assert_converged()
    assert sorted(world.hosts.started) == JOBS

    with world.disturbed(kind, number) as struck:
        error = world.destroy()
        reached |= struck()
    if error:
        up_after_half_a_destroy(world)
        assert world.destroy() is None
    world.assert_empty()
    return reached


def up_after_half_a_destroy(world):
    disks = world.rig.disks()
    error = world.up()
    if error and not disks and world.capabilities.volumes:
        # Jobs never get an empty disk in place of one that the stack remembers.
        assert "volumes.data: its disk" in error and "no longer exists" in error
        assert world.rig.disks() == []
    else:
        assert error is None
        world.assert_converged()
        assert disks in ([], world.rig.disks())


def recover_by_destroy(world, kind, number):
    with world.disturbed(kind, number) as struck:
        world.up()
        reached = struck()
    assert world.destroy() is None
    world.assert_empty()

    assert world.up() is None
    with world.disturbed(kind, number) as struck:
        error = world.destroy()
        reached |= struck()
    if error:
        assert world.destroy() is None
    world.assert_empty()
    return reached


def in_turn(new_world, kind, stride=1):
    """Moves the fault on until no command reaches it, and returns that place."""
    ways = [recover_by_up, recover_by_destroy]
    for number in range(1, MOST_CALLS) if ALL else range(1 + SEED % stride, MOST_CALLS, stride):
        reached = False
        for recover in ways if ALL else [ways[(number + SEED) % 2]]:
            print(f"--- {kind} at {number}: {recover.__name__}")
            reached |= recover(new_world(f"{SEED} {kind} {number}"), kind, number)
        if not reached:
            return number
    raise AssertionError(f"a command made {MOST_CALLS} changing calls")


def test_a_crash_after_any_call_leaks_nothing(new_world, backend):
    assert in_turn(new_world, "crash") > FEWEST_CALLS[backend]


@pytest.mark.parametrize("kind", ["deny", "fail", "lose"] if ALL else ["deny"])
def test_one_bad_call_leaks_nothing(new_world, backend, kind):
    assert in_turn(new_world, kind, stride=4 if has(backend, "tokens") else 1) > FEWEST_CALLS[backend]


@pytest.mark.parametrize("backend", ["aws"])  # the steps are the same on every cloud
def test_a_crash_before_any_step_is_recorded_leaks_nothing(new_world):
    assert in_turn(new_world, "unrecorded") > 12


@pytest.mark.parametrize("kind", ["fail", "lose"])
def test_a_passing_fault_in_every_call_is_ridden_out(new_world, backend, kind):
    world = new_world(f"{SEED} {kind}")
    struck = world.disturb_every_first_try(kind)

    assert world.up() is None
    world.assert_converged()
    assert len(world.rig.machine_by_id) == NODES, "none was bought twice"
    assert sorted(world.hosts.started) == JOBS

    assert world.destroy() is None
    world.assert_empty()
    assert len(struck) >= 2 * FEWEST_CALLS[backend]


def test_a_fleet_that_is_removed_after_a_crash_takes_its_machines_along(new_world):
    world = new_world(SEED)
    volume_comes_first = has(world.rig.backend, volumes="at-launch")
    with world.disturbed("unrecorded", 4 + volume_comes_first):
        world.up()
    assert world.project.applied[-1].startswith("create Launch") and len(world.rig.machines()) == NODES

    world.rig.let_listings_catch_up()  # editing takes longer than listings lag
    world.project.config.update(fleets={}, jobs={}, **({} if volume_comes_first else {"volumes": {}}))
    assert world.up() is None
    assert (world.rig.machines(), world.rig.groups()) == ([], [])


def test_machines_that_vanish_before_the_next_up_sees_them_are_replaced_by_others(new_world):
    """The same order would make the same names, and so pass the new machines off as the old ones."""
    world = new_world(SEED)
    assert world.up() is None
    old = {machine.id for machine in world.rig.machines()}
    for machine_id in old:
        world.rig.vanish(machine_id)
    getattr(world.rig, "operations", {}).clear()  # GCP forgets its request ids after a while

    assert world.up() is None
    world.assert_converged()
    assert old.isdisjoint(machine.id for machine in world.rig.machines())


def test_up_ends_only_when_the_next_command_can_find_its_machines(new_world):
    """A machine can answer SSH before the cloud lists it."""
    world = new_world(SEED)
    world.rig.hidden_polls, world.rig.boot_polls = 8, 0
    assert world.up() is None
    assert all(map(world.rig.visible, world.rig.machines()))
    assert world.destroy() is None
    world.assert_empty()


@pytest.mark.needs(networks=False)
def test_an_accounts_objects_go_with_the_machines_of_a_failed_launch_and_of_a_removed_fleet(new_world):
    world = new_world(SEED)
    rig = world.rig
    rig.set_capacity(rig.region, rig.cluster_type.name, NODES - 1)
    world.up()
    assert "got 1 of 2 new nodes" in world.text
    assert rig.calls_to("create_helper") and rig.helpers() == []

    rig.capacity.clear()
    assert world.up() is None and rig.helpers()
    assert "ssh_cidrs" not in world.text, "the cloud has no such key"
    world.project.config.update(fleets={}, jobs={})
    assert world.up() is None
    assert rig.everything() == rig.disks()


@pytest.mark.needs(tokens=False)
def test_a_machine_that_fails_late_leaves_nothing_and_the_next_up_replaces_it(new_world):
    world = new_world(SEED)
    world.rig.fail_late()
    world.up()  # it has only the one offer
    assert world.up() is None
    world.assert_converged()
    assert len(world.rig.calls_to("launch")) > NODES
    assert world.destroy() is None
    world.assert_empty()


@pytest.mark.needs(volumes="at-launch")
def test_a_destroy_ends_the_unlisted_machine_that_a_killed_up_bought_with_a_volume(new_world):
    world = new_world(SEED)
    world.rig.hidden_polls = 12
    with world.disturbed("crash", NODES, "launch"):
        world.up()
    [holder] = world.rig.disks()[0].attachments
    assert not world.rig.visible(world.rig.machine_by_id[holder])

    assert world.destroy() is None
    world.assert_empty()
