"""Decides which unhealthy nodes are new enough to release, and what their fleet then stops buying.

A cloud node is new from its purchase until its disk may hold work. That is once it has had a task, has been
stopped, has had a login while it was healthy, or has stayed healthy for NEW_SECONDS. A node that was bought
by a release which kept no such mark is never new.

The plan remembers each new node that was unhealthy, until its fleet or its backend's launch settings are
edited. Two of one instance type and GPU rule those out, in every region and as spot, since all have the same
image. The fleet buys nothing once three types are out, or two startup scripts have failed.
"""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from gpufleet.model.capacity import CapacityPlan, FailedNode
from gpufleet.model.cloud import Machine
from gpufleet.model.codec import encode
from gpufleet.model.desired import CloudFleet, DesiredState, Job
from gpufleet.model.nodes import Node, report_of
from gpufleet.model.offers import Offer
from gpufleet.model.tasks import HostReport
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.nodes.launch_settings import launch_settings
from gpufleet.planning.offers.filter import OfferSearch, SearchOffers
from gpufleet.text import format_all_names, format_names

NEW_SECONDS = 3600
MOST_FAILURES = 2  # of one type, or of the startup script; one is chance
MOST_TYPES = 3
NEW_AND_UNHEALTHY = "unhealthy when new"


def with_newness(nodes: Iterable[Node], inputs: CapacityInputs) -> list[Node]:
    """Returns nodes whose statuses are up to date, with those marked that are still new.

    Those that the last `up` bought and released get the reason for that.
    """
    previous = inputs.previous
    known = {node.uid: node for node in (*previous.leaving, *previous.nodes)}
    ordered = {node.name for node in (*previous.planned, *previous.unseen) if node.is_new}
    released = {each.uid for each in previous.failures}

    def marked(node: Node) -> Node:
        if node.uid in released and node.status == "terminated":
            return replace(node, reason=NEW_AND_UNHEALTHY)
        before = known.get(node.uid)
        was_new = before.is_new if before else node.name in ordered
        return replace(node, is_new=_is_still_new(node, before, inputs)) if was_new else node

    return list(map(marked, nodes))


def _is_still_new(node: Node, before: Node | None, inputs: CapacityInputs) -> bool:
    if not node.machine or node.bare or node.stopped or node.has_tasks or node.status == "busy":
        return False
    report = report_of(node, inputs.observation.probes)
    if report is None or (before and before.health == node.health == "failure"):
        return True
    is_in_use = node.has_login and node.health != "failure"
    return not is_in_use and _seconds_of_use(node, node.machine, report, inputs.now) < NEW_SECONDS


def _seconds_of_use(node: Node, machine: Machine, report: HostReport, now: float) -> float:
    """Returns for how long somebody may have worked on the node before it failed, or until now."""
    history = report.health_history or (report.health,)
    # On AWS a start counts as a launch, but the shim's history outlasts it.
    age = max(now - machine.launched_at, report.now - (history[0].at or report.now))
    if node.health != "failure":
        return age
    failed = list(takewhile(lambda check: check.level == "failure", reversed(history)))
    # The shim does not date a lack of GPUs, and a script fails long after it began.
    return age - (report.now - failed[-1].at if failed and node.startup != "failed" else report.idle_seconds)


def has_failed_when_new(node: Node) -> bool:
    """Returns whether the node is new and unhealthy, and nothing keeps it."""
    return _is_unused(node) and node.health == "failure"


def _is_unused(node: Node) -> bool:
    in_use = node.status != "idle" or node.has_tasks or node.has_login or node.unread
    return node.is_new and bool(node.reachable) and not in_use


def failures_after(
    desired: DesiredState, known: Iterable[FailedNode], nodes: Iterable[Node]
) -> tuple[FailedNode, ...]:
    """Returns the failures that count today: the known ones that no edit has cleared, and these nodes'.

    An outdated node says nothing of today's settings.
    """
    digests: dict[tuple[str, str], str] = {}

    def digest(fleet: str, backend: str) -> str:
        if (fleet, backend) not in digests:
            digests[fleet, backend] = settings_digest(desired, fleet, backend)
        return digests[fleet, backend]

    failures = {each.uid: each for each in known if each.settings == digest(each.fleet, each.backend)}
    for node in filter(has_failed_when_new, nodes):
        if node.offer and not node.outdated and (settings := digest(node.fleet, node.backend)):
            kind, in_script = (node.offer.instance_type, node.offer.key), node.startup == "failed"
            failures[node.uid] = FailedNode(
                node.uid, node.name, node.fleet, node.backend, *kind, node.health_reason, in_script, settings
            )
    return tuple(failures.values())


def settings_digest(desired: DesiredState, name: str, backend: str) -> str:
    """Returns a digest of the fleet under any name and of its launch settings, or "" if either is gone."""
    fleet = next((each for each in desired.cloud_fleets if each.name == name), None)
    account = next((each for each in desired.accounts if each.backend == backend), None)
    if fleet is None or account is None:
        return ""
    regions = {"*", *account.images, *account.kms_keys, *(account.networks or ()), *(account.regions or ())}
    settings = {frozenset(launch_settings(account, fleet, region).items()) for region in regions}
    text = encode(replace(fleet, name="", renamed_from=None)) + repr(sorted(map(sorted, settings)))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def with_saved_failures(plan: CapacityPlan, saved: CapacityPlan) -> CapacityPlan:
    """Returns a stored plan with the failures that its `up` went on to find, which the component saved."""
    known = {each.uid for each in plan.failures}
    return replace(plan, failures=(*plan.failures, *(f for f in saved.failures if f.uid not in known)))


