"""Decides which offer a launch tries next, given what its order has got and what it has tried.

1. Each batch of an order has a list of launch candidates: offer by offer, and within an offer zone by zone.
   Its offers are the scheduler's choice, then the others that hold the same jobs, up to `max_offers` in all.
   offers/filter.py sorts those: reservations as they are listed, and otherwise by price. A zone with a price
   of its own has its own place in that order, but all of an offer's zones count once against `max_offers`.
2. A batch that lacks nodes takes its first untried candidate that the spend limit and the room in its
   reservation allow. It asks for as many machines as they allow, but a cluster asks for all or none.
   Spot counts against the limit at its cap (spot_caps.py).
3. A candidate that fails is not tried again, nor are its offer's other zones after a quota error or the
   like. But where one machine failed to boot beside good ones, their candidate is tried again, last of all.
4. The batch whose next candidate is the least over its planned price draws on those limits first, so that a
   dear fall-back can't starve a batch that is still on its planned offer.
5. Where one larger machine holds the jobs of several planned nodes, fewer are bought (see batching.py).
6. Batches whose candidates have the same offer, zone and workload share one attempt.
7. Nothing is tried once the order's required number of nodes is out of reach.

clouds/launch/ makes the attempts and records what they tried. Where the order has `retry`, it pauses when the
candidates run out, and then starts over.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpufleet.model.cloud import Account, LaunchRequest, Machine, Ref
from gpufleet.model.offers import Offer
from gpufleet.model.orders import Order
from gpufleet.model.workloads import Workload
from gpufleet.planning.offers.filter import describe_offer, first_offers, takes_group
from gpufleet.planning.offers.reservations import ReservationKey, slots_key
from gpufleet.text import dollars, format_names

_ROUNDING = 1e-9  # three nodes at $0.10 fit a limit of $0.30


@dataclass(frozen=True)
class LaunchCandidate:
    """One zone of one of a batch's offers."""

    batch: int
    offer: Offer
    zone: str
    stands_for: int = field(default=1, compare=False)  # the planned nodes that one such machine serves
    workload: Workload = field(default=Workload(), compare=False)

    def __str__(self) -> str:
        return describe_offer(self.offer, self.zone)


@dataclass(frozen=True)
class Attempt:
    """One launch call. It serves several batches where their next candidates differ in nothing else."""

    slots: tuple[int, ...]
    candidates: tuple[LaunchCandidate, ...]  # one for each slot

    @classmethod
    def of(cls, candidates: Mapping[int, LaunchCandidate]) -> "Attempt":
        """Returns the attempt that fills these slots, each from its candidate."""
        slots = tuple(sorted(candidates))
        return cls(slots, tuple(candidates[slot] for slot in slots))

    @property
    def candidate(self) -> LaunchCandidate:
        """Returns the first candidate, whose offer, zone and workload all the others share."""
        return self.candidates[0]

    def token(self, owner: str, order: Order, counter: int) -> str:
        """Returns the launch's idempotency token.

        It is the same when an interrupted `up` is repeated, so that the cloud answers with the machines that
        it already made. It holds the cap, since AWS refuses a token that comes again with another one.
        """
        offer, zone = self.candidate.offer, self.candidate.zone
        parts = (
            owner, order.fleet, order.generation, self.slots, offer.backend, offer.region, zone,
            offer.key, offer.spot, offer.shape.disk_gb, offer.reservation and offer.reservation.id, counter,
            *filter(None, [offer.cap, self.candidate.workload.digest]),
        )  # fmt: skip
        return hashlib.sha256("/".join(map(str, parts)).encode()).hexdigest()[:32]

    def request(
        self, owner: str, order: Order, counter: int, account: Account, public_key: str, group: Ref | None
    ) -> LaunchRequest:
        """Returns what the cloud is asked for."""
        offer, workload = self.candidate.offer, self.candidate.workload
        return LaunchRequest(
            owner=owner,
            fleet=order.fleet,
            slots=self.slots,
            token=self.token(owner, order, counter),
            offer=offer,
            zone=self.candidate.zone,
            public_key=public_key,
            tags={**order.tags, **account.tags},
            cluster=order.cluster,
            group=group,
            member=order.member,
            node_identity=order.node_identities.get(offer.backend, account.node_identity),
            image=account.image(offer.region, order.images),
            max_price=offer.cap,
            startup_script="" if order.shim else account.script(order.startup_script),
            container=order.containers[workload.container] if workload.container else None,
            disks=tuple(order.disks[name] for name in workload.volumes),
            workload=workload.digest,
        )


