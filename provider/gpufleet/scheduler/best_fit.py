"""Packs one job at a time: on the node that it fills best, else on the cheapest new one that holds it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby

from gpufleet.scheduler.job_classes import JobClass, room_to_leave
from gpufleet.scheduler.limits import PurchaseCounts, PurchaseLimits, price_of
from gpufleet.scheduler.node_classes import NodeClass
from gpufleet.scheduler.packing import Assignment, Draft, PackedNode, Packing, jobs_placed
from gpufleet.scheduler.preferences import flexible_amounts, placement_order, tightness, urgency
from gpufleet.scheduler.reduction import JobGroup, NodeGroup, RankGroup, ReducedProblem
from gpufleet.scheduler.room import Fit, Room, held_shares, start_together
from gpufleet.scheduler.volumes import VolumeUsage

_Move = list[tuple[PackedNode, Assignment]]  # one job's ranks


def best_fit(reduced: ReducedProblem, limits: PurchaseLimits, start: Packing) -> Packing:
    """Returns `start` with every further job that can be added to it."""
    packer = _Packer(reduced, limits, start)
    for job_group in placement_order(reduced.job_groups):
        packer.fill(job_group)
    return packer.finish()


def follow_draft(reduced: ReducedProblem, limits: PurchaseLimits, draft: Draft) -> Packing:
    """Returns a packing with as much of the draft as fits, and every job that can be added. It uses it up.

    Nothing takes room from a draft's job that counts for more: one of a higher priority, or with GPUs.
    """
    packer = _Packer(reduced, limits, [])
    for node in dict.fromkeys(node for slots in draft.values() for node, _ in slots):
        if not node.node_group.pool:
            packer.open(node)  # or it would count as unused, and come twice
    ordered = sorted(reduced.job_groups, key=urgency)
    for (_, has_gpus), equals in groupby(ordered, lambda group: (group.priority, group.gpus > 0)):
        job_groups = list(equals)
        for job_group in job_groups:
            packer.follow(job_group, draft)
        # In what is left of the hosts, small jobs with no GPUs make the most jobs.
        for job_group in (
            job_groups if has_gpus or reduced.can_buy else sorted(job_groups, key=flexible_amounts)
        ):
            packer.fill(job_group)
    return packer.finish()


class _Packer:
    """A packing that grows by one job at a time."""

    def __init__(self, reduced: ReducedProblem, limits: PurchaseLimits, start: Packing) -> None:
        self._reduced = reduced
        self._limits = limits
        self._placed = jobs_placed(start)
        self._usage = VolumeUsage(reduced.volumes)
        self._packing: Packing = []
        self._opened: Counter[NodeGroup] = Counter()
        self._purchases: PurchaseCounts = Counter()
        self._ports: dict[PackedNode, set[int]] = defaultdict(set)
        self._rooms: dict[PackedNode, Room] = {}
        # The nodes in the packing, by their room. Dicts stand in for ordered sets.
        self._by_room: dict[NodeGroup, dict[Room, dict[PackedNode, None]]] = defaultdict(dict)
        self._to_leave: dict[NodeClass, Fit] = {}  # by the jobs that are being placed
        self._held_back: dict[JobGroup, None] = {}  # those that have had to leave room for others
        self._anchored: dict[str | None, list[JobGroup]] = defaultdict(list)
        for job_group in sorted(
            (group for group in reduced.job_groups if group.job_class.anchor), key=urgency
        ):
            self._anchored[job_group.job_class.anchor].append(job_group)
        for old in start:
            node = PackedNode(old.node_group)
            self.open(node)
            self._apply([(node, a) for a in old.assignments])

    def finish(self) -> Packing:
        """Returns the packing, with the idle nodes that the pools' minimums add."""
        for job_group in list(self._held_back):
            self.fill(job_group)  # those others may have got a node since
        idle = (self._limits.complete(self._purchases) or self._purchases) - self._purchases
        used = (node for node in self._packing if node.assignments or node.node_group.pool)
        return [*used, *(PackedNode(group) for group in idle.elements())]

    def fill(self, job_group: JobGroup) -> None:
        """Adds as many of the group's jobs as there is room for."""
        self._to_leave.clear()
        if job_group.nodes > 1:
            while self._waits(job_group) and (moves := list(self._cluster_moves(job_group))):
                self._place(min(moves, key=lambda move: self._expense(move) or ()))
            return
        rank_group = job_group.rank_groups[0]
        for node in self._nodes_to_try(rank_group) if self._waits(job_group) else ():
            # A node that has taken a job is tighter than it was, so it stays the best for the next.
            while self._try([(node, self._assign(rank_group, node, self._usage))]):
                if not self._waits(job_group):
                    return

    def follow(self, job_group: JobGroup, draft: Draft) -> None:
        """Adds the group's jobs where the draft has them, if they fit, and takes those off the draft."""
        self._to_leave.clear()
        first = job_group.rank_groups[0]
        if job_group.nodes == 1:
            slots = draft.get(first, [])
            slots[:] = [
                (node, volumes)
                for node, volumes in slots
                if not (
                    self._waits(job_group)
                    and self._try([(node, self._assign(first, node, self._usage, volumes))])
                )
            ]
            return
        by_fleet = {
            g: sorted(draft.get(g, ()), key=lambda s: s[0].node_group.fleet) for g in job_group.rank_groups
        }
        for start in range(0, len(by_fleet[first]), first.width):
            ranks = [(g, *slot) for g, slots in by_fleet.items() for slot in slots[start : start + g.width]]
            if not any(node.has_rank for _, node, _ in ranks):
                self._try([(node, self._assign(g, node, self._usage, volumes)) for g, node, volumes in ranks])

    def _waits(self, job_group: JobGroup) -> bool:
        return self._placed[job_group] < len(job_group.jobs)

    def _try(self, ranks: list[tuple[PackedNode, Assignment | None]]) -> bool:
        """Places a job if each of its ranks has an assignment and the limits allow, and returns whether."""
        move = [(node, assignment) for node, assignment in ranks if assignment]
        if is_possible := len(move) == len(ranks) and self._expense(move) is not None:
            self._place(move)
        return is_possible

    def _place(self, move: _Move) -> None:
        self._apply(move)
        self._placed[move[0][1].job_group] += 1

    def _nodes_to_try(self, rank_group: RankGroup) -> Iterator[PackedNode]:
        """Yields the nodes for a job of one node, best first."""
        anchor = rank_group.job_class.anchor
        if anchor and not self._usage.nodes(anchor):
            # The volume's other users can only follow this one, so look for room for as many as can be.
            return iter(sorted(self._tightest_first(rank_group), key=lambda n: self._shortfall(anchor, n)))
        return self._tightest_first(rank_group)

    def _shortfall(self, anchor: str, node: PackedNode) -> int:
        """Returns how many of the volume's users this node would leave waiting."""
        room, waiting = self._room(node), 0
        for job_group in self._anchored[anchor]:
            fit, left = job_group.rank_groups[0].fits.get(node.node_group), len(job_group.jobs)
            while fit and left and room.holds(fit):
                room, left = room.less(fit), left - 1
            waiting += left
        return waiting

    def _tightest_first(self, rank_group: RankGroup) -> Iterator[PackedNode]:
        """Yields the nodes with room, tightest first, and then new ones of each offer.

        An unused host or an offer comes again for as long as the one before got a job.
        """
        options = []
        for node_group, fit in rank_group.fits.items():
            rooms = {room for room in self._by_room.get(node_group, ()) if room.holds(fit)}
            if self._unused_hosts(node_group) > 0:
                rooms.add(node_group.room)
            options += [(tightness(node_group, room, fit), node_group, room) for room in sorted(rooms)]
        for _, node_group, room in sorted(options, key=lambda option: option[0]):
            yield from list(self._by_room[node_group].get(room, ()))
            while room == node_group.room and self._unused_hosts(node_group) > 0:
                yield (node := PackedNode(node_group))
                if not node.assignments:
                    break
        while True:
            for node in map(PackedNode, self._offers_to_try(rank_group)):
                yield node
                if node.assignments:
                    break
            else:
                return

    def _offers_to_try(self, rank_group: RankGroup) -> list[NodeGroup]:
        """Returns the offers that may be bought for the ranks. Those that a pool needs anyway come first."""
        bought: Counter[str] = Counter()
        for node_group, count in self._purchases.items():
            bought[node_group.fleet] += count
        offers = [group for group in rank_group.fits if group.pool and group not in rank_group.spare_fits]
        least = self._limits.least
        return sorted(
            offers,
            key=lambda g: (
                g.sold_out,
                bought[g.fleet] >= least[g.fleet],
                g.rent,
                g.reservation_index,
                g.price,
            ),
        )

    def _cluster_moves(self, job_group: JobGroup) -> Iterator[_Move]:
        """Yields, for each fleet that has one, the first way to place a multi-node job there."""
        fits = dict.fromkeys(
            node_group for rank_group in job_group.rank_groups for node_group in rank_group.fits
        )
        for fleet in dict.fromkeys(group.fleet for group in fits):
            node_groups = [group for group in fits if group.fleet == fleet]
            known = [node for group in node_groups for node in self._nodes_for_ranks(group, job_group.nodes)]
            offers = [group for group in node_groups if group.pool and not job_group.job_class.job.reuse_only]
            for offer in (None, *offers):
                new = [PackedNode(offer) for _ in range(job_group.nodes)] if offer else []
                move = self._assign_ranks(job_group, [*known, *new])
                if move and self._expense(move) is not None:
                    yield move
                    break

    def _unused_hosts(self, node_group: NodeGroup) -> int:
        """Returns how many of the group's hosts are not in the packing yet."""
        return 0 if node_group.pool else len(node_group.candidates) - self._opened[node_group]

    def _nodes_for_ranks(self, node_group: NodeGroup, most: int) -> list[PackedNode]:
        """Returns the group's nodes in the packing that a rank could join, and up to `most` other hosts."""
        by_room = self._by_room[node_group]
        rooms = sorted(by_room) if node_group.node_class.hardware.flexible else [node_group.room]
        return [
            *(node for room in rooms for node in by_room.get(room, ()) if not node.has_rank),
            *(PackedNode(node_group) for _ in range(min(most, self._unused_hosts(node_group)))),
        ]

    def _assign_ranks(self, job_group: JobGroup, nodes: list[PackedNode]) -> _Move | None:
        """Returns a move that puts each rank on one of `nodes`, or None. It uses up the list."""
        usage = self._usage.copy() if job_group.job_class.tied else self._usage
        move = []
        for rank_group in sorted(job_group.rank_groups, key=lambda group: len(group.fits)):
            for _ in range(rank_group.width):
                found = next(((n, a) for n in nodes if (a := self._assign(rank_group, n, usage))), None)
                if found is None:
                    return None
                node, assignment = found
                nodes.remove(node)
                usage.record(job_group.job_class.job, assignment.volumes, node, node.node_group.shared_zone)
                move.append(found)
        return move

    def _assign(
        self, rank_group: RankGroup, node: PackedNode, usage: VolumeUsage, volumes: tuple[str, ...] = ()
    ) -> Assignment | None:
        """Returns a rank's assignment to the node, or None if its room, ports or volumes forbid that."""
        job_class, fit = rank_group.job_class, rank_group.fits.get(node.node_group)
        if fit is None or not self._has_room(rank_group.job_group, node, fit):
            return None
        if not job_class.ports.isdisjoint(self._ports.get(node, ())):
            return None
        choices = tuple((name,) for name in volumes) or fit.choices
        picked = usage.pick(job_class.job, choices, node, node.node_group.shared_zone)
        return None if picked is None else Assignment(rank_group, picked)

    def _room(self, node: PackedNode) -> Room:
        return self._rooms.get(node) or node.node_group.room

    def _has_room(self, job_group: JobGroup, node: PackedNode, fit: Fit) -> bool:
        room, node_class = self._room(node), node.node_group.node_class
        if not room.holds(fit):
            return False
        if not fit.blocks:
            if node_class not in self._to_leave:
                self._to_leave[node_class] = room_to_leave(self._waiting(), node_class, job_group.priority)
            if not room.less(fit).outlasts(self._to_leave[node_class]):
                self._held_back[job_group] = None
                return False
        if fit.request and node.assignments:
            requests = [each.request for each in (*node.fits, fit) if each.request]
            return all(start_together(node_class.layout, requests, held_shares(node_class.sample.host)))
        return True

    def _waiting(self) -> list[JobClass]:
        served = {
            c for group in self._reduced.job_groups if not self._waits(group) for c in group.job_classes
        }
        return [job_class for job_class in self._reduced.job_classes if job_class not in served]

    def _expense(self, move: _Move) -> tuple[int, ...] | None:
        """Returns a key that sorts moves by what they add to the bill, or None if this one passes a limit."""
        new = Counter(node.node_group for node, _ in move if node.node_group.pool and node not in self._ports)
        if not new:
            return 0, 0, 0, sum(node.node_group.is_rented for node, _ in move)
        counts = self._limits.complete(self._purchases + new)
        if counts is None:
            return None
        sold_out = sum(group.sold_out_price * count for group, count in counts.items())
        return sold_out, sum(group.rent * count for group, count in counts.items()), price_of(counts), 0

    def open(self, node: PackedNode) -> None:
        """Adds an empty node to the packing."""
        node_group = node.node_group
        self._packing.append(node)
        self._ports[node] = set()
        self._opened[node_group] += 1
        self._purchases.update([node_group] if node_group.pool else [])
        self._set_room(node, node_group.room)

    def _set_room(self, node: PackedNode, room: Room) -> None:
        by_room = self._by_room[node.node_group]
        if before := self._rooms.get(node):
            del by_room[before][node]
            if not by_room[before]:
                del by_room[before]
        self._rooms[node] = room
        by_room.setdefault(room, {})[node] = None

    def _apply(self, move: _Move) -> None:
        for node, assignment in move:
            if node not in self._ports:
                self.open(node)
            job_class = assignment.job_class
            node.assignments.append(assignment)
            self._set_room(node, self._rooms[node].less(assignment.rank_group.fits[node.node_group]))
            self._ports[node] |= job_class.ports
            self._usage.record(job_class.job, assignment.volumes, node, node.node_group.shared_zone)
