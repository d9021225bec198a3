"""The part of the integer program for jobs that share a volume or want the same port.

These are placed on single nodes, each with variables of its own. What they leave of a node enters its graph
like any other host with that many free blocks.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from gpufleet.scheduler.milp.solver import LinearSystem, ModelTooLarge, ones
from gpufleet.scheduler.packing import Assignment, PackedNode, Packing
from gpufleet.scheduler.reduction import NodeGroup, RankGroup
from gpufleet.scheduler.volumes import Volumes

MAX_TIED_VARIABLES = 4_000  # they take the solver far longer than a graph's do


def remainders(starts: Iterable[int], size: int, times: int) -> set[int]:
    """Returns the free blocks that can be left after taking `size` of them, up to `times` times."""
    return {free - size * n for free in starts for n in range(min(times, free // size) + 1)}


def _with_tied_jobs(packing: Packing) -> dict[NodeGroup, list[tuple[PackedNode, list[Assignment]]]]:
    """Returns the nodes that have tied jobs, with those jobs' assignments, by node group."""
    loads = defaultdict(list)
    for node in packing:
        if assignments := [a for a in node.assignments if a.job_class.tied]:
            loads[node.node_group].append((node, assignments))
    return loads


def _node_limits(rank_groups: list[RankGroup]) -> dict[RankGroup, int]:
    """Returns how many of a node group's nodes each rank group may use.

    That is as many as it and those before it could fill. Any packing can number its nodes to fit that, and
    the solver is spared the other numberings.
    """
    limits: dict[Hashable, int] = {}
    total = 0
    for rank_group in rank_groups:
        anchor = rank_group.job_class.anchor
        if anchor not in limits:
            total += 1 if anchor else len(rank_group.job_group.jobs)
            limits[anchor or rank_group] = total
    return {group: limits[group.job_class.anchor or group] for group in rank_groups}


@dataclass(eq=False)
class TiedNode:
    """The variables of one node that may take tied jobs."""

    node_group: NodeGroup
    ranks: dict[RankGroup, int] = field(default_factory=dict)
    mounts: dict[RankGroup, list[dict[str, int]]] = field(default_factory=dict)  # which volume serves each
    left: dict[int, int] = field(default_factory=dict)  # by free blocks; one is set if the node is used


