"""What an emulated cloud holds and how it changes, in no cloud's own words."""

import itertools
import math
import threading
import time
from dataclasses import dataclass, field

NEW_ACCOUNT_QUOTA = 8  # machines of one type in one region
RAISED_QUOTA = 10_000


class Refusal(Exception):
    """A cloud's "no". Each emulator words it as its cloud does.

    Kinds: no-capacity, not-in-zone, no-quota, reservation-full, not-found, in-use, not-ready, invalid,
    throttled, denied, unauthenticated, server-error. `code` is the cloud's own, where the raiser knows it.
    """

    def __init__(self, kind, message="", code=None):
        super().__init__(message or kind)
        self.kind, self.message, self.code = kind, message or kind, code


@dataclass(frozen=True)
class MachineType:
    name: str
    cpus: int
    memory_gib: float
    price: float  # on demand in the first region
    gpu_count: int = 0
    gpu_name: str = ""
    gpu_memory_gib: float | None = None
    arch: str = "x86"
    disk_gb: int | None = None  # where the type decides it
    sold_as: str = ""  # its name in the catalog, where several types share one
    flags: str = ""  # of its rows in the catalog


@dataclass(eq=False)
class RigMachine:
    id: str  # equals the adapter's Ref.id, as for disks and groups
    region: str
    zone: str
    instance_type: str
    tags: dict = field(default_factory=dict)
    public_key: str = ""
    spot: bool = False
    disk_gb: int | None = None
    reservation: str | None = None  # the one whose slot it holds
    group: str | None = None
    extra: dict = field(default_factory=dict)  # for one cloud's own details
    identity: str = ""  # equals the adapter's Machine.node_identity
    host_keys: list = field(default_factory=list)  # "TYPE BASE64", as its guest has told the cloud
    state: str = "pending"  # running, stopping, stopped, terminating, terminated
    address: str = ""
    private_address: str = ""
    ssh_port: int = 22  # at `address`
    user: str = ""  # the one login that its key opens, where the cloud decides that
    failure: str = ""  # why it will never run, although its launch was accepted
    preempted: bool = False
    by_guest: bool = False  # it stopped or ended by its own `poweroff`
    impaired: bool = False
    launched_at: float = 0.0
    started_at: float = 0.0  # at its launch, or since
    stopped_at: float | None = None  # the last time, even if it runs again
    changed_at: float = 0.0
    changed_at_poll: int = 0
    visible_at_poll: int = 0


@dataclass(eq=False)
class RigAttachment:
    machine: str
    name: str
    links: tuple = ()
    read_only: bool = False
    state: str = "attaching"  # attached, detaching
    changed_at: float = 0.0
    folder: str | None = None  # where the cloud has mounted it in a container


@dataclass(eq=False)
class RigDisk:
    id: str
    region: str
    zone: str
    size_gb: int
    type: str = ""
    tags: dict = field(default_factory=dict)
    multi_attach: bool = False
    encrypted: bool = True
    extra: dict = field(default_factory=dict)
    attachments: dict = field(default_factory=dict)  # by machine id


@dataclass(eq=False)
class RigThing:
    """A placement group, or an auxiliary resource such as an address, a firewall or an account's key."""

    id: str
    region: str
    zone: str = ""
    kind: str = "group"
    tags: dict = field(default_factory=dict)
    extra: dict = field(default_factory=dict)


@dataclass(eq=False)
class RigReservation:
    id: str  # as a user would write it
    region: str
    zone: str
    instance_type: str
    count: int
    state: str = "active"  # not-started, expired, unusable
    starts_at: float | None = None
    ends_at: float | None = None
    own_placement: bool = False
    used_by_others: int = 0
    extra: dict = field(default_factory=dict)


