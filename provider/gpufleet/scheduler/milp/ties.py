"""The part of the integer program for jobs that share a volume or want the same port.

These are placed on single machines, each with variables of its own. What they leave of a machine enters its
graph like any other host with that many free blocks.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from gpufleet.scheduler.milp.solver import Linear, TooLarge, ones
from gpufleet.scheduler.packing import Machine, Plan, Seat
from gpufleet.scheduler.reduction import Part, Supply
from gpufleet.scheduler.volumes import Volumes

MOST_TIED_VARIABLES = 4_000  # they take the solver far longer than a graph's do


def remainders(starts: Iterable[int], size: int, times: int) -> set[int]:
    """The free blocks that can be left after taking `size` of them, up to `times` times."""
    return {free - size * n for free in starts for n in range(min(times, free // size) + 1)}


def _with_tied_jobs(plan: Plan) -> dict[Supply, list[tuple[Machine, list[Seat]]]]:
    loads = defaultdict(list)
    for machine in plan:
        if seats := [seat for seat in machine.seats if seat.part.demand.need.tied]:
            loads[machine.supply].append((machine, seats))
    return loads


def _reach(parts: list[Part]) -> dict[Part, int]:
    """How many of a supply's machines each part is offered: as many as it and those before it could fill.

    Any plan can number its machines to fit that, and the solver is spared the other numberings.
    """
    groups: dict[Hashable, int] = {}
    total = 0
    for part in parts:
        anchor = part.demand.need.anchor
        if anchor not in groups:
            total += 1 if anchor else len(part.demand.jobs)
            groups[anchor or part] = total
    return {part: groups[part.demand.need.anchor or part] for part in parts}


@dataclass(eq=False)
class Single:
    supply: Supply
    ranks: dict[Part, int] = field(default_factory=dict)
    mounts: dict[Part, list[dict[str, int]]] = field(default_factory=dict)  # which volume serves each
    left: dict[int, int] = field(default_factory=dict)  # by free blocks; one is set if the machine is used


class Ties:
    def __init__(self, linear: Linear, volumes: Volumes, settled: Plan | None) -> None:
        """With `settled`, tied jobs can only stay on the machines that they have in that plan, or wait."""
        self._linear = linear
        self._volumes = volumes
        self._settled = None if settled is None else _with_tied_jobs(settled)
        self._variables = 0
        self._singles: dict[Supply, list[Single]] = {}
        self._reach: dict[Supply, dict[Part, int]] = {}
        self._attached: dict[str, dict[Single, int]] = defaultdict(dict)
        self._written: dict[str, int] = {}
        self._zones: dict[str, dict[str | None, int]] = defaultdict(dict)

    def add(self, supply: Supply, parts: list[Part], most: int) -> list[Single]:
        if self._settled is not None:
            loads = [list(dict.fromkeys(seat.part for seat in seats)) for _, seats in self._settled[supply]]
            self._singles[supply] = [self._single(supply, load) for load in loads]
            return self._singles[supply]
        reach = self._reach[supply] = _reach(parts)
        count = min(most, max(reach.values(), default=0))
        singles = []
        for n in range(count):
            before = len(self._linear.most)
            singles.append(self._single(supply, [part for part in parts if n < reach[part]]))
            self._variables += len(self._linear.most) - before
            if self._variables > MOST_TIED_VARIABLES:
                raise TooLarge
        for first, second in pairwise(singles):
            self._linear.limit(ones(second.left.values()) | ones(first.left.values(), -1), most=0)
        self._singles[supply] = singles
        return singles

    def finish(self) -> None:
        for name, attached in self._attached.items():
            terms, others = ones(attached.values()), len(attached) - 1
            if not self._volumes[name].multi_attach:
                self._linear.limit(terms, most=1)
            elif name in self._written and others:
                self._linear.limit(terms | {self._written[name]: others}, most=1 + others)
        for zones in self._zones.values():
            self._linear.limit(ones(zones.values()), most=1)

    def ranks(self) -> Iterator[tuple[tuple[Part, Supply], int]]:
        for supply, singles in self._singles.items():
            yield from (((part, supply), v) for single in singles for part, v in single.ranks.items())

    def _single(self, supply: Supply, parts: list[Part]) -> Single:
        linear, single, frees = self._linear, Single(supply), {supply.free}
        ports: dict[int, list[int]] = defaultdict(list)
        for part in parts:
            size, need = part.fits[supply].blocks, part.demand.need
            most = 1 if need.ports else min(len(part.demand.jobs), supply.free // size)
            single.ranks[part] = linear.variable(most)
            frees = remainders(frees, size, most)
            for port in sorted(need.ports):
                ports[port].append(single.ranks[part])
        single.left = {free: linear.variable(1) for free in sorted(frees - {supply.free})}
        linear.limit(ones(single.left.values()), most=1)
        single.mounts = {part: list(self._mounts(single, part)) for part in parts}
        linear.balance(
            {variable: part.fits[supply].blocks for part, variable in single.ranks.items()},
            {variable: supply.free - free for free, variable in single.left.items()},
        )
        for users in ports.values():
            linear.limit(ones(users) | ones(single.left.values(), -1), most=0)
        return single

    def _mounts(self, single: Single, part: Part) -> Iterator[dict[str, int]]:
        linear, ranks = self._linear, single.ranks[part]
        for use, names in zip(part.demand.need.job.volumes, part.fits[single.supply].choices, strict=True):
            serves = {name: self._attachment(name, single) for name in names}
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

    def _attachment(self, name: str, single: Single) -> int:
        linear, attached = self._linear, self._attached[name]
        if single not in attached:
            attached[single] = linear.variable(1)
            linear.limit({attached[single]: 1} | ones(single.left.values(), -1), most=0)
            if self._volumes[name].zone is None and self._volumes[name].multi_attach:
                zones, zone = self._zones[name], single.supply.lot.shared_zone
                if zone not in zones:
                    zones[zone] = linear.variable(1)
                linear.limit({attached[single]: 1, zones[zone]: -1}, most=0)
        return attached[single]

    def write(self, plan: Plan, values: list[int]) -> dict[Machine, int]:
        """Sets this part's variables. Returns the machines that have tied jobs, with what those leave."""
        left = {}
        for supply, loads in _with_tied_jobs(plan).items():
            if reach := self._reach.get(supply):
                loads.sort(key=lambda load: min(reach[seat.part] for seat in load[1]))
            for single, (machine, seats) in zip(self._singles[supply], loads, strict=False):
                left[machine] = Machine(supply, seats).free
                values[single.left[left[machine]]] = 1
                for seat in seats:
                    self._write_seat(single, seat, values)
        return left

    def _write_seat(self, single: Single, seat: Seat, values: list[int]) -> None:
        values[single.ranks[seat.part]] += 1
        uses = seat.part.demand.need.job.volumes
        for use, serves, name in zip(uses, single.mounts[seat.part], seat.volumes, strict=True):
            values[serves[name]] = values[self._attached[name][single]] = 1
            if name in self._written and not use.read_only:
                values[self._written[name]] = 1
            if name in self._zones:
                values[self._zones[name][single.supply.lot.shared_zone]] = 1

    def read(self, values: list[int]) -> Iterator[Machine]:
        for single in (single for singles in self._singles.values() for single in singles):
            seats = []
            for part, variable in single.ranks.items():
                if values[variable]:
                    chosen = [
                        max(serves, key=lambda name: values[serves[name]]) for serves in single.mounts[part]
                    ]
                    seats += [Seat(part, tuple(chosen))] * values[variable]
            if seats:
                yield Machine(single.supply, seats)