class TiedModel:
    """The variables and constraints of tied jobs.

    With `fixed`, they can only stay on the nodes that they have in that packing, or wait.
    """

    def __init__(self, linear: LinearSystem, volumes: Volumes, fixed: Packing | None) -> None:
        self._linear = linear
        self._volumes = volumes
        self._fixed = None if fixed is None else _with_tied_jobs(fixed)
        self._variables = 0
        self._tied_nodes: dict[NodeGroup, list[TiedNode]] = {}
        self._node_limits: dict[NodeGroup, dict[RankGroup, int]] = {}
        self._attached: dict[str, dict[TiedNode, int]] = defaultdict(dict)
        self._written: dict[str, int] = {}
        self._zones: dict[str, dict[str | None, int]] = defaultdict(dict)

    def add(self, node_group: NodeGroup, rank_groups: list[RankGroup], most: int) -> list[TiedNode]:
        """Adds up to `most` nodes of the group for these tied ranks, and returns them."""
        if self._fixed is not None:
            loads = [
                list(dict.fromkeys(a.rank_group for a in assignments))
                for _, assignments in self._fixed[node_group]
            ]
            self._tied_nodes[node_group] = [self._add_node(node_group, load) for load in loads]
            return self._tied_nodes[node_group]
        node_limits = self._node_limits[node_group] = _node_limits(rank_groups)
        count = min(most, max(node_limits.values(), default=0))
        tied_nodes = []
        for n in range(count):
            before = len(self._linear.most)
            tied_nodes.append(
                self._add_node(node_group, [group for group in rank_groups if n < node_limits[group]])
            )
            self._variables += len(self._linear.most) - before
            if self._variables > MAX_TIED_VARIABLES:
                raise ModelTooLarge
        for first, second in pairwise(tied_nodes):
            self._linear.limit(ones(second.left.values()) | ones(first.left.values(), -1), most=0)
        self._tied_nodes[node_group] = tied_nodes
        return tied_nodes

    def finish(self) -> None:
        """Adds the constraints that span nodes: how many may attach each volume, and in which zone."""
        for name, attached in self._attached.items():
            terms, others = ones(attached.values()), len(attached) - 1
            if not self._volumes[name].multi_attach:
                self._linear.limit(terms, most=1)
            elif name in self._written and others:
                self._linear.limit(terms | {self._written[name]: others}, most=1 + others)
        for zones in self._zones.values():
            self._linear.limit(ones(zones.values()), most=1)

    def ranks(self) -> Iterator[tuple[tuple[RankGroup, NodeGroup], int]]:
        """Yields the variables that count tied ranks, each with its rank group and node group."""
        for node_group, tied_nodes in self._tied_nodes.items():
            yield from (
                ((group, node_group), v) for tied_node in tied_nodes for group, v in tied_node.ranks.items()
            )

    def _add_node(self, node_group: NodeGroup, rank_groups: list[RankGroup]) -> TiedNode:
        linear, tied_node, free_counts = self._linear, TiedNode(node_group), {node_group.free}
        ports: dict[int, list[int]] = defaultdict(list)
        for rank_group in rank_groups:
            size, job_class = rank_group.fits[node_group].blocks, rank_group.job_class
            most = 1 if job_class.ports else min(len(rank_group.job_group.jobs), node_group.free // size)
            tied_node.ranks[rank_group] = linear.variable(most)
            free_counts = remainders(free_counts, size, most)
            for port in sorted(job_class.ports):
                ports[port].append(tied_node.ranks[rank_group])
        tied_node.left = {free: linear.variable(1) for free in sorted(free_counts - {node_group.free})}
        linear.limit(ones(tied_node.left.values()), most=1)
        tied_node.mounts = {group: list(self._mounts(tied_node, group)) for group in rank_groups}
        linear.balance(
            {variable: group.fits[node_group].blocks for group, variable in tied_node.ranks.items()},
            {variable: node_group.free - free for free, variable in tied_node.left.items()},
        )
        for users in ports.values():
            linear.limit(ones(users) | ones(tied_node.left.values(), -1), most=0)
        return tied_node

    def _mounts(self, tied_node: TiedNode, rank_group: RankGroup) -> Iterator[dict[str, int]]:
        linear, ranks = self._linear, tied_node.ranks[rank_group]
        choices = rank_group.fits[tied_node.node_group].choices
        for use, names in zip(rank_group.job_class.job.volumes, choices, strict=True):
            serves = {name: self._attachment(name, tied_node) for name in names}
            for name in names:
                if self._volumes[name].multi_attach and not use.read_only:
                    serves[name] = self._writing(name, serves[name])
            linear.limit({ranks: 1} | ones(serves.values(), -linear.most[ranks]), most=0)
            yield serves

    def _writing(self, name: str, attached: int) -> int:
        linear, writing = self._linear, self._linear.variable(1)
        if name not in self._written:
            self._written[name] = linear.variable(1)
        linear.limit({writing: 1, attached: -1}, most=0)
        linear.limit({writing: 1, self._written[name]: -1}, most=0)
        return writing

    def _attachment(self, name: str, tied_node: TiedNode) -> int:
        linear, attached = self._linear, self._attached[name]
        if tied_node not in attached:
            attached[tied_node] = linear.variable(1)
            linear.limit({attached[tied_node]: 1} | ones(tied_node.left.values(), -1), most=0)
            if self._volumes[name].zone is None and self._volumes[name].multi_attach:
                zones, zone = self._zones[name], tied_node.node_group.shared_zone
                if zone not in zones:
                    zones[zone] = linear.variable(1)
                linear.limit({attached[tied_node]: 1, zones[zone]: -1}, most=0)
        return attached[tied_node]

    def write(self, packing: Packing, values: list[int]) -> dict[PackedNode, int]:
        """Sets the tied jobs' variables, and returns the blocks that they leave of each of their nodes."""
        left = {}
        for node_group, loads in _with_tied_jobs(packing).items():
            if node_limits := self._node_limits.get(node_group):
                loads.sort(key=lambda load: min(node_limits[a.rank_group] for a in load[1]))
            for tied_node, (node, assignments) in zip(self._tied_nodes[node_group], loads, strict=False):
                left[node] = PackedNode(node_group, assignments).free
                values[tied_node.left[left[node]]] = 1
                for assignment in assignments:
                    self._write_assignment(tied_node, assignment, values)
        return left

    def _write_assignment(self, tied_node: TiedNode, assignment: Assignment, values: list[int]) -> None:
        values[tied_node.ranks[assignment.rank_group]] += 1
        uses, mounts = assignment.job_class.job.volumes, tied_node.mounts[assignment.rank_group]
        for use, serves, name in zip(uses, mounts, assignment.volumes, strict=True):
            values[serves[name]] = values[self._attached[name][tied_node]] = 1
            if name in self._written and not use.read_only:
                values[self._written[name]] = 1
            if name in self._zones:
                values[self._zones[name][tied_node.node_group.shared_zone]] = 1

    def read(self, values: list[int]) -> Iterator[PackedNode]:
        """Yields the nodes to which the values give tied jobs."""
        for tied_node in (tied_node for tied_nodes in self._tied_nodes.values() for tied_node in tied_nodes):
            assignments = []
            for rank_group, variable in tied_node.ranks.items():
                if values[variable]:
                    chosen = [
                        max(serves, key=lambda name: values[serves[name]])
                        for serves in tied_node.mounts[rank_group]
                    ]
                    assignments += [Assignment(rank_group, tuple(chosen))] * values[variable]
            if assignments:
                yield PackedNode(tied_node.node_group, assignments)