class FleetFailures:
    """What one fleet's unhealthy new nodes rule out."""

    def __init__(self, fleet: str, failures: Iterable[FailedNode]) -> None:
        self._fleet = fleet
        own = [each for each in failures if each.fleet == fleet]
        self._of_script = [each for each in own if each.in_script]
        by_type: dict[tuple[str, str], list[FailedNode]] = {}
        for each in (each for each in own if not each.in_script):
            by_type.setdefault((each.backend, each.offer_key), []).append(each)
        self._by_type = {key: alike for key, alike in by_type.items() if len(alike) >= MOST_FAILURES}

    def rules_out(self, offer: Offer) -> bool:
        if len(self._of_script) >= MOST_FAILURES or len(self._by_type) >= MOST_TYPES:
            return True
        return bool(self._by_type) and (offer.backend, offer.key) in self._by_type

    def explanations(self) -> Iterator[str]:
        """Yields what the fleet no longer buys, why, and how to mend that."""

        def evidence(alike: Sequence[FailedNode]) -> str:
            names, reason = format_all_names(each.name for each in alike), alike[-1].reason.rstrip(".")
            return f"{len(alike)} new nodes ({names}) were unhealthy: {reason}."

        if len(self._of_script) >= MOST_FAILURES:
            yield (
                f"Fleet {self._fleet} buys nothing until it or its `startup_script` is edited, since "
                + evidence(self._of_script)
            )
        for alike in self._by_type.values():
            yield (
                f"Fleet {self._fleet} leaves out {alike[0].backend} {alike[0].instance_type} until it is "
                f"edited, since {evidence(alike)} Another `image` is the usual cure."
            )
        if len(self._by_type) >= MOST_TYPES:
            types = format_names(alike[0].instance_type for alike in self._by_type.values())
            yield f"After {types}, fleet {self._fleet} tries no other type until it is edited."


def without_failed_offers(search: SearchOffers, failures: Collection[FailedNode]) -> SearchOffers:
    """Returns a search in which the offers that the failures rule out are unavailable."""

    def search_the_rest(fleet: CloudFleet, freed: Sequence[Machine]) -> OfferSearch:
        found, failed = search(fleet, freed), FleetFailures(fleet.name, failures)
        if not (explanations := list(failed.explanations())):
            return found
        offers = (o.changed(unavailable="unhealthy") if failed.rules_out(o) else o for o in found.offers)
        return replace(found, offers=tuple(offers), explanation=" ".join([*explanations, found.explanation]))

    return search_the_rest


def leaves_out_all(
    fleet: CloudFleet, failures: Iterable[FailedNode], search: SearchOffers, freed: Sequence[Machine]
) -> bool:
    """Returns whether the fleet has offers, and its failures rule out each one."""
    failed = FleetFailures(fleet.name, failures)
    offers = search(fleet, freed).offers if any(failed.explanations()) else ()
    return bool(offers) and all(map(failed.rules_out, offers))


def with_failures_explained(plan: CapacityPlan, jobs: Sequence[Job]) -> CapacityPlan:
    """Returns the plan with warnings of what its fleets leave out.

    A blocked fleet's fault says that already. Its jobs are told here, since the scheduler saw no offer of it.
    """
    warnings, unplaced = list(plan.warnings), dict(plan.unplaced)
    for fleet in dict.fromkeys(each.fleet for each in plan.failures):
        explanations = list(FleetFailures(fleet, plan.failures).explanations())
        if fleet not in plan.blocked_fleets:
            warnings += explanations
        elif explanations:
            text = f"fleet {fleet} leaves out offers until it is edited, since new nodes were unhealthy"
            for job in (job for job in jobs if job.fleets is None or fleet in job.fleets):
                if (why := unplaced.get(job.name)) and not why.blocked:
                    unplaced[job.name] = replace(why, reason=f"{text}; {why.reason}")
    return replace(plan, warnings=tuple(warnings), unplaced=unplaced)


def unhealthy_new_nodes(
    fleet: CloudFleet, nodes: Sequence[Node], failures: Collection[FailedNode]
) -> dict[str, str]:
    """Returns why those of a fleet's nodes go that failed when new, by uid. `failures` includes theirs.

    A cluster that has had no work goes whole if it can't replace them, so that it can start over.
    """
    reasons = {n.uid: f"{NEW_AND_UNHEALTHY}: {n.health_reason}" for n in nodes if has_failed_when_new(n)}
    if reasons and fleet.cluster and all(map(_is_unused, nodes)):
        failed = FleetFailures(fleet.name, failures)
        if any(node.offer and failed.rules_out(node.offer) for node in nodes):
            whole = "in a new cluster that can't replace its unhealthy nodes"
            return {node.uid: reasons.get(node.uid, whole) for node in nodes}
    return reasons
