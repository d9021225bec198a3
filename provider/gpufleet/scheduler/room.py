"""What a node has free, and what one rank takes of that."""

from collections.abc import Sequence
from typing import NamedTuple

from gpufleet.model.desired import Job
from gpufleet.model.placement import Host
from gpufleet.model.queues import ShareRequest
from gpufleet.scheduler.blocks import busy_blocks
from gpufleet.scheduler.hardware import Hardware
from gpufleet.scheduler.topology import host_layout
from gpufleet.shim import flexible, shares
from gpufleet.shim.rules import Json


class Fit(NamedTuple):
    """What one rank takes of a node. CPUs and memory count only where they belong to no block."""

    blocks: int
    cpus: int = 0
    memory_mib: int = 0
    choices: tuple[tuple[str, ...], ...] = ()  # of volumes, for tied jobs; others take the first that serves
    request: ShareRequest | None = None  # set where not all of the free blocks would do

    @property
    def amounts(self) -> tuple[int, int, int]:
        return self.blocks, self.cpus, self.memory_mib


class Room(NamedTuple):
    """What a node has free. CPUs and memory count only where they belong to no block."""

    blocks: int
    cpus: int = 0
    memory_mib: int = 0
    # What would be free if the jobs with GPUs ended.
    lasting_cpus: int = 0
    lasting_memory_mib: int = 0

    def holds(self, fit: Fit) -> bool:
        return fit.blocks <= self.blocks and fit.cpus <= self.cpus and fit.memory_mib <= self.memory_mib

    def outlasts(self, fit: Fit) -> bool:
        """Returns whether the jobs with no GPUs leave the CPUs and memory for the rank."""
        return fit.cpus <= self.lasting_cpus and fit.memory_mib <= self.lasting_memory_mib

    def less(self, fit: Fit) -> "Room":
        lasts = not fit.blocks
        return Room(
            self.blocks - fit.blocks,
            self.cpus - fit.cpus,
            self.memory_mib - fit.memory_mib,
            self.lasting_cpus - fit.cpus * lasts,
            self.lasting_memory_mib - fit.memory_mib * lasts,
        )

    def times(self, *fits: Fit) -> int:
        """Returns how many times it holds all of these ranks."""
        needs = [sum(amounts) for amounts in zip(*(fit.amounts for fit in fits), strict=True)]
        return min((free // need for free, need in zip(self, needs, strict=False) if need), default=1)


def fit_of(job: Job, request: ShareRequest, hardware: Hardware) -> Fit:
    """Returns what must be free for the job's request. A new machine must have its defaults in full."""
    if not hardware.flexible:
        return Fit(request.blocks)
    cpus, memory_mib = (flexible.least_of(hardware.layout, vars(request), key) for key in flexible.DEFAULTS)
    if hardware.for_sale:
        cpus = max(cpus, job.requirements.cpus.min or 0)
        memory_mib = max(memory_mib, job.requirements.memory_mib.min or 0)
    return Fit(request.blocks, cpus, memory_mib)


def empty_room(hardware: Hardware) -> Room:
    if not hardware.flexible:
        return Room(hardware.blocks)
    amounts = hardware.shape.cpus, hardware.usable_memory_mib
    return Room(hardware.blocks if hardware.shape.gpus else 0, *amounts, *amounts)


def host_room(host: Host, hardware: Hardware) -> Room:
    """Returns what the running tasks leave of the host, whichever `blocks` they started under."""
    if not host.held:
        return empty_room(hardware)
    if not host.flexible:
        return Room(host.blocks - len(busy_blocks(host)))
    layout, held = host_layout(host).as_json(), held_shares(host)
    now = flexible.room(layout, held)
    lasting = flexible.room(layout, [share for share in held if not share["gpus"]])
    return Room(len(now.blocks), now.cpus, now.memory_mib, lasting.cpus, lasting.memory_mib)


def held_shares(host: Host | None) -> list[Json]:
    return [vars(used.share) for used in host.held] if host else []


def has_tasks(host: Host | None) -> bool:
    return any(not used.share.unusable for used in host.held) if host else False


def has_rank(host: Host | None) -> bool:
    """Returns whether the host runs a rank of one of the stack's jobs on several nodes."""
    return any(used.has_peers for used in host.held) if host else False


def is_uneven(host: Host, hardware: Hardware) -> bool:
    """Returns whether counting the host's free blocks does not tell what fits, since their GPUs differ."""
    has_unusable = any(used.share.unusable for used in host.held)
    return hardware.is_mixed or (has_unusable and len(host.shape.gpus) > host.blocks)


def start_together(layout: Json, requests: Sequence[ShareRequest], held: Sequence[Json]) -> list[Json | None]:
    """Returns a share or None for each request. Whether all get one does not depend on their order."""
    order = sorted(range(len(requests)), key=lambda i: (-requests[i].least_gpus, repr(requests[i])))
    picked = dict(
        zip(order, shares.pick_shares(layout, [vars(requests[i]) for i in order], held), strict=True)
    )
    return [picked[index] for index in range(len(requests))]
