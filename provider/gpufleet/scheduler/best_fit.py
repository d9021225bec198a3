"""One job at a time: on the machine that it fills best, else on the cheapest new one that holds it."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

from gpufleet.scheduler.limits import Cart, Limits, price_of
from gpufleet.scheduler.packing import Machine, Plan, Seat, jobs_placed
from gpufleet.scheduler.reduction import Demand, Market, Part, Supply
from gpufleet.scheduler.volumes import Ledger

_Move = list[tuple[Machine, Seat]]  # one job's ranks


def best_fit(market: Market, limits: Limits, start: Plan) -> Plan:
    """`start`, with every further job that can be added to it."""
    packer = _Packer(market, limits, start)
    placed = jobs_placed(start)
    for demand in _in_turn(market.demands):
        for _ in range(len(demand.jobs) - placed[demand]):
            if not packer.place(demand):
                break
    return packer.finish()


def _in_turn(demands: list[Demand]) -> list[Demand]:
    """The most urgent first, each followed by those that must share its host, before others take the room."""
    groups: dict[Hashable, list[Demand]] = defaultdict(list)
    for demand in sorted(demands, key=_urgency):
        groups[demand.priority, demand.need.anchor or demand].append(demand)
    return [demand for group in groups.values() for demand in group]


def _urgency(demand: Demand) -> tuple[float, ...]:
    fits = demand.parts[0].fits
    fraction = min(fit.blocks / supply.lot.blocks for supply, fit in fits.items())
    return -demand.priority, -demand.gpus, -demand.nodes, -fraction, len(fits)


def _tightness(supply: Supply, free: int, blocks: int) -> tuple[int, ...]:
    gpus, cpus = supply.block
    shrink = free**2 - (free - blocks) ** 2
    return supply.pool is not None, gpus**2 * shrink, cpus**2 * shrink


class _Packer:
    def __init__(self, market: Market, limits: Limits, start: Plan) -> None:
        self._limits = limits
        self._ledger = Ledger(market.volumes)
        self._plan: Plan = []
        self._opened: Counter[Supply] = Counter()
        self._cart: Cart = Counter()
        self._ports: dict[Machine, set[int]] = defaultdict(set)
        # The machines in the plan, by their free blocks. Dicts stand in for ordered sets.
        self._room: dict[Supply, dict[int, dict[Machine, None]]] = defaultdict(lambda: defaultdict(dict))
        self._anchored: dict[str | None, list[Demand]] = defaultdict(list)
        for demand in sorted((d for d in market.demands if d.need.anchor), key=_urgency):
            self._anchored[demand.need.anchor].append(demand)
        for old in start:
            machine = Machine(old.supply)
            self._open(machine)
            self._make([(machine, seat) for seat in old.seats])

    def finish(self) -> Plan:
        idle = (self._limits.complete(self._cart) or self._cart) - self._cart
        return [*self._plan, *(Machine(supply) for supply in idle.elements())]

    def place(self, demand: Demand) -> bool:
        if demand.nodes == 1:
            move = next(self._single_moves(demand.parts[0]), None)
        else:
            move = min(self._cluster_moves(demand), key=lambda move: self._price(move) or 0, default=None)
        self._make(move or [])
        return move is not None

    def _single_moves(self, part: Part) -> Iterator[_Move]:
        anchor = part.demand.need.anchor
        candidates = self._candidates(part)
        if anchor and not self._ledger.machines(anchor):
            # The volume's other users can only follow this one, so look for room for as many as can be.
            candidates = iter(sorted(candidates, key=lambda machine: self._shortfall(anchor, machine)))
        for machine in candidates:
            seat = self._seat(part, machine, self._ledger)
            if seat and self._price([(machine, seat)]) is not None:
                yield [(machine, seat)]

    def _shortfall(self, anchor: str, machine: Machine) -> int:
        """How many of the volume's users this machine would leave waiting."""
        free, waiting = machine.free, 0
        for demand in self._anchored[anchor]:
            fit = demand.parts[0].fits.get(machine.supply)
            taken = min(len(demand.jobs), free // fit.blocks) if fit else 0
            free -= taken * fit.blocks if fit else 0
            waiting += len(demand.jobs) - taken
        return waiting

    def _candidates(self, part: Part) -> Iterator[Machine]:
        spots = []
        for supply, fit in part.fits.items():
            frees = {free for free in self._room.get(supply, ()) if free >= fit.blocks}
            if not supply.pool and self._opened[supply] < len(supply.sites):
                frees.add(supply.free)
            spots += [(_tightness(supply, free, fit.blocks), supply, free) for free in sorted(frees)]
        for _, supply, free in sorted(spots, key=lambda spot: spot[0]):
            yield from self._room[supply].get(free, ())
            if not supply.pool and free == supply.free and self._opened[supply] < len(supply.sites):
                yield Machine(supply)
        yield from map(Machine, self._offers(part))

    def _offers(self, part: Part) -> list[Supply]:
        """Nodes that a pool must buy anyway come first."""
        bought: Counter[str] = Counter()
        for supply, count in self._cart.items():
            bought[supply.fleet] += count
        offers = [supply for supply in part.fits if supply.pool and supply not in part.aux_resources]
        return sorted(offers, key=lambda s: (bought[s.fleet] >= self._limits.least[s.fleet], s.turn, s.price))

    def _cluster_moves(self, demand: Demand) -> Iterator[_Move]:
        fits = dict.fromkeys(supply for part in demand.parts for supply in part.fits)
        for fleet in dict.fromkeys(supply.fleet for supply in fits):
            supplies = [supply for supply in fits if supply.fleet == fleet]
            empty = [machine for supply in supplies for machine in self._empty(supply, demand.nodes)]
            offers = [] if demand.need.job.reuse_only else [supply for supply in supplies if supply.pool]
            for offer in (None, *offers):
                new = [Machine(offer) for _ in range(demand.nodes)] if offer else []
                move = self._seat_ranks(demand, [*empty, *new])
                if move and self._price(move) is not None:
                    yield move
                    break

    def _empty(self, supply: Supply, most: int) -> list[Machine]:
        untouched = 0 if supply.pool else len(supply.sites) - self._opened[supply]
        return [
            *self._room[supply].get(supply.free, ()),
            *(Machine(supply) for _ in range(min(most, untouched))),
        ]

    def _seat_ranks(self, demand: Demand, machines: list[Machine]) -> _Move | None:
        ledger = self._ledger.copy() if demand.need.tied else self._ledger
        move = []
        for part in sorted(demand.parts, key=lambda part: len(part.fits)):
            for _ in range(part.width):
                found = next(((m, seat) for m in machines if (seat := self._seat(part, m, ledger))), None)
                if found is None:
                    return None
                machine, seat = found
                machines.remove(machine)
                ledger.record(demand.need.job, seat.volumes, machine, machine.supply.lot.shared_zone)
                move.append(found)
        return move

    def _seat(self, part: Part, machine: Machine, ledger: Ledger) -> Seat | None:
        need, fit = part.demand.need, part.fits.get(machine.supply)
        if fit is None or not need.ports.isdisjoint(self._ports.get(machine, ())):
            return None
        picked = ledger.pick(need.job, fit.choices, machine, machine.supply.lot.shared_zone)
        return None if picked is None else Seat(part, picked)

    def _price(self, move: _Move) -> int | None:
        """Of all purchases after the move, if it buys something, and None where that is not allowed."""
        new = Counter(m.supply for m, _ in move if m.supply.pool and m not in self._ports)
        if not new:
            return 0
        cart = self._limits.complete(self._cart + new)
        return None if cart is None else price_of(cart)

    def _open(self, machine: Machine) -> None:
        supply = machine.supply
        self._plan.append(machine)
        self._ports[machine] = set()
        self._opened[supply] += 1
        self._cart.update([supply] if supply.pool else [])
        self._room[supply][supply.free][machine] = None

    def _make(self, move: _Move) -> None:
        for machine, seat in move:
            if machine not in self._ports:
                self._open(machine)
            need, room, free = seat.part.demand.need, self._room[machine.supply], machine.free
            del room[free][machine]
            if not room[free]:
                del room[free]
            machine.seats.append(seat)
            room[free - seat.part.fits[machine.supply].blocks][machine] = None
            self._ports[machine] |= need.ports
            self._ledger.record(need.job, seat.volumes, machine, machine.supply.lot.shared_zone)
