"""Runs that fail or are killed, and changes made behind our back."""

from itertools import count

import pytest

from gpufleet.clouds.registry import connect
from gpufleet.hosts.errors import HostError, Unreachable
from gpufleet.model.cloud import RETAIN_TAG, Ref

pytestmark = [pytest.mark.slow, pytest.mark.needs(volumes="attached")]
aws_only = pytest.mark.parametrize("backend", ["aws"])


def job(*mounts, on=None, **keys):
    volumes = [f"{mount.replace(':ro', '')}:/{mount}" for mount in mounts]
    return {"commands": ["work"], "volumes": volumes, **({"instances": [on]} if on else {}), **keys}


class Stack:
    """Two nodes, and a job on one with the volume `data`. No disk may leave a host that has it mounted."""

    def __init__(self, world, **volume_keys):
        self.world, self.rig, self.project = world, world.rig, world.project
        self.rig.hidden_polls = self.rig.boot_polls = self.rig.terminate_polls = 0
        self.config = world.project.config
        self.config["fleets"] = {"gpu": {"nodes": 2, "placement": "cluster", "resources": {"gpu": "H100:8"}}}
        self.config["jobs"] = {"first": job("data")}
        self.volume = self.config["volumes"]["data"]
        self.volume.update(volume_keys)
        self.pulled, self.rig.on_detach = [], self._detach

    def _detach(self, disk_id, machine_id):
        running = self.rig.machine_by_id[machine_id].state == "running"
        if running and self.mounts(machine_id):
            self.pulled.append(disk_id)

    def mounts(self, machine_id):
        shim = self.world.hosts.shims.get(self.rig.machine_by_id[machine_id])
        return list(shim.mounts.values()) if shim else []

    def up(self, **config):
        self.config.update(config)
        assert self.world.up() is None
        assert self.pulled == []
        return self

    def refused(self, **config):
        self.config.update(config)
        return self.world.up() or "it succeeded"

    def register(self, disk):
        return {"backend": self.rig.backend, "region": disk.region, "volume_id": disk.id}

    def silence(self, machine):
        """Makes the machine stop answering, while the cloud shows it running."""

        def deaf(**_):
            raise Unreachable(f"{machine.id} does not answer.")

        shim = self.world.hosts.shims[machine]
        shim.observe = shim.remove = shim.uninstall = deaf

    @property
    def disk(self):
        (disk,) = self.rig.disks()
        return disk

    @property
    def holder(self):
        (machine,) = self.disk.attachments
        return self.rig.machine_by_id[machine]

    @property
    def running(self):
        """The machine of each job."""
        return {name: machine for machine, name in self.world.hosts.running()}

    def other_node(self):
        (name,) = {"gpu-0", "gpu-1"} - {self.node_of(self.holder)}
        return name

    def node_of(self, machine):
        (holder,) = self.world.hosts.shims[machine].holders
        return holder.partition("/")[2]


@pytest.fixture
def new_stack(new_world):
    return lambda seed=0, **volume_keys: Stack(new_world(seed), **volume_keys)


def interrupted(new_stack, prepare, **volume_keys):
    """Yields a stack for each change to the cloud after which the `up` after `prepare` can be killed."""
    for number in count(1):
        stack = new_stack(number, **volume_keys)
        prepare(stack)
        with stack.world.disturbed("crash", number) as struck:
            stack.world.up()
            if not struck():
                assert number > 2
                return
        yield stack


def with_nodes(stack):
    volumes, jobs = stack.config["volumes"], stack.config["jobs"]
    stack.up(volumes={}, jobs={})
    stack.config.update(volumes=volumes, jobs=jobs)


def test_a_killed_move_can_be_undone(new_stack):
    def move(stack):
        stack.up()
        stack.before = stack.disk, stack.holder, stack.node_of(stack.holder)
        stack.config["jobs"] = {"second": job("data", on=stack.other_node())}

    for stack in interrupted(new_stack, move):
        disk, machine, node = stack.before
        stack.up(jobs={"third": job("data", on=node)})
        assert (stack.disk, stack.holder, stack.running) == (disk, machine, {"third": machine.id})
        assert sum(len(stack.mounts(machine.id)) for machine in stack.rig.machines()) == 1


