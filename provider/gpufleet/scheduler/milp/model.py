"""The market as an integer program, whose size follows the kinds of jobs and machines, not their number.

Machines that jobs cut in the same way share a graph. Its nodes are counts of free blocks, and an arc takes
one job's blocks, so a machine is one unit of flow and its path is its load. Multi-node jobs take machines
before these enter a graph. Tied jobs need to know which machine is which; see `ties`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping

from gpufleet.scheduler.limits import Limits
from gpufleet.scheduler.milp.solver import Linear, Row, ones
from gpufleet.scheduler.milp.ties import Ties, remainders
from gpufleet.scheduler.packing import (
    COST,
    ON_NEW,
    TURN,
    Goal,
    Machine,
    Plan,
    Seat,
    job_worth,
    jobs_placed,
    runs_worth,
)
from gpufleet.scheduler.reduction import Demand, Market, Part, Supply


class _Graph:
    def __init__(self, supply: Supply, sizes: dict[Part, int]) -> None:
        self.supply = supply  # any of those that share it
        self.sizes = sizes
        self.machines = 0  # at most
        self.entries: dict[int, list[int]] = defaultdict(list)  # variables, by free blocks
        self.arcs: dict[tuple[int, int], int] = {}  # by free blocks before, and blocks taken
        self.exits: dict[int, int] = {}
        self.seats: dict[Part, int] = {}

    def build(self, linear: Linear) -> None:
        by_size: dict[int, list[Part]] = defaultdict(list)
        for part, size in self.sizes.items():
            by_size[size].append(part)
            self.seats[part] = linear.variable(len(part.demand.jobs))
        nodes = set(self.entries)
        # Large jobs come first on every path, which leaves out most of the paths that give one load.
        for size, parts in sorted(by_size.items(), reverse=True):
            jobs = sum(len(part.demand.jobs) for part in parts)
            starts = sorted(free for free in remainders(nodes, size, jobs - 1) if free >= size)
            arcs = {(free, size): linear.variable(min(jobs, self.machines)) for free in starts}
            linear.balance(ones(arcs.values()), ones(self.seats[part] for part in parts))
            self.arcs |= arcs
            nodes |= {free - size for free in starts}
        for free in sorted(nodes):
            self.exits[free] = linear.variable(self.machines)
            into = [self.arcs[free + size, size] for size in by_size if (free + size, size) in self.arcs]
            out = [self.arcs[free, size] for size in by_size if (free, size) in self.arcs]
            linear.balance(ones([*self.entries.get(free, ()), *into]), ones([*out, self.exits[free]]))

    def write(self, seats: list[Seat], free: int, values: list[int]) -> None:
        for size, part in sorted(((self.sizes[s.part], s.part) for s in seats), key=lambda pair: -pair[0]):
            values[self.seats[part]] += 1
            values[self.arcs[free, size]] += 1
            free -= size
        values[self.exits[free]] += 1

    def read(self, machines: list[Machine], values: list[int]) -> None:
        """Follows each machine's path, using up `values`."""
        waiting: dict[int, list[Seat]] = defaultdict(list)
        for part, size in self.sizes.items():
            waiting[size] += [Seat(part)] * values[self.seats[part]]
        sizes = sorted(waiting, reverse=True)
        for machine in machines:
            free = machine.free
            while size := next(
                (s for s in sizes if (free, s) in self.arcs and values[self.arcs[free, s]]), 0
            ):
                values[self.arcs[free, size]] -= 1
                machine.seats.append(waiting[size].pop())
                free -= size


