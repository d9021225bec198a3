"""Gets machines for a launch: by an attempt at one candidate, or from what an interrupted `up` left."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from gpufleet.clock import wait_until
from gpufleet.clouds.errors import CloudError, NoCapacity, OfferRefused, OutcomeUnknown, TokenSpent
from gpufleet.clouds.launch.rollback import terminate_machines, terminate_nodes
from gpufleet.clouds.launch.state import (
    THROTTLE_SECONDS,
    VISIBLE_SECONDS,
    CloudRegion,
    LaunchState,
    cloud_region,
)
from gpufleet.clouds.launch.tokenless import buy_one_by_one
from gpufleet.clouds.retry import retry
from gpufleet.model.backends import capabilities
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

MAX_SPENT_TOKENS = 200


class Launcher:
    """Makes a launch's calls to buy machines. Where a call's token counts, repeating it buys no more."""

    def __init__(self, state: LaunchState) -> None:
        self._state = state
        self._counters: Counter[Attempt] = Counter()

    def attempt(self, attempt: Attempt) -> None:
        """Holds what the candidate sells. A lack of capacity is recorded; any other error is raised."""
        state, candidate = self._state, attempt.candidate
        shared = set(attempt.candidates)
        state.tried |= shared
        state.last_resorts.update(dict.fromkeys(shared.intersection(state.last_resorts), False))
        state.touched.add((candidate.offer.backend, candidate.offer.region))
        refusal = ""
        try:
            if capabilities(candidate.offer.backend).tokens:
                self._launch(attempt, self._group(candidate))
            else:
                buy_one_by_one(state, attempt, self._new_request)
        except NoCapacity as error:
            if isinstance(error, OfferRefused):
                state.skip_offers(shared)
            refusal = str(error)
        except CloudError as error:
            state.failures[f"{candidate}: {error}"] += 1
            raise
        # One line for each attempt, once it is over: Pulumi shows a line as it comes, and again at the end.
        nodes = format_node_names(state.order.fleet, attempt.slots)
        count = sum(slot in state.nodes for slot in attempt.slots)
        if count == len(attempt.slots):
            state.log_once(f"Bought {candidate} for {nodes}")
            return
        some = f"got only {count} of {len(attempt.slots)} machines" * bool(count)
        state.fail(candidate, ": ".join(filter(None, (some, refusal))), "no-capacity", nodes)
        if count and state.order.cluster:
            terminate_nodes(state, list(state.nodes.values()))

    def adopt(self) -> None:
        """Takes over what an interrupted `up` bought for this order, and terminates what doesn't suit it."""
        state, order = self._state, self._state.order
        candidates = launch_candidates(order)
        regions = {(candidate.offer.backend, candidate.offer.region) for candidate in candidates}
        if order.spot_moved:
            self._await_earlier_machines(regions)
        listed = state.list_machines(regions)
        state.regions = regions
        untracked = state.untracked(listed)
        untracked_refs = {machine.ref for machine in untracked}
        state.touched.update(cloud_region(machine.ref) for machine in untracked)
        orphans = [machine for machine in state.unclaimed(listed) if machine.ref not in untracked_refs]
        for machine in orphans:
            state.log(f"{machine.name} ({machine.ref.id}) is not in the stack: see `gpufleet orphans`")
        older = {ref.id for ref in order.existing} | {machine.ref.id for machine in orphans}
        state.kept_groups = {
            machine.group.id for machine in listed if machine.group and machine.ref.id in older
        }

        self._repeat_partly_listed(candidates, untracked)
        # The largest launch first, so that a complete cluster wins over the remains of another.
        sizes = Counter(machine.token for machine in untracked)
        for machine in sorted(state.untracked(untracked), key=lambda m: (-sizes[m.token], m.token, m.slot)):
            candidate = candidate_to_adopt(order, candidates, state.progress(), machine)
            if candidate and order.adopts and self._joins_cluster(candidate, machine):
                state.hold(machine, candidate, seen=True)
        if order.cluster and len(state.nodes) < len(order.batches[0].slots):
            terminate_nodes(state, list(state.nodes.values()))
        terminate_machines(state, state.untracked(untracked))
        if state.nodes:
            state.log(f"Adopted {format_node_names(order.fleet, state.nodes)} from an interrupted run")

    def _await_earlier_machines(self, regions: set[CloudRegion]) -> None:
        """Waits until the listings must show what an interrupted `up` bought, since no token brings it."""
        state, slots = self._state, {slot for batch in self._state.order.batches for slot in batch.slots}

        def are_listed() -> bool:
            return {machine.slot for machine in state.untracked(state.list_machines(regions))} == slots

        wait_until(are_listed, state.clock, VISIBLE_SECONDS)

    def _repeat_partly_listed(
        self, candidates: Sequence[LaunchCandidate], untracked: Sequence[Machine]
    ) -> None:
        """Repeats a call of which only some machines are listed, since its token brings the rest."""
        state, order = self._state, self._state.order
        for token, count in Counter(machine.token for machine in untracked).items():
            machine = next(machine for machine in untracked if machine.token == token)
            candidate = next(
                (candidate for candidate in candidates if was_launched_from(order, candidate, machine)), None
            )
            if candidate is None or not capabilities(candidate.offer.backend).tokens:
                continue
            alone = Attempt.of(dict.fromkeys(order.batches[candidate.batch].slots, candidate))
            firsts = next_attempts(order, candidates, LaunchProgress())
            whole = next((first for first in firsts if first.token(state.owner, order, 0) == token), alone)
            spend = sum(node.candidate.offer.price_at_cap for node in state.nodes.values())
            spend += candidate.offer.price_at_cap * len(whole.slots)
            if (
                count < len(whole.slots)
                and token == whole.token(state.owner, order, 0)
                and all(other.token == token for other in untracked if other.slot in whole.slots)
                and (order.spend_limit is None or round(spend, 9) <= order.spend_limit)
            ):
                self.attempt(whole)
                state.tried -= set(whole.candidates)

    def _joins_cluster(self, candidate: LaunchCandidate, machine: Machine) -> bool:
        order = self._state.order
        if not order.cluster:
            return machine.group is None
        if first := next(iter(self._state.nodes.values()), None):
            return (first.candidate, first.machine.group) == (candidate, machine.group)
        if order.grows_cluster:
            return (machine.group and machine.group.id) == (order.group and order.group.id)
        return (machine.group is not None) == needs_own_group(order, candidate.offer)

    def _group(self, candidate: LaunchCandidate) -> Ref | None:
        """Returns the placement group to launch into, and makes it if need be."""
        state, offer = self._state, candidate.offer
        if not needs_own_group(state.order, offer):
            return state.order.group if state.order.grows_cluster else None
        cloud = state.clouds[offer.backend]
        group = cloud.create_group(state.owner, state.order.fleet, offer, candidate.zone)
        state.groups.add(group.ref)
        return group.ref

    def _launch(self, attempt: Attempt, group: Ref | None) -> None:
        """Holds the machines that the attempt gets with the first token that is not spent."""
        state, by_slot = self._state, dict(zip(attempt.slots, attempt.candidates, strict=True))
        for _ in range(MAX_SPENT_TOKENS):
            with suppress(TokenSpent):
                # A token that gives only machines that the stack already has is spent as well.
                if machines := _without_existing(state, self._request(self._new_request(attempt, group))):
                    for machine in machines:
                        state.hold(machine, by_slot[machine.slot])
                    return
        backend = attempt.candidate.offer.backend
        raise CloudError(f"{backend} refused {MAX_SPENT_TOKENS} launch tokens in a row as used")

    def _new_request(self, attempt: Attempt, group: Ref | None = None) -> LaunchRequest:
        """Returns the attempt's request, with its next token that the stack has not used."""
        state, order = self._state, self._state.order
        account = state.accounts[attempt.candidate.offer.backend]
        while True:
            counter = self._counters[attempt]
            request = attempt.request(state.owner, order, counter, account, state.public_key, group)
            self._counters[attempt] += 1
            if request.token not in order.spent_tokens:
                return request

    def _request(self, request: LaunchRequest) -> list[Machine]:
        """Sends the request. After a lost reply, it looks for the machines that the request may have made."""
        state = self._state
        region = request.offer.backend, request.offer.region
        lost_reply = False

        def call() -> list[Machine]:
            nonlocal lost_reply
            state.unconfirmed_tokens[request.token] = region  # stays if we are interrupted
            try:
                return state.clouds[request.offer.backend].adapter.launch(request)
            except OutcomeUnknown:
                lost_reply = True
                raise
            except CloudError as error:
                if type(error) is not CloudError and not lost_reply:
                    del state.unconfirmed_tokens[request.token]
                raise

        try:
            machines = retry(call, state.clock, THROTTLE_SECONDS)
        except (NoCapacity, TokenSpent, OutcomeUnknown) as error:
            if not lost_reply:
                raise
            wait_until(
                lambda: len(state.made_by(request)) >= len(request.slots), state.clock, VISIBLE_SECONDS
            )
            if not (machines := state.made_by(request)):
                if isinstance(error, OutcomeUnknown):
                    raise NoCapacity(f"no answer, and no machine appeared ({error})") from error
                raise
            if len(machines) < len(request.slots):
                return machines
        del state.unconfirmed_tokens[request.token]
        return machines


def _without_existing(state: LaunchState, machines: list[Machine]) -> list[Machine]:
    existing = {ref.id for ref in state.order.existing if cloud_region(ref) in state.touched}
    return [machine for machine in machines if machine.ref.id not in existing]
