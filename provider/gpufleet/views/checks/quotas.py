"""Judges whether the quotas, subnets and reservations have room for each fleet's `min` and its `max`.

The minimums are counted together, since all must be there at once. A `max` is counted beside the other
fleets' minimums. Machines go to a fleet's samples in the order in which a launch would fail over.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice

from gpufleet.model.backends import capabilities
from gpufleet.model.checks import Check, Unanswered
from gpufleet.model.cloud import Limit
from gpufleet.model.desired import CloudFleet
from gpufleet.model.nodes import Node
from gpufleet.model.offers import Offer
from gpufleet.planning.capacity.limits import Place, demands_of, room_in
from gpufleet.text import count_of, format_names
from gpufleet.views.checks.fleets import Supplies, fleet_scope, samples_by_price, silence
from gpufleet.views.checks.samples import Sample, first_place

Limits = Mapping[Place, Sequence[Limit] | Unanswered]

_MOST_NAMED = 6  # limits in one check
_UNREAD = "Allow the credentials to read quotas, or look this one up in the cloud's console."


def quota_checks(
    fleets: Sequence[CloudFleet], supplies: Mapping[str, Supplies], limits: Limits, running: Mapping[str, int]
) -> Iterator[Check]:
    """Yields each fleet's checks. `running` counts its nodes, whose quota is in use already."""
    minimums: dict[str, list[Node]] = {}
    for fleet in fleets:
        missing, taken = fleet.min - running.get(fleet.name, 0), _all(minimums)
        room = _Room(fleet, limits, taken)
        minimums[fleet.name] = room.fill(samples_by_price(supplies[fleet.name]), missing).nodes
    for position, fleet in enumerate(fleets):
        if supplies[fleet.name] and not any(capabilities(name).tells_quotas for name in supplies[fleet.name]):
            continue
        by_cloud, why = samples_by_price(supplies[fleet.name]), silence(supplies[fleet.name])
        if not by_cloud:
            why = why or Unanswered("not checked, since there is no offer", "Give the fleet an offer first.")
            yield Check("quota", "", "unknown", why.reason, why.fix, fleet_scope(fleet))
            continue
        has = running.get(fleet.name, 0)
        earlier = _Room(fleet, limits, _all({f.name: minimums[f.name] for f in fleets[:position]}))
        beside = _Room(fleet, limits, _all(minimums | {fleet.name: []}))
        most = max(fleet.target, 1) if fleet.max is None else fleet.max
        if 0 < fleet.min < most:
            yield earlier.check(f"min of {fleet.min}", by_cloud, fleet.min - has, why)
        size = count_of(most, "node") if fleet.max in (None, fleet.min) else f"max of {most}"
        yield (earlier if most == fleet.min else beside).check(size, by_cloud, most - has, why)
        # A kind that only a later job needs takes the place of the others, so one of it must fit.
        counted = _shares(by_cloud[0], most)
        for sample in (sample for sample in by_cloud[0] if sample not in counted and not has):
            yield beside.check(f"one {sample.offers[0].instance_type}", [[sample]], 1, why)


def _all(by_fleet: Mapping[str, Sequence[Node]]) -> list[Node]:
    return [node for nodes in by_fleet.values() for node in nodes]


def _shares(samples: Sequence[Sample], count: int) -> Counter[Sample]:
    """Returns how many of `count` machines are of each kind, if they are mixed as the plan mixes them."""
    mix = [sample for sample in samples for _ in range(sample.planned)] or samples[:1]
    return Counter(islice(cycle(mix), count))


@dataclass
class _Filling:
    """The machines that there was room for, and the limits that kept others out."""

    nodes: list[Node] = field(default_factory=list)
    full: list[Limit] = field(default_factory=list)
    unread: list[Unanswered] = field(default_factory=list)


