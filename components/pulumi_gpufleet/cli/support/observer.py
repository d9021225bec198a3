"""Keeps what a stack's hosts and clouds say up to date, for the watcher. No method waits for either."""

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from gpufleet.clock import Clock
from gpufleet.errors import GpufleetError
from gpufleet.model.nodes import ProbeFailed, Probes
from gpufleet.planning.offers.filter import OfferSearch
from gpufleet.views.causes import SILENCE_SECONDS, Listing, Reports
from gpufleet.views.status import Deployed, DeployedFleets
from pulumi_gpufleet.cli.support.background import Start
from pulumi_gpufleet.cli.support.destinations import Destination
from pulumi_gpufleet.cli.support.feed import Feed
from pulumi_gpufleet.cli.support.judging import WantedSearch
from pulumi_gpufleet.cli.support.watched_stack import WatchedStack

LISTING_SECONDS = 60
EARLY_LISTING_SECONDS = 2  # while a host has dropped, and its machine is listed as running
EARLY_LISTINGS_FOR = 600
REFRESH_SECONDS = 300  # for what a host does not send by itself, such as its health
OFFERS_SECONDS = 300
EARLY_OFFERS_SECONDS = 30  # once a reservation is due to start, since it is paid for from then on
EARLY_OFFERS_FOR = 3600
PATIENCE_SECONDS = 10  # for hosts and clouds to answer, before the others are judged without them
_NO_ANSWER = "it has not answered yet"


@dataclass
class _Query:
    """A question that is asked again and again, in the background."""

    asked_at: float = float("-inf")
    pending: Future[object] | None = None
    answer: object = None