@dataclass(frozen=True)
class LaunchProgress:
    """What an order has got, and what it has tried."""

    held: Mapping[int, LaunchCandidate] = field(default_factory=dict)  # by slot
    tried: Collection[LaunchCandidate] = ()
    last_resorts: Collection[LaunchCandidate] = ()  # tried, but worth another go when nothing else is left
    # The slots of each reservation that this order has or can get, if newer than an offer's `free`.
    reserved_slots: Mapping[ReservationKey, int] = field(default_factory=dict)


def launch_candidates(order: Order, max_offers: int | None = None) -> list[LaunchCandidate]:
    """Returns the order's candidates: batch by batch, offer by offer, zone by zone.

    An offer is left out if it is to come with a volume whose disk could not be made.
    """
    candidates = []
    for number, batch in enumerate(order.batches):
        allowed = set(map(id, first_offers(batch.offers, max_offers or len(batch.offers))))
        counts = batch.stands_for or [1] * len(batch.offers)
        workloads = batch.workloads or [Workload()] * len(batch.offers)
        candidates += [
            LaunchCandidate(number, offer, zone, count, workload)
            for offer, count, workload in zip(batch.offers, counts, workloads, strict=True)
            if id(offer) in allowed and all(name in order.disks for name in workload.volumes)
            for zone in offer.zones or ()
        ]
    return candidates


def in_all_zones(order: Order, candidates: Iterable[LaunchCandidate]) -> set[LaunchCandidate]:
    """Returns the candidates with the other zones of their offers, whatever those cost."""
    wanted = {(candidate.batch, candidate.offer.in_any_zone) for candidate in candidates}
    return {each for each in launch_candidates(order) if (each.batch, each.offer.in_any_zone) in wanted}


def reservation_key(offer: Offer) -> ReservationKey | None:
    return slots_key(offer.reservation) if offer.reservation else None


