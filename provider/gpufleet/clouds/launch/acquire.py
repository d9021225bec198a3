"""Getting machines: one attempt at one place, or what an interrupted run left."""

from collections import Counter
from collections.abc import Sequence

from gpufleet.clock import wait_until
from gpufleet.clouds.errors import CloudError, NoCapacity, NoQuota, OutcomeUnknown, TokenSpent
from gpufleet.clouds.launch.rollback import drop, end
from gpufleet.clouds.launch.state import VISIBLE_SECONDS, LaunchState, cloud_region
from gpufleet.clouds.retry import with_retries
from gpufleet.model.cloud import LaunchRequest, Machine, Ref
from gpufleet.planning.capacity.failover import (
    Attempt,
    LaunchCandidate,
    LaunchProgress,
    candidate_to_adopt,
    format_node_names,
    launch_candidates,
    needs_own_group,
    next_attempts,
    was_launched_from,
)

THROTTLE_SECONDS = 300
MOST_SPENT_TOKENS = 200


class Launcher:
    def __init__(self, run: LaunchState) -> None:
        self._run = run
        self._counters: Counter[Attempt] = Counter()

    def attempt(self, attempt: Attempt) -> None:
        """Hold what the place sells. A lack of capacity is recorded; any other error is raised."""
        run, place = self._run, attempt.candidate
        run.tell_once(f"Trying {place} for {format_node_names(run.order.fleet, attempt.slots)}")
        shared = set(attempt.candidates)
        run.tried |= shared
        run.last_resorts.update(dict.fromkeys(shared.intersection(run.last_resorts), False))
        run.touched.add((place.offer.backend, place.offer.region))
        try:
            machines = self._launch(attempt, self._group(place))
        except NoCapacity as error:
            if isinstance(error, NoQuota):
                run.pass_over(shared)
            run.fail(place, str(error), "no-capacity")
            return
        except CloudError as error:
            run.failures[f"{place}: {error}"] += 1
            raise
        by_slot = dict(zip(attempt.slots, attempt.candidates, strict=True))
        for machine in machines:
            run.hold(machine, by_slot[machine.slot])
        if (count := len({machine.slot for machine in machines})) < len(attempt.slots):
            run.fail(place, f"got only {count} of {len(attempt.slots)} machines", "no-capacity")
            if run.order.cluster:
                drop(run, list(run.nodes.values()))

    def adopt(self) -> None:
        """Take over what an interrupted run bought for this order, and end what doesn't suit it."""
        run, order = self._run, self._run.order
        candidates = launch_candidates(order)
        sites = {(place.offer.backend, place.offer.region) for place in candidates}
        listed = run.look(sites)
        run.group_sites = sites
        strays = run.strays(listed)
        stray_refs = {machine.ref for machine in strays}
        run.touched.update(cloud_region(machine.ref) for machine in strays)
        outsiders = [machine for machine in run.unclaimed(listed) if machine.ref not in stray_refs]
        for machine in outsiders:
            run.progress(f"{machine.name} ({machine.ref.id}) is not in the stack: see `gpufleet orphans`")
        older = {ref.id for ref in order.existing} | {machine.ref.id for machine in outsiders}
        run.kept_groups = {
            machine.group.id for machine in listed if machine.group and machine.ref.id in older
        }

        self._repeat_half_seen(candidates, strays)
        # The largest launch first, so that a complete cluster wins over the remains of another.
        sizes = Counter(machine.token for machine in strays)
        for machine in sorted(run.strays(strays), key=lambda m: (-sizes[m.token], m.token, m.slot)):
            place = candidate_to_adopt(order, candidates, run.standing(), machine)
            if place and self._joins_cluster(place, machine):
                run.hold(machine, place, seen=True)
        if order.cluster and len(run.nodes) < len(order.batches[0].slots):
            drop(run, list(run.nodes.values()))
        end(run, run.strays(strays))
        if run.nodes:
            run.progress(f"Adopted {format_node_names(order.fleet, run.nodes)} from an interrupted run")

    def _repeat_half_seen(self, candidates: Sequence[LaunchCandidate], strays: Sequence[Machine]) -> None:
        """Where only part of a launch shows, its token brings the rest."""
        run, order = self._run, self._run.order
        for token, count in Counter(machine.token for machine in strays).items():
            machine = next(machine for machine in strays if machine.token == token)
            place = next((place for place in candidates if was_launched_from(order, place, machine)), None)
            if place is None:
                continue
            alone = Attempt.of(dict.fromkeys(order.batches[place.batch].slots, place))
            firsts = next_attempts(order, candidates, LaunchProgress())
            whole = next((first for first in firsts if first.token(run.owner, order, 0) == token), alone)
            spend = sum(node.place.offer.price for node in run.nodes.values())
            spend += place.offer.price * len(whole.slots)
            if (
                count < len(whole.slots)
                and token == whole.token(run.owner, order, 0)
                and all(other.token == token for other in strays if other.slot in whole.slots)
                and (order.spend_limit is None or round(spend, 9) <= order.spend_limit)
            ):
                self.attempt(whole)
                run.tried -= set(whole.candidates)

    def _joins_cluster(self, place: LaunchCandidate, machine: Machine) -> bool:
        order = self._run.order
        if not order.cluster:
            return machine.group is None
        if first := next(iter(self._run.nodes.values()), None):
            return (first.place, first.machine.group) == (place, machine.group)
        if order.grows_cluster:
            return (machine.group and machine.group.id) == (order.group and order.group.id)
        return (machine.group is not None) == needs_own_group(order, place.offer)

    def _group(self, place: LaunchCandidate) -> Ref | None:
        run, offer = self._run, place.offer
        if not needs_own_group(run.order, offer):
            return run.order.group if run.order.grows_cluster else None
        cloud = run.clouds[offer.backend]
        group = with_retries(
            lambda: cloud.create_group(run.owner, run.order.fleet, offer, place.zone), run.clock
        )
        run.groups.add(group.ref)
        return group.ref

    def _launch(self, attempt: Attempt, group: Ref | None) -> list[Machine]:
        run, order, offer = self._run, self._run.order, attempt.candidate.offer
        for _ in range(MOST_SPENT_TOKENS):
            request = LaunchRequest(
                owner=run.owner,
                fleet=order.fleet,
                slots=attempt.slots,
                token=attempt.token(run.owner, order, self._counters[attempt]),
                offer=offer,
                zone=attempt.candidate.zone,
                public_key=run.public_key,
                tags={**order.tags, **run.accounts[offer.backend].tags},
                cluster=order.cluster,
                group=group,
            )
            self._counters[attempt] += 1
            if request.token in order.spent_tokens:
                continue
            try:
                # A token that gives only machines that the stack already has is spent as well.
                if machines := _without_older(run, self._request(request)):
                    return machines
            except TokenSpent:
                continue
        raise CloudError(f"{offer.backend} refused {MOST_SPENT_TOKENS} launch tokens in a row as used")

    def _request(self, request: LaunchRequest) -> list[Machine]:
        run = self._run
        site = request.offer.backend, request.offer.region
        lost_reply = False

        def call() -> list[Machine]:
            nonlocal lost_reply
            run.unconfirmed_tokens[request.token] = site  # stays if we are interrupted
            try:
                return run.clouds[request.offer.backend].launch(request)
            except OutcomeUnknown:
                lost_reply = True
                raise
            except CloudError as error:
                if type(error) is not CloudError and not lost_reply:
                    del run.unconfirmed_tokens[request.token]
                raise

        def found() -> list[Machine]:
            return [machine for machine in run.strays(run.look([site])) if machine.token == request.token]

        try:
            machines = with_retries(call, run.clock, THROTTLE_SECONDS)
        except (NoCapacity, TokenSpent, OutcomeUnknown) as error:
            if not lost_reply:
                raise
            wait_until(lambda: len(found()) >= len(request.slots), run.clock, VISIBLE_SECONDS)
            if not (machines := found()):
                if isinstance(error, OutcomeUnknown):
                    raise NoCapacity(f"no answer, and no machine appeared ({error})") from error
                raise
            if len(machines) < len(request.slots):
                return machines
        del run.unconfirmed_tokens[request.token]
        return machines


def _without_older(run: LaunchState, machines: list[Machine]) -> list[Machine]:
    existing = {ref.id for ref in run.order.existing if cloud_region(ref) in run.touched}
    return [machine for machine in machines if machine.ref.id not in existing]
