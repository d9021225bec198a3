"""Buys machines safely from a cloud on which a repeated launch would buy another.

1. Each machine has a call of its own, which gives it its `marks`.
2. The cloud is listed first, and a machine that an earlier call made is taken in place of a new one.
3. A call with no known outcome is never repeated. Its machine is looked for until the listings must show it.
   Only then does its slot get one more call, with another token.
4. A machine that shows later still is a duplicate. The launch terminates those that it sees before it
   returns, and the next plan any others.
5. A cloud that can't be asked, or that leaves a few calls with no known outcome, is passed over.
"""

from collections.abc import Callable

from gpufleet.clock import wait_until
from gpufleet.clouds.errors import CloudError, NoCapacity, OutcomeUnknown, Throttled
from gpufleet.clouds.launch.state import THROTTLE_SECONDS, VISIBLE_SECONDS, LaunchState
from gpufleet.clouds.rate_limit import RateLimit
from gpufleet.clouds.retry import retry_throttled
from gpufleet.model.backends import capabilities
from gpufleet.model.cloud import LaunchRequest, Machine
from gpufleet.planning.capacity.failover import Attempt, LaunchProgress, candidate_to_adopt

MAX_UNKNOWN_OUTCOMES = 3  # on one cloud, since each may yet make a machine


def buy_one_by_one(
    state: LaunchState, attempt: Attempt, request_of: Callable[[Attempt], LaunchRequest]
) -> None:
    """Holds a machine for each of the attempt's slots in turn. `request_of` gives a new token each time."""
    try:
        _buy(state, attempt, request_of)
    except (OutcomeUnknown, Throttled) as error:
        state.skip_backend(attempt.candidate.offer.backend)
        raise NoCapacity(str(error)) from error


def _buy(state: LaunchState, attempt: Attempt, request_of: Callable[[Attempt], LaunchRequest]) -> None:
    backend, region = attempt.candidate.offer.backend, attempt.candidate.offer.region
    interval = capabilities(backend).launch_seconds
    limit = RateLimit(f"{backend} launches", interval, state.clock)
    wanted = dict(zip(attempt.slots, attempt.candidates, strict=True))
    for machine in state.untracked(state.list_machines([(backend, region)])):
        candidate = wanted.get(machine.slot) if state.order.adopts else None
        # The attempt has its part of the spend limit already.
        if candidate and candidate_to_adopt(state.order, [candidate], LaunchProgress(), machine):
            state.hold(machine, candidate, seen=True)
    slots = [slot for slot in attempt.slots if slot not in state.nodes]
    for done, slot in enumerate(slots):
        if interval and limit.seconds_left:
            seconds = limit.seconds_left + interval * (len(slots) - done - 1)
            progress = f"{done} of {len(slots)} bought, about {seconds:.0f} s to go" if done else "waiting"
            state.log_once(f"{state.order.fleet}: {backend} takes one launch in {interval:g} s; {progress}")
        single = Attempt.of({slot: wanted[slot]})
        while not (made := _create(state, request_of(single), limit)):
            state.unknown_outcomes.append(backend)
            if state.unknown_outcomes.count(backend) >= MAX_UNKNOWN_OUTCOMES:
                raise OutcomeUnknown(f"no answer, and no machine appeared, so {backend} is passed over")
            if slot in state.asked_twice:
                raise NoCapacity("no answer, and no machine appeared")
            state.asked_twice.add(slot)
        state.hold(made, wanted[slot])


def _create(state: LaunchState, request: LaunchRequest, limit: RateLimit) -> Machine | None:
    """Returns the request's machine, or None if the call had no known outcome and none has appeared."""
    region = request.offer.backend, request.offer.region

    def call() -> Machine:
        with limit.turn():
            state.unconfirmed_tokens[request.token] = region  # stays if we are interrupted
            try:
                return state.clouds[region[0]].adapter.launch(request)[0]
            except CloudError as error:
                if type(error) not in (CloudError, OutcomeUnknown):
                    del state.unconfirmed_tokens[request.token]
                raise

    def has_appeared() -> bool:
        found[:] = state.made_by(request)
        return bool(found)

    found: list[Machine] = []
    try:
        found.append(retry_throttled(call, state.clock, THROTTLE_SECONDS))
    except OutcomeUnknown as error:
        state.log_once(f"Looking for the machine of a launch with no known outcome: {error}")
        if not wait_until(has_appeared, state.clock, VISIBLE_SECONDS):
            return None
    del state.unconfirmed_tokens[request.token]
    return found[0]