class Program:
    def __init__(self, market: Market, limits: Limits, settled: Plan | None = None) -> None:
        self._limits = limits
        self._linear = Linear()
        self._objectives: dict[Goal, dict[int, float]] = defaultdict(dict)
        self._ties = Ties(self._linear, market.volumes, settled)
        self._used: dict[Supply, int] = {}
        self._plain: dict[Supply, int] = {}  # machines with neither a tied job nor a multi-node one
        self._picked: dict[Supply, int] = {}  # whether it is its cluster's offer
        self._whole: dict[tuple[Part, Supply], int] = {}
        self._placed: dict[Demand, int] = {}
        self._in_fleet: dict[tuple[Demand, str], int] = {}
        self._graph_of: dict[Supply, _Graph] = {}
        self._graphs: dict[Hashable, _Graph] = {}
        takers: dict[Supply, list[Part]] = defaultdict(list)
        for part in (part for demand in market.demands for part in demand.parts):
            for supply in part.fits:
                takers[supply].append(part)
        for supply in market.supplies:
            self._add_supply(supply, takers[supply])
        self._ties.finish()
        ranks = self._add_graphs()
        for demand in market.demands:
            self._add_demand(demand, ranks)
        self._add_limits(market)

    @property
    def size(self) -> int:
        return len(self._linear.most)

    def minimize(
        self, goal: Goal, reached: Mapping[Goal, int], start: Plan, nodes: int, same_purchases: bool
    ) -> tuple[Plan | None, int | None, int]:
        """A plan that keeps what was reached, a bound on the goal, and the nodes that it took."""
        rows: list[Row] = [(self._objectives[g], -math.inf, most) for g, most in reached.items()]
        if goal.kind in ("gpus", "jobs"):
            # Jobs of lower priority cannot help, and the program is smaller without them.
            rows.append((ones(v for d, v in self._placed.items() if d.priority < goal.priority), 0, 0))
            start = [
                Machine(m.supply, [seat for seat in m.seats if seat.part.demand.priority >= goal.priority])
                for m in start
            ]
        values = self._write(start)
        if same_purchases:
            rows += [({v: 1}, values[v], values[v]) for supply, v in self._used.items() if supply.pool]
        outcome = self._linear.minimize(self._objectives[goal], rows, values, nodes)
        return self._read(outcome.values) if outcome.values else None, outcome.bound, outcome.nodes

    def _count(self, variable: int, worth: Mapping[Goal, int], sign: int = 1) -> None:
        for goal, weight in worth.items():
            if weight:
                self._objectives[goal][variable] = sign * weight

    def _add_supply(self, supply: Supply, takers: list[Part]) -> None:
        linear = self._linear
        useful = sum(part.width * len(part.demand.jobs) for part in takers)
        caps = [supply.limit, useful]
        if supply.pool:
            caps = [supply.limit, useful + self._limits.least[supply.fleet], self._limits.most[supply.fleet]]
        most = min(cap for cap in caps if cap is not None)
        used = self._used[supply] = linear.variable(most)
        self._count(used, {COST: supply.price, TURN: supply.turn, **runs_worth(supply, supply.free)})

        loose = [part for part in takers if not part.demand.need.tied]
        sizes = {part: part.fits[supply].blocks for part in loose if part.demand.nodes == 1}
        key = (supply.pool is None, supply.block, *sizes.items())
        graph = self._graph_of[supply] = self._graphs.setdefault(key, _Graph(supply, sizes))
        graph.machines += most
        self._plain[supply] = linear.variable(most)
        graph.entries[supply.free].append(self._plain[supply])
        uses = [self._plain[supply]]
        for part in (part for part in loose if part.demand.nodes > 1):
            self._whole[part, supply] = linear.variable(most)
            uses.append(self._whole[part, supply])
        for single in self._ties.add(supply, [part for part in takers if part.demand.need.tied], most):
            for free, variable in single.left.items():
                graph.entries[free].append(variable)
                uses.append(variable)
        linear.balance({used: 1}, ones(uses))

    def _add_graphs(self) -> dict[Part, list[tuple[Supply, int]]]:
        """Returns the variables that count each part's ranks, and where."""
        ranks: dict[Part, list[tuple[Supply, int]]] = defaultdict(list)
        for graph in self._graphs.values():
            graph.build(self._linear)
            for free, variable in graph.exits.items():
                self._count(variable, runs_worth(graph.supply, free), -1)
            for part, variable in graph.seats.items():
                ranks[part].append((graph.supply, variable))
        for (part, supply), variable in (*self._whole.items(), *self._ties.ranks()):
            ranks[part].append((supply, variable))
        return ranks

    def _add_demand(self, demand: Demand, ranks: Mapping[Part, list[tuple[Supply, int]]]) -> None:
        linear = self._linear
        placed = self._placed[demand] = linear.variable(len(demand.jobs))
        self._count(placed, job_worth(demand))
        places = [place for part in demand.parts for place in ranks[part]]
        self._objectives[ON_NEW] |= ones(variable for supply, variable in places if supply.pool)
        if demand.nodes == 1:
            linear.balance({placed: 1}, ones(variable for _, variable in places))
            return
        fleets = dict.fromkeys(supply.fleet for supply, _ in places)
        for fleet in fleets:
            here = self._in_fleet[demand, fleet] = linear.variable(len(demand.jobs))
            for part in demand.parts:
                linear.balance({here: part.width}, ones(v for s, v in ranks[part] if s.fleet == fleet))
        linear.balance({placed: 1}, ones(self._in_fleet[demand, fleet] for fleet in fleets))

    def _add_limits(self, market: Market) -> None:
        linear, limits = self._linear, self._limits
        reserved: dict[Hashable, list[Supply]] = defaultdict(list)
        for pool in market.pools:
            offers, most = market.offers[pool.fleet], limits.most[pool.fleet]
            bought = ones(self._used[supply] for supply in offers)
            linear.limit(bought, limits.least[pool.fleet], math.inf if most is None else most)
            for supply in offers:
                reserved[supply.reservation].append(supply)
                if pool.cluster:
                    used, picked = self._used[supply], linear.variable(1)
                    linear.limit({used: 1, picked: -max(1, linear.most[used])}, most=0)
                    self._picked[supply] = picked
            if pool.cluster:
                linear.limit(ones(self._picked[supply] for supply in offers), most=1)
        for offers in reserved.values():
            if slots := [supply.limit for supply in offers if supply.limit is not None]:
                linear.limit(ones(self._used[supply] for supply in offers), most=min(slots))
        if limits.budget is not None:
            linear.limit(self._objectives[COST], most=limits.budget)

    def _write(self, plan: Plan) -> list[int]:
        values = [0] * self.size
        singles = self._ties.write(plan, values)
        for demand, count in jobs_placed(plan).items():
            values[self._placed[demand]] = count
        in_fleet: Counter[tuple[Demand, str]] = Counter()
        for machine in plan:
            supply, seats = machine.supply, machine.seats
            values[self._used[supply]] += 1
            if supply in self._picked:
                values[self._picked[supply]] = 1
            in_fleet.update((seat.part.demand, supply.fleet) for seat in seats if seat.part.demand.nodes > 1)
            loose = [seat for seat in seats if not seat.part.demand.need.tied]
            if loose and loose[0].part.demand.nodes > 1:
                values[self._whole[loose[0].part, supply]] += 1
                continue
            values[self._plain[supply]] += machine not in singles
            self._graph_of[supply].write(loose, singles.get(machine, supply.free), values)
        for (demand, fleet), count in in_fleet.items():
            values[self._in_fleet[demand, fleet]] = count // demand.nodes
        return values

    def _read(self, values: list[int]) -> Plan:
        plan = list(self._ties.read(values))
        plan += [Machine(supply) for supply, count in self._plain.items() for _ in range(values[count])]
        entering: dict[_Graph, list[Machine]] = defaultdict(list)
        for machine in plan:
            entering[self._graph_of[machine.supply]].append(machine)
        for graph, machines in entering.items():
            graph.read(machines, values)
        for (part, supply), count in self._whole.items():
            plan += [Machine(supply, [Seat(part)]) for _ in range(values[count])]
        return list(self._without_spares(plan))

    def _without_spares(self, plan: Plan) -> Iterator[Machine]:
        """Keeps an empty machine only if its pool's minimum needs it."""
        missing = Counter(self._limits.least)
        for machine in sorted(plan, key=lambda m: (not m.seats, m.supply.turn, m.supply.price)):
            supply = machine.supply
            if machine.seats or (supply.pool and missing[supply.fleet] > 0):
                missing[supply.fleet] -= supply.pool is not None
                yield machine
