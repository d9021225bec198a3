"""Giving back what a launch bought and cannot use."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from gpufleet.clock import wait_until
from gpufleet.clouds.errors import CloudError
from gpufleet.clouds.launch.state import VISIBLE_SECONDS, CloudRegion, LaunchState, PendingNode, cloud_region
from gpufleet.clouds.retry import with_retries
from gpufleet.clouds.teardown import delete_group, release_unused_addresses, terminate
from gpufleet.errors import GpufleetError
from gpufleet.model.cloud import Machine
from gpufleet.parallel import in_parallel
from gpufleet.planning.capacity.failover import format_node_names


class NotRemoved(CloudError):
    """A machine would not go, after all the time that it was allowed."""


def end(run: LaunchState, machines: Sequence[Machine]) -> None:
    """Return once they are confirmed gone."""

    def end_at(site: CloudRegion) -> str:
        here = [machine for machine in machines if cloud_region(machine.ref) == site]
        refs, names = [machine.ref for machine in here], [machine.name for machine in here]
        try:
            terminate(run.clouds[site[0]], refs, names, run.timeouts, run.clock, True, run.owner)
        except CloudError as error:
            run.stuck.update(ref.id for ref in refs)
            return str(error)
        run.emptied.add(site)
        return ""

    if not machines:
        return
    run.progress(f"Terminating {format_node_names(run.order.fleet, {machine.slot for machine in machines})}")
    if faults := list(filter(None, in_parallel(end_at, sorted({cloud_region(m.ref) for m in machines})))):
        raise NotRemoved("\n".join(faults))


def drop(run: LaunchState, nodes: Sequence[PendingNode]) -> None:
    """End held nodes. They stay held until then, so that an interruption still gives them back."""
    unseen = [node.machine.ref for node in nodes if node.seen_at is None]
    if unseen:
        # "Not found" proves nothing about a machine that has never shown up, so give it time to.
        patience = max(node.since for node in nodes) + VISIBLE_SECONDS - run.clock.now()
        with suppress(CloudError):
            ids = {ref.id for ref in unseen}
            wait_until(
                lambda: ids <= {m.ref.id for m in run.look(map(cloud_region, unseen))}, run.clock, patience
            )
    end(run, [node.machine for node in nodes])
    for node in nodes:
        del run.nodes[node.machine.slot]


def terminate_untracked(run: LaunchState) -> None:
    """After a launch with no known outcome, or a failure, look once more wherever we have been."""

    def appeared() -> bool:
        return run.unconfirmed_tokens.keys() <= {
            machine.token for machine in run.look(run.unconfirmed_tokens.values())
        }

    if run.unconfirmed_tokens:
        wait_until(appeared, run.clock, VISIBLE_SECONDS)
    end(run, [m for m in run.strays(run.look(run.touched)) if m.ref.id not in run.stuck])


def roll_back(run: LaunchState) -> list[str]:
    """End all that the run bought. Returns what went wrong on the way."""
    faults = []
    nodes = [node for node in run.nodes.values() if node.machine.ref.id not in run.stuck]
    steps: tuple[Callable[[], None], ...] = (lambda: drop(run, nodes), lambda: terminate_untracked(run))
    for step in steps:
        try:
            step()
        except NotRemoved as error:
            faults.append(str(error))
        except GpufleetError as error:
            faults.append(f"Could not check for machines that are left: {error}")
    return faults


def delete_unused_resources(run: LaunchState) -> None:
    """Delete unused placement groups and addresses. Failing here is no reason to lose good nodes."""
    for backend, region in sorted(run.emptied):
        try:
            release_unused_addresses(run.clouds[backend], region, run.owner, run.timeouts, run.clock)
        except CloudError as error:
            run.progress(f"Could not release unused addresses in {region}; `pulumi destroy` will: {error}")
    if run.order.cluster and not run.stuck:
        in_parallel(lambda site: _delete_unused_groups(run, site), sorted(run.group_sites | run.touched))


def _delete_unused_groups(run: LaunchState, site: CloudRegion) -> None:
    cloud = run.clouds[site[0]]
    used = [run.order.group, *(node.machine.group for node in run.nodes.values())]
    kept = run.kept_groups | {ref.id for ref in used if ref}
    try:
        listed = with_retries(lambda: cloud.groups(site[1], run.owner), run.clock)
        refs = [group.ref for group in listed if (group.owner, group.fleet) == (run.owner, run.order.fleet)]
        refs += [ref for ref in run.groups if cloud_region(ref) == site]
        for ref in {ref.id: ref for ref in refs if ref.id not in kept}.values():
            delete_group(cloud, ref, run.timeouts, run.clock)
    except CloudError as error:
        run.progress(f"An unused placement group may be left until `pulumi destroy`: {error}")
