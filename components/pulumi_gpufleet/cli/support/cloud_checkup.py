"""Puts `gpufleet doctor`'s questions to one cloud. None of them changes anything."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

from gpufleet.clock import Clock
from gpufleet.clouds.catalog.search import find_reservations
from gpufleet.clouds.catalog.source import OfferSource
from gpufleet.clouds.protocol import Cloud
from gpufleet.hosts.ssh import keys
from gpufleet.model.backends import capabilities
from gpufleet.model.checks import Check, Unanswered
from gpufleet.model.cloud import Account, Disk, DiskRequest, LaunchRequest, Limit
from gpufleet.model.desired import CloudFleet, DesiredState, Volume
from gpufleet.model.nodes import Node
from gpufleet.model.offers import Offer
from gpufleet.parallel import in_parallel
from gpufleet.planning.capacity.limits import Place
from gpufleet.planning.nodes.status import is_leaving
from gpufleet.planning.volumes.zones import spare_zones
from gpufleet.spec.unknown import is_unknown
from gpufleet.views.checks import accounts, samples
from gpufleet.views.checks.fleets import Supply
from gpufleet.views.checks.outcomes import BEHIND_LOGIN, ENCRYPTED, not_made, unanswered
from pulumi_gpufleet.cli.support.background import in_thread
from pulumi_gpufleet.cli.support.checked_stack import Component
from pulumi_gpufleet.cli.support.deadline import Deadline

_KEYS_AT_ONCE = 8  # each node takes a call, and many at once would be throttled
_MEND = "Mend that, and try again."


@dataclass
class CloudAnswers:
    """One cloud's own checks, and what is judged together with the other clouds' answers."""

    checks: list[Check] = field(default_factory=list)
    supplies: dict[str, Supply | Unanswered] = field(default_factory=dict)  # by fleet
    limits: dict[Place, Sequence[Limit] | Unanswered] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class CloudCheckup:
    """The questions to one backend of one component."""

    def __init__(
        self,
        component: Component,
        account: Account,
        tags: Mapping[str, str],
        deadline: Deadline,
        clock: Clock,
    ) -> None:
        self._component, self._account, self._tags = component, account, tags
        self._ask, self._clock = deadline.ask, clock
        desired, backend = component.desired, account.backend
        self._fleets = [fleet for fleet in desired.cloud_fleets if samples.buys_from(fleet, backend)]
        self._volumes = [volume for volume in desired.volumes if volume.backend == backend]
        self._nodes = [node for node in component.nodes if node.machine and not is_leaving(node)]
        self._disks: dict[str, Disk] = {}
        self._answers = CloudAnswers()

    def run(self, connect: Callable[[Account], Cloud]) -> CloudAnswers:
        """Asks all that can be asked by the deadline."""
        answers, account = self._answers, self._account
        cloud = self._log_in(connect)
        if cloud is None:
            answers.supplies = {fleet.name: BEHIND_LOGIN for fleet in self._fleets}
            topics = accounts.region_topics(account, self._fleets, self._volumes)
            answers.checks += not_made(topics, BEHIND_LOGIN)
            answers.checks += [unanswered("volume", name, BEHIND_LOGIN) for name in self._disk_ids()]
            answers.checks += [unanswered("host-key", "", BEHIND_LOGIN, name) for name in self._unverified()]
        else:
            for checks in in_parallel(lambda ask: ask(cloud), [self._check_launches, self._check_host_keys]):
                answers.checks += checks
        answers.checks = [replace(check, scope=check.scope or account.backend) for check in answers.checks]
        return answers

    def _log_in(self, connect: Callable[[Account], Cloud]) -> Cloud | None:
        """Checks the login, and returns the cloud unless that has failed or leads to another account."""
        account, checks = self._account, self._answers.checks
        unchecked = replace(account, identity="")
        is_encrypted = account.unknown_keys or is_unknown(repr(account))
        login = ENCRYPTED if is_encrypted else self._ask(lambda: connect(unchecked).check_login(), _MEND)
        checks.append(unanswered("login", "", login) if isinstance(login, Unanswered) else login)
        if checks[-1].outcome == "failed" or isinstance(login, Unanswered):
            return None
        if account.identity:
            checks.append(accounts.account_check(account, self._ask(connect(unchecked).identity, _MEND)))
        return None if checks[-1].outcome == "failed" else connect(unchecked)

    def _unverified(self) -> dict[str, Node]:
        """Returns the nodes whose pinned host key their cloud did not confirm at launch, by name."""
        if not capabilities(self._account.backend).host_keys:
            return {}
        here = (node for node in self._nodes if node.backend == self._account.backend)
        hops = ((node, node.route and node.route.target) for node in here)
        return {node.name: node for node, hop in hops if hop and hop.pinned_key and not hop.verified}

    def _check_host_keys(self, cloud: Cloud) -> list[Check]:
        def check(node: Node) -> Check:
            assert node.machine and node.route and node.route.target and node.route.target.pinned_key
            told = self._ask(partial(cloud.host_keys, node.machine), "Allow that, and try again.")
            return accounts.node_key_check(node.name, node.route.target.pinned_key, told)

        return in_parallel(check, self._unverified().values(), _KEYS_AT_ONCE)

    def _disk_ids(self) -> dict[str, str]:
        """Returns the id of each volume's disk that should exist already, by the volume's name."""
        ids = {v.name: v.volume_id or self._component.disk_ids.get(v.name) for v in self._volumes}
        return {name: disk_id for name, disk_id in ids.items() if disk_id}

    def _check_disk(self, cloud: Cloud, volume: Volume) -> Check:
        disk_id = self._disk_ids()[volume.name]
        find = partial(cloud.find_disk, volume.region, disk_id)
        disk = ENCRYPTED if is_unknown(repr(volume)) else self._ask(find, _MEND)
        if isinstance(disk, Disk):
            self._disks[volume.name] = disk
        return accounts.disk_check(volume, disk_id, disk)

    def _check_launches(self, cloud: Cloud) -> list[Check]:
        """Finds what would be bought and made, and asks each region about that and about its limits."""
        account, answers = self._account, self._answers
        with_disks = [volume for volume in self._volumes if volume.name in self._disk_ids()]
        checks = in_parallel(partial(self._check_disk, cloud), with_disks)
        source = self._source(cloud)
        offers: list[tuple[CloudFleet, Offer]] = []
        for fleet in self._fleets:
            find = partial(self._supply, cloud, source, fleet)
            supply = ENCRYPTED if is_unknown(repr(fleet)) else self._ask(find, _MEND)
            answers.supplies[fleet.name] = supply
            if isinstance(supply, Unanswered) and supply.is_fault:
                checks.append(unanswered("offers", "", supply))
                # Or else a login that may do nothing yet would learn of one missing permission at a time.
                rented = replace(fleet, filters=replace(fleet.filters, reservations=None))
                supply = self._ask(partial(self._supply, cloud, self._source(None), rented), _MEND)
            if isinstance(supply, Unanswered):
                checks += not_made(accounts.region_topics(account, [fleet], ()), supply)
            elif supply.samples:
                offers += [(fleet, offer) for sample in supply.samples for offer in sample.offers]
            else:
                answers.notes.append(
                    f"{account.backend} has no offer for fleets.{fleet.name}, so no launch was checked there."
                )
        answers.notes += (*source.notes, *accounts.region_notes(account, offers))
        if offers and not capabilities(account.backend).tells_quotas:
            answers.notes.append(
                f"{account.backend} tells no quotas, so only a launch shows whether it has room."
            )
        regions = dict.fromkeys([*(o.region for _, o in offers), *(v.region for v in self._volumes)])
        for found in in_parallel(partial(self._check_region, cloud, source, offers), regions):
            checks += found
        return checks

    def _source(self, cloud: Cloud | None) -> OfferSource:
        """Returns this backend's offers. With no cloud, they come from the catalog alone."""
        clouds = None if cloud is None else {self._account.backend: cloud}
        return OfferSource([self._account], self._component.catalog, clouds, self._clock)

    def _supply(self, cloud: Cloud, source: OfferSource, fleet: CloudFleet) -> Supply:
        found, account = source.search(fleet, ()), self._account
        kept = [node for node in self._nodes if node.fleet == fleet.name]
        picked = samples.samples_of(fleet, account, found, self._component.desired, kept, self._disks)
        if not fleet.filters.reservations:
            return Supply(picked, found.explanation)
        reserved = find_reservations(fleet, [account], {account.backend: cloud})
        return Supply(picked, found.explanation, reserved)

    def _check_region(
        self, cloud: Cloud, source: OfferSource, offers: Sequence[tuple[CloudFleet, Offer]], region: str
    ) -> list[Check]:
        account, owner = self._account, self._component.owner
        here = [(fleet, offer) for fleet, offer in offers if offer.region == region]
        volumes = [volume for volume in self._volumes if volume.region == region]

        def check_region() -> list[Check]:
            launches = [
                samples.sample_launch(fleet, offer, account, owner, _public_key(), self._tags)
                for fleet, offer in here
            ]
            return cloud.check_region(region, launches, self._sample_disks(source, volumes, launches))

        def read_limits(place: Place) -> None:
            self._answers.limits[place] = self._ask(partial(cloud.limits, *place), _MEND)

        def ask_region() -> list[Check]:
            found = ENCRYPTED if is_unknown(repr(volumes)) and not here else self._ask(check_region, _MEND)
            if not isinstance(found, Unanswered):
                return found
            first, *others = accounts.region_topics(account, [fleet for fleet, _ in here], volumes)
            return [unanswered(first, "", found), *not_made(others, found)]

        checks = in_thread(ask_region)
        in_parallel(read_limits, {samples.first_place(*pair) for pair in here})
        return [replace(check, scope=f"{account.backend} {region}") for check in checks.result()]

    def _sample_disks(
        self, source: OfferSource, volumes: Sequence[Volume], launches: Sequence[LaunchRequest]
    ) -> list[DiskRequest]:
        """Returns a request for each volume of one region, but for those that register a missing disk."""
        known = [v for v in volumes if (v.size_gb or v.name in self._disks) and not is_unknown(repr(v))]
        beside = [Node("", request.fleet, offer=request.offer) for request in launches]
        zones = spare_zones(DesiredState(volumes=tuple(known)), self._disks, beside, source.search)
        account, owner = self._account, self._component.owner
        return [
            samples.sample_disk(v, self._disks.get(v.name), zones.get(v.name, ""), account, owner, self._tags)
            for v in known
        ]


@cache
def _public_key() -> str:
    """Returns a key for the sample launches, whose private half is thrown away."""
    return keys.public_key(keys.new_private_key())