class Observer:
    def __init__(self, stack: WatchedStack, clock: Clock, start: Start) -> None:
        self._stack, self._clock, self._start = stack, clock, start
        self._deployed = Deployed((), ())
        self._feeds: dict[str, Feed] = {}  # by uid
        self._dropped_at: dict[str, float] = {}
        self._listings: dict[str, _Query] = {}  # by owner
        self._offers: dict[object, _Query] = {}
        self._adopted_at = self._refreshed_at = clock.now()

    def adopt(self, deployed: Deployed) -> None:
        """Goes by a new state, and reads everything again, since older answers would contradict it."""
        self._deployed, self._adopted_at = deployed, self._clock.now()
        self._listings = {fleets.owner: _Query() for fleets in deployed.fleet_components}
        self._offers = {}
        wanted = {
            node.uid: Destination(fleets, node)
            for fleets, node in deployed.nodes.values()
            if node.route and not node.bare and not node.stopped
        }
        for uid, feed in list(self._feeds.items()):
            # One that is down would pause before it tried again, though its host may be back.
            if uid not in wanted or feed.error or _way_to(feed.destination) != _way_to(wanted[uid]):
                self._feeds.pop(uid).closed.set()
        self._dropped_at = {uid: at for uid, at in self._dropped_at.items() if uid in wanted}
        self._refresh()
        self._feeds |= {uid: self._stack.follow(wanted[uid]) for uid in wanted.keys() - self._feeds.keys()}

    def close(self) -> None:
        for feed in self._feeds.values():
            feed.closed.set()

    def _refresh(self) -> None:
        """Starts to read each host's whole report again."""
        self._refreshed_at = self._clock.now()
        for feed in self._feeds.values():
            feed.refresh()

    def has_read(self, uids: Iterable[str], since: float) -> bool:
        """Returns whether these hosts' whole reports are that new or can't be had, and asks for the rest."""
        feeds = [self._feeds[uid] for uid in uids if uid in self._feeds]
        stale = [feed for feed in feeds if not feed.error and feed.read_at < since]
        for feed in stale:
            feed.refresh()
        return not stale

    @property
    def lacks_answers(self) -> bool:
        """Whether a cloud or a search has yet to give its first answer since the state was read."""
        return not all(query.answer for query in (*self._listings.values(), *self._offers.values()))

    def poll(self) -> object:
        """Asks what is due. Returns what changes with every answer, or None while the first are awaited."""
        now = self._clock.now()
        if now >= self._refreshed_at + REFRESH_SECONDS:
            self._refresh()
        for uid, feed in self._feeds.items():
            if feed.error:
                self._dropped_at.setdefault(uid, now)
            elif feed.probe:
                self._dropped_at.pop(uid, None)
        for fleets in self._deployed.fleet_components:
            self._list_if_due(fleets, now)
        queries = [*self._listings.values(), *self._offers.values()]
        for query in queries:
            _collect(query)
        if now < self._adopted_at + PATIENCE_SECONDS:
            are_read = self.has_read(self._feeds, self._adopted_at)
            if not (are_read and all(query.answer for query in self._listings.values())):
                return None
        hosts = [(feed.probe, feed.error, feed.key_changed) for feed in self._feeds.values()]
        return self._adopted_at, hosts, self._silent(now), [query.answer for query in queries]

    def reports(self, now: float) -> Reports:
        """Returns what an `up` would be told now."""
        probes: Probes = {}
        for uid, feed in self._feeds.items():
            is_current = not feed.error and feed.read_at >= self._adopted_at
            probe = feed.probe_at(now) if is_current else None
            probes[uid] = probe or ProbeFailed(feed.error or _NO_ANSWER, key_changed=feed.key_changed)
        listings = {fleets.owner: self._listing_of(fleets) for fleets in self._deployed.fleet_components}
        return Reports(probes, listings, self._silent(now))

    def last_reports(self, now: float) -> Probes:
        """Returns each host's last report, even if it has dropped since."""
        return {
            uid: feed.probe_at(now) or ProbeFailed(feed.error or _NO_ANSWER)
            for uid, feed in self._feeds.items()
        }

    def troubles(self) -> list[str]:
        """Returns why each host, cloud or catalog can't be read."""
        listings = [query.answer for query in self._listings.values() if isinstance(query.answer, Listing)]
        return [
            *(feed.error for feed in self._feeds.values() if feed.error and self._runs(feed.destination)),
            *(error for listing in listings for error in listing.failed_backends.values()),
            *(
                str(query.answer)
                for query in self._offers.values()
                if isinstance(query.answer, GpufleetError)
            ),
        ]

    def offers(self) -> dict[object, OfferSearch]:
        """Returns what the searches have found, by their keys."""
        return {key: q.answer for key, q in self._offers.items() if isinstance(q.answer, OfferSearch)}

    def search_if_due(self, search: WantedSearch) -> None:
        query, now = self._offers.setdefault(search.key, _Query()), self._clock.now()
        if not query.pending and now >= _next_search(query):
            query.asked_at, query.pending = now, self._start(partial(self._stack.search, *search))

    def _list_if_due(self, fleets: DeployedFleets, now: float) -> None:
        query = self._listings[fleets.owner]
        dropped = {
            feed.destination.node.ref: self._dropped_at[uid]
            for uid in self._dropped_at
            if (feed := self._feeds[uid]).destination.node.ref
            and feed.destination.fleets.owner == fleets.owner
            if self._runs(feed.destination)
        }
        latest = max(dropped.values(), default=float("-inf"))
        pause = EARLY_LISTING_SECONDS if now < latest + EARLY_LISTINGS_FOR else LISTING_SECONDS
        if query.pending or (now < query.asked_at + pause and latest <= query.asked_at):
            return
        # Only a node that is past its timeout goes for being impaired, so the others are not worth a call.
        timeout = fleets.desired.timeouts.unreachable
        overdue = [
            n.ref for n in fleets.nodes if n.unreachable_since and now >= n.unreachable_since + timeout
        ]
        disks = dict(fleets.capacity_plan.disks)
        for jobs in self._deployed.job_components:
            disks |= jobs.disks if jobs.inputs.owner == fleets.owner else {}
        ask = partial(
            self._stack.list_clouds, fleets, disks, [ref for ref in overdue if ref and ref in dropped]
        )
        query.asked_at, query.pending = now, self._start(ask)

    def _listing_of(self, fleets: DeployedFleets) -> Listing:
        if isinstance(listing := self._listings[fleets.owner].answer, Listing):
            return listing
        backends = (tracked.account.backend for tracked in fleets.capacity_plan.territories)
        return Listing(failed_backends=dict.fromkeys(backends, _NO_ANSWER))

    def _runs(self, destination: Destination) -> bool:
        """Returns whether the host should answer, as far as its cloud has told."""
        node, listing = destination.node, self._listing_of(destination.fleets)
        if node.machine is None or node.backend in listing.failed_backends:
            return True
        machine = next((each for each in listing.machines if each.ref == node.ref), None)
        return bool(machine and machine.state in ("pending", "running") and not machine.preempted)

    def _silent(self, now: float) -> list[str]:
        overdue = (uid for uid, at in self._dropped_at.items() if now >= at + SILENCE_SECONDS)
        return [uid for uid in overdue if self._runs(self._feeds[uid].destination)]


def _next_search(query: _Query) -> float:
    """Returns when to search again. A cloud turns a reservation active some time after its start."""
    times = [query.asked_at + OFFERS_SECONDS]
    for offer in query.answer.offers if isinstance(query.answer, OfferSearch) else ():
        start = offer.unavailable == "not-started" and offer.reservation and offer.reservation.starts_at
        if start and query.asked_at < start + EARLY_OFFERS_FOR:
            times.append(start if query.asked_at < start else query.asked_at + EARLY_OFFERS_SECONDS)
    return min(times)


def _collect(query: _Query) -> None:
    if query.pending and query.pending.done():
        pending, query.pending = query.pending, None
        try:
            query.answer = pending.result()
        except GpufleetError as error:
            query.answer = error


def _way_to(destination: Destination) -> object:

    return destination.node.route, destination.fleets.owner, destination.fleets.keyring
