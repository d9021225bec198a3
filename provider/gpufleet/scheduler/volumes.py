"""Decides where volumes let a job go, alone and beside the other jobs that use them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations

from gpufleet.model.desired import Job, VolumeUse
from gpufleet.model.placement import VolumeState
from gpufleet.scheduler.matching import Mismatch
from gpufleet.scheduler.node_classes import Candidate, volume_obstacle
from gpufleet.scheduler.workloads import lacks_volume
from gpufleet.spec.unknown import holds_unknown

Volumes = Mapping[str, VolumeState]
Choices = tuple[tuple[str, ...], ...]  # for each of a job's mounts, the volumes that could serve it


def alternatives(use: VolumeUse, rank: int) -> tuple[str, ...]:
    """Returns the volumes of which this rank mounts one."""
    return use.by_rank[min(rank, len(use.by_rank) - 1)]


def _describe(volume: VolumeState) -> str:
    return f"`{volume.name}` ({volume.backend} {volume.zone or volume.region})"


def _describe_any(names: Iterable[str], volumes: Volumes) -> str:
    return "volume " + " or ".join(_describe(volumes[name]) for name in names)


def reach_mismatch(job: Job, rank: int, candidate: Candidate, volumes: Volumes) -> Mismatch | None:
    """Returns the mismatch of the first mount that could not be served here even if nothing else ran."""
    for use in job.volumes:
        names = alternatives(use, rank)
        obstacles = {volume_obstacle(volumes[name], candidate) for name in names}
        if None not in obstacles:
            wording = "cannot attach the type of" if "type" in obstacles else "are away from"
            return Mismatch("volume", f"{wording} {_describe_any(names, volumes)}")
        if all(lacks_volume(candidate, name) for name in names):
            return Mismatch("workload", f"cannot get {_describe_any(names, volumes)} after being bought")
    return None


def choices(job: Job, rank: int, candidate: Candidate, volumes: Volumes) -> Choices:
    """Returns, for each mount, the volumes that attach here and that running jobs leave to this one."""

    def usable(volume: VolumeState, use: VolumeUse) -> bool:
        elsewhere = {*volume.readers, volume.writer} - {None, candidate.host and candidate.host.name}
        if lacks_volume(candidate, volume.name):
            return False
        shareable = volume.multi_attach and use.read_only and volume.writer is None
        return volume_obstacle(volume, candidate) is None and (shareable or not elsewhere)

    return tuple(
        tuple(name for name in alternatives(use, rank) if usable(volumes[name], use)) for use in job.volumes
    )


def anchor(job: Job, volumes: Volumes) -> str | None:
    """Returns a volume that puts the job on one host with all its other users, if it has one."""
    fixed = [use.by_rank[0][0] for use in job.volumes if job.nodes == 1 and len(use.by_rank[0]) == 1]
    return next((name for name in fixed if not (volumes[name].multi_attach or volumes[name].shared)), None)


def contested_volumes(jobs: Iterable[Job], volumes: Volumes) -> set[str]:
    """Returns the volumes through which one waiting rank's placement limits another's."""
    users: dict[str, set[tuple[str, int]]] = defaultdict(set)
    limiting = {v.name for v in volumes.values() if v.zone is None or not v.multi_attach}
    for job in jobs:
        for use in job.volumes:
            for rank in range(job.nodes):
                for name in alternatives(use, rank):
                    users[name].add((job.name, rank))
                    limiting.update(() if use.read_only else (name,))
    return {name for name in limiting if len(users[name]) > 1 and not volumes[name].shared}


@dataclass(frozen=True)
class _VolumeUsers:
    nodes: frozenset[Hashable] = frozenset()
    written: bool = False
    zone: str | None = None


class VolumeUsage:
    """The volumes that a packing has given out so far, and to which nodes."""

    def __init__(self, volumes: Volumes) -> None:
        self._volumes = volumes
        self._users: dict[str, _VolumeUsers] = {}

    def copy(self) -> "VolumeUsage":
        other = VolumeUsage(self._volumes)
        other._users = dict(self._users)
        return other

    def nodes(self, name: str) -> frozenset[Hashable]:
        return self._users.get(name, _VolumeUsers()).nodes

    def allows(self, name: str, use: VolumeUse, node: Hashable, zone: str | None) -> bool:
        """Returns whether the node may mount the volume beside its users so far."""
        volume, users = self._volumes[name], self._users.get(name)
        if users is None or users.nodes == {node} or volume.shared:
            return True
        shareable = volume.multi_attach and use.read_only and not users.written
        return shareable and (volume.zone is not None or users.zone == zone)

    def pick(self, job: Job, options: Choices, node: Hashable, zone: str | None) -> tuple[str, ...] | None:
        """Returns the first volume for each mount that the others' use allows, or None if one has none."""
        picked = []
        for use, names in zip(job.volumes, options, strict=False):
            name = next((name for name in names if self.allows(name, use, node, zone)), None)
            if name is None:
                return None
            picked.append(name)
        return tuple(picked)

    def record(self, job: Job, picked: tuple[str, ...], node: Hashable, zone: str | None) -> None:
        for use, name in zip(job.volumes, picked, strict=False):
            users = self._users.get(name, _VolumeUsers(zone=zone))
            written = users.written or not use.read_only
            self._users[name] = replace(users, nodes=users.nodes | {node}, written=written)


def contradiction(job: Job, volumes: Volumes) -> str | None:
    """Returns which of a job's own constraints leave it nowhere, whatever nodes there are, or None."""
    return next(_contradictions(job, volumes), None)


def _contradictions(job: Job, volumes: Volumes) -> Iterator[str]:
    mounts = [
        names
        for names in dict.fromkeys(alternatives(use, r) for use in job.volumes for r in range(job.nodes))
        if not holds_unknown([(volumes[name].backend, volumes[name].region) for name in names])
    ]
    keys = {"backends": job.filters.backends, "regions": job.filters.regions}
    keys["availability_zones"] = job.filters.zones
    for names in mounts:
        locations = [(volumes[name].backend, volumes[name].region, volumes[name].zone) for name in names]
        for (key, allowed), values in zip(keys.items(), zip(*locations, strict=True), strict=False):
            if allowed is not None and None not in values and not _overlap(allowed, values):
                yield f"{_describe_any(names, volumes)} conflicts with `{key}: [{', '.join(allowed)}]`"
    for first, second in combinations(mounts, 2):
        if not any(_same_location(volumes[a], volumes[b]) for a in first for b in second):
            both = f"{_describe_any(first, volumes)} and {_describe_any(second, volumes)}"
            yield f"{both} are in different places"
    for use in job.volumes:
        names = tuple(dict.fromkeys(name for rank in range(job.nodes) for name in alternatives(use, rank)))
        if len(names) < job.nodes and not (use.read_only and any(volumes[n].multi_attach for n in names)):
            yield (
                f"{_describe_any(names, volumes)} cannot serve {job.nodes} nodes at once: "
                "name a volume for each rank, or mount a `multi_attach` one with `:ro`"
            )


def _overlap(allowed: Iterable[str], values: Iterable[str]) -> bool:
    return bool({name.lower() for name in allowed} & {value.lower() for value in values})


def _same_location(a: VolumeState, b: VolumeState) -> bool:
    return (a.backend, a.region) == (b.backend, b.region) and (not (a.zone and b.zone) or a.zone == b.zone)
