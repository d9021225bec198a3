"""The rules written again, naively and with none of the scheduler's code, and small random problems."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from itertools import combinations, combinations_with_replacement, permutations, product

from gpufleet.model.desired import VolumeUse
from gpufleet.model.placement import Host, NodePool, Problem, UsedShare, VolumeState
from gpufleet.model.requirements import Filters, Span
from gpufleet.model.tasks import Share
from tests.scheduler.build import GB, cloud_host, job, offer, reserved, shape

ZONES = ("east-a", "east-b")
PRIORITIES = (2, 1, 0)


@dataclass(frozen=True, eq=False)
class OracleNode:
    """A host, or a purchase in one zone as the host that it would be."""

    host: Host
    new: bool

    @property
    def free(self):
        return self.host.blocks - sum(len(held.share.blocks) for held in self.host.held)


def new_node(pool, item, zone, name=""):
    blocks = max(1, len(item.shape.gpus)) if pool.blocks in ("auto", "flexible") else pool.blocks
    place = {"backend": "aws", "region": "east", "zone": zone, "flexible": pool.blocks == "flexible"}
    return OracleNode(
        Host(name, pool.fleet, item.shape, blocks, cluster=pool.cluster, offer=item, **place), True
    )


def blocks_taken(job, node):
    """Returns the blocks that the job takes of the node, or None where it may not go."""
    host, wanted = node.host, job.requirements
    if host.closed or (job.nodes > 1 and not host.cluster):
        return None
    for allowed, value in ((job.fleets, host.fleet), (job.filters.zones, host.zone)):
        if allowed is not None and value not in allowed:
            return None
    if job.instances is not None and (node.new or host.name not in job.instances):
        return None
    n, suitable = host.blocks, len(suitable_gpus(job, host))
    if wanted.gpu_names and not suitable:
        return None
    if host.flexible:
        enough = wanted.cpus.min <= host.shape.cpus and wanted.memory_mib.min <= host.shape.memory_mib
        return None if wanted.gpu_count.min > suitable or not enough else gpus_needed(job, host)
    for k in range(n if job.nodes > 1 else 1, n + 1):
        if (
            host.shape.cpus // n * k in wanted.cpus
            and host.shape.memory_mib // n * k in wanted.memory_mib
            and min(suitable, len(host.shape.gpus) // n * k) in wanted.gpu_count
        ):
            return k
    return None


def suitable_gpus(job, host):
    names = job.requirements.gpu_names
    return {gpu.index for gpu in host.shape.gpus if names is None or gpu.name in names}


def gpus_needed(job, host):
    """Returns the fewest GPUs that a rank may have. One of several gets all that it allows."""
    count, suitable = job.requirements.gpu_count, len(suitable_gpus(job, host))
    return min(suitable, count.max or suitable) if job.nodes > 1 and count.min else count.min


def takes_whole_host(job, host):
    return job.nodes > 1 and bool(job.requirements.gpu_count.min or not host.shape.gpus)


def has_room(node, jobs):
    host, held = node.host, [used.share for used in node.host.held]
    free = {gpu.index for gpu in host.shape.gpus}.difference(*(share.gpus for share in held))
    if not have_own_gpus(jobs, host, free):
        return False
    if not host.flexible:
        return sum(blocks_taken(job, node) for job in jobs) <= node.free
    if any(share.whole_host for share in held):
        return False
    if any(takes_whole_host(job, host) for job in jobs):
        return len(jobs) == 1 and all(share.unusable for share in held)
    if sum(job.nodes > 1 for job in jobs) + sum(used.has_peers for used in host.held) > 1:
        return False
    cpus = sum(job.requirements.cpus.min for job in jobs) + sum(len(share.cpus) for share in held)
    memory = sum(job.requirements.memory_mib.min for job in jobs) + sum(share.memory_mib for share in held)
    return cpus <= host.shape.cpus and memory <= host.shape.memory_mib


def have_own_gpus(jobs, host, free):
    """Returns whether every set of the jobs has as many suitable GPUs free as it needs."""
    sets = (some for size in range(len(jobs)) for some in combinations(jobs, size + 1))
    return all(
        sum(gpus_needed(job, host) for job in some)
        <= len(free & set().union(*(suitable_gpus(job, host) for job in some)))
        for some in sets
    )


def is_legal(problem, assignments):
    """Returns whether the rules allow these (job, node, volumes), one for each placed rank."""
    load, ports, users = defaultdict(list), Counter(), defaultdict(list)
    for placed, node, chosen in assignments:
        load[node].append(placed)
        ports.update((node, port) for port in placed.host_ports)
        for use, name in zip(placed.volumes, chosen, strict=True):
            users[name].append((node, use.read_only))
    ports.update((node, port) for node in load for held in node.host.held for port in held.host_ports)
    return (
        all(has_room(node, jobs) for node, jobs in load.items())
        and all(count == 1 for count in ports.values())
        and all(volume_is_safe(volume, users[volume.name]) for volume in problem.volumes)
    )


def volume_is_safe(volume, users):
    zones = {node.host.zone for node, _ in users} | {volume.zone} - {None}
    running = {*volume.readers, volume.writer} - {None}
    nodes = {node if node.new else node.host.name for node, _ in users} | running
    written = volume.writer or not all(read_only for _, read_only in users)
    return len(zones) <= 1 and (len(nodes) <= 1 or (volume.multi_attach and not written))


def may_buy(problem, nodes):
    for pool in problem.pools:
        mine = [node.host for node in nodes if node.host.fleet == pool.fleet]
        if not pool.at_least <= len(mine) <= pool.at_most:
            return False
        if (
            pool.cluster
            and len({(host.offer.instance_type, host.offer.price, host.zone) for host in mine}) > 1
        ):
            return False
    slots = Counter(node.host.offer.reservation for node in nodes if node.host.offer.reservation)
    return (
        all(count <= reservation.free for reservation, count in slots.items())
        and not any(node.host.offer.unavailable for node in nodes)
        and (problem.budget is None or sum(node.host.offer.price for node in nodes) <= problem.budget)
    )


def merit(jobs, offers):
    """Returns a value by which plans compare, given what they place and buy. Larger is better."""
    rent, cost = sum(o.price for o in offers if not o.reservation), sum(o.price for o in offers)
    tiers = [[placed for placed in jobs if placed.priority == priority] for priority in PRIORITIES]
    served = [(sum(j.requirements.gpu_count.min * j.nodes for j in tier), len(tier)) for tier in tiers]
    return served, -rent, -cost


def brute_force(problem):
    """Returns the best merit of any plan, by trying them all."""
    hosts = [OracleNode(host, False) for host in problem.hosts]
    purchase_sets = (
        [node for purchases in choice for node in purchases]
        for choice in product(*map(purchase_sets_of, problem.pools))
    )
    return max(
        merit(placed, [node.host.offer for node in purchases])
        for purchases in purchase_sets
        if may_buy(problem, purchases)
        for placed in job_sets(problem, problem.jobs, [*hosts, *purchases], [])
    )


def purchase_sets_of(pool):
    kinds = [(item, zone) for item in pool.offers for zone in item.zones]
    for count in range(pool.at_least, pool.at_most + 1):
        for purchases in combinations_with_replacement(kinds, count):
            yield [new_node(pool, item, zone) for item, zone in purchases]


def job_sets(problem, jobs, nodes, assignments):
    """Yields each set of the jobs that can be placed beside `assignments`."""
    if not jobs:
        yield []
        return
    first, *rest = jobs
    yield from job_sets(problem, rest, nodes, assignments)
    mounts = [list(product(*(names_for(use, rank) for use in first.volumes))) for rank in range(first.nodes)]
    fitting = [
        node
        for node in nodes
        if blocks_taken(first, node) is not None and not (node.new and first.reuse_only)
    ]
    for ranks in permutations(fitting, first.nodes):
        for chosen in product(*mounts) if len({node.host.fleet for node in ranks}) == 1 else ():
            more = [*assignments, *((first, node, names) for node, names in zip(ranks, chosen, strict=True))]
            if is_legal(problem, more):
                yield from ([first, *others] for others in job_sets(problem, rest, nodes, more))


def names_for(use, rank):
    return use.by_rank[rank % len(use.by_rank)]


def apply(problem, solution):
    """Returns the problem that the next `up` sees, with each purchase launched in the last of its zones."""
    jobs, pools = {j.name: j for j in problem.jobs}, {pool.fleet: pool for pool in problem.pools}
    hosts = {host.name: host for host in problem.hosts}
    for p in solution.purchases:
        hosts[p.name] = new_node(pools[p.fleet], p.offer, p.offer.zones[-1], p.name).host
    volumes = {volume.name: volume for volume in problem.volumes}
    for name, ranks in solution.placements.items():
        for rank in ranks:
            host = hosts[rank.node]
            hosts[rank.node] = replace(host, held=(*host.held, UsedShare.of(jobs[name], rank.share)))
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
    rng = random.Random(seed)
    all_hosts = tuple(random_host(rng, f"h{n}") for n in range(rng.randint(0, hosts)))
    volumes = tuple(random_volume(rng, name, all_hosts) for name in rng.choice(["", "x", "xy", "xy"]))
    pools = tuple(random_pool(rng, name, purchases) for name in rng.choice(["", "a", "a", "b", "ab"]))
    if len(pools) == 2:
        pools = (pools[0], replace(pools[1], at_most=max(1, purchases - 1), at_least=0))
    floor = sum(pool.at_least * max(item.price for item in pool.offers) for pool in pools)
    waiting = tuple(random_job(rng, f"j{n}", volumes) for n in range(rng.randint(1, jobs)))
    waiting = (*waiting[:-1], replace(waiting[0], name="twin")) if rng.random() < 0.4 else waiting
    return Problem(
        waiting, all_hosts, pools, volumes, floor + rng.randint(0, 12) if rng.random() < 0.3 else None
    )


def with_a_reserved_fleet(problem, seed):
    """Returns the problem with one more fleet, in the reservation that its others may have too."""
    rng = random.Random(seed)
    slots = NodePool("c", (reserved(5, "shared", 2, gpus=4),), 0, rng.randint(1, 2), blocks="auto")
    offers = (None, slots.offers[0], offer(1))
    hosts = tuple(replace(host, offer=rng.choice(offers)) for host in problem.hosts)
    return replace(problem, hosts=hosts, pools=(*problem.pools[:1], slots))


def with_real_hosts(problem, seed):
    """Returns the problem with some flexible fleets, hosts whose GPUs differ, and GPUs that have failed."""
    rng = random.Random(seed)

    def changed_host(host):
        gpus, flexible, held = host.shape.gpus, rng.random() < 0.6, host.held
        if flexible or host.blocks in (1, len(gpus)):
            if gpus and rng.random() < 0.5:
                gpus = tuple(replace(gpu, name=rng.choice(["H100", "L4"])) for gpu in gpus)
            if gpus and not held and rng.random() < 0.3:
                lost = (rng.randrange(len(gpus)),)
                # The oracle counts an equal host's busy blocks by their numbers.
                share = Share(lost if host.blocks > 1 else (), lost, (), 0, unusable=True)
                held = (UsedShare("a failed GPU", share),)
        blocks = max(1, len(gpus)) if flexible else host.blocks
        return replace(
            host, shape=replace(host.shape, gpus=gpus), blocks=blocks, flexible=flexible, held=held
        )

    def changed_job(job):
        cpus, memory = Span(rng.choice([1, 2, 3, 6, 12])), Span(rng.choice([8, 40, 100]) * GB)
        return replace(job, requirements=replace(job.requirements, cpus=cpus, memory_mib=memory))

    return replace(
        problem,
        jobs=tuple(map(changed_job, problem.jobs)),
        hosts=tuple(map(changed_host, problem.hosts)),
        pools=tuple(replace(p, blocks="flexible") if rng.random() < 0.6 else p for p in problem.pools),
    )


def random_shape(rng, sizes):
    gpus = rng.choice(sizes)
    return shape(gpus, rng.choice(["H100", "H100", "L4"]), cpus=rng.choice([4, 8]) * (gpus or 1), disk_gb=100)


def random_host(rng, name):
    hardware, fleet = random_shape(rng, [0, 2, 4, 4, 8]), rng.choice("aab")
    blocks = rng.choice([1, 2, None, None, None])
    return cloud_host(
        name,
        hardware=hardware,
        blocks=blocks,
        fleet=fleet,
        cluster=fleet == "a",
        zone=rng.choice(ZONES),
        running={"old": [0]} if rng.random() < 0.3 else None,
        closed="unreachable" if rng.random() < 0.05 else None,
    )


def random_volume(rng, name, hosts):
    volume = VolumeState(name, "aws", "east", rng.choice([None, *ZONES]), multi_attach=rng.random() < 0.5)
    busy = [host for host in hosts if host.held]
    if busy and rng.random() < 0.4:
        user = rng.choice([{"writer": busy[0].name}, {"readers": (busy[0].name,)}])
        return replace(volume, zone=busy[0].zone, **user)
    return volume


def random_pool(rng, fleet, purchases):
    terms = {"blocks": rng.choice([1, "auto", "auto"]), "cluster": fleet == "a"}
    if rng.random() < 0.15:
        return NodePool(fleet, (reserved(5, "shared", 2, gpus=4),), rng.randint(0, 1), purchases, **terms)
    offers = [
        offer(
            rng.randint(1, 8),
            hardware=random_shape(rng, [1, 2, 4, 8]),
            instance_type=f"type{n}",
            zones=rng.choice([ZONES, ZONES[:1], ZONES[1:]]),
            unavailable="no-quota" if n and rng.random() < 0.1 else None,
        )
        for n in range(rng.randint(1, 3))
    ]
    offers.sort(key=lambda item: item.price)
    return NodePool(fleet, tuple(offers), rng.choice([0, 0, 1, 2]), purchases, **terms)


def random_job(rng, name, volumes):
    def sometimes(chance, *values):
        return rng.choice(values) if rng.random() < chance else None

    nodes, gpus = rng.choice([1, 1, 1, 1, 2]), rng.choice([0, 1, 1, 2, 2, 3, 4])
    names = [volume.name for volume in volumes]
    mounts = tuple(
        VolumeUse(
            f"/{n}",
            tuple(tuple(rng.sample(names, rng.randint(1, len(names)))) for _ in range(nodes)),
            read_only=rng.random() < 0.5,
        )
        for n in range(rng.choice([0, 1, 1, 2]) if names else 0)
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
        reuse_only=rng.random() < 0.05,
        volumes=mounts,
        host_ports=sometimes(0.25, (80,), (80, 81), (81,)) or (),
    )