@aws_only
def test_a_retained_disk_outlives_a_killed_up_and_destroy_alone(new_stack):
    for stack in interrupted(new_stack, with_nodes, retain=True):
        assert stack.world.destroy() is None
        assert (stack.rig.everything(), stack.disk.attachments, stack.pulled) == ([stack.disk], {}, [])


@aws_only
def test_a_disk_that_a_killed_up_made_is_neither_dropped_nor_made_twice(new_stack):
    for stack in interrupted(new_stack, with_nodes):
        disk, volumes = stack.disk, stack.config["volumes"]
        assert f"would delete {disk.id}" in stack.refused(volumes={}, jobs={})
        stack.up(volumes=volumes, jobs={"second": job("data")})
        assert (stack.disk, stack.running) == (disk, {"second": stack.holder.id})


@aws_only
def test_a_volume_dropped_after_a_killed_up_is_unmounted_and_detached(new_stack):
    for stack in interrupted(new_stack, with_nodes, retain=True):
        stack.up(volumes={}, jobs={})
        assert stack.disk.attachments == {}


@aws_only
def test_an_old_record_does_not_take_a_disk_from_its_new_name(new_stack):
    stack = new_stack(retain=True).up()
    machine, node = stack.holder, stack.node_of(stack.holder)
    stack.config.update(volumes={}, jobs={})
    stack.project.is_killed = lambda: any(step.startswith("delete Tasks") for step in stack.project.applied)
    assert stack.world.up()
    stack.project.is_killed = lambda: False

    stack.up(volumes={"new": stack.register(stack.disk)}, jobs={"second": job("new", on=node)})
    assert f"delete VolumeAttachment gpufleet-data@{node}" in stack.project.applied
    assert (stack.holder, stack.running) == (machine, {"second": machine.id})


@aws_only
def test_a_disk_that_awaits_its_delete_cannot_be_registered(new_stack):
    stack = new_stack(retain=False).up()
    stack.rig.inject("deny", "delete_disk")
    assert "Could not delete" in stack.refused(volumes={}, jobs={})
    assert "would still delete it" in stack.refused(volumes={"new": stack.register(stack.disk)})


@aws_only
def test_retain_holds_even_if_its_up_fails(new_stack):
    stack = new_stack().up()
    stack.volume["retain"], stack.config["fleets"]["gpu"]["nodes"] = True, 3
    stack.rig.inject("no-capacity", "launch", times=None)
    assert stack.world.up()
    assert stack.world.destroy() is None
    assert stack.rig.everything() == [stack.disk]


@aws_only
def test_a_retain_tag_that_was_taken_off_comes_back(new_stack):
    stack = new_stack(retain=True).up()
    del stack.disk.tags[RETAIN_TAG]
    assert stack.up().disk.tags[RETAIN_TAG] == "true"


@aws_only
def test_a_disk_that_no_listing_shows_is_still_guarded(new_stack):
    stack = new_stack().up()
    disk, volumes = stack.disk, stack.config["volumes"]
    disk.tags.clear()
    assert "would shrink" in stack.refused(volumes={"data": {**stack.volume, "size": "5GB"}})
    stack.up(volumes=volumes, jobs={})
    assert f"would delete {disk.id}" in stack.refused(volumes={})
    assert stack.disk is disk


@aws_only
def test_a_copy_with_our_tags_is_not_taken_for_the_disk(new_stack):
    stack = new_stack().up().up()
    disk = stack.disk
    copy = stack.rig.add_disk(20, tags=dict(disk.tags), extra={"snapshot": "snap-1"})
    stack.rig.disk_by_id = {copy.id: copy, disk.id: disk}
    stack.up(jobs={"second": job("data", revision="2")})
    assert (list(disk.attachments), copy.attachments) == ([stack.running["second"]], {})
    assert stack.world.destroy() is None
    assert stack.rig.disks() == [copy]


