"""Where volumes let a job go, alone and beside the other jobs that use them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations

from gpufleet.model.desired import Job, VolumeUse
from gpufleet.model.placement import VolumeState
from gpufleet.scheduler.matching import Mismatch
from gpufleet.scheduler.node_classes import Site, volume_obstacle
from gpufleet.spec.unknown import holds_unknown

Volumes = Mapping[str, VolumeState]
Choices = tuple[tuple[str, ...], ...]  # for each of a job's mounts, the volumes that could serve it


def alternatives(use: VolumeUse, rank: int) -> tuple[str, ...]:
    return use.by_rank[min(rank, len(use.by_rank) - 1)]


def _place(volume: VolumeState) -> str:
    return f"`{volume.name}` ({volume.backend} {volume.zone or volume.region})"


def _either(names: Iterable[str], volumes: Volumes) -> str:
    return "volume " + " or ".join(_place(volumes[name]) for name in names)


def reach_mismatch(job: Job, rank: int, site: Site, volumes: Volumes) -> Mismatch | None:
    """The first mount that could not be served here even if nothing else ran."""
    for use in job.volumes:
        names = alternatives(use, rank)
        obstacles = {volume_obstacle(volumes[name], site) for name in names}
        if None not in obstacles:
            wording = "cannot attach the type of" if "type" in obstacles else "are away from"
            return Mismatch("volume", f"{wording} {_either(names, volumes)}")
    return None


def choices(job: Job, rank: int, site: Site, volumes: Volumes) -> Choices:
    """The volumes that attach here and that running jobs leave to this one."""

    def usable(volume: VolumeState, use: VolumeUse) -> bool:
        elsewhere = {*volume.readers, volume.writer} - {None, site.host and site.host.name}
        shareable = volume.multi_attach and use.read_only and volume.writer is None
        return volume_obstacle(volume, site) is None and (shareable or not elsewhere)

    return tuple(
        tuple(name for name in alternatives(use, rank) if usable(volumes[name], use)) for use in job.volumes
    )


def anchor(job: Job, volumes: Volumes) -> str | None:
    """A volume that puts the job on one host with all its other users."""
    fixed = [use.by_rank[0][0] for use in job.volumes if job.nodes == 1 and len(use.by_rank[0]) == 1]
    return next((name for name in fixed if not volumes[name].multi_attach), None)


def contested(jobs: Iterable[Job], volumes: Volumes) -> set[str]:
    """The volumes through which one waiting rank's place limits another's."""
    users: dict[str, set[tuple[str, int]]] = defaultdict(set)
    limiting = {v.name for v in volumes.values() if v.zone is None or not v.multi_attach}
    for job in jobs:
        for use in job.volumes:
            for rank in range(job.nodes):
                for name in alternatives(use, rank):
                    users[name].add((job.name, rank))
                    limiting.update(() if use.read_only else (name,))
    return {name for name in limiting if len(users[name]) > 1}


@dataclass(frozen=True)
class _Use:
    machines: frozenset[Hashable] = frozenset()
    written: bool = False
    zone: str | None = None


class Ledger:
    """The volumes that a plan has given out so far."""

    def __init__(self, volumes: Volumes) -> None:
        self._volumes = volumes
        self._uses: dict[str, _Use] = {}

    def copy(self) -> "Ledger":
        other = Ledger(self._volumes)
        other._uses = dict(self._uses)
        return other

    def machines(self, name: str) -> frozenset[Hashable]:
        return self._uses.get(name, _Use()).machines

    def allows(self, name: str, use: VolumeUse, machine: Hashable, zone: str | None) -> bool:
        volume, so_far = self._volumes[name], self._uses.get(name)
        if so_far is None or so_far.machines == {machine}:
            return True
        shareable = volume.multi_attach and use.read_only and not so_far.written
        return shareable and (volume.zone is not None or so_far.zone == zone)

    def pick(self, job: Job, options: Choices, machine: Hashable, zone: str | None) -> tuple[str, ...] | None:
        """The first volume for each mount that the others' use allows."""
        picked = []
        for use, names in zip(job.volumes, options, strict=False):
            name = next((name for name in names if self.allows(name, use, machine, zone)), None)
            if name is None:
                return None
            picked.append(name)
        return tuple(picked)

    def record(self, job: Job, picked: tuple[str, ...], machine: Hashable, zone: str | None) -> None:
        for use, name in zip(job.volumes, picked, strict=False):
            so_far = self._uses.get(name, _Use(zone=zone))
            written = so_far.written or not use.read_only
            self._uses[name] = replace(so_far, machines=so_far.machines | {machine}, written=written)


def contradiction(job: Job, volumes: Volumes) -> str | None:
    """Which of a job's own constraints leave it nowhere, whatever machines there are."""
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
        places = [(volumes[name].backend, volumes[name].region, volumes[name].zone) for name in names]
        for (key, allowed), values in zip(keys.items(), zip(*places, strict=True), strict=False):
            if allowed is not None and None not in values and not _overlap(allowed, values):
                yield f"{_either(names, volumes)} conflicts with `{key}: [{', '.join(allowed)}]`"
    for first, second in combinations(mounts, 2):
        if not any(_together(volumes[a], volumes[b]) for a in first for b in second):
            yield f"{_either(first, volumes)} and {_either(second, volumes)} are in different places"
    for use in job.volumes:
        names = tuple(dict.fromkeys(name for rank in range(job.nodes) for name in alternatives(use, rank)))
        if len(names) < job.nodes and not (use.read_only and any(volumes[n].multi_attach for n in names)):
            yield (
                f"{_either(names, volumes)} cannot serve {job.nodes} nodes at once: "
                "name a volume for each rank, or mount a `multi_attach` one with `:ro`"
            )


def _overlap(allowed: Iterable[str], values: Iterable[str]) -> bool:
    return bool({name.lower() for name in allowed} & {value.lower() for value in values})


def _together(a: VolumeState, b: VolumeState) -> bool:
    return (a.backend, a.region) == (b.backend, b.region) and (not (a.zone and b.zone) or a.zone == b.zone)
