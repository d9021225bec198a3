"""Turns a packing's counts back into names: which job has which blocks of which node."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from gpufleet.model.hardware import HostFacts, Shape
from gpufleet.model.placement import NodePool, Placement
from gpufleet.model.tasks import Share
from gpufleet.scheduler import volumes
from gpufleet.scheduler.named_nodes import NamedNode, PlacedRank
from gpufleet.scheduler.packing import Assignment, Packing
from gpufleet.scheduler.purchases import purchases_for
from gpufleet.scheduler.reduction import JobGroup, NodeGroup, RankGroup, ReducedProblem
from gpufleet.scheduler.room import held_shares, start_together
from gpufleet.scheduler.topology import lay_out
from gpufleet.shim.nearness import choose_blocks
from gpufleet.shim.rules import Json
from gpufleet.shim.shares import busy_blocks, share_of
from gpufleet.text import natural_key


@dataclass
class _ShareCache:
    """The shares chosen on one kind of hardware. A large stack repeats a few choices."""

    layout: Json
    known: dict[tuple[frozenset[int], int], Share] = field(default_factory=dict)

    def share(self, free: frozenset[int], blocks: int) -> Share:
        if (free, blocks) not in self.known:
            self.known[free, blocks] = Share(
                **share_of(self.layout, choose_blocks(self.layout, free, blocks))
            )
        return self.known[free, blocks]


class ExpandedPacking:
    """A packing as named nodes, placements and purchases."""

    def __init__(self, reduced: ReducedProblem, packing: Packing) -> None:
        self._reduced = reduced
        self._job_classes = {
            job.name: job_class for job_class in reduced.job_classes for job in job_class.jobs
        }
        self._share_caches: dict[tuple[Shape, HostFacts | None, int, bool], _ShareCache] = {}
        self.usage = volumes.VolumeUsage(reduced.volumes)
        named = sorted(self._name_nodes(packing), key=lambda pair: natural_key(pair[0].name))
        self.nodes = [node for node, _ in named]
        self._assign_jobs(named)
        ranks: dict[str, dict[int, Placement]] = defaultdict(dict)
        for node in self.nodes:
            for placed, share in self._shares(node):
                ranks[placed.job.name][placed.rank] = Placement(node.name, share, placed.volumes)
        self.placements = {job: tuple(p for _, p in sorted(ranks[job].items())) for job in sorted(ranks)}
        self.purchases = purchases_for(reduced, self.nodes)

    def _name_nodes(self, packing: Packing) -> Iterator[tuple[NamedNode, list[Assignment]]]:
        """Yields each packed node as a certain host or slot, with its assignments."""
        hosts = {group: iter(group.candidates) for group in self._reduced.host_groups}
        slots = {pool.fleet: self._free_slots(pool) for pool in self._reduced.pools}
        ordered = sorted(
            packing, key=lambda n: (not n.assignments, n.node_group.candidates[0].position, n.free)
        )
        for packed in ordered:
            node_group: NodeGroup = packed.node_group
            candidate = node_group.candidates[0] if node_group.pool else next(hosts[node_group])
            slot = next(slots[candidate.fleet]) if node_group.pool else 0
            name = candidate.host.name if candidate.host else f"{candidate.fleet}-{slot}"
            yield NamedNode(name, slot, candidate, node_group), packed.assignments

    def _free_slots(self, pool: NodePool) -> Iterator[int]:
        taken = set(pool.taken_slots)
        return (slot for slot in count() if slot not in taken)

    def _assign_jobs(self, named: list[tuple[NamedNode, list[Assignment]]]) -> None:
        """Gives assignments to jobs, both in name order. A multi-node job's are all in one fleet."""
        assignments: dict[tuple[JobGroup, str], dict[RankGroup, list[tuple[NamedNode, Assignment]]]] = {}
        for node, taken in named:
            for assignment in taken:
                job_group = assignment.job_group
                fleet = node.candidate.fleet if job_group.nodes > 1 else ""
                by_rank_group = assignments.setdefault((job_group, fleet), {})
                by_rank_group.setdefault(assignment.rank_group, []).append((node, assignment))
        jobs = {group: iter(group.jobs) for group in self._reduced.job_groups}
        for (job_group, _), by_rank_group in assignments.items():
            width = job_group.rank_groups[0].width
            for start in range(0, len(by_rank_group[job_group.rank_groups[0]]), width):
                job = next(jobs[job_group])
                ranks = [
                    pair
                    for group in job_group.rank_groups
                    for pair in by_rank_group[group][start : start + width]
                ]
                mounts = {tuple(volumes.alternatives(u, r) for u in job.volumes) for r in range(job.nodes)}
                if len(mounts) == 1:
                    ranks.sort(key=lambda pair: natural_key(pair[0].name))
                for rank, (node, assignment) in enumerate(ranks):
                    options = volumes.choices(job, rank, node.candidate, self._reduced.volumes)
                    chosen = assignment.volumes or tuple(names[0] for names in options)
                    fit = assignment.rank_group.fits[node.node_group]
                    node.placed_ranks.append(PlacedRank(job, self._job_classes[job.name], rank, fit, chosen))
                    self.usage.record(job, chosen, node.name, node.node_group.shared_zone)

    def _shares(self, node: NamedNode) -> Iterator[tuple[PlacedRank, Share]]:
        """Yields each of the node's ranks with its share, largest first."""
        host, hardware, node_class = node.candidate.host, node.candidate.hardware, node.node_group.node_class
        shape, facts = (host.shape, host.facts) if host else (hardware.shape, None)
        key = (shape, facts, hardware.blocks, hardware.flexible)
        if (cache := self._share_caches.get(key)) is None:
            cache = self._share_caches[key] = _ShareCache(lay_out(*key).as_json())
        ranks = sorted(node.placed_ranks, key=lambda p: (-p.fit.blocks, natural_key(p.job.name)))
        held = held_shares(host)
        if node_class.picks_gpus:
            requests = [placed.job_class.request(node_class) for placed in ranks]
            for placed, picked in zip(ranks, start_together(cache.layout, requests, held), strict=True):
                assert picked
                yield placed, Share(**picked)
            return
        free = frozenset(range(hardware.blocks)) - busy_blocks(cache.layout, held)
        for placed in ranks:
            share = cache.share(free, placed.fit.blocks)
            free = free.difference(share.blocks)
            yield placed, share