@aws_only
def test_credentials_for_another_account_change_nothing(new_stack):
    stack = new_stack().up()
    ours, stack.rig.caller, changes = stack.rig.caller, "210987654321", len(stack.rig.changes())
    for error in (stack.refused(), stack.world.destroy()):
        assert f"are in {ours}, but" in error and "210987654321" in error
    stack.rig.caller = ours
    assert stack.up().world.hosts.started == ["first"] and len(stack.rig.changes()) == changes


@aws_only
def test_reordering_mounts_swaps_no_disk(new_stack):
    stack = new_stack()
    stack.config["volumes"]["scratch"] = dict(stack.volume)
    stack.up(jobs={"first": job("data:ro", "scratch")})
    assert stack.up(jobs={"first": job("scratch", "data:ro")}).project.applied == []


@aws_only
def test_destroy_forgets_no_machine_whose_tags_were_edited(new_stack):
    stack = new_stack().up()
    tags = {machine: machine.tags for machine in stack.rig.machines()}
    for machine in tags:
        machine.tags = {}
    assert "is running, but aws does not list it" in stack.world.destroy()
    for machine in tags:
        machine.tags = tags[machine]
    assert stack.up().world.hosts.started == ["first"]


@aws_only
@pytest.mark.parametrize("ups", [1, 2])
def test_a_disk_that_is_gone_or_in_another_account_is_not_made_again(new_stack, ups):
    stack = new_stack()
    for _ in range(ups):
        stack.up()
    lost = stack.rig.disk_by_id.pop(stack.disk.id)
    error = stack.refused()
    assert f"{lost.id} no longer exists" in error
    assert "right account" in error
    assert stack.rig.disks() == []

    stack.rig.on_detach = None  # the mount of the lost disk is still on the books
    restored = stack.rig.add_disk(20, zone=lost.zone)
    stack.up(volumes={"data": stack.register(restored)}, jobs={"first": job("data", revision="2")})
    assert stack.running == {"first": stack.holder.id}


@aws_only
def test_a_disk_that_was_detached_by_hand_is_attached_again(new_stack):
    stack = new_stack().up()
    machine = stack.holder
    stack.disk.attachments.clear()
    assert (stack.up().holder, stack.world.hosts.started) == (machine, ["first"])


def test_a_disk_that_another_machine_holds_is_waited_for(new_stack):
    stack = new_stack()
    stack.config["fleets"]["bare"] = {"nodes": 1, "shim": False, "resources": {"gpu": "H100:8"}}
    stack.up(jobs={})
    (machine,) = (m for m in stack.rig.machines() if m not in stack.world.hosts.shims)
    refs = (Ref(stack.rig.backend, thing.region, thing.zone, thing.id) for thing in (stack.disk, machine))
    connect(stack.rig.account()).attach(*refs, False)
    stack.up(jobs={"first": job("data")})
    assert (stack.running, stack.holder) == ({}, machine)


@aws_only
def test_a_volume_stays_on_a_silent_node_and_leaves_a_stopped_one(new_stack):
    stack = new_stack().up().up()
    machine, other = stack.holder, stack.other_node()
    stack.silence(machine)
    stack.up(jobs={"second": job("data", on=other)})
    assert (stack.holder, "second" in stack.running) == (machine, False)

    stack.rig.stop(machine.id)
    stack.up()
    assert stack.holder.id == stack.running["second"] != machine.id


def test_a_silent_node_is_terminated_with_its_disk_in_place(new_stack):
    stack = new_stack(retain=True).up()
    stack.silence(stack.holder)
    assert stack.world.destroy() is None
    assert (stack.rig.machines(), stack.disk.attachments, stack.rig.calls_to("detach")) == ([], {}, [])


