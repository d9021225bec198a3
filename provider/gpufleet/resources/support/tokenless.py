"""Keeps a plan or a sweep from overlooking a machine on the clouds that have no launch tokens."""

from collections.abc import Collection, Mapping

from gpufleet.clock import wait_until
from gpufleet.clouds.errors import CloudError
from gpufleet.clouds.launch.state import VISIBLE_SECONDS
from gpufleet.errors import GpufleetError
from gpufleet.model.access import Keyring, Route
from gpufleet.model.backends import capabilities
from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.cloud import Ref
from gpufleet.model.nodes import ProbeOk
from gpufleet.parallel import in_parallel
from gpufleet.planning.nodes.checks import unlisted_error
from gpufleet.planning.nodes.discovery import has_ended
from gpufleet.resources.support.base import log
from gpufleet.resources.support.session import Session
from gpufleet.text import format_names


def await_purchases(session: Session, plan: CapacityPlan, owner: str) -> None:
    """Waits until the listings must show what an interrupted launch of the plan's orders has bought.

    Nodes whose Instances this operation has deleted are accounted for.
    """
    regions, fleets = set[tuple[str, str]](), set[str]()
    for fleet, order in plan.orders.items():
        for offer in (offer for batch in order.batches for offer in batch.offers):
            if not capabilities(offer.backend).tokens:
                regions.add((offer.backend, offer.region))
                fleets.add(fleet)
    accounts = {entry.account.backend: entry.account for entry in plan.territories}
    older = {ref for order in plan.orders.values() for ref in order.existing}
    missing = {node.name for node in plan.planned if node.fleet in fleets}
    missing -= {name for whose, name, ref in session.deleted_nodes if whose == owner and ref not in older}

    def list_in(region: tuple[str, str]) -> set[str]:
        try:
            listed = session.cloud(accounts[region[0]]).adapter.machines(region[1], owner)
        except CloudError:  # the plan or the sweep reports it, if it lasts
            return set()
        return {machine.name for machine in listed if not (machine.ref in older or has_ended(machine))}

    def are_listed() -> bool:
        missing.difference_update(*in_parallel(list_in, [each for each in regions if each[0] in accounts]))
        return not missing

    if missing and not are_listed():
        log(
            f"Waiting up to {VISIBLE_SECONDS} s, in case the last `up` bought {format_names(sorted(missing))}"
        )
        wait_until(are_listed, session.clock, VISIBLE_SECONDS)


def check_unlisted(
    session: Session, routes: Mapping[str, Route], backends: Collection[str], keys: Keyring, timeout: float
) -> None:
    """Raises if one of these nodes answers, which no plan has seen and no listing shows. `routes` is by uid.

    These clouds may tell no account's id, and under another account's key the nodes would be bought again.
    """

    def check(uid: str) -> None:
        backend, _, machine_id = uid.partition(":")
        if backend in backends and not capabilities(backend).tokens:
            from gpufleet.hosts.probe import probe_host

            if isinstance(probe_host(routes[uid], keys, timeout, session.open_transport), ProbeOk):
                raise GpufleetError(unlisted_error("A node of this stack", Ref(backend, "", "", machine_id)))

    in_parallel(check, sorted(routes))
