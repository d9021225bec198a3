"""Paper clouds whose machines are bought with their containers or volumes."""

from dataclasses import replace

from gpufleet.clouds.errors import InUse
from gpufleet.model.backends import capabilities
from gpufleet.model.cloud import Attachment, Device
from tests.rigs.paper_cloud import PaperCloud
from tests.rigs.paper_stack import PaperStack

REGIONS = {"runpod": "EU-RO-1", "verda": "FIN-01"}


class LaunchOnlyCloud(PaperCloud):
    """It has no zones, and attaches volumes only in a launch. Containers of `bad_images` never start."""

    def __init__(self, hosts, backend):
        super().__init__(hosts)
        self.backend, self.region, self.zone = backend, REGIONS[backend], ""
        self.enabled, self.bad_images = [self.region], set()
        self.bought_with = {}  # each machine's request, by its id

    def request_of(self, shim):
        return self.bought_with[self.machine_of(shim).ref.id]

    def now_state(self, vm):
        container = vm.ref.id in self.bought_with and self.bought_with[vm.ref.id].container
        if container and container.image in self.bad_images and vm.ref.id not in self.ended:
            return replace(vm, state="stopped", misconfigured=True, reason="no such image")
        return super().now_state(vm)

    def _launch(self, request):
        is_shared = capabilities(self.backend).containers
        if not is_shared and any(self.volumes[disk.id].attachments for disk in request.disks):
            raise InUse("the volume is attached to another machine")
        (machine,) = super()._launch(replace(request, token=f"unique-{len(self.vms)}"))  # it knows no tokens
        machine = self.vms[machine.ref.id] = replace(machine, token=request.token, workload=request.workload)
        self.bought_with[machine.ref.id] = request
        for disk in (self.volumes[ref.id] for ref in request.disks):
            attached = Attachment(
                machine.ref, "vdb", "attached", Device(disk.ref.id, (f"by-id/{disk.ref.id}",))
            )
            self.volumes[disk.ref.id] = replace(disk, attachments=(*disk.attachments, attached))
        return [machine]

    def _find_disk(self, region, disk_id):
        return self.volumes.get(disk_id)

    def _grow_disk(self, ref, size_gb):
        if self.volumes[ref.id].attachments and capabilities(self.backend).volume_rule.known_by_size:
            raise InUse("the volume can't grow while it is attached")
        self.volumes[ref.id] = replace(self.volumes[ref.id], size_gb=size_gb)

    def _retag_disk(self, ref, tags, remove):
        self.volumes[ref.id] = replace(self.volumes[ref.id], retained=tags.get("gpufleet-retain") == "true")

    def _attach(self, *_):
        raise AssertionError("it attaches nothing to a machine that exists")

    _detach = _attach


def stack_on(backend, folder, mode="Deployment", with_aws=False):
    """Returns a PaperStack whose `cloud` is that backend's."""
    stack = PaperStack(folder, mode)
    cloud = stack.cloud = stack.clouds[backend] = LaunchOnlyCloud(stack.hosts, backend)
    cloud.write_catalog(stack.folder)
    backends = stack.config["backends"] if with_aws else {}
    stack.config["backends"] = {**backends, backend: {"regions": [cloud.region]}}
    return stack