@pytest.mark.parametrize("backend", ["gcp", "azure"])
def test_readers_take_over_from_a_writer_on_the_other_clouds(new_stack):
    stack = new_stack(multi_attach=True)
    stack.volume["type"] = stack.rig.multi_attach_disk_type
    stack.up().up(jobs={f"reader{n}": job("data:ro", on=f"gpu-{n}") for n in (0, 1)})
    assert stack.disk.attachments.keys() == set(stack.running.values())
    assert sorted(stack.running) == ["reader0", "reader1"]
    assert stack.up().project.applied == []
    stack.up(jobs={"first": job("data")})
    assert stack.running == {"first": stack.holder.id}


@aws_only
def test_a_volume_follows_a_preempted_job_and_goes_with_its_cloud(new_stack):
    stack = new_stack(retain=True).up()
    disk, lost = stack.disk, stack.holder
    stack.rig.preempt(lost.id)
    assert stack.up().running == {"first": stack.holder.id}
    assert (stack.disk, stack.holder is lost) == (disk, False)

    stack.up(backends={}, fleets={}, volumes={}, jobs={}).up()
    assert (stack.rig.everything(), disk.attachments) == ([disk], {})


@aws_only
def test_a_writer_waits_for_readers_and_they_for_it(new_stack):
    stack = new_stack(multi_attach=True, type="io2")
    stack.config["fleets"]["gpu"]["blocks"] = "auto"
    readers = {f"reader{n}": job("data:ro", on=f"gpu-{n}") for n in (0, 1)}
    stack.up(jobs={})

    def modes():
        return sorted(m.read_only for machine in stack.rig.machines() for m in stack.mounts(machine.id))

    writer = {"writer": job("data", on="gpu-0", priority=1)}
    stack.up(jobs=readers).up(jobs=readers | writer)
    assert (sorted(stack.running), modes()) == (["reader0", "reader1"], [True, True])
    stack.up(jobs=writer).up(jobs=readers | writer)
    assert (sorted(stack.running), modes()) == (["reader0", "writer"], [False])
    stack.up(jobs=readers)
    assert (sorted(stack.running), modes()) == (["reader0"], [False])


@aws_only
def test_a_filesystem_that_cannot_grow_now_holds_up_nothing_else(new_stack):
    stack = new_stack().up()
    shim = stack.world.hosts.shims[stack.holder]

    def refuse(**_):
        raise HostError("no online resizing")

    shim.mount, stack.volume["size"] = refuse, "80GB"
    stack.up(jobs={"first": job("data"), "second": job()})
    assert "data keeps its old size" in stack.world.text
    assert (sorted(stack.running), stack.disk.size_gb) == (["first", "second"], 80)
    del shim.mount
    assert [step.split()[1] for step in stack.up().project.applied] == ["VolumeAttachment"]
    assert stack.up().project.applied == []


@aws_only
def test_volumes_choose_where_nodes_are_bought(new_stack):
    stack = new_stack()
    rig, far = stack.rig, stack.rig.regions[1]
    zone = rig.zones_by_region[far][1]
    stack.config["backends"]["aws"]["regions"] = list(rig.regions)
    stack.config["fleets"] = {"gpu": {"nodes": "0..2"}}
    near = {**stack.volume, "availability_zone": rig.zones[0]}
    volumes = {"near": near, "far": {**near, "region": far, "availability_zone": zone}}

    error = stack.refused(volumes=volumes, jobs={"both": job("near", "far")})
    assert f"`far` (aws {zone}) and volume `near` (aws {rig.zones[0]}) are in different places" in error
    error = stack.refused(jobs={"first": job("far", regions=[rig.region])})
    assert f"conflicts with `regions: [{rig.region}]`" in error

    rig.set_capacity(zone, rig.gpu_type.name, 0)
    either = {"name": ["near", "far"], "path": "/data"}
    stack.up(jobs={"first": {**job(regions=[far], resources={"gpu": 1}), "volumes": [either]}})
    (machine,) = rig.machines()
    assert (machine.zone, machine.instance_type) == (zone, rig.dear_gpu_type.name)
    assert [disk.zone for disk in rig.disks() if disk.attachments] == [zone]
