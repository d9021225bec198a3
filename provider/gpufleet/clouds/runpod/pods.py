"""Writes the request for a pod, reads its refusal, and reads a pod as a machine."""

import json
import re

from gpufleet.clouds.container_boot import boot_command
from gpufleet.clouds.errors import CloudError, NoCapacity, NoQuota, OfferRefused, Throttled
from gpufleet.clouds.marks import MARKS, marked_machine, marks_of
from gpufleet.clouds.rest import Reply
from gpufleet.clouds.runpod.api import BACKEND, Row, detail_of
from gpufleet.model.cloud import Container, LaunchRequest, Machine, Ref
from gpufleet.model.offers import Offer
from gpufleet.shim.pod import VOLUME_FOLDER
from gpufleet.spec.images import cuda_version_of

USER = "root"
SSH_PORT = 22
MIN_CUDA = "12.8"  # the catalog lists only what hosts with this driver have
DEFAULT_DISK_GB = 100
REFUSALS = (400, 402, 403, 404)  # those that `refusal_of` reads

# A pod has no data centre until it is placed, and no GPU if it was started again without one.
_REGION, _TYPE = "gpufleet-region", "gpufleet-type"
_VARIABLES = {mark: mark.replace("gpufleet-", "GPUFLEET_MARK_").upper() for mark in (*MARKS, _REGION, _TYPE)}
_STATES = {"RUNNING": "running", "EXITED": "stopped", "ERROR": "stopped", "TERMINATED": "terminated"}
_REASONS = {
    "EXITED": "its container has exited",
    "ERROR": "Runpod reports an error that it can't recover from",
}
_SOLD_OUT = re.compile(r"instances (currently )?available|does not have the resources", re.IGNORECASE)


def pod_body(request: LaunchRequest, container: Container, registry: str | None, now: float) -> Row:
    """Returns the body that creates the request's one pod. `registry` is the id of its registry login."""
    offer = request.offer
    marks = marks_of(request, USER, now) | {_REGION: offer.region, _TYPE: offer.instance_type}
    env = {_VARIABLES[mark]: value for mark, value in marks.items()}
    env["RUNPOD_POD_USER"] = "0"  # root, whatever the image's USER is
    # Runpod adds a key of the pod's own.
    program, *arguments = boot_command(request.public_key, hidden=[*env, "RUNPOD_API_KEY"])
    body = {
        "name": f"{request.fleet}-{request.slots[0]}",
        "image": container.image,
        "cloud": "SECURE",
        "dataCenterIds": [offer.region],
        "gpu": _gpu(offer, container.image),
        "disk": offer.shape.disk_gb or DEFAULT_DISK_GB,
        "args": json.dumps({"entrypoint": [program], "cmd": arguments}),
        "ports": [f"{port}/tcp" for port in dict.fromkeys((SSH_PORT, *container.ports))],
        "env": env,
        "registry": registry,
    }
    if request.disks:
        body["mounts"] = {"network": [{"volumeId": disk.id, "path": VOLUME_FOLDER} for disk in request.disks]}
    return body


def cuda_filter(offer: Offer, image: str = "") -> dict[str, str]:
    """Returns the demand on the host's driver, which an AMD host could never meet."""
    version = cuda_version_of(image) or MIN_CUDA
    return {"minCudaVersion": version} if offer.shape.gpus[0].vendor == "nvidia" else {}


def refusal_of(reply: Reply, container: Container) -> CloudError | None:
    """Returns what a refused create means, or None if it means what it would for any request."""
    detail = detail_of(reply)
    if reply.status == 402:
        return NoQuota(f"the Runpod account's balance is too low ({detail}). Add credit to it")
    if reply.status == 403:
        is_barred = re.search(r"\b(gpu|pool)", detail, re.IGNORECASE)
        return OfferRefused(f"the Runpod account may not rent this GPU: {detail}") if is_barred else None
    if _SOLD_OUT.search(detail):
        return NoCapacity(detail)
    if "registry auth not found" in detail.lower():
        return Throttled("runpod's registry login was deleted as unused just before the launch.")
    if reply.status == 404 or f'"{container.image}"' in detail:
        return CloudError(f"runpod refused a pod of the image {container.image}: {detail}.")
    # Only its words tell a shortage from a broken rule, so Runpod's advice for any 400 is to try the next.
    return OfferRefused(f"Runpod refused the pod: {detail}")


def machine_of(pod: Row) -> Machine | None:
    """Returns the pod as a machine, or None if gpufleet didn't make it."""
    env, status = pod.get("env") or {}, pod["status"]
    marks = {mark: env.get(variable, "") for mark, variable in _VARIABLES.items()}
    # Runpod adds ports of its own, which are for its HTTP proxy and have private addresses.
    mapped = {
        port["private"]: port
        for port in (pod.get("runtime") or {}).get("ports") or []
        if port.get("ip") and port.get("public") and f"{port.get('private')}/tcp" in pod["ports"]
        if port.get("type", "tcp") == "tcp"
    }
    ssh = mapped.pop(SSH_PORT, {})
    return marked_machine(
        pod_ref(pod),
        marks,
        instance_type=marks[_TYPE],
        state=_STATES.get(status, "pending"),
        public_ip=ssh.get("ip"),
        ssh_port=ssh.get("public", SSH_PORT),
        ports={str(private): port["public"] for private, port in mapped.items()},
        reason=_REASONS.get(status, ""),
        # It has lost its disk and is billed on, so it must be deleted and not kept as a stopped machine is.
        preempted=status == "ERROR",
    )


def pod_ref(pod: Row) -> Ref:
    """Returns the reference to anyone's pod."""
    region = (pod.get("env") or {}).get(_VARIABLES[_REGION]) or pod.get("dataCenterId") or ""
    return Ref(BACKEND, region, "", pod["id"])


def _gpu(offer: Offer, image: str) -> Row:
    shape, count = offer.shape, len(offer.shape.gpus)
    return {
        "id": offer.instance_type,
        "count": count,
        # Rounded down, or the very host that the offer describes could be ruled out.
        "minVcpuCountPerGpu": max(1, shape.cpus // count),
        "minRamPerGpu": max(1, shape.memory_mib // 1024 // count),
        **cuda_filter(offer, image),
    }