def missing_slots(
    order: Order, number: int, held: Mapping[int, LaunchCandidate], stands_for: int = 1
) -> tuple[int, ...]:
    """Returns the slots that batch `number` has yet to fill, if each machine serves `stands_for` nodes."""
    batch = order.batches[number]
    empty = [slot for slot in batch.slots if slot not in held]
    unserved = len(batch.slots) - sum(held[slot].stands_for for slot in batch.slots if slot in held)
    filled = len(batch.slots) - len(empty)
    return tuple(empty[: max(0, -(-unserved // stands_for), batch.at_least - filled)])


def is_filled(order: Order, held: Mapping[int, LaunchCandidate]) -> bool:
    """Returns whether no batch of the order has a slot left to fill."""
    return not any(missing_slots(order, number, held) for number in range(len(order.batches)))


def next_attempts(
    order: Order, candidates: Sequence[LaunchCandidate], progress: LaunchProgress
) -> list[Attempt]:
    """Returns the attempts to make now, or none if the order is filled or has nothing left to try.

    They serve each batch at most once, and can all succeed within the spend limit and the reservations.
    """
    missing = [missing_slots(order, batch, progress.held) for batch in range(len(order.batches))]
    choices: list[list[LaunchCandidate]] = [[] for _ in missing]
    untried = [c for c in candidates if c not in progress.tried]
    last_resorts = [c for c in candidates if c in progress.last_resorts]
    for candidate in untried + last_resorts:
        choices[candidate.batch].append(candidate)

    limits = _Limits(order, progress)
    if not _can_reach_required(order, limits, missing, choices, len(progress.held)):
        return []
    launches: dict[tuple[Offer, str, Workload], dict[int, LaunchCandidate]] = {}
    for batch in sorted(range(len(missing)), key=lambda number: _surcharge(order, choices[number])):
        for candidate in choices[batch]:
            slots = missing[batch]
            if candidate.stands_for > 1:
                slots = missing_slots(order, batch, progress.held, candidate.stands_for)
            if count := limits.allowed_count(candidate.offer, len(slots)):
                alike = replace(candidate.offer, zones=None), candidate.zone, candidate.workload
                launch = launches.setdefault(alike, {})
                launch.update(dict.fromkeys(slots[:count], candidate))
                limits.take(candidate.offer, count)
                break
    return [Attempt.of(launch) for launch in launches.values()]


def candidate_to_adopt(
    order: Order, candidates: Sequence[LaunchCandidate], progress: LaunchProgress, machine: Machine
) -> LaunchCandidate | None:
    """Returns the candidate that a machine from an interrupted `up` can count for, if any."""
    if machine.state not in ("pending", "running") or machine.preempted or machine.slot in progress.held:
        return None
    limits = _Limits(order, progress)
    return next(
        (c for c in candidates if was_launched_from(order, c, machine) and limits.affords(c.offer, 1)), None
    )


def was_launched_from(order: Order, candidate: LaunchCandidate, machine: Machine) -> bool:
    """Returns whether a launch of this candidate could have made the machine."""
    offer, ref = candidate.offer, machine.ref
    return (
        machine.slot in order.batches[candidate.batch].slots
        and (ref.backend, ref.region, ref.zone) == (offer.backend, offer.region, candidate.zone)
        and (machine.offer_key, machine.spot) == (offer.key, offer.spot)
        and machine.workload == candidate.workload.digest
        and machine.reservation == (offer.reservation.id if offer.reservation else None)
        and (machine.disk_gb is None or machine.disk_gb >= (offer.shape.disk_gb or 0))
    )


def needs_own_group(order: Order, offer: Offer) -> bool:
    """Returns whether a launch of this offer makes a placement group of its own."""
    return order.cluster and not order.grows_cluster and takes_group(offer)


def explain_untried_offers(
    order: Order, candidates: Sequence[LaunchCandidate], progress: LaunchProgress
) -> list[str]:
    """Returns why offers that might have served were passed over."""
    limits = _Limits(order, progress)
    notes: dict[str, None] = {}
    too_dear: dict[Offer, None] = {}
    for candidate in candidates:
        count = len(missing_slots(order, candidate.batch, progress.held, candidate.stands_for))
        if candidate in progress.tried or not count:
            continue
        if (free := limits.free_slots(candidate.offer)) is not None and free < count:
            notes[f"{candidate}: the reservation has {free} free slots, and {count} are needed"] = None
        elif not limits.affords(candidate.offer, count):
            too_dear[candidate.offer] = None
    if too_dear:
        cheapest = min(too_dear, key=lambda offer: offer.price)
        count = len({offer.in_any_zone for offer in too_dear})
        notes[
            f"{count} more, from {describe_offer(cheapest)}: over gpufleet:budget, "
            f"which leaves {dollars(order.spend_limit or 0)} for these nodes"
        ] = None
    if order.capped or len(candidates) < len(launch_candidates(order)):
        notes["dearer offers: beyond the fleet's max_offers"] = None
    return list(notes)


def format_node_names(fleet: str, slots: Iterable[int]) -> str:
    return format_names(f"{fleet}-{slot}" for slot in sorted(slots))


class _Limits:
    """The money and the reserved slots that an order has left."""

    def __init__(self, order: Order, progress: LaunchProgress) -> None:
        self._all_or_none = order.cluster
        self._reserved_slots = progress.reserved_slots
        self._taken: Counter[ReservationKey | None] = Counter()
        self.money = float("inf") if order.spend_limit is None else order.spend_limit + _ROUNDING
        for candidate in progress.held.values():
            self.take(candidate.offer, 1)

    def take(self, offer: Offer, count: int) -> None:
        """Counts `count` machines of the offer against the limits."""
        self.money -= offer.price_at_cap * count
        self._taken[reservation_key(offer)] += count

    def affords(self, offer: Offer, count: int) -> bool:
        return offer.price_at_cap * count <= self.money

    def free_slots(self, offer: Offer) -> int | None:
        """Returns the slots that are left in the offer's reservation, or None if it is in none."""
        if not (offer.reservation and (key := reservation_key(offer))):
            return None
        return max(0, self._reserved_slots.get(key, offer.reservation.free) - self._taken[key])

    def allowed_count(self, offer: Offer, wanted: int) -> int:
        """Returns how many of the wanted machines fit the limits. For a cluster that is all or none."""
        free = self.free_slots(offer)
        count = wanted if free is None else min(wanted, free)
        while count and not self.affords(offer, count):
            count -= 1
        return 0 if self._all_or_none and count < wanted else count


def _can_reach_required(
    order: Order,
    limits: _Limits,
    missing: list[tuple[int, ...]],
    choices: list[list[LaunchCandidate]],
    held: int,
) -> bool:
    """Returns whether the best case gives the order its required number of nodes.

    If it does not, anything bought would just be given back.
    """
    needed = order.required - held
    if needed <= 0:
        return True
    prices: list[float] = []
    for slots, options in zip(missing, choices, strict=True):
        best: list[float] = []
        for offer in sorted({candidate.offer for candidate in options}, key=lambda offer: offer.price_at_cap):
            count = min(limits.allowed_count(offer, len(slots)), len(slots) - len(best))
            best += [offer.price_at_cap] * count
        prices += best
    return len(prices) >= needed and sum(sorted(prices)[:needed]) <= limits.money


def _surcharge(order: Order, choices: Sequence[LaunchCandidate]) -> float:
    """Returns how much more a batch's next candidate costs than its planned offer."""
    return choices[0].offer.price - order.batches[choices[0].batch].offers[0].price if choices else 0.0
