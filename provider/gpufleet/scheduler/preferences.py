"""Says in which order best fit takes the jobs, and tries the nodes for each."""

from collections import defaultdict
from collections.abc import Hashable

from gpufleet.scheduler.reduction import JobGroup, NodeGroup
from gpufleet.scheduler.room import Fit, Room


def placement_order(job_groups: list[JobGroup]) -> list[JobGroup]:
    """Returns the job groups with the most urgent first.

    Each is followed by those that must share its host, before others take the room.
    """
    together: dict[Hashable, list[JobGroup]] = defaultdict(list)
    for job_group in sorted(job_groups, key=urgency):
        together[job_group.priority, job_group.job_class.anchor or job_group].append(job_group)
    return [group for members in together.values() for group in members]


def urgency(job_group: JobGroup) -> tuple[float, ...]:
    """Returns a key that sorts first the jobs of high priority, then the large, then the hard to fit."""
    fits = job_group.rank_groups[0].fits
    fraction = min(fit.blocks / group.node_class.hardware.blocks for group, fit in fits.items())
    larger = (-amount for amount in flexible_amounts(job_group))
    hardest = (len(fits), *larger) if fraction else (*larger, len(fits))
    return -job_group.priority, -job_group.gpus, -job_group.nodes, -fraction, *hardest


def flexible_amounts(job_group: JobGroup) -> tuple[int, int]:
    """Returns the CPUs and memory that one of the jobs takes of a flexible node."""
    return max((fit.cpus, fit.memory_mib) for fit in job_group.rank_groups[0].fits.values())


def tightness(node_group: NodeGroup, room: Room, fit: Fit) -> tuple[int, ...]:
    """Returns a key that sorts hosts before purchases, rented hosts last, and then by added fragmentation.

    A job with no GPUs goes where it can keep the fewest from their CPUs and memory.
    """
    gpus, cpus = node_group.block
    shrink = room.blocks**2 - (room.blocks - fit.blocks) ** 2
    gpus_beside = gpus * (room.blocks + 1) * (not fit.blocks)
    cost = node_group.pool is not None, node_group.is_rented
    return *cost, gpus**2 * shrink, gpus_beside, cpus**2 * shrink, room.cpus, room.memory_mib