@dataclass(frozen=True)
class _Room:
    """What the limits leave for one fleet, once other fleets' nodes have `taken` their part."""

    fleet: CloudFleet
    limits: Limits
    taken: Sequence[Node]
    is_hopeful: bool = False  # a quota that could not be read counts as ample, and otherwise as used up

    def check(
        self, subject: str, by_cloud: Sequence[Sequence[Sample]], count: int, silent: Unanswered | None
    ) -> Check:
        """Returns whether there is room for `count` more machines. `silent` tells of clouds left out."""
        scope = fleet_scope(self.fleet)
        if count <= 0:
            return Check("quota", subject, "passed", "it has that many", scope=scope)
        sure = self.fill(by_cloud, count)
        if len(sure.nodes) == count:
            places = Counter(_describe(node.offer) for node in sure.nodes if node.offer)
            detail = f"room to buy {format_names(f'{number} {place}' for place, number in places.items())}"
            return Check("quota", subject, "passed", detail, scope=scope)
        hoped = replace(self, is_hopeful=True).fill(by_cloud, count)
        if why := (sure.unread[0] if len(hoped.nodes) == count else silent):
            return Check("quota", subject, "unknown", why.reason, why.fix, scope)
        # Each must be raised, and a request takes days, so all of the first region's should be named.
        full = list({limit.name: limit for limit in hoped.full}.values())
        causes = format_names(map(_describe_limit, full), _MOST_NAMED)
        fixes = " ".join(dict.fromkeys(limit.fix for limit in full[:_MOST_NAMED]))
        others = ", beside the other fleets' minimums" * bool(self.taken)
        detail = f"room for {len(hoped.nodes)} of {count_of(count, 'new node')}{others}: {causes}"
        lower = " Or lower the fleet's `nodes`." * bool(hoped.nodes)
        return Check("quota", subject, "failed", detail, fixes + lower, scope)

    def fill(self, by_cloud: Sequence[Sequence[Sample]], count: int) -> _Filling:
        """Places up to `count` machines. A cluster's all go to one offer, or none do."""
        filling = _Filling()
        for samples in by_cloud:
            for sample, wanted in _shares(samples, max(0, count - len(filling.nodes))).items():
                for offer in sample.offers:
                    wanted -= self._place(offer, wanted, filling)
        return filling

    def _place(self, offer: Offer, wanted: int, filling: _Filling) -> int:
        """Adds as many machines of the offer as fit to the filling, and returns how many those are."""
        if not wanted:
            return 0
        place = first_place(self.fleet, offer)
        limits, unread = self._limits_at(place)
        nodes = [*self.taken, *filling.nodes]
        known = {each: self._limits_at(each)[0] for each in self.limits}
        used = {demand.limit.name: demand.needed for demand in demands_of(nodes, known)}
        left = [replace(limit, free=max(0, limit.free - used.get(limit.name, 0))) for limit in limits]
        fits = {limit: most for limit in left if (most := room_in([limit])) is not None}
        filling.full += [limit for limit, most in fits.items() if most < wanted]
        count = min([wanted, *fits.values()])
        if unread and count and not self.is_hopeful:
            filling.unread.append(unread)
            count = 0
        count = 0 if self.fleet.cluster and count < wanted else count
        filling.nodes += [Node("", self.fleet.name, cluster=self.fleet.cluster, offer=offer)] * count
        return count

    def _limits_at(self, place: Place) -> tuple[list[Limit], Unanswered | None]:
        """Returns the limits that are known there, and why that of the machines is not, if it isn't."""
        offer, answer = place[0], self.limits[place]
        limits, where = [] if isinstance(answer, Unanswered) else list(answer), _describe(offer)
        if item := offer.reservation:
            name = f"reservation {item.id} for {where} {item.zone or ''}".rstrip()
            free = item.total if item.state == "not-started" else item.free
            limits.append(Limit(name, "slots", free, 1, "Reserve more.", of_machines=True))
        elif offer.unavailable and not any(limit.of_machines for limit in limits):
            fix = "Ask the cloud for a higher quota."
            limits.append(Limit(f"the quota for {where}", "machines", 0, 1, fix, of_machines=True))
        if isinstance(answer, Unanswered):
            return limits, answer
        if any(limit.of_machines for limit in limits):
            return limits, None
        if not capabilities(offer.backend).tells_quotas:
            return limits, Unanswered(f"{offer.backend} tells no quotas", "Look them up in its console.")
        return limits, Unanswered(f"the cloud did not tell the quota for {where}", _UNREAD)


def _describe(offer: Offer) -> str:
    return f"{offer.instance_type}{' spot' * offer.spot} in {offer.backend} {offer.region}"


def _describe_limit(limit: Limit) -> str:
    return f"{limit.name} has {limit.free:g} {limit.unit} left (a node takes {limit.per_machine:g})"
