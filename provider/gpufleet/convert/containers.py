"""Works out the container that a job needs, on a cloud whose machines are containers."""

import hashlib
import json
from collections.abc import Mapping

from gpufleet.model.cloud import Container
from gpufleet.model.tasks import Program
from gpufleet.model.workloads import CONTAINER_DIGITS, DEFAULT_CONTAINER
from gpufleet.spec.images import DSTACK, dstack_image
from gpufleet.spec.jobs import JobSpec
from gpufleet.spec.stack import StackSpec
from gpufleet.spec.variables import normalize_references, references, substitute

DEFAULT_GPU_IMAGE = dstack_image("base")


def container_digest(job: JobSpec) -> str:
    """Returns a digest of the job's container, which the program salts before it is stored.

    It leaves out the password, so rotating that buys nothing.
    """
    user = normalize_references(job.registry_auth.username) if job.registry_auth and job.image else ""
    ports = sorted({port.container_port for port in job.ports if not port.address})
    return digest_of_container(Container(job.image or DEFAULT_GPU_IMAGE, user, ports=tuple(ports)))


def digest_of_container(container: Container) -> str:
    if container == Container(DEFAULT_GPU_IMAGE):
        return DEFAULT_CONTAINER
    text = json.dumps([container.image, container.username, container.ports])
    return hashlib.sha256(text.encode()).hexdigest()[:CONTAINER_DIGITS]


def container_of(program: Program) -> Container:
    """Returns the container for a job's program. A port that is kept to one address is not opened."""
    username, password = program.registry_auth or ("", "")
    ports = sorted({port.container for port in program.ports if not port.address})
    return Container(program.image or DEFAULT_GPU_IMAGE, username, password, tuple(ports))


def default_container(spec: StackSpec, environ: Mapping[str, str]) -> Container:
    """Returns the container of a node that is bought for no job."""
    image = spec.default_image
    if image is None or image == DSTACK or any(name not in environ for _, name in references(image)):
        return Container(DEFAULT_GPU_IMAGE)
    return Container(substitute(image, lambda _, name: environ[name]))


def why_vm_only(job: JobSpec) -> str:
    """Returns what a container can't do that the job asks for, to follow "cannot", or ""."""
    volumes = [mount for mount in job.volumes if mount.name]
    obstacles = {
        "run a job on several nodes": job.nodes > 1,
        "be `privileged`": job.privileged and job.image,
        "mount a host's folder": any(mount.instance_path and not mount.optional for mount in job.volumes),
        "mount more than one volume": len(volumes) > 1,
        "mount a volume read-only": any(mount.read_only for mount in volumes),
        "listen on port 22, which their own SSH server has": any(p.container_port == 22 for p in job.ports),
        "run the image's own command: write `commands` or `entrypoint`": not (
            job.to_run or job.entrypoint or job.is_dev_environment
        ),
    }
    return next((text for text, applies in obstacles.items() if applies), "")
