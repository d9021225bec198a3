"""What a node is bought with and can't get later, and the clouds on which there is such a thing."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

from gpufleet.model.backends import CLOUDS, capabilities
from gpufleet.model.requirements import Blocks

CONTAINER_DIGITS = 10
# The digest of the default GPU image, with no login and no port. It is the same for every component.
DEFAULT_CONTAINER = "0" * CONTAINER_DIGITS


@dataclass(frozen=True)
class Workload:
    """The container that a node is, and the volumes that it has for as long as it exists."""

    container: str = ""  # a digest of its image, its registry user and its ports; "" on a VM
    volumes: tuple[str, ...] = ()  # sorted

    @cached_property
    def digest(self) -> str:
        """Returns what its machine carries as `workload`. That starts with the container's digest."""
        volumes = hashlib.sha256(",".join(self.volumes).encode()).hexdigest()[:6] if self.volumes else ""
        return self.container + volumes


def sells_containers(backend: str) -> bool:
    """Returns whether the backend's machines are containers. Several of those can write to one volume."""
    return backend in CLOUDS and capabilities(backend).containers


def takes_volumes_at_launch(backend: str) -> bool:
    return backend in CLOUDS and capabilities(backend).volumes == "at-launch"


def knows_volumes_by_size(backend: str) -> bool:
    return backend in CLOUDS and capabilities(backend).volume_rule.known_by_size


def has_workloads(backend: str) -> bool:
    return sells_containers(backend) or takes_volumes_at_launch(backend)


def blocks_on(backend: str, blocks: Blocks) -> Blocks:
    """Returns what a fleet's `blocks` comes to on the backend. A container runs one job at a time."""
    return 1 if sells_containers(backend) else blocks