class CloudState:
    """The state of an emulated cloud.

    Tests set the plain attributes and call the first two groups of methods; emulators call the rest.
    """

    def __init__(self):
        self.lock = threading.RLock()
        self._serial = itertools.count(1)
        self.reset()

    def reset(self):
        """Forgets everything, hooks included, without calling them."""
        with self.lock:
            self.machine_by_id, self.disk_by_id, self.group_by_id, self.helper_by_id = {}, {}, {}, {}
            self.reservation_by_id = {}
            self.capacity, self.quota, self.unsold = {}, {}, set()
            self.quotas_raised = False  # otherwise each is as small as a new account's
            self.polls = 0  # listings of machines so far
            self.boot_seconds = 0.0
            self.boot_polls = 0  # so many listings show a new machine as pending
            self.hidden_polls = 1  # so many listings leave a new machine out
            self.terminate_polls = 0  # so many listings show an ending machine as terminating
            self.linger_polls = 2  # so many listings show an ended machine; with None all do
            self.stop_polls = 0  # so many listings show a machine as stopping
            self.operation_seconds = 0.0  # for terminating, attaching, detaching and long-running operations
            self.late_failures = []  # the `failure` of each of the next machines
            self.quotas_readable = True
            self.stuck_detach = False  # only force ends a detach
            self.starts_sold_out = False  # starting a stopped machine fails for capacity
            self.starts_denied = False  # the caller may not start one, and the cloud's dry run says so
            self.on_launch = None  # (machine id, public key) -> a loopback address
            self.host_keys_of = lambda machine_id: []  # what a new machine's guest will tell the cloud
            self.on_stop = None  # (machine id), also at a preemption that leaves it stopped
            self.on_start = None  # (machine id), once it has its new address
            self.spare_address = self._new_address  # () -> a loopback address that no machine has yet
            self.on_address = lambda machine_id: None  # once it has been given such an address
            self.on_terminate = None  # (machine id)
            self.on_attach = None  # (disk id, machine id, device links)
            self.on_detach = None  # (disk id, machine id) -> False to refuse for now, as while mounted
            self.on_resize = None  # (disk id, size in GB)

    # Setting the scene

    def set_capacity(self, zone, instance_type, machines):
        """Sets how many machines can exist at once outside reservations. It is unlimited until set.

        On a cloud with no zones, a region stands for its zone, and "" for the first region's.
        """
        self.capacity[zone or self.region, instance_type] = machines

    def set_quota(self, region, instance_type, machines, spot=False):
        """Sets a quota, which emulators report in their cloud's unit. It is small until set."""
        self.quota[region, instance_type, spot] = machines

    def raise_quotas(self):
        """Makes every quota ample, but for those that were set. Returns the emulator."""
        self.quotas_raised = True
        return self

    def stop_selling(self, zone, instance_type):
        self.unsold.add((zone or self.region, instance_type))

    def fail_late(self, failure="no-capacity", times=1):
        """Has the next machines fail when their boots would end, although their launches are accepted."""
        self.late_failures += [failure] * times

    def preempt(self, machine_id):
        with self.lock:
            machine = self.machine_by_id[machine_id]
            machine.preempted = True
            self._finish_termination(machine)

    def stop(self, machine_id):
        """Stops the machine at once, as a person would in the console."""
        with self.lock:
            self.halt(self.machine_by_id[machine_id], "stopped")

    def start(self, machine_id):
        """Starts a stopped machine, as a person would in the console."""
        with self.lock:
            self.resume(self.machine_by_id[machine_id])

    def power_off_from_guest(self, machine_id):
        """Does what this cloud does when a running machine's own system powers off."""
        with self.lock:
            self.settle()
            machine = self.machine_by_id[machine_id]
            if machine.state in ("pending", "running"):
                machine.by_guest = True
                self.guest_powered_off(machine)
                self.settle()

    def let_listings_catch_up(self):
        """Lets enough time pass for listings to show every machine that has been launched."""
        with self.lock:
            for machine in self.machine_by_id.values():
                machine.visible_at_poll = 0

    def impair(self, machine_id):
        self.machine_by_id[machine_id].impaired = True

    def vanish(self, machine_id):
        """Removes the machine, as if someone had terminated it long ago."""
        with self.lock:
            self._finish_termination(self.machine_by_id[machine_id])
            del self.machine_by_id[machine_id]

    # Inspection

    def machines(self):
        """Returns the machines that are not terminated, oldest first."""
        with self.lock:
            self.settle()
            return self.live_machines()

    def disks(self):
        with self.lock:
            self.settle()
            return list(self.disk_by_id.values())

    def groups(self):
        with self.lock:
            return list(self.group_by_id.values())

    def helpers(self):
        with self.lock:
            return list(self.helper_by_id.values())

    def everything(self):
        """Returns all that clients made and that is left, tagged or not, but not what a test added."""
        things = [*self.machines(), *self.disks(), *self.groups(), *self.helpers()]
        return [thing for thing in things if not thing.extra.get("planted")]

    # For emulators, which hold the lock

    def serial(self):
        return next(self._serial)

    def live_machines(self):
        return [machine for machine in self.machine_by_id.values() if machine.state != "terminated"]

    def count_listing(self, region):
        """Counts a listing for the machines of its region, since regions are listed in any order."""
        self.polls += 1
        for machine in self.machine_by_id.values():
            if region in self.zones_by_region and machine.region != region:
                machine.visible_at_poll += 1
                machine.changed_at_poll += 1

    def visible(self, machine):
        return self.polls >= machine.visible_at_poll

    def reservation_used(self, reservation):
        ours = sum(machine.reservation == reservation.id for machine in self.live_machines())
        return ours + reservation.used_by_others

    def quota_of(self, region, instance_type, spot=False):
        """Returns how many machines of the type the account may have."""
        default = RAISED_QUOTA if self.quotas_raised else NEW_ACCOUNT_QUOTA
        return self.quota.get((region, instance_type, spot), default)

    def quota_used(self, region, instance_type, spot=False):
        return sum(
            (machine.region, machine.instance_type, machine.spot) == (region, instance_type, spot)
            for machine in self.live_machines()
            if not machine.reservation
        )

    def room(self, zone, instance_type):
        """Returns how many more machines a zone, or a region that has none, can give outside reservations."""
        if (zone, instance_type) in self.unsold:
            return 0
        used = sum(
            (machine.zone or machine.region, machine.instance_type, machine.reservation)
            == (zone, instance_type, None)
            for machine in self.live_machines()
        )
        return self.capacity.get((zone, instance_type), math.inf) - used

    def grant(self, region, zone, instance_type, least, most, spot=False, reservation=None):
        """Returns how many machines can be had, from `least` to `most`. `reservation` is a RigReservation."""
        zone = zone or region
        if (zone, instance_type) in self.unsold:
            raise Refusal("not-in-zone", f"{instance_type} is not sold in {zone}")
        if reservation:
            room = reservation.count - self.reservation_used(reservation)
            if reservation.state != "active" or room < least:
                raise Refusal("reservation-full", f"{reservation.id} has no room for {least}")
            return min(most, room)
        most = min(
            most, self.quota_of(region, instance_type, spot) - self.quota_used(region, instance_type, spot)
        )
        if most < least:
            raise Refusal("no-quota", f"the quota for {instance_type} in {region} is exceeded")
        most = min(most, self.room(zone, instance_type))
        if most < least:
            raise Refusal("no-capacity", f"{zone} has too few {instance_type}")
        return most

    def start_machine(self, machine):
        if self.late_failures:
            machine.failure = self.late_failures.pop(0)
        machine.address = machine.private_address = self._new_address()
        if self.on_launch:
            machine.address = machine.private_address = self.on_launch(machine.id, machine.public_key)
            assert machine.address.startswith("127."), "machines stay on loopback"
        machine.host_keys = self.host_keys_of(machine.id)
        machine.launched_at = machine.started_at = time.time()
        machine.visible_at_poll = self.polls + self.hidden_polls + 1 if self.hidden_polls else 0
        self._move(machine, "pending")
        self.machine_by_id[machine.id] = machine
        return machine

    def _new_address(self):
        high, low = divmod(self.serial() % 60000, 250)
        return f"127.77.{high}.{low + 1}"

    def guest_powered_off(self, machine):
        self.halt(machine)

    def halt(self, machine, state="stopping"):
        """Cuts a machine's power, and keeps its disks."""
        was_on = machine.state in ("pending", "running")
        self._move(machine, state)
        if was_on and self.on_stop:
            self.on_stop(machine.id)

    def check_start(self, machine):
        """Raises if there is no room to start a stopped machine again."""
        if self.starts_sold_out:
            raise Refusal("no-capacity", f"{machine.zone} has too few {machine.instance_type}")

    def keeps_address(self, machine):
        """Returns whether the machine's public address outlasts a stop."""
        return False

    def resume(self, machine):
        assert machine.state == "stopped", machine.state
        machine.preempted, machine.by_guest, machine.started_at = False, False, time.time()
        if not self.keeps_address(machine):
            machine.address = self._new_address()
        self._move(machine, "pending")
        if self.on_start:
            self.on_start(machine.id)

    def end_machine(self, machine):
        if machine.state not in ("terminating", "terminated"):
            machine.by_guest = False
            self._move(machine, "terminating")

    def machine_ended(self, machine):
        """Frees what goes with a machine. Each emulator overrides it."""

    def machine_failed(self, machine):
        """Does what this cloud does with a machine whose `failure` has come."""
        self._finish_termination(machine)

    def remove_group(self, group):
        if any(machine.group == group.id for machine in self.live_machines()):
            raise Refusal("in-use", f"{group.id} is in use")
        del self.group_by_id[group.id]

    def start_attach(self, disk, machine, name, links, read_only=False):
        if machine.state not in ("running", "stopped"):
            raise Refusal("not-ready", f"{machine.id} is not 'running'")
        if machine.id in disk.attachments or (disk.attachments and not disk.multi_attach):
            raise Refusal("in-use", f"{disk.id} is already attached")
        if disk.zone != machine.zone:
            raise Refusal("invalid", f"{disk.id} is not in the zone of {machine.id}")
        attachment = RigAttachment(machine.id, name, tuple(links), read_only, changed_at=time.time())
        if self.on_attach:
            self.on_attach(disk.id, machine.id, attachment.links)
        disk.attachments[machine.id] = attachment
        return attachment

    def attach_at_launch(self, disk, machine, name, links=(), folder=None):
        """Attaches a disk to a machine that has just been started. The emulator has checked that it may."""
        if self.on_attach and links:
            self.on_attach(disk.id, machine.id, tuple(links))
        disk.attachments[machine.id] = RigAttachment(
            machine.id, name, tuple(links), state="attached", folder=folder
        )

    def start_detach(self, disk, machine_id, force=False):
        attachment = disk.attachments[machine_id]
        attachment.state, attachment.changed_at = "detaching", time.time()
        if force:
            self._release(disk, machine_id, force=True)

    def resize_disk(self, disk, size_gb):
        if size_gb < disk.size_gb:
            raise Refusal("invalid", f"{disk.id} cannot shrink")
        disk.size_gb = size_gb
        if self.on_resize:
            self.on_resize(disk.id, size_gb)

    def remove_disk(self, disk):
        if disk.attachments:
            raise Refusal("in-use", f"{disk.id} is attached")
        del self.disk_by_id[disk.id]

    def settle(self):
        """Finishes the changes whose time has come. It runs before each call and each inspection."""
        now = time.time()
        for machine in list(self.machine_by_id.values()):
            if machine.state == "pending" and self._waited(machine, now, self.boot_seconds, self.boot_polls):
                if machine.failure:
                    self.machine_failed(machine)
                else:
                    self._move(machine, "running")
            elif machine.state == "stopping" and self._waited(
                machine, now, self.operation_seconds, self.stop_polls
            ):
                self._move(machine, "stopped")
            elif machine.state == "terminating" and self._waited(
                machine, now, self.operation_seconds, self.terminate_polls
            ):
                self._finish_termination(machine)
            elif machine.state == "terminated" and self._has_lingered(machine):
                del self.machine_by_id[machine.id]
        for disk in self.disk_by_id.values():
            for attachment in list(disk.attachments.values()):
                if now < attachment.changed_at + self.operation_seconds:
                    continue
                if attachment.state == "attaching":
                    attachment.state = "attached"
                elif attachment.state == "detaching" and not self.stuck_detach:
                    self._release(disk, attachment.machine, force=False)

    def _has_lingered(self, machine):
        return self.linger_polls is not None and self.polls >= machine.changed_at_poll + self.linger_polls

    def _waited(self, machine, now, seconds, polls):
        return now >= machine.changed_at + seconds and self.polls >= machine.changed_at_poll + polls

    def _move(self, machine, state):
        machine.state, machine.changed_at, machine.changed_at_poll = state, time.time(), self.polls
        if state in ("stopped", "terminated"):
            machine.stopped_at = machine.changed_at

    def _release(self, disk, machine_id, force):
        refused = self.on_detach and self.on_detach(disk.id, machine_id) is False
        if force or not refused:
            del disk.attachments[machine_id]

    def _finish_termination(self, machine):
        if machine.state == "terminated":
            return
        self._move(machine, "terminated")
        if self.on_terminate:
            self.on_terminate(machine.id)
        for disk in self.disk_by_id.values():
            if machine.id in disk.attachments:
                self._release(disk, machine.id, force=True)
        self.machine_ended(machine)
