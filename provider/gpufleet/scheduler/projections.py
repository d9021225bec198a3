"""Restates a problem that has flexible or uneven nodes as one of like blocks, for the integer program.

In the *relaxed* problem a job takes only its GPUs, so nothing does better than its best packing. In the one
that is *rounded up* a node has equal parts, and a job takes enough for its CPUs and memory too.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from dataclasses import replace

from gpufleet.scheduler.packing import Draft, Goal, PackedNode, Packing, job_weights
from gpufleet.scheduler.reduction import JobGroup, NodeGroup, RankGroup, ReducedProblem, dominates
from gpufleet.scheduler.room import Fit, Room

_Parts = Callable[[NodeGroup], int]  # how many a flexible node has
_Size = Callable[[Fit, Room, int], int]  # how many of that many a rank takes


def relaxed(reduced: ReducedProblem) -> "Projection":
    """Returns the problem with no limit on flexible nodes' CPUs and memory, and all GPUs of a host alike."""
    job_groups = [group for group in reduced.job_groups if not _needs_no_block(group)]
    return Projection(reduced, job_groups, lambda group: group.free or 1, lambda fit, *_: fit.blocks)


def rounded_up(reduced: ReducedProblem, only_with_gpus: bool = False) -> "Projection":
    """Returns the problem with a flexible node's room in a part for each free GPU, or with none, each CPU."""
    job_groups = [group for group in reduced.job_groups if not (only_with_gpus and _needs_no_block(group))]
    return Projection(reduced, job_groups, lambda g: g.free if g.block[0] else g.room.cpus, _parts_needed)


def _needs_no_block(job_group: JobGroup) -> bool:
    """Returns whether its jobs can run beside others on some node, and take none of the blocks there."""
    fits = (pair for rank_group in job_group.rank_groups for pair in rank_group.fits.items())
    return any(not fit.blocks and (job_group.nodes == 1 or group.block[0]) for group, fit in fits)


def _parts_needed(fit: Fit, room: Room, parts: int) -> int:
    amounts = zip(fit.amounts, room, strict=False)
    return max(1, *(-(-need * parts // max(1, free)) for need, free in amounts))


class Projection:
    """A problem in which only blocks count, and the way back from its packings.

    `left_out` has what the jobs that it lacks would add to each goal if all were placed.
    """

    def __init__(
        self, reduced: ReducedProblem, job_groups: Sequence[JobGroup], parts: _Parts, size: _Size
    ) -> None:
        self.left_out: Counter[Goal] = Counter()
        for job_group in set(reduced.job_groups).difference(job_groups):
            self.left_out.update(
                {goal: n * len(job_group.jobs) for goal, n in job_weights(job_group).items()}
            )
        self._originals: dict[NodeGroup, NodeGroup] = {}
        self._members: dict[RankGroup, list[RankGroup]] = defaultdict(list)
        self._fits: dict[NodeGroup, dict[RankGroup, Fit]] = {}
        fitting: dict[NodeGroup, dict[RankGroup, Fit]] = defaultdict(dict)
        for rank_group in (rank_group for job_group in job_groups for rank_group in job_group.rank_groups):
            for node_group, fit in rank_group.fits.items():
                fitting[node_group][rank_group] = fit
        self.problem = copy(reduced)
        hosts = (self._project(group, fitting[group], parts, size) for group in reduced.host_groups)
        self.problem.host_groups = [group for group in hosts if group.free and self._fits[group]]
        self.problem.offer_groups = {
            fleet: self._undominated([self._project(group, fitting[group], parts, size) for group in offers])
            for fleet, offers in reduced.offer_groups.items()
        }
        self.problem.job_groups = self._group_jobs(job_groups)

    def draft(self, packing: Packing) -> Draft:
        """Returns where a packing of this problem puts the ranks of the original."""
        draft: Draft = {}
        for members in self._members.values():
            shared = draft[members[0]] = []
            draft |= dict.fromkeys(members, shared)
        for node in packing:
            original = PackedNode(self._originals[node.node_group])
            for assignment in node.assignments:
                draft[self._members[assignment.rank_group][0]].append((original, assignment.volumes))
        return draft

    def _project(self, group: NodeGroup, fits: dict[RankGroup, Fit], parts: _Parts, size: _Size) -> NodeGroup:
        flexible = group.node_class.hardware.flexible
        count = parts(group) if flexible else group.free
        block = group.block if group.block[0] or not flexible else (0, group.room.cpus // max(1, count))
        projected = replace(group, room=Room(count), block=block)
        self._originals[projected] = group

        def blocks(rank_group: RankGroup, fit: Fit) -> int:
            if not flexible:
                return fit.blocks
            return count if rank_group.job_group.nodes > 1 else size(fit, group.room, count)

        self._fits[projected] = {g: Fit(blocks(g, fit), choices=fit.choices) for g, fit in fits.items()}
        return projected

    def _undominated(self, offers: list[NodeGroup]) -> list[NodeGroup]:
        kept: list[NodeGroup] = []
        for offer in offers:
            if not any(dominates(other, offer, self._fits[other], self._fits[offer]) for other in kept):
                kept.append(offer)
        return kept

    def _group_jobs(self, job_groups: Sequence[JobGroup]) -> list[JobGroup]:
        """Returns the job groups that fit some node, with those as one that no longer differ."""
        fits: dict[RankGroup, dict[NodeGroup, Fit]] = defaultdict(dict)
        for node_group in self.problem.node_groups:
            for rank_group, fit in self._fits[node_group].items():
                fits[rank_group][node_group] = fit
        merged: dict[Hashable, JobGroup] = {}
        for job_group in job_groups:
            ranks = job_group.rank_groups
            if not all(fits[rank_group] for rank_group in ranks):
                continue
            stays_apart = job_group.nodes > 1 or job_group.job_class.tied
            key = job_group if stays_apart else (job_group.priority, job_group.gpus, *fits[ranks[0]].items())
            if key not in merged:
                new = merged[key] = JobGroup(job_group.job_class, [])
                new.rank_groups = [RankGroup(new, new.job_class, each.width, fits[each]) for each in ranks]
            merged[key].jobs += job_group.jobs
            for projected, original in zip(merged[key].rank_groups, ranks, strict=True):
                self._members[projected].append(original)
        return list(merged.values())
