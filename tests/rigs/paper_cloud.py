"""A cloud in memory with one zone, whose machines are paper hosts."""

from dataclasses import replace
from pathlib import Path

from gpufleet.clouds.errors import InUse, NoCapacity
from gpufleet.model.cloud import Device, Disk, Ref
from tests.rigs.memory_cloud import MemoryCloud
from tests.rigs.paper_hosts import paper_key

REGIONS = {"aws": "us-east-1", "gcp": "us-central1"}
# By `gpu`: the instance type, its price, and each GPU's memory in GB.
TYPES = {
    "L4:1": ("small", 1, 24),
    "L4:4": ("medium", 4, 24),
    "L4:8": ("large", 8, 24),
    "H100:1": ("fast-small", 5, 80),
    "H100:4": ("fast-medium", 20, 80),
}
_COLUMNS = (
    "instance_name,location,price,cpu,memory,gpu_count,gpu_name,gpu_memory,spot,disk_size,gpu_vendor,flags,"
    "cpu_arch,provider_data"
)


class PaperCloud(MemoryCloud):
    """`before_call` and `after_call` get each call's name, and may raise."""

    def __init__(self, hosts, backend="aws"):
        super().__init__()
        self.hosts, self.clock, self.backend = hosts, hosts.clock, backend
        self.region = REGIONS[backend]
        self.zone, self.enabled, self.boot_seconds = f"{self.region}-a", [self.region], 30
        self.shims = {}  # by machine id, ended ones too
        self.sold_out = set()  # GPU names
        self.before_call = self.after_call = lambda name: None
        self.on_purchase = lambda machine: None
        self.on_terminate = lambda shim: None
        self.keys_of = lambda machine: [paper_key(machine.public_ip)]

    def __getattr__(self, name):
        effect = super().__getattr__(name)

        def call(*args, **keywords):
            self.before_call(name)
            result = effect(*args, *keywords.values())
            self.after_call(name)
            return result

        return call

    def write_catalog(self, folder):
        location, rows = self.zone if self.backend == "gcp" else self.region, [_COLUMNS]
        for gpu, (kind, price, memory) in TYPES.items():
            name, count = gpu.split(":")
            size = f"{8 * int(count)},{32 * int(count)},{count},{name},{memory}"
            rows.append(f"{kind},{location},{price},{size},False,,nvidia,,x86,{{}}")
            rows.append(f"{kind},{location},{price / 2},{size},True,,nvidia,,x86,{{}}")
        Path(folder, f"{self.backend}.csv").write_text("\n".join(rows) + "\n")

    def machine_of(self, shim):
        """Returns the machine of one of our hosts as it is now, or None for another host."""
        return next((self.now_state(self.vms[id_]) for id_, ours in self.shims.items() if ours is shim), None)

    def preempt(self, shim):
        machine = self.machine_of(shim)
        self.vms[machine.ref.id] = replace(machine, preempted=True, reason="taken back")
        self._end(machine.ref.id)

    def stop_machine(self, shim):
        """Stops it as a person would, in the console."""
        self._halt(self.machine_of(shim).ref.id)

    def start_machine(self, shim):
        self._resume(self.machine_of(shim).ref.id, "running")

    def _halt(self, machine_id, **fields):
        self.shims[machine_id].shut_down()
        super()._halt(machine_id, **fields)

    def _resume(self, machine_id, state):
        self.shims[machine_id].boot()
        super()._resume(machine_id, state)

    def add_machine(self, slot, sold, zone, **more):
        address = f"{'198.51.100' if self.backend == 'aws' else '203.0.113'}.{len(self.vms) + 1}"
        machine = super().add_machine(
            slot, sold, zone, public_ip=address, private_ip=address, disk_gb=sold.shape.disk_gb, **more
        )
        self.shims[machine.ref.id] = self.hosts.add_host(
            address,
            sold.shape,
            devices=lambda: self._links_on(machine.ref),
            poweroff=lambda: self.power_off_from_guest(machine.ref.id),
            has_booted=lambda: self.has_booted(machine),
        )
        return machine

    def _links_on(self, machine):
        attachments = [item for disk in self.volumes.values() for item in disk.attachments]
        return {f"by-id/{item.device.serial}" for item in attachments if item.machine == machine}

    def _end(self, machine_id):
        self.ended[machine_id] = self.clock.now()
        self.shims[machine_id].vanish()
        for disk in list(self.volumes.values()):
            kept = tuple(item for item in disk.attachments if item.machine.id != machine_id)
            self.volumes[disk.ref.id] = replace(disk, attachments=kept)

    def _identity(self):
        return "account"

    def _availability(self, region, offers):
        return [replace(offer, zones=(self.zone,)) for offer in offers]

    def _launch(self, request):
        known = set(self.vms)
        repeated = any(vm.token == request.token for vm in self.vms.values())
        if any(gpu.name in self.sold_out for gpu in request.offer.shape.gpus) and not repeated:
            raise NoCapacity("sold out")
        machines = super()._launch(request)
        machines = [replace(machine, owner=request.owner, fleet=request.fleet) for machine in machines]
        for machine in machines:
            if machine.ref.id not in known:
                self.vms[machine.ref.id] = machine
                self.on_purchase(machine)
        return machines

    def _impaired(self, refs):
        return []

    def _retag(self, refs, tags, remove):
        pass

    def _terminate(self, refs):
        for ref in refs:
            if ref.id in self.vms and ref.id not in self.ended:
                self.shims[ref.id].catch_up()
                self.on_terminate(self.shims[ref.id])
                self._end(ref.id)

    def _create_disk(self, request):
        ref = Ref(self.backend, request.region, request.zone, f"vol-{request.owner}-{request.name}")
        disk = Disk(ref, request.size_gb, request.type or "gp3", request.owner, request.name)
        return self.volumes.setdefault(ref.id, disk)

    def _retag_disk(self, ref, tags, remove):
        pass

    def _attach(self, disk, machine, read_only):
        attachment = super()._attach(disk, machine, read_only)
        if attachment.machine != machine:
            raise InUse("attached elsewhere")
        attachment = replace(attachment, state="attached", device=Device(disk.id, (f"by-id/{disk.id}",)))
        self.volumes[disk.id] = replace(self.volumes[disk.id], attachments=(attachment,))
        return attachment

    def _detach(self, disk, machine, force):
        if disk.id in self.volumes:
            kept = tuple(item for item in self.volumes[disk.id].attachments if item.machine != machine)
            self.volumes[disk.id] = replace(self.volumes[disk.id], attachments=kept)
