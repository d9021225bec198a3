"""The rules written again, naively and with none of the scheduler's code, and small random problems."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement, permutations, product

from gpufleet.model.desired import VolumeUse
from gpufleet.model.placement import Host, NodePool, Problem, UsedShare, VolumeState
from gpufleet.model.requirements import Filters, Span
from tests.scheduler.build import GB, cloud_host, job, offer, reserved, shape

ZONES = ("east-a", "east-b")
PRIORITIES = (2, 1, 0)


@dataclass(frozen=True, eq=False)
class Box:
    host: Host
    new: bool

    @property
    def free(self):
        return self.host.blocks - sum(len(held.share.blocks) for held in self.host.held)


def new_box(pool, item, zone, name=""):
    blocks = len(item.shape.gpus) if pool.blocks == "auto" else pool.blocks
    place = {"backend": "aws", "region": "east", "zone": zone}
    return Box(Host(name, pool.fleet, item.shape, blocks, cluster=pool.cluster, offer=item, **place), True)


def blocks_taken(job, box):
    """None where the job may not go."""
    host, wanted = box.host, job.requirements
    if host.closed or (job.nodes > 1 and not host.cluster):
        return None
    for allowed, value in ((job.fleets, host.fleet), (job.filters.zones, host.zone)):
        if allowed is not None and value not in allowed:
            return None
    if job.instances is not None and (box.new or host.name not in job.instances):
        return None
    if wanted.gpu_names and not (host.shape.gpus and host.shape.gpus[0].name in wanted.gpu_names):
        return None
    n = host.blocks
    for k in range(n if job.nodes > 1 else 1, n + 1):
        if (
            host.shape.cpus // n * k in wanted.cpus
            and host.shape.memory_mib // n * k in wanted.memory_mib
            and len(host.shape.gpus) // n * k in wanted.gpu_count
        ):
            return k
    return None


def is_legal(problem, seats):
    """`seats` holds (job, box, volumes) for each placed rank."""
    load, ports, users = Counter(), Counter(), defaultdict(list)
    for placed, box, chosen in seats:
        load[box] += blocks_taken(placed, box)
        ports.update((box, port) for port in placed.host_ports)
        for use, name in zip(placed.volumes, chosen, strict=True):
            users[name].append((box, use.read_only))
    ports.update((box, port) for box in load for held in box.host.held for port in held.host_ports)
    return (
        all(blocks <= box.free for box, blocks in load.items())
        and all(count == 1 for count in ports.values())
        and all(volume_is_safe(volume, users[volume.name]) for volume in problem.volumes)
    )


def volume_is_safe(volume, users):
    zones = {box.host.zone for box, _ in users} | {volume.zone} - {None}
    machines = {box if box.new else box.host.name for box, _ in users} | {*volume.readers, volume.writer} - {
        None
    }
    written = volume.writer or not all(read_only for _, read_only in users)
    return len(zones) <= 1 and (len(machines) <= 1 or (volume.multi_attach and not written))


def may_buy(problem, boxes):
    for pool in problem.pools:
        mine = [box.host for box in boxes if box.host.fleet == pool.fleet]
        if not pool.at_least <= len(mine) <= pool.at_most:
            return False
        if (
            pool.cluster
            and len({(host.offer.instance_type, host.offer.price, host.zone) for host in mine}) > 1
        ):
            return False
    slots = Counter(box.host.offer.reservation for box in boxes if box.host.offer.reservation)
    return (
        all(count <= reservation.free for reservation, count in slots.items())
        and not any(box.host.offer.unavailable for box in boxes)
        and (problem.budget is None or sum(box.host.offer.price for box in boxes) <= problem.budget)
    )


def merit(jobs, cost):
    """Larger is better."""
    tiers = [[placed for placed in jobs if placed.priority == priority] for priority in PRIORITIES]
    return [(sum(j.requirements.gpu_count.min * j.nodes for j in tier), len(tier)) for tier in tiers], -cost


def brute_force(problem):
    hosts = [Box(host, False) for host in problem.hosts]
    carts = ([box for cart in choice for box in cart] for choice in product(*map(carts_of, problem.pools)))
    return max(
        merit(placed, sum(box.host.offer.price for box in cart))
        for cart in carts
        if may_buy(problem, cart)
        for placed in job_sets(problem, problem.jobs, [*hosts, *cart], [])
    )


def carts_of(pool):
    kinds = [(item, zone) for item in pool.offers for zone in item.zones]
    for count in range(pool.at_least, pool.at_most + 1):
        for cart in combinations_with_replacement(kinds, count):
            yield [new_box(pool, item, zone) for item, zone in cart]


def job_sets(problem, jobs, boxes, seats):
    if not jobs:
        yield []
        return
    first, *rest = jobs
    yield from job_sets(problem, rest, boxes, seats)
    mounts = [list(product(*(names_for(use, rank) for use in first.volumes))) for rank in range(first.nodes)]
    fitting = [box for box in boxes if blocks_taken(first, box) and not (box.new and first.reuse_only)]
    for ranks in permutations(fitting, first.nodes):
        for chosen in product(*mounts) if len({box.host.fleet for box in ranks}) == 1 else ():
            more = [*seats, *((first, box, names) for box, names in zip(ranks, chosen, strict=True))]
            if is_legal(problem, more):
                yield from ([first, *others] for others in job_sets(problem, rest, boxes, more))


def names_for(use, rank):
    return use.by_rank[rank % len(use.by_rank)]


def apply(problem, solution):
    """The problem that the next deploy sees, with each purchase launched in the last of its zones."""
    jobs, pools = {j.name: j for j in problem.jobs}, {pool.fleet: pool for pool in problem.pools}
    hosts = {host.name: host for host in problem.hosts}
    for p in solution.purchases:
        hosts[p.name] = new_box(pools[p.fleet], p.offer, p.offer.zones[-1], p.name).host
    volumes = {volume.name: volume for volume in problem.volumes}
    for name, ranks in solution.placements.items():
        for rank in ranks:
            host = hosts[rank.node]
            hosts[rank.node] = replace(
                host, held=(*host.held, UsedShare(name, rank.share, jobs[name].host_ports))
            )
            for use, chosen in zip(jobs[name].volumes, rank.volumes, strict=True):
                user = (
                    {"readers": (*volumes[chosen].readers, host.name)}
                    if use.read_only
                    else {"writer": host.name}
                )
                volumes[chosen] = replace(volumes[chosen], zone=host.zone, **user)
    spent = sum(purchase.offer.price for purchase in solution.purchases)
    return Problem(
        tuple(j for j in problem.jobs if j.name not in solution.placements),
        tuple(hosts.values()),
        tuple(what_is_left(pool, solution.purchases) for pool in problem.pools),
        tuple(volumes.values()),
        None if problem.budget is None else problem.budget - spent,
    )


def what_is_left(pool, purchases):
    mine = [purchase for purchase in purchases if purchase.fleet == pool.fleet]
    offers = pool.offers
    if pool.cluster and mine:
        offers = (replace(mine[0].offer, zones=mine[0].offer.zones[-1:]),)
    used = Counter(purchase.offer.reservation for purchase in purchases)
    offers = tuple(
        replace(o, reservation=replace(o.reservation, free=o.reservation.free - used[o.reservation]))
        if o.reservation
        else o
        for o in offers
    )
    taken = tuple(purchase.slot for purchase in mine)
    return replace(pool, offers=offers, at_least=0, at_most=pool.at_most - len(mine), taken_slots=taken)


def random_problem(seed, jobs=4, hosts=3, purchases=2):
    dice = random.Random(seed)
    machines = tuple(random_host(dice, f"h{n}") for n in range(dice.randint(0, hosts)))
    volumes = tuple(random_volume(dice, name, machines) for name in dice.choice(["", "x", "xy", "xy"]))
    pools = tuple(random_pool(dice, name, purchases) for name in dice.choice(["", "a", "a", "b", "ab"]))
    if len(pools) == 2:
        pools = (pools[0], replace(pools[1], at_most=max(1, purchases - 1), at_least=0))
    floor = sum(pool.at_least * max(item.price for item in pool.offers) for pool in pools)
    waiting = tuple(random_job(dice, f"j{n}", volumes) for n in range(dice.randint(1, jobs)))
    waiting = (*waiting[:-1], replace(waiting[0], name="twin")) if dice.random() < 0.4 else waiting
    return Problem(
        waiting, machines, pools, volumes, floor + dice.randint(0, 12) if dice.random() < 0.3 else None
    )


def random_shape(dice, sizes):
    gpus = dice.choice(sizes)
    return shape(
        gpus, dice.choice(["H100", "H100", "L4"]), cpus=dice.choice([4, 8]) * (gpus or 1), disk_gb=100
    )


def random_host(dice, name):
    hardware, fleet = random_shape(dice, [0, 2, 4, 4, 8]), dice.choice("aab")
    blocks = dice.choice([1, 2, None, None, None])
    return cloud_host(
        name,
        hardware=hardware,
        blocks=blocks,
        fleet=fleet,
        cluster=fleet == "a",
        zone=dice.choice(ZONES),
        running={"old": [0]} if dice.random() < 0.3 else None,
        closed="unreachable" if dice.random() < 0.05 else None,
    )


def random_volume(dice, name, hosts):
    volume = VolumeState(name, "aws", "east", dice.choice([None, *ZONES]), multi_attach=dice.random() < 0.5)
    busy = [host for host in hosts if host.held]
    if busy and dice.random() < 0.4:
        user = dice.choice([{"writer": busy[0].name}, {"readers": (busy[0].name,)}])
        return replace(volume, zone=busy[0].zone, **user)
    return volume


def random_pool(dice, fleet, purchases):
    terms = {"blocks": dice.choice([1, "auto", "auto"]), "cluster": fleet == "a"}
    if dice.random() < 0.15:
        return NodePool(fleet, (reserved(5, "shared", 2, gpus=4),), dice.randint(0, 1), purchases, **terms)
    offers = [
        offer(
            dice.randint(1, 8),
            hardware=random_shape(dice, [1, 2, 4, 8]),
            instance_type=f"type{n}",
            zones=dice.choice([ZONES, ZONES[:1], ZONES[1:]]),
            unavailable="no-quota" if n and dice.random() < 0.1 else None,
        )
        for n in range(dice.randint(1, 3))
    ]
    offers.sort(key=lambda item: item.price)
    return NodePool(fleet, tuple(offers), dice.choice([0, 0, 1, 2]), purchases, **terms)


def random_job(dice, name, volumes):
    def sometimes(chance, *values):
        return dice.choice(values) if dice.random() < chance else None

    nodes, gpus = dice.choice([1, 1, 1, 1, 2]), dice.choice([0, 1, 1, 2, 2, 3, 4])
    names = [volume.name for volume in volumes]
    mounts = tuple(
        VolumeUse(
            f"/{n}",
            tuple(tuple(dice.sample(names, dice.randint(1, len(names)))) for _ in range(nodes)),
            read_only=dice.random() < 0.5,
        )
        for n in range(dice.choice([0, 1, 1, 2]) if names else 0)
    )
    needs = {"cpus": Span(sometimes(0.3, 6, 12)), "memory_mib": Span(sometimes(0.1, 100 * GB))}
    return job(
        name,
        model=sometimes(0.2, "H100", "L4") if gpus else None,
        needs={**needs, "gpu_count": Span(gpus, sometimes(0.2, gpus))},
        nodes=nodes,
        priority=sometimes(0.3, 1, 2) or 0,
        fleets=sometimes(0.1, ("a",), ("b",), ()),
        instances=sometimes(0.05, ("h0",), ("h1", "h2")),
        filters=Filters(zones=sometimes(0.15, ZONES[:1], ZONES[1:])),
        reuse_only=dice.random() < 0.05,
        volumes=mounts,
        host_ports=sometimes(0.25, (80,), (80, 81), (81,)) or (),
    )
